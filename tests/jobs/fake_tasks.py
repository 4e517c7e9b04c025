"""Fake tasks that can block, crash or hang on request. As a script, this module runs only a coordinator."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from deltamodels.errors import InputError
from deltamodels.jobs.coordinator import create_executor, run_jobs_in_background
from deltamodels.jobs.executors.local import LocalExecutor
from deltamodels.jobs.schemas import JobRequest, JobUnit
from deltamodels.jobs.tasks import describe_inputs

SENSITIVE_CELL = "Elm Street"
TABLE_TEXT = f"street\n{SENSITIVE_CELL}\n"
ERROR_MESSAGE = "Rejected by the fake task."


def create_fake_executor(worker_count=2, **options):
    """Return a LocalExecutor with `worker_count` and `options` that runs `run_fake_task`."""
    return LocalExecutor(worker_count, function="tests.jobs.fake_tasks:run_fake_task", **options)


def start_coordinator_process(queue, scheduler=""):
    """Start a coordinator for `queue`, optionally on a Dask `scheduler`. It exits when its standard input closes."""
    command = [sys.executable, "-m", "tests.jobs.fake_tasks", queue.directory, scheduler]
    return subprocess.Popen(command, stdin=subprocess.PIPE, cwd=Path(__file__).parents[2])


def submit_job(queue, actions, kind="study", final_action="succeed", affinities=None, idempotency_key=None):
    """Submit a job with one two-cell unit for each of `actions`, and return its id."""
    units = [
        JobUnit(action, 2, 1.0, affinities[index] if affinities else "all") for index, action in enumerate(actions)
    ]

    def build_request(job_directory):
        table_path = job_directory / "table" / "streets.csv"
        table_path.parent.mkdir()
        table_path.write_text(TABLE_TEXT)
        request = {
            "final_action": final_action,
            "log_directory": str(job_directory),  # On a Dask worker, task.directory is a different directory.
            "tables": describe_inputs({"table": table_path}),
        }
        return JobRequest(kind, "fake", request, units)

    return queue.submit(build_request, idempotency_key).id


def read_attempts(queue, job_id):
    """Return (unit number, process id) for every attempt of `job_id` that has started."""
    log_path = queue.directory / job_id / "attempts.log"
    if not log_path.exists():
        return []
    return [tuple(map(int, line.split())) for line in log_path.read_text().splitlines()]


def unblock_job(queue, job_id):
    """Let the "block" tasks of `job_id` finish."""
    (queue.directory / job_id / "unblocked").touch()


def read_finished_numbers(queue, job_id):
    """Return the unit numbers in the stored results of `job_id`."""
    return [json.loads(data)["number"] for _, data, _ in queue.iter_finished_units(job_id)]


def run_fake_task(task, report_progress):
    """Log the attempt, perform the action of `task`, and return its unit number as JSON."""
    log_directory = Path(task.request["log_directory"])
    with (log_directory / "attempts.log").open("a") as log:
        log.write(f"{task.unit_number} {os.getpid()}\n")
    match task.request["final_action"] if task.is_final else task.payload:
        case float(seconds):
            time.sleep(seconds)
        case "block":
            report_progress(0.5, "blocked")
            while not (log_directory / "unblocked").exists():
                time.sleep(0.01)
        case "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        case "exit":
            os._exit(77)
        case "hang" if task.attempt == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
        case "raise_input_error":
            raise InputError(ERROR_MESSAGE, code="invalid_field")
        case "raise_value_error":
            int(SENSITIVE_CELL)
        case "print":
            os.write(1, b"library output\n")
    return json.dumps({"number": task.unit_number}).encode()


if __name__ == "__main__":
    with run_jobs_in_background(Path(sys.argv[1]), create_executor(create_fake_executor(), sys.argv[2])):
        sys.stdin.read()
