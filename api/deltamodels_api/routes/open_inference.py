"""The Open Inference Protocol (V2 REST) of KServe and Triton, with its binary tensor extension."""

import asyncio
import struct
from array import array
from difflib import get_close_matches
from functools import partial
from importlib import metadata
from io import BytesIO
from math import prod
from typing import Annotated, Any, Literal
from uuid import uuid4

import numpy as np
import orjson
from fastapi import APIRouter, Depends, Request, Response
from pydantic import BaseModel, Field, NonNegativeInt

from deltamodels.errors import InputError, NotFoundError, quote_value
from deltamodels.registry.descriptions import describe_model
from deltamodels_api import codecs
from deltamodels_api.auth import ScopedRoute, requires
from deltamodels_api.batching import load_pinned_model
from deltamodels_api.dependencies import LiveModelDep, ServiceDep
from deltamodels_api.errors import HTTPError
from deltamodels_api.json_bodies import MAX_EAGER_BYTES, WILDCARD, Items, LazyList, map_items, parse_body
from deltamodels_api.responses import ReplySpool
from deltamodels_api.schemas import PredictRequest

Datatype = Literal[
    "BOOL", "UINT8", "UINT16", "UINT32", "UINT64", "INT8", "INT16", "INT32", "INT64", "FP16", "FP32", "FP64", "BYTES"
]

JSON_LENGTH_HEADER = "Inference-Header-Content-Length"
TENSOR_PATHS = [("inputs", WILDCARD, "data")]
LENGTH_PREFIX = struct.Struct("<I")
INPUT_DATATYPES: dict[str, Datatype] = {"number": "FP64", "boolean": "BOOL"}
"""By column kind. Every other kind is BYTES."""
OUTPUT_DATATYPES: dict[str, Datatype] = {
    "prediction": "FP64",
    "lower": "FP64",
    "upper": "FP64",
    "warnings": "BYTES",
    "sources": "BYTES",
    "warning_codes": "BYTES",
}
MAX_CHECKED_PARAMETERS = 100
VERSION_SPEC = {"parameters": [{"name": "version", "in": "path", "required": True, "schema": {"type": "string"}}]}
REQUEST_CONTENT = {"application/json": {"schema": {"$ref": "#/components/schemas/InferenceRequest"}}}
BODY_SPEC = {"requestBody": {"required": True, "content": REQUEST_CONTENT}}

router = APIRouter(prefix="/v2", tags=["Open Inference Protocol"], route_class=ScopedRoute)


class Tensor(BaseModel):
    """An input or output, with one value per query."""

    name: str = Field(examples=["mileage"])
    shape: list[NonNegativeInt] = Field(max_length=2, description="[N] or [N, 1].", examples=[[1]])
    datatype: Datatype = Field(examples=["FP64"])
    parameters: dict[str, Any] | None = None
    data: list[Any] | None = Field(None, examples=[[30000]])


class RequestedOutput(BaseModel):
    """An output to include in the response."""

    name: str = Field(examples=["prediction"])
    parameters: dict[str, Any] | None = None


class InferenceRequest(BaseModel):
    """Queries as one tensor per column."""

    id: str | None = None
    parameters: dict[str, Any] | None = Field(None, description="The prediction options, with `where` as JSON text.")
    inputs: list[Tensor] = Field(min_length=1, description="One tensor per column.")
    outputs: list[RequestedOutput] | None = None


class InferenceReply(BaseModel):
    """Predictions as one tensor per output."""

    model_name: str
    model_version: str
    id: str
    parameters: dict[str, str | int] = Field(description="The `revision` and the `method` that were used.")
    outputs: list[Tensor]


class TensorMetadata(BaseModel):
    """The name and type of an input or output."""

    name: str
    datatype: Datatype
    shape: list[int] = [-1]


class ModelMetadata(BaseModel):
    """The versions, inputs and outputs of a model."""

    name: str
    versions: list[str]
    platform: str = "deltamodels"
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata] = [
        TensorMetadata(name=name, datatype=datatype) for name, datatype in OUTPUT_DATATYPES.items()
    ]


class InferenceCodec(codecs.PredictionCodec):
    """The codec of one request. `json_length` is the value of JSON_LENGTH_HEADER, and `version` is from the path."""

    def __init__(self, json_length: str | None, version: int | None) -> None:
        self._json_length, self._version = json_length, version

    def decode_request(self, body: bytes) -> PredictRequest:
        """Parse `body`: a JSON InferenceRequest, followed by the binary tensors in the order of its inputs."""
        length = len(body) if self._json_length is None else _parse_integer(self._json_length)
        if length is None or length > len(body):
            message = f"{JSON_LENGTH_HEADER} must be the length of the JSON at the start of the body."
            raise InputError(message, code="invalid_tensor")
        request, arrays = parse_body(InferenceRequest, body[:length], TENSOR_PATHS)
        binary_data = BytesIO(body)
        binary_data.seek(length)
        columns = []
        for index, tensor in enumerate(request.inputs):
            json_data: Items = arrays.get(("inputs", index, "data")) or tensor.data or []
            values = _decode_tensor(tensor, json_data, binary_data, len(request.inputs))
            if isinstance(values, LazyList) and len(body) <= MAX_EAGER_BYTES:
                values = values.decode_items(0, len(values))
            columns.append(values)
        if binary_data.read(1):
            raise InputError("The body is longer than the sum of binary_data_size.", code="invalid_tensor")
        self._request_id, self._is_binary_output = request.id or uuid4().hex, _select_outputs(request)
        options = _select_options(request.parameters or {})
        if "sources" not in self._is_binary_output:
            options["explain"] = "none"
        if self._version is not None:
            options["version"] = self._version
        return codecs.build_predict_request(
            codecs.convert_columns([tensor.name for tensor in request.inputs], columns), options
        )

    def encode_block(self, spool: ReplySpool, predictions: codecs.Records, start: int) -> None:
        """Append the values of `predictions` to one part of `spool` per output."""
        for name, is_binary in self._is_binary_output.items():
            values = [_get_output_value(name, prediction) for prediction in predictions]
            if is_binary:
                spool.append_bytes(name, _pack_values(values, OUTPUT_DATATYPES[name]))
            else:
                spool.append_json(name, values)

    def create_response(self, spool: ReplySpool, header: dict[str, Any], query_count: int) -> Response:
        """Return an InferenceReply, followed by the outputs that were requested in binary."""
        outputs = []
        for name, is_binary in self._is_binary_output.items():
            output: dict[str, Any] = {"name": name, "shape": [query_count], "datatype": OUTPUT_DATATYPES[name]}
            if is_binary:
                output["parameters"] = {"binary_data_size": spool.get_size(name)}
            else:
                output["data"] = spool.embed_json(name)
            outputs.append(output)
        content = {
            "model_name": header["model"],
            "model_version": str(header["version"]),
            "id": self._request_id,
            "parameters": {"revision": header["revision"], "method": header["method"]},
            "outputs": outputs,
        }
        binary_names = [name for name, is_binary in self._is_binary_output.items() if is_binary]
        return spool.create_response(content, binary_names, JSON_LENGTH_HEADER)


async def _parse_version(request: Request) -> int | None:
    """Return the path's version, if any. As an argument, it would be a query parameter of paths that have none."""
    text = request.path_params.get("version")
    if text is None:
        return None
    if version := _parse_integer(text):
        return version
    raise NotFoundError(f"Version {quote_value(text)} is not a positive integer.", code="version_not_found")


VersionDep = Annotated[int | None, Depends(_parse_version)]
INFER_RESPONSES: dict[int | str, Any] = {200: {"model": InferenceReply, "content": {"application/octet-stream": {}}}}


@router.get("", name="server_metadata")
@requires("any_key")
async def read_server_metadata() -> dict[str, str | list[str]]:
    """Return the server's name, version and protocol extensions."""
    return {"name": "deltamodels", "version": metadata.version("deltamodels"), "extensions": ["binary_tensor_data"]}


@router.get("/health/live", name="server_live")
@requires("public")
async def check_server_liveness() -> dict[str, bool]:
    """Report that the process responds."""
    return {"live": True}


@router.get("/health/ready", name="server_ready")
@requires("public")
async def check_server_readiness(request: Request, service: ServiceDep) -> dict[str, bool]:
    """Report that all models can predict. Otherwise the status is 400, which the protocol defines as false."""
    state = request.app.state
    check = getattr(state, "readiness_check", None)
    if check is None or check.done():  # Concurrent probes share one thread, because they need no key and have no limit.
        check = state.readiness_check = asyncio.create_task(asyncio.to_thread(service.model_catalog.describe_models))
    _, errors = await asyncio.shield(check)
    if errors:
        raise HTTPError(400, "A model cannot be loaded; GET /v1/models gives the cause.", code="model_not_ready")
    return {"ready": True}


@router.get("/models/{name}/versions/{version}", name="model_metadata", openapi_extra=VERSION_SPEC)
@router.get("/models/{name}", name="model_metadata")
@requires("any_key")
def read_model_metadata(model: LiveModelDep, version: VersionDep, service: ServiceDep) -> ModelMetadata:
    """Return the versions of the model `name`, and the inputs of `version`, by default the live one."""
    description = describe_model(load_pinned_model(service.model_cache, model, version, None))
    return ModelMetadata(
        name=description.name,
        versions=[str(summary.version) for summary in description.versions],
        inputs=[
            TensorMetadata(name=column.name, datatype=INPUT_DATATYPES.get(column.kind, "BYTES"))
            for column in description.columns
            if column.role == "feature"
        ],
    )


@router.get("/models/{name}/versions/{version}/ready", name="model_ready", openapi_extra=VERSION_SPEC)
@router.get("/models/{name}/ready", name="model_ready")
@requires("any_key")
def check_model_readiness(model: LiveModelDep, version: VersionDep, service: ServiceDep) -> dict[str, str | bool]:
    """Report that `version` of the model `name` can be loaded."""
    return {"name": load_pinned_model(service.model_cache, model, version, None).name, "ready": True}


@router.post(
    "/models/{name}/versions/{version}/infer", responses=INFER_RESPONSES, openapi_extra=BODY_SPEC | VERSION_SPEC
)
@router.post("/models/{name}/infer", responses=INFER_RESPONSES, openapi_extra=BODY_SPEC)
@requires("predict")
async def infer(name: str, version: VersionDep, request: Request, service: ServiceDep) -> Response:
    """Predict with the model `name`: `prediction`, `lower`, `upper`, `warnings`, `sources` and `warning_codes`."""
    if request.headers.get("content-encoding", "identity") != "identity":
        message = "Compressed bodies are not supported; disable the client's request compression."
        raise InputError(message, code="unsupported_content_encoding")
    codec = InferenceCodec(request.headers.get(JSON_LENGTH_HEADER), version)
    return await service.batcher.predict(request, name, codec)


def _decode_tensor(tensor: Tensor, json_data: Items, binary_data: BytesIO, column_count: int) -> Items:
    """Return one value per query of `tensor`, from its `json_data` or from the next bytes of `binary_data`."""
    label, count = f"Input {quote_value(tensor.name)}", prod(tensor.shape)
    if tensor.shape[1:] not in ([], [1]):
        raise InputError(f"{label} has shape {tensor.shape}; expected [N] or [N, 1].", code="invalid_tensor")
    codecs.check_request_size(count, column_count)
    size = (tensor.parameters or {}).get("binary_data_size")
    if size is None:
        values = map_items(json_data, _flatten_rows)
    else:
        packed = binary_data.read(size) if isinstance(size, int) and 0 <= size < 1 << 32 else b""
        if len(packed) != size:
            raise InputError(f"{label} has a binary_data_size that does not fit the body.", code="invalid_tensor")
        try:
            values = _unpack_values(packed, count, tensor.datatype)
        except ValueError, struct.error:
            message = f"{label} does not contain {count} binary values of type {tensor.datatype}."
            raise InputError(message, code="invalid_tensor") from None
    if len(values) != count:
        raise InputError(f"{label} has {len(values):,} values but shape {tensor.shape}.", code="invalid_tensor")
    if tensor.datatype in ("FP16", "FP32"):
        return map_items(values, partial(_restore_decimals, _get_dtype(tensor.datatype)))
    return values


def _flatten_rows(items: list[Any], start: int) -> list[Any]:
    return [item[0] if isinstance(item, list) and len(item) == 1 else item for item in items]


def _restore_decimals(dtype: np.dtype[Any], values: list[Any], start: int) -> list[Any]:
    with np.errstate(over="ignore"):
        return [_restore_decimal(value, dtype) for value in values]


def _restore_decimal(value: object, dtype: np.dtype[Any]) -> object:
    """Return the shortest decimal that rounds to `value` in `dtype`. FP32 turns 1.8 into 1.7999999523."""
    if isinstance(value, float) and value % 1 and float(dtype.type(value)) == value:
        return float(str(dtype.type(value)))
    return value


def _get_dtype(datatype: Datatype) -> np.dtype[Any]:
    return np.dtype(datatype.lower().replace("fp", "float")).newbyteorder("<")


def _unpack_values(packed: bytes, count: int, datatype: Datatype) -> LazyList:
    if datatype != "BYTES":
        numbers = np.frombuffer(packed, _get_dtype(datatype)).reshape(count)
        byte_offsets = np.arange(count + 1, dtype=np.int32) * numbers.itemsize
        return LazyList(byte_offsets, lambda start, stop: numbers[start:stop].tolist())
    offsets = array("I", [0])

    def decode_text(index: int) -> str:
        return packed[offsets[index] + LENGTH_PREFIX.size : offsets[index + 1]].decode()

    for index in range(count):
        end = offsets[-1] + LENGTH_PREFIX.size + LENGTH_PREFIX.unpack_from(packed, offsets[-1])[0]
        offsets.append(min(end, len(packed) + 1))
        decode_text(index)  # Validates the encoding.
    if offsets[-1] != len(packed):
        raise ValueError("the length prefixes do not match binary_data_size")
    return LazyList(np.asarray(offsets), lambda start, stop: list(map(decode_text, range(start, stop))))


def _pack_values(values: list[Any], datatype: Datatype) -> bytes:
    if datatype != "BYTES":
        return np.array(values, _get_dtype(datatype)).tobytes()
    return b"".join(LENGTH_PREFIX.pack(len(text)) + text for text in map(str.encode, values))


def _select_options(parameters: dict[str, Any]) -> dict[str, Any]:
    """Return the prediction options in `parameters`. Clients add their own, so reject only a misspelled option."""
    option_names = PredictRequest.model_fields.keys()
    for name in list(parameters.keys() - option_names)[:MAX_CHECKED_PARAMETERS]:
        if matches := get_close_matches(name[:100].lower(), option_names, n=1, cutoff=0.8):
            detail = f"Unknown parameter {quote_value(name)}; did you mean {quote_value(matches[0])}?"
            raise InputError(detail, code="unknown_field")
    return {name: value for name, value in parameters.items() if name in option_names}


def _select_outputs(request: InferenceRequest) -> dict[str, bool]:
    """Map the name of each output of `request` to whether it is returned in binary."""
    is_binary_default = bool((request.parameters or {}).get("binary_data_output"))
    outputs = {}
    for output in request.outputs or ():
        if output.name not in OUTPUT_DATATYPES:
            message = f"Unknown output {quote_value(output.name)}; choose from {', '.join(OUTPUT_DATATYPES)}."
            raise InputError(message, code="unknown_output")
        outputs[output.name] = bool((output.parameters or {}).get("binary_data", is_binary_default))
    return outputs or dict.fromkeys(OUTPUT_DATATYPES, is_binary_default)


def _get_output_value(name: str, prediction: dict[str, Any]) -> object:
    if OUTPUT_DATATYPES[name] == "BYTES":
        return orjson.dumps(prediction[name]).decode()
    return prediction["value"] if name == "prediction" else (prediction["interval"] or {}).get(name)


def _parse_integer(text: str) -> int | None:
    return int(text) if text.isdecimal() and len(text) < 16 else None
