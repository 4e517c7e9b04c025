"""Gradient descent for `twin`: the compiled loop that all its stages use, and the training of the optimized members.

These use Muon for the hidden kernels, Adam for the other weights, and an exponential moving average of the weights.
"""

from collections.abc import Callable, Iterator
from math import ceil
from typing import Any, NamedTuple

import numpy as np

from deltamodels._typing import Float32Array, Float64Array, IndexArray
from deltamodels.training.tensorflow_backend import tf
from deltamodels.training.twin.embeddings import STEP, EmbeddingLayout
from deltamodels.training.twin.network import Architecture, Member, apply_member, build_table, predict_mean

STEPS_PER_CALL, CHECKPOINT_COUNT = 50, 8
BETA_1, BETA_2 = 0.9, 0.99
LEARNING_RATE, WEIGHT_DECAY, EMA_RATE = 0.06, 0.05, 0.03
WARMUP_FRACTION, COOLDOWN_FRACTION = 0.05, 0.7
ROUGHNESS = ((0.2, 0.6), (0.06, 0.4))  # Scale of the step basis for each member of a pair. Folds alternate.
DISAGREEMENT_WEIGHT = 1 / 24  # The fraction of a pair's squared disagreement that remains in an ensemble of 12.
SHRINKAGE_ROWS = 1000  # With this many held-out rows, a pair's validation curve weighs as much as the mean curve.
# Three odd quintic polynomials whose composition maps a matrix's singular values close to 1.
NEWTON_SCHULZ_COEFFICIENTS = ((4.08, -6.89, 2.93), (3.74, -5.59, 2.30), (2.88, -3.14, 1.2))


class TrainingData(NamedTuple):
    """The rows that the ensemble members are trained on."""

    layout: EmbeddingLayout
    indices: Float32Array  # (rows, padded_columns): fractional indices into the embedding table.
    values: Float32Array  # (rows,): the standardized target.
    folds: IndexArray  # (rows,): the fold that holds each row out, or -1.


class OptimizerConfig(NamedTuple):
    """The size and training length of each optimized member."""

    architecture: Architecture
    batch_size: int
    step_count: int
    early_stopping: bool


class PairHistory(NamedTuple):
    """The checkpoints of two members that hold out the same fold, and the estimated ensemble error at each."""

    checkpoints: list[list[Member]]
    errors: list[float]


class _Weights(NamedTuple):
    coefficients: Any  # (blocks, functions, width)
    gates: Any  # (padded_columns,)
    skip: Any
    kernels: list[Any]
    biases: list[Any]


def compile_steps(take_step: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a loop of `state = take_step(state, constants, *feeds)` into XLA, with shapes independent of row count.

    The result has the same parameters, but each feed has a leading axis of up to STEPS_PER_CALL steps.
    """

    @tf.function(jit_compile=True, autograph=False)  # type: ignore[untyped-decorator]
    def run_loop(state: Any, constants: Any, feeds: list[Any], step_count: Any) -> Any:
        def run_iteration(index: Any, state: Any) -> tuple[Any, Any]:
            return index + 1, take_step(state, constants, *(feed[index] for feed in feeds))

        return tf.while_loop(lambda index, _: index < step_count, run_iteration, (0, state))[1]

    def run_steps(state: Any, constants: Any, *feeds: Any) -> Any:
        step_count = len(feeds[0])
        if step_count < STEPS_PER_CALL:
            feeds = tuple(np.resize(feed, (STEPS_PER_CALL, *feed.shape[1:])) for feed in feeds)
        return run_loop(state, constants, to_tensors(list(feeds)), tf.constant(step_count))

    return run_steps


def to_tensors(structure: Any) -> Any:
    """Convert the arrays and numbers in a nested `structure` to int32 and float32 tensors."""
    arrays = map(np.asarray, tf.nest.flatten(structure))
    arrays_32 = (array.astype(np.int32 if array.dtype.kind == "i" else np.float32, copy=False) for array in arrays)
    return tf.nest.pack_sequence_as(structure, [tf.constant(array) for array in arrays_32])


def iter_step_numbers(step_count: int) -> Iterator[IndexArray]:
    """Yield the numbers from 1 to `step_count`, in chunks of STEPS_PER_CALL."""
    for start in range(0, step_count, STEPS_PER_CALL):
        yield np.arange(start, min(start + STEPS_PER_CALL, step_count)) + 1


def iter_batches(
    rows: IndexArray, batch_size: int, step_count: int, rng: np.random.Generator
) -> Iterator[tuple[IndexArray, IndexArray]]:
    """Yield each call's step numbers and shuffled `rows` (steps, batch_size). Batches span epochs, so all are full."""
    queue = rows[:0]
    for steps in iter_step_numbers(step_count):
        row_count = len(steps) * batch_size
        if len(queue) < row_count:
            queue = np.r_[queue, rng.permuted(np.tile(rows, (ceil(row_count / len(rows)), 1)), axis=1).ravel()]
        yield steps, queue[:row_count].reshape(-1, batch_size)
        queue = queue[row_count:]


def compute_bias_correction(steps: IndexArray) -> Float64Array:
    """Return Adam's bias correction at each of the one-based `steps`."""
    return np.asarray(np.sqrt(1 - BETA_2**steps) / (1 - BETA_1**steps))


def update_adam(gradient: Any, mean: Any, variance: Any) -> tuple[Any, Any, Any]:
    """Return Adam's direction for `gradient`, without bias correction, and the new moments `mean` and `variance`."""
    mean = BETA_1 * mean + (1 - BETA_1) * gradient
    variance = BETA_2 * variance + (1 - BETA_2) * gradient * gradient
    return mean / (tf.sqrt(variance) + 1e-8), mean, variance


def compute_gradients(tape: Any, outputs: Any, weights: Any, output_gradients: Any = None) -> list[Any]:
    """Return the gradients of `outputs` for the nested `weights`, as a flat list of dense tensors."""
    return list(map(tf.convert_to_tensor, tape.gradient(outputs, tf.nest.flatten(weights), output_gradients)))


def pack_state(template: Any, updates: list[tuple[Any, ...]]) -> Any:
    """Regroup `updates`, one (weight, moment, ...) per tensor, as (weights, moments, ...) nested like `template`."""
    return tf.nest.pack_sequence_as(template, tf.nest.flatten(list(zip(*updates, strict=True))))


def train_member_pair(data: TrainingData, fold: int, config: OptimizerConfig, rng: np.random.Generator) -> PairHistory:
    """Train two members without the rows of `fold`, and validate their checkpoints on those rows.

    Averaging cancels part of each member's overfitting, so an ensemble should train longer than one member. The mean
    product of two members' residuals omits that part: it estimates the squared error of an infinite ensemble.
    """
    histories = [_train_member(data, fold, config, roughness, rng) for roughness in ROUGHNESS[fold % len(ROUGHNESS)]]
    checkpoints = [list(pair) for pair in zip(*histories, strict=True)]
    if len(checkpoints) == 1:
        return PairHistory(checkpoints, [0])
    indices, values = data.indices[data.folds == fold], data.values[data.folds == fold]
    errors = []
    for pair in checkpoints:
        first, second = (predict_mean([member], data.layout, indices) - values for member in pair)
        errors.append(float(np.mean(first * second + DISAGREEMENT_WEIGHT * (first - second) ** 2)))
    return PairHistory(checkpoints, errors)


def select_checkpoints(pairs: list[PairHistory], fold_size: int) -> list[list[Member]]:
    """Return the best checkpoint of each of `pairs`. A small `fold_size` is noisy, so errors shrink toward the mean."""
    errors = np.array([pair.errors for pair in pairs])
    weight = fold_size / (fold_size + SHRINKAGE_ROWS)
    best_indices = (weight * errors + (1 - weight) * errors.mean(0)).argmin(1)
    return [pair.checkpoints[index] for pair, index in zip(pairs, best_indices, strict=True)]


def _train_member(
    data: TrainingData, fold: int, config: OptimizerConfig, roughness: float, rng: np.random.Generator
) -> list[Member]:
    layout, step_count = data.layout, config.step_count
    basis = layout.basis * np.where(layout.basis_kinds == STEP, roughness, 1)[:, None]
    basis, block_columns, offsets = to_tensors((basis, layout.block_columns, layout.offsets))
    weights = to_tensors(_init_weights(layout, config.architecture, rng))
    zeros = [tf.zeros_like(weight) for weight in tf.nest.flatten(weights)]
    state = (weights, weights, zeros, zeros)  # The weights, their moving average, and Adam's two moments.
    checkpoints = []
    checkpoint_interval = STEPS_PER_CALL * max(1, step_count // (CHECKPOINT_COUNT * STEPS_PER_CALL))
    for steps, rows in iter_batches(np.flatnonzero(data.folds != fold), config.batch_size, step_count, rng):
        progress = steps / (step_count + 1)
        ramp = np.minimum(1, np.minimum(progress / WARMUP_FRACTION, (1 - progress) / COOLDOWN_FRACTION))
        ema_rates = np.maximum(EMA_RATE, 1 / steps)
        schedule = np.column_stack([LEARNING_RATE * ramp, compute_bias_correction(steps), ema_rates])
        state = _take_steps(state, (basis, block_columns, offsets), data.indices[rows], data.values[rows], schedule)
        if steps[-1] == step_count or (config.early_stopping and steps[-1] % checkpoint_interval == 0):
            checkpoints.append(_build_member(state[1], basis, block_columns))
    return checkpoints


def _init_weights(layout: EmbeddingLayout, architecture: Architecture, rng: np.random.Generator) -> _Weights:
    shapes = architecture.get_kernel_shapes(len(layout.offsets))
    stds = [(layout.column_count * architecture.width) ** -0.5, *(size**-0.5 for size in architecture.hidden)]
    stds[-1] /= 10
    coefficients = rng.normal(0, 0.2, (*layout.basis_kinds.shape, architecture.width))
    coefficients[:, 0] *= 3.5
    kernels = [rng.normal(0, std, shape) for std, shape in zip(stds, shapes, strict=True)]
    biases = [rng.normal(0, 0.3 if layer == 0 else 0, (1, fan_out)) for layer, (_, fan_out) in enumerate(shapes)]
    return _Weights(coefficients, np.ones(len(layout.offsets)), np.zeros((shapes[0][0], 1)), kernels, biases)


def _build_member(weights: _Weights, basis: Any, block_columns: Any) -> Member:
    table = build_table(basis, weights.coefficients, tf.nn.relu(weights.gates), block_columns)
    return Member(table, weights.skip, weights.kernels, weights.biases)


def _orthogonalize_matrix(matrix: Any) -> Any:
    """Approximate the nearest semi-orthogonal matrix to `matrix` by Newton-Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:
        return tf.transpose(_orthogonalize_matrix(tf.transpose(matrix)))
    matrix *= tf.math.rsqrt(tf.reduce_sum(matrix * matrix) + 1e-20)
    for linear, cubic, quintic in NEWTON_SCHULZ_COEFFICIENTS:
        gram = tf.matmul(matrix, matrix, transpose_b=True)
        matrix = linear * matrix + (cubic * gram + quintic * (gram @ gram)) @ matrix
    return matrix


@compile_steps
def _take_steps(state: Any, constants: Any, indices: Any, values: Any, schedule: Any) -> Any:
    """Take an optimizer step on the squared error of a batch: `indices` (batch_size, padded_columns) and `values`."""
    weights, averages, means, variances = state
    basis, block_columns, offsets = constants
    learning_rate, bias_correction, ema_rate = tf.unstack(schedule)
    with tf.GradientTape() as tape:
        tape.watch(weights)
        outputs = apply_member(_build_member(weights, basis, block_columns), offsets, indices)
    gradients = compute_gradients(tape, outputs, weights, (outputs - values) / values.shape[0])

    layer_count = len(weights.kernels)
    learning_rate_scales = _Weights(1.0, 1.0, 0.1, [0.12] * (layer_count - 1) + [0.5], [1.0] * layer_count)
    decays = _Weights(WEIGHT_DECAY, 0.0, WEIGHT_DECAY, [WEIGHT_DECAY] * layer_count, [0.0] * layer_count)
    flattened = map(tf.nest.flatten, (weights, averages, learning_rate_scales, decays, gradients, means, variances))
    updates = []
    for weight, average, scale, decay, gradient, mean, variance in zip(*flattened, strict=True):
        direction, mean, new_variance = update_adam(gradient, mean, variance)
        if any(weight is kernel for kernel in weights.kernels[:-1]):  # Muon: orthogonalized Nesterov momentum.
            direction = _orthogonalize_matrix(BETA_1 * mean + (1 - BETA_1) * gradient) * max(weight.shape) ** 0.5
        else:
            direction, variance = bias_correction * direction, new_variance
        weight -= learning_rate * (scale * direction + decay * weight)
        updates.append((weight, average + ema_rate * (weight - average), mean, variance))
    return pack_state(state, updates)
