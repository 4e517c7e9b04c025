"""The numeric ranges and the categories of the live cases, maintained without a pass over all cases.

Columns are indexed like the features of the schema, and the target follows them. These ranges are reported to users.
The encoders keep using those of the schema, so that an edit does not change how other cases are encoded.
"""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deltamodels._typing import BoolArray, Float64Array, IndexArray
from deltamodels.cases.case_base import CaseBase
from deltamodels.preprocessing.schema import Schema

WITNESS_COUNT = 32  # The number of stored positions per bound and per category.
WITNESS_GROWTH_FACTOR = 16
SHUFFLE_PRIME = 2_654_435_761
NO_POSITIONS: IndexArray = np.empty(0, np.intp)


@dataclass(frozen=True)
class CaseRanges:
    """What a set of cases contains in each column. Without a number, a column has the bounds (inf, -inf)."""

    lows: Float64Array  # Shape (feature_count + 1,).
    highs: Float64Array
    codes: Mapping[int, tuple[Float64Array, ...]]  # By label column, sorted arrays whose union is its category codes.
    case_count: float = np.inf  # Infinite if unknown.
    stored_highs: Float64Array | None = None  # `highs` without the added cases, if there are any.

    @classmethod
    def from_schema(cls, schema: Schema) -> CaseRanges:
        """Return the ranges of the cases to which `schema` was fitted."""
        features = (*schema.features, schema.target)
        lows, highs = np.array([(feature.low, feature.high) for feature in features], float).T
        label_indices = np.flatnonzero(get_label_mask(schema)).tolist()
        return cls(lows, highs, {index: (np.arange(float(len(features[index].keys))),) for index in label_indices})

    def merge(self, added: CaseRanges) -> CaseRanges:
        """Return the ranges of these stored cases together with the `added` ones."""
        codes = {index: (*arrays, *added.codes[index]) for index, arrays in self.codes.items()}
        lows, highs = np.minimum(self.lows, added.lows), np.maximum(self.highs, added.highs)
        return CaseRanges(lows, highs, codes, self.case_count + added.case_count, self.highs)

    def contains_codes(self, column_index: int, codes: Float64Array) -> BoolArray:
        """Return a mask of the category `codes` that a case has in the label column at `column_index`."""
        mask = np.zeros(len(codes), bool)
        for sorted_codes in self.codes[column_index]:
            mask |= is_in_sorted(codes, sorted_codes)
        return mask

    def count_leading_codes(self, column_index: int) -> int:
        """Return a count such that cases have all codes from 0 up to it, exclusive, in the column at `column_index`."""
        codes = self.codes[column_index][0]
        codes = codes[codes.searchsorted(0) :]
        return bisect_left(range(len(codes)), True, key=lambda index: codes[index] > index)


def get_label_mask(schema: Schema) -> BoolArray:
    """Return a mask of the columns of `schema` that have categories, shape (feature_count + 1,)."""
    return np.array([feature.column.is_label for feature in (*schema.features, schema.target)])


def is_in_sorted(values: NDArray[Any], sorted_values: NDArray[Any]) -> BoolArray:
    """Return `np.isin(values, sorted_values)`, in time logarithmic in the length of `sorted_values`."""
    if not len(sorted_values):
        return np.zeros(len(values), bool)
    mask: BoolArray = sorted_values.take(sorted_values.searchsorted(values), mode="clip") == values
    return mask


def insert_sorted(sorted_values: NDArray[Any], values: NDArray[Any]) -> NDArray[Any]:
    """Return the sorted union of `sorted_values` and `values`, without sorting the former again."""
    new_values = np.unique(values[~is_in_sorted(values, sorted_values)])
    if not len(new_values):
        return sorted_values
    return np.insert(sorted_values, sorted_values.searchsorted(new_values), new_values)


def update_ranges(
    ranges: CaseRanges, cases: CaseBase, removed_positions: IndexArray, new_positions: IndexArray
) -> CaseRanges:
    """Update `ranges` for the `cases` at `removed_positions`, which are flagged as erased, and at `new_positions`."""
    removed, new = (np.c_[cases.parsed[rows], cases.values[rows]] for rows in (removed_positions, new_positions))
    lows = np.fmin(ranges.lows, np.fmin.reduce(new, initial=np.inf))
    highs = np.fmax(ranges.highs, np.fmax.reduce(new, initial=-np.inf))
    for index in np.flatnonzero(((removed == lows) | (removed == highs)).any(0)).tolist():
        if index not in ranges.codes:
            cells = _get_cells(cases, index)[~cases.erased]
            lows[index], highs[index] = np.fmin.reduce(cells, initial=np.inf), np.fmax.reduce(cells, initial=-np.inf)
    codes_by_column = {}
    for index, (codes,) in ranges.codes.items():
        if len(removed):
            cells = _get_cells(cases, index)
            remaining_codes = cells[np.isin(cells, removed[:, index]) & ~cases.erased]
            codes = codes[~np.isin(codes, removed[~np.isin(removed[:, index], remaining_codes), index])]
        codes_by_column[index] = (insert_sorted(codes, new[~np.isnan(new[:, index]), index]),)
    return CaseRanges(lows, highs, codes_by_column, ranges.case_count + len(new) - len(removed))


def build_empty_ranges(schema: Schema) -> CaseRanges:
    """Return the ranges of no cases in the columns of `schema`."""
    is_label = get_label_mask(schema)
    codes = dict.fromkeys(np.flatnonzero(is_label).tolist(), (np.empty(0),))
    return CaseRanges(np.full(len(is_label), np.inf), np.full(len(is_label), -np.inf), codes, 0)


def _get_cells(cases: CaseBase, column_index: int) -> Float64Array:
    return cases.parsed[:, column_index] if column_index < cases.parsed.shape[1] else cases.values


class RangeIndex:
    """The positions of a few witnesses of each bound and category of the stored `cases`, which may be erased any time.

    A group is a category, or the lowest or highest cells of a numeric column. `entries` has one sorted row of (column
    index, group, position) per witness. A group with fewer than its column's limit of witnesses lists all its cases.
    A column is scanned only if it has no `entries` yet, or if all witnesses of an incomplete group are dropped.
    """

    def __init__(self, schema: Schema, cases: CaseBase, entries: NDArray[np.int64] | None = None) -> None:
        self._schema, self._cases, self._is_label = schema, cases, get_label_mask(schema)
        limits = np.full(len(self._is_label), 0 if entries is None else WITNESS_COUNT)
        self._state = np.empty((0, 3), np.int64) if entries is None else entries, limits  # Replaced atomically.

    def compute_ranges(self, dropped_positions: IndexArray = NO_POSITIONS) -> CaseRanges:
        """Compute the ranges of the cases that are neither erased nor among the sorted `dropped_positions`."""
        entries, limits = self._state
        if not limits.all():
            entries, limits = self._rebuild_columns(entries, limits + WITNESS_COUNT, np.arange(len(limits)))
        while True:
            columns, groups, positions = entries.T
            feature_cells = self._cases.parsed[positions, np.minimum(columns, len(limits) - 2)]
            cells = np.where(columns == len(limits) - 1, self._cases.values[positions], feature_cells)
            # Read the flags after the cells, because erasure is concurrent.
            is_live = ~self._cases.erased[positions] & ~is_in_sorted(positions, dropped_positions)
            starts = np.flatnonzero(np.diff(entries[:, :2], axis=0, prepend=-1).any(1))
            has_witness = np.logical_or.reduceat(is_live, starts)
            is_exhausted = ~has_witness & (np.diff(starts, append=len(entries)) >= limits[columns[starts]])
            if not is_exhausted.any():
                break
            exhausted_columns, limits = np.unique(columns[starts[is_exhausted]]), limits.copy()
            limits[exhausted_columns] *= WITNESS_GROWTH_FACTOR
            entries, limits = self._rebuild_columns(entries, limits, exhausted_columns)
        ranges, live_starts = build_empty_ranges(self._schema), starts[has_witness]
        np.minimum.at(ranges.lows, columns[is_live], cells[is_live])
        np.maximum.at(ranges.highs, columns[is_live], cells[is_live])
        bounds, live_groups = columns[live_starts].searchsorted(np.arange(len(limits) + 1)), groups[live_starts]
        codes = {index: (live_groups[bounds[index] : bounds[index + 1]].astype(float),) for index in ranges.codes}
        return replace(ranges, codes=codes, case_count=len(self._cases) - len(dropped_positions))

    def refresh_entries(self) -> NDArray[np.int64]:
        """Return the entries to store, shape (witness_count, 3). They do not show what an erased case contained."""
        entries, limits = self._state
        is_stale = limits != WITNESS_COUNT
        is_stale[entries[self._cases.erased[entries[:, 2]], 0]] = True
        return self._rebuild_columns(entries, np.full(len(limits), WITNESS_COUNT), np.flatnonzero(is_stale))[0]

    def _rebuild_columns(
        self, entries: NDArray[np.int64], limits: IndexArray, column_indices: IndexArray
    ) -> tuple[NDArray[np.int64], IndexArray]:
        if len(column_indices):
            # Ties are broken in a shuffled order. Otherwise, editing the first ids would exhaust every group.
            positions = np.arange(len(self._cases)) * (SHUFFLE_PRIME % len(self._cases)) % len(self._cases)
            blocks = [self._find_witnesses(index, positions, limits[index]) for index in column_indices.tolist()]
            entries = np.concatenate([entries[~np.isin(entries[:, 0], column_indices)], *blocks])
            entries = entries[entries[:, 0].argsort(kind="stable")]
            self._state = entries, limits
        return entries, limits

    def _find_witnesses(self, column_index: int, positions: IndexArray, limit: int) -> NDArray[np.int64]:
        cells = np.array(_get_cells(self._cases, column_index))
        cells[self._cases.erased] = np.nan
        if column_index < len(self._schema.features) and self._schema.is_hidden[column_index]:
            positions = positions[:0]
        positions = positions[~np.isnan(cells)[positions]]
        cells = cells[positions]
        if self._is_label[column_index]:
            order = cells.argsort(kind="stable")
            groups = cells[order].astype(np.int64)
            is_selected = np.arange(len(groups)) - groups.searchsorted(groups) < limit
            groups, order = groups[is_selected], order[is_selected]
        else:
            count = min(limit, len(cells))
            order = np.concatenate([keys.argpartition(count - 1)[:count] for keys in (cells, -cells)])
            groups = np.repeat([0, 1], count)
        return np.column_stack([np.full(len(order), column_index), groups, positions[order]]).astype(np.int64)
