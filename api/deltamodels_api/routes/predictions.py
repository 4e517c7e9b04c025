"""The predict route, for queries in JSON and for table files."""

from collections.abc import Iterator
from contextlib import ExitStack, closing

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool
from starlette.types import Receive, Scope, Send

from deltamodels.prediction.file_scoring import FileScorer, ScoreOptions
from deltamodels.tables.temporary_files import create_temporary_file
from deltamodels_api.auth import ScopedRoute, requires
from deltamodels_api.batching import load_live_model, load_pinned_model
from deltamodels_api.codecs import NativeCodec
from deltamodels_api.dependencies import BINARY_CONTENT, Service, parse_query_options, receive_file
from deltamodels_api.responses import ClosingStreamingResponse
from deltamodels_api.schemas import PredictReply

FILE_MEDIA_TYPES = (
    b"text/csv",
    b"text/tab-separated-values",
    b"application/octet-stream",
    b"application/gzip",
    b"application/zip",
    b"application/x-ndjson",
    b"application/vnd.apache.parquet",
    b"application/vnd.openxmlformats-officedocument.spreadsheetml.sheet",
)
REQUEST_CONTENT = {
    "application/json": {"schema": {"$ref": "#/components/schemas/PredictRequest"}},
    "text/csv": BINARY_CONTENT,
}
JSON_CODEC = NativeCodec()


class DirectRoute(ScopedRoute):
    """Calls its endpoint with the request and the path parameters, without FastAPI's dependency solving.

    That step costs a large fraction of a batched prediction. Middleware and exception handlers apply as usual.
    """

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Authorize the request in `scope`, then run the endpoint."""
        self.check_request(scope)
        response = await self.endpoint(Request(scope, receive), **scope["path_params"])
        await response(scope, receive, send)


router = APIRouter(tags=["predictions"], route_class=DirectRoute)


@router.post(
    "/v1/models/{name}/predict",
    response_model=PredictReply,
    responses={200: {"content": {"text/csv": BINARY_CONTENT}}},
    openapi_extra={"requestBody": {"required": True, "content": REQUEST_CONTENT}},
)
@requires("predict")
async def predict(request: Request, name: str) -> Response:
    """Predict the value of each query with the model `name`, and list its sources.

    A body of type `text/csv` (or `application/octet-stream`, for any table file) is scored row by row and returned as
    CSV. Its options are query parameters, named like the flags of `deltamodels predict` with underscores.
    """
    service: Service = request.app.state.service
    if dict(request.scope["headers"]).get(b"content-type", b"").lower().startswith(FILE_MEDIA_TYPES):
        return await _score_file(service, request, name)
    return await service.batcher.predict(request, name, JSON_CODEC)


async def _score_file(service: Service, request: Request, model_name: str) -> Response:
    cache = service.model_cache
    live_model = await load_live_model(cache, request, model_name)
    options = parse_query_options(ScoreOptions, request)
    model = await run_in_threadpool(load_pinned_model, cache, live_model, options.version, options.revision)
    scorer = FileScorer(model.predictor, options, model.version_info, limit_memory=True)
    headers = {"Deltamodels-Version": str(model.version), "Deltamodels-Revision": str(model.revision)}
    with ExitStack() as resources:
        file, path = resources.enter_context(create_temporary_file())
        await receive_file(request, file)
        chunks = resources.enter_context(closing(scorer.stream_csv(path)))
        first_chunk = await run_in_threadpool(next, chunks)  # Before the response starts, so an error sets the status.

        def stream_chunks() -> Iterator[bytes]:
            yield first_chunk
            yield from chunks
            service.metrics.get_prediction_counter(model.name).inc(scorer.row_count - scorer.failed_count)

        return ClosingStreamingResponse(stream_chunks(), resources, headers, "text/csv")
