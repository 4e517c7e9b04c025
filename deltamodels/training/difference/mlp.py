"""The paper's multilayer perceptron and its training loop. Batch gathering, gradients and Adam are one XLA program.

XLA compiles once per shape, which takes as long as thousands of steps. Rows, columns and the list of batches are
therefore padded to a few fixed sizes, the padding is masked, and the step count is a tensor.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import accumulate, pairwise
from math import ceil, prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from deltamodels._typing import Float32Array
from deltamodels.errors import TrainingError
from deltamodels.methods.base import Network
from deltamodels.methods.difference import PaperMethod
from deltamodels.training.dataset import Pairs
from deltamodels.training.options import Activation, Loss
from deltamodels.training.tensorflow_backend import tf

BATCH_SIZE, STEPS_PER_CALL = 128, 512
LEARNING_RATE, BETA_1, BETA_2, EPSILON = 1e-3, 0.9, 0.999, 1e-7  # Keras's defaults for Adam.
ACTIVATIONS: dict[Activation, Callable[[Any], Any]] = {
    "relu": tf.nn.relu,
    "tanh": tf.tanh,
    "sigmoid": tf.sigmoid,
    "elu": tf.nn.elu,
    "silu": lambda x: x * tf.sigmoid(x),
}
LOSSES: dict[Loss, Callable[[Any], Any]] = {
    "mse": tf.square,
    "mae": tf.abs,
    "huber": lambda error: tf.where(tf.abs(error) <= 1, tf.square(error) / 2, tf.abs(error) - 0.5),
}

Weights = list[Float32Array]  # Kernel, bias, kernel, bias and so on, in Keras's order.
Batches = NDArray[np.int32]  # (steps, BATCH_SIZE, 2): query and source rows, or -1 after the end of an epoch.


@dataclass(frozen=True)
class NetworkConfig:
    """The settings that determine the compiled program, together with the shape of the table."""

    method: PaperMethod
    hidden: tuple[int, ...]
    activation: Activation = "relu"
    loss: Loss = "mse"


class Checkpoint(NamedTuple):
    """The weights after a number of epochs and optimizer steps."""

    epochs: int
    steps: int
    weights: Weights


def init_glorot_weights(input_size: int, hidden: Sequence[int], rng: np.random.Generator) -> Weights:
    """Draw Glorot uniform kernels and zero biases, from `input_size` inputs through `hidden` layers to one output."""
    weights = []
    for fan_in, fan_out in pairwise([input_size, *hidden, 1]):
        limit = np.sqrt(6 / (fan_in + fan_out))
        weights += [rng.uniform(-limit, limit, (fan_in, fan_out)).astype(np.float32), np.zeros(fan_out, np.float32)]
    return weights


def apply_mlp(weights: Sequence[Any], activation: Activation, inputs: Any) -> Any:
    """Map the tensor `inputs` (rows, input_size) to (rows, 1), through dense layers and a linear output."""
    for kernel, bias in zip(weights[:-2:2], weights[1:-2:2], strict=True):
        inputs = ACTIVATIONS[activation](inputs @ kernel + bias)
    return inputs @ weights[-2] + weights[-1]


def build_network(weights: Weights, activation: Activation) -> Network:
    """Wrap `weights` as a network that runs in TensorFlow, which is faster than an ONNX export for a single use."""
    function, tensors = _trace_mlp(len(weights) // 2, activation), [tf.constant(array) for array in weights]
    return lambda inputs: np.asarray(function(tf.convert_to_tensor(inputs), *tensors))


@cache
def _trace_mlp(layer_count: int, activation: Activation) -> Any:
    matrix, vector = tf.TensorSpec([None, None]), tf.TensorSpec([None])
    function = tf.function(lambda inputs, *weights: apply_mlp(weights, activation, inputs), autograph=False)
    return function.get_concrete_function(matrix, *[matrix, vector] * layer_count)


def train_epochs(
    config: NetworkConfig,
    encoded: Float32Array,
    values: Float32Array,
    pairs: Pairs,
    epochs: Iterable[int],
    rng: np.random.Generator,
) -> Iterator[Checkpoint]:
    """Train on `pairs` of `encoded` rows and standardized `values`, and yield a checkpoint at each of `epochs`.

    `epochs` must ascend. A checkpoint does not depend on which others are requested. Epoch 0 only compiles the loop.
    """
    input_size = len(config.method.build_inputs(encoded[:0], encoded[:0])) * encoded.shape[1]
    loop = TrainingLoop(config, encoded, values, init_glorot_weights(input_size, config.hidden, rng))
    epochs_per_call = max(1, STEPS_PER_CALL // count_steps_per_epoch(len(pairs)))
    for start_epoch, end_epoch in pairwise([0, *epochs]):
        for epoch in range(start_epoch, max(1, end_epoch), epochs_per_call):
            loop.train_batches(shuffle_batches(pairs, min(epochs_per_call, end_epoch - epoch), rng))
        weights = loop.get_weights()
        if not all(np.isfinite(array).all() for array in weights):
            message = f"Training of {config.method.name} diverged by epoch {end_epoch}. Standardize the columns."
            raise TrainingError(message, code="training_diverged")
        yield Checkpoint(end_epoch, loop.step_count, weights)


def count_steps_per_epoch(pair_count: int) -> int:
    """Return the number of batches that hold `pair_count` pairs."""
    return ceil(pair_count / BATCH_SIZE)


def shuffle_batches(pairs: Pairs, epoch_count: int, rng: np.random.Generator) -> Batches:
    """Return the batches of `epoch_count` epochs, each a new permutation of `pairs`."""
    packed = np.full((epoch_count, count_steps_per_epoch(len(pairs)) * BATCH_SIZE), -1, np.int64)
    packed[:, : len(pairs)] = pairs.view(np.int64).T  # One int64 per pair shuffles faster than a row of two int32.
    for epoch in packed:
        rng.shuffle(epoch[: len(pairs)])
    return packed.view(np.int32).reshape(-1, BATCH_SIZE, 2)


class TrainingLoop:
    """The state of one fit: the padded `encoded` rows and `values`, the `weights`, and Adam's moments."""

    def __init__(self, config: NetworkConfig, encoded: Float32Array, values: Float32Array, weights: Weights) -> None:
        row_count, self._width = encoded.shape
        row_padding, column_padding = max(1 << 14, 1 << (row_count - 1).bit_length()) - row_count, -self._width % 8
        self._rows = tf.constant(np.pad(encoded, ((0, row_padding), (0, column_padding))))
        self._values = tf.constant(np.pad(values, (0, row_padding)))
        # A padded input is always 0, so its weights get no gradient, and `get_weights` removes them.
        blocks = weights[0].reshape(-1, self._width, weights[0].shape[1])
        weights = [np.pad(blocks, ((0, 0), (0, column_padding), (0, 0))).reshape(-1, blocks.shape[2]), *weights[1:]]
        self._shapes = tuple(array.shape for array in weights)
        flat_weights = np.concatenate([array.ravel() for array in weights])
        self._state = tf.constant(np.stack([flat_weights, np.zeros_like(flat_weights), np.zeros_like(flat_weights)]))
        self._program = _compile_loop(config, self._shapes, tuple(self._rows.shape))
        self.step_count = 0

    def train_batches(self, batches: Batches) -> None:
        """Take one Adam step on each of `batches`."""
        for start in range(0, max(1, len(batches)), STEPS_PER_CALL):
            chunk = batches[start : start + STEPS_PER_CALL]
            padded = np.empty((STEPS_PER_CALL, BATCH_SIZE, 2), np.int32)
            padded[: len(chunk)] = chunk
            counts = tf.constant(np.array([self.step_count, len(chunk)], np.int32))
            self._state = self._program(self._state, self._rows, self._values, tf.constant(padded), counts)
            self.step_count += len(chunk)

    def get_weights(self) -> Weights:
        """Return the current weights, without the padding."""
        parts = np.split(self._state.numpy()[0], list(accumulate(prod(shape) for shape in self._shapes[:-1])))
        kernel, *others = (part.reshape(shape) for part, shape in zip(parts, self._shapes, strict=True))
        blocks = kernel.reshape(-1, self._rows.shape[1], kernel.shape[1])
        return [blocks[:, : self._width].reshape(-1, kernel.shape[1]), *others]


@lru_cache(maxsize=64)
def _compile_loop(config: NetworkConfig, shapes: tuple[tuple[int, ...], ...], table_shape: tuple[int, int]) -> Any:
    sizes = [prod(shape) for shape in shapes]

    def compute_gradient(flat_weights: Any, rows: Any, values: Any, batch: Any) -> Any:
        mask = tf.cast(batch[:, 0] >= 0, tf.float32)
        query, source = tf.unstack(tf.maximum(batch, 0), axis=1)
        inputs = tf.concat(config.method.build_inputs(tf.gather(rows, query), tf.gather(rows, source)), axis=1)
        target = config.method.build_target(tf.gather(values, query), tf.gather(values, source))
        weights = [tf.reshape(part, shape) for part, shape in zip(tf.split(flat_weights, sizes), shapes, strict=True)]
        with tf.GradientTape() as tape:
            tape.watch(weights)
            errors = apply_mlp(weights, config.activation, inputs)[:, 0] - target
            loss = tf.reduce_sum(mask * LOSSES[config.loss](errors)) / tf.reduce_sum(mask)
        return tf.concat([tf.reshape(part, [-1]) for part in tape.gradient(loss, weights)], axis=0)

    def run_steps(state: Any, rows: Any, values: Any, batches: Any, counts: Any) -> Any:
        def take_step(index: Any, flat_weights: Any, mean: Any, variance: Any) -> tuple[Any, ...]:
            gradient = compute_gradient(flat_weights, rows, values, batches[index])
            mean += (gradient - mean) * (1 - BETA_1)
            variance += (gradient * gradient - variance) * (1 - BETA_2)
            step = tf.cast(counts[0] + index + 1, tf.float32)
            learning_rate = LEARNING_RATE * tf.sqrt(1 - BETA_2**step) / (1 - BETA_1**step)
            return index + 1, flat_weights - learning_rate * mean / (tf.sqrt(variance) + EPSILON), mean, variance

        return tf.stack(tf.while_loop(lambda index, *_: index < counts[1], take_step, (0, *tf.unstack(state)))[1:])

    return tf.function(
        run_steps, jit_compile=True, autograph=False
    ).get_concrete_function(
        tf.TensorSpec([3, sum(sizes)]),  # The flat weights and Adam's two moments.
        tf.TensorSpec(table_shape),
        tf.TensorSpec(table_shape[:1]),
        tf.TensorSpec([STEPS_PER_CALL, BATCH_SIZE, 2], tf.int32),
        tf.TensorSpec([2], tf.int32),  # The steps completed before this call, and the steps to run.
    )
