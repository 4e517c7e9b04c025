"""The data, labels and limits of the figures, compared with NumPy reductions of a synthetic grid."""

from colorsys import rgb_to_hsv

import numpy as np
import pyarrow as pa
import pytest
from matplotlib.colors import to_rgb
from scipy import stats

from deltamodels.studies.factorial.planning import RESULT_SCHEMA
from deltamodels.studies.factorial.spec import FactorialSpec
from tests.studies.figures import assert_band_equal, assert_line_equal, build_figures, get_legend_labels

METHODS = ["base", "difference", "difference_context"]
TEST_SIZES = [0.2, 0.5, 0.8]
EPOCHS = [1, 5, 20, 50]
SPEC = FactorialSpec(table="rents.csv", target="rent", test_size=TEST_SIZES, epochs=EPOCHS, seeds=range(5))
NETWORK_R2 = np.random.default_rng(0).uniform(0.3, 0.9, (3, 3, 4, 5))  # Axes: method, test size, epochs, seed.
CONTROL_R2 = np.random.default_rng(1).uniform(0.3, 0.9, (3, 5))  # Axes: test size, seed.
STEPS_PER_EPOCH, SECONDS_PER_EPOCH, RETRIEVAL_SECONDS = 10, 0.25, 2.0


def build_cells(network_r2):
    """Return the cells of `SPEC`, with the scores in `network_r2` and `CONTROL_R2`."""
    rows = [
        {"method": METHODS[method_index], "test_size": TEST_SIZES[size_index], "epochs": EPOCHS[epochs_index]}
        | {"seed": seed, "restart": 0, "r2": r2}
        for (method_index, size_index, epochs_index, seed), r2 in np.ndenumerate(network_r2)
    ]
    rows += [
        {"method": "knn", "test_size": TEST_SIZES[size_index], "nte": 1, "seed": seed, "r2": r2}
        for (size_index, seed), r2 in np.ndenumerate(CONTROL_R2)
    ]
    for row in rows:
        epochs = row.get("epochs", 0)
        row |= {"steps": STEPS_PER_EPOCH * epochs, "fit_seconds": SECONDS_PER_EPOCH * epochs}
        row |= {"retrieval_seconds": RETRIEVAL_SECONDS, "test_rows": 9, "recurring_rows": 0, "nearly_recurring_rows": 0}
    return pa.Table.from_pylist(rows, RESULT_SCHEMA)


@pytest.fixture(scope="module")
def figures():
    return build_figures(SPEC, build_cells(NETWORK_R2))


def test_figure_1_shows_mean_and_range_by_test_size(figures):
    figure = figures["figure-1-test-size"]
    (axes,) = figure.axes
    *network_lines, control_line = axes.lines
    for r2, line, band in zip(NETWORK_R2, network_lines, axes.collections, strict=True):
        assert_line_equal(line, TEST_SIZES, r2.mean(axis=(1, 2)))
        assert_band_equal(band, TEST_SIZES, r2.min(axis=(1, 2)), r2.max(axis=(1, 2)))
    assert_line_equal(control_line, TEST_SIZES, CONTROL_R2.mean(axis=1))
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("test size", "R²")
    assert get_legend_labels(figure) == [*METHODS, "knn"]


def test_figure_2_shows_best_seed_mean_by_test_size(figures):
    *network_lines, control_line = figures["figure-2-best-by-test-size"].axes[0].lines
    for r2, line in zip(NETWORK_R2, network_lines, strict=True):
        assert_line_equal(line, TEST_SIZES, r2.mean(axis=2).max(axis=1))
    assert_line_equal(control_line, TEST_SIZES, CONTROL_R2.mean(axis=1))


def test_figure_3_shows_mean_and_range_by_epochs(figures):
    (axes,) = figures["figure-3-epochs"].axes
    for r2, line, band in zip(NETWORK_R2, axes.lines, axes.collections, strict=True):
        assert_line_equal(line, EPOCHS, r2.mean(axis=(0, 2)))
        assert_band_equal(band, EPOCHS, r2.min(axis=(0, 2)), r2.max(axis=(0, 2)))
    assert axes.get_xlabel() == "epochs"


def test_figure_4_shows_best_seed_mean_by_epochs_and_horizontal_control(figures):
    *network_lines, control_line = figures["figure-4-best-by-epochs"].axes[0].lines
    for r2, line in zip(NETWORK_R2, network_lines, strict=True):
        assert_line_equal(line, EPOCHS, r2.mean(axis=2).max(axis=0))
    assert control_line.get_ydata() == pytest.approx([CONTROL_R2.mean(axis=1).max()] * 2)


def test_work_figure_shows_running_maximum_at_default_test_size(figures):
    budgets = STEPS_PER_EPOCH * np.array(EPOCHS), SECONDS_PER_EPOCH * np.array(EPOCHS) + RETRIEVAL_SECONDS
    for axes, budget in zip(figures["work"].axes, budgets, strict=True):
        *network_lines, control_line = axes.lines
        for r2, line in zip(NETWORK_R2, network_lines, strict=True):
            assert_line_equal(line, budget, np.maximum.accumulate(r2[0].mean(axis=1)))
        assert control_line.get_ydata() == pytest.approx([CONTROL_R2[0].mean()] * 2)
        assert axes.get_xscale() == "log"


def test_interval_figure_shows_t_intervals_for_best_and_maximum_epochs(figures):
    r2 = NETWORK_R2[1]
    best_r2, max_epochs_r2 = r2[range(len(TEST_SIZES)), r2.mean(axis=2).argmax(axis=1)], r2[:, -1]
    for axes, samples in zip(figures["intervals"].axes, (best_r2, max_epochs_r2), strict=True):
        assert axes.lines[1].get_label() == "difference"
        assert_line_equal(axes.lines[1], TEST_SIZES, samples.mean(axis=1))
        assert_band_equal(axes.collections[1], TEST_SIZES, *stats.ttest_1samp(samples, 0, axis=1).confidence_interval())


def test_methods_are_blue_red_and_yellow_as_in_paper(figures):
    lines = figures["figure-2-best-by-test-size"].axes[0].lines
    hues = {line.get_label(): 360 * rgb_to_hsv(*to_rgb(line.get_color()))[0] for line in lines[:3]}
    assert hues == pytest.approx({"base": 240, "difference": 0, "difference_context": 60}, abs=20)
    assert len({line.get_marker() for line in lines}) == 4


@pytest.mark.parametrize(("later_r2", "expected_bottom"), [(0.5, 0), (-2, -2.1)])
def test_y_axis_clips_negative_r2_but_shows_each_line_maximum(later_r2, expected_bottom):
    network_r2 = NETWORK_R2.copy()
    network_r2[0, :, 0], network_r2[0, :, 1:] = -25, later_r2
    bottom, top = build_figures(SPEC, build_cells(network_r2))["figure-3-epochs"].axes[0].get_ylim()
    assert bottom == pytest.approx(expected_bottom)
    assert network_r2.max() < top < 1.1
