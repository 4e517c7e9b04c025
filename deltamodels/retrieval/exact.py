"""The exact k-NN index: float32 candidate selection, then a float64 ranking that breaks ties by position."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from deltamodels._typing import BoolArray, Float32Array, Float64Array, IndexArray
from deltamodels.preprocessing.case_ids import hash_rows
from deltamodels.retrieval.base import NeighborIndex, Neighbors, concatenate_neighbors

SCORES_PER_BLOCK = 1 << 19  # The size of a query-by-point score matrix that fits the CPU cache.


@dataclass(frozen=True)
class ExactIndex(NeighborIndex):
    """A brute-force index. The field names are stored as file names under derived/."""

    points: Float32Array
    by_column: Float32Array  # `points` in Fortran order, which is faster to multiply and slower to index by row.
    half_norms: Float32Array  # Half the squared norm of each point, or infinity if the point was erased.
    copies: NDArray[np.int32]  # The number of earlier equal points. From k on, a point is never among the k nearest.

    @property
    def is_exact(self) -> bool:
        return True

    def __len__(self) -> int:
        return len(self.points)

    @cached_property
    def _max_copy_count(self) -> int:
        return int(self.copies.max())

    def select_points(self, positions: IndexArray) -> ExactIndex:
        """Return a new index of the points at `positions`."""
        points = self.points[positions]
        return ExactIndex(points, points, self.half_norms[positions], np.zeros(len(points), np.int32))

    def find_nearest(self, queries: Float32Array, k: int, excluded: IndexArray | None = None) -> Neighbors:
        """Find the `k` nearest points to each of `queries`. The `excluded` positions must leave at least k points."""
        block_size = max(32, SCORES_PER_BLOCK // len(self))
        if len(queries) <= block_size:
            return self._search_block(queries, k, excluded)
        blocks = (queries[start : start + block_size] for start in range(0, len(queries), block_size))
        return concatenate_neighbors(self._search_block(block, k, excluded) for block in blocks)

    def _search_block(self, queries: Float32Array, k: int, excluded: IndexArray | None) -> Neighbors:
        query_indices, positions = np.divmod(self._select_candidates(queries, k, excluded).nonzero()[0], len(self))
        differences = np.subtract(self.points.take(positions, 0), queries.take(query_indices, 0), dtype=np.float64)
        squared_distances = np.vecdot(differences, differences)
        order = self._sort_candidates(positions, squared_distances, query_indices)
        top_k = order[query_indices.searchsorted(np.arange(len(queries)))[:, None] + np.arange(k)]
        return Neighbors(positions[top_k], np.sqrt(squared_distances[top_k]))

    def _sort_candidates(self, positions: IndexArray, distances: Float64Array, query_indices: IndexArray) -> IndexArray:
        return np.lexsort((distances, query_indices))  # The sort is stable, so ties stay in position order.

    def _select_candidates(self, queries: Float32Array, k: int, excluded: IndexArray | None) -> BoolArray:
        """Return a flattened (query_count, point_count) mask that includes each query's `k` nearest points."""
        # A score is half the squared distance minus the query's half norm. It is fast, but imprecise in float32.
        scores = queries @ self.by_column.T
        np.subtract(self.half_norms, scores, out=scores)
        if excluded is not None:
            scores[:, excluded] = np.inf
        # The k-th smallest group minimum is a tight upper bound on the k-th smallest score, and much faster to find.
        group_size = max(1, len(self) // (64 * k))
        group_count = len(self) // group_size
        minima = np.minimum.reduce(scores[:, : group_count * group_size].reshape(-1, group_size, group_count), 1)
        minima.partition(k - 1)
        kth_scores = minima[:, k - 1]
        # Rounding changes the difference of two scores within the k-th distance r of query q by at most
        # 2u(d + 2)(1.1|q|² + 3r²), where u = 6e-8 is the float32 unit roundoff and r² = |q|² + 2 kth_scores.
        tolerances = 1.2e-7 * (queries.shape[1] + 2) * (4.1 * np.vecdot(queries, queries) + 6 * kth_scores)
        is_candidate: BoolArray = scores <= (kth_scores + tolerances)[:, None]
        if self._max_copy_count > 8 * k:
            is_candidate &= self.copies < k + np.count_nonzero(np.isinf(scores[:1]))
        if excluded is not None:
            is_candidate[:, excluded] = False  # If few points remain, the k-th score itself can be infinite.
        return is_candidate.ravel()


@dataclass(frozen=True)
class RankedIndex(ExactIndex):
    """An exact index that breaks ties, and counts `copies`, in the order of `ranks` instead of by position."""

    ranks: NDArray[np.int32]

    def select_points(self, positions: IndexArray) -> RankedIndex:
        """Return a new index of the points at `positions`."""
        index = super().select_points(positions)
        return RankedIndex(index.points, index.by_column, index.half_norms, index.copies, self.ranks[positions])

    def _sort_candidates(self, positions: IndexArray, distances: Float64Array, query_indices: IndexArray) -> IndexArray:
        return np.lexsort((self.ranks.take(positions), distances, query_indices))


def build_exact_index(points: Float32Array) -> ExactIndex:
    """Build an exact index of `points`, shape (point_count, dimension_count)."""
    copies = count_earlier_copies(hash_rows(points))
    return ExactIndex(np.ascontiguousarray(points), np.asfortranarray(points), compute_half_norms(points), copies)


def compute_half_norms(points: Float32Array) -> Float32Array:
    """Compute half the squared norm of each of `points`, shape (point_count, dimension_count)."""
    half_norms: Float64Array = np.einsum("ij,ij->i", points, points, dtype=float) / 2
    return half_norms.astype(np.float32)


def count_earlier_copies(hashes: NDArray[np.uint64]) -> NDArray[np.int32]:
    """Count, for each of `hashes`, the equal ones before it."""
    order = np.argsort(hashes, kind="stable")
    copies = np.empty(len(hashes), np.int32)
    copies[order] = np.arange(len(hashes)) - hashes[order].searchsorted(hashes[order])
    return copies
