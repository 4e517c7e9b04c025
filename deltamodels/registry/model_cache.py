"""Loading a model at a version and revision, and caching it in a long-running process."""

import os
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from threading import Lock
from time import monotonic
from typing import Any

import numpy as np

from deltamodels.cases.case_base import CaseBase
from deltamodels.cases.edited_case_base import EditedCaseBase
from deltamodels.errors import CorruptDataError, Diagnostic, NotFoundError, StorageError, UnavailableError, quote_value
from deltamodels.prediction.overlay import CaseEdit, EditOverlay
from deltamodels.prediction.predictor import Predictor
from deltamodels.registry.outliers import locate_outliers
from deltamodels.storage.bundle import read_bundle
from deltamodels.storage.edit_log import LOG_FILE
from deltamodels.storage.filesystem import Home
from deltamodels.storage.manifest import Manifest
from deltamodels.storage.outlier_migration import remove_outlier_axis
from deltamodels.storage.repository import STATE_FILE, ModelDirectory, ModelState, begin_transaction, lock_model

MAX_LOADED_MODELS = 64
MAX_PINNED_SNAPSHOTS = 4  # In addition to each model's live version at its latest revision.

_PinKey = tuple[str, int, int | None]  # Origin, version, and revision or None for the latest.


@dataclass(frozen=True)
class Snapshot:
    """One version of a model at one revision, ready to predict."""

    name: str
    version: int
    revision: int
    manifest: Manifest = field(repr=False)
    predictor: Predictor = field(repr=False)
    overlay: EditOverlay = field(repr=False)
    directory: ModelDirectory = field(repr=False)
    origin: str = field(repr=False)
    stored_outliers: Mapping[str, int] = field(repr=False)  # Positions by id. The overlay starts with them dropped.

    @property
    def version_info(self) -> dict[str, int]:
        """The `version` and `revision` fields of a response."""
        return {"version": self.version, "revision": self.revision}

    @property
    def reply_header(self) -> dict[str, Any]:
        """The `model`, `version` and `revision` fields of a response."""
        return {"model": self.name, **self.version_info}

    @property
    def is_stored(self) -> bool:
        """Whether the version's bundle still exists."""
        return self.directory.get_bundle_path(self.version).exists()

    @cached_property
    def outliers(self) -> dict[str, int]:
        """By id, the position of each case that is not a source until it is corrected or confirmed."""
        return {key: position for key, position in self.stored_outliers.items() if key not in self.overlay.edited_ids}

    @cached_property
    def cases(self) -> CaseBase:
        """All cases that can be read and edited: those of `predictor` at the same positions, and the `outliers`."""
        cases = self.predictor.cases
        if not self.outliers or not isinstance(cases, EditedCaseBase):
            return cases
        return replace(cases, dropped_positions=np.setdiff1d(cases.dropped_positions, list(self.outliers.values())))

    @property
    def incompatible_edits(self) -> dict[str, str]:
        """By case id, why this version cannot apply an edit. The edit stays in the log."""
        return dict(self.overlay.incompatible_edits)

    def apply_revisions(self, revision: int) -> Snapshot:
        """Return this snapshot with the logged edits up to `revision` applied."""
        if revision <= self.revision:
            return self
        with self.directory.open_log() as log:
            if not log.count_edits(revision - 1, revision):
                raise CorruptDataError(f"{LOG_FILE} is missing committed entries", code="corrupt_file")
            overlay = self.overlay.apply_edits(log.iter_edits(self.revision, revision))
        return replace(self, revision=revision, overlay=overlay, predictor=overlay.build_predictor())

    def rewind_to_revision(self, revision: int) -> Snapshot:
        """Return this version at the earlier `revision`, without the cases that were forgotten since."""
        if not self.manifest.revision <= revision <= self.revision:
            subject = f"Version {self.version} of {quote_value(self.name)}"
            message = f"{subject} has revisions {self.manifest.revision} to {self.revision}, not {revision}."
            raise NotFoundError(message, code="revision_not_found")
        with self.directory.open_log() as log:
            edits = log.iter_edits(self.manifest.revision, revision)
            overlay = _build_initial_overlay(self.overlay.base, self.manifest, self.stored_outliers).apply_edits(edits)
            removals, cases = [], overlay.base.cases
            for _, case_id in log.list_forgotten(revision, self.revision):
                aliases = log.get_aliases(case_id)
                exists = any(alias in overlay.edited_ids or cases.find_position(alias) is not None for alias in aliases)
                # An imported bundle has no row for a forgotten training case, so only the log shows that it existed.
                if exists or log.get_history(case_id, self.revision)[0].action == "forget":
                    removals.append(CaseEdit(aliases, None))
        overlay = overlay.apply_edits(removals)
        warning = Diagnostic(
            f"Cases have been forgotten since revision {revision} ({len(removals):,} of them). "
            "If one was a source of this query, the prediction differs from the original one.",
            code="cases_forgotten",
        )
        predictor = replace(overlay.build_predictor(), batch_warning=warning if removals else None)
        return replace(self, revision=revision, overlay=overlay, predictor=predictor)


def _build_initial_overlay(base: Predictor, manifest: Manifest, outlier_ids: Collection[str]) -> EditOverlay:
    """Return the overlay of `base` at the revision of `manifest`, which drops `outlier_ids` but has no edits."""
    overlay = EditOverlay(base, manifest.unfit)
    if not outlier_ids:
        return overlay
    without_outliers = overlay.apply_edits(CaseEdit((case_id,), None) for case_id in outlier_ids)
    return replace(without_outliers, edited_ids=overlay.edited_ids, incompatible_edits=manifest.unfit)


def load_snapshot(directory: ModelDirectory, version: int | None = None, *, lazy: bool = False) -> Snapshot:
    """Load `version` (default: the live one) from `directory`, at the latest revision. See `read_bundle` for `lazy`."""
    state = directory.read_state()
    if state.needs_erasure:
        with suppress(StorageError, UnavailableError, OSError), begin_transaction(directory, None):
            pass  # Beginning a transaction completes the interrupted erasure.
    with suppress(CorruptDataError, NotFoundError):
        snapshot = _read_snapshot(directory, state, version, lazy)
        if directory.read_state().origin == state.origin:
            return snapshot
    with ExitStack() as stack:  # A case may have been erased, or the model replaced, while its files were read.
        with suppress(UnavailableError, OSError):  # A read-only home cannot be locked.
            stack.enter_context(lock_model(directory))
        return _read_snapshot(directory, directory.read_state(), version, lazy)


def _read_snapshot(directory: ModelDirectory, state: ModelState, version: int | None, lazy: bool) -> Snapshot:
    version = state.live if version is None else version
    if version != state.live and not 0 < version <= state.latest:
        directory.check_version(version)
    with directory.add_error_context(version):
        predictor, manifest = read_bundle(directory.get_bundle_path(version), lazy=lazy)
        outliers = locate_outliers(directory, version)
    overlay = _build_initial_overlay(remove_outlier_axis(predictor), manifest, outliers)
    predictor, revision = overlay.build_predictor(), manifest.revision
    snapshot = Snapshot(
        directory.name, version, revision, manifest, predictor, overlay, directory, state.origin, outliers
    )
    return snapshot.apply_revisions(state.revision)


@dataclass(slots=True)
class _LiveEntry:
    state_path: str
    state_bytes: bytes
    snapshot: Snapshot
    last_use_time: float


class ModelCache:
    """The `capacity` most recently used models of `home`.

    Each use reads the state file, so any process's change applies to the next use.
    """

    def __init__(self, home: Home, capacity: int = MAX_LOADED_MODELS) -> None:
        self.home, self.capacity = home, capacity
        self.corrupt_names: set[str] = set()  # The models whose last load found corruption.
        self._live: dict[str, _LiveEntry] = {}
        self._load_locks: defaultdict[str, Lock] = defaultdict(Lock)
        self._pinned: dict[_PinKey, tuple[int, Snapshot]] = {}  # With `ModelState.forgotten` at the time of loading.
        self._pin_lock = Lock()

    def get_if_current(self, name: str) -> Snapshot | None:
        """Return the live snapshot of model `name` if it needs no loading, else None. Fast enough for an event loop."""
        if (entry := self._live.get(name)) and read_state_bytes(entry.state_path) == entry.state_bytes:
            entry.last_use_time = monotonic()
            return entry.snapshot
        return None

    def get(self, name: str) -> Snapshot:
        """Return the live version of model `name` at the latest revision, and load it if necessary."""
        if snapshot := self.get_if_current(name):
            return snapshot
        if name not in self._live:
            ModelDirectory.open_existing(self.home, name)  # An unknown name must not allocate a lock.
        with self._load_locks[name]:
            try:
                snapshot = self.get_if_current(name) or self._load_live(name)
            except CorruptDataError:
                self.corrupt_names.add(name)
                raise
            self.corrupt_names.discard(name)
        return snapshot

    def _load_live(self, name: str) -> Snapshot:
        directory = ModelDirectory.open_existing(self.home, name)
        state_path = str(directory.path / STATE_FILE)
        state_bytes = read_state_bytes(state_path)  # Read first, so a concurrent change only causes a reload.
        state, stale, snapshot = directory.read_state(), self._live.pop(name, None), None
        if stale and (stale.snapshot.origin, stale.snapshot.version) == (state.origin, state.live):
            with suppress(CorruptDataError):  # The model may have been replaced since `state` was read.
                snapshot = stale.snapshot.apply_revisions(state.revision)
        snapshot = snapshot or load_snapshot(directory)
        self._live[name] = _LiveEntry(state_path, state_bytes or b"", snapshot, monotonic())
        entries = self._live.copy()
        for evicted_name in sorted(entries, key=lambda key: entries[key].last_use_time)[: -self.capacity]:
            self._live.pop(evicted_name, None)
        return snapshot

    def get_pinned(self, name: str, version: int | None, revision: int | None) -> Snapshot:
        """Return model `name` at `version` (default: the live one) and `revision` (default: the latest)."""
        directory = ModelDirectory.open_existing(self.home, name)
        with self._pin_lock:
            state = directory.read_state()
            version = state.live if version is None else version
            latest_key, revision_key = (state.origin, version, None), (state.origin, version, revision)
            if version == state.live and (live := self.get(name)).version == version:
                latest = live
            elif latest_key in self._pinned and self._pinned[latest_key][1].is_stored:
                latest = self._pin_snapshot(latest_key, self._pinned[latest_key][1].apply_revisions(state.revision))
            else:
                latest = self._pin_snapshot(latest_key, load_snapshot(directory, version))
            if revision is None or revision == latest.revision:
                return latest
            forget_revision, snapshot = self._pinned.get(revision_key, (None, latest))
            if forget_revision != state.forgotten:
                snapshot = latest.rewind_to_revision(revision)
            return self._pin_snapshot(revision_key, snapshot, state.forgotten)

    def evict_deleted(self) -> None:
        """Drop the snapshots of deleted versions, which occupy disk and memory while any process maps their files."""
        with self._pin_lock:
            for name, live_entry in self._live.copy().items():
                if not live_entry.snapshot.is_stored:
                    self._live.pop(name, None)
            self._pinned = {key: entry for key, entry in self._pinned.items() if entry[1].is_stored}

    def _pin_snapshot(self, key: _PinKey, snapshot: Snapshot, forget_revision: int = 0) -> Snapshot:
        self._pinned.pop(key, None)  # Reinsert, so that the first key is the least recently used.
        self._pinned[key] = forget_revision, snapshot
        if len(self._pinned) > MAX_PINNED_SNAPSHOTS:
            del self._pinned[next(iter(self._pinned))]
        return snapshot


def read_state_bytes(path: str) -> bytes | None:
    """Return the start of the state file at `path`, which every transaction changes, or None if it is unreadable."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.read(descriptor, 4096)
        finally:
            os.close(descriptor)
    except OSError:
        return None
