"""A view of a stored case base that applies edits without copying its arrays."""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from deltamodels._typing import BoolArray, IndexArray
from deltamodels.cases.case_base import CaseBase, StringArray, find_duplicate_ids, find_id


class ObjectStringArray(StringArray):
    """The `rows` of an object array of byte `strings`, by default all. Only a text search packs them into a buffer."""

    def __init__(self, strings: NDArray[np.object_], max_length: int, rows: NDArray[np.integer] | None = None) -> None:
        self.max_length = max_length  # An upper bound.
        self._strings, self._rows = strings, range(len(strings)) if rows is None else rows.data

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, position: int) -> bytes:
        return cast(bytes, self._strings[self._rows[position]])

    @cached_property
    def _packed(self) -> StringArray:
        return StringArray.from_bytes(self._strings[np.asarray(self._rows, np.intp)].tolist())

    def select_rows(self, rows: NDArray[np.integer]) -> ObjectStringArray:
        """Return a view of other `rows` of the same strings."""
        return ObjectStringArray(self._strings, self.max_length, rows)

    def take(self, positions: Iterable[int]) -> list[bytes]:
        """Return the strings at `positions`."""
        return [self[position] for position in positions]

    def match_regex(self, pattern: str) -> BoolArray:
        """Return a mask of the strings that match `pattern`."""
        return self._packed.match_regex(pattern)


@dataclass(frozen=True)
class _StackedArray:
    base: NDArray[Any]
    added: NDArray[Any]

    def __getitem__(self, positions: IndexArray) -> NDArray[Any]:
        is_added = np.greater_equal(positions, len(self.base))
        if not is_added.any():
            return self.base[positions]
        rows = np.array(self.base[np.where(is_added, 0, positions)])
        rows[is_added] = self.added[np.asarray(positions)[is_added] - len(self.base)]
        return rows

    def take(self, positions: IndexArray, axis: int = 0) -> NDArray[Any]:
        """Return the rows at `positions`, like `ndarray.take` with `axis` 0."""
        return self[positions]

    def __array__(self, dtype: object = None, copy: object = None) -> NDArray[Any]:
        return np.concatenate([self.base, self.added])


def stack_lazily(base: NDArray[Any], added: NDArray[Any]) -> NDArray[Any]:
    """Return a lazy concatenation of `base` and `added` that supports row indexing. `np.asarray` materializes it."""
    return cast("NDArray[Any]", _StackedArray(base, added)) if len(added) else base


def get_column(rows: NDArray[Any], column_index: int) -> NDArray[Any]:
    """Return column `column_index` of `rows`, which is a matrix or a result of `stack_lazily`."""
    if isinstance(rows, _StackedArray):
        return np.concatenate([rows.base[:, column_index], rows.added[:, column_index]])
    return rows[:, column_index]


@dataclass(frozen=True)
class _StackedStringArray(StringArray):
    base: StringArray
    added: StringArray

    @cached_property
    def max_length(self) -> int:
        return max(self.base.max_length, self.added.max_length)

    def take(self, positions: Iterable[int]) -> list[bytes]:
        """Return the strings at `positions`, in which those of `added` follow those of `base`."""
        positions, base_count = list(positions), len(self.base)
        base_strings = iter(self.base.take([index for index in positions if index < base_count]))
        return [next(base_strings) if index < base_count else self.added[index - base_count] for index in positions]

    def match_regex(self, pattern: str) -> BoolArray:
        """Return a mask of the strings of `base`, then of `added`, that match `pattern`."""
        return np.concatenate([self.base.match_regex(pattern), self.added.match_regex(pattern)])


def _stack_strings(base: StringArray, added: StringArray) -> StringArray:
    return _StackedStringArray(base.data, base.offsets, base, added) if len(added) else base


@dataclass(frozen=True)
class EditedCaseBase(CaseBase):
    """A view of `base` without the cases at `dropped_positions`. The positions of `added` follow those of `base`."""

    base: CaseBase
    added: CaseBase  # In any order. Cases that were replaced or forgotten are flagged as erased.
    dropped_positions: IndexArray  # Sorted.
    sorted_added_rows: NDArray[np.int32]  # The live rows of `added`, in id order.
    insertion_points: IndexArray  # For each row of `added`, the number of ids in `base` that sort before its id.

    @classmethod
    def from_edits(
        cls,
        base: CaseBase,
        added: CaseBase,
        dropped_positions: IndexArray,
        sorted_added_rows: NDArray[np.int32],
        insertion_points: IndexArray,
    ) -> EditedCaseBase:
        """Create the view by stacking each array of `base` and `added` lazily."""
        strings = (_stack_strings(base.ids, added.ids), _stack_strings(base.visible_json, added.visible_json))
        parsed, values = stack_lazily(base.parsed, added.parsed), stack_lazily(base.values, added.values)
        metadata, erased = stack_lazily(base.metadata, added.metadata), stack_lazily(base.erased, added.erased)
        arrays = parsed, values, metadata, erased
        return cls(*strings, *arrays, base, added, dropped_positions, sorted_added_rows, insertion_points)

    def __len__(self) -> int:
        return len(self.base) - len(self.dropped_positions) + len(self.sorted_added_rows)

    @cached_property
    def _sorted_added_ids(self) -> StringArray:
        return cast(ObjectStringArray, self.added.ids).select_rows(self.sorted_added_rows)

    @property
    def live_mask(self) -> BoolArray:
        mask = ~np.asarray(self.erased)
        mask[self.dropped_positions] = False
        return mask

    @property
    def sorted_positions(self) -> IndexArray:
        rows = self.sorted_added_rows
        positions = np.insert(np.arange(len(self.base)), self.insertion_points[rows], len(self.base) + rows)
        return positions[self.live_mask[positions]]

    def rank_positions(self, positions: IndexArray) -> IndexArray:
        """Return keys that sort `positions` by case id. A search returns added cases with equal keys in id order."""
        is_added = positions >= len(self.base)
        ranks = 2 * positions + 1
        ranks[is_added] = 2 * self.insertion_points[positions[is_added] - len(self.base)]
        return ranks

    def find_position(self, case_id: str) -> int | None:
        """Return the position of the added or undropped case with `case_id`, or None."""
        if (rank := find_id(self._sorted_added_ids, case_id)) is not None:
            return len(self.base) + self.sorted_added_rows.item(rank)
        position = self.base.find_position(case_id)
        return None if position is None or self._is_dropped(position) else position

    def find_duplicate_positions(self, case_id: str) -> list[int]:
        """Return the positions of the added and undropped cases whose id equals `case_id` up to a duplicate suffix."""
        base_positions = self.base.find_duplicate_positions(case_id)
        added_rows = map(self.sorted_added_rows.item, find_duplicate_ids(self._sorted_added_ids, case_id))
        added_positions = [len(self.base) + row for row in added_rows]
        return [position for position in base_positions if not self._is_dropped(position)] + added_positions

    def _is_dropped(self, position: int) -> bool:
        index = bisect_left(self.dropped_positions.data, position)
        return index < len(self.dropped_positions) and self.dropped_positions.item(index) == position
