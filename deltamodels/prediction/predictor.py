"""The prediction path that Python, the CLI and HTTP share: its options, the predictor, and interval bounds."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any, Literal

import numpy as np
import orjson
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from deltamodels._typing import BoolArray, Float64Array
from deltamodels.cases.case_base import CaseBase
from deltamodels.cases.filters import build_filter_mask
from deltamodels.cases.ranges import CaseRanges, RangeIndex
from deltamodels.errors import BusyError, ConflictError, Diagnostic, InputError, QueryError, RowError, quote_value
from deltamodels.methods import KNN
from deltamodels.prediction.adaptation import ROWS_PER_BLOCK, CaseAdapter, FittedMethod, PredictionBatch, RetrievalSpace
from deltamodels.prediction.intervals import DIFFICULTY_SOURCE_COUNT, Calibration
from deltamodels.prediction.queries import Queries, QueryParser, RangeChecker
from deltamodels.preprocessing.schema import Schema
from deltamodels.retrieval.base import Exclusions
from deltamodels.retrieval.factory import restrict_index

MAX_NTE = 200
MAX_ATTEMPTS = 10  # A prediction is retried if one of its sources is erased concurrently.
NOVELTY_WARNING = Diagnostic("No case has a similar combination of feature values.", code="unusual_combination")
WHERE_DESCRIPTION = (
    'Only cases that match this filter, in JSON: {"year": {"min": 2016}, "fuel": ["Hybrid"], "$id": {"not": ["a1"]}}.'
)

ExplainLevel = Literal["none", "sources", "features"]
RefuseBeyond = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Where = Annotated[
    dict[str, Any], BeforeValidator(lambda where: orjson.loads(where) if isinstance(where, str) else where)
]


class VersionPin(BaseModel):
    """Selects an earlier version or revision, to reproduce its predictions."""

    version: int | None = Field(None, ge=1, le=2**53, description="The version to use. Default: the live version.")
    revision: int | None = Field(None, ge=0, le=2**53, description="The last case edit to apply. Default: the latest.")


class PredictOptions(BaseModel):
    """The options of a prediction."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    method: str | None = Field(None, description="The method to predict with. Default: the version's default method.")
    nte: int | None = Field(None, ge=1, le=MAX_NTE, description="Sources per query. Default: as chosen in training.")
    coverage: float = Field(0.9, gt=0, lt=1, description="The fraction of true values that intervals should contain.")
    where: Where | None = Field(None, description=WHERE_DESCRIPTION)
    refuse_beyond: RefuseBeyond | None = Field(
        None,
        description="Reject a number that lies more than this many times its column's range outside that "
        "range; 0 disables the check. Default: as set in training.",
    )


class ExplainOptions(PredictOptions):
    """The options of a prediction with an explanation."""

    explain: ExplainLevel = Field("sources", description="The level of detail of the explanation.")


@dataclass(frozen=True)
class Predictor:
    """A case base with its fitted methods. It is immutable, so threads may share it."""

    schema: Schema
    cases: CaseBase
    fitted_methods: Mapping[str, FittedMethod]  # The last method is the default.
    spaces: Mapping[str, RetrievalSpace]  # Always includes the encoded space.
    refuse_beyond: float = 0
    novelty_threshold: float = np.inf  # A query gets a warning if its encoded distance to every case is larger.
    batch_warning: Diagnostic | None = None  # Added to every query.
    is_calibration_stale: bool = False  # Whether the calibrations were measured with the hidden cells of sources.
    known_ranges: CaseRanges | None = None  # None if `cases` are exactly those to which `schema` was fitted.
    range_index: RangeIndex | None = None  # That of the stored cases.

    @cached_property
    def ranges(self) -> CaseRanges:
        """The ranges and categories of the live cases."""
        return self.known_ranges or CaseRanges.from_schema(self.schema)

    @cached_property
    def query_parser(self) -> QueryParser:
        """The parser of queries for `schema`."""
        return QueryParser(self.schema)

    @cached_property
    def range_checker(self) -> RangeChecker:
        """The checker of query values against the training `ranges`."""
        return RangeChecker(self.schema, self.ranges)

    @cached_property
    def _adapters(self) -> dict[str | None, CaseAdapter]:
        adapters: dict[str | None, CaseAdapter] = {}
        for name, fitted in self.fitted_methods.items():
            space, encoded_space = self.spaces[fitted.method.space], self.spaces[KNN.space]
            adapters[name] = adapters[None] = CaseAdapter(fitted, self.schema, self.cases, space, encoded_space)
        return adapters

    def get_adapter(self, method: str | None) -> CaseAdapter:
        """Return the adapter of the method named `method`, or of the default method for None."""
        if method not in self._adapters:
            message = f"This model has no method {quote_value(method)}; choose from {', '.join(self.fitted_methods)}."
            raise InputError(message, code="unknown_method")
        return self._adapters[method]

    def get_fitted_method(self, method: str | None) -> FittedMethod:
        """Return the fitted method named `method`, or the default method for None."""
        return self.get_adapter(method).fitted_method

    def predict_batch(self, queries: Queries, options: PredictOptions, *, strict: bool = True) -> PredictionBatch:
        """Predict `queries` with `options`, and add to their warnings and row errors.

        If `strict`, a row error raises QueryError. Otherwise the prediction of an invalid query is undefined.
        """
        refuse_beyond = self.refuse_beyond if options.refuse_beyond is None else options.refuse_beyond
        self.range_checker.check_queries(queries, refuse_beyond)
        for _ in range(MAX_ATTEMPTS):
            batch = self._attempt_prediction(queries, options, strict)
            if not self.cases.has_erased_case(batch.positions):
                break
        else:
            raise BusyError("Sources were forgotten during the prediction; retry it.", code="concurrent_modification")
        if distant_indices := (batch.nearest_distance > self.novelty_threshold).nonzero()[0].tolist():
            self._warn_if_novel(queries, [index for index in distant_indices if index not in queries.out_of_range])
        if self.batch_warning:
            for query_index in range(len(queries.parsed)):
                queries.add_warning(query_index, self.batch_warning)
        return batch

    def _attempt_prediction(self, queries: Queries, options: PredictOptions, strict: bool) -> PredictionBatch:
        adapter, case_count = self.get_adapter(options.method), len(self.cases)
        if not case_count:
            raise ConflictError("All cases of this model were forgotten; retain cases or retrain it.", code="no_cases")
        if (options.nte or 0) > case_count:
            message = f"nte is {options.nte}, but the model has only {case_count} cases; decrease nte."
            raise InputError(message, code="too_few_cases")
        nte = (
            (options.nte or min(adapter.fitted_method.nte, case_count))
            if adapter.fitted_method.method.uses_cases
            else 0
        )
        if options.where:
            allowed_mask = self._evaluate_filter(adapter, options.where)
            index = restrict_index(adapter.space.index, allowed_mask)
            adapter = replace(adapter, space=RetrievalSpace(index, adapter.space.states))
            self_matches = self._find_filtered_self_matches(queries, nte, allowed_mask)
            nte = min(nte, len(index))
        else:
            self_matches = self._find_self_matches(queries, nte) if queries.ids and nte else {}
        if strict and queries.row_errors:
            raise QueryError(queries.row_errors)

        block_size, blocks = ROWS_PER_BLOCK // max(nte, DIFFICULTY_SOURCE_COUNT), []
        for start in range(0, len(queries.parsed) or 1, block_size):
            exclusions = _build_exclusions(self_matches, start, block_size) if self_matches else None
            blocks.append(adapter.predict_block(queries.parsed[start : start + block_size], nte, exclusions))
        return blocks[0] if len(blocks) == 1 else PredictionBatch(*map(np.concatenate, zip(*blocks, strict=True)))

    def _evaluate_filter(self, adapter: CaseAdapter, where: Mapping[str, object]) -> BoolArray:
        if not adapter.fitted_method.method.uses_cases:
            message = (
                f"The method {adapter.fitted_method.method.name} retrieves no cases, so it does not support a filter."
            )
            raise InputError(message, code="filter_not_supported")
        allowed_mask = build_filter_mask(self.schema, self.cases, where)
        if not allowed_mask.any():
            raise InputError("No case matches the filter; relax its conditions.", code="no_matching_cases")
        return allowed_mask

    def _find_self_matches(self, queries: Queries, nte: int) -> dict[int, list[int]]:
        """Map each query index to the positions of the cases with the query's id, which must not be its sources."""
        self_matches = {}
        for query_index, case_id in queries.ids.items():
            positions = self.cases.find_duplicate_positions(case_id)
            if (available_count := len(self.cases) - len(positions)) < nte:
                message = f"nte is {nte}, but only {available_count} cases differ from this query in id; decrease nte."
                queries.row_errors.append(RowError(query_index, None, message, code="too_few_cases"))
            elif positions:
                self_matches[query_index] = positions
        return self_matches

    def _find_filtered_self_matches(self, queries: Queries, nte: int, allowed_mask: BoolArray) -> dict[int, list[int]]:
        """Find self-matches within `allowed_mask`. With a filter, having fewer than `nte` sources is only a warning."""
        self_matches, allowed_count = {}, np.count_nonzero(allowed_mask)
        for index in range(len(queries.parsed)):
            positions = self.cases.find_duplicate_positions(queries.ids[index]) if index in queries.ids else []
            positions = [position for position in positions if allowed_mask[position]]
            available_count = allowed_count - len(positions)
            if not available_count:
                message = "Only the case with this query's id matches the filter; relax its conditions."
                queries.row_errors.append(RowError(index, None, message, code="no_matching_cases"))
            elif positions:
                self_matches[index] = positions
            if 0 < available_count < nte:
                message = f"nte is {nte}, but the filter matches only {available_count} cases; all of them are used."
                queries.add_warning(index, Diagnostic(message, code="fewer_sources"))
        return self_matches

    def _warn_if_novel(self, queries: Queries, query_indices: list[int]) -> None:
        """Search all cases for `query_indices`, which are far from their sources but may be near another case."""
        parsed, ranges = self.schema.mask_hidden(queries.parsed[query_indices]), self.ranges
        distances = self._compute_nearest_distances(parsed, ranges.highs)
        # A few recently retained cases must not make every query with a recent date unusual.
        if ranges.stored_highs is not None and any(feature.column.kind == "date" for feature in self.schema.features):
            distances = np.minimum(distances, self._compute_nearest_distances(parsed, ranges.stored_highs))
        for query_index, distance in zip(query_indices, distances.tolist(), strict=True):
            if distance > self.novelty_threshold:
                queries.add_warning(query_index, NOVELTY_WARNING)

    def _compute_nearest_distances(self, parsed: Float64Array, highs: Float64Array) -> Float64Array:
        """Compute each row's encoded distance to the nearest case, with its dates moved back by weeks to `highs`."""
        parsed = parsed.copy()
        for values, feature, high in zip(parsed.T, self.schema.features, highs[:-1], strict=True):
            if feature.column.kind == "date" and high > -np.inf:
                values -= 7 * np.ceil(np.maximum(values - high, 0) / 7)
        return self.spaces[KNN.space].index.search(self.schema.encode(parsed), 1).distances[:, 0]


def _build_exclusions(self_matches: Mapping[int, list[int]], start: int, block_size: int) -> Exclusions | None:
    pairs = [(index, position) for index in range(block_size) for position in self_matches.get(start + index, ())]
    return Exclusions(*np.array(pairs).T) if pairs else None


def compute_intervals(
    predictor: Predictor, queries: Queries, batch: PredictionBatch, options: PredictOptions
) -> tuple[Float64Array, Float64Array]:
    """Compute the lower and upper bounds of `batch`. If one of `queries` has no interval, it gets NaN and a warning."""
    fitted, query_indices = predictor.get_fitted_method(options.method), range(len(batch.values))
    half_widths, reason = compute_half_widths(fitted.calibration, batch, options.coverage)
    unavailable_reasons = dict.fromkeys(query_indices, reason) if reason else {}
    if fitted.masked_calibration:
        is_masked = np.isnan(queries.parsed) @ predictor.schema.is_hidden
        masked_half_widths, _ = compute_half_widths(fitted.masked_calibration, batch, options.coverage)
        np.maximum(half_widths, masked_half_widths, out=half_widths, where=is_masked)
    if temporal := fitted.temporal_calibration:
        last_date = predictor.schema.features[temporal.feature_index].high
        if future_indices := (queries.parsed[:, temporal.feature_index] > last_date).nonzero()[0].tolist():
            future_half_widths, reason = compute_half_widths(temporal.calibration, batch, options.coverage)
            # An interval for a future date is never narrower than one within the training period.
            half_widths[future_indices] = np.maximum(half_widths, future_half_widths)[future_indices]
            if reason:
                unavailable_reasons |= dict.fromkeys(future_indices, reason)
    for query_index, has_unseen_category in queries.out_of_range.items():
        if has_unseen_category:
            unavailable_reasons[query_index] = "the model was not calibrated on unseen categories"
    if options.where:
        unavailable_reasons = dict.fromkeys(query_indices, "the model was not calibrated on filtered cases")
    if predictor.is_calibration_stale:
        unavailable_reasons = dict.fromkeys(query_indices, "the model was calibrated on hidden cells; retrain it")
    for query_index, reason in unavailable_reasons.items():
        half_widths[query_index] = np.nan
        queries.add_warning(query_index, Diagnostic(f"There is no interval: {reason}.", code="no_interval"))
    lower, upper = batch.values - half_widths, batch.values + half_widths
    return (np.maximum(lower, 0), np.maximum(upper, 0)) if predictor.schema.target.low >= 0 else (lower, upper)


def compute_half_widths(
    calibration: Calibration | None, batch: PredictionBatch, coverage: float
) -> tuple[Float64Array, str | None]:
    """Return the half-widths of `batch` at `coverage` and None, or NaN and the reason why `calibration` has none."""
    nte = batch.positions.shape[1]
    reason = calibration.find_unavailable_reason(nte, coverage) if calibration else "no rows were held out in training"
    if reason or not calibration:
        return np.full(len(batch.values), np.nan), reason
    return calibration.compute_half_widths(batch.difficulty_features, nte, coverage), None
