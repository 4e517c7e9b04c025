"""Matching the rows of a training table to the cases that a model has or has forgotten."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from deltamodels.cases.records import Cells, align_cell_names
from deltamodels.preprocessing.case_ids import (
    DUPLICATE_SEPARATOR,
    argsort_ids,
    build_case_ids,
    compute_row_digests,
    convert_row_to_numbers,
    convert_table_to_numbers,
    get_id_columns,
    strip_duplicate_suffix,
)
from deltamodels.registry.similar_rows import SimilarRow, find_similar_rows
from deltamodels.storage.bundle import Bundle
from deltamodels.storage.edit_log import Tombstone, find_parsable_columns
from deltamodels.tables.columns import Column, match_name, normalize_key
from deltamodels.tables.table import Table


class RowMatcher:
    """Matches the rows of `table` to known cases, on the columns that both have, whatever their current roles."""

    def __init__(self, table: Table, aliased_ids: Iterable[str]) -> None:
        self.case_rows: dict[str, int] = {}  # The row of each matched case that keeps its id.
        self.dropped_rows: set[int] = set()
        self.unreviewed_rows: set[int] = set()  # Matched only to cases of versions that have never been live.
        self._table = table
        self._table_ids = build_case_ids(table)
        self._sorted_rows: list[int] = argsort_ids(self._table_ids).tolist()
        self._digest_indexes: dict[tuple[Column, ...], dict[str, list[int]]] = {}
        self._matched_rows: set[int] = set()
        self._old_ids: dict[int, str] = {}  # By row, for matched cases that get a new id from new id columns.
        self._retired_ids = set(aliased_ids)  # Ids that came from other id columns than those of `table`.
        self._current_ids: set[str] = set()  # Ids that came from the same id columns.

    def match_content(self, case_id: str, cells: Cells) -> None:
        """Match `case_id` to a row that equals its logged `cells`, if more than half of them can be compared."""
        aligned_cells = align_cell_names(cells, self._table.columns)
        parsable_columns = find_parsable_columns(self._table.columns, aligned_cells)
        for columns in (parsable_columns, [column for column in parsable_columns if column.role != "ignored"]):
            if case_id not in self.case_rows and 2 * len(columns) > len(cells):
                (digest,) = compute_row_digests(convert_row_to_numbers(aligned_cells, columns))
                self._match_first(case_id, self._get_digest_index(columns).get(digest, ()))

    @property
    def new_rows(self) -> list[int]:
        """The rows that match no case which has been live."""
        return [row for row in self._sorted_rows if row not in self._matched_rows or row in self.unreviewed_rows]

    def get_matched_ids(self) -> set[str]:
        """Return the ids, before any reassignment, of the matched cases."""
        return {*self.case_rows, *self._old_ids.values()}

    def match_bundle(self, bundle: Bundle, edited_ids: Iterable[str], *, was_live: bool) -> None:
        """Match the cases of `bundle` by content, except `edited_ids`, whose content is in the log."""
        if len(self._matched_rows) == len(self._table) and not self._old_ids:
            return
        stored_table, ids = bundle.read_table()
        keeps_id = _get_id_names(self._table.columns) in ([], _get_id_names(stored_table.columns))
        (self._current_ids if keeps_id else self._retired_ids).update(ids)
        if not (column_pairs := _pair_columns(stored_table, self._table)):
            return
        old_columns, new_columns = zip(*column_pairs, strict=True)
        skipped_ids, digest_index = set(edited_ids), self._get_digest_index(new_columns)
        for case_id, digest in zip(ids, _compute_digests(stored_table, old_columns), strict=True):
            if case_id not in self.case_rows and case_id not in skipped_ids:
                rows = digest_index.get(digest, [])
                row = self._match_first(case_id, rows, keeps_id=keeps_id)
                if row is not None and not was_live:
                    self.unreviewed_rows.add(row)
                while rows and rows[0] in self._matched_rows:  # Otherwise many equal rows take quadratic time.
                    del rows[0]

    def drop_forgotten(self, tombstone: Tombstone) -> int | None:
        """Drop the rows that match `tombstone` and return their count, or None if too many columns are missing."""
        columns = [_find_comparable_column(column, self._table) for column in tombstone.columns]
        if columns.count(None) > (1 if tombstone.partial else 0):
            return None
        digest = tombstone.partial[columns.index(None)] if None in columns else tombstone.digest
        return self.drop_rows(self._get_digest_index(list(filter(None, columns))).get(digest, ()))

    def find_similar(self, tombstones: Mapping[str, Sequence[Tombstone]]) -> list[SimilarRow]:
        """Return the new rows that partly match `tombstones`, which are keyed by case id."""
        groups = defaultdict(list)
        for case_id, case_tombstones in tombstones.items():
            for tombstone in case_tombstones:
                groups[tombstone.columns].append((case_id, tombstone))
        similar_rows, new_rows = list[SimilarRow](), self.new_rows
        for old_columns, group in groups.items():
            columns = [_find_comparable_column(column, self._table) for column in old_columns]
            similar_rows += find_similar_rows(self._table, new_rows, columns, group)
        return similar_rows

    def has_id_columns(self, tombstone: Tombstone) -> bool:
        """Return whether the case of `tombstone` had its id from the id columns that the table has."""
        return [] != _get_id_names(tombstone.columns) == _get_id_names(self._table.columns)

    def match_ids(self, edited_ids: Iterable[str], forgotten_ids: Iterable[str]) -> list[str]:
        """Match `edited_ids` and drop `forgotten_ids` by id alone. Return those of `forgotten_ids` without a row."""
        rows_by_stem = defaultdict(list)
        for row in self._sorted_rows:
            if row not in self._matched_rows:
                rows_by_stem[strip_duplicate_suffix(self._table_ids[row])].append(row)
        for case_id in edited_ids:
            if case_id not in self.case_rows:
                self._match_first(case_id, rows_by_stem[strip_duplicate_suffix(case_id)])
        return [
            case_id
            for case_id in forgotten_ids
            if not self.drop_rows(rows_by_stem[strip_duplicate_suffix(case_id)], max_count=1)
        ]

    def assign_ids(self, reserved_ids: Iterable[str]) -> tuple[list[str], list[tuple[str, str]]]:
        """Return each row's id, and (new, old) id pairs. No new row gets a known id or one of `reserved_ids`."""
        ids, used_ids = [""] * len(self._table), {*self.case_rows, *reserved_ids}
        for case_id, row in self.case_rows.items():
            ids[row] = case_id
        copy_counts, retired_ids = Counter[str](), self._retired_ids - self._current_ids
        for row in self._sorted_rows:
            if not ids[row] and row not in self.dropped_rows:
                ids[row], stem = self._table_ids[row], strip_duplicate_suffix(self._table_ids[row])
                while ids[row] in used_ids or (ids[row] in retired_ids and ids[row] != self._old_ids.get(row)):
                    copy_counts[stem] += 1
                    suffix = f"{DUPLICATE_SEPARATOR}{copy_counts[stem]}" if copy_counts[stem] > 1 else ""
                    ids[row] = stem + suffix
                used_ids.add(ids[row])
        return ids, [(ids[row], old_id) for row, old_id in self._old_ids.items() if ids[row] != old_id]

    def _get_digest_index(self, columns: Sequence[Column]) -> dict[str, list[int]]:
        key = tuple(columns)
        if key not in self._digest_indexes:
            digests, rows_by_digest = _compute_digests(self._table, columns), defaultdict(list)
            for row in self._sorted_rows:
                rows_by_digest[digests[row]].append(row)
            if self._table.narrow_types:
                format_1_digests = _compute_digests(_cast_narrow_floats(self._table), columns)
                for row in self._sorted_rows:
                    if format_1_digests[row] != digests[row]:
                        rows_by_digest[format_1_digests[row]].append(row)
            self._digest_indexes[key] = dict(rows_by_digest)
        return self._digest_indexes[key]

    def _match_first(self, case_id: str, rows: Iterable[int], *, keeps_id: bool = True) -> int | None:
        row = next((row for row in rows if row not in self._matched_rows), None)
        if row is not None:
            self._matched_rows.add(row)
            if keeps_id:
                self.case_rows[case_id] = row
            else:
                self._old_ids[row] = case_id
        return row

    def drop_rows(self, rows: Iterable[int], max_count: int | None = None) -> int:
        """Drop up to `max_count` of the `rows` that match no case, and return their count."""
        unmatched_rows = [row for row in rows if row not in self._matched_rows][:max_count]
        self.dropped_rows.update(unmatched_rows)
        self._matched_rows.update(unmatched_rows)
        return len(unmatched_rows)


def find_renumbered_column(table: Table, bundle: Bundle) -> Column | None:
    """Return the id column of `table` if, for most ids whose content changed since `bundle`, another id now has it."""
    id_columns = get_id_columns(table.columns)
    if len(id_columns) != 1 or _get_id_names(table.columns) != _get_id_names(bundle.schema.columns):
        return None
    stored_table, stored_ids = bundle.read_table()
    if not (column_pairs := [(old, new) for old, new in _pair_columns(stored_table, table) if old.role != "id"]):
        return None
    old_columns, new_columns = zip(*column_pairs, strict=True)
    old_stems, new_stems = (map(strip_duplicate_suffix, ids) for ids in (stored_ids, build_case_ids(table)))
    old_rows = set(zip(old_stems, _compute_digests(stored_table, old_columns), strict=True))
    new_rows = set(zip(new_stems, _compute_digests(table, new_columns), strict=True))
    table_stems, added_digests = {stem for stem, _ in new_rows}, {digest for _, digest in new_rows - old_rows}
    has_moved = [digest in added_digests for stem, digest in old_rows - new_rows if stem in table_stems]
    return id_columns[0] if sum(has_moved) > max(1, len(has_moved) / 2) else None


def _compute_digests(table: Table, columns: Sequence[Column]) -> list[str]:
    return compute_row_digests(convert_table_to_numbers(table, columns))


def _cast_narrow_floats(table: Table) -> Table:
    """Return `table` with the values that format 1 stored, such as 1.7999999523 for the float32 1.8."""
    cells = table.cells
    for index, column in enumerate(table.columns):
        if column.kind == "number" and column.name in table.narrow_types:
            cells = cells.set_column(index, column.name, cells[index].cast(table.narrow_types[column.name]).cast("f8"))
    return replace(table, cells=cells)


def _get_id_names(columns: Iterable[Column]) -> list[str]:
    return [normalize_key(column.name) for column in get_id_columns(columns)]


def _pair_columns(stored_table: Table, table: Table) -> list[tuple[Column, Column]]:
    """Return (stored column, comparable column of `table`) pairs, or [] unless more than half can be paired."""
    stored_columns = [column for column in stored_table.columns if column.role != "ignored"]
    column_pairs = [(old, new) for old in stored_columns if (new := _find_comparable_column(old, table))]
    return column_pairs if 2 * len(column_pairs) > len(stored_columns) else []


def _find_comparable_column(old: Column, table: Table) -> Column | None:
    """Return a column that parses `table` comparably to `old`, or None if it is absent or an id that is now ignored."""
    name = match_name(old.name, [column.name for column in table.columns])
    new = None if name is None else table.get_column(name)
    if new is None or (old.role, new.role) == ("id", "ignored"):
        return None
    return new if new.kind == old.kind and not old.is_label else replace(old, name=new.name)
