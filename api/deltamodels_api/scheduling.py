"""Predictions in threads. A request is computed in blocks, and its estimated cost selects the threads that it uses."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path

from anyio import CapacityLimiter, to_thread
from fastapi import Request, Response
from starlette.requests import ClientDisconnect

from deltamodels.prediction.blocks import RowErrorCollector, compute_block_size, get_nte
from deltamodels.prediction.explanation import BlockExplainer
from deltamodels.prediction.predictor import Predictor
from deltamodels.prediction.shapley import count_coalitions
from deltamodels.registry.model_cache import Snapshot
from deltamodels.retrieval.base import MAX_EXACT_POINTS
from deltamodels_api.codecs import PredictionCodec
from deltamodels_api.errors import MAX_ROW_ERRORS, create_overload_error
from deltamodels_api.json_bodies import MAX_EAGER_BYTES, Items
from deltamodels_api.responses import ReplySpool
from deltamodels_api.schemas import PredictRequest

# The unit of cost is one source of a narrow table, which takes a few microseconds and about 1 KB in a reply.
MAX_SMALL_COST = 10_000
MAX_BLOCK_COST = 30_000
MIN_SOURCES_PER_QUERY = 10
"""The fixed cost of a query."""
FEATURES_PER_UNIT = 32
COALITIONS_PER_UNIT = 4
SEARCHED_CASES_PER_UNIT = 1000
CASE_BYTES_PER_UNIT = 300
SMALL_REQUEST_THREADS = 2


def estimate_query_cost(predictor: Predictor, options: PredictRequest) -> int:
    """Return an upper estimate of the time and memory that one query takes with `predictor` and `options`."""
    nte, feature_count = get_nte(predictor, options), len(predictor.schema.features)
    row_count = max(nte, MIN_SOURCES_PER_QUERY) + min(len(predictor.cases), MAX_EXACT_POINTS) / SEARCHED_CASES_PER_UNIT
    if options.explain == "features":
        row_count += nte * count_coalitions(feature_count) / COALITIONS_PER_UNIT
    text_bytes = 0 if options.explain == "none" else nte * predictor.cases.visible_json.max_length
    return int(row_count * (1 + feature_count / FEATURES_PER_UNIT) + text_bytes / CASE_BYTES_PER_UNIT)


def build_reply_header(model: Snapshot, options: PredictRequest) -> dict[str, object]:
    """Return the fields of a PredictReply from `model` with `options`, except `predictions`."""
    return {**model.reply_header, "method": model.predictor.get_fitted_method(options.method).method.name}


class PredictionTask:
    """The decoded `request` to `model`, whose reply is computed block by block into `spool`."""

    def __init__(self, model: Snapshot, request: PredictRequest, codec: PredictionCodec, spool: ReplySpool) -> None:
        self._predictor, self._codec, self._spool = model.predictor, codec, spool
        self._queries: Items = request.queries
        self._header = build_reply_header(model, request)
        self.query_count, self._start = len(self._queries), 0
        self._explainer = BlockExplainer(model.predictor, request, self.query_count)
        self._error_collector = RowErrorCollector(MAX_ROW_ERRORS)
        query_cost = estimate_query_cost(model.predictor, request)
        self._block_size = max(1, min(MAX_BLOCK_COST // query_cost, compute_block_size(model.predictor, request)))
        self.is_small = query_cost * self.query_count <= MAX_SMALL_COST

    def compute_block(self) -> Response | None:
        """Compute the next block, and return the response if it was the last."""
        queries, start, size = self._queries, self._start, self._block_size
        records = queries[start : start + size] if isinstance(queries, list) else queries.read_block(start, size)
        self._start += len(records)
        is_last = self._start == self.query_count
        with self._error_collector.collect_errors(start, is_last):
            predictions = self._explainer.explain_block(self._predictor.query_parser.parse_records(records))
            self._codec.encode_block(self._spool, predictions, start)
        return self._codec.create_response(self._spool, self._header, self.query_count) if is_last else None


class PredictionScheduler:
    """Runs small requests in their own threads. Others release `bulk_limiter` after each block, so they alternate."""

    def __init__(self, bulk_limiter: CapacityLimiter, max_waiting: int, spool_directory: Path) -> None:
        self._bulk_limiter, self._max_waiting, self._spool_directory = bulk_limiter, max_waiting, spool_directory
        self._small_limiter = CapacityLimiter(SMALL_REQUEST_THREADS)
        self._waiting_counts = Counter[CapacityLimiter]()

    async def run_prediction(
        self, request: Request, body_size: int, create_task: Callable[[ReplySpool], PredictionTask]
    ) -> tuple[Response, int]:
        """Return the response to `request` and its query count. `create_task` decodes the body of `body_size` bytes."""
        spool = ReplySpool(self._spool_directory)

        def start_task() -> tuple[PredictionTask, Response | None]:
            task = create_task(spool)
            return task, task.compute_block() if task.is_small else None

        limiter = self._bulk_limiter if body_size > MAX_EAGER_BYTES else self._small_limiter
        with spool.resources:
            self._check_queue_length(limiter)
            task, response = await self._run_in_thread(start_task, limiter)
            if response is None and limiter is self._small_limiter:
                self._check_queue_length(self._bulk_limiter)
                request.scope["tracker"].start_bulk_work()
            while response is None:
                response = await self._run_in_thread(task.compute_block, self._bulk_limiter)
                if response is None and await request.is_disconnected():
                    raise ClientDisconnect
        return response, task.query_count

    async def _run_in_thread[Result](self, function: Callable[[], Result], limiter: CapacityLimiter) -> Result:
        # Counted before the first await. anyio's own count lags, so simultaneous requests would all be admitted.
        self._waiting_counts[limiter] += 1
        try:
            await limiter.acquire()
        finally:
            self._waiting_counts[limiter] -= 1
        try:
            return await to_thread.run_sync(function, limiter=CapacityLimiter(1))
        finally:
            limiter.release()

    def _check_queue_length(self, limiter: CapacityLimiter) -> None:
        if self._waiting_counts[limiter] - limiter.available_tokens >= self._max_waiting:
            raise create_overload_error("max_waiting")
