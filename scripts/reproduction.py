"""Study execution and result loading for the reproductions of the paper and the poster."""

from collections.abc import Mapping
from pathlib import Path

import click
import pyarrow as pa
from pyarrow import csv

from deltamodels.cli.progress import show_job_progress
from deltamodels.errors import DeltaModelsError
from deltamodels.jobs.offline import run_studies
from deltamodels.studies.spec import StudySpec


def run_named_studies(
    specs: Mapping[str, StudySpec],
    output_directory: Path,
    table_directory: Path,
    workers: int | None,
    scheduler: str | None,
) -> None:
    """Run each of `specs` into `output_directory / name`. Table paths are relative to `table_directory`."""
    studies = [(spec, output_directory / name) for name, spec in specs.items()]
    try:
        with show_job_progress() as on_progress:
            jobs = run_studies(studies, workers, table_directory, on_progress, scheduler)
    except KeyboardInterrupt:
        raise click.ClickException("Interrupted. Run the same command to resume.") from None
    except DeltaModelsError as error:
        raise click.ClickException(str(error)) from None
    if failures := [f"{job.name}: {job.error}" for job in jobs if job.state != "succeeded"]:
        raise click.ClickException("\n".join(failures))


def read_results(study_directory: Path, schema: pa.Schema) -> pa.Table:
    """Read results.csv in `study_directory` with the column types of `schema`."""
    options = csv.ConvertOptions(column_types=schema, strings_can_be_null=True)
    return csv.read_csv(study_directory / "results.csv", convert_options=options)
