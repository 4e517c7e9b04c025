"""The interface that exact, approximate and composite k-NN indexes implement."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from deltamodels._typing import Float32Array, Float64Array, IndexArray

MAX_EXACT_POINTS = 50_000  # Larger case bases are searched approximately.


class Neighbors(NamedTuple):
    """A search result. Both arrays have shape (query_count, k), nearest first."""

    positions: IndexArray
    distances: Float64Array


class Exclusions(NamedTuple):
    """Pairs of a query index and the position of a point that this query must not retrieve."""

    queries: IndexArray
    positions: IndexArray

    def count_max_per_query(self) -> int:
        """Return the largest number of points that a single query excludes."""
        return int(np.bincount(self.queries).max())


class NeighborIndex(ABC):
    """A Euclidean k-NN index of `points`, shape (point_count, dimension_count)."""

    points: Float32Array

    @property
    @abstractmethod
    def is_exact(self) -> bool:
        """Whether a search always returns the true nearest neighbors."""

    @abstractmethod
    def __len__(self) -> int:
        """Return the number of retrievable points."""

    @abstractmethod
    def find_nearest(self, queries: Float32Array, k: int) -> Neighbors:
        """Find the `k` nearest points to each of `queries`, shape (query_count, dimension_count)."""

    def search(self, queries: Float32Array, k: int, exclusions: Exclusions | None = None) -> Neighbors:
        """Apply `find_nearest` with `exclusions`. If fewer than `k` points remain, pad at an infinite distance."""
        if exclusions is None:
            return self.find_nearest(queries, k)
        candidates = self.find_nearest(queries, min(k + exclusions.count_max_per_query(), len(self)))
        query_indices = np.arange(len(queries))[:, None]
        pair_keys = (query_indices << 32) + candidates.positions
        is_excluded = np.isin(pair_keys, (exclusions.queries << 32) + exclusions.positions)
        top_k = query_indices, np.argsort(is_excluded, axis=1, kind="stable")[:, :k]
        return Neighbors(candidates.positions[top_k], np.where(is_excluded, np.inf, candidates.distances)[top_k])


def concatenate_neighbors(results: Iterable[Neighbors], axis: int = 0) -> Neighbors:
    """Concatenate `results` along `axis`: 0 for different queries, 1 for different points."""
    return Neighbors(*(np.concatenate(arrays, axis) for arrays in zip(*results, strict=True)))
