"""Conformal prediction intervals."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from deltamodels.datasets import EXAMPLE_CAR
from deltamodels.prediction.adaptation import build_knn_baseline
from deltamodels.prediction.frames import explain_rows
from deltamodels.prediction.intervals import Calibration, DifficultyFeatures
from deltamodels.training.evaluation import calibrate_intervals
from tests.support.training_sets import build_training_set


def build_calibration(row_count):
    """Build a calibration with a constant difficulty of 2 and the scores 1 to `row_count`."""
    return Calibration(np.zeros(1), np.array([2.0, 0, 0]), np.arange(1, row_count + 1, dtype=np.float32)[None])


@pytest.mark.parametrize(("coverage", "min_row_count"), [(0.9, 9), (0.95, 19), (0.99, 99)])
def test_calibration_uses_largest_score_at_min_row_count(coverage, min_row_count):
    calibration, features = build_calibration(min_row_count), DifficultyFeatures(*np.ones((3, 1)))

    assert calibration.find_unavailable_reason(1, coverage) is None
    assert calibration.compute_half_widths(features, 1, coverage) == [2 * min_row_count]
    assert str(min_row_count) in build_calibration(min_row_count - 1).find_unavailable_reason(1, coverage).split()


@pytest.mark.parametrize(("nte", "coverage"), [(1, 0.9), (20, 0.9), (5, 0.6)])
def test_intervals_reach_coverage_under_heteroscedastic_noise(tmp_path, nte, coverage):
    rng = np.random.default_rng(0)
    x = rng.uniform(0.2, 10, 9000)
    frame = pd.DataFrame({"x": x, "y": x * rng.lognormal(0, 0.3, 9000)})
    training_set, knn = build_training_set(tmp_path, frame[:2000]), build_knn_baseline(10)
    uncalibrated_predictor = training_set.build_predictor({"knn": knn})
    calibration = calibrate_intervals(uncalibrated_predictor, x[2000:5000, None], frame.y[2000:5000].to_numpy())
    predictor = training_set.build_predictor({"knn": replace(knn, calibration=calibration)})
    test_rows = frame[5000:].sort_values("x")

    predictions = explain_rows(predictor, test_rows, {"nte": nte, "coverage": coverage, "explain": "none"})

    intervals = pd.DataFrame([prediction["interval"] for prediction in predictions], test_rows.index)
    is_covered = test_rows.y.between(intervals.lower, intervals.upper)
    assert is_covered.mean() == pytest.approx(coverage, abs=0.03)
    assert min(is_covered[:800].mean(), is_covered[-800:].mean()) > coverage - 0.07
    assert intervals.lower.min() >= 0


def test_unseen_category_gets_no_interval(model):
    (prediction,) = model.explain(EXAMPLE_CAR | {"fuel": "Steam"})

    assert prediction["interval"] is None
    assert prediction["warning_codes"] == ["unseen_category", "no_interval"]


def test_unreachable_coverage_warning_names_required_row_count(model):
    (prediction,) = model.explain(EXAMPLE_CAR, coverage=0.999)

    assert prediction["interval"] is None
    assert prediction["warning_codes"] == ["no_interval"]
    assert "999" in prediction["warnings"][0].split()
