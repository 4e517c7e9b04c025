"""Index construction: from points, or as a composite that applies edits and filters to an unmodified stored index."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, cast

import numpy as np

from deltamodels._typing import BoolArray, Float32Array, IndexArray
from deltamodels.retrieval.base import MAX_EXACT_POINTS, NeighborIndex, Neighbors, concatenate_neighbors
from deltamodels.retrieval.exact import ExactIndex, build_exact_index

if TYPE_CHECKING:
    from deltamodels.retrieval.ivf import ApproximateIndex

MAX_EXCLUDED_POINTS = 1000  # If a filter excludes more points of an exact index, the others are copied to a new index.


@dataclass(frozen=True)
class ExactPart:
    """An exact index as a component of a `CompositeIndex`."""

    index: ExactIndex
    positions: IndexArray | None = None  # The position of each point in the composite. None is the identity mapping.
    excluded: IndexArray | None = None  # The positions in `index` that are never retrieved.

    is_exact = True

    def __len__(self) -> int:
        return len(self.index) - (0 if self.excluded is None else len(self.excluded))

    def find_nearest(self, queries: Float32Array, k: int) -> Neighbors:
        """Find up to `k` nearest points to each of `queries`, and return their positions in the composite."""
        neighbors = self.index.find_nearest(queries, min(k, len(self)), self.excluded)
        if self.positions is None:
            return neighbors
        return Neighbors(self.positions[neighbors.positions], neighbors.distances)

    def restrict(self, allowed_mask: BoolArray) -> ExactPart:
        """Return a part that retrieves only the points in `allowed_mask`, which is indexed by composite position."""
        local_mask = allowed_mask[: len(self.index)] if self.positions is None else allowed_mask[self.positions]
        if len(local_mask) - np.count_nonzero(local_mask) <= min(MAX_EXCLUDED_POINTS, len(local_mask) // 2):
            return replace(self, excluded=np.flatnonzero(~local_mask))
        local_positions = np.flatnonzero(local_mask)
        positions = local_positions if self.positions is None else self.positions[local_positions]
        return ExactPart(self.index.select_points(local_positions), positions)


@dataclass(frozen=True)
class CompositeIndex(NeighborIndex):
    """Several indexes that are searched as one."""

    points: Float32Array
    parts: tuple[ExactPart | ApproximateIndex, ...]
    rank_positions: Callable[[IndexArray], IndexArray]  # Breaks distance ties between points of different parts.

    @property
    def is_exact(self) -> bool:
        return all(part.is_exact for part in self.parts)

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def find_nearest(self, queries: Float32Array, k: int) -> Neighbors:
        """Find the `k` nearest points to each of `queries` by merging the results of all parts."""
        results = [part.find_nearest(queries, k) for part in self.parts if len(part)]
        if len(results) == 1:
            return results[0]
        positions, distances = concatenate_neighbors(results, axis=1)
        top_k = np.arange(len(queries))[:, None], np.lexsort((self.rank_positions(positions), distances))[:, :k]
        return Neighbors(positions[top_k], distances[top_k])


def build_index(points: Float32Array, refined: bool = True) -> ExactIndex | ApproximateIndex:
    """Build an exact index of `points`, or above MAX_EXACT_POINTS an `ApproximateIndex`, which takes `refined`."""
    if len(points) <= MAX_EXACT_POINTS:
        return build_exact_index(points)

    from deltamodels.retrieval.ivf_builder import build_approximate_index

    return build_approximate_index(points, refined)


def build_stored_part(index: NeighborIndex, excluded: IndexArray | None = None) -> ExactPart | ApproximateIndex:
    """Wrap a stored exact or approximate `index` as a part that never retrieves the `excluded` positions."""
    if isinstance(index, ExactIndex):
        return ExactPart(index, excluded=excluded)
    approximate_index = cast("ApproximateIndex", index)
    return approximate_index if excluded is None else approximate_index.exclude(excluded)


def restrict_index(index: NeighborIndex, allowed_mask: BoolArray) -> CompositeIndex:
    """Restrict `index` to the positions in `allowed_mask`, which must be False where `index` already excludes."""
    if not isinstance(index, CompositeIndex):
        index = CompositeIndex(index.points, (build_stored_part(index),), np.asarray)
    return replace(index, parts=tuple(part.restrict(allowed_mask) for part in index.parts))
