"""Predictions with their sources in the format of a reply, and the cases that their neighbors contradict."""

from collections.abc import Callable, Iterable
from itertools import compress
from math import inf, isnan
from typing import Any

import numpy as np
from orjson import Fragment

from deltamodels._typing import IndexArray
from deltamodels.cases.case_base import StringArray
from deltamodels.errors import InputError, LimitError, get_codes
from deltamodels.prediction.adaptation import ROWS_PER_BLOCK, PredictionBatch
from deltamodels.prediction.blocks import get_nte
from deltamodels.prediction.predictor import ExplainOptions, Predictor, compute_intervals
from deltamodels.prediction.queries import Queries
from deltamodels.prediction.shapley import (
    Contributions,
    check_evaluation_count,
    compute_contributions,
    count_coalitions,
)
from deltamodels.retrieval.base import Exclusions

MAX_SOURCES = 500_000  # Summed over all queries of one request.
MAX_QUERY_TEXT_BYTES = 40 << 20  # Summed over the sources of one query, which cannot be split into blocks.
CONTRADICTION_SOURCE_COUNT = 9


class BlockExplainer:
    """Explains the blocks of one request of `query_count` queries, and enforces the limits on their total."""

    def __init__(self, predictor: Predictor, options: ExplainOptions, query_count: int) -> None:
        self._predictor, self._options, self._evaluation_count = predictor, options, 0
        source_count = query_count * get_nte(predictor, options)
        if options.explain != "none" and source_count > MAX_SOURCES:
            cause = f"The reply would have {source_count:,} sources; the limit is {MAX_SOURCES:,}"
            raise LimitError(f"{cause}. Send fewer queries.", code="too_many_sources")

    def explain_block(self, queries: Queries, load_json: Callable[[bytes], object] = Fragment) -> list[dict[str, Any]]:
        """Return `explain_queries` of the next block of `queries`, with `load_json`."""
        predictions = explain_queries(self._predictor, queries, self._options, load_json)
        if self._options.explain == "features":
            sources = (source for prediction in predictions for source in prediction["sources"])
            self._evaluation_count += sum(count_coalitions(len(source["contributions"])) for source in sources)
            check_evaluation_count(self._predictor.schema, self._evaluation_count)
        return predictions


def explain_queries(
    predictor: Predictor, queries: Queries, options: ExplainOptions, load_json: Callable[[bytes], object] = Fragment
) -> list[dict[str, Any]]:
    """Return one prediction for each of `queries`, with the detail that `options.explain` selects.

    `load_json` converts the stored JSON of a source's features. The default leaves it serialized for `orjson.dumps`.
    """
    adapter, include_sources = predictor.get_adapter(options.method), options.explain != "none"
    batch, cases, sources = predictor.predict_batch(queries, options), predictor.cases, []
    if include_sources and batch.positions.size:
        if batch.positions.shape[1] * cases.visible_json.max_length > MAX_QUERY_TEXT_BYTES:
            _check_text_size(cases.visible_json, batch.positions)
        positions = batch.positions.ravel().tolist()
        ids, visible_json = cases.ids.take(positions), cases.visible_json.take(positions)
        contributions = compute_contributions(adapter, queries.parsed, batch) if options.explain == "features" else None
        if cases.has_erased_case(batch.positions):  # A source was erased concurrently, so these reads may be corrupt.
            return explain_queries(predictor, queries, options, load_json)
        sources = _format_sources(ids, map(load_json, visible_json), batch)
        if contributions:
            _add_contributions(sources, contributions)
    lower_bounds, upper_bounds = compute_intervals(predictor, queries, batch, options)
    rows = zip(batch.values.tolist(), lower_bounds.tolist(), upper_bounds.tolist(), strict=True)
    predictions, nte = [], batch.positions.shape[1]
    for index, (value, lower, upper) in enumerate(rows):
        warnings, query_sources = queries.warnings.get(index), sources[index * nte : (index + 1) * nte]
        if options.where:  # Remove the padding of a query that has fewer than nte sources.
            query_sources = [source for source in query_sources if source["distance"] < inf]
        prediction = {
            "value": value,
            "interval": None if isnan(lower) else {"lower": lower, "upper": upper, "coverage": options.coverage},
            "warnings": list(map(str, warnings)) if warnings else [],
            "warning_codes": get_codes(warnings) if warnings else [],
            "sources": query_sources,
        }
        predictions.append(prediction)
    return predictions


def _check_text_size(visible_json: StringArray, positions: IndexArray) -> None:
    """Raise LimitError if the sources in one row of `positions`, shape (query_count, nte), have too much text."""
    for query_positions in positions.tolist():
        if sum(len(visible_json[position]) for position in query_positions) > MAX_QUERY_TEXT_BYTES:
            message = f"The sources of one query exceed the limit of {MAX_QUERY_TEXT_BYTES:,} bytes; decrease nte."
            raise LimitError(message, code="reply_too_large")


def _format_sources(ids: list[bytes], feature_rows: Iterable[object], batch: PredictionBatch) -> list[dict[str, Any]]:
    return [
        {
            "id": case_id.decode(),
            "features": features,
            "value": value,
            "distance": distance,
            "weight": weight,
            "adjustment": adjustment,
            "adapted_value": adapted_value,
            "identical": identical,
        }
        for case_id, features, value, distance, weight, adjustment, adapted_value, identical in zip(
            ids,
            feature_rows,
            batch.source_values.ravel().tolist(),
            batch.distances.ravel().tolist(),
            batch.weights.ravel().tolist(),
            batch.adjustments.ravel().tolist(),
            batch.adapted_values.ravel().tolist(),
            batch.identical.ravel().tolist(),
            strict=True,
        )
    ]


def _add_contributions(sources: list[dict[str, Any]], contributions: Contributions) -> None:
    columns = contributions.offsets.tolist(), contributions.values.tolist(), contributions.differs.tolist()
    for source, offset, values, differs in zip(sources, *columns, strict=True):
        source["offset"] = offset
        source["contributions"] = dict(compress(zip(contributions.names, values, strict=True), differs))


def find_contradicted_cases(predictor: Predictor, count: int) -> list[dict[str, Any]]:
    """Return the `count` cases of `predictor` with the largest leave-one-out residuals, which are often typing errors.

    A residual is measured from the median adapted value of the sources, in units of their median absolute deviation.
    Medians prevent a wrong case from inflating the residuals of its neighbors.
    """
    adapter, cases = predictor.get_adapter(None), predictor.cases
    if not adapter.fitted_method.method.uses_cases or len(cases) < 3:
        raise InputError("Finding contradictions needs 3 cases and a method that uses sources.", code="too_few_cases")
    positions = cases.sorted_positions
    nte, block_size = min(CONTRADICTION_SOURCE_COUNT, len(positions) - 1), ROWS_PER_BLOCK // CONTRADICTION_SOURCE_COUNT
    medians, deviations = np.empty((2, len(positions)))
    for start in range(0, len(positions), block_size):
        block = np.arange(start, min(start + block_size, len(positions)))
        batch = adapter.predict_block(cases.parsed[positions[block]], nte, Exclusions(block - start, positions[block]))
        medians[block] = np.median(batch.adapted_values, axis=1)
        deviations[block] = np.median(np.abs(batch.adapted_values - medians[block, None]), axis=1)
    residuals = np.abs(cases.values[positions] - medians)
    scores = residuals / (deviations + (np.median(residuals) or 1e-3 * predictor.schema.target.scale))
    return [
        cases.to_record(int(positions[index])) | {"expected": float(medians[index]), "surprise": float(scores[index])}
        for index in np.argsort(-scores, kind="stable")[:count].tolist()
    ]
