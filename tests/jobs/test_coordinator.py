"""The coordinator with real worker processes that are cancelled, hung and killed."""

import os
import random
import time

import psutil
import pytest

from deltamodels.jobs.coordinator import Backlog, run_jobs_in_background
from deltamodels.jobs.executors.base import FINAL_STEP, Task
from deltamodels.jobs.executors.worker import convert_error
from tests.jobs.fake_tasks import (
    ERROR_MESSAGE,
    SENSITIVE_CELL,
    create_fake_executor,
    read_attempts,
    read_finished_numbers,
    start_coordinator_process,
    submit_job,
    unblock_job,
)
from tests.support.waiting import is_process_alive, wait_for_job, wait_until


def run_job(queue, job_id):
    with run_jobs_in_background(queue.directory, create_fake_executor()):
        return wait_for_job(queue, job_id)


def read_attempted_numbers(queue, job_id):
    return [number for number, _ in read_attempts(queue, job_id)]


def list_children(process):
    return psutil.Process(process.pid).children()


def test_backlog_keeps_slot_affinity_and_shares_last_affinity_in_reverse():
    backlog = Backlog((number, affinity, 1) for number, affinity in enumerate("ababaaa"))

    assert [backlog.start_unit(slot) for slot in (0, 1, 1, 0, 1, 1, 0)] == [0, 1, 3, 2, 6, 5, 4]


def test_backlog_estimate_weights_units_by_cost_and_ignores_startup_time(monkeypatch):
    clock = iter([100.0, 102.0])
    monkeypatch.setattr("deltamodels.jobs.coordinator.monotonic", lambda: next(clock))
    backlog = Backlog([(0, "a", 1), (1, "a", 1), (2, "a", 10)])

    assert backlog.finish_unit(backlog.start_unit(0)) is None
    assert backlog.finish_unit(backlog.start_unit(0)) == 20


def test_coordinator_runs_each_unit_once_before_final_step(queue):
    job = run_job(queue, submit_job(queue, ["print"] * 40))

    assert (job.state, job.result, job.progress.cells_done) == ("succeeded", {"number": FINAL_STEP}, 80)
    *unit_numbers, last_number = read_attempted_numbers(queue, job.id)
    assert (sorted(unit_numbers), last_number) == (list(range(40)), FINAL_STEP)


def test_cancel_kills_worker_and_keeps_finished_units(queue):
    job_id = submit_job(queue, ["succeed", "block", "succeed"])
    next_job_id = submit_job(queue, ["succeed"])
    with run_jobs_in_background(queue.directory, create_fake_executor(1)):
        [(_, pid)] = wait_until(lambda: read_attempts(queue, job_id)[1:])
        queue.cancel(job_id)
        wait_until(lambda: not is_process_alive(pid))
        assert wait_for_job(queue, next_job_id).state == "succeeded"
        assert (queue.get(job_id).state, read_finished_numbers(queue, job_id)) == ("cancelled", [0])

        unblock_job(queue, job_id)
        queue.resume(job_id)
        assert wait_for_job(queue, job_id).state == "succeeded"
    assert read_attempted_numbers(queue, job_id) == [0, 1, 1, 2, FINAL_STEP]


def test_coordinator_retries_crashing_units_and_continues_with_others(queue):
    job = run_job(queue, submit_job(queue, ["succeed", "kill", "raise_input_error", "exit", "succeed"]))

    assert (job.state, job.error_code, job.progress.done, job.progress.failed) == ("succeeded", None, 5, 3)
    errors = [error for _, _, error in queue.iter_finished_units(job.id)]
    assert (errors[0], errors[2], errors[4]) == (None, ERROR_MESSAGE, None)
    assert "SIGKILL" in errors[1]
    assert "77" in errors[3]
    assert sorted(read_attempted_numbers(queue, job.id)) == [FINAL_STEP, 0, 1, 1, 1, 2, 3, 3, 3, 4]


@pytest.mark.parametrize(
    ("actions", "final_action", "expected_code", "expected_cause"),
    [
        (["raise_input_error"] * 2, "succeed", "all_units_failed", ERROR_MESSAGE),
        ([], "kill", "worker_lost", "SIGKILL"),
        ([], "raise_value_error", "internal_error", "ValueError"),
        (["succeed"], "raise_input_error", "invalid_field", ERROR_MESSAGE),
    ],
)
def test_failed_job_has_error_code_and_cause(queue, actions, final_action, expected_code, expected_cause):
    job = run_job(queue, submit_job(queue, actions, final_action=final_action))

    assert (job.state, job.error_code) == ("failed", expected_code)
    assert expected_cause in job.error


def test_job_fails_at_twentieth_consecutive_failure(queue):
    job_id = submit_job(queue, ["raise_input_error"] * 100)

    with run_jobs_in_background(queue.directory, create_fake_executor(1)):
        job = wait_for_job(queue, job_id)

    assert (job.state, job.error_code) == ("failed", "consecutive_units_failed")
    assert ERROR_MESSAGE in job.error
    assert len(read_attempts(queue, job_id)) == 20


def test_convert_error_omits_unexpected_message_from_log(caplog):
    with pytest.raises(ValueError, match=SENSITIVE_CELL) as raised:
        int(SENSITIVE_CELL)

    failure = convert_error(Task("job", 0, 1, "study", "", {}, None), raised.value)

    assert SENSITIVE_CELL in failure.reason
    assert "ValueError" in caplog.text
    assert SENSITIVE_CELL not in caplog.text


def test_executor_replaces_hung_worker(queue, monkeypatch):
    monkeypatch.setattr(psutil.Process, "status", lambda process: psutil.STATUS_RUNNING)  # As on macOS.
    job_id = submit_job(queue, ["hang"])
    with run_jobs_in_background(queue.directory, create_fake_executor(1, hang_timeout=1)):
        assert wait_for_job(queue, job_id).state == "succeeded"
        (_, hung_pid), (_, replacement_pid), *_ = read_attempts(queue, job_id)
        assert hung_pid != replacement_pid
        monkeypatch.undo()
        wait_until(lambda: not is_process_alive(hung_pid))


@pytest.mark.parametrize(("max_bytes", "expected_process_count"), [(2**40, 1), (0, 2)])
def test_executor_replaces_oversized_worker_only_between_jobs(queue, monkeypatch, max_bytes, expected_process_count):
    monkeypatch.setattr("deltamodels.jobs.executors.local.MAX_RESIDENT_BYTES", max_bytes)
    job_ids = [submit_job(queue, ["succeed"] * 3) for _ in range(2)]

    with run_jobs_in_background(queue.directory, create_fake_executor(1)):
        assert [wait_for_job(queue, job_id).state for job_id in job_ids] == ["succeeded"] * 2

    assert len({pid for job_id in job_ids for _, pid in read_attempts(queue, job_id)}) == expected_process_count


def test_executor_starts_workers_on_demand_and_stops_idle_workers(queue):
    initial_children = psutil.Process().children()
    with run_jobs_in_background(queue.directory, create_fake_executor(idle_timeout=0.2)):
        time.sleep(0.3)
        assert psutil.Process().children() == initial_children
        for _ in range(2):
            assert wait_for_job(queue, submit_job(queue, ["succeed"])).state == "succeeded"
            wait_until(lambda: psutil.Process().children() == initial_children)


def test_default_workers_have_low_priority_and_one_thread(queue, monkeypatch):
    monkeypatch.delenv("DELTAMODELS_JOB_PRIORITY")
    submit_job(queue, ["succeed"])
    initial_children = set(psutil.Process().children())

    with run_jobs_in_background(queue.directory):
        [worker] = wait_until(lambda: set(psutil.Process().children()) - initial_children)
        wait_until(lambda: worker.nice() == min(os.nice(0) + 19, 19))
        assert worker.environ()["OMP_NUM_THREADS"] == "1"


def test_training_precedes_study_but_not_earlier_training_of_same_model(queue):
    study_id = submit_job(queue, [0.02] * 5000)
    with run_jobs_in_background(queue.directory, create_fake_executor()):
        wait_until(lambda: queue.get(study_id).progress.seconds_left)
        first_id = submit_job(queue, [], kind="training", final_action="block")
        second_id = submit_job(queue, [], kind="training")
        wait_until(lambda: queue.get(first_id).progress.stage == "blocked")
        done_count = queue.get(study_id).progress.done
        wait_until(lambda: queue.get(study_id).progress.done > done_count + 3)
        assert (queue.get(first_id).progress.done, queue.get(second_id).state) == (50, "queued")

        unblock_job(queue, first_id)
        assert (wait_for_job(queue, second_id).state, queue.get(study_id).state) == ("succeeded", "running")


def test_standby_coordinator_starts_workers_only_after_failover(queue):
    job_id = submit_job(queue, ["block"] * 6)
    with start_coordinator_process(queue) as first_process, start_coordinator_process(queue) as second_process:
        wait_until(lambda: len(read_attempts(queue, job_id)) == 2)
        time.sleep(0.5)
        standby, leader = sorted((first_process, second_process), key=lambda process: len(list_children(process)))
        workers = list_children(leader)
        assert (len(workers), list_children(standby)) == (2, [])

        leader.kill()
        wait_until(lambda: not any(is_process_alive(worker.pid) for worker in workers))
        unblock_job(queue, job_id)
        assert wait_for_job(queue, job_id).state == "succeeded"
    assert read_finished_numbers(queue, job_id) == list(range(6))


def test_random_kills_lose_and_duplicate_no_results(queue):
    rng = random.Random(1)
    job_id = submit_job(queue, [0.01] * 400, affinities=[str(number // 20) for number in range(400)])
    for done_count in range(30, 181, 30):
        with start_coordinator_process(queue) as process:
            wait_until(lambda done_count=done_count: queue.get(job_id).progress.done >= done_count)
            wait_until(psutil.Process(process.pid).children)[0].kill()
            time.sleep(rng.uniform(0, 0.1))
            process.kill()
        wait_until(lambda: not any(is_process_alive(pid) for _, pid in read_attempts(queue, job_id)))

    with start_coordinator_process(queue):
        job = wait_for_job(queue, job_id)

    assert (job.state, job.progress.done, job.progress.cells_done) == ("succeeded", 400, 800)
    assert read_finished_numbers(queue, job_id) == list(range(400))
    # Each of the six rounds aborts at most three attempts: one with the worker, and two with the coordinator.
    assert len(read_attempts(queue, job_id)) <= 401 + 6 * 3
