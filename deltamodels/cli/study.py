"""The `deltamodels study` command."""

import json
import logging
import re
import signal
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from deltamodels.cli.jobs import create_client, job_argument, require_success, server_option, wait_with_progress
from deltamodels.cli.options import home_option
from deltamodels.cli.progress import print_diagnostics, show_job_progress
from deltamodels.cli.serve import scheduler_option
from deltamodels.errors import DeltaModelsError
from deltamodels.jobs.schemas import PARTIAL_RESULTS_FILE, Job
from deltamodels.options import split_assignment
from deltamodels.storage.filesystem import Home, derive_model_name

if TYPE_CHECKING:
    from deltamodels.client import JobClient
    from deltamodels.studies.spec import StudySpec

DIRECTORY_PATH = click.Path(file_okay=False, path_type=Path)
workers_option = click.option(
    "--workers", type=click.IntRange(1, 1024), help="Worker processes on this machine. Default: one for each core."
)
spec_argument = click.argument("path", metavar="SPEC", type=click.Path(exists=True, dir_okay=False, path_type=Path))


@click.group()
def study() -> None:
    """Run factorial and learning-curve studies, here or on a server.

    SPEC is a JSON or TOML file. Its table path is relative to the spec, or else to the current directory.
    """


@study.command("run")
@spec_argument
@click.option("--out", type=DIRECTORY_PATH, help="The directory for the results. Default: SPEC's name with -results.")
@workers_option
@scheduler_option
def run_study(path: Path, out: Path | None, workers: int | None, scheduler: str | None) -> None:
    """Run a study on this machine or a Dask cluster. If it is interrupted, the same command resumes it."""
    from deltamodels.jobs.offline import run_studies

    spec, base_directory = _load_spec(path)
    out = out or Path(f"{path.stem}-results")
    logging.getLogger("deltamodels.jobs").setLevel(logging.ERROR)  # The progress line shows the cluster state.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with show_job_progress() as on_progress:
            [job] = run_studies([(spec, out)], workers, base_directory, on_progress, scheduler)
    except KeyboardInterrupt:
        raise DeltaModelsError("Interrupted; run the same command to resume.", code="interrupted") from None
    _print_outcome(job, out)


@study.command("plan")
@spec_argument
def print_study_size(path: Path) -> None:
    """Check a spec against its table and print its size. Nothing is run."""
    from deltamodels.jobs.tasks import plan_study

    spec, base_directory = _load_spec(path)
    units = plan_study(spec, {field: base_directory / name for field, name in spec.tables().items()})
    click.echo(f"{len(units):,} units, {sum(unit.cells for unit in units):,} cells")


@study.command("submit")
@spec_argument
@click.option("--out", type=DIRECTORY_PATH, help="Follow the study, and fetch its results into this directory.")
@click.option("--key", help="An idempotency key: submitting again with it gives the same job.")
@server_option
def submit_study(path: Path, out: Path | None, key: str | None, server: str) -> None:
    """Upload a spec's table, queue the study and print its id. A table that is not a file names an upload."""
    spec, base_directory = _load_spec(path)
    with create_client(server) as client:
        body = spec.model_dump(mode="json")
        for section in (body, body.get("split", {})):
            if section.get("table") and (base_directory / section["table"]).is_file():
                section["table"] = client.upload_table(base_directory / section["table"])
        job = client.submit_study(body, key)
        click.echo(job.id)
        click.echo(f"Submitted {job.units:,} units, {job.cells:,} cells.", err=True)
        if out:
            _wait_and_download(client, job.id, out)


@study.command("fetch")
@job_argument
@click.option("--out", type=DIRECTORY_PATH, help="The directory for the results. Default: the id with -results.")
@click.option("--now", is_flag=True, help="Do not wait: fetch the cells so far.")
@server_option
def fetch_results(job_id: str, out: Path | None, now: bool, server: str) -> None:
    """Wait for a submitted study, and download its results."""
    out = out or Path(f"{job_id}-results")
    with create_client(server) as client:
        if now:
            click.echo(
                "\n".join(f"Wrote {file}" for file in client.download_results(client.get_job(job_id), out)), err=True
            )
        else:
            _wait_and_download(client, job_id, out)


@study.command("train")
@click.argument("source", metavar="STUDY")
@click.option("--name", help="The model's name. Default: the table's.")
@click.option(
    "--cell",
    metavar="FACTOR=LEVEL",
    multiple=True,
    help="Such as method=difference or hidden=20,10, once for each factor with several levels. Default: the best cell.",
)
@home_option
@server_option
def train_cell(source: str, name: str | None, cell: tuple[str, ...], home: Home, server: str) -> None:
    """Train one cell of a study into a model. STUDY is the directory of a `study run`, or a submitted study's id."""
    levels = dict(map(_parse_level, cell)) or None
    if Path(source).exists() or not re.fullmatch("[0-9a-f]{16}", source):
        from deltamodels.cli.train import train_and_report
        from deltamodels.jobs.offline import find_study, find_study_tables
        from deltamodels.jobs.tasks import get_cell_options

        job_directory, job = find_study(Path(source))
        options, paths = get_cell_options(job, job_directory, levels), find_study_tables(Path(source), job)
        train_and_report(
            home, name or derive_model_name(paths["table"]), paths["table"], options, paths.get("test_table")
        )
        return
    with create_client(server) as client:
        training_job = client.train_cell(source, name or client.get_job(source).name, levels)
        click.echo(training_job.id)
        require_success(wait_with_progress(client, training_job.id))


def _load_spec(path: Path) -> tuple[StudySpec, Path]:
    """Return the spec at `path`, and the directory that its table paths are relative to."""
    from deltamodels.studies.kinds import read_spec

    spec = read_spec(path)
    is_relative_to_cwd = not (path.parent / spec.table).is_file() and Path(spec.table).is_file()
    return spec, Path() if is_relative_to_cwd else path.parent


def _wait_and_download(client: JobClient, job_id: str, out: Path) -> None:
    job = wait_with_progress(client, job_id)
    client.download_results(job, out)
    _print_outcome(job, out)


def _print_outcome(job: Job, out: Path) -> None:
    for table_info in job.request["readings"].values():
        print_diagnostics("Note", table_info["notes"], table_info.get("note_codes", ()))
    if (out / PARTIAL_RESULTS_FILE).exists():
        click.echo(f"Wrote the {job.progress.cells_done:,} finished cells to {out / PARTIAL_RESULTS_FILE}.", err=True)
    require_success(job)
    click.echo(f"Wrote {job.cells:,} cells to {out / 'results.csv'}. The report is {out / 'report.html'}.", err=True)


def _parse_level(assignment: str) -> tuple[str, Any]:
    factor, text = split_assignment(assignment)
    try:
        return factor, json.loads(text)
    except ValueError:
        return factor, text
