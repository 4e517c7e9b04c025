"""The approximate index: a Faiss inverted file (IVF), which probes only as many clusters as the target recall needs."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

import faiss
import numpy as np
from numpy.typing import NDArray

from deltamodels._typing import BoolArray, Float32Array, Float64Array, IndexArray
from deltamodels.preprocessing.case_ids import hash_rows
from deltamodels.retrieval.base import MAX_EXACT_POINTS, NeighborIndex, Neighbors, concatenate_neighbors

ByteArray = NDArray[np.uint8]
BitDepth = Literal[4, 16, 32]  # Bits per coordinate. 4-bit codes scan several times faster, with imprecise distances.

INITIAL_PROBE_COUNT = 8
MIN_PARALLEL_QUERIES = 256  # For fewer queries, waking the OpenMP threads costs more than it saves.
DEFAULT_RADIUS_FACTOR = 0.8  # Gives `search_within` a recall above 99%, almost independently of the data.
OUTLIER_DISTANCE_RATIO = 2  # Above this distance / radius, a neighbor may be an outlier: use radius_factor=1.
EXTRA_CANDIDATE_COUNT = 8  # Retrieved in addition to k, for the final ranking.
QUERIES_PER_BLOCK = 1024


class Candidates(NamedTuple):
    """A Faiss result, shape (query_count, candidate_count), nearest first. Padded with the largest float32 and -1."""

    squared_distances: Float32Array
    positions: IndexArray


class ProbeSetting(NamedTuple):
    """Probing `probe_count` clusters reaches the target recall for up to `k` neighbors that lie within `radius`."""

    k: int
    probe_count: int
    radius: float


class InvertedFile:
    """A Faiss IVF index. Faiss reads `serialized` in place unless it is 4-bit, so workers that map it share memory."""

    def __init__(self, serialized: ByteArray) -> None:
        self.serialized = serialized
        self._index: Any = faiss.read_index(faiss.ZeroCopyIOReader(faiss.swig_ptr(serialized), len(serialized)))
        self._centroids: Float32Array = self._index.quantizer.reconstruct_n(0, self._index.nlist)
        self.is_4_bit = isinstance(self._index, faiss.IndexIVFPQFastScan)
        self.point_count, self.cluster_count = int(self._index.ntotal), len(self._centroids)

    @classmethod
    def from_points(cls, points: Float32Array, quantizer: Any, bit_depth: BitDepth) -> InvertedFile:
        """Assign `points` to the centroids in `quantizer`, and store them with `bit_depth` bits per coordinate."""
        ivf_arguments = quantizer, quantizer.d, quantizer.ntotal
        if bit_depth == 4:
            index = faiss.IndexIVFPQFastScan(*ivf_arguments, quantizer.d, bit_depth)
        elif bit_depth == 16:
            index = faiss.IndexIVFScalarQuantizer(*ivf_arguments, faiss.ScalarQuantizer.QT_fp16)
        else:
            index = faiss.IndexIVFFlat(*ivf_arguments)
        index.train(points[:: max(1, len(points) // 4096)])
        index.add(points)
        return cls(faiss.serialize_index(index))

    def __reduce__(self) -> tuple[type, tuple[ByteArray]]:
        return InvertedFile, (self.serialized,)

    def probe_clusters(
        self, queries: Float32Array, candidate_count: int, probe_count: int, bitmap: ByteArray | None
    ) -> Candidates:
        """Find `candidate_count` points of `bitmap` in the `probe_count` clusters nearest to each of `queries`."""
        thread_count = faiss.omp_get_max_threads()  # OpenMP stores this setting per calling thread.
        faiss.omp_set_num_threads(thread_count if len(queries) >= MIN_PARALLEL_QUERIES else 1)
        try:
            return Candidates(
                *self._index.search(queries, candidate_count, params=_build_search_parameters(probe_count, bitmap))
            )
        finally:
            faiss.omp_set_num_threads(thread_count)

    def search_within(
        self, query: Float32Array, k: int, candidate_count: int, radius_factor: float, bitmap: ByteArray | None
    ) -> Candidates:
        """Find `candidate_count` points of `bitmap` within `radius_factor` times the `k`-th distance of `query`.

        A cluster is probed if its Voronoi boundary with the query's cluster lies within that radius. Its points are at
        least as far away as the boundary, so a `radius_factor` of 1 misses no neighbor.
        """
        query = np.ascontiguousarray(query, np.float32)
        squared_distances = self._compute_squared_centroid_distances(query)
        separations = np.sqrt(self._compute_squared_centroid_distances(self._centroids[squared_distances.argmin()]))
        boundary_distances = (squared_distances - squared_distances.min()) / (2 * separations + 1e-30)
        cluster_order = boundary_distances.argsort()
        boundary_distances = boundary_distances[cluster_order]

        candidates = Candidates(np.empty((1, candidate_count), np.float32), np.empty((1, candidate_count), np.intp))
        query_pointer, *array_pointers = map(faiss.swig_ptr, (query, cluster_order, squared_distances, *candidates))
        probe_count, required_count = 0, min(INITIAL_PROBE_COUNT, self.cluster_count)
        while required_count > probe_count:
            probe_count = min(required_count, max(INITIAL_PROBE_COUNT, 8 * probe_count))
            parameters = _build_search_parameters(probe_count, bitmap)
            self._index.search_preassigned_c(1, query_pointer, candidate_count, *array_pointers, False, parameters)
            radius = radius_factor * np.sqrt(candidates.squared_distances[0, k - 1])
            required_count = int(boundary_distances.searchsorted(radius, "right"))
        return candidates

    def get_erasure_patches(self, positions: list[int]) -> Iterator[tuple[int, bytes]]:
        """Yield (file offset, bytes) that overwrite the points at `positions`. Only a 4-bit search still finds them."""
        if self.is_4_bit:  # Faiss packs several points into each byte in a private layout, so patch a copy and diff it.
            index_copy = faiss.deserialize_index(self.serialized)
            packer, zeros = index_copy.get_CodePacker(), np.zeros(index_copy.code_size, np.uint8)
            for codes_pointer, list_offset in _locate_codes(index_copy, positions):
                blocks = faiss.rev_swig_ptr(codes_pointer, (list_offset // packer.nvec + 1) * packer.block_size)
                packer.pack_1(zeros, list_offset % packer.nvec, blocks[None, -packer.block_size :])
            patched = faiss.serialize_index(index_copy)
            for file_offset in np.flatnonzero(patched != self.serialized).tolist():
                yield file_offset, patched[file_offset].tobytes()
        else:
            infinite_point = np.full(self._index.d, np.inf, f"f{self._index.code_size // self._index.d}").tobytes()
            for codes_pointer, list_offset in _locate_codes(self._index, positions):
                list_start = faiss.rev_swig_ptr(codes_pointer, 1).ctypes.data - self.serialized.ctypes.data
                yield list_start + list_offset * len(infinite_point), infinite_point

    def _compute_squared_centroid_distances(self, point: Float32Array) -> Float32Array:
        result = np.empty(self.cluster_count, np.float32)
        faiss.fvec_L2sqr_ny(*map(faiss.swig_ptr, (result, point, self._centroids)), len(point), self.cluster_count)
        return result


def _locate_codes(index: Any, positions: list[int]) -> Iterator[tuple[Any, int]]:
    """Yield, for each point at `positions`, a pointer to the codes of its inverted list and its offset in that list."""
    is_selected = np.zeros(index.ntotal, bool)
    is_selected[positions] = True
    for cluster_index in range(index.nlist):
        if list_size := index.invlists.list_size(cluster_index):
            list_positions = faiss.rev_swig_ptr(index.invlists.get_ids(cluster_index), list_size)
            for list_offset in np.flatnonzero(is_selected[list_positions]).tolist():
                yield index.invlists.get_codes(cluster_index), list_offset


def _build_search_parameters(probe_count: int, bitmap: ByteArray | None) -> Any:
    if bitmap is None:
        return faiss.SearchParametersIVF(nprobe=probe_count)
    return faiss.SearchParametersIVF(nprobe=probe_count, sel=faiss.IDSelectorBitmap(bitmap))


@dataclass(frozen=True)
class ApproximateIndex(NeighborIndex):
    """An inverted file with tuned probe counts. A query that no `ProbeSetting` covers is searched adaptively."""

    points: Float32Array  # Only indexed by position, and only if `refined`.
    clusters: InvertedFile
    probe_settings: tuple[ProbeSetting, ...]  # In ascending order of k.
    refined: bool  # Whether candidates are reranked with `points`. Otherwise distances have quantization error.
    allowed_mask: BoolArray | None = field(default=None, repr=False)

    @property
    def is_exact(self) -> bool:
        return False

    def __len__(self) -> int:
        return self._allowed_count

    @cached_property
    def _allowed_count(self) -> int:
        return self.clusters.point_count if self.allowed_mask is None else int(np.count_nonzero(self.allowed_mask))

    @cached_property
    def _allowed_bitmap(self) -> ByteArray | None:
        return None if self.allowed_mask is None else np.packbits(self.allowed_mask, bitorder="little")

    def exclude(self, positions: IndexArray) -> Self:
        """Return a copy that never retrieves the points at `positions`."""
        allowed_mask = np.ones(self.clusters.point_count, bool)
        allowed_mask[positions] = False
        return replace(self, allowed_mask=allowed_mask)

    def restrict(self, allowed_mask: BoolArray) -> Self:
        """Return a copy limited to `allowed_mask`. It drops the probe settings, which were tuned on all points."""
        return replace(self, allowed_mask=allowed_mask[: self.clusters.point_count], probe_settings=())

    def find_nearest(self, queries: Float32Array, k: int) -> Neighbors:
        """Find approximately the `k` nearest points to each of `queries`, shape (query_count, dimension_count)."""
        if not len(queries):
            return Neighbors(np.empty((0, k), np.intp), np.empty((0, k)))
        if len(queries) <= QUERIES_PER_BLOCK:
            return self._search_block(queries, k)
        # A table with few distinct rows has very large clusters, which each duplicate query would scan again.
        _, unique_indices, inverse = np.unique(hash_rows(queries), return_index=True, return_inverse=True)
        blocks = np.split(unique_indices, range(QUERIES_PER_BLOCK, len(unique_indices), QUERIES_PER_BLOCK))
        positions, distances = concatenate_neighbors(self._search_block(queries[block], k) for block in blocks)
        return Neighbors(positions[inverse], distances[inverse])

    def _search_block(self, queries: Float32Array, k: int) -> Neighbors:
        effective_k = k * self.clusters.point_count // len(self)  # Counts the excluded points among the k nearest.
        setting = next((setting for setting in self.probe_settings if effective_k <= setting.k), None)
        if setting is None:
            return concatenate_neighbors(self._search_adaptively(query, k, DEFAULT_RADIUS_FACTOR) for query in queries)
        candidate_count = 6 * k + 24 if self.clusters.is_4_bit else k + EXTRA_CANDIDATE_COUNT
        candidates = self.clusters.probe_clusters(queries, candidate_count, setting.probe_count, self._allowed_bitmap)
        positions, distances = neighbors = self._rank_candidates(queries, k, candidates)
        for index in (distances[:, -1] > setting.radius).nonzero()[0].tolist():
            may_be_outlier = distances[index, -1] > OUTLIER_DISTANCE_RATIO * setting.radius
            radius_factor = 1 if may_be_outlier else DEFAULT_RADIUS_FACTOR
            positions[index], distances[index] = self._search_adaptively(queries[index], k, radius_factor)
        return neighbors

    def _search_adaptively(self, query: Float32Array, k: int, radius_factor: float) -> Neighbors:
        candidate_count = 10 * k + 1000 if self.clusters.is_4_bit else k + EXTRA_CANDIDATE_COUNT
        radius_factor = radius_factor if len(self) > MAX_EXACT_POINTS else 1
        while True:
            candidates = self.clusters.search_within(query, k, candidate_count, radius_factor, self._allowed_bitmap)
            neighbors = self._rank_candidates(query[None], k, candidates)
            if not self.clusters.is_4_bit or candidate_count > len(self) // 32:
                return neighbors
            # 4-bit codes merge the tail of a column. If a neighbor was a late candidate, nearer points may follow it.
            if np.isin(neighbors.positions, candidates.positions[:, : candidate_count // 8]).all():
                return neighbors
            candidate_count *= 4

    def _rank_candidates(self, queries: Float32Array, k: int, candidates: Candidates) -> Neighbors:
        quantized_squares, positions = candidates
        squares = compute_squared_distances(self.points, queries, positions) if self.refined else quantized_squares
        squares = np.where(positions < 0, np.inf, squares)
        top_k = np.arange(len(queries))[:, None], np.lexsort((positions, squares))[:, :k]
        return Neighbors(positions[top_k], np.sqrt(squares[top_k], dtype=float))


def compute_squared_distances(points: Float32Array, queries: Float32Array, positions: IndexArray) -> Float64Array:
    """Compute the squared distance from each of `queries` to the `points` at `positions`, shape (query_count, k)."""
    differences = np.subtract(points[positions], queries[:, None], dtype=np.float64)
    squared_distances: Float64Array = np.vecdot(differences, differences)
    return squared_distances
