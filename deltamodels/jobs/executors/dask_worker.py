"""Functions that run inside a Dask worker, to store a job's tables and run its units in child processes.

Dask cannot stop a thread, and a crash in one would abort the worker's other units, so units do not run in threads.
`append_chunk` and `run_unit` never raise, because Dask would log their arguments, which contain user data.
"""

import shutil
import threading
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

from distributed import Status, Worker, get_worker

from deltamodels.jobs.executors.base import Outcome, Task
from deltamodels.jobs.executors.local import SingleWorkerExecutor
from deltamodels.jobs.executors.worker import convert_error

_POLL_SECONDS = 0.2

_workspaces: dict[str, _JobWorkspace] = {}
_lock = threading.Lock()


@dataclass
class _JobWorkspace:
    """A job's tables, and by slot the processes that have read them."""

    directory: Path  # If the worker is killed, the next worker with the same --local-directory deletes this.
    executors: dict[str, SingleWorkerExecutor] = field(default_factory=dict)
    write_error: OSError | None = None


def create_workspace(key: str, dask_worker: Worker) -> None:
    """Create a workspace that exists for as long as `dask_worker` holds data under `key`."""
    with _lock:
        _workspaces[key] = _JobWorkspace(Path(dask_worker.local_directory, key))
    threading.Thread(target=_delete_released_workspace, args=(key, dask_worker), daemon=True).start()


def append_chunk(key: str, relative_path: str, chunk: bytes) -> None:
    """Append `chunk` to the file `relative_path` in the workspace `key`. `run_unit` reports any write error."""
    with _lock:
        if workspace := _workspaces.get(key):
            path = workspace.directory / relative_path
            try:
                workspace.directory.mkdir(0o700, exist_ok=True)
                path.parent.mkdir(exist_ok=True)
                with path.open("ab") as file:
                    file.write(chunk)
            except OSError as error:
                workspace.write_error = error


def run_unit(function: str, task: Task, slot: str, key: str) -> Outcome | None:
    """Run `task` with `function` in the process of `slot`. Return None if the workspace `key` no longer exists."""
    try:
        dask_worker = get_worker()
        with _lock:
            workspace = _workspaces.get(key)
            if workspace is None:
                return None
            if workspace.write_error:
                return convert_error(task, workspace.write_error)
            executor = workspace.executors.setdefault(slot, SingleWorkerExecutor(function))
            # Memory is budgeted for one process per slot, so stop the slot's process for any other job.
            stale_executors = [
                other_workspace.executors.pop(slot)
                for other_workspace in _workspaces.values()
                if other_workspace is not workspace and slot in other_workspace.executors
            ]
        for stale_executor in stale_executors:
            stale_executor.close()
        dask_task = dask_worker.state.tasks[dask_worker.get_current_task()]
        # When a running task is cancelled or its client disconnects, Dask only sets its state and waits for it.
        return executor.run_task(
            replace(task, directory=str(workspace.directory)),
            is_cancelled=lambda: dask_task.state == "cancelled" or dask_worker.status == Status.closing,
        )
    except Exception as error:
        return convert_error(task, error)


def _delete_released_workspace(key: str, dask_worker: Worker) -> None:
    while key in dask_worker.data:
        time.sleep(_POLL_SECONDS)
    with _lock:
        workspace = _workspaces.pop(key)
    shutil.rmtree(workspace.directory, ignore_errors=True)
    for executor in workspace.executors.values():
        executor.close()
