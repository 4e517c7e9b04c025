"""The directory in which the workers of one server record their metrics, so that any of them can report the sum."""

import fcntl
import hashlib
import multiprocessing
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile, gettempdir

from prometheus_client import values

from deltamodels.errors import InputError, quote_value

METRICS_DIRECTORY_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"


def create_configured_directory() -> None:
    """Create the directory that METRICS_DIRECTORY_VARIABLE names, if any. Raise InputError if it is not writable."""
    if not (directory := os.environ.get(METRICS_DIRECTORY_VARIABLE)):
        os.environ.pop(METRICS_DIRECTORY_VARIABLE, None)  # prometheus_client treats an empty value as set.
        return
    try:
        Path(directory).mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=directory).close()
    except OSError as error:
        message = f"{METRICS_DIRECTORY_VARIABLE}={quote_value(directory)} is not writable: {error.strerror}."
        raise InputError(message, code="invalid_setting") from None


@contextmanager
def share_metrics_directory() -> Iterator[None]:
    """Give all workers of a supervisor one directory, unless one is configured. The last worker to exit removes it."""
    create_configured_directory()
    if METRICS_DIRECTORY_VARIABLE in os.environ or not multiprocessing.parent_process():
        _select_value_class()
        yield
        return
    # Prefer shared memory, because a write to a memory-mapped file on a full disk kills the process.
    parent_directory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else gettempdir()
    server_id = hashlib.sha256(multiprocessing.current_process().authkey).hexdigest()[:32]  # Random, and inherited.
    directory = Path(parent_directory, f"deltamodels-prometheus-{server_id}")
    directory.mkdir(0o700, exist_ok=True)
    os.environ[METRICS_DIRECTORY_VARIABLE] = str(directory)
    _select_value_class()
    with (directory / "lock").open("w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_SH)
        yield
        fcntl.flock(lock_file, fcntl.LOCK_UN)
        with suppress(OSError):
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(directory)


def _select_value_class() -> None:
    """prometheus_client reads METRICS_DIRECTORY_VARIABLE when it is imported, which may have been earlier."""
    values.ValueClass = values.get_value_class()  # type: ignore[no-untyped-call]
