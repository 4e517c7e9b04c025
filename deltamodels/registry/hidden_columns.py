"""The check that a version shows no column that its model hides.

A column stays hidden until a version that shows it goes live, even if the live version lacks it or is corrupt.
"""

from collections.abc import Sequence
from contextlib import suppress

from deltamodels.errors import ConflictError, CorruptDataError, Diagnostic
from deltamodels.preprocessing.schema import Schema
from deltamodels.storage.bundle import SCHEMA_FILE, Bundle
from deltamodels.storage.manifest import read_manifest
from deltamodels.storage.repository import ModelDirectory, ModelState
from deltamodels.tables.columns import Column, match_name


def find_exposure(directory: ModelDirectory, state: ModelState, columns: Sequence[Column]) -> Diagnostic | None:
    """Return a clause that states why a version's `columns` expose a hidden column, or None. It names no column."""
    hidden_names = _read_hidden_names(directory, state)
    if hidden_names is None:
        reason = "it may show a column that the corrupt live version hides"
    elif any(_is_shown(name, columns) for name in hidden_names):
        reason = "it shows a column that is now hidden"
    else:
        return None
    return Diagnostic(reason, code="version_exposes_hidden_column")


def check_no_exposure(directory: ModelDirectory, state: ModelState, version: int, schema: Schema, remedy: str) -> None:
    """Raise ConflictError, with the advice `remedy`, if `schema`, that of `version`, exposes a hidden column."""
    if version != state.live and (reason := find_exposure(directory, state, schema.columns)):
        raise ConflictError(f"Cannot use version {version}, as {reason}; {remedy}.", code=reason.code)


def compute_hidden_names(directory: ModelDirectory, state: ModelState, schema: Schema) -> list[str]:
    """Return `ModelState.hidden` for the state that follows `state` when a version with `schema` goes live."""
    kept_names = [name for name in _read_hidden_names(directory, state) or () if not _is_shown(name, schema.columns)]
    return sorted({*kept_names, *_get_hidden_names(schema)})


def _read_hidden_names(directory: ModelDirectory, state: ModelState) -> Sequence[str] | None:
    """Return the hidden columns, or None if `state` has format 1 and the live version's manifest is corrupt."""
    if state.hidden is not None:
        return state.hidden
    with suppress(CorruptDataError):
        bundle = Bundle(directory.get_bundle_path(state.live))
        bundle.verify_checksums(SCHEMA_FILE)
        return _get_hidden_names(bundle.schema)
    with suppress(CorruptDataError):
        return list(read_manifest(directory.get_bundle_path(state.live)).options["hide"])
    return None


def _get_hidden_names(schema: Schema) -> list[str]:
    return [column.name for column in schema.columns if column.role == "hidden"]


def _is_shown(name: str, columns: Sequence[Column]) -> bool:
    roles = {column.name: column.role for column in columns}
    matched_name = match_name(name, roles)
    return matched_name is not None and roles[matched_name] not in ("hidden", "ignored")
