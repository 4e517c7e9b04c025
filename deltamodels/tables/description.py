"""The summary of a table that `deltamodels inspect` prints and an upload returns. It does not import pyarrow."""

from typing import TYPE_CHECKING

import numpy as np
from pydantic import BaseModel, Field

from deltamodels.errors import get_codes
from deltamodels.tables.columns import Column, Kind, Role

if TYPE_CHECKING:
    from deltamodels.tables.table import Table

_MAX_EXAMPLES = 5
_MAX_EXAMPLE_LENGTH = 60


class ColumnDescription(BaseModel, frozen=True):
    """The summary of one column. A hidden column has only its name, kind and role."""

    name: str
    kind: Kind
    role: Role
    rule: str | None = Field(None, description="The parse rule, if it differs from the default for the kind.")
    missing: int | None = Field(None, description="The number of empty or invalid cells.")
    distinct: int | None = None
    min: bool | int | float | str | None = None
    max: bool | int | float | str | None = None
    examples: list[str] | None = Field(None, description="The most frequent categories, or the first ids or texts.")


class TableDescription(BaseModel, frozen=True):
    """The summary of a table."""

    sha256: str
    rows: int
    columns: list[ColumnDescription]
    notes: list[str] = Field(description="What was skipped or assumed, with row numbers.")
    note_codes: list[str] = Field([], description="The code of each note.")


def describe_table(table: Table) -> TableDescription:
    """Summarize `table` and each of its columns."""
    columns = [_describe_column(table, column) for column in table.columns]
    notes: list[str] = list(table.notes)
    codes = get_codes(table.notes)
    return TableDescription(sha256=table.digest, rows=len(table), columns=columns, notes=notes, note_codes=codes)


def _describe_column(table: Table, column: Column) -> ColumnDescription:
    description = ColumnDescription(name=column.name, kind=column.kind, role=column.role)
    return description if column.role == "hidden" else description.model_copy(update=_compute_summary(table, column))


def _compute_summary(table: Table, column: Column) -> dict[str, object]:
    if column.is_label and (column.kind == "text" or column.role == "id"):  # too many values to normalize in Python
        cells = table.cells[column.name]
        labels = cells.drop_null().unique()
        examples = [label[:_MAX_EXAMPLE_LENGTH] for label in labels[:_MAX_EXAMPLES].to_pylist()]
        return {"missing": cells.null_count, "distinct": len(labels), "examples": examples}
    parsed = table.parse_column(column.name)
    values = parsed.values[~np.isnan(parsed.values)]
    summary: dict[str, object] = {"rule": _describe_rule(column), "missing": len(table) - len(values), "distinct": 0}
    if column.is_label:
        counts = np.bincount(values.astype(np.int64), minlength=len(parsed.keys))
        top_indices = np.argsort(-counts, kind="stable")[:_MAX_EXAMPLES]
        examples = [parsed.labels[index][:_MAX_EXAMPLE_LENGTH] for index in top_indices]
        summary.update(distinct=len(counts), examples=examples)
    elif len(values):
        values.sort()
        summary["distinct"] = 1 + int(np.count_nonzero(values[1:] != values[:-1]))
        summary.update(min=column.format_number(values[0]), max=column.format_number(values[-1]))
    return summary


def _describe_rule(column: Column) -> str | None:
    conditions = {
        "decimal comma": column.decimal == ",",
        f"in {column.unit}": column.unit,
        f"{column.first} first": column.first,
        "spreadsheet day counts": column.serial,
        f"{column.width} digits": column.width,
    }
    return ", ".join(phrase for phrase, applies in conditions.items() if applies) or None
