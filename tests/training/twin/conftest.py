"""A data set and a fitted estimator that the tests of `twin` share."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest

from deltamodels import TwinRegressor
from deltamodels.datasets import make_synthetic_cars


class TrainTestSplit(NamedTuple):
    """Features and target values of the training rows and the test rows."""

    X_train: pd.DataFrame
    y_train: np.ndarray
    X_test: pd.DataFrame
    y_test: np.ndarray


@pytest.fixture(scope="session")
def cars():
    """Synthetic cars with some missing values: 600 training rows and 300 test rows."""
    frame = make_synthetic_cars(900)
    frame = frame.assign(
        mileage=frame["mileage"].mask(frame.index % 23 == 0), fuel=frame["fuel"].mask(frame.index % 31 == 0)
    )
    X, y = frame.drop(columns="price"), frame["price"].to_numpy(float)
    return TrainTestSplit(X[:600], y[:600], X[600:], y[600:])


@pytest.fixture(scope="session")
def fitted_twin(cars):
    """An estimator fitted on the training rows of `cars`."""
    return TwinRegressor(effort=0.25).fit(cars.X_train, cars.y_train)
