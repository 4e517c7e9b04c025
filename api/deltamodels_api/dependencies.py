"""What endpoints get from a request: the worker's shared objects, an uploaded file, and options in the query string."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Annotated, Any, get_origin

from anyio import CapacityLimiter
from fastapi import Depends, Request
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel

from deltamodels.errors import InputError, format_suggestion, quote_value
from deltamodels.options import FLAG_NAMES, parse_flag_values
from deltamodels.registry.catalog import ModelCatalog
from deltamodels.registry.model_cache import ModelCache, Snapshot
from deltamodels.storage.filesystem import Home, create_staging_directory
from deltamodels.storage.repository import ModelDirectory
from deltamodels.tables.options import BYTE_LIMIT
from deltamodels_api.batching import PredictionBatcher, load_live_model
from deltamodels_api.metrics import Metrics
from deltamodels_api.settings import Settings

BINARY_CONTENT = {"schema": {"type": "string", "format": "binary"}}
FILE_REQUEST_BODY = {"required": True, "content": {"application/octet-stream": BINARY_CONTENT}}
WRITE_BUFFER_BYTES = 1 << 20


@dataclass(frozen=True, slots=True)
class Service:
    """The objects that all requests of one worker share."""

    settings: Settings
    home: Home
    model_cache: ModelCache
    model_catalog: ModelCatalog
    metrics: Metrics
    batcher: PredictionBatcher
    bulk_limiter: CapacityLimiter
    """Bounds the threads that do memory-intensive or slow work: large batches, table reads, imports and previews."""


async def get_service(request: Request) -> Service:
    """Return the Service of the app that received `request`."""
    service: Service = request.app.state.service
    return service


ServiceDep = Annotated[Service, Depends(get_service)]


async def _get_home(service: ServiceDep) -> Home:
    return service.home


async def _open_model_directory(name: str, service: ServiceDep) -> ModelDirectory:
    return ModelDirectory.open_existing(service.home, name)


async def _get_key_name(request: Request) -> str | None:
    return request.scope.get("key_name")


async def _load_model(name: str, request: Request, service: ServiceDep) -> Snapshot:
    return await load_live_model(service.model_cache, request, name)


HomeDep = Annotated[Home, Depends(_get_home)]
ModelDirectoryDep = Annotated[ModelDirectory, Depends(_open_model_directory)]
KeyNameDep = Annotated[str | None, Depends(_get_key_name)]
LiveModelDep = Annotated[Snapshot, Depends(_load_model)]


async def receive_file(request: Request, file: IO[bytes]) -> None:
    """Stream the body of `request` to `file`. An excessive Content-Length is rejected before the body is requested."""
    if request.headers.get("content-type", "").startswith("multipart/"):
        raise InputError(
            "Multipart forms are not supported; send the file as the body, for example with `curl --data-binary`.",
            code="unsupported_media_type",
        )
    BYTE_LIMIT.check(int(request.headers.get("content-length", 0)))
    request.scope["tracker"].start_upload()
    buffer = bytearray()
    async for chunk in request.stream():
        buffer += chunk
        BYTE_LIMIT.check(file.tell() + len(buffer))
        if len(buffer) >= WRITE_BUFFER_BYTES:
            await run_in_threadpool(file.write, buffer)
            buffer.clear()
    file.write(buffer)
    file.flush()


@asynccontextmanager
async def stage_upload(request: Request, home: Home) -> AsyncIterator[Path]:
    """Yield the path of a file in `home` that holds the body of `request`. It is deleted on exit unless moved."""
    with create_staging_directory(home.staging) as directory:
        path = directory / "upload"
        with path.open("wb") as file:
            await receive_file(request, file)
        yield path


def parse_query_options[Options: BaseModel](options_type: type[Options], request: Request) -> Options:
    """Parse the query string of `request` as `options_type`. Parameters have the name of a field or of a CLI flag."""
    fields = options_type.model_fields
    field_by_flag = {flag: field for field, flag in FLAG_NAMES.items() if field in fields}
    values: dict[str, Any] = {}
    for parameter, value in request.query_params.multi_items():
        name = field_by_flag.get(parameter, parameter.replace("-", "_"))
        if name not in fields:
            message = f"Unknown query parameter {quote_value(parameter)}{format_suggestion(parameter, fields)}"
            raise InputError(message, code="unknown_field")
        values[name] = (*values.get(name, ()), value) if _is_repeatable(options_type, name) else value
    return parse_flag_values(options_type, values)


def describe_query_options(options_type: type[BaseModel]) -> list[dict[str, Any]]:
    """Return the OpenAPI parameters that `parse_query_options` accepts for `options_type`."""
    parameters = []
    for name, field in options_type.model_fields.items():
        schema: dict[str, Any] = {"type": "string"}
        if _is_repeatable(options_type, name):
            schema = {"type": "array", "items": schema}
        syntax = " Written as COLUMN=VALUE." if get_origin(field.annotation) is dict else ""
        description = f"{field.description}{syntax}"
        parameters.append({"name": name, "in": "query", "description": description, "schema": schema})
    return parameters


def _is_repeatable(options_type: type[BaseModel], name: str) -> bool:
    return get_origin(options_type.model_fields[name].annotation) in (tuple, dict)
