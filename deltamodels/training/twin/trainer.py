"""Fitting of `twin`, which predicts Σ softmax(−distance) × (value + g(query) − g(source)) over a query's sources.

Hidden features are missing in every source and in the retrieval space, so g also learns each row without them.

1. Screen the inputs of a very wide table, and lay out their embeddings (`embeddings`).
2. For each fold, train two members of g (`optimization`), and on a small table sample more (`sghmc`).
3. Weight these two ensembles by their out-of-fold predictions.
4. Learn the retrieval space and nte from g's out-of-fold residuals (`metric_learning`).
5. Assemble g and the retrieval space into one function (`network`), and export it.
"""

from concurrent.futures import Executor, Future, ThreadPoolExecutor, as_completed
from functools import partial
from itertools import chain
from math import ceil
from typing import Any, NamedTuple

import numpy as np
from joblib import cpu_count
from scipy.special import chdtrc

from deltamodels._runtime import single_blas_thread
from deltamodels._typing import Float32Array, IndexArray
from deltamodels.methods import get_method
from deltamodels.methods.twin import get_twin_inputs
from deltamodels.prediction.adaptation import FittedMethod
from deltamodels.training.dataset import TrainingSet
from deltamodels.training.options import FitOptions
from deltamodels.training.splits import sample_evenly
from deltamodels.training.tensorflow_backend import TensorFunction, export_network
from deltamodels.training.trainer import FitResult, ProgressCallback
from deltamodels.training.twin import network, sghmc
from deltamodels.training.twin.embeddings import EmbeddingLayout, build_layout
from deltamodels.training.twin.metric_learning import Residuals, learn_metric
from deltamodels.training.twin.optimization import OptimizerConfig, TrainingData, select_checkpoints, train_member_pair

MAX_THREADS = 8
MIN_ROWS_TO_HOLD_OUT, LARGE_TABLE_ROWS = 40, 50_000
MAX_SGHMC_ROWS, MIN_SGHMC_STEPS = 5000, 400
MIN_METRIC_ROWS, MAX_METRIC_ROWS = 400, 320_000  # A larger table is sampled, and the sample has all held-out rows.
MAX_NARROW_COLUMNS = 64  # Step time grows with columns, so wider tables get fewer steps, folds and embedding units.

# Defaults by row count, interpolated linearly.
FOLD_COUNTS = {2000: 8, 5000: 6, LARGE_TABLE_ROWS: 6, 2 * LARGE_TABLE_ROWS: 4}
FOLD_SIZES = {0: 0, 10_000: 1250, LARGE_TABLE_ROWS: 2000, 300_000: 6000}
OPTIMIZER_STEPS = {100: 300, 1000: 800, 5000: 900, 20_000: 1500, 300_000: 6000}
SGHMC_STEPS = {100: 1000, 400: 2000}
METRIC_STEPS = {500: 100, 5000: 400}

MAX_UNSCREENED_INPUTS, MIN_ROWS_PER_INPUT = 384, 2  # Inputs are screened only if both limits are violated.
MIN_TOP_INPUTS, ROWS_PER_TOP_INPUT, SCREENING_BINS = 32, 8, 8
EVENLY_SPACED_INPUTS = 128  # Also selected, since the top inputs can be redundant, like one band of a spectrum.
WEIGHT_PRIOR_MEAN, WEIGHT_PRIOR_STD = 0.3, 0.3  # The prior on the optimized ensemble's weight in g.
MIN_ENSEMBLE_WEIGHT = 0.12  # An ensemble with less weight does not justify its inference time.

_Ensemble = list[list[network.Member]]  # The members of each fold.


class _FitPlan(NamedTuple):
    fold_count: int
    fold_size: int  # Held-out rows per fold.
    optimizer: OptimizerConfig
    sghmc_steps: int  # Per fold. 0 disables sampling.
    metric_searches: int
    metric_steps: int


def train_method(name: str, dataset: TrainingSet, options: FitOptions, progress: ProgressCallback) -> FitResult:
    """Fit `twin` on `dataset`, select nte if `options` leaves it unset, and export the network."""
    encoder = get_twin_inputs(dataset.schema)
    inputs, values = encoder(dataset.parsed), dataset.schema.standardize_target(dataset.values)
    columns = screen_inputs(inputs, values)
    is_label = [encoder.is_label[column] for column in columns]
    masked_inputs = encoder(dataset.cases.parsed)[:, columns] if dataset.schema.has_hidden_features else None
    with single_blas_thread:  # The thread pool already uses every core.
        function, nte = _fit_network(inputs[:, columns], masked_inputs, is_label, values, options, progress)
    if len(columns) < inputs.shape[1]:
        function = network.add_input_selection(function, columns)
    exported = export_network(function, inputs[:: max(1, len(inputs) // 256)])
    fitted = FittedMethod(get_method(name), exported, min(nte, len(dataset)))
    return FitResult(fitted, options.model_copy(update={"nte": nte}))


def screen_inputs(inputs: Float32Array, values: Float32Array) -> IndexArray:
    """Select the columns of `inputs` that predict the standardized `values`. Among thousands, g finds no signal."""
    row_count, column_count = inputs.shape
    if column_count <= max(MAX_UNSCREENED_INPUTS, row_count // MIN_ROWS_PER_INPUT):
        return np.arange(column_count)
    ranking = np.argsort([_compute_p_value(cells, values) for cells in inputs.T], kind="stable")
    top_columns = ranking[: max(MIN_TOP_INPUTS, row_count // ROWS_PER_TOP_INPUT)]
    return np.union1d(top_columns, sample_evenly(column_count, EVENLY_SPACED_INPUTS))


def _compute_p_value(cells: Float32Array, values: Float32Array) -> float:
    """Return the smaller p-value of two chi-squared tests: a trend of `values` in rank, and unequal bin means."""
    ranks = np.sort(cells).searchsorted(cells)
    if not ranks.any():
        return 1
    trend_statistic = (values @ (ranks - ranks.mean())) ** 2 / (len(cells) * ranks.var())
    bins = ranks * SCREENING_BINS // len(cells)
    counts, sums = np.bincount(bins), np.bincount(bins, values)
    bin_statistic = np.sum(sums**2 / np.maximum(counts, 1))
    return float(min(chdtrc(1, trend_statistic), chdtrc(max(1, np.count_nonzero(counts) - 1), bin_statistic)))


def _plan_fit(row_count: int, column_count: int, options: FitOptions) -> _FitPlan:
    """Size the fit. A higher `options.effort` gives up to twice the folds, and beyond that only more steps."""

    def interpolate_default(defaults: dict[int, int]) -> float:
        return float(np.interp(row_count, list(defaults), list(defaults.values())))

    effort, can_hold_out = options.effort, row_count >= MIN_ROWS_TO_HOLD_OUT
    fold_scale, step_scale = min(2, effort**0.5), min(1, (MAX_NARROW_COLUMNS / column_count) ** 0.5)
    fold_count, fold_size = 2, 0
    if can_hold_out:
        fold_count = max(1, round(interpolate_default(FOLD_COUNTS) * fold_scale * max(0.5, step_scale)))
        fold_size = min(int(interpolate_default(FOLD_SIZES)), row_count // fold_count)

    def count_steps(batch_size: int, defaults: dict[int, int]) -> int:
        if options.epochs:
            return options.epochs * ceil((row_count - fold_size) / batch_size)
        return max(1, round(interpolate_default(defaults) * effort / fold_scale * step_scale))

    hidden, batch_size = ((64, 64, 64), 256) if row_count < LARGE_TABLE_ROWS else ((96, 96, 96), 512)
    architecture = network.Architecture(4 if column_count <= MAX_NARROW_COLUMNS else 2, hidden)
    early_stopping = can_hold_out and not options.epochs
    optimizer = OptimizerConfig(architecture, batch_size, count_steps(batch_size, OPTIMIZER_STEPS), early_stopping)
    sghmc_steps = count_steps(sghmc.BATCH_SIZE, SGHMC_STEPS)
    if row_count > MAX_SGHMC_ROWS or sghmc_steps < MIN_SGHMC_STEPS:
        sghmc_steps = 0
    metric_searches = 0
    if row_count >= MIN_METRIC_ROWS:
        metric_searches = 2 if row_count * effort < 5000 else 4
    metric_steps = round(interpolate_default(METRIC_STEPS) * max(0.25, fold_scale))
    return _FitPlan(fold_count, fold_size, optimizer, sghmc_steps, metric_searches, metric_steps)


def _fit_network(
    inputs: Float32Array,
    masked_inputs: Float32Array | None,
    is_label: list[bool],
    values: Float32Array,
    options: FitOptions,
    progress: ProgressCallback,
) -> tuple[TensorFunction, int]:
    """Fit g and the retrieval space to `inputs` (rows, columns). Return the assembled function and its nte.

    `masked_inputs` are the same rows as sources, without hidden cells, or None if no feature is hidden.
    """
    rng = np.random.default_rng(options.seed)
    all_inputs = inputs if masked_inputs is None else np.concatenate([inputs, masked_inputs])
    layout = build_layout(all_inputs, is_label, rng)
    plan = _plan_fit(len(inputs), layout.column_count, options)
    permutation, folds = rng.permutation(len(inputs)), np.full(len(inputs), -1)
    folds[permutation[: plan.fold_count * plan.fold_size]] = np.arange(plan.fold_count).repeat(plan.fold_size)
    all_values, all_folds = np.resize(values, len(all_inputs)), np.resize(folds, len(all_inputs))
    data = TrainingData(layout, layout.compute_padded_indices(all_inputs), all_values, all_folds)

    pool = ThreadPoolExecutor(min(MAX_THREADS, cpu_count()))
    try:
        ensembles = _train_ensembles(pool, plan, data, rng, progress)
        rows = np.sort(permutation[:MAX_METRIC_ROWS])
        indices, values, folds = data.indices[rows], values[rows], folds[rows]
        outputs = source_outputs = _predict_folds(pool, ensembles, layout, indices)
        if masked_inputs is not None:
            indices = data.indices[len(inputs) + rows]
            source_outputs = _predict_folds(pool, ensembles, layout, indices)
        weights = _fit_ensemble_weights(outputs, values, folds)
        as_query, as_source = ((values - np.tensordot(weights, array, 1)).T for array in (outputs, source_outputs))
        residuals = Residuals(as_query, as_source, folds)
        sample = indices[:: max(1, len(indices) // 500)]
        importances = np.mean([network.compute_importances(fold[-1], layout, sample) for fold in ensembles[-1]], axis=0)
        metric = learn_metric(
            pool, layout, indices, importances, residuals, options.nte, plan.metric_searches, plan.metric_steps, rng
        )
    finally:
        pool.shutdown(cancel_futures=True)

    blend = [(weight, list(chain(*ensemble))) for weight, ensemble in zip(weights, ensembles, strict=True) if weight]
    unseen_axis = network.build_unseen_axis(inputs, is_label)
    return network.assemble_network(layout, blend, metric.table, unseen_axis), metric.nte


def _train_ensembles(
    pool: Executor, plan: _FitPlan, data: TrainingData, rng: np.random.Generator, progress: ProgressCallback
) -> list[_Ensemble]:
    """Return the optimized ensemble, then the sampled one if any. Per-task generators make threading deterministic."""
    pairs, chains = [], []
    for fold in range(plan.fold_count):  # Interleave the two ensembles, so that their programs compile concurrently.
        pairs.append(pool.submit(train_member_pair, data, fold, plan.optimizer, *rng.spawn(1)))
        if plan.sghmc_steps:
            chains.append(pool.submit(sghmc.sample_members, data, fold, plan.sghmc_steps, *rng.spawn(1)))
    futures: list[Future[Any]] = [*pairs, *chains]
    for completed_count, future in enumerate(as_completed(futures), 1):
        future.result()
        progress(0.8 * completed_count / len(futures))
    optimized = select_checkpoints([future.result() for future in pairs], plan.fold_size)
    return [optimized, [future.result() for future in chains]] if chains else [optimized]


def _predict_folds(
    pool: Executor, ensembles: list[_Ensemble], layout: EmbeddingLayout, indices: Float32Array
) -> Float32Array:
    """Return the mean output of each fold's members at table `indices`, shape (ensembles, folds, rows)."""
    predict_fold = partial(network.predict_mean, layout=layout, indices=indices)
    return np.array([list(pool.map(predict_fold, ensemble)) for ensemble in ensembles])


def _fit_ensemble_weights(outputs: Float32Array, values: Float32Array, folds: IndexArray) -> Float32Array:
    """Return each ensemble's weight in g, by ridge regression on out-of-fold `outputs` (ensembles, folds, rows)."""
    rows = np.flatnonzero(folds >= 0)
    if len(outputs) == 1 or not len(rows):
        return np.array([1] if len(outputs) == 1 else [0, 1], np.float32)
    optimized, sampled = outputs[:, folds[rows], rows]
    difference = optimized - sampled
    noise_variance = min(np.mean((predictions - values[rows]) ** 2) for predictions in (optimized, sampled))
    penalty = noise_variance / WEIGHT_PRIOR_STD**2 + 1e-12
    weight = (difference @ (values[rows] - sampled) + penalty * WEIGHT_PRIOR_MEAN) / (difference @ difference + penalty)
    if weight < MIN_ENSEMBLE_WEIGHT:
        weight = 0
    elif weight > 1 - MIN_ENSEMBLE_WEIGHT:
        weight = 1
    return np.array([weight, 1 - weight], np.float32)
