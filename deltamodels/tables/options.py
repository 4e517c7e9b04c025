"""Reading options, their resolution to per-column overrides, and the limits on table size."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from deltamodels.errors import InputError, LimitError, TableError, quote_value
from deltamodels.tables.columns import DateOrder, DecimalMark, Kind, Role, match_name, resolve_name

ColumnNames = Annotated[tuple[str, ...], BeforeValidator(lambda names: (names,) if isinstance(names, str) else names)]
DateOrderOption = Literal["day-first", "month-first"]

ROLE_FIELDS: dict[str, Role] = {
    "ignore": "ignored",
    "id": "id",
    "show": "shown",
    "hide": "hidden",
    "feature": "feature",
}
_DATE_ORDERS: dict[str | None, DateOrder] = {"day-first": "day", "month-first": "month"}


class FileOptions(BaseModel):
    """The format of a file. Column names match regardless of case, whitespace and Unicode form."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    decimal: DecimalMark | None = Field(None, description="The decimal mark of the file's numbers.")
    column_decimal: dict[str, DecimalMark] = Field({}, description="The decimal mark of one column.")
    dates: DateOrderOption | None = Field(None, description="How to read dates like 01/02/2024.")
    column_dates: dict[str, DateOrderOption] = Field({}, description="How to read one column's dates.")
    sheet: str | None = Field(None, description="The workbook's sheet, or the archive's file, that holds the table.")
    header_row: int | None = Field(
        None, ge=0, le=1000, description="The row that holds the column names, counted from 1; 0 if there is none."
    )
    separator: str | None = Field(
        None, pattern=r"^(tab|[\t !#-/:-@\[-`{-~])$", description='The character between fields, or "tab".'
    )
    encoding: str | None = Field(None, description="The text encoding, if not UTF-8, UTF-16 or Windows-1252.")


class ReadOptions(FileOptions):
    """The format of a file, and the roles and kinds of its columns."""

    ignore: ColumnNames = Field((), description="A column to exclude.")
    id: ColumnNames = Field((), description="A column that identifies a case and is not a feature.")
    show: ColumnNames = Field((), description="A column to show with sources but not to use as a feature.")
    hide: ColumnNames = Field((), description="A column to use as a feature but never to show.")
    feature: ColumnNames = Field((), description="A column to use as a feature even if it looks like an id or text.")
    column_kind: dict[str, Kind] = Field({}, description="A column's kind, instead of the inferred one.")


DEFAULT_READ_OPTIONS = ReadOptions()


def merge_options(defaults: Mapping[str, Any], overrides: ReadOptions, names: Sequence[str]) -> dict[str, Any]:
    """Return the fields of `defaults`, updated with those that are set in `overrides`.

    Roles and per-column settings are merged by column, and defaults for columns that are not in `names` are dropped.
    """
    # None resets a training option, but leaves the target and the file options unspecified.
    requested = {
        field: value
        for field, value in overrides
        if field in overrides.model_fields_set
        and (value is not None or field not in ("target", *FileOptions.model_fields))
    }
    merged = {**defaults, **requested}

    def drop_overridden(columns: Iterable[str], overridden: Iterable[str]) -> list[str]:
        excluded = {None, *(match_name(name, names) for name in overridden)}
        return [name for name in columns if match_name(name, names) not in excluded]

    reassigned = [name for field in ROLE_FIELDS for name in getattr(overrides, field)]
    if "target" in merged:
        reassigned.append(merged["target"])
    for field, default in defaults.items():
        value = getattr(overrides, field)
        if field in ROLE_FIELDS:
            merged[field] = (*drop_overridden(default, reassigned), *value)
        elif isinstance(value, dict):
            merged[field] = {name: default[name] for name in drop_overridden(default, value)} | value
    return merged


@dataclass(frozen=True, slots=True)
class ColumnOverride:
    """The options that apply to one column. A field that is None is inferred."""

    name: str
    role: Role | None = None
    kind: Kind | None = None
    decimal: DecimalMark | None = None
    date_order: DateOrder | None = None
    fallback: ColumnOverride | None = None
    """Its `decimal` and `date_order` apply only where the cells would otherwise be rejected as ambiguous."""


def resolve_column_overrides(names: Sequence[str], options: ReadOptions, target: str | None) -> list[ColumnOverride]:
    """Return the override that `options` and `target` specify for each of the column `names`, in order."""
    requested_roles: list[tuple[str, Role]] = [] if target is None else [(target, "target")]
    requested_roles += [(name, role) for field, role in ROLE_FIELDS.items() for name in getattr(options, field)]
    roles: dict[str, Role] = {}
    for requested_name, role in requested_roles:
        name = resolve_name(requested_name, names)
        if roles.setdefault(name, role) != role:
            message = f"Column {quote_value(name)} is assigned two roles, {roles[name]} and {role}; choose one."
            raise TableError(message, code="conflicting_options")

    def resolve_keys[T](settings: Mapping[str, T]) -> dict[str, T]:
        return {resolve_name(name, names): setting for name, setting in settings.items()}

    kinds, marks = resolve_keys(options.column_kind), resolve_keys(options.column_decimal)
    date_options = resolve_keys(options.column_dates)
    orders = {name: _DATE_ORDERS.get(date_options.get(name, options.dates)) for name in names}
    return [ColumnOverride(name, roles.get(name), kinds.get(name), marks.get(name), orders[name]) for name in names]


@dataclass(frozen=True, slots=True)
class Limit:
    """An upper limit, counted in `unit`, whose `default` the environment variable `variable` overrides."""

    variable: str
    default: int
    unit: str

    @property
    def maximum(self) -> int:
        """The current value of the limit."""
        setting = os.environ.get(self.variable, str(self.default))
        if not setting.isdecimal():
            raise InputError(f"{self.variable} must be an integer, not {quote_value(setting)}.", code="invalid_setting")
        return int(setting)

    def check(self, amount: int) -> None:
        """Raise LimitError if `amount` exceeds the limit."""
        if amount > self.maximum:
            message = f"The table has more than {self.maximum:,} {self.unit}, the limit set by {self.variable}."
            raise LimitError(message, code="table_too_large")


BYTE_LIMIT = Limit("DELTAMODELS_MAX_TABLE_BYTES", 1 << 30, "bytes")
UNPACKED_BYTE_LIMIT = Limit("DELTAMODELS_MAX_UNPACKED_BYTES", 1 << 30, "bytes when unpacked")
ROW_LIMIT = Limit("DELTAMODELS_MAX_TABLE_ROWS", 20_000_000, "rows")
COLUMN_LIMIT = Limit("DELTAMODELS_MAX_TABLE_COLUMNS", 2_000, "columns")
CELL_LIMIT = Limit("DELTAMODELS_MAX_TABLE_CELLS", 200_000_000, "cells")
SHEET_CELL_LIMIT = Limit("DELTAMODELS_MAX_SHEET_CELLS", 30_000_000, "cells in a sheet")


def check_shape(row_count: int, column_count: int) -> None:
    """Raise LimitError if `row_count`, `column_count` or their product exceeds its limit."""
    COLUMN_LIMIT.check(column_count)
    ROW_LIMIT.check(row_count)
    CELL_LIMIT.check(row_count * column_count)
