"""The retained and corrected cases of one version, in append-only arrays that successive revisions share.

An edit appends its rows and copies a few flags and indices per row. Nothing is parsed, hashed or sorted again.
"""

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from threading import Lock
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deltamodels._typing import BoolArray, Float32Array, IndexArray
from deltamodels.cases.case_base import CaseBase
from deltamodels.cases.edited_case_base import ObjectStringArray
from deltamodels.cases.ranges import NO_POSITIONS, CaseRanges, update_ranges
from deltamodels.preprocessing.case_ids import hash_rows
from deltamodels.retrieval.exact import RankedIndex, compute_half_norms, count_earlier_copies

MAX_DEAD_ROW_FRACTION = 1 / 16  # Every search skips the rows of replaced and forgotten cases, until a compaction.
MIN_DEAD_ROWS = 32
STRING_ARRAYS = ("ids", "visible_json")

Rows = Mapping[str, NDArray[Any]]  # Arrays of equal length, by name.


class _RowBuffer:
    """Arrays with spare capacity. A row is never modified once appended, so threads may share views."""

    def __init__(self) -> None:
        self._arrays: dict[str, NDArray[Any]] = {}
        self._row_count = 0
        self._lock = Lock()

    def append_rows(self, rows: Rows) -> Rows:
        """Append `rows`, and return views of all rows up to them."""
        with self._lock:
            start, end = self._row_count, self._row_count + len(rows["ids"])
            for name, array in rows.items():
                previous = self._arrays.get(name, array[:0])
                if len(previous) < end:
                    shape, is_by_column = (end + end // 4 + 64, *array.shape[1:]), name.endswith(".by_column")
                    grown = np.empty(shape, array.dtype, "F" if is_by_column else "C")
                    grown[:start] = previous[:start]
                    self._arrays[name] = grown
                self._arrays[name][start:end] = array
            self._row_count = end
            return {name: array[:end] for name, array in self._arrays.items()}


def build_space_rows(space_name: str, points: Float32Array, states: Float32Array) -> Rows:
    """Return the rows that index `points` and their `states` in the retrieval space `space_name`."""
    rows = {"points": points, "by_column": points, "half_norms": compute_half_norms(points), "states": states}
    return {f"{space_name}.{name}": array for name, array in (rows | {"hashes": hash_rows(points)}).items()}


@dataclass(frozen=True)
class AddedCases:
    """The added cases at one revision. Row order depends on how edits were batched, so ties are broken by id."""

    ranges: CaseRanges
    rows: Rows = field(default_factory=dict)
    sorted_rows: NDArray[np.int32] = field(default_factory=lambda: np.empty(0, np.int32))  # The live rows, by id.
    is_dead: BoolArray = field(default_factory=lambda: np.empty(0, bool))
    copies: Mapping[str, NDArray[np.int32]] = field(default_factory=dict)  # By space, as in `ExactIndex`.
    max_lengths: tuple[int, ...] = (0, 0)  # Upper bounds, in bytes, for each of STRING_ARRAYS.
    buffer: _RowBuffer = field(default_factory=_RowBuffer)

    def __len__(self) -> int:
        return len(self.sorted_rows)

    @cached_property
    def cases(self) -> CaseBase:
        """All rows in their order of insertion, with the dead ones flagged as erased."""
        strings = (self.rows.get(name, np.empty(0)) for name in STRING_ARRAYS)
        ids, visible_json = map(ObjectStringArray, strings, self.max_lengths, strict=True)
        parsed, values, metadata = (self.rows.get(name, np.empty(0)) for name in ("parsed", "values", "metadata"))
        return CaseBase(ids, visible_json, parsed, values, metadata, self.is_dead)

    @cached_property
    def dead_rows(self) -> IndexArray:
        return np.flatnonzero(self.is_dead)

    @cached_property
    def _ranks(self) -> NDArray[np.int32]:
        ranks = np.zeros(len(self.is_dead), np.int32)
        ranks[self.sorted_rows] = np.arange(len(self), dtype=np.int32)
        return ranks

    def build_index(self, space_name: str) -> RankedIndex:
        """Return the index of all rows in the space `space_name`. A search must exclude `dead_rows`."""
        points, by_column, half_norms = (
            self.rows[f"{space_name}.{name}"] for name in ("points", "by_column", "half_norms")
        )
        return RankedIndex(points, by_column, half_norms, self.copies[space_name], self._ranks)

    def replace_cases(self, removed_ids: Iterable[str], new_rows: Rows) -> AddedCases:
        """Return these cases without `removed_ids`, and with `new_rows`, which are sorted by id, or empty."""
        keys = [case_id.encode() for case_id in removed_ids] if len(self) else []
        ranks = self._bisect_ids(self.sorted_rows, keys)
        removed_ranks = [
            rank
            for rank, key in zip(ranks, keys, strict=True)
            if rank < len(self) and self.rows["ids"][self.sorted_rows[rank]] == key
        ]
        if not removed_ranks and not new_rows:
            return self
        updated = self._update_rows(removed_ranks, new_rows)
        if len(updated.dead_rows) <= MIN_DEAD_ROWS + MAX_DEAD_ROW_FRACTION * len(updated):
            return updated
        return updated._compact_rows()

    def _bisect_ids(self, sorted_rows: NDArray[np.int32], keys: Sequence[bytes]) -> list[int]:
        get_id = self.rows.get("ids", np.empty(0)).__getitem__
        return [bisect_left(sorted_rows.data, key, key=get_id) for key in keys]

    def _update_rows(self, removed_ranks: list[int], new_rows: Rows) -> AddedCases:
        removed, new, rows, sorted_rows = self.sorted_rows[removed_ranks], NO_POSITIONS, self.rows, self.sorted_rows
        if removed_ranks:
            sorted_rows = np.delete(sorted_rows, removed_ranks)
        if new_rows:
            rows = self.buffer.append_rows(new_rows)
            new = np.arange(len(rows["ids"]) - len(new_rows["ids"]), len(rows["ids"]))
            sorted_rows = np.insert(sorted_rows, self._bisect_ids(sorted_rows, new_rows["ids"].tolist()), new)
        is_dead = np.ones(len(rows["ids"]), bool)  # Another successor of this object may have appended rows too.
        is_dead[: len(self.is_dead)], is_dead[removed], is_dead[new] = self.is_dead, True, False
        max_lengths = tuple(
            max([length, *map(len, new_rows.get(name, ()))])
            for name, length in zip(STRING_ARRAYS, self.max_lengths, strict=True)
        )
        updated = replace(self, rows=rows, sorted_rows=sorted_rows, is_dead=is_dead, max_lengths=max_lengths)
        space_names = [name.removesuffix(".hashes") for name in rows if name.endswith(".hashes")]
        copies = {name: updated._recount_copies(name, np.r_[removed, new]) for name in space_names}
        ranges = update_ranges(self.ranges, updated.cases, removed.astype(np.intp), new)
        return replace(updated, copies=copies, ranges=ranges)

    def _recount_copies(self, space_name: str, changed_rows: IndexArray) -> NDArray[np.int32]:
        hashes, copies = self.rows[f"{space_name}.hashes"], np.zeros(len(self.is_dead), np.int32)
        if space_name in self.copies:
            copies[: len(self.copies[space_name])] = self.copies[space_name]
        is_equal = np.isin(hashes, hashes[changed_rows], kind="sort") & ~self.is_dead
        if np.count_nonzero(is_equal) > 1:
            equal_rows = self.sorted_rows[is_equal.take(self.sorted_rows)]
            copies[equal_rows] = count_earlier_copies(hashes[equal_rows])
        else:
            copies[is_equal] = 0
        return copies

    def _compact_rows(self) -> AddedCases:
        if not len(self):
            return AddedCases(self.ranges)
        buffer, row_count = _RowBuffer(), len(self)
        rows = buffer.append_rows({name: array[self.sorted_rows] for name, array in self.rows.items()})
        copies = {name: counts[self.sorted_rows] for name, counts in self.copies.items()}
        sorted_rows, is_dead = np.arange(row_count, dtype=np.int32), np.zeros(row_count, bool)
        return replace(self, rows=rows, sorted_rows=sorted_rows, is_dead=is_dead, copies=copies, buffer=buffer)
