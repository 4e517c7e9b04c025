"""The scoring protocol of an MLflow model server."""

from importlib import metadata
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel, ConfigDict, Field

from deltamodels.errors import InputError, NotFoundError
from deltamodels.registry.model_cache import Snapshot
from deltamodels.storage.repository import list_model_names
from deltamodels_api import codecs
from deltamodels_api.auth import ScopedRoute, requires
from deltamodels_api.batching import load_live_model
from deltamodels_api.codecs import Records
from deltamodels_api.dependencies import BINARY_CONTENT, ServiceDep
from deltamodels_api.json_bodies import WILDCARD, Items, JsonPath, LazyList, check_item_types, parse_body, zip_items
from deltamodels_api.responses import ReplySpool
from deltamodels_api.routes.health import check_liveness
from deltamodels_api.schemas import EXAMPLE_QUERY, PredictRequest
from deltamodels_api.table_bodies import decode_csv, decode_parquet

INPUT_FIELDS = ("dataframe_records", "dataframe_split", "instances", "inputs")
WARNING_FIELDS = ("warnings", "warning_codes")
QUERY_PATHS = [
    ("dataframe_records",),
    ("dataframe_split", "data"),
    ("dataframe_split", "index"),
    ("instances",),
    ("instances", WILDCARD),
    ("inputs",),
    ("inputs", WILDCARD),
]
PARQUET_MEDIA_TYPE = "application/vnd.apache.parquet"
REQUEST_CONTENT = {
    "application/json": {"schema": {"$ref": "#/components/schemas/Invocation"}},
    "text/csv": {"schema": {"type": "string"}},
    PARQUET_MEDIA_TYPE: BINARY_CONTENT,
}
BODY_SPEC = {"requestBody": {"required": True, "content": REQUEST_CONTENT}}

router = APIRouter(tags=["MLflow"], route_class=ScopedRoute)


class SplitFrame(BaseModel):
    """A DataFrame in the `split` orientation of pandas."""

    columns: list[str] | list[int] | None = Field(None, description="Default: the model's features, in order.")
    data: list[list[Any]]


class Invocation(BaseModel):
    """Queries in exactly one of four input fields. Other fields are ignored, as in MLflow."""

    model_config = ConfigDict(extra="allow", json_schema_extra={"examples": [{"dataframe_records": [EXAMPLE_QUERY]}]})

    dataframe_records: Records | None = None
    dataframe_split: SplitFrame | None = None
    instances: list[Any] | dict[str, Any] | None = Field(None, description="The same as `inputs`.")
    inputs: list[Any] | dict[str, Any] | None = Field(
        None, description="Records, one list per column, one query, or rows of the model's features in order."
    )
    params: dict[str, Any] | None = Field(None, description="The prediction options.")


class InvocationReply(BaseModel):
    """One predicted value per query."""

    predictions: list[float]
    model: str
    version: int
    revision: int
    method: str
    warnings: dict[str, list[str]] = Field(description="By zero-based query index.")
    warning_codes: dict[str, list[str]] = Field(description="The code of each warning.")


class InvocationCodec(codecs.PredictionCodec):
    """MLflow's JSON format. Rows without column names have the features of `live_model`."""

    def __init__(self, live_model: Snapshot) -> None:
        self._live_model = live_model

    def decode_request(self, body: bytes) -> PredictRequest:
        """Parse `body` as an Invocation."""
        invocation, arrays = parse_body(Invocation, body, QUERY_PATHS)
        fields = [name for name in INPUT_FIELDS if getattr(invocation, name) is not None]
        if len(fields) != 1:
            raise InputError(f"Send exactly one of {', '.join(INPUT_FIELDS)}.", code="invalid_body")
        for name in invocation.model_extra or ():
            if name in PredictRequest.model_fields:  # Ignoring it would silently give another prediction.
                raise InputError(f'The option "{name}" belongs in "params".', code="unknown_field")
        options = {**(invocation.params or {}), "explain": "none"}
        names, items = _extract_items(fields[0], getattr(invocation, fields[0]), arrays)
        if names is None:
            names, options["version"] = self._get_feature_names(options.get("version")), self._live_model.version
            items = _reshape_rows(items, len(names), fields[0])
        return codecs.build_predict_request(codecs.convert_rows(names, items) if names else items, options)

    def encode_block(self, spool: ReplySpool, predictions: Records, start: int) -> None:
        """Append the values and warnings of `predictions`, whose first query index is `start`, to `spool`."""
        spool.append_json("predictions", [prediction["value"] for prediction in predictions])
        for field in WARNING_FIELDS:
            items = enumerate(predictions, start)
            spool.append_json(field, {str(index): item[field] for index, item in items if item[field]})

    def create_response(self, spool: ReplySpool, header: dict[str, Any], query_count: int) -> Response:
        """Return an InvocationReply."""
        content = header | {"predictions": spool.embed_json("predictions")}
        return spool.create_response(content | {field: spool.embed_json(field, b"{}") for field in WARNING_FIELDS})

    def _get_feature_names(self, version: object) -> list[str]:
        if version not in (None, self._live_model.version):
            raise InputError("Only the live version accepts rows without column names.", code="column_names_required")
        return [column.name for column in self._live_model.predictor.schema.columns if column.role == "feature"]


class CsvInvocationCodec(InvocationCodec):
    """MLflow's CSV format."""

    def decode_request(self, body: bytes) -> PredictRequest:
        """Parse `body` as CSV."""
        return codecs.build_predict_request(decode_csv(body), {"explain": "none"})


class ParquetInvocationCodec(InvocationCodec):
    """MLflow's Parquet format."""

    is_blocking = True

    def decode_request(self, body: bytes) -> PredictRequest:
        """Parse `body` as Parquet."""
        return codecs.build_predict_request(decode_parquet(body), {"explain": "none"})


CODEC_BY_MEDIA_TYPE = {"text/csv": CsvInvocationCodec, PARQUET_MEDIA_TYPE: ParquetInvocationCodec}

router.add_api_route("/ping", check_liveness, name="live")
router.add_api_route("/health", check_liveness, name="live")


@router.get("/version", response_class=PlainTextResponse)
@requires("public")
async def read_server_version() -> str:
    """Return the version of deltamodels."""
    return metadata.version("deltamodels")


@router.post("/v1/models/{name}/invocations", name="invoke", response_model=InvocationReply, openapi_extra=BODY_SPEC)
@requires("predict")
async def invoke_model(name: str, request: Request, service: ServiceDep) -> Response:
    """Predict one value per query with the model `name`."""
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    live_model = await load_live_model(service.model_cache, request, name)
    codec = CODEC_BY_MEDIA_TYPE.get(media_type, InvocationCodec)(live_model)
    return await service.batcher.predict(request, name, codec)


@router.post("/invocations", name="invoke", response_model=InvocationReply, openapi_extra=BODY_SPEC)
@requires("predict")
async def invoke_default_model(request: Request, service: ServiceDep) -> Response:
    """Predict one value per query with `DELTAMODELS_DEFAULT_MODEL`, or else with the server's only model."""
    default_name = service.settings.default_model
    names = [default_name] if default_name else list_model_names(service.home)
    if len(names) != 1:
        raise NotFoundError(
            f"There are {len(names)} models; post to /v1/models/NAME/invocations or set DELTAMODELS_DEFAULT_MODEL.",
            code="default_model_required",
        )
    return await invoke_model(names[0], request, service)


def _extract_items(
    field: str, data: SplitFrame | list[Any] | dict[str, Any], arrays: dict[JsonPath, LazyList]
) -> tuple[list[str] | None, Items]:
    """Return the column names and the items of `data`, the value of `field`, with the lazy `arrays` restored.

    The names are empty if the items are records, and None if they are rows without column names.
    """
    if isinstance(data, SplitFrame):
        rows = check_item_types(arrays.get((field, "data"), data.data), list, f"{field}.data")
        columns = data.columns or []
        has_default_labels = columns == list(range(len(columns)))  # Those of a DataFrame that was built from an array.
        return None if has_default_labels else list(map(str, columns)), rows
    if isinstance(data, dict):
        values = [
            arrays.get((field, name), value if isinstance(value, list) else [value]) for name, value in data.items()
        ]
        return [], codecs.convert_columns(list(data), values)
    items = arrays.get((field,), data)
    if field != "dataframe_records" and len(items) and not isinstance(_read_items(items, 1)[0], dict):
        return None, items
    return [], check_item_types(items, dict, field)


def _reshape_rows(items: Items, feature_count: int, field: str) -> Items:
    """Return the array `field` as rows. A flat array is one query, or one column if `feature_count` is 1."""
    if not len(items) or isinstance(_read_items(items, 1)[0], list):
        return check_item_types(items, list, field)
    if feature_count == 1:
        return zip_items([items])
    if len(items) != feature_count:
        message = f'"{field}" has {len(items):,} values for {feature_count:,} features.'
        raise InputError(message, code="length_mismatch")
    return [_read_items(items, feature_count)]


def _read_items(items: Items, max_count: int) -> list[Any]:
    return items[:max_count] if isinstance(items, list) else items.read_block(0, max_count)
