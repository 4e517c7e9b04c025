"""Uploaded tables. A file is immutable and stored under its hash; a named record refers to it and has its options.

A job takes a hard link to the file, so replacing or deleting a name affects no job.
"""

import fnmatch
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import orjson
from filelock import FileLock
from pydantic import Field

from deltamodels.errors import (
    CorruptDataError,
    NotFoundError,
    UnavailableError,
    check_format_version,
    format_suggestion,
    quote_value,
)
from deltamodels.storage.access import list_directory, path_exists, translate_access_errors
from deltamodels.storage.filesystem import Home, check_name, move_atomically, write_atomically
from deltamodels.storage.manifest import migrate_to_format_2
from deltamodels.tables.description import TableDescription, describe_table
from deltamodels.tables.options import ReadOptions, merge_options

FORMAT_VERSION = 2


class StoredTable(TableDescription):
    """The record of an uploaded table."""

    name: str
    bytes: int
    uploaded: datetime
    options: ReadOptions = Field(description="The default read options of trainings and studies on this table.")


def store_table(home: Home, name: str, path: Path, options: ReadOptions) -> StoredTable:
    """Move the staged file `path` into `home` as table `name`. If `options` cannot read it, nothing changes."""
    from deltamodels.tables.loading import load_table

    record_path = _get_record_path(home, name)
    description = dict(describe_table(load_table(path, options)))
    table = StoredTable(
        **description, name=name, bytes=path.stat().st_size, uploaded=datetime.now(UTC), options=options
    )
    (home.tables / "content").mkdir(parents=True, exist_ok=True)
    with FileLock(home.tables / ".lock"):
        move_atomically(path, home.tables / "content" / table.sha256)
        with write_atomically(record_path) as file:
            file.write(orjson.dumps({"format": FORMAT_VERSION, **table.model_dump(mode="json")}))
        _remove_unreferenced_files(home)
    return table


def get_stored_table(home: Home, name: str) -> StoredTable:
    """Read the record of table `name` in `home`, and migrate it in memory to the current format."""
    record_path, subject = _get_record_path(home, name), f"table {quote_value(name)}"
    try:
        with translate_access_errors():
            record = orjson.loads(record_path.read_bytes())
        check_format_version(f"The record of {subject}", record["format"], FORMAT_VERSION)
        return StoredTable.model_validate(migrate_to_format_2(record))
    except FileNotFoundError:
        suggestion = format_suggestion(name, list_table_names(home))
        raise NotFoundError(f"There is no {subject}{suggestion}", code="table_not_found") from None
    except OSError, ValueError, KeyError, TypeError:
        raise CorruptDataError(f"The record of {subject} is corrupt; upload it again.", code="corrupt_file") from None


def list_table_names(home: Home) -> list[str]:
    """Return the sorted names of the tables in `home`."""
    return sorted(name.removesuffix(".json") for name in fnmatch.filter(list_directory(home.tables), "[!.]*.json"))


def get_table_path(home: Home, name: str) -> Path:
    """Return the file that table `name` in `home` currently refers to."""
    missing_path = None
    while not path_exists(path := home.tables / "content" / get_stored_table(home, name).sha256):
        if path == missing_path:  # Otherwise the table may have been deleted or replaced since its record was read.
            message = f"Table {quote_value(name)} has no data file; upload it again."
            raise CorruptDataError(message, code="corrupt_file")
        missing_path = path
    return path


def merge_upload_options[Options: ReadOptions](home: Home, name: str, options: Options) -> Options:
    """Return `options` with defaults from the upload of table `name` in `home`."""
    table = get_stored_table(home, name)
    defaults, column_names = table.options.model_dump(exclude_defaults=True), [column.name for column in table.columns]
    return options.model_copy(update=merge_options(defaults, options, column_names))


def delete_table(home: Home, name: str) -> None:
    """Delete table `name` from `home`, even if its record is corrupt. Raise NotFoundError if there is none."""
    with suppress(CorruptDataError):
        get_stored_table(home, name)
    with FileLock(home.tables / ".lock"):
        _get_record_path(home, name).unlink(missing_ok=True)
        _remove_unreferenced_files(home)


def _get_record_path(home: Home, name: str) -> Path:
    return home.tables / f"{check_name(name)}.json"


def _remove_unreferenced_files(home: Home) -> None:
    with suppress(CorruptDataError, UnavailableError):  # An unreadable record may refer to any file.
        referenced_hashes = {get_stored_table(home, name).sha256 for name in list_table_names(home)}
        for path in home.tables.glob("content/*"):
            if path.name not in referenced_hashes:
                path.unlink()
