"""How the live version's file options apply to a new file.

The new file is read as `inspect` and its upload show it. An earlier choice only resolves what it leaves ambiguous.
"""

import codecs
from collections.abc import Iterator
from contextlib import suppress
from itertools import combinations
from pathlib import Path
from typing import Any

from deltamodels.errors import Diagnostic, TableError, get_codes, quote_value
from deltamodels.storage.bundle import Bundle
from deltamodels.tables.columns import Column, match_name
from deltamodels.tables.loading import load_table
from deltamodels.tables.options import ColumnOverride, FileOptions, ReadOptions, resolve_column_overrides
from deltamodels.tables.readers.detection import open_table
from deltamodels.tables.table import Table
from deltamodels.training.options import TrainOptions

_LAYOUT_FIELDS = ("encoding", "separator", "header_row", "sheet")


def resolve_layout(path: Path, overrides: TrainOptions, live: Bundle) -> tuple[dict[str, Any], list[str]]:
    """Return the fewest layout options of `live` that are needed to read `path`, and the resulting column names.

    None is needed if `overrides` and detection find a table of this model, in an encoding that is not a guess.
    """
    previous = {field: live.manifest.options[field] for field in _LAYOUT_FIELDS}
    previous = {
        field: value for field, value in previous.items() if value is not None and getattr(overrides, field) is None
    }
    target = overrides.target or live.schema.target.column.name

    def read_names(layout: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
        with open_table(path, overrides.model_copy(update=layout)) as (_, raw):
            names, is_encoding_assumed = raw.names, "encoding_assumed" in get_codes(raw.notes)
        if is_encoding_assumed and "encoding" in previous and _is_other_code_page(previous["encoding"]):
            with suppress(TableError):
                return read_names(layout | {"encoding": previous["encoding"]})
        return layout, names

    def find_layout() -> tuple[dict[str, Any], list[str]] | None:
        for field_count in range(1, len(previous) + 1):
            for items in combinations(previous.items(), field_count):
                with suppress(TableError):
                    layout, names = read_names(dict(items))
                    if match_name(target, names):
                        return layout, names
        return None

    try:
        layout, names = read_names({})
    except TableError:
        if resolved := find_layout():
            return resolved
        raise
    # A table with most of the model's columns is the intended one, even if it lacks the target.
    known_count = sum(match_name(column.name, names) is not None for column in live.schema.columns)
    if match_name(target, names) or 2 * known_count > len(live.schema.columns):
        return layout, names
    if previous.get("header_row") == 0:  # This file has a header, which would become a row.
        del previous["header_row"]
    return find_layout() or (layout, names)


def _is_other_code_page(encoding: str) -> bool:
    """Return whether `encoding` is an alternative to Windows-1252 for text that is not UTF-8."""
    name = codecs.lookup(encoding).name
    return not name.startswith("utf") and name not in ("ascii", "cp1252", "iso8859-1")


def describe_inherited_option(field: str, value: object) -> Diagnostic:
    """Return the note that the layout option `field` was inherited with `value`."""
    message = (
        f"The file is ambiguous and is read with the live version's --{field.replace('_', '-')} {quote_value(value)}."
    )
    return Diagnostic(message, code="file_option_inherited")


def load_with_previous_rules(path: Path, options: TrainOptions, names: list[str], live: Bundle) -> Table:
    """Load `path`, whose columns are `names`. Ambiguous columns take their date order or decimal mark from `live`."""
    fallbacks = {fallback.name: fallback for fallback in _iter_fallbacks(live, names)}
    table = load_table(path, options, options.target, fallbacks.values())
    is_inherited = not {"date_order_inherited", "decimal_mark_inherited"}.isdisjoint(get_codes(table.notes))
    if is_inherited and any(_contradicts(column, fallbacks[column.name], options) for column in table.columns):
        return load_table(path, options, options.target)  # Another column shows that the conventions have changed.
    return table


def _iter_fallbacks(live: Bundle, names: list[str]) -> Iterator[ColumnOverride]:
    """Yield, for each of `names`, the rule of that column in `live`, or else the one that its options specify."""
    previous = FileOptions.model_validate({field: live.manifest.options[field] for field in FileOptions.model_fields})
    columns = {match_name(column.name, names): column for column in live.schema.columns}
    marks = {match_name(name, names): mark for name, mark in previous.column_decimal.items()}
    # A decimal point is also the rule of a column of integers, so it counts only if it was specified or inherited.
    has_only_points = all(column.decimal == "." for column in live.schema.columns)
    default_mark = "." if has_only_points and "decimal_mark_inherited" in live.manifest.note_codes else previous.decimal
    for override in resolve_column_overrides(names, ReadOptions(dates=previous.dates), None):
        column = columns.get(override.name, Column(override.name, "text"))
        mark = "," if column.decimal == "," else marks.get(override.name, default_mark)
        yield ColumnOverride(override.name, decimal=mark, date_order=column.first or override.date_order)


def _contradicts(column: Column, fallback: ColumnOverride, options: FileOptions) -> bool:
    if match_name(column.name, [*options.column_dates, *options.column_decimal]):
        return False
    return (fallback.decimal, column.decimal) == (".", ",") or {fallback.date_order, column.first} == {"day", "month"}


def find_reading_blockers(
    live: Bundle, table: Table, overrides: FileOptions, options: FileOptions
) -> Iterator[Diagnostic]:
    """Yield a promotion blocker if `table`, read with `options`, rests on a guess that `overrides` do not confirm."""
    previous = live.manifest.options
    if previous["sheet"] is not None and overrides.sheet is None and len(table.sheets) > 1:
        sheet, known_sheets = table.sheets[0], live.manifest.sheets  # Format 1 did not record them.
        if options.sheet is not None:  # It was inherited, but a new sheet may supersede it.
            is_doubtful = not set(table.sheets) <= set(known_sheets)
        else:  # The default sheet may be one that the user has passed over before.
            is_doubtful = sheet in known_sheets[1:] if known_sheets else not match_name(previous["sheet"], [sheet])
        if is_doubtful:
            reason = f"it was trained on {quote_value(sheet)} without --sheet, and another sheet may be intended"
            yield Diagnostic(reason, code="sheet_unconfirmed")
    had_decimal_comma = "," in (previous["decimal"], *previous["column_decimal"].values())
    has_only_points = all(column.decimal == "." for column in table.columns)
    if had_decimal_comma and has_only_points and "thousands_separator_assumed" in get_codes(table.notes):
        reason = 'its commas were read as thousands separators, but the live version has --decimal ","'
        yield Diagnostic(reason, code="decimal_mark_unconfirmed")
