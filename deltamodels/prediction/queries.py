"""Parses queries from records or tables by the model's schema, and checks them against the ranges of its cases."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from math import ceil, inf, isnan, log10
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from deltamodels._typing import Float64Array
from deltamodels.cases.ranges import CaseRanges
from deltamodels.errors import CellError, Diagnostic, InputError, LimitError, RowError, find_close_match, quote_value
from deltamodels.preprocessing.case_ids import get_id_columns, join_id_cells
from deltamodels.preprocessing.encoders import DAYS_PER_YEAR, Feature
from deltamodels.preprocessing.schema import FieldBinding, InvalidCell, Schema, parse_row
from deltamodels.tables.columns import Column, match_name, normalize_key
from deltamodels.tables.options import COLUMN_LIMIT

if TYPE_CHECKING:
    import pyarrow as pa

CASE_ID_COLUMN = Column("id", "text", "id")  # Holds a query's case id, unless the model uses a column of that name.
HIDDEN_RANGE_STDS = 10  # The assumed range of a hidden column, in standard deviations.
MIN_CASES_FOR_RANGE = 20  # With fewer cases, a range counts as at least two standard deviations of the training.
MAX_UNKNOWN_NAMES = 5  # Further unknown columns of a query get no warning.


@dataclass(slots=True)
class Queries:
    """Parsed queries and their diagnostics, by query index. An invalid query keeps its row, so indices are stable."""

    parsed: Float64Array  # Shape (query_count, feature_count).
    get_raw_value: Callable[[int, int], object] = lambda query_index, feature_index: None  # For messages.
    ids: dict[int, str] = field(default_factory=dict)
    warnings: dict[int, list[Diagnostic]] = field(default_factory=dict)
    row_errors: list[RowError] = field(default_factory=list)
    # The keys are the queries with a missing or out-of-range value. True means that one is an unseen category.
    out_of_range: dict[int, bool] = field(default_factory=dict)
    range_remedy: str = "increase refuse_beyond"  # How the caller can avoid a `far_out_of_range` error.

    def add_warning(self, query_index: int, warning: Diagnostic) -> None:
        """Add `warning` to the query at `query_index`, unless it already has it."""
        warnings = self.warnings.setdefault(query_index, [])
        if warning not in warnings:
            warnings.append(warning)

    def add_cell_errors(self, invalid_cells: Iterable[InvalidCell]) -> None:
        """Add a row error for each of `invalid_cells`."""
        for query_index, column, cause in invalid_cells:
            message = f"Column {quote_value(column.name)}: {cause}."
            self.row_errors.append(RowError(query_index, column.name, message, code="invalid_cell"))


class ColumnMapping(NamedTuple):
    """The result of matching a query's column names to the columns of the model."""

    query_names: tuple[str, ...]
    bindings: list[FieldBinding]  # A feature that the query omits is bound to the model's name for it.
    id_names: dict[Column, str]  # The query's name for each column of its case id.
    errors: list[tuple[str, Diagnostic]]  # The missing and duplicate columns, by the model's name.
    warnings: list[Diagnostic]


class QueryParser:
    """Matches the column names of queries to `schema`, and parses their cells."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._columns_by_key = {normalize_key(column.name): column for column in schema.columns}
        self._last_mapping: ColumnMapping | None = None

    def find_column(self, name: str) -> Column | None:
        """Return the column of the model that a query's column `name` refers to, or None."""
        return self._columns_by_key.get(name) or self._columns_by_key.get(self._resolve_key(name))

    def parse_records(self, records: Sequence[Mapping[str, object]]) -> Queries:
        """Parse `records`, which map column names to cells. Invalid records are reported in `row_errors`."""

        def get_raw_value(query_index: int, feature_index: int) -> object:
            name, _, _ = self._get_mapping(tuple(records[query_index])).bindings[feature_index]
            return records[query_index].get(name)

        queries = Queries(np.empty((len(records), len(self._schema.features))), get_raw_value)
        for index, record in enumerate(records):
            mapping = self._get_mapping(tuple(record))
            queries.parsed[index], invalid_cells = parse_row(record, mapping.bindings, index)
            if invalid_cells or mapping.errors:
                queries.add_cell_errors(invalid_cells)
                queries.row_errors += [RowError(index, name, str(error), error.code) for name, error in mapping.errors]
            for warning in mapping.warnings:
                queries.add_warning(index, warning)
            if mapping.id_names:
                _set_case_id(queries, index, mapping.id_names, map(record.get, mapping.id_names.values()))
        return queries

    def parse_table(self, cells: pa.Table | pa.RecordBatch) -> Queries:
        """Parse one query per row of `cells`. Unknown columns are ignored; missing or duplicate ones raise an error."""
        import pyarrow as pa

        mapping = self._get_mapping(tuple(cells.column_names))
        if mapping.errors:
            raise InputError(" ".join(error for _, error in mapping.errors), code=mapping.errors[0][1].code)
        columns, nulls = dict(zip(cells.column_names, cells.columns, strict=True)), pa.nulls(len(cells), pa.string())
        arrays = [columns.get(name, nulls) for name, _, _ in mapping.bindings]
        parsed, invalid_cells = self._schema.parse_columns(arrays)
        queries = Queries(parsed, lambda query_index, feature_index: arrays[feature_index][query_index].as_py())
        queries.add_cell_errors(invalid_cells)
        id_rows = zip(*(cells[name].to_pylist() for name in mapping.id_names.values()), strict=True)
        for query_index, id_cells in enumerate(id_rows):
            _set_case_id(queries, query_index, mapping.id_names, id_cells)
        return queries

    def _get_mapping(self, names: tuple[str, ...]) -> ColumnMapping:
        mapping = self._last_mapping  # A client usually sends the same names in every query.
        if mapping is None or mapping.query_names != names:
            mapping = self._last_mapping = self._build_mapping(names)
        return mapping

    def _resolve_key(self, name: object) -> str:
        key = normalize_key(str(name))
        return key if key in self._columns_by_key else match_name(key, self._columns_by_key) or key

    def _build_mapping(self, names: tuple[str, ...]) -> ColumnMapping:
        if len(names) > COLUMN_LIMIT.maximum + 1:
            message = f"A query has {len(names):,} columns; the limit is {COLUMN_LIMIT.maximum:,}."
            raise LimitError(message, code="too_many_columns")
        names_by_key: dict[str, str] = {}
        errors = []
        for name in names:
            key = self._resolve_key(name)
            column = self._columns_by_key.get(key)
            if key in names_by_key and column and column.role in ("feature", "hidden", "id"):
                message = f"Columns {quote_value(names_by_key[key])} and {quote_value(name)} are the same; remove one."
                errors.append((column.name, Diagnostic(message, code="duplicate_column")))
            names_by_key.setdefault(key, name)
        known_keys = {*self._columns_by_key, CASE_ID_COLUMN.name}
        unknown_names = [name for key, name in names_by_key.items() if key not in known_keys][:MAX_UNKNOWN_NAMES]
        feature_names, id_names = [], self._find_id_names(names_by_key)
        for column in (feature.column for feature in self._schema.features):
            key = normalize_key(column.name)
            feature_names.append(names_by_key.get(key, column.name))
            if key not in names_by_key and column.role != "hidden":
                message = _describe_missing_column(column.name, unknown_names)
                errors.append((column.name, Diagnostic(message, code="missing_column")))
        warnings = [
            Diagnostic(f"Column {quote_value(name)} is not in the model and was ignored.", code="unknown_column")
            for name in unknown_names
        ]
        return ColumnMapping(names, self._schema.bind_fields(feature_names), id_names, errors, warnings)

    def _find_id_names(self, names_by_key: Mapping[str, str]) -> dict[Column, str]:
        """Return the model's id columns if `names_by_key` has all of them, and otherwise its "id" column, if any."""
        id_keys = {column: normalize_key(column.name) for column in get_id_columns(self._schema.columns)}
        if id_keys and all(key in names_by_key for key in id_keys.values()):
            return {column: names_by_key[key] for column, key in id_keys.items()}
        model_column = self._columns_by_key.get(CASE_ID_COLUMN.name)
        if CASE_ID_COLUMN.name in names_by_key and (model_column is None or model_column.role == "ignored"):
            return {CASE_ID_COLUMN: names_by_key[CASE_ID_COLUMN.name]}
        return {}


def _describe_missing_column(name: str, unknown_names: Iterable[str]) -> str:
    for unknown_name in unknown_names:
        if find_close_match(str(unknown_name), [name]):
            return f"Column {quote_value(unknown_name)} is not in the model; did you mean {quote_value(name)}?"
    return f"Column {quote_value(name)} is missing; send it empty or null if its value is unknown."


def _set_case_id(queries: Queries, query_index: int, columns: Iterable[Column], cells: Iterable[object]) -> None:
    cleaned_cells: list[object] = []
    for column, cell in zip(columns, cells, strict=True):
        try:
            cleaned_cells.append(column.clean_cell(cell))
        except CellError:  # An id is only compared with case ids, so a cell that cannot be parsed is used as text.
            cleaned_cells.append(cell)
    if (case_id := join_id_cells(cleaned_cells)) is not None:
        queries.ids[query_index] = case_id


class RangeChecker:
    """Compares the values of queries with the `ranges` of the cases, by default those in `schema`.

    The range and categories of a hidden column are cells of single cases, so they affect no warning or error.
    """

    def __init__(self, schema: Schema, ranges: CaseRanges | None = None) -> None:
        self._features, self._ranges = schema.features, ranges or CaseRanges.from_schema(schema)
        self._bounds = list(zip(self._ranges.lows[:-1].tolist(), self._ranges.highs[:-1].tolist(), strict=True))
        self._lower_bounds, self._upper_bounds = np.array(self._bounds).T.copy()
        for index, (feature, (low, high)) in enumerate(zip(self._features, self._bounds, strict=True)):
            if feature.column.is_label:  # The other codes are rare, and are looked up only when a query has one.
                self._lower_bounds[index], self._upper_bounds[index] = 0, self._ranges.count_leading_codes(index) - 1
            elif feature.column.kind == "date":  # Most queries are dated shortly after the last case.
                self._upper_bounds[index] += max(31, (high - low) / 4)
        self._is_hidden, self._hidden_indices = schema.is_hidden, np.flatnonzero(schema.is_hidden).tolist()

    def check_queries(self, queries: Queries, refuse_beyond: float) -> None:
        """Add a warning to `queries` per value out of range, or an error if it is over `refuse_beyond` ranges out."""
        # False for NaN, and for the negative codes of unseen categories.
        in_range = (queries.parsed >= self._lower_bounds) & (queries.parsed <= self._upper_bounds)
        if self._hidden_indices:
            in_range |= self._is_hidden
            self._check_hidden_magnitudes(queries, refuse_beyond)
        if np.logical_and.reduce(in_range, None):
            return
        invalid_cells = {(error.query, error.column) for error in queries.row_errors}
        for feature_index in np.flatnonzero(~in_range.all(0)).tolist():
            if feature_index in self._ranges.codes:
                query_indices = np.flatnonzero(~in_range[:, feature_index])
                codes = queries.parsed[query_indices, feature_index]
                in_range[query_indices, feature_index] = self._ranges.contains_codes(feature_index, codes)
                # A category that only retained cases have needs no warning, but it was not calibrated either.
                queries.out_of_range |= dict.fromkeys(query_indices[codes < 0].tolist(), True)
        for query_index, feature_index in np.argwhere(~in_range).tolist():
            feature, number = self._features[feature_index], float(queries.parsed[query_index, feature_index])
            column, raw_value = feature.column, queries.get_raw_value(query_index, feature_index)
            is_unseen_category, bounds = column.is_label and not isnan(number), self._bounds[feature_index]
            queries.out_of_range[query_index] = queries.out_of_range.get(query_index) or is_unseen_category
            if refuse_beyond and self._compute_range_excess(feature, number, *bounds) > refuse_beyond:
                cause = f"{quote_value(raw_value)} is too far outside {_format_range(column, *bounds)}"
                _add_range_error(queries, query_index, column, cause)
            elif (query_index, column.name) not in invalid_cells:
                queries.add_warning(query_index, _build_range_warning(column, number, raw_value, bounds))

    def _compute_range_excess(self, feature: Feature, number: float, low: float, high: float) -> float:
        """Return how many ranges `number` lies outside `low` to `high`. A date's range is at least one year."""
        if feature.is_one_hot or low >= high or feature.column.kind == "time":
            return 0  # These columns have no range that could serve as a unit.
        span = max(high - low, DAYS_PER_YEAR if feature.column.kind == "date" else 0)
        if self._ranges.case_count < MIN_CASES_FOR_RANGE and feature.scale != 1:
            span = max(span, 2 * feature.scale)  # Otherwise the last few cases could reject every new one.
        return max(low - number, number - high) / span

    def _check_hidden_magnitudes(self, queries: Queries, refuse_beyond: float) -> None:
        for feature_index in self._hidden_indices:
            feature = self._features[feature_index]
            is_too_large = abs(queries.parsed[:, feature_index]) > _compute_magnitude_limit(feature, refuse_beyond)
            for query_index in is_too_large.nonzero()[0].tolist():
                _add_range_error(
                    queries, query_index, feature.column, "the value is too far outside the training range"
                )


def _compute_magnitude_limit(feature: Feature, refuse_beyond: float) -> float:
    """Return the largest accepted magnitude of the hidden `feature`, from its mean and standard deviation."""
    if not refuse_beyond or feature.scale == 1:  # Categories, constants and unscaled numbers have no deviation.
        return inf
    # Both are rounded up to a power of ten: exact values from two versions would reveal a case that only one has.
    center, scale = (
        10.0 ** min(ceil(log10(term)), 308) if term else 0 for term in (abs(feature.center), feature.scale)
    )
    return center + (1 + refuse_beyond) * HIDDEN_RANGE_STDS * scale


def _format_range(column: Column, low: float, high: float) -> str:
    bounds = f"{column.format_number(low)} to {column.format_number(high)}" if low <= high else "no case has a value"
    return f"the range of the cases ({bounds})"


def _add_range_error(queries: Queries, query_index: int, column: Column, cause: str) -> None:
    message = f"Column {quote_value(column.name)}: {cause}; correct it, or {queries.range_remedy}."
    queries.row_errors.append(RowError(query_index, column.name, message, code="far_out_of_range"))


def _build_range_warning(column: Column, number: float, raw_value: object, bounds: tuple[float, float]) -> Diagnostic:
    prefix = f"Column {quote_value(column.name)}"
    if isnan(number):
        return Diagnostic(f"{prefix} is empty and was treated as a missing value.", code="missing_value")
    if column.is_label:
        return Diagnostic(f"{prefix}: no case has the category {quote_value(raw_value)}.", code="unseen_category")
    message = f"{prefix}: {quote_value(raw_value)} is outside {_format_range(column, *bounds)}."
    return Diagnostic(message, code="out_of_range")
