"""Routes for queued jobs, and the submission logic that trainings and studies share."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Depends, Header, Query, Request, Response
from pydantic import BaseModel

from deltamodels.jobs.queue import JobQueue
from deltamodels.jobs.schemas import IdempotencyKey, Job, JobKind, JobRequest, JobState, compute_request_digest
from deltamodels.jobs.tasks import link_input
from deltamodels.storage.table_store import get_table_path
from deltamodels_api.auth import ScopedRoute, requires
from deltamodels_api.dependencies import HomeDep
from deltamodels_api.errors import get_route_path

router = APIRouter(prefix="/v1/jobs", tags=["jobs"], route_class=ScopedRoute)


class JobSubmissionRoute(ScopedRoute):
    """A route whose JSON body, if it has one, is a study spec or training options."""

    max_body_bytes = 1 << 20


class JobSubmitter:
    """A dependency that queues the job of the current request."""

    def __init__(
        self,
        home: HomeDep,
        request: Request,
        response: Response,
        idempotency_key: Annotated[
            str | None,
            Header(min_length=1, max_length=255, description="Repeating a request with this key returns the same job."),
        ] = None,
    ) -> None:
        self._home, self._response, self._key = home, response, idempotency_key
        self._path = get_route_path(request.scope)
        self._root_path = request.scope.get("root_path", "").rstrip("/")

    def link_table(self, name: str, directory: Path) -> Path:
        """Link the uploaded table `name` into `directory`, and return the new path."""
        try:
            return link_input(get_table_path(self._home, name), directory)
        except FileNotFoundError:  # The table was replaced or deleted after the lookup. A second lookup shows which.
            return link_input(get_table_path(self._home, name), directory)

    def submit_job(self, body: BaseModel, build_request: Callable[[Path], JobRequest]) -> Job:
        """Queue the result of `build_request(job_directory)`. `body` identifies a repeated request."""
        idempotency_key = None
        if self._key:
            digest = compute_request_digest([self._path, body.model_dump(mode="json")])
            idempotency_key = IdempotencyKey(self._key, digest)
        with JobQueue(self._home.jobs) as queue:
            job = queue.submit(build_request, idempotency_key)
        self._response.headers["Location"] = f"{self._root_path}{router.prefix}/{job.id}"
        return job


SubmitterDep = Annotated[JobSubmitter, Depends()]


class JobList(BaseModel):
    """One page of jobs."""

    jobs: list[Job]


@router.get("")
@requires("read")
def list_jobs(
    home: HomeDep,
    state: JobState | None = None,
    kind: JobKind | None = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    before: Annotated[str | None, Query(description="The last job of the previous page.")] = None,
) -> JobList:
    """List up to `limit` jobs that match `state` and `kind`, newest first."""
    with JobQueue(home.jobs) as queue:
        return JobList(jobs=queue.list_jobs(state, kind, limit, before))


@router.get("/{id}")
@requires("read")
def get_job(id: str, home: HomeDep) -> Job:
    """Return the job `id`."""
    with JobQueue(home.jobs) as queue:
        return queue.get(id)


@router.post("/{id}/cancel")
@requires("change")
def cancel_job(id: str, home: HomeDep) -> Job:
    """Cancel the job `id` and keep its finished cells. A job that has finished or is publishing is not changed."""
    with JobQueue(home.jobs) as queue:
        return queue.cancel(id)


@router.post("/{id}/resume")
@requires("change")
def resume_job(id: str, home: HomeDep) -> Job:
    """Queue the unfinished and failed units of the job `id` again."""
    with JobQueue(home.jobs) as queue:
        return queue.resume(id)


@router.delete("/{id}", status_code=204)
@requires("change")
def delete_job(id: str, home: HomeDep) -> None:
    """Delete the finished job `id` with its results and its copy of the table. A published version is kept."""
    with JobQueue(home.jobs) as queue:
        queue.delete(id)
