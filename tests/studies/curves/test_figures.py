"""The data, labels and limits of the figures, compared with NumPy reductions of synthetic errors."""

import numpy as np
import pyarrow as pa
import pytest
from scipy import stats

from deltamodels.studies.curves.extrapolation import Forecast
from deltamodels.studies.curves.results import RESULT_SCHEMA
from deltamodels.studies.curves.spec import CurveSpec
from tests.studies.figures import assert_band_equal, assert_line_equal, build_figures, get_legend_labels

ANCHORS = 2 ** np.arange(4, 12)
FORECAST_SIZES = np.array([2048, 4096, 20_480])
TRUE_FLOORS = np.array([0.3, 0.1])
# Axes: curve, fold, anchor.
TEST_ERRORS = TRUE_FLOORS[:, None, None] + 2 * ANCHORS**-0.5 + np.random.default_rng(0).normal(0, 0.002, (2, 5, 8))
TRAIN_FRACTION = 0.25


def build_curve_figures(test_errors):
    """Return the figures of a study in which the curve for k components has the errors `test_errors[k - 1]`."""
    cells = [
        {"learner": "linear_svm", "noise": 0.0, "binned_features": 0, "components": curve_index + 1, "seed": 1}
        | {"fold": fold, "anchor": ANCHORS[anchor_index], "metric": "rmse"}
        | {"test_error": error, "train_error": TRAIN_FRACTION * error}
        for (curve_index, fold, anchor_index), error in np.ndenumerate(test_errors)
    ]
    spec = CurveSpec(table="table.csv", target="y", components=range(1, len(test_errors) + 1))
    return build_figures(spec, pa.Table.from_pylist(cells, RESULT_SCHEMA))


@pytest.fixture(scope="module")
def figures():
    return build_curve_figures(TEST_ERRORS)


def test_curve_figure_shows_means_and_t_intervals(figures):
    for axes in figures["curves-1"].axes:
        for errors, line, band in zip(TEST_ERRORS, axes.lines, axes.collections, strict=True):
            assert_line_equal(line, ANCHORS, errors.mean(axis=0))
            assert_band_equal(band, ANCHORS, *stats.ttest_1samp(errors, 0).confidence_interval())
    assert get_legend_labels(figures["curves-1"]) == ["1 component", "2 components"]


def test_curve_figure_has_linear_semi_log_and_log_log_axes(figures):
    panels, means = figures["curves-1"].axes, TEST_ERRORS.mean(axis=1)
    scales = [(axes.get_xscale(), axes.get_yscale()) for axes in panels]
    assert scales == [("linear", "linear"), ("linear", "log"), ("log", "log")]
    assert [axes.get_ylabel() for axes in panels] == ["RMSE", "RMSE, log scale", "RMSE, log scale"]
    assert [axes.get_xlabel() for axes in panels] == ["training rows", "training rows", "training rows, log scale"]
    for axes in panels[1:]:
        assert axes.get_ylim() == pytest.approx((means.min() / 1.15, means.max() * 1.15))


def test_curve_figure_keeps_linear_y_axis_for_zero_error():
    errors = TEST_ERRORS.copy()
    errors[1, :, -1] = 0
    assert {axes.get_yscale() for axes in build_curve_figures(errors)["curves-1"].axes} == {"linear"}


def test_forecast_figure_shows_test_and_dotted_training_errors(figures):
    lines = figures["forecast-1"].axes[0].lines
    for means, test_line, train_line in zip(TEST_ERRORS.mean(axis=1), lines[::2], lines[1::2], strict=True):
        assert_line_equal(test_line, ANCHORS, means)
        assert_line_equal(train_line, ANCHORS, TRAIN_FRACTION * means)
        assert (train_line.get_linestyle(), train_line.get_color()) == (":", test_line.get_color())


@pytest.mark.parametrize("curve_index", [0, 1])
def test_forecast_figure_extrapolates_from_last_anchor(figures, curve_index):
    axes, errors = figures["forecast-1"].axes[1], TEST_ERRORS[curve_index]
    measured_line, forecast_line = axes.lines[2 * curve_index : 2 * curve_index + 2]
    assert_line_equal(measured_line, ANCHORS[-6:], errors.mean(axis=0)[-6:])
    sizes, forecasts = forecast_line.get_xydata().T
    np.testing.assert_array_equal(sizes, FORECAST_SIZES)
    assert forecasts[0] == pytest.approx(errors[:, -1].mean())
    assert forecasts == pytest.approx(TRUE_FLOORS[curve_index] + 2 * FORECAST_SIZES**-0.5, abs=0.005)
    band = Forecast.from_errors(ANCHORS, errors).predict_band(FORECAST_SIZES)
    assert_band_equal(axes.collections[curve_index], FORECAST_SIZES, band.lower, band.upper)


def test_figure_has_at_most_ten_curves():
    figures = build_curve_figures(np.repeat(TEST_ERRORS, 6, axis=0)[:, :, :3])
    assert len(get_legend_labels(figures["curves-1"])) == 10
    assert get_legend_labels(figures["curves-2"]) == ["11 components", "12 components"]
