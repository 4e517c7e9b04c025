"""The queue's state transitions and format migration, with the tests acting as the coordinator."""

import json
import os
import sqlite3
import subprocess
import sys
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from deltamodels.errors import BusyError, ConflictError, CorruptDataError, InputError, NotFoundError
from deltamodels.jobs.executors.base import FINAL_STEP, Failed
from deltamodels.jobs.queue import MAX_ATTEMPTS, MAX_UNFINISHED_JOBS, QUEUE_FILE, JobQueue
from deltamodels.jobs.schemas import IdempotencyKey, JobRequest
from tests.jobs.fake_tasks import submit_job
from tests.support.errors import raises_code

FORMAT_1_ARCHIVE = Path(__file__).parents[1] / "formats" / "format-1.zip"
FORMAT_1_SUCCEEDED_ID, FORMAT_1_FAILED_ID = "37b08d8dc271f779", "bd2b1954ec924529"
OPEN_QUEUE_SCRIPT = """
import pathlib, sys
from deltamodels.jobs.queue import JobQueue
print("ready", flush=True)
with JobQueue(pathlib.Path(sys.argv[1])) as queue:
    print(queue.get(sys.argv[2]).error_code)
"""


@pytest.fixture
def format_1_directory(tmp_path):
    """Return a directory with the recorded format-1 queue, in which one of the two studies is marked as failed."""
    with zipfile.ZipFile(FORMAT_1_ARCHIVE) as archive:
        directory = Path(archive.extract(f"home/jobs/{QUEUE_FILE}", tmp_path)).parent
    assert execute_sql(directory, "PRAGMA user_version") == [(1,)]
    statement = "UPDATE jobs SET state = 'failed', error = 'Old message.', result = NULL WHERE id = ?"
    execute_sql(directory, statement, FORMAT_1_FAILED_ID)
    return directory


def execute_sql(directory, statement, *parameters):
    with closing(sqlite3.connect(directory / QUEUE_FILE, isolation_level=None)) as connection:
        return connection.execute(statement, parameters).fetchall()


def claim_unit(task_queue, unit_number):
    return task_queue.claim_unit(task_queue.list_runs()[0], unit_number)


def list_pending_numbers(task_queue, job_id):
    return [number for number, _, _ in task_queue.list_pending_units(job_id)]


def list_job_directories(queue):
    return {path.name for path in queue.directory.iterdir() if path.is_dir()}


def test_complete_task_ignores_stale_and_repeated_attempts(queue, task_queue):
    job_id = submit_job(queue, ["a"])
    stale_task = claim_unit(task_queue, 0)
    task_queue.recover_tasks()
    current_task = claim_unit(task_queue, 0)

    task_queue.complete_task(stale_task, b"stale")
    task_queue.fail_task(stale_task, Failed("stale", code="io_error", fails_job=True))
    task_queue.complete_task(current_task, b"current")
    task_queue.complete_task(current_task, b"repeated")

    job = queue.get(job_id)
    assert list(queue.iter_finished_units(job_id)) == [("a", b"current", None)]
    assert (job.state, job.progress.done, job.progress.cells_done) == ("running", 1, 2)


def test_cancel_takes_precedence_over_later_worker_events(queue, task_queue):
    job_id = submit_job(queue, [], kind="training")
    task = claim_unit(task_queue, FINAL_STEP)
    queue.cancel(job_id)

    with raises_code("job_superseded", ConflictError):
        task_queue.disable_cancellation(task)
    task_queue.complete_task(task, b"{}")

    assert (queue.get(job_id).state, queue.get(job_id).error_code) == ("cancelled", None)


def test_cancel_ignores_publishing_job(queue, task_queue):
    job_id = submit_job(queue, [], kind="training")
    task = claim_unit(task_queue, FINAL_STEP)
    task_queue.disable_cancellation(task)

    assert queue.cancel(job_id).state == "running"
    task_queue.complete_task(task, b'{"version": 1}')
    assert (queue.cancel(job_id).state, queue.get(job_id).result) == ("succeeded", {"version": 1})


def test_recover_tasks_fails_unit_after_max_interruptions(queue, task_queue):
    job_id = submit_job(queue, ["a", "b"])
    for _ in range(MAX_ATTEMPTS["interruptions"]):
        assert queue.get(job_id).progress.failed == 0
        claim_unit(task_queue, 0)
        task_queue.recover_tasks()

    [(_, _, error)] = queue.iter_finished_units(job_id)
    assert str(MAX_ATTEMPTS["interruptions"]) in error
    assert list_pending_numbers(task_queue, job_id) == [1]


def test_recover_tasks_fails_training_after_max_interruptions(queue, task_queue):
    job_id = submit_job(queue, [], kind="training")
    for _ in range(MAX_ATTEMPTS["interruptions"]):
        claim_unit(task_queue, FINAL_STEP)
        task_queue.recover_tasks()

    assert (queue.get(job_id).state, queue.get(job_id).error_code) == ("failed", "too_many_interruptions")


def test_release_tasks_counts_no_interruption(queue, task_queue):
    job_id = submit_job(queue, ["a"])
    for _ in range(MAX_ATTEMPTS["interruptions"] + 1):
        claim_unit(task_queue, 0)
        task_queue.release_tasks()
        task_queue.recover_tasks()

    assert (queue.get(job_id).state, queue.get(job_id).progress.failed) == ("queued", 0)


def test_resume_keeps_successful_units_and_requeues_failed_units(queue, task_queue):
    job_id = submit_job(queue, ["a", "b", "c"])
    task_queue.complete_task(claim_unit(task_queue, 0), b"cells")
    task_queue.fail_task(claim_unit(task_queue, 1), Failed("Invalid.", code="invalid_field"))
    queue.cancel(job_id)

    progress = queue.resume(job_id).progress

    assert (progress.done, progress.failed, progress.cells_done) == (1, 0, 2)
    assert list_pending_numbers(task_queue, job_id) == [1, 2]


def test_resume_clears_error_and_error_code(queue, task_queue):
    job_id = submit_job(queue, ["a", "b"])
    task_queue.fail_task(claim_unit(task_queue, 0), Failed("Corrupt.", code="corrupt_file", fails_job=True))
    assert (queue.get(job_id).error, queue.get(job_id).error_code) == ("Corrupt.", "corrupt_file")

    job = queue.resume(job_id)

    assert (job.state, job.error, job.error_code) == ("queued", None, None)


def test_submit_creates_one_job_for_concurrent_requests_with_same_key(tmp_path):
    barrier = threading.Barrier(6)

    def build_request(job_directory):
        barrier.wait(60)
        return JobRequest("training", "model", {})

    def submit_request(_):
        with JobQueue(tmp_path) as queue:
            return queue.submit(build_request, IdempotencyKey("key", "same")).id

    with ThreadPoolExecutor(6) as pool:
        job_ids = set(pool.map(submit_request, range(6)))

    with JobQueue(tmp_path) as queue:
        assert len(job_ids) == 1
        assert job_ids == list_job_directories(queue) == {job.id for job in queue.list_jobs()}
        with raises_code("idempotency_key_conflict", ConflictError):
            queue.submit(build_request, IdempotencyKey("key", "different"))


def test_full_queue_rejects_new_jobs_but_accepts_repeated_key(queue):
    first_id = submit_job(queue, ["a"], idempotency_key=IdempotencyKey("key", "same"))
    for _ in range(MAX_UNFINISHED_JOBS - 1):
        submit_job(queue, ["a"])

    with raises_code("queue_full", BusyError):
        submit_job(queue, ["a"])
    assert submit_job(queue, ["a"], idempotency_key=IdempotencyKey("key", "same")) == first_id
    queue.cancel(first_id)
    submit_job(queue, ["a"])
    with raises_code("queue_full", BusyError):
        queue.resume(first_id)


def test_submit_deletes_directory_of_invalid_request(queue):
    def build_request(job_directory):
        (job_directory / "table").touch()
        raise InputError("Invalid.", code="invalid_field")

    with raises_code("invalid_field", InputError):
        queue.submit(build_request)
    assert (queue.list_jobs(), list_job_directories(queue)) == ([], set())


def test_recover_tasks_deletes_only_abandoned_directories(queue, task_queue):
    job_id = submit_job(queue, ["a"])
    abandoned_id, in_progress_id = "a" * 16, "b" * 16
    (queue.directory / abandoned_id).mkdir()
    (queue.directory / in_progress_id).mkdir()
    for name in (job_id, abandoned_id):
        os.utime(queue.directory / name, (0, 0))

    task_queue.recover_tasks()

    assert list_job_directories(queue) == {job_id, in_progress_id}


def test_list_jobs_filters_and_paginates_newest_first(queue):
    old_study_id = submit_job(queue, ["a"])
    training_id = submit_job(queue, [], kind="training")
    new_study_id = submit_job(queue, ["a"])
    queue.cancel(old_study_id)

    for filters, expected_ids in [
        ({}, [new_study_id, training_id, old_study_id]),
        ({"limit": 1, "before": new_study_id}, [training_id]),
        ({"kind": "study"}, [new_study_id, old_study_id]),
        ({"state": "cancelled"}, [old_study_id]),
    ]:
        assert [job.id for job in queue.list_jobs(**filters)] == expected_ids


def test_delete_requires_finished_job_and_removes_all_its_data(queue, task_queue):
    job_id = submit_job(queue, ["a", "b"])
    task_queue.complete_task(claim_unit(task_queue, 0), b"cells")
    with raises_code("job_not_finished", ConflictError):
        queue.delete(job_id)

    queue.cancel(job_id)
    queue.delete(job_id)

    with raises_code("job_not_found", NotFoundError):
        queue.get(job_id)
    assert (list(queue.iter_finished_units(job_id)), list_job_directories(queue)) == ([], set())


def test_queue_rejects_newer_format(queue):
    execute_sql(queue.directory, "PRAGMA user_version = 99")

    with raises_code("unsupported_format_version", CorruptDataError) as raised:
        JobQueue(queue.directory)
    assert "99" in str(raised.value)


@pytest.mark.parametrize("content", [b"not a database" * 100, b""], ids=["invalid", "empty"])
def test_queue_rejects_corrupt_file(tmp_path, content):
    (tmp_path / QUEUE_FILE).write_bytes(content)

    with raises_code("corrupt_file", CorruptDataError):
        JobQueue(tmp_path)


def test_migration_adds_codes_and_preserves_data(format_1_directory, queue):
    expected_results = execute_sql(format_1_directory, "SELECT * FROM results")

    with JobQueue(format_1_directory) as migrated_queue:
        failed_job, succeeded_job = migrated_queue.get(FORMAT_1_FAILED_ID), migrated_queue.get(FORMAT_1_SUCCEEDED_ID)
        assert migrated_queue.resume(FORMAT_1_FAILED_ID).error_code is None

    assert (failed_job.error, failed_job.error_code) == ("Old message.", "unclassified")
    assert (succeeded_job.state, succeeded_job.error_code) == ("succeeded", None)
    assert "results.csv" in succeeded_job.result["files"]
    assert execute_sql(format_1_directory, "SELECT * FROM results") == expected_results != []
    for pragma in ("user_version", "table_info(jobs)", "table_info(units)", "table_info(results)"):
        assert execute_sql(format_1_directory, f"PRAGMA {pragma}") == execute_sql(queue.directory, f"PRAGMA {pragma}")


def test_migration_adds_code_for_each_stored_message(format_1_directory):
    result = {"model": "cars", "waiting": ["First.", "Second."], "notes": []}
    execute_sql(format_1_directory, "UPDATE jobs SET result = ? WHERE state = 'succeeded'", json.dumps(result))
    statement = "UPDATE requests SET request = json_set(request, '$.readings.table.notes', json_array('Note.'))"
    execute_sql(format_1_directory, statement)

    with JobQueue(format_1_directory) as queue:
        job = queue.get(FORMAT_1_SUCCEEDED_ID)

    assert job.result == result | {"waiting_codes": ["unclassified"] * 2, "note_codes": []}
    assert job.request["readings"]["table"]["note_codes"] == ["unclassified"]


def test_migration_rolls_back_on_error(format_1_directory):
    execute_sql(format_1_directory, "UPDATE requests SET request = 'invalid JSON'")

    with pytest.raises(json.JSONDecodeError):
        JobQueue(format_1_directory)

    assert execute_sql(format_1_directory, "PRAGMA user_version") == [(1,)]
    assert ("error_code",) not in execute_sql(format_1_directory, "SELECT name FROM pragma_table_info('jobs')")


def test_migration_is_safe_in_concurrent_processes(format_1_directory):
    command = [sys.executable, "-c", OPEN_QUEUE_SCRIPT, format_1_directory, FORMAT_1_FAILED_ID]
    with ExitStack() as stack:
        # Hold the write lock until every process has read format 1, so that all of them attempt the migration.
        with closing(sqlite3.connect(format_1_directory / QUEUE_FILE, isolation_level=None)) as connection:
            connection.execute("BEGIN IMMEDIATE")
            processes = [stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE)) for _ in range(4)]
            for process in processes:
                assert process.stdout.readline() == b"ready\n"
            time.sleep(0.5)
        assert [(process.stdout.read(), process.wait()) for process in processes] == [(b"unclassified\n", 0)] * 4


def test_queue_avoids_wal_mode_on_sqlite_with_reset_bug(tmp_path, monkeypatch):
    def open_and_get_journal_mode(name, sqlite_version):
        monkeypatch.setattr(sqlite3, "sqlite_version_info", sqlite_version)
        with JobQueue(tmp_path / name), closing(sqlite3.connect(tmp_path / name / QUEUE_FILE)) as connection:
            return connection.execute("PRAGMA journal_mode").fetchone()[0]

    assert open_and_get_journal_mode("new", (3, 46, 1)) == "delete"
    assert open_and_get_journal_mode("existing", (3, 51, 3)) == "wal"
    with JobQueue(tmp_path / "existing"):
        assert open_and_get_journal_mode("existing", (3, 46, 1)) == "wal"
    assert open_and_get_journal_mode("existing", (3, 46, 1)) == "delete"
