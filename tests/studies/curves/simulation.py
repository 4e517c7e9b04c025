"""Simulated learning curves with a known shape, for measuring the error rates of the shape tests."""

import numpy as np

from deltamodels._typing import Float64Array

# The default anchors for a table of about 1,500 rows and five folds.
ANCHORS = np.array([16.0, 23, 32, 46, 64, 91, 128, 182, 256, 363, 512, 725, 1024, 1187])
TEST_ROWS = 300
ANCHOR_CORRELATION = 0.7  # Consecutive anchors share most of their rows, so their sampling noise is correlated.


def sample_power_laws(rng: np.random.Generator, curve_count: int) -> Float64Array:
    """Sample true error rates that follow a power law, shape (curve_count, len(ANCHORS))."""
    floor, scale, exponent = rng.uniform((0.05, 0.1, 0.2), (0.4, 0.35, 1), (curve_count, 3)).T[:, :, None]
    return np.asarray(floor + scale * (ANCHORS / ANCHORS[0]) ** -exponent)


def sample_exponentials(rng: np.random.Generator, curve_count: int) -> Float64Array:
    """Sample true error rates that decay exponentially, shape (curve_count, len(ANCHORS))."""
    floor, scale, decay_length = rng.uniform((0.05, 0.1, 30), (0.4, 0.35, 300), (curve_count, 3)).T[:, :, None]
    return np.asarray(floor + scale * np.exp((ANCHORS[0] - ANCHORS) / decay_length))


def sample_constant_curves(rng: np.random.Generator, curve_count: int) -> Float64Array:
    """Sample constant error rates, shape (curve_count, len(ANCHORS)): the worst case for false positives."""
    return np.tile(rng.uniform(0.1, 0.5, (curve_count, 1)), len(ANCHORS))


def simulate_fold_errors(rng: np.random.Generator, true_errors: Float64Array, fold_count: int) -> Float64Array:
    """Add sampling noise to `true_errors`. The result has shape (curve_count, fold_count, len(ANCHORS)).

    The standard deviation falls from 0.05 to 0.01 along the anchors, and each error is a multiple of 1 / TEST_ROWS.
    """
    noise = rng.standard_normal((len(true_errors), fold_count, len(ANCHORS)))
    innovation_scale = (1 - ANCHOR_CORRELATION**2) ** 0.5
    for index in range(1, len(ANCHORS)):
        noise[..., index] = ANCHOR_CORRELATION * noise[..., index - 1] + innovation_scale * noise[..., index]
    fold_offsets = 0.02 * rng.standard_normal((len(true_errors), fold_count, 1))
    errors = true_errors[:, None] + fold_offsets + noise * np.geomspace(0.05, 0.01, len(ANCHORS))
    return np.asarray(np.clip(errors * TEST_ROWS, 0, TEST_ROWS).round() / TEST_ROWS)


def simulate_least_squares_errors(rng: np.random.Generator, curve_count: int, seed_count: int) -> Float64Array:
    """Return the five-fold MSE of linear fits to Gaussian tables, shape (curve_count, 5 × seed_count, len(ANCHORS)).

    Unlike simulated folds, these share rows. With d features the expected MSE is 1 + d / (n − d − 1), which is monotone
    and convex.
    """
    fold_count, feature_count, sizes = 5, 3, ANCHORS.astype(int)
    tables = rng.standard_normal((curve_count, fold_count * TEST_ROWS, feature_count + 1))
    errors = []
    for _ in range(seed_count):
        fold_indices = rng.permutation(fold_count * TEST_ROWS).reshape(fold_count, -1)
        for fold, test_indices in enumerate(fold_indices):
            train_rows = tables[:, rng.permutation(np.delete(fold_indices, fold, 0).ravel())]
            moments = np.stack([rows.mT @ rows for rows in np.split(train_rows, sizes, 1)[:-1]], 1).cumsum(1)
            weights = np.linalg.solve(moments[..., 1:, 1:], moments[..., 1:, :1])[..., 0]
            residuals = weights @ tables[:, test_indices, 1:].mT - tables[:, None, test_indices, 0]
            errors.append(np.square(residuals).mean(-1))
    return np.stack(errors, 1)
