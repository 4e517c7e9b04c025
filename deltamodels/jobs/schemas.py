"""Job requests, and the job status that the API returns."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, Field

JobKind = Literal["study", "training"]
JobState = Literal["queued", "running", "succeeded", "failed", "cancelled"]

# The cells of an unfinished study get a distinct file name, so that they are not mistaken for complete results.
PARTIAL_RESULTS_FILE = "partial-results.csv"


class JobProgress(BaseModel, frozen=True):
    """The progress of a job."""

    done: int = Field(description="A study's number of finished units, including failed ones; a training's percentage.")
    total: int = Field(description="A study's number of units; 100 for a training.")
    failed: int = Field(description="The number of failed units. The `error` column of their cells has the reason.")
    cells_done: int = Field(description="The number of result rows that can be fetched now.")
    stage: str | None = Field(description="The current activity, or the cluster problem that delays a study.")
    stage_code: str | None = Field(None, description="The stable code of `stage` if that is a cluster problem.")
    seconds_left: float | None = Field(description="An estimate from recent throughput, once that is measured.")


class Job(BaseModel, frozen=True):
    """A submitted training or study."""

    id: str
    kind: JobKind
    name: str = Field(description="The name of a training's model, or of a study's table.")
    state: JobState
    progress: JobProgress
    error: str | None = Field(description="The error message of a failed job.")
    error_code: str | None = Field(None, description="The stable code of `error`.")
    units: int = Field(description="The number of fits in a study.")
    cells: int = Field(description="The number of result rows of a study.")
    request: dict[str, Any] = Field(description="The submitted spec or options, and the checksums of the tables.")
    result: dict[str, Any] | None = Field(description="A training's published version, or a study's output files.")
    submitted_at: datetime
    started_at: datetime | None
    finished_at: datetime | None

    @property
    def is_finished(self) -> bool:
        """Whether the job has succeeded, failed or been cancelled."""
        return self.state not in ("queued", "running")


@dataclass(frozen=True, slots=True)
class JobUnit:
    """An independent part of a job, with an opaque JSON `payload`. Units of equal `affinity` share worker caches."""

    payload: Any
    cell_count: int
    cost: float
    affinity: str


@dataclass(frozen=True, slots=True)
class JobRequest:
    """A job to submit: `units` that may run in any order, then a final step that determines the job's result.

    A study's final step writes its report. A training has no units and does all its work in the final step.
    """

    kind: JobKind
    name: str
    request: Mapping[str, Any]
    units: Sequence[JobUnit] = ()


@dataclass(frozen=True, slots=True)
class IdempotencyKey:
    """An idempotency `key`, with the `digest` of the request that it was sent with."""

    key: str
    digest: str


def compute_request_digest(request: object) -> str:
    """Return the SHA-256 digest of the JSON value `request`, independent of key order."""
    return hashlib.sha256(json.dumps(request, sort_keys=True).encode()).hexdigest()
