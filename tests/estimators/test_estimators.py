"""The scikit-learn interface of the paper's methods."""

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from deltamodels import BaseNetworkRegressor, DifferenceRegressor, read_table
from deltamodels.datasets import make_synthetic_cars
from deltamodels.errors import LimitError
from tests.support.errors import raises_code


@pytest.fixture(scope="module")
def fitted_cars():
    """Features, prices, and an estimator fitted on them."""
    X = make_synthetic_cars(400)
    y = X.pop("price")
    return X, y, DifferenceRegressor(ntr=3, nte=4, epochs=20).fit(X, y)


@pytest.mark.parametrize("estimator", [BaseNetworkRegressor(epochs=60), DifferenceRegressor(epochs=10)], ids=repr)
def test_estimator_passes_sklearn_checks(estimator):
    results = check_estimator(estimator, on_skip=None)

    assert sum(result["status"] == "passed" for result in results) > 40


def test_grid_search_over_pipeline_selects_better_epochs():
    X = np.random.default_rng(0).normal(size=(200, 3))
    pipeline = make_pipeline(StandardScaler(), DifferenceRegressor(context=False, ntr=3, nte=3))

    search = GridSearchCV(pipeline, {"differenceregressor__epochs": [1, 60]}, cv=2).fit(X, X @ [1, 2, 3])

    assert search.best_params_ == {"differenceregressor__epochs": 60}
    assert search.best_score_ > 0.98


def test_predict_is_invariant_to_row_and_column_order(fitted_cars):
    X, y, estimator = fitted_cars
    X_shuffled = X.sample(frac=1, random_state=0).iloc[:, ::-1]

    shuffled_estimator = DifferenceRegressor(ntr=3, nte=4, epochs=20).fit(X_shuffled, y[X_shuffled.index])

    np.testing.assert_array_equal(shuffled_estimator.predict(X), estimator.predict(X.iloc[:, ::-1]))


def test_predict_is_invariant_to_batch_size(fitted_cars):
    X, _, estimator = fitted_cars

    single_predictions = [estimator.predict(X[row : row + 1])[0] for row in range(20)]

    np.testing.assert_array_equal(single_predictions, estimator.predict(X)[:20])


def test_explain_accepts_out_of_range_query_with_warning(fitted_cars):
    X, _, estimator = fitted_cars

    (prediction,) = estimator.explain(X[:1].assign(year=20170, mileage=1e200))

    assert np.isfinite(prediction["value"])
    assert any('"year"' in warning for warning in prediction["warnings"])


def test_fit_rejects_ntr_above_case_count(fitted_cars):
    X, y, _ = fitted_cars

    with raises_code("too_few_cases", ValueError) as error:
        DifferenceRegressor(ntr=9).fit(X[:5], y[:5])

    assert "ntr" in str(error.value)
    assert "9" in str(error.value)


def test_default_options_outperform_knn_on_airfoil(data):
    X = read_table(data / "paper/airfoil.csv")
    y = X.pop("SSPL")
    X_train, X_test, y_train, y_test = train_test_split(X, y, test_size=0.2, random_state=1)
    knn = make_pipeline(StandardScaler(), KNeighborsRegressor(2)).fit(X_train, y_train)

    score = DifferenceRegressor().fit(X_train, y_train).score(X_test, y_test)

    assert score >= 0.93
    assert score > knn.score(X_test, y_test)


def test_unnamed_mixed_columns_are_matched_by_position(fitted_cars):
    X, y, _ = fitted_cars
    rows = X.to_numpy(object)

    estimator = DifferenceRegressor(ntr=3, nte=4, epochs=20).fit(rows, y)

    assert estimator.score(rows, y) > 0.9
    np.testing.assert_array_equal(estimator.predict(pd.DataFrame(rows)), estimator.predict(rows.tolist()))


def test_fit_rejects_more_columns_than_query_limit():
    with raises_code("table_too_large", LimitError) as error:
        DifferenceRegressor().fit(np.zeros((5, 2001)), np.arange(5))

    assert "2,000" in str(error.value)
