"""Conformal prediction intervals, scaled by the estimated difficulty of each query."""

from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

import numpy as np

from deltamodels._typing import Float32Array, Float64Array

DIFFICULTY_SOURCE_COUNT = 10  # Difficulty is estimated from this many sources, regardless of the request's nte.


class DifficultyFeatures(NamedTuple):
    """The predictors of a query's absolute error, each of shape (query_count,)."""

    mean_adapted_value: Float64Array  # The mean adapted value of the nearest sources. Models heteroscedastic error.
    adapted_value_std: Float64Array
    nearest_distance: Float64Array  # The distance to the nearest source in the encoded space.


@dataclass(frozen=True)
class Calibration:
    """A difficulty model and its nonconformity scores. The field names are stored in METHOD.npz."""

    knots: Float64Array  # The breakpoints of a piecewise linear function of the mean adapted value.
    coefficients: Float64Array  # That function's value at each knot, then the slopes of the other two features.
    scores: Float32Array  # Held-out absolute error over difficulty, sorted, shape (max_nte, row_count), from nte 1.

    def estimate_difficulty(self, features: DifficultyFeatures) -> Float64Array:
        """Estimate the scale of each query's error from its `features`, shape (query_count,)."""
        difficulties: Float64Array = np.interp(features.mean_adapted_value, self.knots, self.coefficients[:-2])
        difficulties += self.coefficients[-2] * features.adapted_value_std
        difficulties += self.coefficients[-1] * features.nearest_distance
        return difficulties

    def find_unavailable_reason(self, nte: int, coverage: float) -> str | None:
        """Return the reason why no interval exists for `nte` and `coverage`, or None if one does."""
        max_nte, row_count = self.scores.shape
        if nte > max_nte:
            return f"the model was calibrated up to nte {max_nte}"
        if _compute_conformal_rank(row_count, coverage) > row_count:
            min_row_count = ceil(coverage / (1 - coverage) - 1e-9)
            return f"coverage {coverage:g} needs {min_row_count:,} held-out rows, but the model had {row_count:,}"
        return None

    def compute_half_widths(self, features: DifficultyFeatures, nte: int, coverage: float) -> Float64Array:
        """Compute the half-width, shape (query_count,), that gives `coverage` with `nte` sources and `features`."""
        rank = _compute_conformal_rank(self.scores.shape[1], coverage)
        return self.estimate_difficulty(features) * self.scores.item(max(nte, 1) - 1, rank - 1)


@dataclass(frozen=True)
class TemporalCalibration:
    """The calibration for dates after the last case, fitted by predicting the latest rows from earlier ones."""

    feature_index: int
    calibration: Calibration


def _compute_conformal_rank(row_count: int, coverage: float) -> int:
    return max(1, ceil(coverage * (row_count + 1) - 1e-9))  # A product that should be an integer may round above it.
