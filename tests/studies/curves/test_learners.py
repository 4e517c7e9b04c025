"""The errors of each kind of learner, compared with scikit-learn's, and the absence of data leakage."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, learning_curve
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import KBinsDiscretizer, OneHotEncoder, StandardScaler
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier

from deltamodels import DifferenceRegressor, learning_curves
from deltamodels.studies.curves import linear_svm
from deltamodels.studies.curves.dataset import Dataset, make_dataset
from deltamodels.studies.curves.learners import create_learner, run_fold
from deltamodels.studies.curves.study import plan_units

FEATURES = ["p", "q", "r"]


def assert_errors_match(result, estimator, X, y, rtol=1e-12):
    """Assert that `result` has the errors that scikit-learn's `learning_curve` gives for `estimator`, `X` and `y`."""
    is_classification = result.summary["task"] == "classification"
    scoring, perfect_score = ("accuracy", 1) if is_classification else ("neg_root_mean_squared_error", 0)
    _, *all_scores = learning_curve(estimator, X, y, train_sizes=result.anchors, cv=result.folds, scoring=scoring)
    for column, scores in zip(("train_error", "test_error"), all_scores, strict=True):
        errors = result.cells.pivot(index="anchor", columns=["seed", "fold"], values=column)
        np.testing.assert_allclose(errors, perfect_score - scores, rtol=rtol, atol=1e-12)


def test_regressor_without_encoding_matches_scikit_learn(frame):
    result = learning_curves(frame, "y", Ridge(5), ignore=["grade"], encode=False, folds=3, seeds=[1, 2])
    assert result.anchors == [16, 23, 32, 46, 64, 91, 128, 133]
    assert_errors_match(result, Ridge(5), frame[FEATURES], frame["y"])


def test_classifier_matches_scikit_learn(frame):
    result = learning_curves(frame, "grade", KNeighborsClassifier(3), ignore=["y"], folds=3)
    reference = make_pipeline(StandardScaler(), KNeighborsClassifier(3))
    assert_errors_match(result, reference, frame[FEATURES], frame["grade"])


def test_untuned_svm_on_yeast_matches_scikit_learn(data):
    path = data / "curves" / "yeast.csv"
    yeast = pd.read_csv(path)
    result = learning_curves(path, yeast.columns[-1], tune=False, anchors=[32, 256, 1187])
    reference = make_pipeline(StandardScaler(), LinearSVC(dual=False))
    assert_errors_match(result, reference, yeast.iloc[:, :-1], yeast.iloc[:, -1])


def test_binning_scaling_and_pca_match_pipeline(frame):
    factors = {"binning": {"bins": 4, "features": 2}, "components": 2}
    result = learning_curves(frame, "y", Ridge(), ignore=["grade"], anchors=[16, 50], **factors)
    discretizer = KBinsDiscretizer(4, encode="ordinal", strategy="uniform")
    binning = make_column_transformer((discretizer, ["p", "q"]), remainder="passthrough")
    reference = make_pipeline(binning, StandardScaler(), PCA(2), Ridge())
    assert_errors_match(result, reference, frame[FEATURES], frame["y"], rtol=1e-5)


def test_custom_pipeline_can_encode_columns(frame):
    pipeline = make_pipeline(make_column_transformer((OneHotEncoder(), ["grade"]), remainder="passthrough"), Ridge())
    result = learning_curves(frame, "y", pipeline, encode=False, anchors=[40, 100], folds=2)
    assert_errors_match(result, pipeline, frame.drop(columns="y"), frame["y"])


@pytest.mark.parametrize(
    ("learner", "estimator", "parameter", "grid"),
    [
        ("linear_svm", LinearSVC(dual=False), "C", [0.01, 0.1, 1, 10, 100]),
        ("linear", LogisticRegression(max_iter=1000), "alpha", [100, 10, 1, 0.1, 0.01]),
        ("decision_tree", DecisionTreeClassifier(random_state=1), "min_samples_leaf", [32, 16, 8, 4, 1]),
    ],
)
def test_tuning_matches_grid_search(frame, learner, estimator, parameter, grid):
    result = learning_curves(frame, "grade", learner, ignore=["y"], anchors=[40, 100], folds=2)
    pipeline = Pipeline([("scaler", StandardScaler()), ("model", estimator)])
    search = GridSearchCV(pipeline, {f"model__{parameter}": grid}, cv=3)
    expected = []
    for train_indices, _ in result.folds:
        for anchor in result.anchors:
            rows = frame.iloc[train_indices[:anchor]]
            (best_value,) = search.fit(rows[FEATURES], rows["grade"]).best_params_.values()
            expected.append(f"{parameter}={best_value}")
    assert len(set(expected)) > 1
    assert result.cells["tuned"].tolist() == expected
    assert_errors_match(result, search, frame[FEATURES], frame["grade"])


@pytest.mark.parametrize(("row_count", "class_count"), [(8, 2), (12, 4), (300, 2), (300, 5)])
def test_predict_grid_matches_liblinear(row_count, class_count):
    rng, grid = np.random.default_rng(row_count), (0.01, 1, 100)
    X, queries = rng.standard_normal((row_count, 5)), rng.standard_normal((500, 5))
    y = (X[:, :class_count] + 0.3 * rng.standard_normal((row_count, class_count))).argmax(1) * 2.0
    expected = [LinearSVC(C=C, dual=False, tol=1e-10).fit(X, y).predict(queries) for C in grid]
    np.testing.assert_array_equal(linear_svm.predict_grid(X, y, grid, queries), expected)


def test_method_learner_matches_estimator(frame):
    options = {"ntr": 2, "nte": 3, "epochs": 4}
    frame = frame.assign(day=pd.date_range("2024-01-01", periods=200), even=np.arange(200) % 2 == 0)
    result = learning_curves(frame, "y", "difference_context", network=options, anchors=[60], folds=2)
    reference = DifferenceRegressor(context=True, random_state=1, **options)
    assert_errors_match(result, reference, frame.drop(columns="y"), frame["y"], rtol=1e-5)


def test_anchors_are_nested_shuffled_and_exclude_test_rows(frame):
    fitted_values = []

    class SpyRegressor(RegressorMixin, BaseEstimator):
        def fit(self, X, y):
            fitted_values.append(X["p"].tolist())
            return self

        def predict(self, X):
            return np.zeros(len(X))

    frame = frame.sort_values("p")
    result = learning_curves(frame, "y", SpyRegressor(), encode=False, anchors=[16, 40], folds=4)
    test_folds = [test_indices for _, test_indices in result.folds]
    assert sorted(np.concatenate(test_folds)) == list(range(200))
    small_anchors, large_anchors = fitted_values[::2], fitted_values[1::2]
    for small_anchor, large_anchor, test_indices in zip(small_anchors, large_anchors, test_folds, strict=True):
        assert small_anchor == large_anchor[:16] != sorted(small_anchor)
        assert set(large_anchor).isdisjoint(frame["p"].iloc[test_indices])


@pytest.mark.parametrize(("learner", "target"), [("linear_svm", "grade"), ("linear", "y"), ("knn", "y")])
def test_preprocessing_and_tuning_use_only_anchor_rows(frame, learner, target):
    """Corrupting all rows outside the anchor must not change the fit, but corrupting one row inside it must."""
    result = learning_curves(frame, target, learner, binning={"features": 2}, components=2, anchors=[60], folds=2)
    original = make_dataset(result.spec, result.table, 1, None, 0)
    settings, anchor_indices = plan_units(result.spec, result.table)[0].settings, original.folds[0][0][:60]

    def fit_corrupted(row_indices):
        feature_values, target_values = original.train_features.values.copy(), original.target.values.copy()
        feature_values[row_indices, :3] = feature_values[row_indices, :3] * 1000 + 5000
        target_values[row_indices] = 0
        features = replace(original.train_features, values=feature_values)
        dataset = Dataset(features, features, replace(original.target, values=target_values), original.folds)
        predictions = []

        class SpyLearner:
            def fit(self, *args):
                fitted = create_learner(learner, result.spec, original.target.task).fit(*args)
                predictions.extend(fitted.predict(original.test_features))
                return fitted

        (cell,) = run_fold(result.spec, dataset, settings, SpyLearner()).to_pylist()
        return {"predictions": predictions, "tuned": cell["tuned"], "train_error": cell["train_error"]}

    baseline = fit_corrupted([])
    assert baseline["tuned"] == result.cells["tuned"][0]
    assert fit_corrupted(np.setdiff1d(np.arange(200), anchor_indices)) == baseline
    assert fit_corrupted(anchor_indices[:1])["predictions"] != baseline["predictions"]


@pytest.mark.parametrize(("metric", "power"), [("mse", 2), ("mae", 1)])
def test_metric_matches_definition(frame, metric, power):
    result = learning_curves(frame, "y", "constant", metric=metric, anchors=[20], folds=2)
    (train_indices, test_indices), y = result.folds[0], frame["y"].to_numpy()
    absolute_errors = np.abs(y[test_indices] - y[train_indices[:20]].mean())
    assert result.cells["test_error"][0] == pytest.approx(np.mean(absolute_errors**power))


def test_cells_are_independent_of_n_jobs(frame):
    results = [learning_curves(frame, "y", LinearRegression(), anchors=[30], n_jobs=n_jobs) for n_jobs in (1, 2)]
    pd.testing.assert_frame_equal(*(result.cells.drop(columns="fit_seconds") for result in results))
