"""Finding the rows of forgotten cases that have no id, after some of their cells have changed.

A tombstone has digests of subsets of its case's cells. A new row that matches one of them may be that case, or another
one that resembles it, so each match comes with an estimate of how often it would occur by chance.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from deltamodels._typing import Float64Array, IndexArray
from deltamodels.preprocessing.case_ids import compute_row_digests, convert_table_to_numbers, hash_rows
from deltamodels.storage.edit_log import ColumnSubset, Tombstone, get_column_subsets, get_partial_subsets
from deltamodels.tables.columns import Column
from deltamodels.tables.table import Table

MAX_KEY_SHARING = 0.01  # Columns act as a key if at most this share of the rows have the same cells as another row.


@dataclass(frozen=True)
class SimilarRow:
    """A `row` that equals the forgotten case `case_id` in a subset of its columns."""

    case_id: str
    row: int
    has_one_change: bool
    matches_key: bool  # The subset acts as a key of the table, and no other row has these cells.
    chance_count: float  # The expected number of candidate rows that match as well by chance.


def find_similar_rows(
    table: Table,
    candidate_rows: Sequence[int],
    columns: Sequence[Column | None],
    tombstones: Sequence[tuple[str, Tombstone]],
) -> Iterator[SimilarRow]:
    """Yield the matches between `candidate_rows` of `table` and `tombstones`, which are paired with their case ids.

    All tombstones have the same columns. `columns` has the counterpart of each in `table`, or None if there is none.
    """
    numbers = np.zeros((len(table), len(columns)))
    present_indices = [index for index, column in enumerate(columns) if column]
    numbers[:, present_indices] = convert_table_to_numbers(table, list(filter(None, columns)))
    numbers[np.isnan(numbers)] = np.inf  # NaN has several bit patterns.
    candidate_numbers = numbers[candidate_rows]
    for subset, case_ids in _group_digests(tombstones).items():
        if not all(columns[index] for index in subset):
            continue
        digests = compute_row_digests(candidate_numbers[:, subset])
        matches = [(row, digest) for row, digest in zip(candidate_rows, digests, strict=True) if digest in case_ids]
        if not matches:
            continue
        equal_counts = _count_equal_rows(numbers[:, subset])
        sharing = float(np.mean(equal_counts > 0))
        for row, digest in matches:
            matches_key = sharing <= MAX_KEY_SHARING and not equal_counts[row]
            chance_count = float(equal_counts[row] + sharing) * len(candidate_rows) / len(table)
            for case_id in case_ids[digest]:
                yield SimilarRow(case_id, row, len(subset) == len(columns) - 1, matches_key, chance_count)


def _group_digests(tombstones: Sequence[tuple[str, Tombstone]]) -> dict[ColumnSubset, dict[str, list[str]]]:
    """Return the case ids of `tombstones` by column subset and digest."""
    groups: dict[ColumnSubset, dict[str, list[str]]] = defaultdict(dict)
    for case_id, tombstone in tombstones:
        subsets = get_partial_subsets(len(tombstone.columns)) + get_column_subsets(len(tombstone.columns))
        for subset, digest in zip(subsets, tombstone.partial + tombstone.subsets, strict=False):
            groups[subset].setdefault(digest, []).append(case_id)
    return groups


def _count_equal_rows(numbers: Float64Array) -> IndexArray:
    """Return, for each row of `numbers`, the number of other rows that equal it, shape (row_count,)."""
    _, inverse, counts = np.unique(hash_rows(numbers + 0.0), return_inverse=True, return_counts=True)
    return counts[inverse] - 1
