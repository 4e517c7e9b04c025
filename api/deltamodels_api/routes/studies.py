"""Routes that queue a study, return its results, and train a model from one of its cells."""

from pathlib import Path
from typing import Annotated, Any

from anyio import to_thread
from fastapi import APIRouter, Body, Response
from fastapi.responses import FileResponse
from pydantic import BaseModel, ConfigDict, Field

from deltamodels.errors import ConflictError, NotFoundError, quote_value
from deltamodels.jobs import tasks
from deltamodels.jobs.queue import JobQueue
from deltamodels.jobs.schemas import Job, JobRequest
from deltamodels.storage.filesystem import Home
from deltamodels.storage.table_store import get_table_path, merge_upload_options
from deltamodels.studies.kinds import parse_spec
from deltamodels_api.auth import requires
from deltamodels_api.dependencies import HomeDep, Service, ServiceDep
from deltamodels_api.routes.jobs import JobSubmissionRoute, SubmitterDep

SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; img-src data:; style-src 'unsafe-inline'",
    "X-Content-Type-Options": "nosniff",
}
"""Reports and figures contain user-supplied text, so a browser must not run scripts or fetch resources for them."""

SpecBody = Annotated[
    dict[str, Any],
    Body(
        description="A factorial or learning-curve spec, whose `table` is the name of an uploaded table.",
        examples=[{"kind": "factorial", "table": "airfoil", "target": "SSPL", "epochs": [10, 100], "nte": [1, 5]}],
    ),
]

router = APIRouter(prefix="/v1/studies", tags=["studies"], route_class=JobSubmissionRoute)


class StudySize(BaseModel):
    """The number of work units and result cells of a study."""

    units: int
    cells: int


class CellTrainingRequest(BaseModel):
    """The cell of a study whose settings are used to train a model."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    model: str = Field(description="The model that gets the new version.")
    cell: dict[str, Any] | None = Field(
        None, description="The level of each factor that has several. Default: the summary's `best_cell`."
    )


@router.post("", status_code=202)
@requires("change")
def queue_study(body: SpecBody, home: HomeDep, submitter: SubmitterDep) -> Job:
    """Validate a spec against its table and queue it."""
    spec = parse_spec(body)

    def build_request(job_directory: Path) -> JobRequest:
        merged_spec = merge_upload_options(home, spec.table, spec)
        return tasks.build_study_request(merged_spec, submitter.link_table, job_directory)

    return submitter.submit_job(spec, build_request)


@router.post("/plan", name="size_study")
@requires("change")
def plan_study(body: SpecBody, home: HomeDep) -> StudySize:
    """Validate a spec against its table and return its size, without queuing it."""
    spec = parse_spec(body)
    spec = merge_upload_options(home, spec.table, spec)
    units = tasks.plan_study(spec, {field: get_table_path(home, name) for field, name in spec.tables().items()})
    return StudySize(units=len(units), cells=sum(unit.cells for unit in units))


@router.get("/{id}/results", response_class=Response, responses={200: {"content": {"text/csv": {}}}})
@requires("read")
async def get_results(id: str, service: ServiceDep) -> Response:
    """Return one CSV row per finished cell of the study `id`."""
    return await _get_output_or_preview(service, id, "results.csv", "text/csv")


@router.get("/{id}/summary", response_class=Response, responses={200: {"content": {"application/json": {}}}})
@requires("read")
async def get_summary(id: str, service: ServiceDep) -> Response:
    """Return the analysis of the finished cells of the study `id`. `partial` is true until it has succeeded."""
    return await _get_output_or_preview(service, id, "summary.json", "application/json")


@router.get("/{id}/report", response_class=Response, responses={200: {"content": {"text/html": {}}}})
@requires("read")
def get_report(id: str, home: HomeDep) -> Response:
    """Return the self-contained HTML report of the study `id`, which must have succeeded."""
    return get_file(id, "report.html", home)


@router.get("/{id}/files/{name:path}", response_class=Response, responses={200: {"content": {"*/*": {}}}})
@requires("read")
def get_file(id: str, name: str, home: HomeDep) -> Response:
    """Return the file `name`, such as a figure, from `result.files` of the study `id`."""
    return _create_file_response(home, _get_study(home, id), name)


@router.post("/{id}/train", status_code=202)
@requires("change")
def train_cell(id: str, body: CellTrainingRequest, home: HomeDep, submitter: SubmitterDep) -> Job:
    """Queue the training of `model` with the settings of `cell`, on the table that the study `id` used."""

    def build_request(job_directory: Path) -> JobRequest:
        study = _get_study(home, id)
        options = tasks.get_cell_options(study, home.jobs / study.id, body.cell)
        input_paths = tasks.verify_inputs(home.jobs / study.id, study.request)

        def link_study_input(table_name: str, directory: Path) -> Path:
            return tasks.link_input(input_paths[directory.name], directory)

        return tasks.build_training_request(body.model, study.name, options, link_study_input, job_directory)

    return submitter.submit_job(body, build_request)


def _get_study(home: Home, job_id: str) -> Job:
    with JobQueue(home.jobs) as queue:
        return queue.get(job_id, "study")


async def _get_output_or_preview(service: Service, job_id: str, name: tasks.PreviewName, media_type: str) -> Response:
    home = service.home
    job = await to_thread.run_sync(_get_study, home, job_id)
    if job.result is not None:
        return _create_file_response(home, job, name)
    # One process renders all previews. Requests that wait for it must not exhaust the default thread pool.
    content = await to_thread.run_sync(tasks.render_preview, home.jobs, job.id, name, limiter=service.bulk_limiter)
    return Response(content, media_type=media_type, headers=_build_headers(job))


def _create_file_response(home: Home, job: Job, name: str) -> FileResponse:
    if job.result is None:
        remedy = "resume it" if job.is_finished else "retry when it has succeeded"
        message = f"The study has no output files in state {job.state}; {remedy}. Its results are available."
        raise ConflictError(message, code="job_not_finished")
    if name not in job.result["files"]:
        raise NotFoundError(f"File {quote_value(name)} is not in the job's `result.files`.", code="file_not_found")
    return FileResponse(home.jobs / job.id / tasks.OUTPUTS_DIRECTORY / name, headers=_build_headers(job))


def _build_headers(job: Job) -> dict[str, str]:
    return {**SECURITY_HEADERS, "Job-State": job.state}
