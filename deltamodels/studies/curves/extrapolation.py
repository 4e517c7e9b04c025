"""Parametric models of a learning curve, and forecasts of the error at larger training sizes.

Each model is floor + scale × basis(n), with floor and scale at least 0. Only the basis is nonlinear, so it is searched
on a fine grid and the rest is solved exactly. This needs no initial values, always converges, and fits thousands of
curves in a few matrix products.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from deltamodels._typing import Float64Array, IndexArray

EXPONENTS = np.geomspace(0.02, 4, 160)
MIN_FORECAST_ANCHORS = 5  # One more than the parameters of mmf4.
COVERAGE = 0.9
MAX_SIZE_MULTIPLE = 1000  # An error that needs more than this multiple of the last anchor is "not reachable".
SAMPLE_COUNT = 300
WEIGHT_EXPONENT_RANGE = (0.5, 2.5)

# Maps (fitted anchors, sizes) to bases of shape (basis_count, len(sizes)). Each basis decreases from 1 toward 0.
BasisFunction = Callable[[Float64Array, Float64Array], Float64Array]


def compute_power_law_bases(anchors: Float64Array, sizes: Float64Array) -> Float64Array:
    """Evaluate the bases of pow3, a + b × n^−c, at `sizes`. Each is 1 at `anchors[0]`."""
    return np.asarray((sizes / anchors[0]) ** -EXPONENTS[:, None])


def compute_exponential_bases(anchors: Float64Array, sizes: Float64Array) -> Float64Array:
    """Evaluate the bases of exp3, a + b × e^(−cn), at `sizes`. The range of c follows from that of `anchors`."""
    rates = np.geomspace(0.05 / anchors[-1], 5 / anchors[0], len(EXPONENTS))
    return np.asarray(np.exp(-rates[:, None] * (sizes - anchors[0])))


def _compute_sigmoid_bases(anchors: Float64Array, sizes: Float64Array) -> Float64Array:
    """Evaluate the bases of mmf4, a + b / (1 + (n / m)^d): a power law after a plateau that m controls."""
    midpoints, exponents = np.meshgrid(np.geomspace(anchors[0] / 100, anchors[-1], 16), np.geomspace(0.1, 2, 40))
    midpoints, exponents = midpoints.reshape(-1, 1), exponents.reshape(-1, 1)
    return np.asarray((1 + (anchors[0] / midpoints) ** exponents) / (1 + (sizes / midpoints) ** exponents))


class CurveFit(NamedTuple):
    """A model fitted to a batch of curves. The last four fields have the batch's shape, and `mse` is weighted."""

    compute_bases: BasisFunction
    anchors: Float64Array
    basis_index: IndexArray
    floor: Float64Array
    scale: Float64Array
    mse: Float64Array

    def predict_errors(self, sizes: Float64Array) -> Float64Array:
        """Return the errors at the training `sizes`, shape (..., len(sizes))."""
        return self.floor[..., None] + self.scale[..., None] * self.compute_bases(self.anchors, sizes)[self.basis_index]


def fit_curves(model: BasisFunction, anchors: Float64Array, errors: Float64Array, weights: Float64Array) -> CurveFit:
    """Fit `model` to `errors`, shape (..., len(anchors)), by least squares. Each curve's `weights` sum to 1."""
    bases = model(anchors, anchors).T
    mean_basis, mean_square = weights @ bases, weights @ bases**2
    mean_error = np.vecdot(weights, errors)[..., None]
    centered = errors - mean_error
    variance, covariance = np.maximum(mean_square - mean_basis**2, 1e-300), (weights * centered) @ bases
    scale = np.maximum(covariance, 0) / variance
    zero_floor_scale = np.maximum(covariance + mean_error * mean_basis, 0) / mean_square
    scale = np.where(scale * mean_basis > mean_error, zero_floor_scale, scale)
    floor = np.maximum(mean_error - scale * mean_basis, 0)
    # The MSE minus the variance of `errors`, which is the same for every basis.
    loss = scale * (scale * variance - 2 * covariance) + (floor + scale * mean_basis - mean_error) ** 2
    best_index = loss.argmin(-1)
    floor, scale, loss = (np.take_along_axis(grid, best_index[..., None], -1)[..., 0] for grid in (floor, scale, loss))
    mse = np.maximum(loss + np.vecdot(weights, centered**2), 0)
    return CurveFit(model, anchors, best_index, floor, scale, mse)


class Band(NamedTuple):
    """A forecast with its `COVERAGE` interval."""

    lower: Float64Array
    expected: Float64Array
    upper: Float64Array


@dataclass(frozen=True)
class Forecast:
    """An ensemble of mmf4 fits: to the mean curve, for the expected error, and to perturbed curves, for the band."""

    anchors: Float64Array
    means: Float64Array
    fits: CurveFit  # Batch shape (2, SAMPLE_COUNT): the fits to the mean curve, then those to the perturbed curves.
    offsets: Float64Array  # Shift each fit to its curve's last error, so that it forecasts only the change from there.

    @classmethod
    def from_errors(cls, anchors: Float64Array, errors: Float64Array) -> Self:
        """Fit the ensemble to `errors`, shape (fold_count, len(anchors)), with at least two folds."""
        rng, fold_count, means = np.random.default_rng(0), len(errors), errors.mean(0)
        # Sample a multivariate Student's t around the mean curve, with the folds' covariance between anchors.
        perturbations = rng.standard_normal((SAMPLE_COUNT, fold_count)) @ (errors - means)
        perturbations /= np.sqrt(fold_count * rng.chisquare(fold_count - 1, (SAMPLE_COUNT, 1)))
        curves = np.maximum(means + np.stack([np.zeros_like(perturbations), perturbations]), 0)
        # How predictive the early anchors are is unknown, so each sample downweights them by a different amount.
        weights = (anchors / anchors[-1]) ** rng.uniform(*WEIGHT_EXPONENT_RANGE, (SAMPLE_COUNT, 1))
        weights *= rng.exponential(size=weights.shape)
        fits = fit_curves(_compute_sigmoid_bases, anchors, curves, weights / weights.sum(1, keepdims=True))
        return cls(anchors, means, fits, curves[..., -1:] - fits.predict_errors(anchors[-1:]))

    def predict_band(self, sizes: Float64Array) -> Band:
        """Forecast the error at the training `sizes`. Each array of the result has the shape of `sizes`."""
        mean_forecasts, perturbed_forecasts = np.maximum(self.fits.predict_errors(sizes) + self.offsets, 0)
        expected = np.median(mean_forecasts, axis=0)
        lower, upper = np.quantile(perturbed_forecasts, [(1 - COVERAGE) / 2, (1 + COVERAGE) / 2], axis=0)
        return Band(np.minimum(lower, expected), expected, np.maximum(upper, expected))

    def estimate_required_rows(self, target_error: float) -> dict[str, Any]:
        """Return the sizes at which the forecast ("rows") and its bounds reach `target_error`. None means never."""
        if self.means[-1] <= target_error:
            above_indices = np.flatnonzero(self.means > target_error)
            anchor = int(self.anchors[above_indices[-1] + 1 if len(above_indices) else 0])
            return {"error": target_error, "verdict": "reached", "rows": anchor, "fewest": None, "most": None}
        sizes = np.ceil(self.anchors[-1] * np.geomspace(1, MAX_SIZE_MULTIPLE, 700)[1:])
        min_rows, expected_rows, max_rows = (
            int(sizes[errors <= target_error][0]) if errors[-1] <= target_error else None
            for errors in self.predict_band(sizes)
        )
        verdict = "reachable" if expected_rows else "not reachable"
        return {"error": target_error, "verdict": verdict, "rows": expected_rows, "fewest": min_rows, "most": max_rows}


def run_backtest(anchors: Float64Array, errors: Float64Array) -> dict[str, Any] | None:
    """Score a forecast of the last two `anchors` from the earlier `errors`, and a baseline that repeats the last."""
    if len(anchors) < MIN_FORECAST_ANCHORS + 2:
        return None
    band, means = Forecast.from_errors(anchors[:-2], errors[:, :-2]).predict_band(anchors[-2:]), errors.mean(0)
    return {
        "forecast_miss": float(np.abs(band.expected - means[-2:]).mean()),
        "last_value_miss": float(np.abs(means[-3] - means[-2:]).mean()),
        "anchors_in_band": int(((band.lower <= means[-2:]) & (means[-2:] <= band.upper)).sum()),
    }
