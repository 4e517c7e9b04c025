"""The training set of one fit, with cached results that methods share: encoding, neighbors and splits."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from deltamodels._typing import Float64Array, IndexArray
from deltamodels.cases.case_base import CaseBase, build_cases
from deltamodels.methods import KNN
from deltamodels.prediction.adaptation import (
    FittedMethod,
    RetrievalSpace,
    build_knn_baseline,
    build_space,
    compute_novelty_threshold,
)
from deltamodels.prediction.predictor import Predictor
from deltamodels.preprocessing.case_ids import argsort_ids, build_case_ids, strip_duplicate_suffix
from deltamodels.preprocessing.encoders import Scaling
from deltamodels.preprocessing.schema import fit_schema
from deltamodels.retrieval.base import Exclusions, NeighborIndex
from deltamodels.tables.table import Table
from deltamodels.training.splits import sample_evenly, split_groups

MAX_TEST_ROWS = 20_000  # More rows make scoring slower and hardly more precise.
MAX_EXACT_PAIRING_ROWS = 18_000  # An exact search for every case takes quadratic time.
MAX_PAIRED_CASES = 320_000  # A fit has too few steps to use more pairs, and the search would take longer than the fit.

Pairs = NDArray[np.int32]  # (pair_count, 2): the row indices of a query and its source.


class HeldOut(NamedTuple):
    """Rows that are not in `training`, parsed with its schema, and their target `values`."""

    training: TrainingSet
    parsed: Float64Array
    values: Float64Array


class TrainingSet:
    """The rows of `table`, sorted by case id so that a fit does not depend on the row order of the file."""

    def __init__(self, table: Table, scaling: Mapping[str, Scaling] | None = None, ids: list[str] | None = None):
        ids = build_case_ids(table) if ids is None else ids
        order = argsort_ids(ids)
        self.table = table.take(order)
        self.ids = [ids[row] for row in order.tolist()]
        self.scaling = scaling
        self.schema = fit_schema(self.table, scaling)
        self.parsed = self.schema.parse(self.table)  # The rows as queries, with their hidden cells.
        self.values = self.table.parse_column(table.target.name).values
        self._neighbor_cache: dict[tuple[bool, int], IndexArray] = {}
        self._split_cache: dict[tuple[float, int], HeldOut] = {}

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def cases(self) -> CaseBase:
        """The rows as a case base."""
        return build_cases(self.schema, self.table, self.ids)

    @cached_property
    def space(self) -> RetrievalSpace:
        """The encoded rows, without their hidden cells, and their neighbor index."""
        return build_space(build_knn_baseline(1), self.schema, self.schema.mask_hidden(self.parsed))

    @property
    def distinct_count(self) -> int:
        """The number of rows, counting duplicates once."""
        return int(self._duplicate_groups.max()) + 1

    @cached_property
    def novelty_threshold(self) -> float:
        """The encoded distance to the nearest case above which a query is unusual."""
        return compute_novelty_threshold(self.space.index, np.arange(len(self)))

    def find_nearest_others(self, ntr: int) -> IndexArray:
        """Return each case's neighbors, shape (case_count, ntr). A cached result also serves any smaller `ntr`."""
        return self._search_neighbors(self.space.index, np.arange(len(self)), ntr)

    def build_pairs(self, ntr: int) -> Pairs:
        """Pair up to MAX_PAIRED_CASES cases with their `ntr` nearest neighbors."""
        cases = sample_evenly(len(self), MAX_PAIRED_CASES)
        return build_pairs(self._search_neighbors(self._pairing_index, cases, ntr), cases)

    def hold_out(self, train_rows: IndexArray, test_rows: IndexArray) -> HeldOut:
        """Build a training set from `train_rows`, and hold out up to MAX_TEST_ROWS of `test_rows`."""
        train_rows = np.sort(train_rows)
        training = TrainingSet(self.table.take(train_rows), self.scaling, [self.ids[row] for row in train_rows])
        return training.build_held_out(self.table.take(test_rows[sample_evenly(len(test_rows), MAX_TEST_ROWS)]))

    def build_held_out(self, table: Table) -> HeldOut:
        """Parse the test rows in `table` with this set's schema."""
        return HeldOut(self, self.schema.parse(table), table.parse_column(table.target.name).values)

    def split_randomly(self, test_size: float, seed: int) -> tuple[IndexArray, IndexArray]:
        """Return train and test indices. Duplicates stay on one side, since retrieving one would inflate the scores."""
        groups = self._duplicate_groups if self.distinct_count >= 10 else np.arange(float(len(self)))
        return split_groups(groups, test_size, seed)

    def hold_out_randomly(self, test_size: float, seed: int) -> HeldOut:
        """Hold out the fraction `test_size` of the rows. The result is cached for the next method."""
        if (test_size, seed) not in self._split_cache:
            self._split_cache[test_size, seed] = self.hold_out(*self.split_randomly(test_size, seed))
        return self._split_cache[test_size, seed]

    def build_predictor(self, fitted_methods: Mapping[str, FittedMethod], refuse_beyond: float = 0) -> Predictor:
        """Build a predictor for `fitted_methods` whose cases are these rows."""
        spaces = {KNN.space: self.space}
        for fitted in fitted_methods.values():
            if fitted.method.space not in spaces:
                spaces[fitted.method.space] = build_space(fitted, self.schema, self.cases.parsed)
        return Predictor(self.schema, self.cases, fitted_methods, spaces, refuse_beyond, self.novelty_threshold)

    @cached_property
    def _duplicate_groups(self) -> Float64Array:
        groups: dict[str, int] = {}
        base_ids = map(strip_duplicate_suffix, self.ids)
        return np.array([groups.setdefault(base_id, len(groups)) for base_id in base_ids], float)

    @cached_property
    def _pairing_index(self) -> NeighborIndex:
        if len(self) <= MAX_EXACT_PAIRING_ROWS or not self.space.index.is_exact:
            return self.space.index
        from deltamodels.retrieval.ivf_builder import build_approximate_index  # Imports Faiss.

        return build_approximate_index(self.space.states, refined=True)

    def _search_neighbors(self, index: NeighborIndex, cases: IndexArray, ntr: int) -> IndexArray:
        key = index.is_exact, len(cases)
        if key not in self._neighbor_cache or self._neighbor_cache[key].shape[1] < ntr:
            self._neighbor_cache[key] = find_nearest_others(index, cases, ntr)
        return self._neighbor_cache[key][:, :ntr]


def build_study_set(table: Table, scaling: Mapping[str, Scaling] | None) -> TrainingSet:
    """Build a training set in which the hidden columns of `table` are features, since a study shows no sources."""
    columns = tuple(replace(column, role="feature") if column.role == "hidden" else column for column in table.columns)
    return TrainingSet(replace(table, columns=columns), scaling, build_case_ids(table))


def find_nearest_others(index: NeighborIndex, cases: IndexArray, ntr: int) -> IndexArray:
    """Return the neighbors of `cases` in `index`, shape (len(cases), ntr)."""
    # Exclude each case by its index, because a duplicate can rank before the case itself.
    return index.search(index.points[cases], ntr, Exclusions(np.arange(len(cases)), cases)).positions


def build_pairs(sources: IndexArray, cases: IndexArray | None = None) -> Pairs:
    """Pair each of `cases` (default: all rows) with each of its `sources`, shape (len(cases), ntr)."""
    cases = np.arange(len(sources)) if cases is None else cases
    return np.column_stack([cases.repeat(sources.shape[1]), sources.ravel()]).astype(np.int32)


def build_self_pairs(case_count: int) -> Pairs:
    """Pair each of `case_count` cases with itself, for a method that uses no sources."""
    return build_pairs(np.arange(case_count)[:, None])
