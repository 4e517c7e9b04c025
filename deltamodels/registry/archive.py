"""Export and import of a model as one zip file, with every version's networks and cases, the log and the state.

An imported file is untrusted. It contains no derived array, index or database: the import rebuilds those.
"""

import re
import shutil
from dataclasses import replace
from errno import EINVAL, ENOENT
from math import isfinite
from pathlib import Path
from typing import IO
from uuid import uuid4
from zipfile import ZIP_DEFLATED, ZipFile

import orjson

from deltamodels.errors import (
    ConflictError,
    CorruptDataError,
    DeltaModelsError,
    InputError,
    LimitError,
    StorageError,
    UnavailableError,
    quote_value,
)
from deltamodels.prediction.explanation import explain_queries
from deltamodels.prediction.predictor import ExplainOptions
from deltamodels.prediction.queries import Queries
from deltamodels.registry.model_cache import load_snapshot
from deltamodels.storage.access import list_directory
from deltamodels.storage.bundle import CELLS_FILE, Bundle, rebuild_bundle, write_cells
from deltamodels.storage.edit_log import LogEntry, open_log
from deltamodels.storage.filesystem import Home, check_name, compute_checksum, create_staging_directory, move_atomically
from deltamodels.storage.manifest import FrozenModel, read_versioned_json
from deltamodels.storage.repository import (
    STATE_FILE,
    ModelDirectory,
    ModelState,
    begin_transaction,
    translate_disk_full,
)
from deltamodels.tables.options import UNPACKED_BYTE_LIMIT

FORMAT_VERSION = 2
INDEX_FILE, LOG_FILE = "export.json", "log.json"
MEMBER_PATTERN = re.compile(
    r"export\.json|log\.json|versions/[1-9][0-9]{0,8}/(manifest\.json|schema\.json|cases\.arrow|[a-z_]{1,40}\.(onnx|npz))"
)
MAX_MEMBERS = 10_000


class _ArchiveIndex(FrozenModel):
    format: int = FORMAT_VERSION
    state: ModelState
    files: dict[str, str]  # The SHA-256 of every other member.


class _ArchiveLog(FrozenModel):
    entries: list[LogEntry]
    aliases: list[tuple[str, str]]


def export_model(home: Home, name: str, file: IO[bytes]) -> None:
    """Write the model `name` in `home` to `file` as a zip archive."""
    directory = ModelDirectory.open_existing(home, name)
    with translate_disk_full(), create_staging_directory(home.staging) as staging:
        with begin_transaction(directory, None) as transaction:
            state, log = transaction.state, transaction.log
            archive_log = _ArchiveLog(entries=log.list_entries(state.entries), aliases=log.list_alias_pairs())
            for version in directory.list_versions():
                with directory.add_error_context(version):
                    _copy_bundle(Bundle(directory.get_bundle_path(version)), staging / "versions" / str(version))
        (staging / LOG_FILE).write_text(archive_log.model_dump_json(), "utf-8")
        files = {path.relative_to(staging).as_posix(): compute_checksum(path) for path in sorted(staging.rglob("*.*"))}
        with ZipFile(file, "w", ZIP_DEFLATED, compresslevel=1) as archive:
            archive.writestr(INDEX_FILE, _ArchiveIndex(state=state, files=files).model_dump_json(indent=2))
            for member_name in files:
                archive.write(staging / member_name, member_name)


def _copy_bundle(bundle: Bundle, destination: Path) -> None:
    import pyarrow as pa

    bundle.verify_checksums()
    shutil.copytree(bundle.directory, destination, ignore=shutil.ignore_patterns("derived", CELLS_FILE, ".*"))
    table, ids = bundle.read_table()
    if not ids:  # A bundle cannot be empty. This null row has a forgotten id, so the import erases it.
        table, ids = replace(table, cells=table.cells.take(pa.nulls(1, pa.int64()))), [bundle.cases.ids[0].decode()]
    write_cells(destination, table, ids)


def import_model(home: Home, name: str, path: Path, key_name: str | None = None) -> None:
    """Store the archive at `path` in `home` as a new model `name`, if every version can be rebuilt and predicts."""
    destination = home.models / check_name(name)
    conflict = ConflictError(f"Model {quote_value(name)} exists; delete it or use another name.", code="model_exists")
    if list_directory(destination / "versions"):
        raise conflict
    with translate_disk_full(), create_staging_directory(home.staging) as staging:
        directory = ModelDirectory(name, staging / name)
        try:
            _restore_model(directory, _extract_archive(path, directory.path), key_name)
        except LimitError, StorageError, UnavailableError, MemoryError:
            raise
        except Exception as error:  # Libraries raise arbitrary exception types for malformed bytes.
            if isinstance(error, OSError) and error.errno not in (None, ENOENT, EINVAL):
                raise
            cause = str(error).rstrip(".") if isinstance(error, DeltaModelsError) else "it is unreadable"
            raise InputError(f"The file is not a valid model export: {cause}.", code="invalid_archive") from error
        home.models.mkdir(parents=True, exist_ok=True)
        if not list_directory(destination / "versions"):
            shutil.rmtree(destination, ignore_errors=True)  # An interrupted first training leaves such a directory.
        try:
            move_atomically(directory.path, destination)
        except OSError:
            if destination.exists():
                raise conflict from None
            raise


def _extract_archive(path: Path, destination: Path) -> ModelState:
    with ZipFile(path) as archive:
        member_names, max_bytes = archive.namelist(), UNPACKED_BYTE_LIMIT.maximum
        if len(member_names) > MAX_MEMBERS or sum(member.file_size for member in archive.infolist()) > max_bytes:
            limits = f"{MAX_MEMBERS:,} files or {max_bytes:,} unpacked bytes ({UNPACKED_BYTE_LIMIT.variable})"
            raise LimitError(f"The export exceeds the limit of {limits}.", code="archive_too_large")
        for name in member_names:
            if not MEMBER_PATTERN.fullmatch(name):
                raise CorruptDataError(f"it has the unexpected member {quote_value(name)}", code="invalid_archive")
        archive.extractall(destination)  # zipfile extracts no more than each member's declared size.
    index = _ArchiveIndex.model_validate(read_versioned_json(destination / INDEX_FILE, FORMAT_VERSION))
    for name in sorted((set(member_names) - {INDEX_FILE}) | index.files.keys()):
        if name not in archive.NameToInfo or compute_checksum(destination / name) != index.files.get(name):
            raise CorruptDataError(f"{quote_value(name)} is missing or has a wrong checksum", code="checksum_mismatch")
    return index.state


def _restore_model(directory: ModelDirectory, state: ModelState, key_name: str | None) -> None:
    archive_log = _ArchiveLog.model_validate_json((directory.path / LOG_FILE).read_bytes())
    for file_name in (INDEX_FILE, LOG_FILE):
        (directory.path / file_name).unlink()
    revisions = [entry.revision for entry in archive_log.entries]
    versions = sorted(int(path.name) for path in directory.path.glob("versions/*"))
    matches_versions = state.live in versions and versions[-1] <= state.latest < 10**9 and len(state.earlier) <= 100
    if not matches_versions or revisions != sorted(revisions) or state.revision != max(revisions, default=0):
        raise CorruptDataError(f"{INDEX_FILE} is inconsistent with the versions or the log", code="invalid_archive")
    with open_log(directory.path, create=True) as log:
        log.append_entries(archive_log.entries)
        log.add_aliases(archive_log.aliases)
    forget_revision = max((entry.revision for entry in archive_log.entries if entry.action == "forget"), default=0)
    state = replace(state, origin=uuid4().hex, entries=len(revisions), forgotten=forget_revision, erased=0)
    (directory.path / STATE_FILE).write_bytes(orjson.dumps(state))
    for version in versions:
        rebuild_bundle(directory.get_bundle_path(version))
    with begin_transaction(directory, key_name) as transaction:
        transaction.commit([transaction.build_entry("import", state.live)])
    for version in versions:
        _check_predictions(directory, version)


def _check_predictions(directory: ModelDirectory, version: int) -> None:
    snapshot = load_snapshot(directory, version)
    predictor = snapshot.overlay.base
    if snapshot.revision != directory.read_state().revision:
        raise CorruptDataError(f"version {version} has a later revision than the log", code="invalid_archive")
    if not predictor.cases.live_mask.any():
        return
    for method in predictor.fitted_methods:
        predictions = explain_queries(predictor, Queries(predictor.cases.parsed[:2]), ExplainOptions(method=method))
        if not all(isfinite(prediction["value"]) for prediction in predictions):
            raise CorruptDataError(f"version {version} predicts a non-finite value", code="invalid_archive")
