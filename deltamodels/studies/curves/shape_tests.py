"""Significance tests of a curve's shape: one-sided paired t-tests across folds, with Bonferroni correction.

`errors`, `first` and `second` have shape (..., fold_count, anchor_count), so that one call tests a batch of curves.
`resolution` is the smallest possible change of an error. Every public function returns corrected p-values.
"""

from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy.special import stdtr

from deltamodels._typing import Float64Array, IndexArray
from deltamodels.studies.curves.extrapolation import (
    CurveFit,
    compute_exponential_bases,
    compute_power_law_bases,
    fit_curves,
)

ALPHA = 0.05
RELATIVE_TOLERANCE = 1e-6  # Model inputs are float32, so smaller differences between errors are rounding.


class Violation(NamedTuple):
    """The most significant violation in each curve. `anchor_indices` has shape (..., 2) or (..., 3)."""

    p_value: Float64Array
    anchor_indices: IndexArray
    effect_size: Float64Array


class DecayComparison(NamedTuple):
    """The p-value of each model against the null hypothesis that the other one fits at least as well."""

    p_exponential: Float64Array
    p_power_law: Float64Array


def _compute_min_std(errors: Float64Array, resolution: float) -> Float64Array:
    """Bound the standard deviation from below, because discrete errors can differ equally in all folds by chance."""
    return np.asarray(np.maximum(resolution / 2, RELATIVE_TOLERANCE * np.abs(errors).max(axis=(-2, -1)))[..., None])


def _compute_p_positive(means: Float64Array, std: Float64Array, fold_count: int, min_std: Float64Array) -> Float64Array:
    """Return the uncorrected p-values of `means` against the null hypothesis that they are at most zero."""
    t_statistics = means * fold_count**0.5 / np.maximum(np.maximum(std, min_std), 1e-150)
    return np.asarray(stdtr(fold_count - 1, -t_statistics))


def _test_contrasts(
    errors: Float64Array, contrasts: Float64Array, resolution: float
) -> tuple[Float64Array, Float64Array]:
    """Return the mean and uncorrected p-value of each row of `contrasts`, which holds one weight per anchor."""
    fold_count, means = errors.shape[-2], errors.mean(-2)
    centered = errors - means[..., None, :]
    covariance = centered.mT @ centered / (fold_count - 1)
    std = np.sqrt(np.maximum(np.vecdot(contrasts @ covariance, contrasts), 0))
    effects = means @ contrasts.T
    return effects, _compute_p_positive(effects, std, fold_count, _compute_min_std(errors, resolution))


def _test_increases(errors: Float64Array, pairs: IndexArray, resolution: float) -> tuple[Float64Array, Float64Array]:
    """Test whether the error is greater at the second anchor index of each of `pairs` than at the first."""
    identity = np.eye(errors.shape[-1])
    return _test_contrasts(errors, identity[pairs[:, 1]] - identity[pairs[:, 0]], resolution)


def _select_violation(effects: Float64Array, p_values: Float64Array, indices: IndexArray, test_count: int) -> Violation:
    best_index = p_values.argmin(-1)
    effect_size = np.take_along_axis(effects, best_index[..., None], -1)[..., 0]
    return Violation(np.minimum(p_values.min(-1) * test_count, 1), indices[best_index], effect_size)


def _list_index_combinations(anchors: Float64Array, size: int) -> IndexArray:
    return np.array(list(combinations(range(len(anchors)), size)))


def detect_non_monotonicity(anchors: Float64Array, errors: Float64Array, resolution: float = 0) -> Violation:
    """Test whether `errors` is greater at one of `anchors` than at an earlier one."""
    pairs = _list_index_combinations(anchors, 2)
    return _select_violation(*_test_increases(errors, pairs, resolution), pairs, len(pairs))


def detect_dipping(anchors: Float64Array, errors: Float64Array, resolution: float = 0) -> Violation:
    """Test whether `errors` is greater at the last of `anchors` than at an earlier one."""
    pairs = np.array([(index, len(anchors) - 1) for index in range(len(anchors) - 1)])
    return _select_violation(*_test_increases(errors, pairs, resolution), pairs, len(pairs))


def detect_non_convexity(anchors: Float64Array, errors: Float64Array, resolution: float = 0) -> Violation:
    """Test whether `errors` at one of `anchors` is above the linear interpolation of an earlier and a later one."""
    triples, identity = _list_index_combinations(anchors, 3), np.eye(len(anchors))
    left, middle, right = triples.T
    fraction = ((anchors[middle] - anchors[left]) / (anchors[right] - anchors[left]))[:, None]
    contrasts = identity[middle] - (1 - fraction) * identity[left] - fraction * identity[right]
    return _select_violation(*_test_contrasts(errors, contrasts, resolution), triples, len(triples))


def detect_peaking(anchors: Float64Array, errors: Float64Array, resolution: float = 0) -> Violation:
    """Test whether `errors` increases significantly up to one of `anchors`, and decreases significantly after it."""
    triples = _list_index_combinations(anchors, 3)
    increases, p_increase = _test_increases(errors, triples[:, [0, 1]], resolution)
    decreases, p_decrease = _test_increases(errors, triples[:, [2, 1]], resolution)
    # A false peak needs a false positive on a side that has no true effect, so only the larger side's tests count.
    test_count = sum(max(middle, len(anchors) - 1 - middle) for middle in range(1, len(anchors) - 1))
    return _select_violation(np.minimum(increases, decreases), np.maximum(p_increase, p_decrease), triples, test_count)


# The test function and minimum anchor count for each key of a curve's "shape" in summary.json.
VIOLATIONS = {
    "not_monotone": (detect_non_monotonicity, 2),
    "not_convex": (detect_non_convexity, 3),
    "peaking": (detect_peaking, 3),
    "dipping": (detect_dipping, 2),
}


def compute_p_greater(
    first: Float64Array, second: Float64Array, resolution: float, test_count: int = 0
) -> Float64Array:
    """Test `first` > `second` at each anchor, corrected for `test_count` tests or, by default, for all anchors."""
    differences, (fold_count, anchor_count) = first - second, first.shape[-2:]
    min_std = _compute_min_std(first, resolution)
    p_values = _compute_p_positive(differences.mean(-2), differences.std(-2, ddof=1), fold_count, min_std)
    return np.asarray(np.minimum(p_values * (test_count or anchor_count), 1))


def compare_curves(first: Float64Array, second: Float64Array, resolution: float = 0) -> Float64Array:
    """Test `first` < `second` at each anchor. The test is two-sided, because either could have been the lower."""
    return compute_p_greater(second, first, resolution, 2 * first.shape[-1])


def detect_crossing(first: Float64Array, second: Float64Array, resolution: float = 0) -> Float64Array:
    """Test whether each of `first` and `second` is greater somewhere. Both must hold, so each test is one-sided."""
    p_first_greater = compute_p_greater(first, second, resolution).min(-1)
    return np.asarray(np.maximum(p_first_greater, compute_p_greater(second, first, resolution).min(-1)))


def compare_with_best(errors: Float64Array, resolution: float = 0) -> tuple[IndexArray, Float64Array]:
    """Return each anchor's best level, and the p-values that a level is worse, shape (..., level_count, anchor_count).

    `errors` has shape (..., level_count, fold_count, anchor_count). The best level is selected on the same errors, so
    the correction counts every ordered pair of levels.
    """
    level_count, best_indices = errors.shape[-3], errors.mean(-2).argmin(-2)
    best_errors = np.take_along_axis(errors, best_indices[..., None, None, :], -3)
    return best_indices, compute_p_greater(errors, best_errors, resolution, level_count * (level_count - 1))


def fit_decay_models(anchors: Float64Array, means: Float64Array) -> list[CurveFit]:
    """Fit a power law and an exponential to `means`, weighted by `anchors`, because small anchors are noisy."""
    models = compute_power_law_bases, compute_exponential_bases
    return [fit_curves(model, anchors, means, anchors / anchors.sum()) for model in models]


def compare_decay_models(anchors: Float64Array, errors: Float64Array) -> DecayComparison:
    """Fit both models to the mean of `errors`, and compare their squared residuals per fold, as Vuong's test does.

    The test is two-sided. A separate fit per fold would favor the model that overfits noise more easily.
    """
    fits = fit_decay_models(anchors, errors.mean(-2))
    power_law, exponential = (fit.predict_errors(anchors)[..., None, :] for fit in fits)
    differences = ((errors - power_law) ** 2 - (errors - exponential) ** 2) @ (anchors / anchors.sum())
    min_std = _compute_min_std(errors, 0)[..., 0] ** 2
    p_value = _compute_p_positive(differences.mean(-1), differences.std(-1, ddof=1), differences.shape[-1], min_std)
    return DecayComparison(np.minimum(2 * p_value, 1), np.minimum(2 * (1 - p_value), 1))
