"""Outliers in the target, such as a price that is a million times too large."""

import numpy as np
import pytest
from sklearn.metrics import root_mean_squared_error as rmse

from deltamodels import DifferenceRegressor, TwinRegressor
from deltamodels.errors import DeltaModelsWarning


@pytest.mark.parametrize("factors", [[1e6], [-1e4, 1e15]])
def test_outliers_do_not_degrade_other_predictions(cars, fitted_twin, factors):
    y_corrupted = cars.y_train * np.r_[factors, np.ones(len(cars.y_train) - len(factors))]

    with pytest.warns(DeltaModelsWarning, match="target_outlier"):
        estimator = TwinRegressor(effort=0.25).fit(cars.X_train, y_corrupted)

    clean_error = rmse(cars.y_test, fitted_twin.predict(cars.X_test))
    assert rmse(cars.y_test, estimator.predict(cars.X_test)) < 1.1 * clean_error
    assert estimator.outliers_.tolist() == list(range(len(factors)))
    assert estimator.predict(cars.X_train[:1])[0] == pytest.approx(cars.y_train[0], rel=0.3)


def test_held_out_outliers_do_not_widen_intervals(cars):
    y_corrupted = np.where(np.arange(600) % 100, cars.y_train, cars.y_train * 1e6)
    with pytest.warns(DeltaModelsWarning, match="target_outlier"):
        estimator = TwinRegressor(effort=0.1, calibrate=True).fit(cars.X_train, y_corrupted)

    intervals = [prediction["interval"] for prediction in estimator.explain(cars.X_test, explain="none")]

    lower, upper = np.array([(interval["lower"], interval["upper"]) for interval in intervals]).T
    assert 0.83 < np.mean((lower <= cars.y_test) & (cars.y_test <= upper)) < 0.98
    assert np.corrcoef(upper - lower, cars.y_test)[0, 1] > 0.5


def test_estimator_keeps_outliers_if_exclusion_is_disabled(cars):
    y_corrupted = cars.y_train * np.where(np.arange(600) == 0, 100, 1)

    estimator = DifferenceRegressor(epochs=1, ntr=1, nte=1, exclude_outliers=False).fit(cars.X_train, y_corrupted)

    assert not len(estimator.outliers_)
    assert estimator.explain(cars.X_train[:1])[0]["sources"][0]["value"] == y_corrupted[0]
