"""Executors that run tasks in local worker processes, which start on demand and exit when idle."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cached_property
from queue import Empty, SimpleQueue

import psutil

from deltamodels._runtime import SINGLE_THREAD_ENVIRONMENT, get_available_memory
from deltamodels.jobs.executors.base import Event, Executor, Interrupted, Outcome, Progress, Slot, Task, WorkerLost
from deltamodels.jobs.executors.worker import receive_message, send_message

WORKER_MEMORY_BYTES = 2**30  # The memory budget of one worker, including TensorFlow.
MAX_RESIDENT_BYTES = 3 * WORKER_MEMORY_BYTES // 2  # Includes the 0.4 GiB of libraries that workers share.
IDLE_TIMEOUT_SECONDS = 60
# Hang detection counts checks, not seconds, so that suspending the machine or terminal job costs at most one check.
MAX_STALLED_CHECKS = 10
_POLL_SECONDS = 0.05

type _EventQueue = SimpleQueue[tuple[Slot, WorkerProcess, Event]]


class WorkerProcess:
    """A process for `slot` that runs tasks with `function` at `niceness`. Its events are added to `events`."""

    def __init__(self, function: str, niceness: int, slot: Slot, events: _EventQueue) -> None:
        command = [sys.executable, "-P", "-m", "deltamodels.jobs.executors.worker", function, str(niceness)]
        environment = {**os.environ, **SINGLE_THREAD_ENVIRONMENT, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
        self._process_info = psutil.Process(self._process.pid)
        self._tasks: SimpleQueue[Task | None] = SimpleQueue()
        self._cpu_seconds = 0.0
        self.job_id = ""
        self.is_busy = False
        self.stalled_check_count = 0
        self.last_check_time = self.idle_since = time.monotonic()
        self.thread = threading.Thread(target=self._relay_messages, args=(slot, events), name="job-worker", daemon=True)
        self.thread.start()

    def start_task(self, task: Task) -> None:
        """Send `task` to the process and reset hang detection."""
        self.job_id = task.job_id
        self.is_busy = True
        self.stalled_check_count = 0
        self.last_check_time = time.monotonic()
        self._tasks.put(task)

    def check_activity(self) -> None:
        """Count the consecutive checks at which the process had used no CPU time.

        Its status is not consulted, because psutil reports every process as running on macOS.
        """
        self.last_check_time = time.monotonic()
        with suppress(psutil.Error):
            cpu_seconds = sum(self._process_info.cpu_times()[:2])
            self.stalled_check_count = 0 if cpu_seconds > self._cpu_seconds else self.stalled_check_count + 1
            self._cpu_seconds = cpu_seconds

    def get_resident_bytes(self) -> int:
        """Return the resident set size, or 0 if the process has exited."""
        with suppress(psutil.Error):
            return int(self._process_info.memory_info().rss)
        return 0

    def kill(self) -> None:
        """Kill the process without waiting, because at low priority it may be slow to exit."""
        self._process.kill()
        self._tasks.put(None)

    def _relay_messages(self, slot: Slot, events: _EventQueue) -> None:
        """Send tasks and receive events. This runs in a thread, so that a blocked pipe cannot block the coordinator."""
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        try:
            with suppress(OSError), self._process.stdin as task_pipe, self._process.stdout as event_pipe:
                while task := self._tasks.get():
                    send_message(task_pipe, task)
                    while isinstance(event := receive_message(event_pipe), Progress):
                        events.put((slot, self, event))
                    if event is None or isinstance(event, Task):
                        break
                    events.put((slot, self, event))
        finally:
            # An exiting process closes its pipes first. Killing it at that point would overwrite its exit status.
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(5)
            self.kill()
            events.put((slot, self, WorkerLost(_describe_exit_status(self._process.wait()))))


class LocalExecutor(Executor):
    """An executor with one process per slot, so that killing or losing one does not affect the others.

    `worker_count` defaults to what the cores and free memory allow. Workers run tasks with `function` at `niceness`.
    One stops after `idle_timeout` seconds without a task, or `hang_timeout` seconds without CPU activity during a task.
    """

    def __init__(
        self,
        worker_count: int | None = None,
        niceness: int = 0,
        function: str = "deltamodels.jobs.tasks:run_task",
        idle_timeout: float = IDLE_TIMEOUT_SECONDS,
        hang_timeout: float = 120,
    ) -> None:
        self._worker_count = worker_count
        self._niceness = niceness
        self.function = function
        self._idle_timeout = idle_timeout
        self._hang_timeout = hang_timeout
        self._workers: dict[Slot, WorkerProcess] = {}
        self._events: _EventQueue = SimpleQueue()

    def get_slots(self, is_final: bool) -> Collection[Slot]:
        """Return the worker indices, regardless of `is_final`."""
        return range(self._worker_count or self._default_worker_count)

    def start_task(self, slot: Slot, task: Task) -> None:
        """Send `task` to the worker of `slot`, starting one if necessary."""
        worker = self._workers.get(slot)
        # TensorFlow never frees compiled graphs, and a job with another table cannot reuse them.
        if worker and worker.job_id != task.job_id and worker.get_resident_bytes() > MAX_RESIDENT_BYTES:
            self.stop_task(slot)
        if slot not in self._workers:
            self._workers[slot] = WorkerProcess(self.function, self._niceness, slot, self._events)
        self._workers[slot].start_task(task)

    def stop_task(self, slot: Slot) -> None:
        """Kill the worker of `slot`."""
        self._workers.pop(slot).kill()

    def wait_for_event(self, timeout: float) -> tuple[Slot, Event] | None:
        """Stop idle and hung workers, then wait up to `timeout` seconds for an event."""
        now = time.monotonic()
        for slot, worker in list(self._workers.items()):
            if not worker.is_busy and now - worker.idle_since > self._idle_timeout:
                self.stop_task(slot)
            elif worker.is_busy and now - worker.last_check_time > self._hang_timeout / MAX_STALLED_CHECKS:
                worker.check_activity()
                if worker.stalled_check_count >= MAX_STALLED_CHECKS:
                    self.stop_task(slot)
                    return slot, WorkerLost(f"no CPU activity for {self._hang_timeout:g} s")
        try:
            slot, worker, event = self._events.get(timeout=timeout)
        except Empty:
            return None
        if self._workers.get(slot) is not worker:  # The worker was stopped after it sent the event.
            return None
        if isinstance(event, WorkerLost):
            self.stop_task(slot)
            return (slot, event) if worker.is_busy else None
        if not isinstance(event, Progress):
            worker.is_busy, worker.idle_since = False, time.monotonic()
        return slot, event

    def close(self) -> None:
        """Kill all workers and wait for them to exit."""
        workers, self._workers = self._workers.values(), {}
        for worker in workers:
            worker.kill()
        for worker in workers:
            worker.thread.join()

    @cached_property
    def _default_worker_count(self) -> int:
        from joblib import cpu_count  # Respects a container's CPU quota. An idle server never imports it.

        return max(1, min(int(cpu_count()), get_available_memory() // WORKER_MEMORY_BYTES))


class SingleWorkerExecutor:
    """A blocking, thread-safe interface to one worker process, which runs tasks with `function` at `niceness`."""

    def __init__(self, function: str, niceness: int = 0) -> None:
        self._executor = LocalExecutor(1, niceness, function)
        self._lock = threading.Lock()
        self._idle_timer = threading.Timer(IDLE_TIMEOUT_SECONDS, self.close)

    def run_task(self, task: Task, is_cancelled: Callable[[], bool] = lambda: False) -> Outcome:
        """Run `task` and return its outcome. Kill the process if `is_cancelled` returns True first."""
        with self._lock:
            self._executor.start_task(0, task)
            while not is_cancelled():
                _, event = self._executor.wait_for_event(_POLL_SECONDS) or (None, None)
                if isinstance(event, Outcome):
                    self._idle_timer.cancel()
                    self._idle_timer = threading.Timer(IDLE_TIMEOUT_SECONDS, self.close)
                    self._idle_timer.daemon = True
                    self._idle_timer.start()
                    return event
            self._executor.close()
            return Interrupted()

    def close(self) -> None:
        """Stop the process after its current task. A later task starts a new process."""
        with self._lock:
            self._idle_timer.cancel()
            self._executor.close()


def _describe_exit_status(status: int) -> str:
    if status >= 0:
        return f"exit status {status}"
    if status == -signal.SIGKILL:
        return "SIGKILL, typically from running out of memory"
    return f"signal {-status} ({signal.strsignal(-status)})"
