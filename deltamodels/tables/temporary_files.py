"""Temporary files that can be opened by path, but that a killed process cannot leave behind."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryFile
from typing import IO

_DESCRIPTOR_DIRECTORY = Path("/proc/self/fd")


@contextmanager
def create_temporary_file() -> Iterator[tuple[IO[bytes], Path]]:
    """Yield a new file, and a path by which this process can reopen it.

    On Linux the file has no directory entry. Other systems cannot reopen such a file, so there it is named until exit.
    """
    if _DESCRIPTOR_DIRECTORY.is_dir():
        with TemporaryFile() as file:
            yield file, _DESCRIPTOR_DIRECTORY / str(file.fileno())
    else:
        with NamedTemporaryFile(prefix="deltamodels-") as named_file:
            yield named_file, Path(named_file.name)
