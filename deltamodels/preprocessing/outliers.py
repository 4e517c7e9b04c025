"""The outlier rules for feature values, training targets and new cases. Each is a use of `exceeds_by_factor`."""

from collections.abc import Callable, Sequence

import numpy as np

from deltamodels._typing import BoolArray, Float64Array, IndexArray
from deltamodels.preprocessing.additive_model import assign_bins, fit_additive_model

FEATURE_GAP = 1e4  # Values this many times farther from the median than all others would exhaust float32 precision.
TARGET_GAP, MAX_OUTLIERS = 10, 500
SIMILARITY_FACTOR = 4  # Values within this ratio of each other are similar.
TOLERANCE_FACTOR = 4  # A new case may differ from its prediction by this many tolerances.
MIN_RATIO_ROWS, MIN_HIGH_RATIO, MIN_LOW_RATIO = 20, 15, 25
USUAL_QUANTILE, RATIO_MARGIN, RATIO_EXPONENT = 0.95, 8, 3  # An outlier's ratio exceeds this multiple and power.
NEIGHBOR_COUNT, MIN_GROUP_SIZE, MAX_CANDIDATES = 5, 3, 2000

NeighborSearch = Callable[[IndexArray, int], IndexArray]  # Maps rows and k to their k nearest other rows.


def exceeds_by_factor(magnitudes: Float64Array, references: Float64Array | float, factor: float) -> BoolArray:
    """Return a mask of the `magnitudes` that are more than `factor` times their `references`."""
    return magnitudes / factor > references  # A product could overflow.


def _find_gap_outliers(magnitudes: Float64Array, gap: float, max_count: int) -> BoolArray:
    """Return a mask of up to `max_count` non-negative `magnitudes` that exceed all others by a factor above `gap`."""
    largest = np.sort(magnitudes)[-max_count - 1 :]
    gap_indices = np.flatnonzero(exceeds_by_factor(largest[1:], largest[:-1], gap) & (largest[:-1] > 0))
    return magnitudes > (largest[gap_indices[0]] if len(gap_indices) else np.inf)


def _are_similar(values: Float64Array, references: Float64Array) -> BoolArray:
    """Return where `values` and `references` have the same sign and a ratio within SIMILARITY_FACTOR."""
    larger, smaller = np.maximum(abs(values), abs(references)), np.minimum(abs(values), abs(references))
    has_same_sign: BoolArray = np.sign(values) == np.sign(references)
    return has_same_sign & ~exceeds_by_factor(larger, smaller, SIMILARITY_FACTOR)


def compute_clipping_limits(values: Float64Array) -> tuple[float, ...]:
    """Return bounds one range beyond a feature's inliers, so that clipped `values` stay distinct, or () if all are."""
    distinct_values = np.unique(values)  # A single outlier value may fill many cells.
    max_count = min(max(3, len(distinct_values) // 100), len(distinct_values) // 2)  # Outliers must be a minority.
    inliers = distinct_values[~_find_gap_outliers(np.abs(distinct_values - np.median(values)), FEATURE_GAP, max_count)]
    if not 1 < len(inliers) < len(distinct_values):
        return ()
    return float(inliers[0] - np.ptp(inliers)), float(inliers[-1] + np.ptp(inliers))


def _get_max_outlier_count(value_count: int) -> int:
    return max(value_count // 50, min(3, value_count // 10))


def find_extreme_values(deviations: Float64Array) -> BoolArray:
    """Mark the `deviations` that exceed TARGET_GAP times all others: at most 3, or 2% up to MAX_OUTLIERS."""
    count = int(np.count_nonzero(deviations))  # In zero-inflated data, the few nonzero values are not outliers.
    return _find_gap_outliers(np.abs(deviations), TARGET_GAP, min(MAX_OUTLIERS, _get_max_outlier_count(count)))


def find_new_case_outliers(values: Float64Array, expected: Float64Array, tolerances: Float64Array) -> BoolArray:
    """Mark the `values` that are far from `expected`, both in multiples of `tolerances` and as a ratio."""
    return exceeds_by_factor(abs(values - expected), tolerances, TOLERANCE_FACTOR) & ~_are_similar(values, expected)


def find_target_outliers(
    parsed: Float64Array, is_label: Sequence[bool], values: Float64Array, find_neighbors: NeighborSearch
) -> BoolArray:
    """Mark the extreme `values`, and those of the wrong order of magnitude, unless their features explain them.

    `parsed` has shape (row_count, feature_count), and `is_label` marks its columns of category codes.
    """
    median, magnitudes = np.median(values), abs(values)
    is_extreme, is_mismatched = find_extreme_values(values - median), np.zeros(len(values), bool)
    if len(rows := np.flatnonzero(values)) >= MIN_RATIO_ROWS:
        logarithms, expected = np.log(magnitudes[rows]), np.zeros(len(values))
        fit = fit_additive_model(parsed[rows], is_label, logarithms)
        # Either fit may be right: a far feature value can explain the target, or be an error itself.
        expected[rows] = np.exp(logarithms.clip(np.minimum(*fit), np.maximum(*fit)))
        is_mismatched = _find_ratio_outliers(values, expected, find_neighbors)
        is_extreme &= ~_are_similar(values - median, np.sign(values) * expected - median) | (values == 0)
    is_outlier = is_extreme | is_mismatched
    if len(candidates := np.flatnonzero(is_outlier)):
        neighbors = find_neighbors(candidates, min(NEIGHBOR_COUNT, len(values) - 1))
        origins = np.where(is_extreme[candidates, None], median, 0)
        agrees = _are_similar(values[neighbors] - origins, values[candidates, None] - origins)
        is_explained = agrees[:, :2].all(1) | (agrees.mean(1) > 0.5) | _share_bin(parsed, is_label, candidates)
        is_outlier[candidates[is_explained]] = False
    return is_outlier


def _find_ratio_outliers(values: Float64Array, expected: Float64Array, find_neighbors: NeighborSearch) -> BoolArray:
    """Mark the nonzero `values` whose ratio to their `expected` magnitude, or to all neighbors, is far beyond usual."""
    rows, magnitudes = np.flatnonzero(values), abs(values)
    errors, log_ratios = abs(magnitudes - expected)[rows], np.log(magnitudes[rows]) - np.log(expected[rows])
    min_error = max(_get_usual_maximum(errors), np.ptp(np.quantile(magnitudes[rows], [0.25, 0.75])) / 4)
    is_candidate = (errors > min_error) & (abs(log_ratios) > np.log(SIMILARITY_FACTOR))
    candidates = rows[is_candidate][np.argsort(-abs(log_ratios[is_candidate]), kind="stable")[:MAX_CANDIDATES]]
    is_outlier = np.zeros(len(values), bool)
    if len(candidates):
        neighbor_magnitudes = magnitudes[find_neighbors(candidates, NEIGHBOR_COUNT)]
        upper = np.minimum(expected[candidates], neighbor_magnitudes.max(1))
        upper = np.where(upper > 0, upper, expected[candidates])
        lower = np.maximum(expected[candidates], neighbor_magnitudes.min(1))
        high_factor = _compute_factor(log_ratios, MIN_HIGH_RATIO)
        is_outlier[candidates] = exceeds_by_factor(magnitudes[candidates], upper, high_factor)
        if values.min() >= 0 or values.max() <= 0:  # A target that crosses 0 is often close to it.
            low_factor = _compute_factor(-log_ratios, MIN_LOW_RATIO)
            is_outlier[candidates] |= exceeds_by_factor(lower, magnitudes[candidates], low_factor)
    if is_outlier.sum() > _get_max_outlier_count(len(rows)):  # So many values are a part of the distribution.
        return np.zeros_like(is_outlier)
    return is_outlier


def _get_usual_maximum(numbers: Float64Array) -> float:
    return float(np.quantile(numbers, USUAL_QUANTILE, method="lower"))


def _compute_factor(log_ratios: Float64Array, minimum: float) -> float:
    """Return the ratio, at least `minimum`, that an outlier must exceed. It grows with the scatter of `log_ratios`."""
    usual_ratio = float(np.exp(min(100, _get_usual_maximum(log_ratios))))
    return max(minimum, RATIO_MARGIN * usual_ratio, usual_ratio**RATIO_EXPONENT)


def _share_bin(parsed: Float64Array, is_label: Sequence[bool], rows: IndexArray) -> BoolArray:
    """Mark those of `rows` that, in a group of MIN_GROUP_SIZE, are the majority of a bin of a column of `parsed`."""
    is_majority = np.zeros(len(rows), bool)
    for bins in map(assign_bins, parsed.T, is_label, strict=True):
        counts = np.bincount(bins[rows])[bins[rows]]
        is_majority |= (counts >= MIN_GROUP_SIZE) & (2 * counts > np.bincount(bins)[bins[rows]])
    return is_majority
