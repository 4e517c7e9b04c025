"""The `deltamodels inspect` command."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from deltamodels.cli.options import TABLE_PATH, add_model_options
from deltamodels.cli.progress import format_diagnostics
from deltamodels.options import parse_flag_values
from deltamodels.tables.description import ColumnDescription, TableDescription, describe_table
from deltamodels.tables.loading import load_table
from deltamodels.tables.options import ReadOptions


@click.command()
@click.argument("table", type=TABLE_PATH)
@click.option("--json", "as_json", is_flag=True, help="Print JSON, in the form of an upload's reply.")
@click.option("--target", help="Also report the rows that have no value in this column.")
@add_model_options(ReadOptions)
def inspect(table: Path, as_json: bool, target: str | None, **flags: Any) -> None:
    """Show the inferred kind, role and range of each column of TABLE. `train` takes the same reading options."""
    description = describe_table(load_table(table, parse_flag_values(ReadOptions, flags), target))
    click.echo(description.model_dump_json(indent=2) if as_json else "\n".join(_format_description(description)))


def _format_description(description: TableDescription) -> Iterator[str]:
    rows = [["column", "kind", "role", "missing", "distinct", "values"], *map(_format_column, description.columns)]
    widths = [min(40, max(map(len, texts))) for texts in zip(*rows, strict=True)]
    yield f"Rows: {description.rows:,}. Columns: {len(description.columns):,}."
    for row in rows:
        line = "  ".join(
            f"{text:{alignment}{width}}" for text, alignment, width in zip(row, "<<<>><", widths, strict=True)
        )
        yield "".join(character if character.isprintable() else " " for character in line).rstrip()  # No escape codes.
    yield from format_diagnostics("Note", description.notes, description.note_codes)


def _format_column(column: ColumnDescription) -> list[str]:
    values = "" if column.min is None else f"{column.min} to {column.max}"
    if column.kind == "boolean":
        values = values.lower().replace(" to ", ", ")
    if column.examples:
        examples = column.examples[: 1 if column.kind == "text" else 3]
        values = ", ".join(examples if len(examples) == column.distinct else [*examples, "..."])
    counts = ["" if count is None else f"{count:,}" for count in (column.missing, column.distinct)]
    return [column.name, column.kind, column.role, *counts, f"{values} ({column.rule})" if column.rule else values]
