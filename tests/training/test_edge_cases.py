"""Training on constant columns, extreme magnitudes and unbalanced splits."""

import numpy as np
import pytest

from deltamodels.errors import InputError
from deltamodels.prediction.frames import predict_rows
from deltamodels.storage.filesystem import Home
from deltamodels.training.data_checks import check_data_quality
from deltamodels.training.evaluation import compute_score
from deltamodels.training.options import TrainOptions
from deltamodels.training.pipeline import hold_out_rows, train_version
from deltamodels.training.splits import Split
from tests.support.errors import raises_code
from tests.support.training_sets import build_predictor, build_training_set

X = np.arange(40.0) ** 1.5


def sum_inputs(inputs):
    """Stand in for a network whose output depends on every input."""
    return inputs.sum(1, keepdims=True)


@pytest.mark.parametrize("tax", [[0] * 40, [7] + [None] * 39])
def test_prediction_ignores_constant_column(tmp_path, tax):
    dataset = build_training_set(tmp_path, {"x": X, "tax": tax, "y": X})
    predictor = build_predictor(dataset, "difference", sum_inputs, 3)

    expected, actual = predict_rows(predictor, [{"x": 5, "tax": tax[0]}, {"x": 5, "tax": 20_000}], {})

    assert actual == expected


@pytest.mark.parametrize("outliers", [[1e200], [-1e299, 1e299], [9.97e36] * 10])
def test_feature_outliers_preserve_nearest_neighbor(tmp_path, outliers):
    dataset = build_training_set(tmp_path, {"x": [*X, *outliers], "y": [*X, *[-1] * len(outliers)]})
    predictor = build_predictor(dataset, "difference", lambda differences: 0 * differences, 1)

    predictions = predict_rows(predictor, [{"x": x + 0.1} for x in X], {})

    assert predictions == pytest.approx(X)


def test_encoding_keeps_frequent_large_values_distinct(tmp_path):
    budgets = [0] * 20 + [1] + [50_000, 100_000, 200_000] * 4
    dataset = build_training_set(tmp_path, {"x": budgets, "y": budgets})

    assert len(np.unique(dataset.space.states)) == 5


def test_constant_target_is_predicted_exactly_and_has_no_r2(tmp_path):
    dataset = build_training_set(tmp_path, {"x": X, "y": 0.001})

    predictions = predict_rows(build_predictor(dataset, "difference", sum_inputs, 3), [{"x": 300}] * 12, {})

    assert predictions == pytest.approx(0.001)
    assert compute_score(dataset.values[:12], predictions).r2 is None
    assert next(check_data_quality(dataset)).code == "constant_target"


@pytest.mark.parametrize("unit", [1e-200, 1, 1e99])
def test_compute_score_scales_with_target_unit(unit):
    score = compute_score(np.array([0.0, 4.0]) * unit, np.array([1.0, 3.0]) * unit)

    assert (score.r2, score.rmse / unit, score.mae / unit) == pytest.approx((0.75, 1, 1))


def test_training_set_rejects_target_whose_square_overflows(tmp_path):
    with raises_code("value_too_large", InputError):
        build_training_set(tmp_path, {"x": X, "y": X * 1e200})


def test_data_checks_detect_leakage_in_columns_of_extreme_magnitude(tmp_path):
    first, second = np.random.default_rng(0).normal(size=(2, 40))
    dataset = build_training_set(tmp_path, {"first": first * 1e250, "second": second * 1e299, "y": first + second})

    warning = next(check_data_quality(dataset))

    assert warning.code == "target_leakage"
    assert '"first"' in warning
    assert '"second"' in warning


def test_data_checks_report_unit_of_duration_target(tmp_path):
    warning = next(check_data_quality(build_training_set(tmp_path, {"x": [1, 2], "y": ["2h 10m", "3h 05m"]})))

    assert warning.code == "target_converted"
    assert "minutes" in warning


def test_hold_out_rejects_split_with_one_training_row(tmp_path):
    dataset = build_training_set(tmp_path, {"x": X, "group": [2] * 39 + [1], "y": X})

    with raises_code("too_few_training_rows", InputError):
        hold_out_rows(dataset, Split(group="group"), seed=0)


def test_test_table_parses_numeric_categories_with_training_schema(tmp_path):
    train_path, test_path = tmp_path / "train.csv", tmp_path / "test.csv"
    train_path.write_text("doors,unused,y\n" + "2,a,10\n4,b,20\n5more,c,30\n" * 5)
    test_path.write_text("doors,y\n4,20\n2,10\n")
    options = TrainOptions(target="y", ignore=["unused"], methods=["base"], epochs=1, split="table:test.csv")

    model = train_version(Home(tmp_path / "home"), "doors", train_path, options, test_path=test_path)

    assert model.manifest.evaluation.scores["knn"].rmse == pytest.approx(0)
