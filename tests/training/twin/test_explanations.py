"""Invariants of the predictions and sources of `twin`."""

import numpy as np
import pytest

from deltamodels import TwinRegressor


def get_source_field(prediction, field):
    """Return `field` of every source of `prediction`, shape (nte,)."""
    return np.array([source[field] for source in prediction["sources"]])


def compute_adapted_values(prediction):
    """Return value + adjustment for every source of `prediction`, shape (nte,)."""
    return get_source_field(prediction, "value") + get_source_field(prediction, "adjustment")


def test_prediction_weights_sources_by_softmax_of_negative_distance(cars, fitted_twin):
    for prediction in fitted_twin.explain(cars.X_test[:20], nte=7):
        similarities = np.exp(-get_source_field(prediction, "distance"))
        expected_weights = similarities / similarities.sum()
        assert len(similarities) == 7
        assert get_source_field(prediction, "weight") == pytest.approx(expected_weights)
        assert prediction["value"] == pytest.approx(expected_weights @ compute_adapted_values(prediction))


def test_identical_case_has_zero_adjustment(cars, fitted_twin):
    for row in range(24):
        nearest = fitted_twin.explain(cars.X_train[row : row + 1])[0]["sources"][0]
        assert (nearest["value"], nearest["distance"], nearest["adjustment"]) == (cars.y_train[row], 0, 0)


@pytest.mark.parametrize("extra_mileage", [0, 1])
def test_contribution_equals_adjustment_if_at_most_one_column_differs(cars, fitted_twin, extra_mileage):
    query = cars.X_train[1:2].assign(mileage=lambda frame: frame["mileage"] + extra_mileage)

    (source,) = fitted_twin.explain(query, nte=1, explain="features")[0]["sources"]

    assert source["contributions"] == ({"mileage": pytest.approx(source["adjustment"])} if extra_mileage else {})


def test_adjustment_is_antisymmetric(cars, fitted_twin):
    case, neighbor = fitted_twin.explain(cars.X_train[:1], nte=2)[0]["sources"]

    reverse_sources = fitted_twin.explain([neighbor["features"]], nte=200)[0]["sources"]

    (reverse_adjustment,) = [source["adjustment"] for source in reverse_sources if source["id"] == case["id"]]
    assert reverse_adjustment == pytest.approx(-neighbor["adjustment"], abs=0.05)
    assert abs(reverse_adjustment) > 1


def test_predict_is_invariant_to_row_and_column_order(cars, fitted_twin):
    order = np.random.default_rng(0).permutation(len(cars.y_train))

    shuffled_twin = TwinRegressor(effort=0.25).fit(cars.X_train.iloc[order, ::-1], cars.y_train[order])

    assert np.array_equal(shuffled_twin.predict(cars.X_test), fitted_twin.predict(cars.X_test))


def test_predict_is_invariant_to_batch_size(cars, fitted_twin):
    queries = cars.X_test[:40]

    single_predictions = [fitted_twin.predict(queries[row : row + 1])[0] for row in range(40)]

    assert single_predictions == fitted_twin.predict(queries).tolist()


def test_prediction_is_non_negative_for_non_negative_target():
    X = np.random.default_rng(0).uniform(size=(200, 2))
    estimator = TwinRegressor(effort=0.1).fit(X, X.sum(1) - X.sum(1).min())

    (prediction,) = estimator.explain(np.array([[-0.3, -0.3]]))

    weights = get_source_field(prediction, "weight")
    assert 0 <= prediction["value"] < 0.05
    assert prediction["value"] == pytest.approx(weights @ compute_adapted_values(prediction))
