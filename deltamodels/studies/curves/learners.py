"""The learners of a learning-curve study, and their evaluation at each anchor of one fold."""

import json
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
from sklearn import config_context
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

from deltamodels._typing import Float64Array
from deltamodels.errors import DeltaModelsError
from deltamodels.methods import METHODS
from deltamodels.prediction.predictor import PredictOptions
from deltamodels.prediction.queries import Queries
from deltamodels.preprocessing.encoders import compute_mean_and_std
from deltamodels.studies.curves import linear_svm
from deltamodels.studies.curves.dataset import Dataset, Features, Preprocessing, Target, make_folds
from deltamodels.studies.curves.results import build_cells
from deltamodels.studies.curves.spec import BUILTIN_LEARNERS, CurveSpec, Preset, Task
from deltamodels.training.options import FitOptions

MAX_CLASS_NAMES = 20
MAX_MESSAGE_LENGTH = 300

LabeledRows = tuple[Features, Target]


class FittedLearner(NamedTuple):
    """A prediction function, and the values of the result columns `tuned` and `note`."""

    predict: Callable[[Features], Float64Array]
    tuned: str | None = None
    note: str | None = None


class Learner(Protocol):
    """A learning algorithm. It receives only the anchor's rows, so no other row can leak into its fit."""

    def fit(self, features: Features, target: Target, preprocessing: Preprocessing, seed: int) -> FittedLearner:
        """Fit `preprocessing`, any hyperparameters and the model to `features` and `target`, seeded with `seed`."""


def create_learner(name: str, spec: CurveSpec, task: Task) -> Learner:
    """Create the method or built-in learner `name` for `task`, with the options in `spec`."""
    if name in METHODS:
        return MethodLearner(name, spec.network)
    return PresetLearner(BUILTIN_LEARNERS[name][task], spec.tuning_folds if spec.tune else None)


@dataclass(frozen=True)
class PresetLearner:
    """A built-in scikit-learn estimator. A regression target is standardized, so that one grid suits every table."""

    preset: Preset
    tuning_folds: int | None  # None disables tuning.

    def fit(self, features: Features, target: Target, preprocessing: Preprocessing, seed: int) -> FittedLearner:
        center, scale = (0.0, 1.0) if target.classes else compute_mean_and_std(target.values)
        target = replace(target, values=(target.values - center) / scale)
        estimator, tuned, note = _seed_estimator(self.preset.build_estimator(), seed), None, None
        with config_context(assume_finite=True, skip_parameter_validation=True):
            if self.tuning_folds and self.preset.grid:
                if len(features) < 2 * self.tuning_folds:
                    note = f"The anchor is too small for tuning_folds={self.tuning_folds}, so defaults were used."
                else:
                    best_value = self._search_grid(estimator, (features, target), preprocessing, self.tuning_folds)
                    estimator.set_params(**{self.preset.tuned_parameter: best_value})
                    tuned = f"{self.preset.tuned_parameter}={best_value:g}"
            transform = preprocessing.fit_matrix_transform(features)
            estimator.fit(transform(features), target.values)
        return FittedLearner(lambda queries: estimator.predict(transform(queries)) * scale + center, tuned, note)

    def _search_grid(self, estimator: Any, rows: LabeledRows, preprocessing: Preprocessing, fold_count: int) -> float:
        """Return the value that `GridSearchCV` of the pipeline would choose, preprocessing only once per fold."""
        features, target = rows
        errors = []
        for train, test in make_folds(target, fold_count):
            X, test_target = preprocessing.fit_matrix_transform(features.take(train))(features), target.take(test)
            predictions = self._predict_grid(estimator, X[train], target.take(train), X[test])
            errors.append([np.inf if values is None else test_target.compute_error(values) for values in predictions])
        # Rounding keeps floating-point error from breaking ties.
        return self.preset.grid[int(np.mean(errors, axis=0).round(12).argmin())]

    def _predict_grid(
        self, estimator: Any, X: Float64Array, target: Target, queries: Float64Array
    ) -> list[Float64Array | None]:
        """Return the predictions for `queries` at each grid value, or None if `X` has too few rows for that value."""
        parameter, grid, y = self.preset.tuned_parameter, self.preset.grid, target.values
        problem_count = len(grid) * len(target.classes)
        if np.ptp(y) and self.preset.class_path == "svm.LinearSVC" and linear_svm.is_small_enough(X, problem_count):
            return list(linear_svm.predict_grid(X, y, grid, queries))
        predictions: list[Float64Array | None] = []
        for value in grid:
            if parameter == "n_neighbors" and value > len(y):
                predictions.append(None)
            elif not np.ptp(y):
                predictions.append(np.full(len(queries), y[0]))
            else:
                predictions.append(estimator.set_params(**{parameter: value}).fit(X, y).predict(queries))
        return predictions


@dataclass(frozen=True)
class CustomLearner:
    """A caller's estimator, cloned for each anchor. Its input is a matrix if `encode`, and otherwise a DataFrame."""

    estimator: Any
    encode: bool

    def fit(self, features: Features, target: Target, preprocessing: Preprocessing, seed: int) -> FittedLearner:
        fit_preprocessing = preprocessing.fit_matrix_transform if self.encode else preprocessing.fit_column_transform
        transform = fit_preprocessing(features)

        def build_inputs(rows: Features) -> Any:
            inputs = transform(rows)
            return inputs.to_table().to_frame() if isinstance(inputs, Features) else inputs

        estimator = _seed_estimator(clone(self.estimator), seed)
        estimator.fit(build_inputs(features), target.values.astype(np.intp) if target.classes else target.values)
        tuned = _format_parameters(getattr(estimator, "best_params_", {}))
        return FittedLearner(lambda queries: np.reshape(estimator.predict(build_inputs(queries)), len(queries)), tuned)


@dataclass(frozen=True)
class MethodLearner:
    """A deltamodels method, fitted as by `train`. Options that are unset are tuned on the anchor's rows."""

    method: str
    options: FitOptions

    def fit(self, features: Features, target: Target, preprocessing: Preprocessing, seed: int) -> FittedLearner:
        from deltamodels.training.dataset import build_study_set
        from deltamodels.training.trainer import fit_method

        transform = preprocessing.fit_column_transform(features)
        features = transform(features)
        options = self.options.model_copy(update={"seed": (self.options.seed + seed) % 2**32})
        scaling = options.scaling
        if preprocessing.components:  # Standardization would give the last component the same weight as the first.
            scaling = {column.name: "none" for column in features.columns}
        training = build_study_set(features.to_table(target.values), scaling)
        fit = fit_method(self.method, training, options)
        predictor = training.build_predictor({self.method: fit.fitted})

        def predict_values(rows: Features) -> Float64Array:
            parsed = training.schema.parse(transform(rows).to_table())
            queries = Queries(parsed, lambda query_index, feature_index: parsed[query_index, feature_index])
            return predictor.predict_batch(queries, PredictOptions()).values

        tuned = _format_parameters(fit.options.model_dump(include={"ntr", "nte", "epochs"}, exclude_none=True))
        return FittedLearner(predict_values, tuned)


def _seed_estimator(estimator: Any, seed: int) -> Any:
    """Set each unset `random_state` of `estimator`, nested ones included, to `seed`, for reproducibility."""
    unset_names = [name for name, value in estimator.get_params().items() if value is None]
    return estimator.set_params(**{name: seed for name in unset_names if name.rpartition("__")[2] == "random_state"})


def _format_parameters(parameters: dict[str, Any]) -> str | None:
    return ", ".join(f"{name}={value}" for name, value in parameters.items()) or None


def _format_message(message: Exception | str) -> str:
    return " ".join(str(message).split())[:MAX_MESSAGE_LENGTH]


def run_fold(spec: CurveSpec, dataset: Dataset, settings: dict[str, Any], learner: Learner) -> pa.Table:
    """Evaluate `learner` on the fold of `dataset` in a unit's `settings`, and return one cell per anchor."""
    train, test = dataset.folds[settings["fold"]]
    bin_count = spec.binning.bins if spec.binning else 0
    preprocessing = Preprocessing(bin_count, settings["binned_features"], settings["components"])
    test_rows = dataset.test_features.take(test), dataset.target.take(test)
    results = []
    for anchor in settings["anchors"]:
        train_rows = dataset.train_features.take(train[:anchor]), dataset.target.take(train[:anchor])
        result = {"metric": dataset.target.metric, "test_rows": len(test)}
        if dataset.target.classes:
            result |= _describe_missing_classes(train_rows[1], test_rows[1])
        try:
            result |= _evaluate_anchor(learner, preprocessing, settings["seed"], train_rows, test_rows)
        except (DeltaModelsError, ValueError, ArithmeticError) as error:  # One anchor may be too small for a learner.
            result["error"] = _format_message(error) or type(error).__name__
        results.append(result)
    return build_cells(settings, results)


def _evaluate_anchor(
    learner: Learner, preprocessing: Preprocessing, seed: int, train_rows: LabeledRows, test_rows: LabeledRows
) -> dict[str, Any]:
    (features, target), (test_features, test_target) = train_rows, test_rows
    start_time = time.process_time()
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always", ConvergenceWarning)
        warnings.simplefilter("always", UserWarning)
        warnings.filterwarnings("ignore", "The number of unique classes")  # Every very small anchor triggers it.
        if target.classes and not np.ptp(target.values):
            note = "The anchor has only one class, which is predicted for every row."
            fitted = FittedLearner(lambda queries: np.full(len(queries), target.values[0]), note=note)
        else:
            fitted = learner.fit(features, target, preprocessing, seed)
        fit_seconds = time.process_time() - start_time
        errors = {"train_error": target.compute_error(fitted.predict(features))}
        errors["test_error"] = test_target.compute_error(fitted.predict(test_features))
    if not np.isfinite(list(errors.values())).all():
        raise ArithmeticError("train_error or test_error is not finite.")
    notes = [fitted.note, *(_format_message(warning.message) for warning in caught_warnings)]
    if (preprocessing.components or 0) >= len(features):
        notes.append("The anchor has too few rows for the requested components, so fewer were used.")
    note_text = " ".join(dict.fromkeys(filter(None, notes))) or None
    return {**errors, "tuned": fitted.tuned, "fit_seconds": fit_seconds, "note": note_text}


def _describe_missing_classes(train_target: Target, test_target: Target) -> dict[str, Any]:
    """Describe the classes that `train_target` lacks. Their test rows are still scored, and count as errors."""
    class_indices = np.setdiff1d(np.arange(len(train_target.classes)), train_target.values).tolist()
    names = [train_target.classes[int(index)] for index in class_indices[:MAX_CLASS_NAMES]]
    return {
        "missing_classes": len(class_indices),
        "missing_class_names": json.dumps(names, ensure_ascii=False) if names else None,
        "missing_class_test_rows": int(np.isin(test_target.values, class_indices).sum()),
    }
