"""Studies without a server. The queue is stored in a hidden subdirectory of the output directory."""

import json
import os
import shutil
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from filelock import Timeout

from deltamodels.errors import ConflictError, InputError, NotFoundError, quote_value
from deltamodels.jobs.coordinator import create_coordinator_lock, create_executor, run_coordinator
from deltamodels.jobs.executors.local import LocalExecutor
from deltamodels.jobs.queue import JobQueue
from deltamodels.jobs.schemas import PARTIAL_RESULTS_FILE, IdempotencyKey, Job, JobRequest, compute_request_digest
from deltamodels.jobs.settings import validate_scheduler_address
from deltamodels.jobs.tasks import OUTPUTS_DIRECTORY, build_study_request, copy_input, read_finished_cells
from deltamodels.storage.filesystem import compute_checksum, write_atomically
from deltamodels.storage.manifest import read_versioned_json
from deltamodels.studies.outputs import get_numerics_versions, write_results
from deltamodels.studies.spec import StudySpec

STATE_DIRECTORY = ".study"
# Records the `queue`, `job` and `tables` of the latest run, and the `files` that it wrote to the output directory.
# The paths are relative, so that the directories can be moved together.
METADATA_PATH = Path(STATE_DIRECTORY, "study.json")
_METADATA_FORMAT_VERSION = 1
_POLL_SECONDS = 0.1


def run_studies(
    studies: Sequence[tuple[StudySpec, Path]],
    workers: int | None = None,
    beside: Path = Path(),
    watch: Callable[[Sequence[Job]], None] | None = None,
    scheduler: str | None = None,
) -> list[Job]:
    """Run each (spec, output directory) of `studies` on `workers` processes and return the jobs, which may have failed.

    Relative table paths are resolved against `beside`. `watch` is called periodically with the jobs. With a Dask
    `scheduler` address, the local processes only write the reports. A study resumes if its spec, table contents and
    numerics are unchanged. The table copies are deleted on return, because output directories are often shared.
    """
    executor = create_executor(
        LocalExecutor(workers), scheduler and validate_scheduler_address(scheduler), fail_fast=True
    )
    checksums = [_compute_table_checksums(spec, beside) for spec, _ in studies]
    output_directories = [output_directory for _, output_directory in studies]
    queue_directory = output_directories[0] / STATE_DIRECTORY
    with JobQueue(queue_directory) as queue, ExitStack() as stack:
        try:
            stack.enter_context(create_coordinator_lock(queue_directory))
        except Timeout:
            message = f"Another study is writing to the output directory {quote_value(output_directories[0])}."
            raise ConflictError(message, code="output_directory_locked") from None
        stack.callback(_delete_table_copies, queue)
        for job in queue.list_jobs(state="queued") + queue.list_jobs(state="running"):
            queue.cancel(job.id)
        job_ids = [
            _submit_study(queue, spec, beside, table_checksums)
            for (spec, _), table_checksums in zip(studies, checksums, strict=True)
        ]
        for job_id, (spec, output_directory) in zip(job_ids, studies, strict=True):
            table_paths = {field: (beside / name).resolve() for field, name in spec.tables().items()}
            tables = {field: os.path.relpath(path, output_directory.resolve()) for field, path in table_paths.items()}
            queue_path = os.path.relpath(queue.directory, output_directory)
            _reset_outputs(output_directory, files=[], queue=queue_path, job=job_id, tables=tables)
        try:
            run_coordinator(queue_directory, executor, _create_stop_condition(queue, job_ids, watch))
        finally:
            for job_id, output_directory in zip(job_ids, output_directories, strict=True):
                _export_outputs(queue, queue.get(job_id), output_directory)
        return [queue.get(job_id) for job_id in job_ids]


def find_study(output_directory: Path) -> tuple[Path, Job]:
    """Return the job directory and the job of the latest study that was run with `output_directory`."""
    metadata = _read_metadata(output_directory)
    if not metadata:
        raise NotFoundError(
            f"{quote_value(output_directory)} is not a study's output directory.", code="study_not_found"
        )
    with JobQueue(output_directory / metadata["queue"]) as queue:
        return queue.directory / metadata["job"], queue.get(metadata["job"])


def find_study_tables(output_directory: Path, job: Job) -> dict[str, Path]:
    """Return the original tables of the `job` in `output_directory` by spec field, if their checksums still match."""
    tables = _read_metadata(output_directory)["tables"]
    paths = {field: (output_directory / relative_path).resolve() for field, relative_path in tables.items()}
    for field, path in paths.items():
        if not path.is_file() or compute_checksum(path) != job.request["tables"][field]["sha256"]:
            message = f"The table {quote_value(path.name)} was moved or changed after the study; run the study again."
            raise ConflictError(message, code="table_changed")
    return paths


def _compute_table_checksums(spec: StudySpec, base_directory: Path) -> dict[str, str]:
    paths = {field: base_directory / name for field, name in spec.tables().items()}
    for path in paths.values():
        if not path.is_file():
            raise InputError(f"The spec's table is not a file: {path}", code="file_not_found")
    return {field: compute_checksum(path) for field, path in paths.items()}


def _submit_study(queue: JobQueue, spec: StudySpec, base_directory: Path, checksums: dict[str, str]) -> str:
    """Submit `spec`, or resume the job with the same spec, table `checksums` and numerics. Return the job's id."""

    def build_request(job_directory: Path) -> JobRequest:
        study = build_study_request(spec, lambda name, target: copy_input(base_directory / name, target), job_directory)
        if {field: table["sha256"] for field, table in study.request["tables"].items()} != checksums:
            message = f"The table {quote_value(spec.table)} changed while it was being read; run the study again."
            raise ConflictError(message, code="table_changed")
        return study

    digest = compute_request_digest([spec.compute_digest(), checksums, get_numerics_versions(spec)])
    job = queue.resume(queue.submit(build_request, IdempotencyKey(digest, digest)).id)
    for field, table in job.request["tables"].items():
        copy_path = queue.directory / job.id / field / table["file"]
        if not job.is_finished and not copy_path.exists():  # An earlier run deleted its copy.
            copy_path.parent.mkdir(exist_ok=True)
            _copy_atomically(base_directory / spec.tables()[field], copy_path)
    return job.id


def _create_stop_condition(
    queue: JobQueue, job_ids: list[str], on_progress: Callable[[Sequence[Job]], None] | None
) -> Callable[[], bool]:
    next_poll_time = 0.0

    def are_jobs_finished() -> bool:
        nonlocal next_poll_time
        if time.monotonic() < next_poll_time:
            return False
        next_poll_time = time.monotonic() + _POLL_SECONDS
        jobs = [queue.get(job_id) for job_id in job_ids]
        if on_progress:
            on_progress(jobs)
        return all(job.is_finished for job in jobs)

    return are_jobs_finished


def _delete_table_copies(queue: JobQueue) -> None:
    """Delete the table copies of all jobs, including those of runs that were killed."""
    for job in queue.list_jobs(limit=sys.maxsize):
        for field in job.request["tables"]:
            shutil.rmtree(queue.directory / job.id / field, ignore_errors=True)


def _export_outputs(queue: JobQueue, job: Job, output_directory: Path) -> None:
    """Copy the files of `job` to `output_directory`, or write its finished cells if it has not succeeded."""
    if job.result is not None:
        _reset_outputs(output_directory, files=job.result["files"])
        for name in job.result["files"]:
            _copy_atomically(queue.directory / job.id / OUTPUTS_DIRECTORY / name, output_directory / name)
    elif job.progress.done:
        _reset_outputs(output_directory, files=[PARTIAL_RESULTS_FILE])
        with write_atomically(output_directory / PARTIAL_RESULTS_FILE) as file:
            write_results(read_finished_cells(queue, job), file)


def _reset_outputs(output_directory: Path, **updates: object) -> None:
    """Delete the previous run's files, whose originals remain in its queue, and apply `updates` to the metadata."""
    metadata = _read_metadata(output_directory)
    for name in metadata.get("files", ()):
        if (output_directory / name).resolve().is_relative_to(output_directory.resolve()):
            (output_directory / name).unlink(missing_ok=True)
    (output_directory / STATE_DIRECTORY).mkdir(parents=True, exist_ok=True)
    with write_atomically(output_directory / METADATA_PATH) as file:
        file.write(json.dumps(metadata | {"format": _METADATA_FORMAT_VERSION, **updates}).encode())


def _read_metadata(output_directory: Path) -> dict[str, Any]:
    path = output_directory / METADATA_PATH
    return read_versioned_json(path, _METADATA_FORMAT_VERSION) if path.exists() else {}


def _copy_atomically(source_path: Path, target_path: Path) -> None:
    with source_path.open("rb") as source, write_atomically(target_path) as target:
        shutil.copyfileobj(source, target)
