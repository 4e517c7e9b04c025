"""The interface between the coordinator and an executor: tasks, their events, and the Executor protocol."""

from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from typing import Any, Protocol

from deltamodels.errors import Diagnostic

FINAL_STEP = -1  # The unit number of a job's final step.


@dataclass(frozen=True, slots=True)
class Task:
    """One attempt at a unit or a final step. All fields are JSON values.

    A unit only reads the tables in `directory`. A final step also writes to the home, so it must run on that machine.
    """

    job_id: str
    unit_number: int
    attempt: int
    kind: str
    directory: str
    request: dict[str, Any]
    payload: Any

    @property
    def key(self) -> tuple[str, int, int]:
        """The fields that identify the attempt."""
        return self.job_id, self.unit_number, self.attempt

    @property
    def is_final(self) -> bool:
        """Whether the task is the job's final step."""
        return self.unit_number == FINAL_STEP


@dataclass(frozen=True, slots=True)
class Progress:
    """The task is running `stage`, and `fraction` of its work is complete."""

    fraction: float
    stage: str


@dataclass(frozen=True, slots=True)
class Finished:
    """The task returned `data`."""

    data: bytes


@dataclass(frozen=True, slots=True)
class Failed:
    """The task raised an error that a retry would repeat. With `fails_job`, it affects all tasks of the job."""

    reason: str
    code: str
    fails_job: bool = False


@dataclass(frozen=True, slots=True)
class WorkerLost:
    """The worker process died or hung, not necessarily because of the task."""

    reason: str


@dataclass(frozen=True, slots=True)
class Interrupted:
    """The task was aborted. `reason` is set only if the task itself may have been the cause."""

    reason: str | None = None


Outcome = Finished | Failed | WorkerLost | Interrupted
Event = Progress | Outcome
Slot = Hashable
ProgressCallback = Callable[[float, str], None]  # Receives the fields of Progress.


class Executor(Protocol):
    """A set of slots that each run one task at a time. A slot keeps its caches between tasks where possible."""

    def get_problem(self) -> Diagnostic | None:
        """Return the problem that currently delays units, if there is one."""
        return None

    def set_active_jobs(self, job_ids: Collection[str]) -> None:
        """Set the `job_ids` that have unfinished units, so that the resources of other jobs can be released."""
        return

    def get_slots(self, is_final: bool) -> Collection[Slot]:
        """Return the current slots, free or busy, for final steps (if `is_final`) or for units."""

    def start_task(self, slot: Slot, task: Task) -> None:
        """Start `task` in the free `slot`. Unless it is stopped, it ends with exactly one Outcome."""

    def stop_task(self, slot: Slot) -> None:
        """Stop the task in `slot` and discard its remaining events."""

    def wait_for_event(self, timeout: float) -> tuple[Slot, Event] | None:
        """Return the next event and its slot, or None if there is none within `timeout` seconds."""

    def close(self) -> None:
        """Stop all tasks and workers."""
