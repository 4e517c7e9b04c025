"""Polling helpers."""

import time

import psutil


def wait_until(condition, seconds=90):
    """Poll `condition` and return its first truthy value. Fail after a timeout of `seconds`."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


def wait_for_job(queue, job_id):
    wait_until(lambda: queue.get(job_id).is_finished)
    return queue.get(job_id)


def is_process_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
