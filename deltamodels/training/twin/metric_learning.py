"""Metric learning: choose the retrieval space and nte so that the residuals of a query's neighbors predict its own.

With weights w, a prediction is g(query) + Σ w × (value − g)(source). A case's residual comes from the fold that held it
out, and its sources' residuals come from the same fold, which reproduces the situation of a new query.
"""

from concurrent.futures import Executor
from itertools import cycle, product
from typing import Any, NamedTuple

import numpy as np

from deltamodels._typing import BoolArray, Float32Array, Float64Array, IndexArray
from deltamodels.methods.twin import Twin
from deltamodels.retrieval.base import Exclusions
from deltamodels.retrieval.exact import build_exact_index
from deltamodels.training.tensorflow_backend import tf
from deltamodels.training.twin import optimization
from deltamodels.training.twin.embeddings import METRIC_WIDTH, EmbeddingLayout, interpolate_table

MAX_DIMENSIONS = 20
MAX_VALIDATION_ROWS = 4000
MAX_COLUMNS = 384  # In a wider table, only the columns most important to g define the retrieval space.
NTE_CANDIDATES = (3, 5, 8, 12, 16, 24, 32, 40)
SOURCE_PENALTY = 1e-4  # The relative gain that each source must bring, since it costs reading and serving time.
MIN_GAIN_STANDARD_ERRORS = 2  # Subtracted from a measured gain.
# Candidate factors on all distances (inverse softmax temperatures), for the default and for a learned space.
DEFAULT_SHARPNESSES, LEARNED_SHARPNESSES = (0.5, 1.5, 4.0, 10.0, 25.0), (0.25, 0.5, 0.7, 1.0, 1.4, 2.0)
INITIAL_SCALES, AUTOCORRELATED_SCALES = (3, 15), (0, 40)  # For the searches on each half of the validation rows.
BATCH_SIZE, LEARNING_RATE, MAX_LOG_SCALE = 256, 0.25, 6.2
WEIGHT_DECAY = 0.02  # Shrinks the columns' scales toward their initial values, which follow their importance to g.

_SquaredErrors = dict[tuple[int, float], Float64Array]  # By (nte, sharpness): the error of each validation row.


class Residuals(NamedTuple):
    """The target value minus g, for the members of each fold."""

    by_fold: Float32Array  # (rows, folds)
    sources_by_fold: Float32Array  # The same for each row as a source, whose hidden cells g does not receive.
    folds: IndexArray  # (rows,): the fold that held each row out, or -1.


class Metric(NamedTuple):
    """A retrieval space and its nte."""

    gain: float  # A lower confidence bound on the relative reduction of the baseline's squared error.
    table: Float32Array  # (entries, dimensions): a row's point is the sum of its columns' interpolated entries.
    nte: int


def learn_metric(
    pool: Executor,
    layout: EmbeddingLayout,
    indices: Float32Array,
    importances: Float32Array,
    residuals: Residuals,
    nte: int | None,
    search_count: int,
    step_count: int,
    rng: np.random.Generator,
) -> Metric:
    """Return the best metric for the rows at table `indices`. `nte` is selected too if it is None.

    The baseline, optimal if `residuals` are noise, scales columns by their `importances` and weights many sources
    almost equally. A sharper metric must outperform it on rows that it was not fitted on. The loss has local optima, so
    `search_count` searches of `step_count` steps run in `pool`, each validated on one half of the held-out rows.
    """
    columns = np.sort(np.argsort(-importances, kind="stable")[:MAX_COLUMNS])
    indices, importances = indices[:, columns], importances[columns]
    features = np.asarray(interpolate_table(layout.metric_features, layout.offsets[columns], indices))
    default_scales = np.sqrt((importances + 1e-9) / (importances.max() + 1e-9)) + 0.02
    table, points = _project_features(layout, columns, features, default_scales[:, None].repeat(METRIC_WIDTH, 1))
    validation_rows = rng.permutation(np.flatnonzero(residuals.folds >= 0))[:MAX_VALIDATION_ROWS]
    ntes = [nte] if nte else sorted({min(count, max(1, len(indices) // 3)) for count in NTE_CANDIDATES})
    if not len(validation_rows):
        return Metric(0, table, ntes[-1])
    errors = _compute_errors(points, residuals, validation_rows, ntes, DEFAULT_SHARPNESSES)
    baseline = errors[ntes[-1], DEFAULT_SHARPNESSES[0]]

    def run_search(half: int, rng: np.random.Generator) -> Metric:
        rows = validation_rows[half::2]
        training = residuals._replace(folds=residuals.folds.copy())
        training.folds[rows] = -1
        min_scales = AUTOCORRELATED_SCALES[half] * _find_autocorrelated_columns(indices, training)
        initial_scales = np.maximum(INITIAL_SCALES[half] * default_scales, min_scales)
        scales = _learn_scales(features, training, initial_scales, step_count, rng)
        table, points = _project_features(layout, columns, features, scales)
        errors = _compute_errors(points, residuals, rows, ntes, LEARNED_SHARPNESSES)
        return _select_metric(table, errors, baseline[half::2])

    learned_metrics = pool.map(run_search, cycle((0, 1)), rng.spawn(search_count))
    return max([_select_metric(table, errors, baseline), *learned_metrics], key=lambda metric: metric.gain)


def _project_features(
    layout: EmbeddingLayout, columns: IndexArray, features: Float32Array, scales: Float64Array
) -> tuple[Float32Array, Float32Array]:
    """Apply PCA to `features` (rows, columns, METRIC_WIDTH) × `scales`. Return the metric's table and the points."""
    scaled = (features * scales.astype(np.float32)).reshape(len(features), -1)
    centered = (scaled - scaled.mean(0)).astype(float)
    variances, components = np.linalg.eigh(centered.T @ centered)
    components = components[:, -np.clip(np.sum(variances > 1e-12 * variances[-1]), 1, MAX_DIMENSIONS) :]
    projections = np.zeros((len(layout.offsets), METRIC_WIDTH, components.shape[1]))
    projections[columns] = scales[:, :, None] * components.reshape(*scales.shape, -1)
    table = layout.metric_features.reshape(len(layout.basis), -1, METRIC_WIDTH) @ projections[layout.block_columns]
    return table.reshape(-1, components.shape[1]).astype(np.float32), scaled @ components.astype(np.float32)


def _find_autocorrelated_columns(indices: Float32Array, residuals: Residuals) -> BoolArray:
    """Mark columns in whose sort order adjacent residuals correlate, a pattern too fine for gradient descent."""
    rows = np.flatnonzero(residuals.folds >= 0)
    signs = np.sign(residuals.by_fold[rows, residuals.folds[rows]])
    sorted_signs = (signs - signs.mean())[indices[rows].argsort(0)]
    return np.asarray((sorted_signs[1:] * sorted_signs[:-1]).sum(0) > 4 * len(rows) ** 0.5)


def _compute_errors(
    points: Float32Array, residuals: Residuals, rows: IndexArray, ntes: list[int], sharpnesses: tuple[float, ...]
) -> _SquaredErrors:
    """Predict the residuals of the held-out `rows` from their nearest `points`, for each nte and sharpness."""
    exclusions = Exclusions(np.arange(len(rows)), rows)
    neighbors = build_exact_index(points).search(points[rows], min(ntes[-1], len(points) - 1), exclusions)
    targets = residuals.by_fold[rows, residuals.folds[rows]]
    source_residuals = residuals.sources_by_fold[neighbors.positions, residuals.folds[rows, None]]
    errors = {}
    for nte, sharpness in product(ntes, sharpnesses):
        weights = Twin().compute_weights(sharpness * neighbors.distances[:, :nte])
        errors[nte, sharpness] = (targets - np.vecdot(weights, source_residuals[:, :nte])) ** 2
    return errors


def _select_metric(table: Float32Array, errors: _SquaredErrors, baseline: Float64Array) -> Metric:
    def estimate_gain(candidate: tuple[int, float]) -> float:
        gains = (baseline - errors[candidate]) / (baseline.mean() + 1e-30)
        lower_bound = float(gains.mean() - MIN_GAIN_STANDARD_ERRORS * gains.std() / len(gains) ** 0.5)
        return lower_bound - SOURCE_PENALTY * candidate[0]

    nte, sharpness = max(errors, key=estimate_gain)
    return Metric(estimate_gain((nte, sharpness)), table * np.float32(sharpness), nte)


def _learn_scales(
    features: Float32Array, residuals: Residuals, initial: Float64Array, step_count: int, rng: np.random.Generator
) -> Float64Array:
    """Refine the `initial` scales (columns,) to (columns, METRIC_WIDTH), as in neighborhood components analysis."""
    is_held_out = residuals.folds[:, None] == np.arange(residuals.by_fold.shape[1])
    scale = np.sqrt(np.mean(residuals.by_fold[is_held_out] ** 2)) + 1e-12
    targets, sources = residuals.by_fold / scale, residuals.sources_by_fold / scale
    zeros = [np.zeros(features.shape[1:]), np.zeros((len(initial), 1)), 0.0]
    state, log_initial = optimization.to_tensors(((zeros, zeros, zeros), np.log(initial)))
    for steps in optimization.iter_step_numbers(step_count):
        # Each batch is the neighborhood of a random case, which requires more than BATCH_SIZE cases.
        points = (features * _compute_scales(state[0], log_initial).numpy()).reshape(len(features), -1)
        distances = np.vecdot(points, points) / 2 - points[rng.integers(len(points), size=len(steps))] @ points.T
        rows = np.argpartition(distances, BATCH_SIZE, axis=1)[:, :BATCH_SIZE]
        rates = LEARNING_RATE * np.minimum(1, 2 - 2 * steps / step_count) * optimization.compute_bias_correction(steps)
        state = _take_steps(state, log_initial, features[rows], targets[rows], sources[rows], is_held_out[rows], rates)
    return np.asarray(_compute_scales(state[0], log_initial), float)


def _compute_scales(log_factors: list[Any], log_initial: Any) -> Any:
    per_feature, per_column, overall = log_factors
    return tf.exp(tf.minimum(log_initial[:, None] + 0.3 * per_feature + per_column + 0.5 * overall, MAX_LOG_SCALE))


@optimization.compile_steps
def _take_steps(
    state: Any, log_initial: Any, features: Any, targets: Any, sources: Any, is_held_out: Any, learning_rate: Any
) -> Any:
    """Take an Adam step on the error of predicting each case's residual from the other cases of its batch."""
    log_factors, means, variances = state
    centered = features - features[0]  # Distances from dot products lose less precision near the origin.
    with tf.GradientTape() as tape:
        tape.watch(log_factors)
        points = tf.reshape(centered * _compute_scales(log_factors, log_initial), [BATCH_SIZE, -1])
        norms = tf.reduce_sum(points * points, 1)
        distances = tf.sqrt(tf.nn.relu(norms[:, None] + norms - 2 * tf.matmul(points, points, transpose_b=True)) + 0.01)
        errors = is_held_out * (targets - tf.nn.softmax(-distances - 1e6 * tf.eye(BATCH_SIZE)) @ sources)
        loss = tf.reduce_sum(errors * errors) / (tf.reduce_sum(is_held_out) + 1)
    gradients = optimization.compute_gradients(tape, loss, log_factors)
    updates = []
    for index, decay in enumerate((WEIGHT_DECAY, WEIGHT_DECAY, 0.0)):
        direction, mean, variance = optimization.update_adam(gradients[index], means[index], variances[index])
        updates.append((log_factors[index] - learning_rate * (direction + decay * log_factors[index]), mean, variance))
    return optimization.pack_state(state, updates)
