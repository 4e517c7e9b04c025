"""What `twin` learns from synthetic data with a known structure."""

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.metrics import root_mean_squared_error as rmse

from deltamodels import TwinRegressor
from deltamodels.methods import METHODS
from deltamodels.prediction.frames import parse_rows
from deltamodels.retrieval.factory import build_index
from deltamodels.training.twin.trainer import screen_inputs


def compute_representation(estimator, X):
    """Return the retrieval points and the values of g that `estimator` assigns to the rows of `X`."""
    predictor = estimator.predictor_
    network = predictor.get_fitted_method(None).network
    return METHODS["twin"].compute_representation(network, predictor.schema, parse_rows(predictor, X).parsed)


def test_twin_outperforms_gradient_boosting_on_cars(cars, fitted_twin):
    dtypes = dict.fromkeys(["body", "fuel", "gearbox"], "category")
    baseline = HistGradientBoostingRegressor().fit(cars.X_train.astype(dtypes), cars.y_train)

    baseline_error = rmse(cars.y_test, baseline.predict(cars.X_test.astype(dtypes)))

    assert rmse(cars.y_test, fitted_twin.predict(cars.X_test)) < 0.9 * baseline_error


def test_twin_recovers_signal_from_small_noisy_table_with_irrelevant_columns():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1300, 8))
    signal = 2 * (X[:, 0] > 0.3) + X[:, 1]

    estimator = TwinRegressor(effort=0.25).fit(X[:300], signal[:300] + rng.normal(size=300))

    assert rmse(signal[300:], estimator.predict(X[300:])) < 0.45  # The noise has std 1, and a linear fit has RMSE 0.6.
    assert estimator.options_.nte > 10


def test_sources_correct_residuals_of_g():
    """Each of 400 numerically coded sites has a random effect, which is more detail than g's knots can represent."""
    rng = np.random.default_rng(0)
    sites = rng.integers(400, size=6500)
    X = np.column_stack([sites, rng.normal(size=(6500, 2))])
    y = 3 * X[:, 1] + rng.normal(size=400)[sites] + rng.normal(0, 0.1, 6500)

    estimator = TwinRegressor(effort=0.25).fit(X[:6000], y[:6000])

    g = compute_representation(estimator, X[6000:]).states[:, 0] * y[:6000].std() + y[:6000].mean()
    assert rmse(y[6000:], estimator.predict(X[6000:])) < 0.7 * rmse(y[6000:], g)


def test_unseen_category_retrieves_cases_of_same_category(cars, fitted_twin):
    vans, limousines = cars.X_test[:10].assign(body="Van"), cars.X_test[10:20].assign(body="Limousine")
    index = build_index(compute_representation(fitted_twin, pd.concat([vans, limousines, cars.X_train])).points)

    neighbors = index.search(compute_representation(fitted_twin, cars.X_test[20:50].assign(body="Van")).points, 1)

    assert (neighbors.positions < len(vans)).all()


def test_twin_learns_category_and_weekday_effects():
    rng = np.random.default_rng(0)
    shops, days = rng.integers(150, size=2300), pd.to_datetime(rng.integers(19_000, 19_400, 2300), unit="D")
    X = pd.DataFrame({"shop": [f"shop {shop}" for shop in shops], "sold": days})
    y = rng.normal(size=150)[shops] + 2 * (days.day_of_week == 5)

    estimator = TwinRegressor(effort=0.15).fit(X[:2000], y[:2000])

    assert rmse(y[2000:], estimator.predict(X[2000:])) < 0.15


def test_twin_learns_high_cardinality_category():
    rng = np.random.default_rng(0)
    effects, shops = rng.normal(size=2000), pd.DataFrame({"shop": [f"shop {shop}" for shop in range(2000)]})

    estimator = TwinRegressor(effort=0.1).fit(pd.concat([shops] * 3), np.tile(effects, 3) + rng.normal(0, 0.1, 6000))

    assert rmse(effects, estimator.predict(shops)) < 0.3


@pytest.mark.parametrize("outlier", [1e3, 1e12, -1e200])
def test_twin_is_robust_to_feature_outlier(outlier):
    X = np.random.default_rng(0).uniform(size=(400, 1))
    y = np.sin(6 * X[:, 0])
    X[0] = outlier

    estimator = TwinRegressor(effort=0.15).fit(X[:300], y[:300])

    assert rmse(y[300:], estimator.predict(X[300:])) < 0.05


def test_screen_inputs_selects_informative_columns():
    X = np.random.default_rng(0).normal(size=(300, 1000))
    values = X[:, 501] + X[:, 502] ** 2

    columns = screen_inputs(X.astype(np.float32), ((values - values.mean()) / values.std()).astype(np.float32))

    assert {501, 502} <= set(columns)
    assert len(columns) < 200


def test_fit_uses_explicit_epochs_and_nte(cars):
    short_fit, long_fit = (TwinRegressor(epochs=epochs, nte=4).fit(cars.X_train, cars.y_train) for epochs in (1, 40))

    assert len(short_fit.explain(cars.X_test[:1])[0]["sources"]) == 4
    assert rmse(cars.y_test, long_fit.predict(cars.X_test)) < 0.9 * rmse(cars.y_test, short_fit.predict(cars.X_test))


@pytest.mark.parametrize("row_count", [2, 45])
def test_twin_fits_constant_table(row_count):
    estimator = TwinRegressor(effort=0.05).fit(np.ones((row_count, 2)), np.full(row_count, 7.0))

    assert estimator.predict(np.ones((1, 2))) == pytest.approx([7])
