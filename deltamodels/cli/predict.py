"""The `deltamodels predict` command."""

import sys
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, BinaryIO

import click

from deltamodels.cli.options import OUTPUT_PATH, TABLE_PATH, add_model_options, home_option
from deltamodels.cli.progress import print_diagnostics
from deltamodels.errors import InputError, get_codes, quote_value
from deltamodels.model import load_model
from deltamodels.options import parse_flag_values
from deltamodels.prediction.file_scoring import FileScorer, ScoreOptions
from deltamodels.storage.filesystem import Home, write_atomically


@click.command()
@click.argument("name")
@click.argument("table", type=TABLE_PATH)
@click.option("--out", type=OUTPUT_PATH, help="Default: standard output.")
@add_model_options(ScoreOptions)
@home_option
def predict(name: str, table: Path, out: Path | None, home: Home, **flags: Any) -> None:
    """Score TABLE with the model NAME.

    Writes CSV: the input columns, then prediction, lower, upper, warnings, error, model_version, model_revision,
    warning_codes and error_codes. Exits with status 1 if no row was scored.
    """
    options = parse_flag_values(ScoreOptions, flags)
    snapshot = load_model(name, home.root, options.version, options.revision).snapshot
    scorer = FileScorer(snapshot.predictor, options, snapshot.version_info)
    with _open_output(out) as file:
        file.writelines(scorer.stream_csv(table))
        file.flush()
    print_diagnostics("Note", scorer.notes, get_codes(scorer.notes))
    if scorer.failed_count == scorer.row_count:
        cause = "see the column 'error'" if scorer.row_count else "the table has none"
        raise InputError(f"No row was scored; {cause}.", code="no_rows_scored")
    messages = [
        f"Scored {scorer.row_count - scorer.failed_count:,} of {scorer.row_count:,} rows with {quote_value(name)}, "
        f"version {snapshot.version}, revision {snapshot.revision}."
    ]
    if scorer.failed_count:
        messages.append(f"{scorer.failed_count:,} could not be scored; see the column 'error'.")
    leakage_note = ", so their errors are optimistic" if scorer.known_count else ""
    messages.append(f"{scorer.known_count:,} are already cases{leakage_note}.")
    click.echo(" ".join(messages), err=True)


def _open_output(out: Path | None) -> AbstractContextManager[BinaryIO]:
    """Open `out`, or standard output. A regular file is replaced atomically; a pipe or device cannot be."""
    if out is None:
        return nullcontext(sys.stdout.buffer)
    return out.open("wb") if out.exists() and not out.is_file() else write_atomically(out.resolve())
