"""The `deltamodels jobs` command."""

import os
from typing import TYPE_CHECKING, get_args

import click

from deltamodels.cli.progress import format_job_status, show_job_progress
from deltamodels.errors import ConflictError, DeltaModelsError, quote_value
from deltamodels.jobs.schemas import Job, JobKind, JobState

if TYPE_CHECKING:
    from deltamodels.client import JobClient

server_option = click.option(
    "--server",
    metavar="URL",
    envvar="DELTAMODELS_SERVER",
    default="http://127.0.0.1:8000",
    help="Default: $DELTAMODELS_SERVER, else http://127.0.0.1:8000. A key is read from $DELTAMODELS_API_KEY.",
)
job_argument = click.argument("job_id", metavar="JOB")


def create_client(server: str) -> JobClient:
    """Return a client for the URL `server`, with the API key from the environment."""
    from deltamodels.client import JobClient

    return JobClient(server, os.environ.get("DELTAMODELS_API_KEY", "").strip())


def wait_with_progress(client: JobClient, job_id: str) -> Job:
    """Show the progress of the job `job_id` until it finishes, and return it."""
    try:
        with show_job_progress() as on_progress:
            return client.wait_for_job(job_id, on_progress)
    except KeyboardInterrupt:
        raise DeltaModelsError(f"Interrupted; job {job_id} continues on the server.", code="interrupted") from None


def require_success(job: Job) -> None:
    """Print the outcome of the finished `job`, or raise its error."""
    if job.state == "failed":
        raise DeltaModelsError(f"The {job.kind} failed: {job.error}", code=job.error_code or "unclassified")
    if job.state != "succeeded":
        raise DeltaModelsError(f"The job is {job.state}.", code="job_cancelled")
    result = job.result or {}
    if failed_cell_count := result.get("failed_cells"):
        click.echo(f'{failed_cell_count:,} of {job.cells:,} cells have no score; see the column "error".', err=True)
    if job.kind == "training":
        click.echo(f"Stored {quote_value(result['model'])}, version {result['version']}.", err=True)
        if result["waiting"]:
            click.echo(f"It is NOT live and waits for promotion: {'; '.join(result['waiting'])}.", err=True)


@click.group()
def jobs() -> None:
    """List, follow, cancel, resume and delete a server's jobs."""


@jobs.command("list")
@click.option("--state", type=click.Choice(get_args(JobState)))
@click.option("--kind", type=click.Choice(get_args(JobKind)))
@click.option("--limit", type=click.IntRange(1, 1000), default=20, show_default=True)
@server_option
def list_jobs(server: str, **filters: str | int | None) -> None:
    """List the newest jobs."""
    with create_client(server) as client:
        recent_jobs = client.list_jobs(**filters)
    width = max((len(job.name) for job in recent_jobs), default=0)
    for job in recent_jobs:
        submitted_at = job.submitted_at.astimezone()
        click.echo(
            f"{job.id}  {submitted_at:%Y-%m-%d %H:%M}  {job.kind:<8}  {job.name:<{width}}  {format_job_status([job])}"
        )
    if not recent_jobs:
        click.echo("No jobs.", err=True)


@jobs.command("show")
@job_argument
@server_option
def show_job(job_id: str, server: str) -> None:
    """Print a job as JSON."""
    with create_client(server) as client:
        click.echo(client.get_job(job_id).model_dump_json(indent=2))


@jobs.command("follow")
@job_argument
@server_option
def follow_job(job_id: str, server: str) -> None:
    """Wait for a job to finish. The exit status is 0 if it succeeded."""
    with create_client(server) as client:
        require_success(wait_with_progress(client, job_id))


@jobs.command("cancel")
@job_argument
@server_option
def cancel_job(job_id: str, server: str) -> None:
    """Stop a job, keeping its finished cells."""
    with create_client(server) as client:
        job = client.cancel_job(job_id)
    if job.state != "cancelled":
        raise ConflictError(f"The job cannot be cancelled ({format_job_status([job])}).", code="job_not_cancellable")
    click.echo(format_job_status([job]), err=True)


@jobs.command("resume")
@job_argument
@server_option
def resume_job(job_id: str, server: str) -> None:
    """Requeue a job's unfinished and failed units."""
    with create_client(server) as client:
        click.echo(format_job_status([client.resume_job(job_id)]), err=True)


@jobs.command("delete")
@job_argument
@server_option
def delete_job(job_id: str, server: str) -> None:
    """Delete a finished job and its results."""
    with create_client(server) as client:
        client.delete_job(job_id)
