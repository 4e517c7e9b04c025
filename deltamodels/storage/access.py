"""File access that distinguishes an absent file from an inaccessible one.

`Path.exists`, `Path.is_file` and `Path.glob` suppress every OSError, so a denied permission or a lack of file
descriptors would look like absence.
"""

import errno
import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from deltamodels.errors import UnavailableError, quote_value


def convert_access_error(error: BaseException) -> UnavailableError | None:
    """Return the UnavailableError for `error`, or None unless it is about access or exhausted resources."""
    error_number = errno.ENOMEM if isinstance(error, MemoryError) else getattr(error, "errno", None)
    if error_number in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
        resource = "memory" if error_number == errno.ENOMEM else "file descriptors"
        return UnavailableError(f"The process is out of {resource}; retry later.", code="resources_exhausted")
    if isinstance(error, OSError) and error_number in (errno.EACCES, errno.EPERM, errno.ELOOP, errno.ESTALE):
        file_name = "/".join(Path(str(error.filename or "")).parts[-2:])  # A reply must not reveal the home's path.
        message = f"Cannot access {quote_value(file_name)}: {error.strerror}."
        if isinstance(error, PermissionError):
            return UnavailableError(message, code="permission_denied")
        return UnavailableError(message, code="file_inaccessible")
    return None


@contextmanager
def translate_access_errors() -> Iterator[None]:
    """Convert the block's errors with `convert_access_error`, and let any other error propagate."""
    try:
        yield
    except (OSError, MemoryError) as error:
        if converted_error := convert_access_error(error):
            raise converted_error from None
        raise


def check_database_access(path: Path, error: sqlite3.Error) -> None:
    """Raise UnavailableError if `error` means that SQLite, which reports no errno, cannot open the existing `path`."""
    if getattr(error, "sqlite_errorname", "").startswith("SQLITE_CANTOPEN") and path_exists(path) and path.is_file():
        # Do not open the file to find the cause: closing it would release the locks of this process's connections.
        error_number = errno.EMFILE if os.access(path, os.R_OK) and os.access(path.parent, os.W_OK) else errno.EACCES
        with translate_access_errors():
            raise OSError(error_number, os.strerror(error_number), path)


def path_exists(path: Path) -> bool:
    """Return whether `path` exists, even as a dangling link. Raise UnavailableError if that cannot be determined."""
    try:
        with translate_access_errors():
            path.lstat()
    except FileNotFoundError, NotADirectoryError:
        return False
    return True


def list_directory(path: Path) -> list[str]:
    """Return the sorted entry names of `path`, or [] if it is absent. Raise UnavailableError if it is inaccessible."""
    try:
        with translate_access_errors():
            return sorted(entry.name for entry in path.iterdir())
    except FileNotFoundError, NotADirectoryError:
        return []
