"""The content of a single case in a form that every version of a model can read: cells by column name."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import orjson

from deltamodels.cases.case_base import CaseBase, get_metadata_columns, get_visible_columns
from deltamodels.errors import CellError, quote_value
from deltamodels.preprocessing.case_ids import convert_row_to_numbers
from deltamodels.preprocessing.schema import Schema, parse_row
from deltamodels.tables.columns import Column, match_name

Cell = bool | int | float | str | None
Cells = dict[str, Cell]


class ParsedCase(NamedTuple):
    """One row of the `CaseBase` arrays with the same names."""

    visible_json: bytes
    parsed: list[float]
    value: float
    metadata: list[float]


def to_portable_cell(column: Column, value: object) -> Cell:
    """Clean `value`. A date that needs the parse rule of `column` becomes ISO 8601, as rules differ by version."""
    days = column.parse(value) if column.first or column.serial else None
    return column.format_number(days) if isinstance(days, float) else column.clean_cell(value)


def to_portable_cells(column_values: Iterable[tuple[Column, object]]) -> Cells:
    """Convert `column_values` to cells. Only features keep empty cells, as other values may just have been omitted."""
    cells = ((column, to_portable_cell(column, value)) for column, value in column_values if column.role != "ignored")
    return {column.name: cell for column, cell in cells if cell is not None or column.role == "feature"}


def align_cell_names(cells: Mapping[str, Cell], columns: Iterable[Column]) -> Cells:
    """Rename `cells` to the matching names of `columns`, and drop the cells that match none."""
    names = {column.name for column in columns}
    matches = ((name if name in names else match_name(name, names), cell) for name, cell in cells.items())
    return {column_name: cell for column_name, cell in matches if column_name}


def coerce_cells(columns: Iterable[Column], cells: Mapping[str, Cell]) -> Cells:
    """Return a cleaned cell from `cells` for each of `columns`. Errors omit the value, as its column may be hidden."""
    coerced_cells: Cells = {}
    for column in columns:
        try:
            cell = None if column.role == "ignored" else column.clean_cell(cells.get(column.name))
        except CellError:
            message = f"its value in {_describe_column(column)} is invalid for the kind {column.kind}"
            raise CellError(message, code="invalid_cell") from None
        if (column.role == "target" and cell is None) or (column.role == "feature" and column.name not in cells):
            raise CellError(f"it has no value for {_describe_column(column)}", code="missing_column")
        coerced_cells[column.name] = cell
    return coerced_cells


def _describe_column(column: Column) -> str:
    return "a hidden column" if column.role == "hidden" else f"column {quote_value(column.name)}"


def parse_case(schema: Schema, cells: Mapping[str, Cell]) -> ParsedCase:
    """Parse the portable `cells` of a case by `schema`, with hidden ones as NaN. Raise CellError if incompatible."""
    cells = coerce_cells(schema.columns, align_cell_names(cells, schema.columns))  # Raises for any invalid cell.
    feature_cells = {column.name: cells[column.name] for column in schema.columns if column.role == "feature"}
    parsed, _ = parse_row(feature_cells, schema.bind_fields(feature.column.name for feature in schema.features))
    value, *metadata = convert_row_to_numbers(cells, [schema.target.column, *get_metadata_columns(schema)])[0].tolist()
    visible_json = orjson.dumps({column.name: cells[column.name] for column in get_visible_columns(schema)})
    return ParsedCase(visible_json, parsed, value, metadata)


def is_stored_case(schema: Schema, cases: CaseBase, position: int, case: ParsedCase) -> bool:
    """Return whether `case` equals the one at `position` of `cases`, in its numbers and in its visible spelling."""
    stored_numbers = [*cases.parsed[position], cases.values[position], *cases.metadata[position]]
    numbers = [*case.parsed, case.value, *case.metadata]
    if cases.erased[position] or not np.array_equal(stored_numbers, numbers, equal_nan=True):
        return False
    stored_cells, cells = orjson.loads(cases.visible_json[position]), orjson.loads(case.visible_json)
    return all(
        to_portable_cell(column, stored_cells.get(column.name)) == to_portable_cell(column, cells[column.name])
        for column in get_visible_columns(schema)
    )
