"""Applying a model's logged edits to a training table.

Rows are matched to known cases, so that each case keeps its id. Retained cases are then included once, corrections are
applied to their rows, and the rows of forgotten cases are dropped.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from deltamodels.cases.records import Cells, align_cell_names, coerce_cells
from deltamodels.errors import CellError, CorruptDataError, Diagnostic, quote_value
from deltamodels.registry.row_matcher import RowMatcher, find_renumbered_column
from deltamodels.storage.bundle import Bundle
from deltamodels.storage.edit_log import LogEntry, Tombstone
from deltamodels.storage.repository import ModelDirectory, lock_model
from deltamodels.tables.columns import Column, format_cell
from deltamodels.tables.table import Table

# A row that differs from a forgotten case in several cells blocks promotion if fewer matches are expected by chance.
MAX_CHANCE_COUNT = 0.05
MAX_RECENT_CHANCE_COUNT = 0.5  # For a case that the live version's table still had.
MAX_LISTED_IDS = 10


@dataclass
class ReplayResult:
    """A `table` with the edits up to `revision` applied, and the case id of each of its rows."""

    table: Table
    ids: list[str] | None = None
    origin: str | None = None
    revision: int = 0
    aliases: list[tuple[str, str]] = field(default_factory=list)  # The new and old id of each case whose id changed.
    incompatible_edits: dict[str, str] = field(default_factory=dict)  # By case id, why an edit was not applied.
    notes: list[Diagnostic] = field(default_factory=list)
    promotion_blockers: list[Diagnostic] = field(default_factory=list)


@dataclass
class _CaseHistory:
    """A case's edits since it was last forgotten."""

    contents: list[Cells] = field(default_factory=list)  # Oldest first.
    corrected_cells: Cells = field(default_factory=dict)
    is_retained: bool = False
    revision: int = 0


def replay_edits(
    directory: ModelDirectory, table: Table, source_version: tuple[list[str], int] | None = None
) -> ReplayResult:
    """Apply the edits in `directory` to `table`. If it is a version's cases, `source_version` is (ids, revision)."""
    result = _replay_log(directory, table, source_version)
    if directory.read_state().forgotten <= result.revision:
        return result
    with lock_model(directory):  # A case was erased during the matching, so its row may have been taken for a new case.
        return _replay_log(directory, table, source_version)


def _replay_log(directory: ModelDirectory, table: Table, source_version: tuple[list[str], int] | None) -> ReplayResult:
    state = directory.read_state()
    with directory.open_log() as log:
        entries = [entry for entry in log.list_entries(state.entries) if entry.case is not None]
        aliases = {entry.case: log.get_aliases(entry.case) for entry in entries if entry.case is not None}
        aliased_ids = [case_id for pair in log.list_alias_pairs() for case_id in pair]
    histories, tombstones = _group_entries(entries, aliases)
    result = ReplayResult(table, origin=state.origin, revision=state.revision)
    if source_version:
        ids, table_revision = source_version
        forget_entries = [entry for entry in entries if entry.action == "forget" and entry.revision > table_revision]
        forgotten_ids = {alias for entry in forget_entries for alias in aliases[entry.case or ""]}
        rows = {case_id: row for row, case_id in enumerate(ids) if case_id not in forgotten_ids}
        dropped_rows = {row for row, case_id in enumerate(ids) if case_id in forgotten_ids}
        case_rows = {case_id: rows[alias] for case_id in histories for alias in aliases[case_id] if alias in rows}
    else:
        matcher = RowMatcher(_ignore_row_numbers(directory, result), aliased_ids)
        missing_tombstones = _match_rows(directory, matcher, histories, tombstones, result)
        suspect_rows = _match_changed_rows(directory, matcher, histories, missing_tombstones, result)
        ids, result.aliases = matcher.assign_ids(histories.keys() | tombstones.keys())
        _report_forgotten_rows(len(matcher.dropped_rows), sorted(ids[row] for row in suspect_rows), result)
        table_revision, case_rows, dropped_rows = state.revision, matcher.case_rows, matcher.dropped_rows

    edited_cases: dict[str, Cells] = {}
    for case_id, history in histories.items():
        row = case_rows.get(case_id)
        if row is None and not history.is_retained and history.revision <= table_revision:
            result.incompatible_edits[case_id] = "the corrected row is not in the table"
            continue
        row_cells = {} if row is None else table.cells.slice(row, 1).to_pylist()[0]
        overrides = history.contents[-1] if history.is_retained or row is None else history.corrected_cells
        try:
            edited_cases[case_id] = coerce_cells(table.columns, row_cells | align_cell_names(overrides, table.columns))
        except CellError as error:
            result.incompatible_edits[case_id] = str(error)
            continue
        if row is not None:
            dropped_rows.add(row)
    unedited_rows = [row for row in range(len(table)) if row not in dropped_rows]
    result.table = table.take(unedited_rows)
    result.ids = [*(ids[row] for row in unedited_rows), *edited_cases]
    if edited_cases:
        result.table = _append_rows(result.table, list(edited_cases.values()))
        retained_count = sum(histories[case_id].is_retained for case_id in edited_cases)
        message = f"Applied edits: {retained_count:,} retained and {len(edited_cases) - retained_count:,} corrected."
        result.notes.append(Diagnostic(message, code="edits_applied"))
    return result


def _group_entries(
    entries: Iterable[LogEntry], aliases: Mapping[str, tuple[str, ...]]
) -> tuple[dict[str, _CaseHistory], dict[str, list[Tombstone]]]:
    """Return the history of each edited case, under its latest id, and the tombstones of each forgotten case."""
    histories: dict[str, _CaseHistory] = {}
    tombstones: dict[str, list[Tombstone]] = {}
    for entry in entries:
        case_id, content, history = entry.case or "", entry.content, _CaseHistory()
        for alias in aliases[case_id]:
            history = histories.pop(alias, history)
        if entry.action == "forget":
            tombstones.setdefault(case_id, []).extend(content.marks)
        elif content.cells is not None:
            history.contents += filter(None, (content.before, content.cells))
            history.corrected_cells |= {name: content.cells.get(name) for name in content.changed}
            history.is_retained |= entry.action == "retain"
            history.revision = entry.revision
            histories[case_id] = history
    return histories, tombstones


def _match_rows(
    directory: ModelDirectory,
    matcher: RowMatcher,
    histories: Mapping[str, _CaseHistory],
    tombstones: Mapping[str, list[Tombstone]],
    result: ReplayResult,
) -> dict[str, list[Tombstone]]:
    """Match rows by content or id, and return the tombstones of the cases without an id for which none was found.

    Existing cases are matched before forgotten ones, so that forgetting one of two equal rows keeps the other.
    """
    live_version = directory.read_state().live
    with directory.open_log() as log:
        promoted_versions = log.get_promoted_versions()
    for case_id, history in histories.items():
        for cells in history.contents:
            matcher.match_content(case_id, cells)
    versions = directory.list_versions()[::-1]
    for version in sorted(versions, key=lambda version: (version != live_version, version not in promoted_versions)):
        with suppress(CorruptDataError):
            matcher.match_bundle(
                Bundle(directory.get_bundle_path(version)), histories.keys(), was_live=version in promoted_versions
            )
    match_counts = {case_id: list(map(matcher.drop_forgotten, tombstones[case_id])) for case_id in tombstones}
    unmatched_ids = [case_id for case_id, counts in match_counts.items() if not any(counts)]
    content_matches = set(matcher.case_rows)
    missing_ids = matcher.match_ids(histories, unmatched_ids)

    id_matches = matcher.case_rows.keys() - content_matches
    if conflicts := [case_id for case_id in id_matches if histories[case_id].is_retained]:
        message = (
            f"The table differs from the retained content for {len(conflicts):,} ids, such as "
            f"{quote_value(min(conflicts))}. The retained content is used; forget or correct a case to change it."
        )
        result.notes.append(Diagnostic(message, code="retained_content_used"))
    if unverifiable_count := sum(all(count is None for count in match_counts[case_id]) for case_id in unmatched_ids):
        message = f"its table lacks the columns that identify {unverifiable_count:,} forgotten cases"
        result.promotion_blockers.append(Diagnostic(message, code="forgotten_cases_unverifiable"))
    return {
        case_id: tombstones[case_id]
        for case_id in missing_ids
        if case_id not in histories and not any(map(matcher.has_id_columns, tombstones[case_id]))
    }


def _match_changed_rows(
    directory: ModelDirectory,
    matcher: RowMatcher,
    histories: Mapping[str, _CaseHistory],
    tombstones: Mapping[str, list[Tombstone]],
    result: ReplayResult,
) -> set[int]:
    """Drop each new row that can only be a case of `tombstones` with one cell changed. Return those that may be one."""
    if not tombstones or not matcher.new_rows:
        return set()
    state, live_ids, live_revision, had_forgotten_rows = directory.read_state(), None, 0, True
    with suppress(CorruptDataError):
        live = Bundle(directory.get_bundle_path(state.live))
        live_ids = {case_id.decode() for case_id in live.cases.ids.take(live.cases.sorted_positions.tolist())}
        live_revision, had_forgotten_rows = live.manifest.revision, "forgotten_rows_skipped" in live.manifest.note_codes
    with directory.open_log() as log:
        recent_ids = {case_id for _, case_id in log.list_forgotten(live_revision, state.revision)} & tombstones.keys()
    retained_ids = {case_id for case_id, history in histories.items() if history.is_retained}
    unmatched_count = len((live_ids or set()) - matcher.get_matched_ids() - retained_ids)

    similar_rows = matcher.find_similar(tombstones)
    one_change_pairs = {(similar.case_id, similar.row) for similar in similar_rows if similar.has_one_change}
    row_counts, resolved_ids = Counter(case_id for case_id, _ in one_change_pairs), set()
    if live_ids is not None and not unmatched_count:  # Otherwise the row could be a changed live case.
        for similar in similar_rows:
            is_certain = similar.has_one_change and similar.matches_key and row_counts[similar.case_id] == 1
            if is_certain and matcher.drop_rows([similar.row]):
                resolved_ids.add(similar.case_id)
    suspect_rows = {
        similar.row
        for similar in similar_rows
        if similar.case_id not in resolved_ids and similar.row not in matcher.dropped_rows
        if similar.has_one_change
        or similar.chance_count < (MAX_RECENT_CHANCE_COUNT if similar.case_id in recent_ids else MAX_CHANCE_COUNT)
    }

    # Without a match, absence is not proof if most rows have changed, or if a tombstone has no digests of subsets.
    recent_ids -= resolved_ids
    is_rewritten = 2 * min(unmatched_count, len(matcher.new_rows)) > len(live_ids or ())
    may_have_rows = bool(recent_ids) or had_forgotten_rows
    lacks_digests = any(not tombstone.subsets for case_id in recent_ids for tombstone in tombstones[case_id])
    is_unverifiable = (is_rewritten and may_have_rows) or (lacks_digests and bool(matcher.new_rows))
    if is_unverifiable and not suspect_rows and not result.promotion_blockers:
        message = "its new or changed rows cannot be distinguished from forgotten cases that have no id"
        result.promotion_blockers.append(Diagnostic(message, code="forgotten_cases_unverifiable"))
    return suspect_rows


def _report_forgotten_rows(dropped_count: int, suspect_ids: Sequence[str], result: ReplayResult) -> None:
    if dropped_count:
        message = f"Skipped {dropped_count:,} rows of forgotten cases."
        result.notes.append(Diagnostic(message, code="forgotten_rows_skipped"))
    if suspect_ids:
        listed_ids = ", ".join(map(quote_value, suspect_ids[:MAX_LISTED_IDS]))
        suffix = ", ..." if len(suspect_ids) > MAX_LISTED_IDS else ""
        message = f"{len(suspect_ids):,} of its cases may be forgotten ones with changed cells ({listed_ids}{suffix})"
        result.promotion_blockers.append(Diagnostic(message, code="forgotten_cases_suspected"))


def _ignore_row_numbers(directory: ModelDirectory, result: ReplayResult) -> Table:
    """Return `result.table`, ignoring an id column that only numbers the rows, which would misplace every edit."""
    table = result.table
    with suppress(CorruptDataError):
        live_bundle = Bundle(directory.get_bundle_path(directory.read_state().live))
        if id_column := find_renumbered_column(table, live_bundle):
            message = (
                f"Column {quote_value(id_column.name)} numbers the rows differently than before, so they were matched "
                "by content and known cases keep their ids; consider --ignore."
            )
            result.notes.append(Diagnostic(message, code="rows_renumbered"))
            columns = (replace(column, role="ignored") if column == id_column else column for column in table.columns)
            return replace(table, columns=tuple(columns))
    return table


def _append_rows(table: Table, rows: Sequence[Cells]) -> Table:
    arrays = {}
    for column in table.columns:
        array = table.cells[column.name]
        new_chunk = pa.array([_convert_cell(column, array.type, row[column.name]) for row in rows], array.type)
        arrays[column.name] = pa.chunked_array([*array.chunks, new_chunk], array.type)
    row_numbers = np.concatenate([table.row_numbers, np.zeros(len(rows), np.int64)])
    return replace(table, cells=pa.table(arrays), row_numbers=row_numbers)


def _convert_cell(column: Column, arrow_type: pa.DataType, cell: object) -> object:
    if cell is None:
        return None
    if pa.types.is_floating(arrow_type):
        return column.parse(cell)
    return bool(column.parse(cell)) if pa.types.is_boolean(arrow_type) else format_cell(cell)
