"""The scikit-learn interface of `twin`."""

import numpy as np
from sklearn.utils.estimator_checks import parametrize_with_checks

from deltamodels import TwinRegressor


@parametrize_with_checks([TwinRegressor(effort=0.05)])
def test_twin_passes_sklearn_checks(estimator, check):
    check(estimator)


def test_calibrated_intervals_have_nominal_coverage(cars):
    estimator = TwinRegressor(effort=0.1, calibrate=True).fit(cars.X_train, cars.y_train)

    intervals = [prediction["interval"] for prediction in estimator.explain(cars.X_test, explain="none")]

    lower, upper = np.array([(interval["lower"], interval["upper"]) for interval in intervals]).T
    assert 0.83 < np.mean((lower <= cars.y_test) & (cars.y_test <= upper)) < 0.97
