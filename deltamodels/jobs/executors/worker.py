"""The main module of a worker process, which reads tasks from standard input and writes events to standard output.

A message is one line of JSON with its class name and field values. The line of a Finished is followed by its data.
"""

import json
import logging
import os
import pkgutil
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import fields
from queue import SimpleQueue
from typing import IO

from deltamodels.errors import CorruptDataError, DeltaModelsError, NotInstalledError
from deltamodels.jobs.executors.base import Failed, Finished, Progress, ProgressCallback, Task

PROGRESS_INTERVAL_SECONDS = 0.2

Message = Task | Progress | Finished | Failed
_JSON_MESSAGE_TYPES: dict[str, Callable[..., Message]] = {"Task": Task, "Progress": Progress, "Failed": Failed}
_logger = logging.getLogger("deltamodels.jobs")


def send_message(pipe: IO[bytes], message: Message) -> None:
    """Write `message` to `pipe` and flush it."""
    if isinstance(message, Finished):
        values, data = [len(message.data)], message.data
    else:
        values, data = [getattr(message, field.name) for field in fields(message)], b""
    pipe.write(json.dumps([type(message).__name__, *values]).encode() + b"\n" + data)
    pipe.flush()


def receive_message(pipe: IO[bytes]) -> Message | None:
    """Read the next message from `pipe`. Return None at end of file, including within a message."""
    line = pipe.readline()
    if not line.endswith(b"\n"):
        return None
    type_name, *values = json.loads(line)
    if type_name in _JSON_MESSAGE_TYPES:
        return _JSON_MESSAGE_TYPES[type_name](*values)
    data = pipe.read(values[0])
    return Finished(data) if len(data) == values[0] else None


def convert_error(task: Task, error: Exception) -> Failed:
    """Return the event for the `error` that `task` raised."""
    if isinstance(error, DeltaModelsError):
        return Failed(str(error), error.code, fails_job=isinstance(error, CorruptDataError | NotInstalledError))
    if isinstance(error, OSError):
        reason = f"The worker could not read or write a file: {error.strerror or error}."
        return Failed(reason, code="io_error", fails_job=True)
    # A library's message can quote table data, so it is stored in the job and omitted from the log.
    stack_trace = "".join(traceback.format_tb(error.__traceback__))
    _logger.error("Job %s raised %s:\n%s", task.job_id, type(error).__name__, stack_trace)
    return Failed(f"{type(error).__name__}: {error}"[:500], code="internal_error")


def main(function: str, niceness: int) -> None:
    """Add `niceness`, then pass each task to `function`, an import string of the form "module:name"."""
    # Ctrl-C signals the whole process group, but only the coordinator decides what stops.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform != "win32":
        os.nice(niceness)  # Must precede the first thread, because Linux stores niceness per thread.
    # Libraries print to standard output, so redirect it to standard error before importing any.
    event_pipe = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    tasks: SimpleQueue[Task] = SimpleQueue()
    threading.Thread(target=_receive_tasks, args=(os.fdopen(os.dup(0), "rb"), tasks), daemon=True).start()
    run_task = pkgutil.resolve_name(function)
    try:
        while task := tasks.get():
            try:
                outcome: Message = Finished(run_task(task, _create_progress_callback(event_pipe)))
            except Exception as error:
                outcome = convert_error(task, error)
            send_message(event_pipe, outcome)
    except BrokenPipeError:
        os._exit(0)


def _receive_tasks(pipe: IO[bytes], tasks: SimpleQueue[Task]) -> None:
    while isinstance(task := receive_message(pipe), Task):
        tasks.put(task)
    os._exit(0)  # The pipe closes whenever the coordinator exits or is killed. Exit too, even during a task.


def _create_progress_callback(event_pipe: IO[bytes]) -> ProgressCallback:
    last_time, last_stage = 0.0, ""

    def report_progress(fraction: float, stage: str) -> None:
        nonlocal last_time, last_stage
        if stage != last_stage or time.monotonic() - last_time >= PROGRESS_INTERVAL_SECONDS:
            last_time, last_stage = time.monotonic(), stage
            send_message(event_pipe, Progress(float(fraction), stage))

    return report_progress


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
