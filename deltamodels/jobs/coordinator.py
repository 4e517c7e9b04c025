"""The loop that assigns queued units to an executor's slots and records the resulting events."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from time import monotonic

from filelock import BaseFileLock, FileLock, Timeout

from deltamodels.errors import Diagnostic
from deltamodels.jobs.executors.base import (
    FINAL_STEP,
    Event,
    Executor,
    Failed,
    Finished,
    Interrupted,
    Progress,
    Slot,
    Task,
    WorkerLost,
)
from deltamodels.jobs.executors.local import LocalExecutor
from deltamodels.jobs.queue import MAX_ATTEMPTS, QUEUE_FILE, JobRun, RetryReason, TaskQueue
from deltamodels.jobs.settings import JobSettings

POLL_SECONDS = 0.05
LOCK_POLL_SECONDS = 0.2
RESTART_DELAY_SECONDS = 5
THROUGHPUT_WINDOW_SECONDS = 60
MIN_THROUGHPUT_SAMPLES = 10
MAX_CONSECUTIVE_FAILURES = 20  # This many failures have a common cause, which would also fail the remaining units.
NICENESS = {"low": 19, "normal": 0}

_logger = logging.getLogger("deltamodels.jobs")


class Backlog:
    """The unfinished `units` of one job run, each as (number, affinity, cost).

    A slot stays with one affinity, because its worker has compiled for that shape and cached that split.
    """

    def __init__(self, units: Iterable[tuple[int, str, float]]) -> None:
        self._units = {number: (affinity, cost) for number, affinity, cost in units}
        self._pending: dict[str, deque[int]] = {}
        for number, (affinity, _) in self._units.items():
            self._pending.setdefault(affinity, deque()).append(number)
        self._assignments: dict[Slot, tuple[str, bool]] = {}  # The slot's affinity, and whether it runs in reverse.
        self._remaining_cost = sum(cost for _, cost in self._units.values())
        self._samples: deque[tuple[float, float]] = deque()  # (time, remaining work)
        self.running_units: set[int] = set()
        self.consecutive_failure_count = 0

    def has_unfinished_units(self) -> bool:
        """Return whether any unit other than the final step is pending or running."""
        return bool(self._pending or self.running_units - {FINAL_STEP})

    def has_ready_task(self, is_final: bool) -> bool:
        """Return whether the final step (if `is_final`) or a unit (otherwise) can start now."""
        return not (self._pending or self.running_units) if is_final else bool(self._pending)

    def start_unit(self, slot: Slot) -> int:
        """Mark the next unit for `slot` as running and return its number, or FINAL_STEP if no unit is pending."""
        number = self._pop_unit(slot) if self._pending else FINAL_STEP
        self.running_units.add(number)
        return number

    def requeue_unit(self, number: int) -> None:
        """Mark the running unit `number` as pending again."""
        self.running_units.remove(number)
        if number == FINAL_STEP:
            self._samples.clear()
        else:
            affinity, _ = self._units[number]
            self._pending.setdefault(affinity, deque()).appendleft(number)

    def finish_unit(self, number: int) -> float | None:
        """Mark the running unit `number` as finished, and return the estimated seconds left."""
        if number == FINAL_STEP:
            return None
        self.running_units.remove(number)
        self._remaining_cost -= self._units[number][1]
        seconds_left = self.estimate_seconds_left(self._remaining_cost)
        if not self.has_unfinished_units():
            self._samples.clear()  # The final step measures its work as a fraction, not as a cost.
        return seconds_left

    def estimate_seconds_left(self, remaining_work: float) -> float | None:
        """Sample `remaining_work` and extrapolate. Timing starts at the first sample, after imports and compilation."""
        now = monotonic()
        self._samples.append((now, remaining_work))
        while len(self._samples) > MIN_THROUGHPUT_SAMPLES and now - self._samples[0][0] > THROUGHPUT_WINDOW_SECONDS:
            self._samples.popleft()
        start_time, initial_work = self._samples[0]
        if initial_work <= remaining_work:
            return None
        return round(max(remaining_work, 0) * (now - start_time) / (initial_work - remaining_work), 1)

    def _pop_unit(self, slot: Slot) -> int:
        if slot not in self._assignments or self._assignments[slot][0] not in self._pending:
            self._assignments[slot] = self._select_affinity()
        affinity, is_reversed = self._assignments[slot]
        numbers = self._pending[affinity]
        number = numbers.pop() if is_reversed else numbers.popleft()
        if not numbers:
            del self._pending[affinity]
        return number

    def _select_affinity(self) -> tuple[str, bool]:
        """Prefer an unassigned affinity. Otherwise share the largest, in reverse so that the slots' splits differ."""
        assigned_affinities = {affinity for affinity, _ in self._assignments.values()}
        for affinity in self._pending:
            if affinity not in assigned_affinities:
                return affinity, False
        return max(self._pending, key=lambda affinity: len(self._pending[affinity])), True


class _Coordinator:
    def __init__(self, queue: TaskQueue, executor: Executor) -> None:
        self._queue = queue
        self._executor = executor
        self._backlogs: dict[JobRun, Backlog] = {}
        self._running_tasks: dict[Slot, tuple[JobRun, Task]] = {}
        self._reported_problems: dict[JobRun, Diagnostic | None] = {}

    def run_iteration(self) -> None:
        """Start tasks in the free slots, then wait up to POLL_SECONDS for one event and record it."""
        self._refresh_backlogs()
        self._synchronize_executor()
        while assignment := self._select_assignment():
            run, slot = assignment
            task = self._queue.claim_unit(run, self._backlogs[run].start_unit(slot))
            if task is None:
                break
            self._running_tasks[slot] = run, task
            self._executor.start_task(slot, task)
        if slot_event := self._executor.wait_for_event(POLL_SECONDS):
            self._handle_event(*slot_event)

    def _refresh_backlogs(self) -> None:
        """Add new jobs, and stop the tasks of cancelled and failed jobs."""
        runs = self._queue.list_runs()
        for slot, (run, _) in list(self._running_tasks.items()):
            if run not in runs:
                self._executor.stop_task(slot)
                del self._running_tasks[slot]
        # One training per model is eligible, so that versions are published in submission order. A running training
        # stays eligible even if an older one is resumed.
        eligible_runs: dict[tuple[str, str], JobRun] = {}
        for run in runs:
            eligible_runs.setdefault((run.kind, run.name if run.kind == "training" else run.job_id), run)
        for run, _ in self._running_tasks.values():
            if run.kind == "training":
                eligible_runs[run.kind, run.name] = run
        self._backlogs = {
            run: self._backlogs.get(run) or Backlog(self._queue.list_pending_units(run.job_id))
            for run in eligible_runs.values()
        }

    def _synchronize_executor(self) -> None:
        """Pass the jobs with unfinished units to the executor, and copy its problem to their stage."""
        runs = [run for run, backlog in self._backlogs.items() if backlog.has_unfinished_units()]
        self._executor.set_active_jobs({run.job_id for run in runs})
        problem = self._executor.get_problem()
        for run in runs:
            if problem != self._reported_problems.get(run):
                self._queue.set_executor_problem(run, problem)
        self._reported_problems = dict.fromkeys(runs, problem)

    def _select_assignment(self) -> tuple[JobRun, Slot] | None:
        """Return the run with the fewest running tasks, and a free slot for it, so that jobs share slots evenly."""
        free_slots: dict[JobRun, Slot] = {}
        for is_final in (True, False):
            runs = [run for run, backlog in self._backlogs.items() if backlog.has_ready_task(is_final)]
            if runs:
                slots = [slot for slot in self._executor.get_slots(is_final) if slot not in self._running_tasks]
                free_slots |= {run: slots[0] for run in runs if slots}
        if not free_slots:
            return None
        # Ties go to a training, because a user is waiting for it, then to a report, then to the oldest job.
        run = min(free_slots, key=lambda run: (len(self._backlogs[run].running_units), run.kind != "training"))
        return run, free_slots[run]

    def _handle_event(self, slot: Slot, event: Event) -> None:
        run, task = self._running_tasks[slot]
        backlog = self._backlogs[run]
        if not isinstance(event, Progress):
            del self._running_tasks[slot]
        match event:
            case Progress(fraction, stage) if task.is_final:
                self._queue.update_progress(task, fraction, stage, backlog.estimate_seconds_left(1 - fraction))
            case Finished(data):
                backlog.consecutive_failure_count = 0
                self._queue.complete_task(task, data, backlog.finish_unit(task.unit_number))
            case Failed():
                self._fail_task(backlog, task, event)
            case WorkerLost(reason):
                reason = f"The worker process was lost {MAX_ATTEMPTS['deaths']} times. Last cause: {reason}."
                self._retry_task(backlog, task, "deaths", Failed(reason, code="worker_lost"))
            case Interrupted(None):
                self._queue.requeue_task(task)
                backlog.requeue_unit(task.unit_number)
            case Interrupted(reason):
                reason = f"The unit was interrupted {MAX_ATTEMPTS['interruptions']} times. Last cause: {reason}."
                self._retry_task(backlog, task, "interruptions", Failed(reason, code="too_many_interruptions"))

    def _retry_task(self, backlog: Backlog, task: Task, reason: RetryReason, failure: Failed) -> None:
        if self._queue.retry_task(task, reason):
            backlog.requeue_unit(task.unit_number)
        else:
            self._fail_task(backlog, task, failure)

    def _fail_task(self, backlog: Backlog, task: Task, failure: Failed) -> None:
        backlog.finish_unit(task.unit_number)
        backlog.consecutive_failure_count += 1
        if backlog.consecutive_failure_count >= MAX_CONSECUTIVE_FAILURES:
            reason = f"{MAX_CONSECUTIVE_FAILURES} consecutive units failed. Last error: {failure.reason}"
            failure = Failed(reason, code="consecutive_units_failed", fails_job=True)
        self._queue.fail_task(task, failure)


def create_coordinator_lock(directory: Path) -> BaseFileLock:
    """Return the nonblocking lock on the queue in `directory`. The OS releases it as soon as its holder dies."""
    return FileLock(directory / "coordinator.lock", timeout=0)


def create_executor(local_executor: LocalExecutor, scheduler: str | None, *, fail_fast: bool = False) -> Executor:
    """Return `local_executor`, or a DaskExecutor with `fail_fast` if `scheduler` is set. Only then is Dask imported."""
    if not scheduler:
        return local_executor
    from deltamodels.jobs.executors.dask import DaskExecutor

    return DaskExecutor(scheduler, local_executor, fail_fast)


def run_coordinator(directory: Path, executor: Executor, should_stop: Callable[[], bool]) -> None:
    """Run the jobs in `directory` on `executor` until `should_stop` returns True. Requires the coordinator lock."""
    with TaskQueue(directory) as queue:
        queue.recover_tasks()
        coordinator = _Coordinator(queue, executor)
        try:
            while not should_stop():
                coordinator.run_iteration()
        finally:
            executor.close()
            queue.release_tasks()


@contextmanager
def run_jobs_in_background(directory: Path, executor: Executor | None = None) -> Iterator[None]:
    """Run the jobs in `directory` from a thread, on `executor` or the one that JobSettings specifies.

    Every server process enters this context. The one that acquires the lock starts workers, and the others stand by.
    """
    if executor is None:
        settings = JobSettings.from_environment()
        local_executor = LocalExecutor(settings.job_workers, NICENESS[settings.job_priority])
        executor = create_executor(local_executor, settings.scheduler)
    stop_event = threading.Event()
    thread = threading.Thread(target=_serve_jobs, args=(directory, executor, stop_event), name="jobs", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()


def _serve_jobs(directory: Path, executor: Executor, stop_event: threading.Event) -> None:
    while not stop_event.is_set():
        try:
            # The queue is created by the first request that needs it, so that a server can run on a read-only home.
            if (directory / QUEUE_FILE).exists():
                with create_coordinator_lock(directory):
                    run_coordinator(directory, executor, stop_event.is_set)
        except Timeout:
            pass  # Another process is the coordinator.
        except Exception:
            _logger.exception("The job coordinator failed and restarts in %d s.", RESTART_DELAY_SECONDS)
            stop_event.wait(RESTART_DELAY_SECONDS)
        stop_event.wait(LOCK_POLL_SECONDS)
