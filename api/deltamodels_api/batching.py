"""Scheduling of predictions: inexpensive requests are batched on the event loop, and others run in threads."""

import asyncio
from dataclasses import dataclass
from typing import Any

from anyio import CapacityLimiter
from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect

from deltamodels.prediction.explanation import explain_queries
from deltamodels.registry.hidden_columns import check_no_exposure
from deltamodels.registry.model_cache import ModelCache, Snapshot
from deltamodels_api.codecs import PredictionCodec
from deltamodels_api.metrics import Metrics
from deltamodels_api.middleware import MAX_SMALL_BODY_BYTES
from deltamodels_api.responses import ReplySpool
from deltamodels_api.scheduling import MIN_SOURCES_PER_QUERY, PredictionScheduler, PredictionTask, build_reply_header
from deltamodels_api.schemas import PredictRequest

MAX_INLINE_SOURCES = 400
"""Up to this many sources, computing a request takes less time than handing it to a thread."""
MAX_INLINE_TEXT_BYTES = 2 << 20
MAX_BATCH_REQUESTS = 64


@dataclass(slots=True)
class _BatchItem:
    """One request in a batch. If it gets neither `response` nor `error`, it is too expensive for the event loop."""

    body: bytes
    codec: PredictionCodec
    response: Response | None = None
    error: Exception | None = None


type _DecodedItem = tuple[_BatchItem, PredictRequest]


class PredictionBatcher:
    """Computes concurrent requests that have the same model and options as one batch, without waiting for a timer.

    Most of the cost of a single query is per call, so batching multiplies throughput under load. A prediction does
    not depend on its batch.
    """

    def __init__(
        self, model_cache: ModelCache, metrics: Metrics, bulk_limiter: CapacityLimiter, max_waiting: int
    ) -> None:
        self._model_cache, self._metrics = model_cache, metrics
        self._scheduler = PredictionScheduler(bulk_limiter, max_waiting, model_cache.home.root)
        self._open_batches: dict[str, tuple[list[_BatchItem], list[asyncio.Future[Snapshot | None]]]] = {}
        self._is_under_load = False

    async def predict(self, request: Request, model_name: str, codec: PredictionCodec) -> Response:
        """Return the response of the model `model_name` to `request`, whose body is in the format of `codec`."""
        body = await _read_body(request)
        if len(body) > MAX_SMALL_BODY_BYTES or codec.is_blocking:
            model = await load_live_model(self._model_cache, request, model_name)
            return await self._predict_in_threads(request, model, body, codec)
        item = _BatchItem(body, codec)
        live_model = await self._join_batch(model_name, item)
        if live_model is None:
            live_model = await load_live_model(self._model_cache, request, model_name)
            self._process_batch(live_model, [item])
        request.scope["model_name"] = live_model.name
        if item.error:
            raise item.error
        return item.response or await self._predict_in_threads(request, live_model, body, codec)

    async def _join_batch(self, model_name: str, item: _BatchItem) -> Snapshot | None:
        """Process `item` in a batch and return the live model, or return None if that model must be loaded first."""
        if model_name in self._open_batches:
            items, waiters = self._open_batches[model_name]
            items.append(item)
            waiters.append(asyncio.get_running_loop().create_future())
            return await waiters[-1]
        items, waiters = self._open_batches[model_name] = [item], []
        try:
            if self._is_under_load:  # The first request of a burst is often read one iteration before the others.
                await asyncio.sleep(0)
            item_count = 0
            while item_count < len(items) < MAX_BATCH_REQUESTS:  # Each event loop iteration can add requests.
                item_count = len(items)
                await asyncio.sleep(0)
        finally:  # The other requests depend on this one, even if it is canceled.
            del self._open_batches[model_name]
            self._is_under_load = len(items) > 1
            # Looked up after the last request has arrived, so that none gets an outdated version or revision.
            model = self._model_cache.get_if_current(model_name)
            for waiter in waiters:
                if not waiter.cancelled():
                    waiter.set_result(model)  # It resumes only after this method has returned.
            if model:
                self._process_batch(model, items)
        return model

    def _process_batch(self, model: Snapshot, items: list[_BatchItem]) -> None:
        """Decode `items`, and compute the inexpensive ones in groups that have equal options."""
        groups: list[tuple[dict[str, Any], list[_DecodedItem]]] = []
        for item in items:
            try:
                request = item.codec.decode_request(item.body)
                if not _is_inexpensive(model, request):
                    continue
            except Exception as error:
                item.error = error
                continue
            options = vars(request) | {"queries": None}
            for group_options, group in reversed(groups):
                if group_options == options and len(group) < MAX_BATCH_REQUESTS:
                    group.append((item, request))
                    break
            else:
                groups.append((options, [(item, request)]))
        for _, group in groups:
            self._predict_group(model, group)

    def _predict_group(self, model: Snapshot, group: list[_DecodedItem]) -> None:
        first_item, options = group[0]
        try:
            queries = [query for _, request in group for query in request.queries]
            predictions = explain_queries(model.predictor, model.predictor.query_parser.parse_records(queries), options)
            header = build_reply_header(model, options)
            end = 0
            for item, request in group:
                start, end = end, end + len(request.queries)
                item.response = item.codec.encode_response(header, predictions[start:end])
        except Exception as error:
            if len(group) == 1:
                first_item.error = error
                return
            for member in group:  # An invalid request must fail alone, and its error must not quote other requests.
                self._predict_group(model, [member])
        else:
            self._metrics.get_prediction_counter(model.name).inc(len(predictions))

    async def _predict_in_threads(
        self, request: Request, live_model: Snapshot, body: bytes, codec: PredictionCodec
    ) -> Response:
        def create_task(spool: ReplySpool) -> PredictionTask:
            decoded = codec.decode_request(body)
            model = load_pinned_model(self._model_cache, live_model, decoded.version, decoded.revision)
            return PredictionTask(model, decoded, codec, spool)

        response, query_count = await self._scheduler.run_prediction(request, len(body), create_task)
        self._metrics.get_prediction_counter(live_model.name).inc(query_count)
        return response


async def load_live_model(model_cache: ModelCache, request: Request, name: str) -> Snapshot:
    """Return the live version of the model `name` from `model_cache`, and name it in the log line of `request`."""
    model = model_cache.get_if_current(name) or await run_in_threadpool(model_cache.get, name)
    request.scope["model_name"] = model.name
    return model


def load_pinned_model(
    model_cache: ModelCache, live_model: Snapshot, version: int | None, revision: int | None
) -> Snapshot:
    """Return `version` and `revision` of `live_model`, unless they expose a column that is now hidden.

    None means the current value. This may load files into `model_cache`, so call it in a thread.
    """
    if _selects_live_model(live_model, version, revision):
        return live_model
    model = model_cache.get_pinned(live_model.name, version, revision)
    remedy = "only the CLI and the Python API can use it while it is not live"
    check_no_exposure(model.directory, model.directory.read_state(), model.version, model.predictor.schema, remedy)
    return model


async def _read_body(request: Request) -> bytes:
    """Equivalent to `request.body()`, without the cost of its asynchronous generator."""
    chunks = []
    while True:
        message = await request.receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        chunks.append(message.get("body", b""))
        if not message.get("more_body"):
            return b"".join(chunks)


def _selects_live_model(live_model: Snapshot, version: int | None, revision: int | None) -> bool:
    return version in (None, live_model.version) and revision in (None, live_model.revision)


def _is_inexpensive(model: Snapshot, request: PredictRequest) -> bool:
    if request.explain == "features" or request.where:
        return False
    if not _selects_live_model(model, request.version, request.revision):
        return False
    nte = request.nte or model.predictor.get_fitted_method(request.method).nte
    source_count = len(request.queries) * max(nte, MIN_SOURCES_PER_QUERY)
    text_bytes = source_count * model.predictor.cases.visible_json.max_length
    return source_count <= MAX_INLINE_SOURCES and text_bytes <= MAX_INLINE_TEXT_BYTES
