"""The `deltamodels train` command."""

import json
import shlex
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from deltamodels._runtime import freeze_garbage_at_exit
from deltamodels.cli.options import TABLE_PATH, add_model_options, home_option
from deltamodels.cli.progress import print_diagnostics, show_training_progress
from deltamodels.errors import quote_value
from deltamodels.options import parse_flag_values
from deltamodels.storage.filesystem import Home, derive_model_name
from deltamodels.training.options import TrainOptions, VersionOptions

if TYPE_CHECKING:
    from deltamodels.model import Model
    from deltamodels.storage.manifest import Evaluation, Manifest, MethodRecord

MAX_PRINTED_EDITS = 10


@click.command()
@click.argument("table", type=TABLE_PATH, required=False)
@click.option("--name", help="The model's name. Default: the file's.")
@add_model_options(VersionOptions)
@click.option(
    "--contradicted",
    type=click.IntRange(1, 1000),
    metavar="N",
    help="List the N cases that their neighbors contradict most, which are often typing errors.",
)
@home_option
def train(table: Path | None, name: str | None, contradicted: int | None, home: Home, **flags: Any) -> None:
    """Train a new version of a model on TABLE, and print each method's scores on held-out rows.

    A new version inherits the live version's target, column roles, options and case edits. Without TABLE, the model
    given by --name is trained on its current cases.
    """
    if (name := name or (derive_model_name(table) if table else None)) is None:
        raise click.UsageError("Specify TABLE, or --name to retrain a model on its current cases.")
    options = parse_flag_values(VersionOptions, flags)
    test_path = Path(options.split.table) if options.split.table else None
    freeze_garbage_at_exit()
    model = train_and_report(home, name, table, options, test_path)
    if contradicted:
        click.echo("Cases that their neighbors contradict most:")
        for case in model.contradicted(contradicted):
            features = json.dumps(case["features"], ensure_ascii=False)
            click.echo(
                f"  {quote_value(case['id'])}: {case['value']:,.7g}, expected {case['expected']:,.7g}  {features}"
            )


def train_and_report(
    home: Home, name: str, table: Path | None, options: TrainOptions, test_path: Path | None = None
) -> Model:
    """Train a version of the model `name` on `table` with `options`, print its scores and warnings, and return it."""
    from deltamodels.training.pipeline import train_version

    with show_training_progress() as on_progress:
        model = train_version(home, name, table, options, on_progress, test_path=test_path)
    manifest, predictor = model.manifest, model.predictor
    print_diagnostics("Note", manifest.notes, manifest.note_codes)
    for evaluation in filter(None, (manifest.evaluation, manifest.latest_evaluation)):
        click.echo("\n".join(_format_scores(evaluation, manifest.methods if evaluation is manifest.evaluation else {})))
    if not manifest.evaluation:
        click.echo("The table has too few rows for a test split, so the model has no scores or intervals.", err=True)
    print_diagnostics("Warning", manifest.warnings, manifest.warning_codes)
    if manifest.outliers:
        click.echo(
            f"`deltamodels cases list {name} --outliers` shows the outliers. To use one:\n"
            f"  deltamodels cases correct {name} ID --value VALUE, or --confirm if its value is right",
            err=True,
        )
    click.echo(
        f"Stored {quote_value(name)}, version {model.version}, with {len(predictor.cases):,} cases. "
        f"The default method is {predictor.get_fitted_method(None).method.name}.",
        err=True,
    )
    _print_version_status(name, model.version, manifest, home)
    return model


def _print_version_status(name: str, version: int, manifest: Manifest, home: Home) -> None:
    for case_id, reason in islice(manifest.unfit.items(), MAX_PRINTED_EDITS):
        message = f"The edit of case {quote_value(case_id)} is stored but not applied: {reason}."
        print_diagnostics("Warning", [message], ["case_incompatible"])
    if (omitted_count := len(manifest.unfit) - MAX_PRINTED_EDITS) > 0:
        click.echo(f"`deltamodels models show {name}` lists {omitted_count:,} more unapplied edits.", err=True)
    if manifest.waiting:
        home_flag = "" if home == Home.find() else f" --home {shlex.quote(str(home.root))}"
        click.echo(
            f"Version {version} is NOT live and waits for promotion: {'; '.join(manifest.waiting)}. To make it live:\n"
            f"  deltamodels models promote {name} {version}{home_flag}",
            err=True,
        )
    elif version > 1:
        click.echo(f"It is live; `deltamodels models rollback {name}` restores the previous version.", err=True)


def _format_scores(evaluation: Evaluation, settings: Mapping[str, MethodRecord]) -> Iterator[str]:
    subset = "latest rows, from earlier ones only" if evaluation.split.startswith("time:") else "held-out rows"
    yield f"Scores on the {evaluation.test_rows:,} {subset} (split: {evaluation.split}):"
    header = f"  {'method':<20}{'R²':>8}{'RMSE':>12}{'MAE':>12}"
    yield f"{header}{'epochs':>8}{'ntr':>5}{'nte':>5}" if settings else header
    for method, score in evaluation.scores.items():
        r2 = "" if score.r2 is None else f"{score.r2:.4f}"
        line = f"  {method:<20}{r2:>8}{score.rmse:>12,.6g}{score.mae:>12,.6g}"
        if record := settings.get(method):
            line += f"{record.epochs or '':>8}{record.ntr or '':>5}{record.nte or '':>5}"
        yield line.rstrip()
    if evaluation.recurring_rows:
        yield f"  {evaluation.recurring_rows:,} of these rows have the same features as a training row."
