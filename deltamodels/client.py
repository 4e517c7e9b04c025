"""An HTTP client for the job routes of a deltamodels server."""

import hashlib
import re
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

import httpx

from deltamodels.errors import DeltaModelsError, InputError, check_unicode, quote_value
from deltamodels.jobs.schemas import PARTIAL_RESULTS_FILE, Job
from deltamodels.storage.filesystem import derive_model_name, write_atomically

POLL_SECONDS = 0.5
_RETRY_STATUSES = (502, 503, 504)


class RemoteError(DeltaModelsError):
    """A rejected request or an unreachable server. `code` is that of the server's problem details, if it sent any."""


class JobClient:
    """A client for the server at `url`, which authenticates with `api_key`.

    After the first response, requests are retried for `retry_seconds`, so that a server restart is not an error.
    Retries are safe, because every request that queues a job has an idempotency key.
    """

    def __init__(self, url: str, api_key: str | None = None, retry_seconds: float = 120) -> None:
        if not re.match(r"https?://[^/]", check_unicode(url)):
            raise InputError(
                f"The server URL {quote_value(url)} must have the form http://HOST:PORT.", code="invalid_url"
            )
        if api_key and not re.fullmatch(r"[!-~]+", api_key):
            raise InputError("The API key must be printable ASCII without spaces.", code="invalid_api_key")
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        try:
            self._http = httpx.Client(base_url=url, headers=headers, timeout=httpx.Timeout(300, connect=10))
        except httpx.InvalidURL as error:
            raise InputError(f"The server URL {quote_value(url)} is invalid: {error}", code="invalid_url") from None
        self._retry_seconds = retry_seconds
        self._has_received_response = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._http.close()

    def upload_table(self, path: Path) -> str:
        """Upload `path` and return the table's name, which ends in a checksum so that it replaces no other table."""
        content, stem = path.read_bytes(), "table"
        with suppress(InputError):
            stem = derive_model_name(path)[:80]
        name = f"{stem}-{hashlib.sha256(content).hexdigest()[:12]}"
        self._send_request("PUT", f"/v1/tables/{name}", content=content)
        return name

    def submit_study(self, spec: Mapping[str, Any], idempotency_key: str | None = None) -> Job:
        """Queue the study `spec`. A repeated `idempotency_key` returns the existing job."""
        return self._submit_job("/v1/studies", spec, idempotency_key)

    def train_cell(self, study_id: str, model_name: str, cell: Mapping[str, Any] | None) -> Job:
        """Queue a training of `model_name` with the settings of `cell` of `study_id`. None selects the best cell."""
        body = {"model": check_unicode(model_name), "cell": cell}
        return self._submit_job(f"/v1/studies/{_validate_job_id(study_id)}/train", body)

    def list_jobs(self, **filters: str | int | None) -> list[Job]:
        """Return the jobs that match `filters` (state, kind, limit, before), newest first."""
        query = {name: value for name, value in filters.items() if value is not None}
        return [Job.model_validate(job) for job in self._send_request("GET", "/v1/jobs", params=query).json()["jobs"]]

    def get_job(self, job_id: str) -> Job:
        """Return the current status of `job_id`."""
        return self._request_job("GET", f"/v1/jobs/{_validate_job_id(job_id)}")

    def cancel_job(self, job_id: str) -> Job:
        """Stop `job_id` and keep its finished units."""
        return self._request_job("POST", f"/v1/jobs/{_validate_job_id(job_id)}/cancel")

    def resume_job(self, job_id: str) -> Job:
        """Requeue the pending and failed units of `job_id`."""
        return self._request_job("POST", f"/v1/jobs/{_validate_job_id(job_id)}/resume")

    def delete_job(self, job_id: str) -> None:
        """Delete the finished job `job_id` and its results."""
        self._send_request("DELETE", f"/v1/jobs/{_validate_job_id(job_id)}")

    def wait_for_job(self, job_id: str, on_progress: Callable[[Sequence[Job]], None]) -> Job:
        """Poll `job_id` until it has finished, passing each status to `on_progress`."""
        while True:
            job = self.get_job(job_id)
            on_progress([job])
            if job.is_finished:
                return job
            time.sleep(POLL_SECONDS)

    def download_results(self, job: Job, output_directory: Path) -> list[Path]:
        """Download the files of the study `job` to `output_directory`, or its finished cells if it has no result."""
        study_route = f"/v1/studies/{_validate_job_id(job.id)}"
        if job.kind != "study":
            raise InputError(f"Job {job.id} is a {job.kind}; only a study has files to fetch.", code="wrong_job_kind")
        if job.result is None:
            routes = {output_directory / PARTIAL_RESULTS_FILE: f"{study_route}/results"}
        else:
            routes = {output_directory / name: f"{study_route}/files/{quote(name)}" for name in job.result["files"]}
        for path, route in routes.items():
            if not path.resolve().is_relative_to(output_directory.resolve()):
                message = f"The server lists the file {quote_value(path)}, outside {quote_value(output_directory)}."
                raise RemoteError(message, code="invalid_response")
            content = self._send_request("GET", route).content
            path.parent.mkdir(parents=True, exist_ok=True)
            with write_atomically(path) as file:
                file.write(content)
        if job.result is not None:
            (output_directory / PARTIAL_RESULTS_FILE).unlink(missing_ok=True)
        return list(routes)

    def _submit_job(self, route: str, body: Mapping[str, Any], idempotency_key: str | None = None) -> Job:
        key = quote(check_unicode(idempotency_key)) if idempotency_key else secrets.token_hex(16)
        return self._request_job("POST", route, json=body, headers={"Idempotency-Key": key})

    def _request_job(self, method: str, route: str, **options: Any) -> Job:
        return Job.model_validate_json(self._send_request(method, route, **options).content)

    def _send_request(self, method: str, route: str, **options: Any) -> httpx.Response:
        deadline = time.monotonic() + (self._retry_seconds if self._has_received_response else 0)
        while True:
            try:
                response = self._http.request(method, route, **options)
            except httpx.TransportError as error:
                if time.monotonic() >= deadline:
                    url = self._http.base_url.copy_with(username=None, password=None)
                    message = f"Cannot connect to {url} ({error}). Check --server and that the server is running."
                    raise RemoteError(message, code="server_unreachable") from None
            else:
                self._has_received_response = True
                if response.is_success:
                    return response
                if response.status_code not in _RETRY_STATUSES or time.monotonic() >= deadline:
                    raise _parse_error(response)
            time.sleep(POLL_SECONDS)


def _validate_job_id(job_id: str) -> str:
    if not re.fullmatch(r"\w+", job_id, re.ASCII):
        raise InputError(f"{quote_value(job_id)} is not a valid job id.", code="invalid_job_id")
    return job_id


def _parse_error(response: httpx.Response) -> RemoteError:
    problem = response.json() if "problem+json" in response.headers.get("content-type", "") else {}
    message = str(problem.get("detail", f"The server responded with {response.status_code} {response.reason_phrase}."))
    if response.status_code in (401, 403):
        message += " The API key is read from $DELTAMODELS_API_KEY."
    if "code" in problem:
        return RemoteError(message, code=str(problem["code"]))
    if response.status_code in _RETRY_STATUSES:
        return RemoteError(message, code="server_unreachable")
    return RemoteError(message, code="server_error")
