"""Exact and approximate indexes, compared with a brute-force search."""

import pickle

import faiss
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from deltamodels.retrieval import ivf_builder
from deltamodels.retrieval.base import MAX_EXACT_POINTS, Exclusions
from deltamodels.retrieval.factory import build_index, restrict_index
from deltamodels.retrieval.ivf import ApproximateIndex, InvertedFile, ProbeSetting
from deltamodels.retrieval.ivf_builder import fit_centroids

MIN_RECALL = 0.99


def search_brute_force(points, queries, k):
    """Return the positions of the `k` nearest `points` to each of `queries`, with ties in position order."""
    squared_distances = np.array([np.square(points - query.astype(float)).sum(1) for query in queries])
    return np.argsort(squared_distances, axis=1, kind="stable")[:, :k]


def measure_recall(index, points, queries, k, allowed_mask=slice(None)):
    """Return the fraction of the true `k` nearest `points` in `allowed_mask` that `index` finds for `queries`."""
    actual = index.search(queries, k).positions
    expected = np.arange(len(points))[allowed_mask][search_brute_force(points[allowed_mask], queries, k)]
    return np.mean([np.isin(row, expected_row).mean() for row, expected_row in zip(actual, expected, strict=True)])


@pytest.fixture(scope="module", params=["16 bits", "4 bits", "32 bits", "unrefined"])
def approximate_setup(request):
    """Return an approximate index, its points and 100 queries."""
    rows = np.random.default_rng(0).normal(size=(MAX_EXACT_POINTS + 5_100, 6)).astype(np.float32)
    if request.param == "32 bits":
        rows[:, 5] += 3e5 * (rows[:, 4] > 0)  # Exceeds the range of float16.
    queries, points = rows[:100], rows[100:]
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "4 bits":
            patch.setattr(ivf_builder, "MAX_SCANNED_POINTS", 0)
        index = build_index(points, refined=request.param != "unrefined")
    assert not index.is_exact
    assert index.clusters.is_4_bit == (request.param == "4 bits")
    return index, points, queries


@given(st.integers(0, 999), st.integers(1, 900), st.integers(1, 6), st.integers(1, 12), st.sampled_from([0, 4096]))
def test_exact_search_matches_brute_force_with_ties_and_large_offsets(seed, point_count, width, k, offset):
    rng, k = np.random.default_rng(seed), min(k, point_count)
    points = (rng.integers(-2, 3, (point_count, width)) / 4 + offset).astype(np.float32)
    queries = (rng.integers(-2, 3, (9, width)) / 4 + offset).astype(np.float32)

    neighbors = build_index(points).search(queries, k)

    np.testing.assert_array_equal(neighbors.positions, search_brute_force(points, queries, k))


def test_search_replaces_excluded_points_with_next_nearest():
    index = build_index(np.arange(6, dtype=np.float32)[:, None])

    neighbors = index.search(np.zeros((2, 1), np.float32), 3, Exclusions(np.array([1, 1]), np.array([0, 2])))

    assert neighbors.positions.tolist() == [[0, 1, 2], [1, 3, 4]]
    assert neighbors.distances.tolist() == [[0, 1, 2], [1, 3, 4]]


@pytest.mark.parametrize("k", [5, 32, 200])
def test_approximate_search_reaches_min_recall(approximate_setup, k):
    assert measure_recall(*approximate_setup, k) >= MIN_RECALL


def test_approximate_search_reaches_min_recall_for_remote_queries(approximate_setup):
    index, points, queries = approximate_setup

    assert measure_recall(index, points, queries + np.float32([7, 0, 0, 0, 0, 0]), 5) >= MIN_RECALL


@pytest.mark.parametrize("stride", [3, 10, 100])
def test_approximate_search_reaches_min_recall_with_most_points_excluded(approximate_setup, stride):
    index, points, queries = approximate_setup
    allowed_mask = np.arange(len(points)) % stride == 0

    assert measure_recall(index.exclude(np.flatnonzero(~allowed_mask)), points, queries, 8, allowed_mask) >= MIN_RECALL


@pytest.mark.parametrize("threshold", [-1.5, 1, 3.3], ids=["most", "some", "few"])
def test_approximate_search_reaches_min_recall_with_filter(approximate_setup, threshold):
    index, points, queries = approximate_setup
    allowed_mask = points[:, 0] > threshold

    assert measure_recall(restrict_index(index, allowed_mask), points, queries, 10, allowed_mask) >= MIN_RECALL


def test_approximate_search_reaches_min_recall_for_small_magnitudes():
    points = (np.random.default_rng(0).normal(size=(MAX_EXACT_POINTS + 201, 4)) * 1e-7).astype(np.float32)

    assert measure_recall(build_index(points[200:]), points[200:], points[:200], 40) >= MIN_RECALL


def test_4_bit_search_reaches_min_recall_for_queries_in_a_column_tail():
    points = np.random.default_rng(0).normal(size=(300_030, 6)).astype(np.float32)
    clusters = InvertedFile.from_points(points[30:], fit_centroids(points[30:20_000]), 4)
    index = ApproximateIndex(points[30:], clusters, (), refined=True)

    assert measure_recall(index, points[30:], points[:30] + np.float32([40, 0, 0, 0, 0, 0]), 5) >= MIN_RECALL


def test_approximate_search_finds_isolated_outlier_beyond_distant_cluster_boundary():
    points = np.float32([[x, 0] for x in [*np.linspace(-1, 1, MAX_EXACT_POINTS), 90]])
    centroids_with_nearer_boundaries = [[46, y] for y in range(90, 100)]
    quantizer = faiss.IndexFlatL2(2)
    quantizer.add(np.float32([*([x, 0] for x in np.linspace(-1, 1, 20)), *centroids_with_nearer_boundaries, [175, 0]]))
    clusters = InvertedFile.from_points(points, quantizer, 32)
    index = ApproximateIndex(points, clusters, (ProbeSetting(8, 6, 0.1),), refined=True)

    assert MAX_EXACT_POINTS in index.search(np.float32([[46, 0]]), 1).positions


def test_approximate_search_is_invariant_to_batching_and_pickling(approximate_setup):
    index, _, queries = approximate_setup
    single_results = np.vstack([index.search(query[None], 5).positions for query in queries])

    batch_results = pickle.loads(pickle.dumps(index)).search(np.tile(queries, (11, 1)), 5).positions

    np.testing.assert_array_equal(batch_results, np.tile(single_results, (11, 1)))
    assert index.search(queries[:0], 5).positions.shape == (0, 5)


@pytest.mark.parametrize("distinct_count", [1, 4])
def test_approximate_search_finds_duplicates_among_few_distinct_points(distinct_count):
    points = (np.arange(MAX_EXACT_POINTS + 1) % distinct_count).astype(np.float32)[:, None]

    neighbors = build_index(points).search(points, 3)

    assert (points[neighbors.positions] == points[:, None]).all()


def test_probe_tuning_converges_in_high_dimensions():
    """Recall rises slowly with the probe count here, which must not be mistaken for quantization error."""
    points = np.random.default_rng(0).normal(size=(MAX_EXACT_POINTS + 1, 40)).astype(np.float32)

    assert build_index(points).probe_settings


@pytest.mark.parametrize("offset", [0, 1e4], ids=["flat_quantizer", "ivf_quantizer"])
def test_centroids_contain_no_copy_of_a_point(offset):
    points = (np.random.default_rng(0).standard_t(2, (MAX_EXACT_POINTS + 5_000, 6)) + offset).astype(np.float32)

    serialized = faiss.serialize_index(fit_centroids(points)).tobytes()

    byte_windows = {serialized[start : start + points[0].nbytes] for start in range(len(serialized))}
    assert not byte_windows & {point.tobytes() for point in points}
