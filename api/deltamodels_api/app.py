"""The FastAPI application: its middleware, routes, lifespan and OpenAPI document."""

import asyncio
import logging
import multiprocessing
import os
import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from importlib.metadata import version
from threading import Thread
from typing import Any

from anyio import CapacityLimiter
from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware
from pydantic.json_schema import models_json_schema

from deltamodels._runtime import limit_library_threads, tune_server_garbage_collection
from deltamodels.jobs.coordinator import run_jobs_in_background
from deltamodels.registry.catalog import ModelCatalog
from deltamodels.registry.model_cache import ModelCache
from deltamodels.storage.api_keys import Keyring
from deltamodels.storage.filesystem import Home, remove_abandoned_staging
from deltamodels.storage.repository import list_model_names
from deltamodels_api import errors
from deltamodels_api.auth import SECURITY_SCHEME, AuthenticationMiddleware, ScopedRoute, reject_unknown_path
from deltamodels_api.batching import PredictionBatcher
from deltamodels_api.connections import ConnectionActivityMiddleware
from deltamodels_api.dependencies import Service
from deltamodels_api.logging_config import LogHandler, configure_logging
from deltamodels_api.metrics import Metrics
from deltamodels_api.metrics_directory import share_metrics_directory
from deltamodels_api.middleware import RequestLimiter, RequestLimitMiddleware, RequestLogMiddleware
from deltamodels_api.routes import (
    cases,
    health,
    jobs,
    mlflow,
    models,
    open_inference,
    predictions,
    static,
    studies,
    tables,
)
from deltamodels_api.schemas import PredictRequest
from deltamodels_api.settings import Settings

BULK_THREADS = 2
EVICTION_INTERVAL_SECONDS = 2
SCHEMA_REFERENCE = "#/components/schemas/{model}"
EXTRA_SCHEMAS = (
    PredictRequest,
    cases.RetainRequest,
    open_inference.InferenceRequest,
    mlflow.Invocation,
    errors.Problem,
    errors.InferenceError,
)
"""Bodies that appear in no endpoint's signature, so FastAPI does not add them to the OpenAPI document."""


def create_app() -> FastAPI:
    """Create the app, with the home directory and the settings given by environment variables."""
    settings, home = Settings.from_environment(), Home.find()
    log_handler = configure_logging(settings)
    model_cache = ModelCache(home, settings.max_loaded_models)
    model_catalog = ModelCatalog(model_cache)
    metrics = Metrics(home, model_catalog)
    request_limiter, bulk_limiter = RequestLimiter(settings), CapacityLimiter(BULK_THREADS)
    batcher = PredictionBatcher(model_cache, metrics, bulk_limiter, settings.max_waiting)
    app = FastAPI(
        title="deltamodels",
        version=version("deltamodels"),
        summary="Predictions from a table, explained by the cases that produced them.",
        lifespan=partial(_run_lifespan, request_limiter=request_limiter, log_handler=log_handler),
        openapi_url=None,  # routes.static serves the document and Swagger UI, with an access scope.
        redirect_slashes=False,
        exception_handlers=dict.fromkeys((*errors.EXPECTED_EXCEPTIONS, Exception), errors.create_error_response),
        telemetry={"tracing": False, "metrics": False, "logs": False},
    )
    app.state.service = Service(settings, home, model_cache, model_catalog, metrics, batcher, bulk_limiter)
    app.openapi = partial(_build_openapi_document, app)  # type: ignore[method-assign]

    # A request passes through these in reverse order, after any middleware that the caller adds.
    app.add_middleware(RequestLimitMiddleware, limiter=request_limiter)
    app.add_middleware(AuthenticationMiddleware, keyring=Keyring(home), router=app.router, settings=settings)
    app.add_middleware(RequestLogMiddleware, metrics=metrics, log_handler=log_handler)
    if origins := settings.cors_origin.split():  # It responds to preflight requests, which have no API key.
        app.add_middleware(
            CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"], expose_headers=["*"]
        )
    app.add_middleware(ConnectionActivityMiddleware)

    app.router.route_class = ScopedRoute
    app.router.default = reject_unknown_path
    app.router.routes.extend(predictions.router.routes)  # include_router would add a routing layer to each prediction.
    for module in (open_inference, mlflow, health, models, cases, tables, studies, jobs, static):
        app.include_router(module.router)
    return app


def _build_openapi_document(app: FastAPI) -> dict[str, Any]:
    """Add the security scheme, EXTRA_SCHEMAS and the error responses to FastAPI's document, which it caches."""
    document = FastAPI.openapi(app)
    components = document["components"]
    if "securitySchemes" in components:
        return document
    components["securitySchemes"] = {SECURITY_SCHEME: {"type": "http", "scheme": "bearer"}}
    _, schemas = models_json_schema([(model, "validation") for model in EXTRA_SCHEMAS], ref_template=SCHEMA_REFERENCE)
    components["schemas"] = schemas["$defs"] | components["schemas"]
    for unused_name in ("HTTPValidationError", "ValidationError"):
        components["schemas"].pop(unused_name, None)
    for path, operations in document["paths"].items():
        if errors.is_open_inference_path(path):
            content = {"application/json": {"schema": {"$ref": SCHEMA_REFERENCE.format(model="InferenceError")}}}
        else:
            content = {errors.PROBLEM_MEDIA_TYPE: {"schema": {"$ref": SCHEMA_REFERENCE.format(model="Problem")}}}
        for operation in operations.values():
            operation["responses"].pop("422", None)
            operation["responses"]["4XX"] = {"description": "Client error.", "content": content}
            operation["responses"]["5XX"] = {"description": "Server error.", "content": content}
    return document


@asynccontextmanager
async def _run_lifespan(app: FastAPI, request_limiter: RequestLimiter, log_handler: LogHandler) -> AsyncIterator[None]:
    service: Service = app.state.service
    limit_library_threads()
    Thread(target=_exit_with_supervisor, daemon=True).start()
    with suppress(OSError):  # The home may be read-only.
        remove_abandoned_staging(service.home.staging)
    if len(list_model_names(service.home)) <= service.model_cache.capacity:  # Otherwise each loads on first use.
        for error in service.model_catalog.describe_models()[1].values():
            logging.getLogger("deltamodels").error("%s", error)
    with share_metrics_directory(), run_jobs_in_background(service.home.jobs):
        tune_server_garbage_collection()
        background_tasks = [
            asyncio.create_task(request_limiter.cancel_stalled_requests()),
            asyncio.create_task(_evict_deleted_models(service.model_cache)),
        ]
        yield
        for task in background_tasks:
            task.cancel()
    log_handler.drain_queue()  # After SIGTERM, uvicorn exits by that signal, so atexit functions do not run.


async def _evict_deleted_models(model_cache: ModelCache) -> None:
    """Otherwise a worker would keep a deleted model's files mapped until a request names that model."""
    while True:
        await asyncio.sleep(EVICTION_INTERVAL_SECONDS)
        await asyncio.to_thread(model_cache.evict_deleted)


def _exit_with_supervisor() -> None:
    """Otherwise uvicorn's workers would keep running after their supervisor is killed."""
    if supervisor := multiprocessing.parent_process():
        supervisor.join()
        os.kill(os.getpid(), signal.SIGTERM)
