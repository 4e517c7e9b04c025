"""Process-wide tuning: thread counts, memory, garbage collection and the import of large libraries."""

import atexit
import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from threading import Lock
from types import ModuleType
from typing import Any

from threadpoolctl import ThreadpoolController, threadpool_limits

from deltamodels.errors import NotInstalledError

SINGLE_THREAD_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "VECLIB_MAXIMUM_THREADS": "1",
    "TF_NUM_INTRAOP_THREADS": "1",
    "TF_NUM_INTEROP_THREADS": "1",
}
# For cgroup v2 and v1: the controller's name, the file with the limit, and memory.stat's key of unreclaimable memory.
_CGROUP_MEMORY_FILES = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}


class _BlasThreadLimit:
    """A reentrant context that limits BLAS to one thread, and restores the caller's setting on the last exit.

    A search runs many small matrix products. On a loaded machine, multithreaded BLAS takes eight times as long.
    """

    def __init__(self) -> None:
        self._lock, self._depth = Lock(), 0
        self._saved_counts: list[tuple[Any, int]] = []

    @cached_property
    def _libraries(self) -> list[Any]:
        # Cached because discovery takes a millisecond.
        return list(ThreadpoolController().select(user_api="blas").lib_controllers)

    def __enter__(self) -> None:
        with self._lock:
            if not self._depth:
                counts = ((library, library.get_num_threads()) for library in self._libraries)
                self._saved_counts = [(library, count) for library, count in counts if count != 1]
                for library, _ in self._saved_counts:
                    library.set_num_threads(1)
            self._depth += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._depth -= 1
            if not self._depth:
                for library, count in self._saved_counts:
                    library.set_num_threads(count)


single_blas_thread = _BlasThreadLimit()


def require_tensorflow() -> None:
    """Raise NotInstalledError unless TensorFlow is installed. It is not imported, so a server can call this."""
    if find_spec("tensorflow") is None:
        message = "Training requires TensorFlow, which is not installed; use the full installation."
        raise NotInstalledError(message, code="tensorflow_not_installed")


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Disable automatic garbage collection during an import, which creates many long-lived objects."""
    thresholds = gc.get_threshold()
    gc.set_threshold(0)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def import_and_freeze(module_name: str) -> ModuleType:
    """Import `module_name` and exempt all existing objects from garbage collection. Only for the CLI's own process."""
    with pause_garbage_collection():
        module = import_module(module_name)
        gc.freeze()
    return module


def freeze_garbage_at_exit() -> None:
    """Skip the interpreter's final garbage collection, which takes a second once TensorFlow is imported."""
    atexit.register(gc.freeze)


def limit_library_threads() -> None:
    """Limit numerical libraries to one thread in all threads of a server worker, since cores are for worker processes.

    The environment covers libraries that load later, such as Faiss, whose OpenMP limit is otherwise per calling thread.
    """
    os.environ.update(SINGLE_THREAD_ENVIRONMENT)
    threadpool_limits(1)


def tune_server_garbage_collection() -> None:
    """Configure garbage collection for a server worker whose start-up is complete."""
    gc.freeze()  # Otherwise each full collection, which a large batch triggers, traverses all imported modules.
    gc.set_threshold(20_000)  # More than the objects of a full batch, which reference counting frees.


def get_available_memory(root: Path = Path("/")) -> int:
    """Return the bytes available to this process on the host and in each enclosing cgroup, read below `root`."""
    import psutil

    available_bytes = [psutil.virtual_memory().available]  # psutil ignores cgroups.
    membership_path = root / "proc/self/cgroup"
    for line in membership_path.read_text().splitlines() if membership_path.exists() else ():
        _, controller, group = line.split(":", 2)
        if controller not in _CGROUP_MEMORY_FILES:
            continue
        limit_file, usage_key = _CGROUP_MEMORY_FILES[controller]
        group_path = Path(group.lstrip("/"))
        for ancestor in (group_path, *group_path.parents):
            directory = root / "sys/fs/cgroup" / controller / ancestor
            with suppress(OSError, ValueError):  # A container mounts only its own group. "max" means no limit.
                statistics = dict(map(str.split, (directory / "memory.stat").read_text().splitlines()))
                available_bytes.append(int((directory / limit_file).read_text()) - int(statistics[usage_key]))
    return min(available_bytes)
