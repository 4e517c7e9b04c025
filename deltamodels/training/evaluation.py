"""Uses of held-out rows: validation rows select options, and separate test rows give scores and calibrate intervals."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import norm
from scipy.optimize import nnls

from deltamodels._typing import Float64Array
from deltamodels.methods import KNN
from deltamodels.methods.base import Method, Network
from deltamodels.prediction.adaptation import FittedMethod, build_knn_baseline
from deltamodels.prediction.intervals import Calibration, DifficultyFeatures
from deltamodels.prediction.predictor import MAX_NTE, PredictOptions, Predictor
from deltamodels.prediction.queries import Queries
from deltamodels.preprocessing.encoders import compute_mean_and_std
from deltamodels.preprocessing.outliers import find_extreme_values
from deltamodels.storage.manifest import Evaluation, Scatter, Score
from deltamodels.storage.scatter import compute_scatter_bounds
from deltamodels.training.dataset import HeldOut, TrainingSet
from deltamodels.training.options import FitOptions
from deltamodels.training.splits import Split
from deltamodels.training.trainer import FitResult, ProgressCallback, StageCallback, fit_method, run_per_method

MIN_ROWS_TO_HOLD_OUT = 10
MAX_SELECTED_NTE = 20
MAX_VALIDATION_ROWS = 4000  # More rows make the selection slower and no better.
MAX_ROWS_TO_REFIT = 50_000  # Above this, the validation rows do not justify a second encoding, index, search and fit.
MAX_CALIBRATION_ROWS, CALIBRATION_FOLDS = 4000, 5
ROWS_PER_KNOT, MAX_KNOTS = 60, 7
SHRINKAGE_ROWS = 20  # Difficulty is shrunk toward a constant that has the weight of this many rows, and at least 5%.


class ValidationSet:
    """Rows held out of `dataset`, and their nearest sources among the other rows in the encoded space.

    In a large set they remain in `training`, marked by `held_out_mask`, unless duplicates would displace their sources.
    """

    def __init__(self, dataset: TrainingSet, options: FitOptions) -> None:
        fraction = min(0.2, MAX_VALIDATION_ROWS / len(dataset))
        self.held_out_mask = np.zeros(len(dataset), bool)
        if dataset.distinct_count <= max(MAX_ROWS_TO_REFIT, 0.8 * len(dataset)):
            self.training, parsed, values = dataset.hold_out_randomly(fraction, options.seed)
        else:
            _, rows = dataset.split_randomly(fraction, options.seed)
            self.held_out_mask[rows] = True
            self.training, parsed, values = dataset, dataset.parsed[rows], dataset.values[rows]
        schema, space = self.training.schema, self.training.space
        self._is_nte_fixed = options.nte is not None
        self._queries, self._values = schema.encode(parsed), schema.standardize_target(values)
        nte = min(options.nte or MAX_SELECTED_NTE, len(self.training))
        points = schema.encode(schema.mask_hidden(parsed))
        sources = space.index.search(points, 2 * nte + 10 if self.held_out_mask.any() else nte).positions
        sources = np.take_along_axis(sources, self.held_out_mask[sources].argsort(1, kind="stable")[:, :nte], 1)
        self._sources = space.states[sources]
        self._source_values = schema.standardize_target(self.training.values)[sources]

    def select_nte(self, method: Method, network: Network) -> tuple[int, float]:
        """Return the best nte for `network` and its mean squared error. Running means score every nte at once."""
        if method.uses_cases:
            adapted_values = self._source_values + method.compute_adjustments(network, self._queries, self._sources)
            predictions = adapted_values.cumsum(1) / np.arange(1, adapted_values.shape[1] + 1)
        else:
            predictions = method.estimate_values(network, self._queries)[:, None]
        errors = np.square(predictions - self._values[:, None], dtype=float).mean(0)
        # Fewer sources give a shorter explanation, so select the smallest nte within 0.5% of the minimum error.
        best_index = len(errors) - 1 if self._is_nte_fixed else int(np.argmax(errors <= errors.min() * 1.005))
        return best_index + 1, float(errors[best_index])


class EvaluationResult(NamedTuple):
    """Each method's fit without the test rows, and the calibrations and scores measured on those rows."""

    fits: dict[str, FitResult]
    calibrations: dict[str, Calibration]
    masked_calibrations: dict[str, Calibration]  # Measured without the hidden cells of queries, if there are any.
    evaluation: Evaluation
    scatter: Scatter


def evaluate_methods(
    methods: Sequence[str], held_out: HeldOut, split: Split, options: FitOptions, report: StageCallback
) -> EvaluationResult:
    """Fit `methods` and the k-NN baseline, and score them on `held_out` through the service's prediction path."""
    dataset, parsed, values = held_out
    masked = dataset.schema.mask_hidden(parsed)
    predictions, calibrations, masked_calibrations = {}, {}, {}

    def predict_test_rows(fitted: FittedMethod) -> tuple[Predictor, Float64Array]:
        predictor = dataset.build_predictor({fitted.method.name: fitted})
        return predictor, predictor.predict_batch(Queries(parsed), PredictOptions()).values

    def evaluate_method(method: str, progress: ProgressCallback) -> FitResult:
        result = fit_method(method, dataset, options, progress)
        predictor, predictions[method] = predict_test_rows(result.fitted)
        calibrations[method] = calibrate_intervals(predictor, parsed, values)
        if dataset.schema.has_hidden_features:
            masked_calibrations[method] = calibrate_intervals(predictor, masked, values)
        return result

    fits = run_per_method(evaluate_method, methods, report)
    _, predictions[KNN.name] = predict_test_rows(_fit_knn_baseline(dataset, options))
    evaluation = Evaluation(
        split=str(split),
        training_rows=len(dataset),
        test_rows=len(values),
        recurring_rows=int(dataset.cases.contains_rows(masked).sum()),
        scores={method: compute_score(values, predictions[method]) for method in (*methods, KNN.name)},
    )
    scatter = _build_scatter(values, {method: predictions[method] for method in methods})
    return EvaluationResult(fits, calibrations, masked_calibrations, evaluation, scatter)


def compute_score(values: Float64Array, predictions: Float64Array) -> Score:
    """Compute R², RMSE and MAE of `predictions` against `values`. R² is None if `values` is constant."""
    errors = predictions - values
    rmse = float(norm(errors)) / len(errors) ** 0.5  # SciPy's norm does not underflow when it squares tiny errors.
    r2 = 1 - (rmse / compute_mean_and_std(values)[1]) ** 2 if np.ptp(values) else None
    return Score(r2=r2, rmse=rmse, mae=float(np.mean(np.abs(errors))))


def calibrate_intervals(predictor: Predictor, parsed: Float64Array, values: Float64Array) -> Calibration:
    """Calibrate the default method of `predictor` at every nte, on `parsed` rows that are not among its cases."""
    rows = np.random.default_rng(0).permutation(len(values))[:MAX_CALIBRATION_ROWS]
    fitted = predictor.get_fitted_method(None)
    batch = predictor.predict_batch(Queries(parsed[rows]), PredictOptions(nte=min(MAX_NTE, len(predictor.cases))))
    if fitted.method.uses_cases:
        # The ratios between weights do not depend on nte, so cumulative sums give the prediction at each nte.
        predictions = (batch.weights * batch.adapted_values).cumsum(1) / batch.weights.cumsum(1)
    else:
        predictions = batch.values[:, None]
    errors_by_nte = np.abs(predictions - values[rows, None])
    errors = errors_by_nte[:, max(fitted.nte, 1) - 1]
    errors = np.minimum(errors, errors[~find_extreme_values(errors)].max())  # Outliers do not indicate difficulty.

    # Cross-fitting: a row's conformity score must not use a difficulty model that was fitted on its own error.
    features, difficulties = batch.difficulty_features, np.empty(len(rows))
    for fold in range(CALIBRATION_FOLDS):
        is_test = np.arange(len(rows)) % CALIBRATION_FOLDS == fold
        is_train = ~is_test if len(rows) > 1 else np.ones(1, bool)
        model = _fit_difficulty(DifficultyFeatures(*(feature[is_train] for feature in features)), errors[is_train])
        difficulties[is_test] = model.estimate_difficulty(features)[is_test]
    model = _fit_difficulty(features, errors)
    scores = np.sort(errors_by_nte.T / difficulties)
    return Calibration(model.knots, model.coefficients, scores.astype(np.float32, order="C"))


def _fit_difficulty(features: DifficultyFeatures, errors: Float64Array) -> Calibration:
    """Model the absolute `errors` as a sum of non-negative terms: a gamma regression by reweighted least squares."""
    mean_error = float(errors.mean()) or 1.0
    knots = np.unique(
        np.quantile(features.mean_adapted_value, np.linspace(0, 1, min(MAX_KNOTS, 2 + len(errors) // ROWS_PER_KNOT)))
    )
    terms = np.column_stack(
        [*(np.interp(features.mean_adapted_value, knots, hat) for hat in np.eye(len(knots))), *features[1:]]
    )
    scales = terms.mean(0)
    scales[scales == 0] = 1
    shrinkage = max(0.05, SHRINKAGE_ROWS / (SHRINKAGE_ROWS + len(errors)))
    expected = np.full(len(errors), mean_error)
    for _ in range(4):
        target = np.minimum(errors / expected, 6)  # Otherwise one outlier widens the intervals of all similar queries.
        solution, _ = nnls(terms / scales * (mean_error / expected[:, None]), target)
        coefficients = (1 - shrinkage) * mean_error * solution / scales
        coefficients[:-2] += shrinkage * mean_error
        expected = terms @ coefficients
    return Calibration(knots, coefficients, np.empty((0, 0), np.float32))


def _build_scatter(values: Float64Array, predictions: Mapping[str, Float64Array], bins: int = 64) -> Scatter:
    low, high = compute_scatter_bounds(float(values.min()), float(values.max()))
    counts = {}
    for method, predicted in predictions.items():
        grid = np.histogram2d(values, predicted.clip(low, high), bins, [[low, high]] * 2)[0]
        counts[method] = [(int(row), int(column), int(grid[row, column])) for row, column in np.argwhere(grid)]
    return Scatter(low=low, high=high, bins=bins, counts=counts)


def _fit_knn_baseline(dataset: TrainingSet, options: FitOptions) -> FittedMethod:
    knn = build_knn_baseline(min(options.nte or 3, len(dataset)))
    if options.nte or len(dataset) < MIN_ROWS_TO_HOLD_OUT:
        return knn
    return build_knn_baseline(ValidationSet(dataset, options).select_nte(knn.method, knn.network)[0])
