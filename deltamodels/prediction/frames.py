"""Predictions and new cases from Python inputs. `X` is a DataFrame, a 2-D array, a mapping or a list of mappings."""

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import orjson

from deltamodels._runtime import single_blas_thread
from deltamodels._typing import Float64Array
from deltamodels.errors import InputError, quote_value
from deltamodels.options import validate_options
from deltamodels.prediction.blocks import RowErrorCollector, compute_block_size
from deltamodels.prediction.case_validation import NewCase
from deltamodels.prediction.explanation import BlockExplainer
from deltamodels.prediction.predictor import ExplainOptions, PredictOptions, Predictor
from deltamodels.prediction.queries import Queries
from deltamodels.tables.columns import format_cell, normalize_key
from deltamodels.tables.floats import widen_floats

if TYPE_CHECKING:
    import pyarrow as pa


def predict_rows(predictor: Predictor, X: Any, options: Mapping[str, Any]) -> Float64Array:
    """Predict each row of `X`, shape (row_count,). `options` has the fields of `PredictOptions`."""
    rows, validated = _get_rows(predictor, X), validate_options(PredictOptions, options)
    blocks = _map_blocks(predictor, rows, validated, lambda queries: predictor.predict_batch(queries, validated).values)
    return np.concatenate(blocks)


def explain_rows(predictor: Predictor, X: Any, options: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Predict and explain each row of `X`. `options` has the fields of `ExplainOptions`."""
    rows, validated = _get_rows(predictor, X), validate_options(ExplainOptions, options)
    explainer = BlockExplainer(predictor, validated, len(rows))
    blocks = _map_blocks(predictor, rows, validated, lambda queries: explainer.explain_block(queries, orjson.loads))
    return [prediction for block in blocks for prediction in block]


def parse_rows(predictor: Predictor, X: Any) -> Queries:
    """Parse the rows of `X` as queries of `predictor`."""
    return _parse_block(predictor, _get_rows(predictor, X))


def _get_rows(predictor: Predictor, X: Any) -> list[Mapping[str, Any]] | pa.Table:
    records = _get_records(X)
    return _convert_to_table(predictor, X) if records is None else records


def _parse_block(predictor: Predictor, rows: list[Mapping[str, Any]] | pa.Table) -> Queries:
    parser = predictor.query_parser
    return parser.parse_records(rows) if isinstance(rows, list) else parser.parse_table(rows)


def _map_blocks[Result](
    predictor: Predictor,
    rows: list[Mapping[str, Any]] | pa.Table,
    options: PredictOptions,
    process: Callable[[Queries], Result],
) -> list[Result]:
    """Return the result of `process` for each block of `rows`, or raise the row errors of all blocks."""
    block_size = compute_block_size(predictor, options)
    with single_blas_thread:
        if len(rows) <= block_size:
            return [process(_parse_block(predictor, rows))]
        results, collector = [], RowErrorCollector()
        for start in range(0, len(rows), block_size):
            with collector.collect_errors(start, start + block_size >= len(rows)):
                results.append(process(_parse_block(predictor, rows[start : start + block_size])))
    return results


def convert_rows_to_cases(
    predictor: Predictor, X: Any, y: Any = None, ids: Iterable[str] | None = None
) -> list[NewCase]:
    """Convert the rows of `X`, flat or in the format of `NewCase`. `y` and `ids` override their values and ids."""
    records = _get_records(X)
    rows = _convert_to_table(predictor, X).to_pylist() if records is None else records
    overrides = {}
    if y is not None:
        overrides["value"] = np.ravel(np.asarray(widen_floats(y), object)).tolist()
    if ids is not None:
        overrides["id"] = np.ravel(np.asarray([ids] if isinstance(ids, str) else list(ids), object)).tolist()
    for name, column in overrides.items():
        if len(column) != len(rows):
            raise InputError(f"There are {len(rows):,} rows but {len(column):,} {name}s.", code="length_mismatch")
    cases = []
    for index, row in enumerate(rows):
        try:
            cases.append(_build_case(predictor, row, {name: column[index] for name, column in overrides.items()}))
        except InputError as error:
            raise InputError(f"Case {index}: {error} Nothing was changed.", code=error.code) from None
    return cases


def _build_case(predictor: Predictor, row: Mapping[str, Any], overrides: Mapping[str, Any]) -> NewCase:
    fields = {**(row if isinstance(row.get("features"), Mapping) else _split_row(predictor, row)), **overrides}
    value, target_name = fields.get("value"), predictor.schema.target.column.name
    if value is None:
        raise InputError(f"The target {quote_value(target_name)} is missing.", code="missing_target")
    if isinstance(value, np.number):
        fields["value"] = float(widen_floats(value))
    elif isinstance(value, bool) or not isinstance(value, int | float | str):
        fields["value"] = format_cell(value)
    return validate_options(NewCase, fields)


def _split_row(predictor: Predictor, row: Mapping[str, Any]) -> dict[str, Any]:
    """Split a flat `row` into the fields of `NewCase`."""
    fields: dict[str, Any] = {"features": {}}
    for name, cell in row.items():
        column = predictor.query_parser.find_column(str(name))
        if column == predictor.schema.target.column:
            fields["value"] = cell
        elif column is None and normalize_key(str(name)) == "id":
            fields["id"] = None if cell in (None, "") else format_cell(cell)
        else:
            fields["features"][str(name)] = cell
    return fields


def _get_records(X: Any) -> list[Mapping[str, Any]] | None:
    if isinstance(X, Mapping):
        return [X]
    return list(X) if isinstance(X, list | tuple) and all(isinstance(row, Mapping) for row in X) else None


def _convert_to_table(predictor: Predictor, X: Any) -> pa.Table:
    """Convert `X` to Arrow. Columns without names are taken as the features, in the order of the training table."""
    from deltamodels.tables.loading import convert_frame_to_cells

    cells = convert_frame_to_cells(X)
    if hasattr(X, "columns") and not all(isinstance(name, int) for name in X.columns):
        return cells
    names = [column.name for column in predictor.schema.columns if column.role in ("feature", "hidden")]
    if cells.num_columns != len(names):
        message = f"The array has {cells.num_columns} columns, but the model has {len(names)} features."
        raise InputError(message, code="length_mismatch")
    return cells.rename_columns(names)
