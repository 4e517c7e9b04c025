"""The `deltamodels cases` command."""

import sys
from itertools import islice
from pathlib import Path
from typing import Any

import click
import orjson

from deltamodels.cli.options import TABLE_PATH, add_model_options, home_option
from deltamodels.cli.progress import print_diagnostics
from deltamodels.errors import InputError, quote_value
from deltamodels.options import parse_flag_values, split_assignment
from deltamodels.prediction.frames import convert_rows_to_cases
from deltamodels.registry.case_editor import CaseEditor, EditResult
from deltamodels.registry.descriptions import BrowseOptions, get_case, iter_cases
from deltamodels.registry.model_cache import ModelCache
from deltamodels.storage.filesystem import Home
from deltamodels.tables.options import FileOptions

MAX_PRINTED_WARNINGS = 10

confirm_option = click.option("--confirm", is_flag=True, help="Accept a value that is far from its prediction.")


@click.group()
def cases() -> None:
    """Browse, retain, correct and forget a model's cases, without retraining."""


@cases.command("list")
@click.argument("name")
@add_model_options(BrowseOptions, exclude=("limit", "offset"))
@click.option("--limit", type=click.IntRange(0, 2**53), help="Maximum number of cases. Default: all.")
@home_option
def list_cases(name: str, limit: int | None, home: Home, **flags: Any) -> None:
    """Print the cases of the model NAME in the order of their ids, as a line of JSON each."""
    for case in islice(iter_cases(ModelCache(home).get(name), parse_flag_values(BrowseOptions, flags)), limit):
        sys.stdout.buffer.write(orjson.dumps(vars(case), option=orjson.OPT_APPEND_NEWLINE))


@cases.command("show")
@click.argument("name")
@click.argument("case_id", metavar="ID")
@home_option
def show_case(name: str, case_id: str, home: Home) -> None:
    """Print one case."""
    click.echo(orjson.dumps(vars(get_case(ModelCache(home).get(name), case_id)), option=orjson.OPT_INDENT_2))


@cases.command("retain")
@click.argument("name")
@click.argument("table", type=TABLE_PATH)
@confirm_option
@add_model_options(FileOptions)
@home_option
def retain_cases(name: str, table: Path, confirm: bool, home: Home, **flags: Any) -> None:
    """Add the rows of TABLE (features, target, optional ids) as cases, atomically, and print their ids."""
    from deltamodels.tables.loading import ROW_ERROR_COLUMN, stream_cells

    cache = ModelCache(home)
    predictor = cache.get(name).predictor
    options, columns = parse_flag_values(FileOptions, flags), predictor.schema.columns
    batches = stream_cells(
        table,
        options,
        columns,
        include_target=True,
        report_note=lambda note: print_diagnostics("Note", [note], [note.code]),
    )
    rows = [row for batch in batches for row in batch.to_pylist()]
    for row_index, row in enumerate(rows):
        if row_error := row.pop(ROW_ERROR_COLUMN):
            raise InputError(
                f"Case {row_index} cannot be read: {row_error.rstrip('.')}. Nothing was changed.", code="malformed_row"
            )
    result = CaseEditor(cache, name).retain(convert_rows_to_cases(predictor, rows), confirm=confirm)
    click.echo("".join(f"{case_id}\n" for case_id in result.ids), nl=False)
    _print_edit_result("Retained", result)


@cases.command("correct")
@click.argument("name")
@click.argument("case_id", metavar="ID")
@click.option("--value", metavar="VALUE", help="The corrected value.")
@click.option("--set", "cells", multiple=True, metavar="COLUMN=VALUE", help="A corrected feature. Repeatable.")
@confirm_option
@home_option
def correct_case(name: str, case_id: str, value: str | None, cells: tuple[str, ...], confirm: bool, home: Home) -> None:
    """Change a case's value or some of its features. It keeps its id. --confirm alone accepts an outlier."""
    features = dict(map(split_assignment, cells))
    _print_edit_result(
        "Corrected", CaseEditor(ModelCache(home), name).correct(case_id, features, value, confirm=confirm)
    )


@cases.command("forget")
@click.argument("name")
@click.argument("ids", metavar="ID...", nargs=-1, required=True)
@home_option
def forget_cases(name: str, ids: tuple[str, ...], home: Home) -> None:
    """Remove cases from every version and erase their content. This cannot be undone."""
    _print_edit_result("Forgot", CaseEditor(ModelCache(home), name).forget(ids))


def _print_edit_result(verb: str, result: EditResult) -> None:
    print_diagnostics("Warning", result.warnings[:MAX_PRINTED_WARNINGS], result.warning_codes)
    case_count = len(set(result.ids))
    noun = "case" if case_count == 1 else "cases"
    click.echo(
        f"{verb} {case_count:,} {noun}. {quote_value(result.model)} is at revision {result.revision}.",
        err=True,
    )
