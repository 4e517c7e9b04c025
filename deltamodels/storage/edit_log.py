"""A model's SQLite log of case edits and version changes, and the tombstones of forgotten cases.

An entry is committed once the model's state file counts it. Revision ranges exclude `after` and include `until`.
"""

import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from datetime import datetime
from functools import cache
from itertools import combinations, groupby
from pathlib import Path
from typing import Any, Literal

import numpy as np
import orjson
from pydantic import Field

from deltamodels._typing import Float64Array
from deltamodels.cases.records import Cell, Cells, align_cell_names
from deltamodels.errors import BusyError, CellError, CorruptDataError, StorageError, check_format_version
from deltamodels.prediction.overlay import CaseEdit
from deltamodels.preprocessing.case_ids import compute_row_digests, convert_row_to_numbers
from deltamodels.storage.access import check_database_access
from deltamodels.storage.manifest import FrozenModel
from deltamodels.tables.columns import Column

FORMAT_VERSION = 1
LOG_FILE = "log.sqlite"
MAX_COLUMN_GROUPS = 8  # Part of the stored format, as is the order of `get_column_subsets`.
_CREATE_TABLES = f"""
BEGIN;
CREATE TABLE entries (
    number INTEGER PRIMARY KEY, time TEXT NOT NULL, action TEXT NOT NULL, key TEXT, case_id TEXT,
    version INTEGER NOT NULL, revision INTEGER NOT NULL, content BLOB NOT NULL
);
CREATE INDEX by_case ON entries (case_id);
CREATE INDEX by_revision ON entries (revision, action, case_id);
CREATE TABLE aliases (id TEXT, other TEXT, PRIMARY KEY (id, other)) WITHOUT ROWID;
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""
_EDITS_IN_RANGE = "case_id IS NOT NULL AND revision > ? AND revision <= ?"
_EDITS_OF_CASE = "case_id = ? AND +revision <= ?"  # The unary plus makes SQLite use the index by_case.

Action = Literal["retain", "correct", "forget", "store", "promote", "rollback", "delete", "import"]
ColumnSubset = tuple[int, ...]  # Indices into `Tombstone.columns`.


class LogLine(FrozenModel):
    """The audit fields of a log entry. They include a case's id, but none of its content."""

    number: int = Field(0, ge=0, le=2**53)
    time: datetime
    action: Action
    key: str | None = Field(description="The name of the API key; null for the CLI, Python or a server without keys.")
    case: str | None = None
    version: int = Field(ge=0, le=2**53, description="The version acted on, or the one that was live at an edit.")
    revision: int = Field(ge=0, le=2**53)


class Tombstone(FrozenModel):
    """The digests by which a forgotten case's row is identified in a later table, whatever its column roles."""

    columns: tuple[Column, ...]
    digest: str
    partial: tuple[str, ...]  # The digest without each column in turn, for a table that lacks one.
    subsets: tuple[str, ...] = ()  # The digest of each of `get_column_subsets`. Format 1 has none.


class EntryContent(FrozenModel):
    """The case data of a log entry."""

    cells: Cells | None = None  # The whole case after the edit, until the case is forgotten.
    before: Cells | None = None  # The cells that a correction replaced.
    changed: tuple[str, ...] = ()  # The names of the corrected columns.
    marks: tuple[Tombstone, ...] = ()  # One for each content that a forgotten case has had.


class LogEntry(LogLine):
    """A log entry with its case data."""

    content: EntryContent = EntryContent()


class EditLog:
    """The queries on an open log database."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def get_last_number(self) -> int:
        """Return the number of the last entry, committed or not, or 0 if there is none."""
        return int(self._fetch_rows("SELECT coalesce(max(number), 0) FROM entries")[0][0])

    def iter_edits(self, after: int, until: int) -> Iterator[CaseEdit]:
        """Yield the edits from revision `after` to `until`. Those of a case that was forgotten later have no cells."""
        query = f"SELECT case_id, content FROM entries WHERE {_EDITS_IN_RANGE} ORDER BY revision, number"
        for case_id, content in self._fetch_rows(query, after, until):
            yield CaseEdit(self.get_aliases(case_id), _decode_content(content).get("cells"))

    def count_edits(self, after: int, until: int) -> int:
        """Return the number of edits from revision `after` to `until`."""
        return int(self._fetch_rows(f"SELECT count(*) FROM entries WHERE {_EDITS_IN_RANGE}", after, until)[0][0])

    def list_forgotten(self, after: int, until: int) -> list[tuple[int, str]]:
        """Return the revision and id of each case forgotten from revision `after` to `until`, oldest first."""
        query = f"SELECT revision, case_id FROM entries WHERE {_EDITS_IN_RANGE} AND action = 'forget'"
        return self._fetch_rows(f"{query} ORDER BY revision, number", after, until)

    def get_history(self, case_id: str, until: int) -> list[LogEntry]:
        """Return the edits of `case_id` and its aliases up to revision `until`, oldest first."""
        histories = [self._fetch_entries(_EDITS_OF_CASE, alias, until) for alias in self.get_aliases(case_id)]
        return sorted((entry for history in histories for entry in history), key=lambda entry: entry.number)

    def get_last_action(self, case_id: str, until: int) -> str:
        """Return the action of the last edit of `case_id` up to revision `until`, or "" if there is none."""
        query = f"SELECT action FROM entries WHERE {_EDITS_OF_CASE} ORDER BY number DESC LIMIT 1"
        return next((action for (action,) in self._fetch_rows(query, case_id, until)), "")

    def get_promoted_versions(self) -> set[int]:
        """Return the versions that have ever been promoted."""
        rows = self._fetch_rows("SELECT version FROM entries WHERE case_id IS NULL AND action = 'promote'")
        return {version for (version,) in rows}

    def list_entries(self, last_number: int) -> list[LogEntry]:
        """Return the entries up to `last_number`, oldest first."""
        return self._fetch_entries("number <= ? ORDER BY number", last_number)

    def list_lines(self, last_number: int, limit: int) -> list[LogLine]:
        """Return the audit fields of at most `limit` entries up to `last_number`, newest first."""
        columns = "number, time, action, key, case_id, version, revision"
        query = f"SELECT {columns} FROM entries WHERE number <= ? ORDER BY number DESC LIMIT ?"
        rows = self._fetch_rows(query, last_number, limit)
        return [LogLine.model_validate(dict(zip(LogLine.model_fields, row, strict=True))) for row in rows]

    def get_aliases(self, case_id: str) -> tuple[str, ...]:
        """Return `case_id`, followed by the ids that the case has in versions with other id columns."""
        aliases = [case_id]
        for alias in aliases:  # Breadth-first search: the list grows during the loop.
            rows = self._fetch_rows("SELECT other FROM aliases WHERE id = ?", alias)
            aliases += [other_id for (other_id,) in rows if other_id not in aliases]
        return tuple(aliases)

    def list_alias_pairs(self) -> list[tuple[str, str]]:
        """Return each stored pair of ids that refer to the same case."""
        return self._fetch_rows("SELECT id, other FROM aliases WHERE id < other")

    def add_aliases(self, pairs: Iterable[tuple[str, str]]) -> None:
        """Record that both ids of each of `pairs` refer to the same case."""
        self._write_rows("INSERT OR IGNORE INTO aliases VALUES (?1, ?2), (?2, ?1)", pairs)

    def append_entries(self, entries: Iterable[LogEntry]) -> None:
        """Insert `entries`, numbered consecutively, in one SQLite transaction."""
        self._write_rows("INSERT INTO entries VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", map(_encode_entry, entries))

    def erase_case(self, case_id: str, until: int) -> None:
        """Zero the content of `case_id` up to revision `until`. Its length stays, since a moved row leaves a copy."""
        query = f"UPDATE entries SET content = zeroblob(length(content)) WHERE {_EDITS_OF_CASE} AND action != 'forget'"
        self._write_rows(query, [(alias, until) for alias in self.get_aliases(case_id)])

    def truncate_entries(self, last_number: int) -> None:
        """Delete the entries after `last_number`, which an interrupted transaction never committed."""
        if self.get_last_number() > last_number:
            self._write_rows("DELETE FROM entries WHERE number > ?", [(last_number,)])
            self._connection.execute("VACUUM")  # The deletion may have moved other rows and left copies.

    def _fetch_rows(self, query: str, *parameters: object) -> list[Any]:
        return self._connection.execute(query, parameters).fetchall()

    def _write_rows(self, query: str, rows: Iterable[tuple[object, ...]]) -> None:
        with self._connection:
            self._connection.executemany(query, rows)

    def _fetch_entries(self, condition: str, *parameters: object) -> list[LogEntry]:
        field_names = list(LogLine.model_fields)
        return [
            LogEntry.model_validate(dict(zip(field_names, values, strict=True), content=_decode_content(content)))
            for *values, content in self._fetch_rows(f"SELECT * FROM entries WHERE {condition}", *parameters)
        ]


def _encode_entry(entry: LogEntry) -> tuple[object, ...]:
    content = entry.content.model_dump_json(exclude_defaults=True).encode()
    return entry.time.isoformat(), entry.action, entry.key, entry.case, entry.version, entry.revision, content


def _decode_content(content: bytes) -> dict[str, Any]:
    return dict(orjson.loads(content)) if content.startswith(b"{") else {}  # Erased content is all zeros.


@contextmanager
def open_log(directory: Path, *, create: bool = False) -> Iterator[EditLog]:
    """Open or `create` the log in `directory`. It uses a rollback journal, as a WAL would keep forgotten content."""
    uri = f"{(directory / LOG_FILE).as_uri()}?mode={'rwc' if create else 'rw'}"
    try:
        with closing(sqlite3.connect(uri, uri=True, timeout=30)) as connection:
            connection.execute("PRAGMA secure_delete = ON")
            (format_version,) = connection.execute("PRAGMA user_version").fetchone()
            check_format_version(LOG_FILE, format_version, FORMAT_VERSION)
            if create and not format_version:
                connection.executescript(_CREATE_TABLES)
            yield EditLog(connection)
    except orjson.JSONDecodeError:
        raise CorruptDataError(f"{LOG_FILE} has an unreadable entry", code="corrupt_file") from None
    except sqlite3.DatabaseError as error:
        error_name = getattr(error, "sqlite_errorname", "")
        if error_name.startswith("SQLITE_BUSY"):
            raise BusyError(f"Timed out waiting for the lock on {LOG_FILE}; try again.", code="lock_timeout") from None
        if error_name.startswith(("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_READONLY")):
            raise StorageError(f"Cannot write {LOG_FILE} ({error}); nothing changed.", code="write_failed") from None
        check_database_access(directory / LOG_FILE, error)
        raise CorruptDataError(f"{LOG_FILE} is missing or unreadable", code="corrupt_file") from None


def find_parsable_columns(columns: Iterable[Column], cells: Mapping[str, Cell]) -> list[Column]:
    """Return those of `columns` that have an entry in `cells` and can parse it."""
    parsable_columns = []
    for column in columns:
        with suppress(CellError, KeyError):
            column.parse(cells[column.name])
            parsable_columns.append(column)
    return parsable_columns


def build_tombstone(columns: Sequence[Column], cells: Mapping[str, Cell]) -> Tombstone:
    """Return the tombstone of a case's `cells`, computed over those of `columns` that can parse them."""
    cells = align_cell_names(cells, columns)
    columns = find_parsable_columns(columns, cells)
    numbers = convert_row_to_numbers(cells, columns)
    digest = compute_row_digests(numbers)[0] if columns else ""
    partial = _compute_subset_digests(numbers[0], get_partial_subsets(len(columns)))
    subsets = _compute_subset_digests(numbers[0], get_column_subsets(len(columns)))
    return Tombstone(columns=tuple(columns), digest=digest, partial=partial, subsets=subsets)


@cache
def get_partial_subsets(column_count: int) -> tuple[ColumnSubset, ...]:
    """Return the subsets that omit each of `column_count` columns in turn, or none for fewer than three columns."""
    indices = tuple(range(column_count))
    return tuple(indices[:index] + indices[index + 1 :] for index in indices) if column_count > 2 else ()


@cache
def get_column_subsets(column_count: int) -> tuple[ColumnSubset, ...]:
    """Return subsets such that one omits any three of `column_count` columns: any two below 8, and none below 5.

    Smaller subsets would identify no row, and would make a forgotten cell easier to guess from its digests.
    """
    if column_count < 5:
        return ()
    group_count = min(column_count, MAX_COLUMN_GROUPS)
    omissions = combinations(range(group_count), 3 if group_count == MAX_COLUMN_GROUPS else 2)
    subsets = (
        tuple(index for index in range(column_count) if index % group_count not in groups) for groups in omissions
    )
    return tuple(sorted(subsets, key=len))


def _compute_subset_digests(numbers: Float64Array, subsets: Iterable[ColumnSubset]) -> tuple[str, ...]:
    blocks = (numbers[np.array(list(block))] for _, block in groupby(subsets, len))
    return tuple(digest for block in blocks for digest in compute_row_digests(block))
