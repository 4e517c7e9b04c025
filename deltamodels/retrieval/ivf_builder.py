"""Builds an approximate index with the fastest bit depth and fewest probes that reach the target recall on a sample."""

from dataclasses import replace
from math import isqrt
from typing import Any

import faiss
import numpy as np

from deltamodels._typing import Float32Array, Float64Array
from deltamodels.retrieval.exact import build_exact_index
from deltamodels.retrieval.ivf import ApproximateIndex, BitDepth, InvertedFile, ProbeSetting, compute_squared_distances

POINTS_PER_CENTROID = 24
TARGET_RECALL = 0.996
TUNING_SAMPLE_SIZE = 500
TUNED_K_VALUES = (8, 40)
MIN_PROBE_COUNT = 6
MAX_SCANNED_POINTS = 30_000  # If a query scans more points, as in high-dimensional data, 4-bit codes are tried.


def build_approximate_index(points: Float32Array, refined: bool) -> ApproximateIndex:
    """Build and tune an index of `points`. It reranks candidates with `points` if `refined`, or if it is 4-bit."""
    quantizer, sample = fit_centroids(points), points[:: max(1, len(points) // TUNING_SAMPLE_SIZE)]
    fits_float16 = np.ptp(points, axis=0).max() < np.finfo(np.float16).max
    bit_depths: tuple[BitDepth, ...] = (16, 32) if fits_float16 else (32,)
    for bit_depth in bit_depths:
        index = ApproximateIndex(points, InvertedFile.from_points(points, quantizer, bit_depth), (), refined)
        true_distances = _compute_true_distances(index, sample)
        if tuned_index := _tune_probes(index, sample, true_distances, MIN_PROBE_COUNT):
            break
    else:
        return index
    settings = tuned_index.probe_settings
    if settings[-1].probe_count * len(points) <= MAX_SCANNED_POINTS * index.clusters.cluster_count:
        return tuned_index
    index_4_bit = replace(index, clusters=InvertedFile.from_points(points, quantizer, 4), refined=True)
    return _tune_probes(index_4_bit, sample, true_distances, settings[0].probe_count) or tuned_index


def fit_centroids(points: Float32Array) -> Any:
    """Run k-means on `points`, and return the centroids as a Faiss index (the coarse quantizer)."""
    centroid_count = 2 * isqrt(len(points))
    quantizer = _create_quantizer(points[:: max(1, len(points) // centroid_count)])
    kmeans = faiss.Clustering(points.shape[1], centroid_count)
    kmeans.niter, kmeans.min_points_per_centroid, kmeans.max_points_per_centroid = 6, 1, POINTS_PER_CENTROID
    kmeans.train(points, quantizer)
    sample = points[:: max(1, len(points) // (POINTS_PER_CENTROID * centroid_count))]
    assignments = quantizer.assign(sample, 1).ravel()
    cluster_sizes = np.bincount(assignments)
    cluster_sums = np.column_stack([np.bincount(assignments, column) for column in sample.T])
    # Drop clusters of fewer than 3 points: their centroids would retain the data of a case after it is forgotten.
    is_large = cluster_sizes >= min(3, int(cluster_sizes.max()))
    quantizer.reset()
    quantizer.add((cluster_sums[is_large] / cluster_sizes[is_large, None]).astype(np.float32))
    return quantizer


def _create_quantizer(sample: Float32Array) -> Any:
    """Create an empty Faiss index that is precise enough to distinguish centroids that are spaced like `sample`."""
    points = np.unique(sample, axis=0)
    spacing = np.median(build_exact_index(points).search(points, min(2, len(points))).distances[:, -1])
    # A flat index computes distances from dot products, which is fast but imprecise far from the origin.
    if 2e-7 * np.vecdot(sample, sample).max() <= 0.02 * spacing**2:
        return faiss.IndexFlatL2(sample.shape[1])
    quantizer = faiss.index_factory(sample.shape[1], "IVF1,Flat")  # An inverted file subtracts coordinates instead.
    quantizer.quantizer.add(np.zeros_like(sample[:1]))
    quantizer.is_trained = True
    quantizer.make_direct_map()
    return quantizer


def _compute_true_distances(index: ApproximateIndex, sample: Float32Array) -> Float64Array:
    """Compute the sorted distances from each point of `sample` to its exact neighbors, starting with itself."""
    k = min(2 * TUNED_K_VALUES[-1], len(index))
    positions = np.vstack([index.clusters.search_within(point, k, k, 1, None).positions for point in sample])
    return np.sqrt(np.sort(compute_squared_distances(index.points, sample, positions)))


def _tune_probes(
    index: ApproximateIndex, sample: Float32Array, true_distances: Float64Array, probe_count: int
) -> ApproximateIndex | None:
    """Increase `probe_count` until TARGET_RECALL is reached. Return None if quantization error prevents that."""
    settings = []
    for tuned_k in TUNED_K_VALUES:
        k = min(tuned_k, true_distances.shape[1])
        radius, recall = float(np.quantile(true_distances[:, k - 1], 0.99)) * 1.001, 0.0
        while True:
            setting = ProbeSetting(k, probe_count, radius)
            positions = replace(index, probe_settings=(setting,)).find_nearest(sample, k).positions[:, 1:]
            distances = np.sqrt(compute_squared_distances(index.points, sample, positions))
            previous_recall, recall = recall, float(np.mean(distances <= true_distances[:, k - 1, None] * (1 + 1e-6)))
            if recall >= TARGET_RECALL:
                break
            if probe_count >= index.clusters.cluster_count or recall < min(previous_recall + 0.001, 0.99):
                return None
            probe_count += probe_count // 3
        settings.append(setting)
    return replace(index, probe_settings=tuple(settings))
