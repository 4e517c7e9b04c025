"""Fixtures for the job tests."""

import pytest

from deltamodels.jobs.queue import JobQueue, TaskQueue


@pytest.fixture
def queue(tmp_path):
    """Return an empty queue."""
    with JobQueue(tmp_path / "jobs") as job_queue:
        yield job_queue


@pytest.fixture
def task_queue(queue):
    """Return the coordinator's connection to `queue`."""
    with TaskQueue(queue.directory) as connection:
        yield connection
