"""Shape tests and forecasts, on simulated curves with known true errors."""

import numpy as np
import pyarrow as pa
import pytest
from scipy.optimize import curve_fit
from scipy.stats import ttest_rel

from deltamodels.studies.curves import shape_tests
from deltamodels.studies.curves.analysis import summarize_cells
from deltamodels.studies.curves.extrapolation import Forecast, compute_power_law_bases, fit_curves, run_backtest
from deltamodels.studies.curves.results import RESULT_SCHEMA
from deltamodels.studies.curves.spec import CurveSpec
from tests.studies.curves import simulation
from tests.studies.curves.simulation import ANCHORS, TEST_ROWS

POWER_LAW = 0.1 + 2 * ANCHORS**-0.5
DEFAULT_CELL = {"learner": "linear_svm", "noise": 0.0, "binned_features": 0, "seed": 1}
DEFAULT_CELL |= {"metric": "rmse", "test_rows": 9, "train_error": 0.0}


def simulate_folds(true_errors, std=0.002, seed=0):
    """Return ten folds of `true_errors` with independent Gaussian noise, shape (10, len(true_errors))."""
    return true_errors + np.random.default_rng(seed).normal(0, std, (10, len(true_errors)))


def summarize_curves(true_curves, **spec_fields):
    """Return the findings of a study in which the curve for k components has the true errors `true_curves[k - 1]`."""
    cells = [
        DEFAULT_CELL | {"components": index + 1, "fold": fold, "anchor": int(anchor), "test_error": error}
        for index, true_errors in enumerate(true_curves)
        for fold, errors in enumerate(simulate_folds(true_errors, seed=index))
        for anchor, error in zip(ANCHORS, errors, strict=True)
    ]
    spec = CurveSpec(table="table.csv", target="y", components=range(1, len(true_curves) + 1), **spec_fields)
    return summarize_cells(spec, pa.Table.from_pylist(cells, RESULT_SCHEMA))


def test_p_values_match_scipy_with_bonferroni_correction():
    errors = simulate_folds(np.array([0.3, 0.2, 0.22, 0.1]), 0.01)
    p_increase = ttest_rel(errors[:, 2], errors[:, 1], alternative="greater").pvalue
    assert shape_tests.detect_non_monotonicity(ANCHORS[:4], errors).p_value == pytest.approx(6 * p_increase)
    assert shape_tests.detect_dipping(ANCHORS[:3], errors[:, :3]).p_value == pytest.approx(2 * p_increase)
    p_concave = ttest_rel(errors[:, 2], 0.75 * errors[:, 1] + 0.25 * errors[:, 3], alternative="greater").pvalue
    assert shape_tests.detect_non_convexity(np.array([10.0, 20, 50]), errors[:, 1:]).p_value == pytest.approx(p_concave)


@pytest.mark.parametrize("fold_count", [5, 25])
@pytest.mark.parametrize("sample_curves", [simulation.sample_power_laws, simulation.sample_constant_curves])
def test_false_positive_rate_is_at_most_5_percent(sample_curves, fold_count):
    rng, resolution = np.random.default_rng(0), 1 / TEST_ROWS
    true_errors = sample_curves(rng, 1000)
    first, second, third = (simulation.simulate_fold_errors(rng, true_errors, fold_count) for _ in range(3))
    p_values = {
        name: detect(ANCHORS, first, resolution).p_value for name, (detect, _) in shape_tests.VIOLATIONS.items()
    }
    p_values["crossing"] = shape_tests.detect_crossing(first, second, resolution)
    p_values["either_better"] = np.minimum(
        shape_tests.compare_curves(first, second, resolution), shape_tests.compare_curves(second, first, resolution)
    ).min(-1)
    p_values["exponential"] = shape_tests.compare_decay_models(ANCHORS, first).p_exponential
    p_values["best"] = shape_tests.compare_with_best(np.stack([first, second, third], 1), resolution)[1].min(1)
    rates = {name: np.mean(values < 0.05) for name, values in p_values.items()}
    assert max(rates.values()) <= 0.05, rates


@pytest.mark.parametrize(
    ("true_errors", "expected"),
    [
        (POWER_LAW, set()),
        (POWER_LAW + 0.15 * (ANCHORS == 128), {"not_monotone", "not_convex", "peaking"}),
        (POWER_LAW + ANCHORS * 4e-4, {"not_monotone", "dipping"}),
        (np.where(ANCHORS < 100, 0.5, 0.2), {"not_convex"}),
    ],
)
def test_shape_tests_distinguish_violations(true_errors, expected):
    violations = summarize_curves([true_errors])["curves"][0]["shape"]
    assert {name for name, violation in violations.items() if violation["significant"]} == expected
    if "peaking" in expected:
        assert violations["peaking"]["anchors"][1] == 128


def test_one_extra_misclassification_per_fold_is_not_significant():
    errors = np.full((5, len(ANCHORS)), 0.2) + (ANCHORS == 64) / 100
    assert shape_tests.detect_non_monotonicity(ANCHORS, errors, resolution=1 / 100).p_value > 0.05
    assert shape_tests.detect_non_monotonicity(ANCHORS, np.zeros((5, len(ANCHORS)))).p_value == 1


def test_decay_test_distinguishes_power_law_from_exponential():
    power_law, exponential = summarize_curves([POWER_LAW, 0.1 + 0.5 * np.exp(-ANCHORS / 80)])["curves"]
    assert (power_law["decay"]["better"], exponential["decay"]["better"]) == ("power law", "exponential")
    assert power_law["decay"]["power_law"]["exponent"] == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize("true_errors", [POWER_LAW, 0.9 - 0.1 * np.log(ANCHORS)])
def test_fit_curves_matches_scipy_bounded_least_squares(true_errors):
    errors, weights = simulate_folds(true_errors, 0.01)[0], np.full(len(ANCHORS), 1 / len(ANCHORS))

    def evaluate_power_law(size, floor, scale, exponent):
        return floor + scale * size**-exponent

    parameters, _ = curve_fit(evaluate_power_law, ANCHORS, errors, (0.1, 2, 0.5), bounds=(0, np.inf))
    expected_mse = np.mean((evaluate_power_law(ANCHORS, *parameters) - errors) ** 2)
    assert fit_curves(compute_power_law_bases, ANCHORS, errors, weights).mse == pytest.approx(expected_mse, rel=0.05)


def test_crossing_is_located_and_changes_best_components():
    summary = summarize_curves([0.2 + ANCHORS**-0.5, POWER_LAW, POWER_LAW + 0.1, POWER_LAW])
    crossings = {(pair["first"], pair["second"]): pair["crossings"] for pair in summary["comparisons"]}
    (crossing,) = crossings["1 component", "2 components"]
    assert crossing["rows"] == pytest.approx(100, rel=0.05)
    assert crossing["better_after"] == "2 components"
    assert crossings["2 components", "3 components"] == crossings["2 components", "4 components"] == []
    first_anchor, *_, last_anchor = summary["best_components"][0]["anchors"]
    assert (first_anchor["best"], first_anchor["as_good"]) == (1, [])
    assert {last_anchor["best"], *last_anchor["as_good"]} == {2, 4}


def test_forecast_extrapolates_power_law():
    forecast = summarize_curves([POWER_LAW], wanted_error=[0.21, 0.14, 0.05])["curves"][0]["extrapolation"]
    for point, row_count in zip(forecast["expected"], (2374, 11870), strict=True):
        assert point["rows"] == row_count
        assert point["lower"] < 0.1 + 2 * row_count**-0.5 < point["upper"] < point["lower"] + 0.04
    reached, reachable, unreachable = forecast["rows_needed"]
    assert (reached["verdict"], reached["rows"]) == ("reached", 363)
    assert reachable["fewest"] < 2500 < reachable["most"]
    assert reachable["rows"] == pytest.approx(2500, rel=0.2)
    assert (unreachable["verdict"], unreachable["rows"]) == ("not reachable", None)


def test_forecast_of_constant_curve_is_constant():
    forecast = Forecast.from_errors(ANCHORS, simulate_folds(np.full(len(ANCHORS), 0.3)))
    assert forecast.predict_band(np.array([1e4])).expected == pytest.approx(0.3, abs=0.003)
    assert forecast.estimate_required_rows(0.27)["verdict"] == "not reachable"


def test_backtest_holds_out_last_two_anchors():
    errors = simulate_folds(POWER_LAW)
    backtest = run_backtest(ANCHORS, errors)
    assert backtest["forecast_miss"] < backtest["last_value_miss"] / 3
    errors[:, -2:] += 1
    assert run_backtest(ANCHORS, errors)["forecast_miss"] == pytest.approx(1, abs=0.01)
