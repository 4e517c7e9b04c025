"""The job queue: a SQLite database, and one subdirectory per job for its inputs and outputs."""

import errno
import json
import secrets
import shutil
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from filelock import FileLock

from deltamodels.errors import (
    BusyError,
    ConflictError,
    CorruptDataError,
    Diagnostic,
    NotFoundError,
    check_format_version,
    quote_value,
)
from deltamodels.jobs.executors.base import FINAL_STEP, Failed, Task
from deltamodels.jobs.schemas import IdempotencyKey, Job, JobKind, JobRequest, JobState, JobUnit
from deltamodels.storage.access import check_database_access, path_exists, translate_access_errors

QUEUE_FILE = "queue.sqlite"
FORMAT_VERSION = 2
MAX_UNFINISHED_JOBS = 100

# A unit fails after this many deaths of its worker process, or interruptions by the death of the whole server or Dask
# worker. A unit rarely causes an interruption, but one that exhausts a container's memory must not repeat forever.
RetryReason = Literal["deaths", "interruptions"]
MAX_ATTEMPTS: dict[RetryReason, int] = {"deaths": 3, "interruptions": 10}

_SUBMISSION_TIMEOUT_SECONDS = 3600
_SELECT_JOBS = "SELECT jobs.*, request FROM jobs JOIN requests ON job = id"
_IS_UNFINISHED = "state IN ('queued', 'running')"
_IS_CURRENT_ATTEMPT = "job = ? AND number = ? AND attempt = ? AND state = 'running'"
_CLEAR_STAGE = "stage = NULL, stage_code = NULL, seconds_left = NULL"
_SCHEMA = f"""
PRAGMA auto_vacuum = FULL;
BEGIN;
CREATE TABLE jobs (
    position INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL UNIQUE,
    kind TEXT NOT NULL,
    name TEXT NOT NULL,
    state TEXT NOT NULL DEFAULT 'queued',
    run INTEGER NOT NULL DEFAULT 1,     -- incremented when the job is resumed
    sealed INTEGER NOT NULL DEFAULT 0,  -- the job is publishing and can no longer be cancelled
    key TEXT UNIQUE,                    -- IdempotencyKey.key
    digest TEXT,
    units INTEGER NOT NULL,
    cells INTEGER NOT NULL,
    done INTEGER NOT NULL DEFAULT 0,
    failed INTEGER NOT NULL DEFAULT 0,
    cells_done INTEGER NOT NULL DEFAULT 0,
    fraction REAL NOT NULL DEFAULT 0,   -- progress of the final step
    stage TEXT,
    seconds_left REAL,
    error TEXT,
    result TEXT,
    submitted_at REAL NOT NULL,
    started_at REAL,
    finished_at REAL,
    error_code TEXT,
    stage_code TEXT
);
CREATE INDEX jobs_by_state ON jobs (state);
CREATE TABLE requests (job TEXT PRIMARY KEY REFERENCES jobs (id) ON DELETE CASCADE, request TEXT NOT NULL);
CREATE TABLE units (
    job TEXT NOT NULL REFERENCES jobs (id) ON DELETE CASCADE,
    number INTEGER NOT NULL,
    state TEXT NOT NULL DEFAULT 'pending',  -- pending, running, done or failed
    attempt INTEGER NOT NULL DEFAULT 0,
    deaths INTEGER NOT NULL DEFAULT 0,      -- this column and the next are the RetryReason counters
    interruptions INTEGER NOT NULL DEFAULT 0,
    cells INTEGER NOT NULL,
    cost REAL NOT NULL,
    grouping TEXT NOT NULL,                 -- JobUnit.affinity
    payload TEXT NOT NULL,
    error TEXT,
    PRIMARY KEY (job, number)
);
CREATE TABLE results (
    job TEXT NOT NULL REFERENCES jobs (id) ON DELETE CASCADE,
    number INTEGER NOT NULL,
    data BLOB NOT NULL,
    PRIMARY KEY (job, number)
);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


class JobQueue:
    """A connection to the queue in `directory`, which is created or migrated as needed. Use one per thread."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory.absolute()
        path = self.directory / QUEUE_FILE
        with _translate_errors(path):
            if not path_exists(path):
                _create_database(path)
            self._connection = sqlite3.connect(path, timeout=30, isolation_level=None)
        self._connection.row_factory = sqlite3.Row
        try:
            self._execute("PRAGMA foreign_keys = ON")
            if not _is_wal_safe():
                with suppress(BusyError):  # Only a sole connection can leave WAL mode, so a later one retries.
                    self._execute("PRAGMA journal_mode = DELETE")
            if self._read_format_version() == 1:
                self._migrate_format_1()
        except BaseException:
            self._connection.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._connection.close()

    def submit(self, build_request: Callable[[Path], JobRequest], idempotency_key: IdempotencyKey | None = None) -> Job:
        """Queue the job that `build_request` returns. It receives the job's directory, to store the inputs in.

        A repeated `idempotency_key` returns the existing job, even if the inputs have since been changed or deleted.
        """
        if existing_job := self._check_submission(idempotency_key):
            return existing_job
        job_id = secrets.token_hex(8)
        (self.directory / job_id).mkdir()
        try:
            job_request = build_request(self.directory / job_id)
            # build_request is too slow to run under the write lock, so the key must be checked again.
            with self._begin_transaction():
                if existing_job := self._check_submission(idempotency_key):
                    return existing_job
                self._insert_job(job_id, job_request, idempotency_key)
            return self.get(job_id)
        finally:
            if not self._execute("SELECT 1 FROM jobs WHERE id = ?", job_id):
                shutil.rmtree(self.directory / job_id, ignore_errors=True)

    def get(self, job_id: str, kind: JobKind | None = None) -> Job:
        """Return the job `job_id`. Raise NotFoundError if it does not exist or is not of the specified `kind`."""
        rows = self._execute(f"{_SELECT_JOBS} WHERE id = ? AND kind = coalesce(?, kind)", job_id, kind)
        if not rows:
            raise NotFoundError(f"There is no {kind or 'job'} with id {quote_value(job_id)}.", code="job_not_found")
        return _parse_job(rows[0])

    def list_jobs(
        self, state: JobState | None = None, kind: JobKind | None = None, limit: int = 100, before: str | None = None
    ) -> list[Job]:
        """Return up to `limit` jobs that match `state` and `kind` and predate the job `before`, newest first."""
        if before is not None:
            self.get(before)
        query = f"""{_SELECT_JOBS} WHERE state = coalesce(?, state) AND kind = coalesce(?, kind)
            AND coalesce(position < (SELECT position FROM jobs WHERE id = ?), TRUE) ORDER BY position DESC LIMIT ?"""
        return [_parse_job(row) for row in self._execute(query, state, kind, before, limit)]

    def cancel(self, job_id: str) -> Job:
        """Stop the job `job_id` and keep its finished units. A finished or publishing job is unchanged."""
        with self._begin_transaction():
            if not self._execute("SELECT 1 FROM jobs WHERE id = ? AND sealed", job_id):
                self._finish_job(job_id, "cancelled")
        return self.get(job_id)

    def resume(self, job_id: str) -> Job:
        """Requeue the pending and failed units of `job_id`. An unfinished or fully successful job is unchanged."""
        with self._begin_transaction():
            job = self.get(job_id)
            if not job.is_finished or (job.state == "succeeded" and not job.progress.failed):
                return job
            self._check_capacity()
            reset_units = f"""UPDATE units SET state = 'pending', deaths = 0, interruptions = 0, error = NULL
                WHERE job = ? AND (state != 'done' OR number = {FINAL_STEP})"""
            reset_job = """UPDATE jobs SET state = 'queued', run = run + 1, sealed = 0, done = done - failed,
                cells_done = (SELECT coalesce(sum(cells), 0) FROM units WHERE job = id AND state = 'done'), failed = 0,
                fraction = 0, error = NULL, error_code = NULL, result = NULL, finished_at = NULL WHERE id = ?"""
            self._execute(reset_units, job_id)
            self._execute(reset_job, job_id)
        return self.get(job_id)

    def delete(self, job_id: str) -> None:
        """Delete the finished job `job_id` with its results, inputs and idempotency key."""
        with self._begin_transaction():
            if not self.get(job_id).is_finished:
                raise ConflictError(f"Job {job_id} has not finished; cancel it first.", code="job_not_finished")
            self._execute("DELETE FROM jobs WHERE id = ?", job_id)
        shutil.rmtree(self.directory / job_id, ignore_errors=True)

    def iter_finished_units(self, job_id: str) -> Iterator[tuple[Any, bytes | None, str | None]]:
        """Yield (payload, data, error) per finished unit of `job_id`, in plan order. Either data or error is None."""
        query = f"""SELECT payload, data, error FROM units LEFT JOIN results USING (job, number)
            WHERE job = ? AND number != {FINAL_STEP} AND state IN ('done', 'failed') ORDER BY number"""
        return ((json.loads(payload), data, error) for payload, data, error in self._execute(query, job_id))

    def _execute(self, statement: str, *parameters: Any) -> list[sqlite3.Row]:
        with _translate_errors(self.directory / QUEUE_FILE):
            return self._connection.execute(statement, parameters).fetchall()

    @contextmanager
    def _begin_transaction(self) -> Iterator[None]:
        """Acquire the write lock first, so that the rows that the transaction reads cannot change before it commits."""
        with _translate_errors(self.directory / QUEUE_FILE), self._connection:
            self._connection.execute("BEGIN IMMEDIATE")
            yield

    def _read_format_version(self) -> int:
        version: int = self._execute("PRAGMA user_version")[0][0]
        if version < 1:
            raise CorruptDataError(
                f"{QUEUE_FILE} is not a job queue; move it to start an empty queue.", code="corrupt_file"
            )
        check_format_version("The job queue", version, FORMAT_VERSION)
        return version

    def _migrate_format_1(self) -> None:
        """Add the codes that format 1 lacks. Every stored message gets the code "unclassified"."""
        with self._begin_transaction():
            if self._read_format_version() != 1:  # Another process migrated while this one waited for the lock.
                return
            self._execute("ALTER TABLE jobs ADD COLUMN error_code TEXT")
            self._execute("ALTER TABLE jobs ADD COLUMN stage_code TEXT")
            self._execute("UPDATE jobs SET error_code = 'unclassified' WHERE state = 'failed'")
            for job in map(_parse_job, self._execute(_SELECT_JOBS)):
                for document in (job.result or {}, *job.request.get("readings", {}).values()):
                    for text_field, code_field in (("notes", "note_codes"), ("waiting", "waiting_codes")):
                        if text_field in document:
                            document.setdefault(code_field, ["unclassified"] * len(document[text_field]))
                self._execute("UPDATE requests SET request = ? WHERE job = ?", json.dumps(job.request), job.id)
                if job.result:
                    self._execute("UPDATE jobs SET result = ? WHERE id = ?", json.dumps(job.result), job.id)
            self._execute("PRAGMA user_version = 2")

    def _check_submission(self, idempotency_key: IdempotencyKey | None) -> Job | None:
        """Return the job that already has `idempotency_key`, or check that the queue can accept a new job."""
        if idempotency_key and (rows := self._execute(f"{_SELECT_JOBS} WHERE key = ?", idempotency_key.key)):
            if rows[0]["digest"] != idempotency_key.digest:
                raise ConflictError(
                    f"The idempotency key {quote_value(idempotency_key.key)} was used for a different request "
                    f"(job {rows[0]['id']}); use a new key.",
                    code="idempotency_key_conflict",
                )
            return _parse_job(rows[0])
        self._check_capacity()
        return None

    def _check_capacity(self) -> None:
        job_count = self._execute(f"SELECT count(*) FROM jobs WHERE {_IS_UNFINISHED}")[0][0]
        if job_count >= MAX_UNFINISHED_JOBS:
            raise BusyError(f"The queue is full with {job_count} jobs; wait or cancel one.", code="queue_full")

    def _insert_job(self, job_id: str, job: JobRequest, idempotency_key: IdempotencyKey | None) -> None:
        key, digest = (idempotency_key.key, idempotency_key.digest) if idempotency_key else (None, None)
        cell_count = sum(unit.cell_count for unit in job.units)
        statement = """INSERT INTO jobs (id, kind, name, key, digest, units, cells, submitted_at)
            VALUES (?, ?, ?, ?, ?, ?, ?, ?)"""
        self._execute(statement, job_id, job.kind, job.name, key, digest, len(job.units), cell_count, time.time())
        self._execute("INSERT INTO requests VALUES (?, ?)", job_id, json.dumps(job.request))
        units = [*enumerate(job.units), (FINAL_STEP, JobUnit(payload=None, cell_count=0, cost=0, affinity=""))]
        self._connection.executemany(
            "INSERT INTO units (job, number, cells, cost, grouping, payload) VALUES (?, ?, ?, ?, ?, ?)",
            (
                (job_id, number, unit.cell_count, unit.cost, unit.affinity, json.dumps(unit.payload))
                for number, unit in units
            ),
        )

    def _finish_job(
        self, job_id: str, state: JobState, failure: Failed | None = None, result: str | None = None
    ) -> None:
        error, error_code = (failure.reason, failure.code) if failure else (None, None)
        statement = f"""UPDATE jobs SET state = ?, error = ?, error_code = ?, result = ?, finished_at = ?,
            {_CLEAR_STAGE} WHERE id = ? AND {_IS_UNFINISHED}"""
        self._execute(statement, state, error, error_code, result, time.time(), job_id)
        # Invalidate the running attempts, so that later events from their workers are ignored.
        self._execute("UPDATE units SET state = 'pending' WHERE job = ? AND state = 'running'", job_id)


class JobRun(NamedTuple):
    """An unfinished job. `number` is incremented each time that the job is resumed."""

    job_id: str
    number: int
    kind: str
    name: str


class TaskQueue(JobQueue):
    """The coordinator's operations. A write for a task is ignored unless the task is its unit's current attempt."""

    def __init__(self, directory: Path) -> None:
        super().__init__(directory)
        # A power failure may roll back the latest commits. Repeating their units costs less than an fsync per commit.
        self._execute("PRAGMA synchronous = NORMAL")

    def recover_tasks(self) -> None:
        """Requeue the tasks of a coordinator that died, and delete the directories of abandoned submissions."""
        statement = """UPDATE units SET state = 'pending', interruptions = interruptions + 1 WHERE state = 'running'
            AND job IN (SELECT id FROM jobs WHERE state = 'running') RETURNING job, number, interruptions"""
        with self._begin_transaction():
            for job_id, unit_number, interruption_count in self._execute(statement):
                if interruption_count >= MAX_ATTEMPTS["interruptions"]:
                    reason = f"The coordinator process died during {interruption_count} attempts."
                    self._fail_unit(job_id, unit_number, Failed(reason, code="too_many_interruptions"))
        self.release_tasks()
        job_ids = {row["id"] for row in self._execute("SELECT id FROM jobs")}
        for directory in self.directory.glob("[0-9a-f]" * 16):
            if directory.name not in job_ids and time.time() - directory.stat().st_mtime > _SUBMISSION_TIMEOUT_SECONDS:
                shutil.rmtree(directory, ignore_errors=True)

    def release_tasks(self) -> None:
        """Requeue all running tasks and jobs without counting an interruption."""
        self._execute("""UPDATE units SET state = 'pending' WHERE state = 'running'
            AND job IN (SELECT id FROM jobs WHERE state = 'running')""")
        self._execute(f"UPDATE jobs SET state = 'queued', {_CLEAR_STAGE} WHERE {_IS_UNFINISHED}")

    def list_runs(self) -> list[JobRun]:
        """Return the current run of each unfinished job, oldest first."""
        rows = self._execute(f"SELECT id, run, kind, name FROM jobs WHERE {_IS_UNFINISHED} ORDER BY position")
        return [JobRun(*row) for row in rows]

    def list_pending_units(self, job_id: str) -> list[tuple[int, str, float]]:
        """Return (number, affinity, cost) for each pending unit of `job_id`, in plan order."""
        query = """SELECT number, grouping, cost FROM units
            WHERE job = ? AND number != ? AND state = 'pending' ORDER BY number"""
        return [tuple(row) for row in self._execute(query, job_id, FINAL_STEP)]

    def claim_unit(self, run: JobRun, unit_number: int) -> Task | None:
        """Start a new attempt at `unit_number` and return its task, or return None if `run` has finished."""
        start_job = f"""UPDATE jobs SET state = 'running', started_at = coalesce(started_at, ?)
            WHERE id = ? AND run = ? AND {_IS_UNFINISHED} RETURNING 1"""
        start_unit = """UPDATE units SET state = 'running', attempt = attempt + 1
            WHERE job = ? AND number = ? RETURNING attempt, payload"""
        with self._begin_transaction():
            if not self._execute(start_job, time.time(), run.job_id, run.number):
                return None
            [(attempt, payload)] = self._execute(start_unit, run.job_id, unit_number)
            [(request,)] = self._execute("SELECT request FROM requests WHERE job = ?", run.job_id)
        directory = str(self.directory / run.job_id)
        return Task(run.job_id, unit_number, attempt, run.kind, directory, json.loads(request), json.loads(payload))

    def set_executor_problem(self, run: JobRun, problem: Diagnostic | None) -> None:
        """Set the stage of `run` to the `problem` that delays its units. None clears the stage."""
        statement = f"""UPDATE jobs SET stage = ?, stage_code = ?, seconds_left = NULL
            WHERE id = ? AND run = ? AND {_IS_UNFINISHED}"""
        self._execute(statement, problem, problem.code if problem else None, run.job_id, run.number)

    def update_progress(self, task: Task, fraction: float, stage: str, seconds_left: float | None) -> None:
        """Store the completed `fraction`, the `stage` and the `seconds_left` of the final step `task`."""
        statement = "UPDATE jobs SET fraction = ?, stage = ?, stage_code = NULL, seconds_left = ? WHERE id = ?"
        with self._begin_transaction():
            if self._is_current_attempt(task):
                self._execute(statement, fraction, stage, seconds_left, task.job_id)

    def complete_task(self, task: Task, data: bytes, seconds_left: float | None = None) -> None:
        """Store the `data` of `task` and mark its unit done in one commit, so that no cell is lost or duplicated."""
        with self._begin_transaction():
            if not self._is_current_attempt(task):
                return
            self._finish_unit(task.job_id, task.unit_number, error=None)
            if task.is_final:
                self._finish_job(task.job_id, "succeeded", result=data.decode())
            else:
                self._execute("INSERT INTO results VALUES (?, ?, ?)", task.job_id, task.unit_number, data)
                self._execute("UPDATE jobs SET seconds_left = ? WHERE id = ?", seconds_left, task.job_id)

    def fail_task(self, task: Task, failure: Failed) -> None:
        """Record `failure` for the unit of `task`, or for the whole job if `failure.fails_job` is set."""
        with self._begin_transaction():
            if not self._is_current_attempt(task):
                return
            if failure.fails_job:
                self._finish_job(task.job_id, "failed", failure)
            else:
                self._fail_unit(task.job_id, task.unit_number, failure)

    def retry_task(self, task: Task, reason: RetryReason) -> bool:
        """Requeue `task` and increment its `reason` counter. Return False if it has no attempts left."""
        statement = f"""UPDATE units SET state = 'pending', {reason} = {reason} + 1
            WHERE {_IS_CURRENT_ATTEMPT} AND {reason} + 1 < {MAX_ATTEMPTS[reason]} RETURNING 1"""
        return bool(self._execute(statement, *task.key))

    def requeue_task(self, task: Task) -> None:
        """Requeue `task` without incrementing a retry counter."""
        self._execute(f"UPDATE units SET state = 'pending' WHERE {_IS_CURRENT_ATTEMPT}", *task.key)

    def disable_cancellation(self, task: Task) -> None:
        """Ignore later cancellation of the job of `task`. Raise ConflictError if it was already cancelled."""
        with self._begin_transaction():
            if not self._is_current_attempt(task):
                raise ConflictError(f"Job {task.job_id} was cancelled or restarted.", code="job_superseded")
            self._execute("UPDATE jobs SET sealed = 1 WHERE id = ?", task.job_id)

    def _is_current_attempt(self, task: Task) -> bool:
        return bool(self._execute(f"SELECT 1 FROM units WHERE {_IS_CURRENT_ATTEMPT}", *task.key))

    def _finish_unit(self, job_id: str, unit_number: int, error: str | None) -> None:
        statement = "UPDATE units SET state = ?, error = ? WHERE job = ? AND number = ? RETURNING cells"
        [(cell_count,)] = self._execute(statement, "done" if error is None else "failed", error, job_id, unit_number)
        if unit_number != FINAL_STEP:
            statement = "UPDATE jobs SET done = done + 1, failed = failed + ?, cells_done = cells_done + ? WHERE id = ?"
            self._execute(statement, error is not None, cell_count, job_id)

    def _fail_unit(self, job_id: str, unit_number: int, failure: Failed) -> None:
        self._finish_unit(job_id, unit_number, failure.reason)
        if unit_number == FINAL_STEP:
            self._finish_job(job_id, "failed", failure)
        elif self._execute("SELECT 1 FROM jobs WHERE id = ? AND failed = units", job_id):
            reason = f"All units failed. Last error: {failure.reason}"
            self._finish_job(job_id, "failed", Failed(reason, code="all_units_failed"))


@contextmanager
def _translate_errors(path: Path) -> Iterator[None]:
    try:
        with translate_access_errors():
            yield
    except sqlite3.Error as error:
        check_database_access(path, error)
        match getattr(error, "sqlite_errorcode", 0) & 0xFF:  # The low byte is SQLite's primary result code.
            case sqlite3.SQLITE_FULL:
                raise OSError(errno.ENOSPC, "No space left on the job queue's disk") from error
            case sqlite3.SQLITE_BUSY:
                raise BusyError("Another process has locked the job queue; try again.", code="lock_timeout") from error
            case sqlite3.SQLITE_CORRUPT | sqlite3.SQLITE_NOTADB:
                message = f"The job queue is corrupt ({error}); move {QUEUE_FILE} to start an empty queue."
                raise CorruptDataError(message, code="corrupt_file") from error
        raise


def _is_wal_safe() -> bool:
    """Return whether SQLite has the fix for the WAL-reset bug, with which concurrent writers can corrupt a database."""
    return sqlite3.sqlite_version_info >= (3, 51, 3)


def _create_database(path: Path) -> None:
    """Build the file under a temporary name, because concurrent switches to WAL mode ignore the busy timeout."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if path_exists(path):
            return
        temporary_path = path.with_suffix(".new")
        temporary_path.unlink(missing_ok=True)
        with closing(sqlite3.connect(temporary_path, isolation_level=None)) as connection:
            connection.executescript(_SCHEMA)
            if _is_wal_safe():
                connection.execute("PRAGMA journal_mode = WAL")
        temporary_path.replace(path)


def _parse_job(row: sqlite3.Row) -> Job:
    fields = dict(
        row, total=row["units"], request=json.loads(row["request"]), result=json.loads(row["result"] or "null")
    )
    if not row["units"]:  # A training reports a percentage.
        fields.update(done=100 if row["state"] == "succeeded" else min(int(100 * row["fraction"]), 99), total=100)
    return Job.model_validate(fields | {"progress": fields})
