"""A model's directory: numbered bundles, the edit log, and a state file that names the live version and revision.

Writers hold an exclusive file lock. A transaction commits at the moment when the state file is replaced.
"""

import errno
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from itertools import groupby
from pathlib import Path
from typing import Any
from uuid import uuid4

import orjson
from filelock import FileLock, Timeout

from deltamodels.errors import (
    BusyError,
    CorruptDataError,
    GoneError,
    NotFoundError,
    StorageError,
    UnavailableError,
    format_suggestion,
    quote_value,
)
from deltamodels.storage.access import list_directory, path_exists, translate_access_errors
from deltamodels.storage.bundle import Bundle
from deltamodels.storage.edit_log import LOG_FILE, Action, EditLog, EntryContent, LogEntry, open_log
from deltamodels.storage.erasure import erase_cases
from deltamodels.storage.filesystem import NAME_PATTERN, Home, write_atomically
from deltamodels.storage.manifest import read_manifest, read_versioned_json
from deltamodels.storage.redaction import redact_bundle

FORMAT_VERSION = 2
STATE_FILE = "state.json"
LOCK_FILE = ".lock"
LOCK_TIMEOUT_SECONDS = 60
MAX_LOCK_ATTEMPTS = 100
FIRST_VERSION_ENTRY_COUNT = 2  # A longer log belongs to an existing model, and must not be reinitialized.


@dataclass(frozen=True)
class ModelState:
    """The content of the state file. Every transaction changes its bytes, which is how workers detect one."""

    origin: str  # A random id that distinguishes this model from a deleted one of the same name.
    live: int = 0
    latest: int = 0  # The highest version number assigned. Numbers are never reused.
    earlier: Sequence[int] = ()  # The previously live versions, oldest first.
    revision: int = 0  # The number of requests that edited cases.
    entries: int = 0  # The number of committed log entries.
    forgotten: int = 0  # The last revision that forgot a case.
    erased: int = 0  # The last revision whose forgotten cases have been erased from all files.
    format: int = FORMAT_VERSION
    hidden: Sequence[str] | None = None  # Columns that a live version hid and no later one showed. None in format 1.

    @property
    def needs_erasure(self) -> bool:
        """Whether files may hold data of a forgotten case. Format 1 left its labels and bounds in the schemas."""
        return self.forgotten > (self.erased if self.format >= 2 else 0)


class _CorruptModelError(CorruptDataError):
    """A CorruptDataError whose message already names the model."""


def list_model_names(home: Home) -> list[str]:
    """Return the sorted names of the models in `home`, including inaccessible ones."""
    names = []
    for name in filter(NAME_PATTERN.fullmatch, list_directory(home.models)):
        with suppress(UnavailableError):
            if not ModelDirectory(name, home.models / name).exists():
                continue
        names.append(name)
    return names


@dataclass(frozen=True)
class ModelDirectory:
    """The directory `path` of the model `name`, which need not exist yet."""

    name: str
    path: Path

    @classmethod
    def open_existing(cls, home: Home, name: str) -> ModelDirectory:
        """Return the directory of the model `name` in `home`, or raise NotFoundError."""
        if not NAME_PATTERN.fullmatch(name) or not cls(name, home.models / name).exists():
            suggestion = format_suggestion(name, list_model_names(home))
            raise NotFoundError(f"There is no model {quote_value(name)}{suggestion}", code="model_not_found")
        return cls(name, home.models / name)

    def exists(self) -> bool:
        """Return whether the model exists. Raise UnavailableError if its directory is inaccessible."""
        return path_exists(self.path / STATE_FILE)

    def check_exists(self) -> None:
        """Raise NotFoundError if the model does not exist."""
        if not self.exists():
            raise NotFoundError(f"There is no model {quote_value(self.name)}.", code="model_not_found")

    def get_bundle_path(self, version: int) -> Path:
        """Return the bundle directory of `version`."""
        return self.path / "versions" / str(version)

    def list_versions(self) -> list[int]:
        """Return the committed versions that have not been deleted, in ascending order."""
        latest_version = self.read_state().latest if self.exists() else 0
        versions = (int(name) for name in list_directory(self.path / "versions") if name.isdecimal())
        return sorted(version for version in versions if version <= latest_version)

    def check_version(self, version: int) -> None:
        """Raise NotFoundError if `version` does not exist."""
        if version not in self.list_versions():
            self.check_exists()
            raise NotFoundError(f"Model {quote_value(self.name)} has no version {version}.", code="version_not_found")

    def find_job_version(self, job_id: str) -> int | None:
        """Return the version that the job `job_id` published, or None."""
        for version in self.list_versions():
            with suppress(CorruptDataError):
                if read_manifest(self.get_bundle_path(version)).job == job_id:
                    return version
        return None

    def read_state(self) -> ModelState:
        """Read the state file, or raise NotFoundError if the model does not exist."""
        with self.add_error_context():
            self.check_exists()
            try:
                return ModelState(**read_versioned_json(self.path / STATE_FILE, FORMAT_VERSION))
            except TypeError:
                raise CorruptDataError(f"{STATE_FILE} is unreadable", code="corrupt_file") from None

    @contextmanager
    def open_log(self, *, create: bool = False) -> Iterator[EditLog]:
        """Open or `create` the edit log. A CorruptDataError from the block gets the model's name."""
        with self.add_error_context(), open_log(self.path, create=create) as log:
            yield log

    @contextmanager
    def add_error_context(self, version: int | None = None) -> Iterator[None]:
        """Add the model's name and `version` to a CorruptDataError from the block, unless a deletion caused it."""
        inode = self._get_inode()
        try:
            with translate_access_errors():
                yield
        except _CorruptModelError:
            raise
        except StorageError, UnavailableError, FileNotFoundError:
            self._check_not_deleted(inode, version)
            raise
        except CorruptDataError as error:
            self._check_not_deleted(inode, version)
            subject = quote_value(self.name) if version is None else f"{quote_value(self.name)}, version {version}"
            raise _CorruptModelError(f"Cannot use model {subject}: {error}.", code=error.code) from None

    def _get_inode(self) -> int | None:
        try:
            with translate_access_errors():
                return self.path.stat().st_ino
        except FileNotFoundError:
            return None

    def _check_not_deleted(self, inode: int | None, version: int | None) -> None:
        """Raise NotFoundError if the directory that had `inode`, or its `version`, has been deleted."""
        has_files = self.exists() or path_exists(self.path / LOG_FILE)  # A log without a state file is corruption.
        if not has_files or inode is None or inode != self._get_inode():
            raise NotFoundError(f"Model {quote_value(self.name)} was deleted.", code="model_not_found")
        if version and not path_exists(self.get_bundle_path(version)) and version != self.read_state().live:
            raise GoneError(f"Version {version} of {quote_value(self.name)} was deleted.", code="version_deleted")


@dataclass
class Transaction:
    """Write access to a locked model. `key_name` is the API key that the log entries record."""

    directory: ModelDirectory
    state: ModelState
    log: EditLog
    key_name: str | None

    def build_entry(self, action: Action, version: int, case_id: str | None = None, **content: Any) -> LogEntry:
        """Return an entry for `action` on `version`. With a `case_id` and `content`, it is in the next revision."""
        revision = self.state.revision if case_id is None else self.state.revision + 1
        fields = {"action": action, "key": self.key_name, "case": case_id, "version": version, "revision": revision}
        return LogEntry(time=datetime.now(UTC), content=EntryContent(**content), **fields)

    def commit(self, entries: Iterable[LogEntry] = (), **state_changes: Any) -> None:
        """Append `entries`, which is iterated twice, to the log, then replace the state file with `state_changes`."""
        revisions = [entry.revision for entry in entries]
        revision, entry_count = max([self.state.revision, *revisions]), self.state.entries + len(revisions)
        state = replace(self.state, revision=revision, entries=entry_count, format=FORMAT_VERSION, **state_changes)
        with write_atomically(self.directory.path / STATE_FILE) as file:
            file.write(orjson.dumps(state))
            file.flush()  # Detect a full disk before the log is modified.
            self.log.append_entries(entries)
        self.state = state

    def complete_erasure(self) -> None:
        """Erase forgotten cases from all bundles and the log. A corrupt version is never served, and is skipped."""
        if self.state.needs_erasure:
            for version in self.directory.list_versions():
                with suppress(CorruptDataError):
                    self.erase_from_bundle(self.directory.get_bundle_path(version), self.state.erased)
            for revision, case_id in self.log.list_forgotten(self.state.erased, self.state.forgotten):
                self.log.erase_case(case_id, revision)
            self.commit(erased=self.state.forgotten)

    def erase_from_bundle(self, bundle_path: Path, after: int) -> None:
        """Erase from the bundle at `bundle_path` the cases that were forgotten after the revision `after`."""
        for revision, rows in groupby(self.log.list_forgotten(after, self.state.revision), key=lambda row: row[0]):
            case_ids = [alias for _, case_id in rows for alias in self.log.get_aliases(case_id)]
            erase_cases(Bundle(bundle_path), case_ids, revision)
        if self.state.forgotten:
            redact_bundle(Bundle(bundle_path))


@contextmanager
def lock_model(directory: ModelDirectory, *, create: bool = False) -> Iterator[None]:
    """Hold the write lock of `directory`, and first remove the temporary files of interrupted writers.

    Raise NotFoundError if the model does not exist once the lock is acquired, unless `create` is set.
    """
    try:
        with translate_access_errors(), _acquire_lock(directory.path / LOCK_FILE):
            if not create and not directory.exists():
                if list_directory(directory.path) == [LOCK_FILE]:  # Locking has recreated a deleted directory.
                    with suppress(OSError):
                        (directory.path / LOCK_FILE).unlink()
                        directory.path.rmdir()
                raise NotFoundError(f"There is no model {quote_value(directory.name)}.", code="model_not_found")
            for deleted_bundle in directory.path.glob("versions/.*"):
                shutil.rmtree(deleted_bundle)
            for temporary_file in directory.path.glob(".*.tmp"):
                temporary_file.unlink()
            yield
    except Timeout:
        raise BusyError(f"Model {quote_value(directory.name)} is locked; try again.", code="lock_timeout") from None


def _acquire_lock(path: Path) -> AbstractContextManager[object]:
    for _ in range(MAX_LOCK_ATTEMPTS):
        with suppress(FileNotFoundError, FileExistsError):  # The directory was deleted during the attempt.
            return FileLock(path).acquire(LOCK_TIMEOUT_SECONDS, poll_interval=0.002)
    raise Timeout(str(path))


@contextmanager
def begin_transaction(
    directory: ModelDirectory, key_name: str | None, *, create: bool = False
) -> Iterator[Transaction]:
    """Lock or `create` the model in `directory`, recover from any interrupted write, and yield a transaction."""
    with translate_disk_full(), lock_model(directory, create=create):
        is_new = create and not directory.exists()
        state = ModelState(origin=uuid4().hex, hidden=()) if is_new else directory.read_state()
        with directory.open_log(create=is_new) as log:
            if is_new and log.get_last_number() > FIRST_VERSION_ENTRY_COUNT:
                raise CorruptDataError(f"{STATE_FILE} is missing", code="corrupt_file")
            if log.get_last_number() < state.entries:
                raise CorruptDataError(f"{LOG_FILE} is missing committed entries", code="corrupt_file")
            log.truncate_entries(state.entries)
            shutil.rmtree(directory.get_bundle_path(state.latest + 1), ignore_errors=True)
            transaction = Transaction(directory, state, log, key_name)
            transaction.complete_erasure()
            yield transaction


@contextmanager
def translate_disk_full() -> Iterator[None]:
    """Convert an OSError for a full disk, an exceeded quota or a file size limit into a StorageError."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise StorageError("The disk is full, so nothing changed; free space and retry.", code="disk_full") from None
