"""Retaining, correcting and forgetting cases. Each request is atomic, and adds at most one revision."""

from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from pydantic import Field

from deltamodels.cases.case_base import get_visible_columns
from deltamodels.cases.records import Cells, align_cell_names, parse_case
from deltamodels.errors import (
    CorruptDataError,
    Diagnostic,
    InputError,
    StorageError,
    check_unicode,
    format_suggestion,
    get_codes,
    quote_value,
)
from deltamodels.options import validate_options
from deltamodels.prediction.case_validation import (
    NewCase,
    check_new_cases,
    parse_new_cases,
)
from deltamodels.prediction.predictor import Predictor
from deltamodels.preprocessing.schema import Schema
from deltamodels.registry.descriptions import build_missing_case_error, get_case_position
from deltamodels.registry.model_cache import ModelCache, Snapshot
from deltamodels.registry.retention import MAX_WARNINGS, CaseReader, Retention
from deltamodels.storage.bundle import Bundle
from deltamodels.storage.edit_log import Tombstone, build_tombstone
from deltamodels.storage.filesystem import remove_abandoned_staging
from deltamodels.storage.manifest import VersionInfo
from deltamodels.storage.repository import ModelDirectory, Transaction, begin_transaction, translate_disk_full
from deltamodels.tables.columns import Column, format_cell

MIN_CASES_FOR_OUTLIER_CHECK = 20


class EditResult(VersionInfo):
    """The outcome of a request that edits cases."""

    ids: list[str] = Field(description="In the order of the request.")
    warnings: list[str] = Field([], description=f"The first {MAX_WARNINGS}.")
    warning_codes: list[str] = Field([], description="The code of each warning.")


@dataclass(frozen=True)
class CaseEditor:
    """Edits of the model `name`. They apply to every version, and are validated against the live one."""

    cache: ModelCache
    name: str
    key_name: str | None = None

    def retain(self, cases: Sequence[NewCase], *, confirm: bool = False) -> EditResult:
        """Add those of `cases` that are new. `confirm` accepts outlier values and previously forgotten cases."""
        return self.retain_blocks(lambda start, count: cases[start : start + count], len(cases), confirm=confirm)

    def retain_blocks(self, read_cases: CaseReader, case_count: int, *, confirm: bool = False) -> EditResult:
        """Like `retain`, for `case_count` cases that `read_cases` decodes on demand."""
        with self._begin_edit() as (transaction, snapshot):
            retention = Retention(transaction, snapshot, confirm=confirm)
            retention.add_cases(read_cases, case_count)
            if retention:
                transaction.commit(retention)
        return self._build_result(transaction, retention.ids, retention.warnings)

    def correct(
        self, case_id: str, features: Mapping[str, Any], value: float | str | None, *, confirm: bool = False
    ) -> EditResult:
        """Overwrite `features` and `value` of `case_id`, and keep its other cells.

        `confirm` accepts an outlier value. With no change, it makes an excluded outlier a source.
        """
        if not features and value is None and not confirm:
            raise InputError("A correction requires a value, a feature, or confirm.", code="empty_correction")
        with self._begin_edit() as (transaction, snapshot):
            predictor, schema = snapshot.predictor, snapshot.predictor.schema
            position = get_case_position(snapshot, case_id)
            if case_id not in snapshot.overlay.edited_ids:
                stored_cells = Bundle(snapshot.directory.get_bundle_path(snapshot.version)).read_case_cells(position)
            else:
                stored_cells = transaction.log.get_history(case_id, snapshot.revision)[-1].content.cells or {}
            old_cells = align_cell_names(stored_cells, schema.columns)
            queries, (cells,) = parse_new_cases(predictor, [_apply_correction(predictor, old_cells, features, value)])
            named_columns = set(map(predictor.query_parser.find_column, features))
            changed_names = _find_changed_names(schema, old_cells, cells, named_columns)
            is_named = np.array([feature.column in named_columns for feature in schema.features])
            queries.parsed[:, schema.is_hidden & ~is_named] = np.nan  # An outlier error includes the prediction.
            is_outlier = case_id in snapshot.outliers
            if is_outlier and set(changed_names) <= {schema.target.column.name}:
                predictor = replace(predictor, refuse_beyond=0)  # The training ranges exclude its stored features.
            if changed_names or is_outlier:
                queries.ids = {0: case_id}
                checked_indices = [] if confirm or len(predictor.cases) < MIN_CASES_FOR_OUTLIER_CHECK else [0]
                check_new_cases(predictor, queries, np.array([parse_case(schema, cells).value]), checked_indices)
                # Another version may use cells for which this one has no column.
                replaced_names = {*changed_names, *cells}
                extra_cells = {name: cell for name, cell in stored_cells.items() if name not in replaced_names}
                content = {"cells": extra_cells | cells, "before": stored_cells, "changed": changed_names}
                transaction.commit([transaction.build_entry("correct", snapshot.version, case_id, **content)])
        return self._build_result(transaction, [case_id], queries.warnings.get(0, []))

    def forget(self, ids: Sequence[str]) -> EditResult:
        """Remove the cases `ids` and erase their content from all files. No version has to be loaded, or loadable."""
        directory = ModelDirectory.open_existing(self.cache.home, self.name)
        with begin_transaction(directory, self.key_name) as transaction:
            bundles, warnings, entries = {}, [], []
            for version in directory.list_versions():
                try:
                    bundles[version] = Bundle(directory.get_bundle_path(version)).open_files()
                except CorruptDataError:
                    message = f"Version {version} is corrupt, so the cases were not erased from its files; delete it."
                    warnings.append(Diagnostic(message, code="erasure_incomplete"))
            for case_id in dict.fromkeys(ids):
                tombstones = _build_tombstones(transaction, bundles, check_unicode(case_id))
                entries.append(transaction.build_entry("forget", transaction.state.live, case_id, marks=tombstones))
            if entries:
                transaction.commit(entries, forgotten=transaction.state.revision + 1)
            try:
                with translate_disk_full():
                    transaction.complete_erasure()
                    remove_abandoned_staging(self.cache.home.staging)
            except StorageError:
                message = "The cases are no longer used, but the disk is too full to erase them; free space and retry."
                raise StorageError(message, code="erasure_incomplete") from None
        return self._build_result(transaction, list(ids), warnings)

    @contextmanager
    def _begin_edit(self) -> Iterator[tuple[Transaction, Snapshot]]:
        while True:
            snapshot = self.cache.get(self.name)  # Outside the transaction, because loading may need the lock.
            with begin_transaction(snapshot.directory, self.key_name) as transaction:
                if (transaction.state.origin, transaction.state.live) == (snapshot.origin, snapshot.version):
                    yield transaction, snapshot.apply_revisions(transaction.state.revision)
                    return

    def _build_result(self, transaction: Transaction, ids: list[str], warnings: list[Diagnostic]) -> EditResult:
        header = {"model": self.name, "version": transaction.state.live, "revision": transaction.state.revision}
        warnings = warnings[:MAX_WARNINGS]
        return EditResult(**header, ids=ids, warnings=list(warnings), warning_codes=get_codes(warnings))


def _apply_correction(
    predictor: Predictor, old_cells: Cells, features: Mapping[str, Any], value: float | str | None
) -> NewCase:
    cells: dict[str, Any] = dict(old_cells)
    for name, cell in features.items():
        if (column := predictor.query_parser.find_column(name)) is None:
            visible_names = [visible_column.name for visible_column in get_visible_columns(predictor.schema)]
            suggestion = format_suggestion(name, visible_names)
            raise InputError(f"Column {quote_value(name)} is not in the model{suggestion}", code="unknown_column")
        cells[column.name] = cell
    target_cell = cells.pop(predictor.schema.target.column.name)
    if target_cell is None or isinstance(target_cell, bool):
        target_cell = format_cell(target_cell)
    return validate_options(NewCase, {"features": cells, "value": target_cell if value is None else value})


def _find_changed_names(schema: Schema, old: Cells, new: Cells, named_columns: Container[Column | None]) -> list[str]:
    """Return the columns that differ. Hidden `named_columns` always count, or a reply would confirm a guessed cell."""
    return [
        column.name
        for column in schema.columns
        if column.role != "ignored"
        and (
            (column.role == "hidden" and column in named_columns)
            or column.clean_cell(new.get(column.name)) != column.clean_cell(old.get(column.name))
        )
    ]


def _build_tombstones(transaction: Transaction, bundles: Mapping[int, Bundle], case_id: str) -> list[Tombstone]:
    """Return a tombstone for each distinct content that `case_id` has in `bundles` and in the log."""
    history = transaction.log.get_history(case_id, transaction.state.revision)
    tombstones = [
        build_tombstone(bundle.schema.columns, bundle.read_case_cells(position))
        for bundle in bundles.values()
        for position in map(bundle.cases.find_position, transaction.log.get_aliases(case_id))
        if position is not None and not bundle.cases.erased[position]
    ]
    for entry in history:
        bundle = bundles.get(entry.version) or bundles.get(transaction.state.live)
        columns, content = bundle.schema.columns if bundle else (), entry.content
        tombstones += [build_tombstone(columns, cells) for cells in (content.before, content.cells) if cells]
    if not tombstones:
        raise build_missing_case_error(transaction.directory.name, case_id, history)
    return list({tombstone.digest: tombstone for tombstone in tombstones if tombstone.digest}.values())
