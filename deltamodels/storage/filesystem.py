"""The home directory's layout, atomic writes and checksums.

After an atomic write, a concurrent reader or a restart after a crash sees either the old content or the new.
"""

import hashlib
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import BinaryIO, NamedTuple
from unicodedata import normalize
from uuid import uuid4

from filelock import FileLock, Timeout

from deltamodels.errors import InputError, quote_value

HOME_VARIABLE = "DELTAMODELS_HOME"
NAME_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}")
BLOCK_BYTES = 1 << 16


@dataclass(frozen=True)
class Home:
    """The directory `root`, with subdirectories for models, tables, jobs, and `staging` for writes in progress."""

    root: Path

    @classmethod
    def find(cls, root: str | os.PathLike[str] | None = None) -> Home:
        """Return the home at `root`, else `$DELTAMODELS_HOME`, else `./deltamodels-data`, without creating it."""
        return cls(Path(root or os.environ.get(HOME_VARIABLE) or "deltamodels-data").expanduser().absolute())

    @property
    def models(self) -> Path:
        """The directory of the stored models."""
        return self.root / "models"

    @property
    def tables(self) -> Path:
        """The directory of the uploaded tables."""
        return self.root / "tables"

    @property
    def jobs(self) -> Path:
        """The directory of the job queue."""
        return self.root / "jobs"

    @property
    def staging(self) -> Path:
        """The directory of temporary files, on the same file system as the stored data."""
        return self.root / "staging"


def check_name(name: str) -> str:
    """Return the model, table or key `name`, or raise InputError if it is unsafe in a path, a URL or a header."""
    if not NAME_PATTERN.fullmatch(name):
        raise InputError(
            f"Invalid name {quote_value(name)}: use up to 100 letters, digits, dots, hyphens and underscores, "
            "starting with a letter or a digit.",
            code="invalid_name",
        )
    return name


def derive_model_name(path: Path) -> str:
    """Return a valid model name for the table at `path`: `Used-cars-2026` for `Used cars (2026).csv.zip`."""
    stem = re.sub(r"(\.(csv|tsv|txt|xlsx|parquet|jsonl|ndjson|json|gz|zip))+$", "", path.name, flags=re.IGNORECASE)
    ascii_stem = normalize("NFKD", stem).encode("ascii", "ignore").decode()
    if not (name := re.sub(r"[^A-Za-z0-9._-]+", "-", ascii_stem).strip("._-")[:100]):
        raise InputError(f"Cannot derive a model name from {quote_value(path.name)}; pass --name.", code="invalid_name")
    return name


@contextmanager
def write_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` if the block raises no exception."""
    temporary_path = path.with_name(f".{path.name}.{uuid4().hex[:8]}.tmp")
    try:
        with temporary_path.open("wb") as file:
            yield file
        move_atomically(temporary_path, path)
    finally:
        temporary_path.unlink(missing_ok=True)


def move_atomically(source: Path, destination: Path) -> None:
    """Flush the file or directory `source` to disk, then rename it to `destination`."""
    for path in (*source.rglob("*"), source):
        _sync_path(path)
    source.replace(destination)
    _sync_path(destination.parent)


def _sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def create_staging_directory(staging_root: Path) -> Iterator[Path]:
    """Yield a new directory under `staging_root`, and remove it afterwards unless it was moved."""
    staging_root.mkdir(parents=True, exist_ok=True)
    remove_abandoned_staging(staging_root)
    directory = staging_root / uuid4().hex
    with _lock_then_remove(directory):
        directory.mkdir()
        yield directory


def remove_abandoned_staging(staging_root: Path) -> None:
    """Remove the directories under `staging_root` that are not locked, because their process was killed."""
    for directory in filter(Path.is_dir, staging_root.glob("*")):
        with suppress(Timeout), _lock_then_remove(directory):
            pass


@contextmanager
def _lock_then_remove(directory: Path) -> Iterator[None]:
    lock_path = directory.with_suffix(".lock")
    with FileLock(lock_path, timeout=0):
        try:
            yield
        finally:
            shutil.rmtree(directory, ignore_errors=True)
            lock_path.unlink(missing_ok=True)


class Patch(NamedTuple):
    """New `content` for the bytes of `file` that start at `offset`."""

    file: str
    offset: int
    content: bytes


def compute_checksum(path: Path) -> str:
    """Return the SHA-256 of the file at `path`, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_block_checksum(source: Path | bytes) -> str:
    """Return the XOR of the SHA-256 of each numbered block of `source`, which can be updated blockwise."""
    checksum = 0
    with BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file:
        for block_index, block in enumerate(iter(partial(file.read, BLOCK_BYTES), b"")):
            checksum ^= _hash_block(block_index, block)
    return f"{checksum:064x}"


def update_block_checksum(path: Path, checksum: str, patches: Iterable[Patch]) -> str:
    """Return what the `checksum` of `path` will be after `patches`. Existing corruption stays detectable."""
    writes_by_block = defaultdict(list)
    for _, offset, content in patches:
        while content:
            block_index, start = divmod(offset, BLOCK_BYTES)
            writes_by_block[block_index].append((start, content[: BLOCK_BYTES - start]))
            offset, content = (block_index + 1) * BLOCK_BYTES, content[BLOCK_BYTES - start :]
    new_checksum = int(checksum, 16)
    with path.open("rb") as file:
        for block_index, writes in writes_by_block.items():
            file.seek(block_index * BLOCK_BYTES)
            block = bytearray(file.read(BLOCK_BYTES))
            new_checksum ^= _hash_block(block_index, block)
            for start, content in writes:
                block[start : start + len(content)] = content
            new_checksum ^= _hash_block(block_index, block)
    return f"{new_checksum:064x}"


def _hash_block(block_index: int, block: bytes | bytearray) -> int:
    digest = hashlib.sha256(block_index.to_bytes(8))
    digest.update(block)
    return int.from_bytes(digest.digest())
