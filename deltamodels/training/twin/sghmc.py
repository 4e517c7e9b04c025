"""Ensemble members drawn from a Bayesian posterior by stochastic-gradient Hamiltonian Monte Carlo (SGHMC).

Every parameter has a standard normal prior, and some are log scales: of a layer, a column, a column's roughness, or one
step function. The samples therefore ignore columns and steps without evidence, which suits small, noisy tables.
"""

from math import ceil
from typing import Any, NamedTuple

import numpy as np

from deltamodels.training.tensorflow_backend import tf
from deltamodels.training.twin import optimization
from deltamodels.training.twin.embeddings import CATEGORY, TREND
from deltamodels.training.twin.network import Architecture, Member, apply_member, build_table
from deltamodels.training.twin.optimization import TrainingData

ARCHITECTURE = Architecture(width=2, hidden=(32, 32))
BATCH_SIZE, MOMENTUM, STEP_SIZE = 128, 0.98, 2e-4
BURN_IN_FRACTION, SAMPLES_PER_CHAIN = 0.4, 5
NOISE_OFFSETS, NOISE_WIDTH = 8192, 32  # Reading one noise matrix at a random offset is faster than drawing new noise.


class _Parameters(NamedTuple):
    coefficients: Any  # (blocks, functions, width)
    log_gates: Any  # (padded_columns,)
    log_roughness: Any  # (padded_columns,)
    log_function_scales: Any  # (blocks, functions)
    log_layer_scales: Any  # For the table, the skip connection and each kernel.
    skip: Any
    kernels: list[Any]
    biases: list[Any]


class _Constants(NamedTuple):
    basis: Any
    block_columns: Any
    offsets: Any
    is_trend: Any  # (blocks, functions)
    prior_scales: Any  # (blocks, functions): the typical magnitude of each function that is not a trend.
    gate_scale: Any
    row_count: Any
    noise: Any


def sample_members(data: TrainingData, fold: int, step_count: int, rng: np.random.Generator) -> list[Member]:
    """Run one chain of `step_count` steps on `data` without `fold`, and return evenly spaced samples after burn-in."""
    layout, train_rows = data.layout, np.flatnonzero(data.folds != fold)
    shapes = ARCHITECTURE.get_kernel_shapes(len(layout.offsets))
    parameters = _Parameters(
        coefficients=rng.normal(0, 0.5, (*layout.basis_kinds.shape, ARCHITECTURE.width)),
        log_gates=np.zeros(len(layout.offsets)),
        log_roughness=np.zeros(len(layout.offsets)),
        log_function_scales=np.zeros(layout.basis_kinds.shape),
        log_layer_scales=np.zeros(len(shapes) + 2),
        skip=np.zeros((shapes[0][0], 1)),
        kernels=[rng.normal(0, 0.5, shape) for shape in shapes],
        biases=[rng.normal(0, 0.5 if fan_out > 1 else 0, (1, fan_out)) for _, fan_out in shapes],
    )
    zeros = [np.zeros_like(parameter) for parameter in tf.nest.flatten(parameters)]
    noise_row_count = NOISE_OFFSETS + sum(ceil(array.size / NOISE_WIDTH) for array in zeros)
    constants = _Constants(
        layout.basis,
        layout.block_columns,
        layout.offsets,
        is_trend=layout.basis_kinds == TREND,
        prior_scales=np.where(layout.basis_kinds == CATEGORY, 0.9, 0.3) * (layout.basis_kinds != TREND),
        gate_scale=(np.e * layout.column_count) ** -0.5,
        row_count=float(len(train_rows)),
        noise=rng.standard_normal((noise_row_count, NOISE_WIDTH), np.float32),
    )
    constants = optimization.to_tensors(constants)
    state = optimization.to_tensors(((parameters, zeros, zeros), 0.5))  # As unpacked in `_take_steps`.

    step_size = STEP_SIZE * min(1, (1000 / len(train_rows)) ** 0.5)
    last_call = (step_count - 1) // optimization.STEPS_PER_CALL
    sampled_calls = np.linspace(last_call, last_call * BURN_IN_FRACTION, SAMPLES_PER_CHAIN).astype(int)
    samples = []
    for call, (steps, rows) in enumerate(optimization.iter_batches(train_rows, BATCH_SIZE, step_count, rng)):
        temperatures = np.minimum(1, 1.5 * steps / (BURN_IN_FRACTION * step_count))
        schedule = np.column_stack([step_size * np.minimum(1, steps / 40), temperatures, np.maximum(0.01, 1 / steps)])
        noise_offsets = rng.integers(NOISE_OFFSETS, size=len(steps))
        state = _take_steps(state, constants, data.indices[rows], data.values[rows], schedule, noise_offsets)
        if call in sampled_calls:
            samples.append(_build_member(state[0][0], constants))
    return samples


def _build_member(parameters: _Parameters, constants: _Constants) -> Member:
    """Multiply the unit-scale `parameters` by their hierarchical scales (a non-centered parameterization)."""
    table_scale, skip_scale, *layer_scales = tf.unstack(tf.exp(0.7 * parameters.log_layer_scales))
    log_roughness = tf.gather(parameters.log_roughness, constants.block_columns)[:, None]
    scales = constants.is_trend + constants.prior_scales * tf.exp(log_roughness + parameters.log_function_scales - 0.5)
    gates = constants.gate_scale * table_scale * tf.exp(parameters.log_gates)
    width, hidden = ARCHITECTURE
    stds = [width**-0.5, *(1.5 * size**-0.5 for size in hidden[:-1]), hidden[-1] ** -0.5]
    table = build_table(constants.basis, parameters.coefficients * scales[:, :, None], gates, constants.block_columns)
    skip = parameters.skip * (skip_scale * stds[0])
    kernels = [kernel * (layer_scales[layer] * stds[layer]) for layer, kernel in enumerate(parameters.kernels)]
    return Member(table, skip, kernels, parameters.biases)


@optimization.compile_steps
def _take_steps(state: Any, constants: _Constants, indices: Any, values: Any, schedule: Any, noise_offset: Any) -> Any:
    """Take an SGHMC step, preconditioned by a moving average of squared gradients that estimates the curvature."""
    (parameters, velocities, curvatures), residual_variance = state
    step_size, temperature, ema_rate = tf.unstack(schedule)
    with tf.GradientTape() as tape:
        tape.watch(parameters)
        outputs = apply_member(_build_member(parameters, constants), constants.offsets, indices)
    residuals = outputs - values
    output_gradients = residuals * (constants.row_count / BATCH_SIZE / residual_variance)  # Gaussian likelihood.
    gradients = optimization.compute_gradients(tape, outputs, parameters, output_gradients)
    residual_variance = 0.95 * residual_variance + 0.05 * tf.reduce_mean(residuals * residuals) + 1e-6

    tensors, updates = tf.nest.flatten(parameters), []
    for parameter, gradient, velocity, curvature in zip(tensors, gradients, velocities, curvatures, strict=True):
        size = parameter.shape.num_elements()
        noise = tf.gather(constants.noise, noise_offset + tf.range(ceil(size / NOISE_WIDTH)))
        noise = tf.reshape(tf.reshape(noise, [-1])[:size], parameter.shape)
        noise_offset += ceil(size / NOISE_WIDTH)
        curvature += ema_rate * (gradient * gradient * (BATCH_SIZE / constants.row_count) - curvature)
        learning_rate = step_size * tf.math.rsqrt(curvature + 1)
        velocity = MOMENTUM * velocity - learning_rate * (gradient + parameter)  # The prior's gradient is `parameter`.
        velocity += tf.sqrt(2 * (1 - MOMENTUM) * temperature * learning_rate) * noise
        updates.append((parameter + velocity, velocity, curvature))
    return optimization.pack_state(state[0], updates), residual_variance
