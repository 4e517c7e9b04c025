"""The compiled training loop and its ONNX export, with Keras as the reference."""

from functools import partial

import numpy as np
import pytest

from deltamodels.errors import TrainingError
from deltamodels.methods import METHODS
from deltamodels.training.dataset import build_pairs
from deltamodels.training.difference.mlp import (
    ACTIVATIONS,
    NetworkConfig,
    TrainingLoop,
    apply_mlp,
    init_glorot_weights,
    shuffle_batches,
    train_epochs,
)
from deltamodels.training.tensorflow_backend import export_network, tf
from tests.support.errors import raises_code

rng = np.random.default_rng(0)
X = rng.normal(size=(100, 5)).astype(np.float32)
Y = np.sin(X[:, 0]) + X[:, 1] * X[:, 2]
PAIRS = build_pairs(rng.integers(100, size=(100, 3)))
CONFIG = NetworkConfig(METHODS["difference_context"], (20, 10))


def build_keras_model(weights, activation):
    """Build the Keras equivalent of the MLP with `weights` and `activation`."""
    layers = [tf.keras.layers.Dense(len(bias), activation) for bias in weights[1:-2:2]]
    model = tf.keras.Sequential([tf.keras.Input(weights[0].shape[:1]), *layers, tf.keras.layers.Dense(1)])
    model.set_weights(weights)
    return model


@pytest.mark.parametrize(
    ("method", "activation", "loss"),
    [("base", "tanh", "huber"), ("difference", "elu", "mae"), ("difference_context", "relu", "mse")],
)
def test_training_loop_matches_keras_at_every_step(method, activation, loss):
    weights = init_glorot_weights(10 if method == "difference_context" else 5, (20, 10), np.random.default_rng(1))
    loop = TrainingLoop(NetworkConfig(METHODS[method], (20, 10), activation, loss), X, Y, weights)
    keras_model = build_keras_model(weights, activation)
    keras_model.compile("adam", loss, jit_compile=False)

    for batch in shuffle_batches(PAIRS, 8, np.random.default_rng(2)):
        queries, sources = batch[batch[:, 0] >= 0].T
        differences = X[queries] - X[sources]
        inputs = {"base": X[queries], "difference": differences, "difference_context": np.c_[X[queries], differences]}
        keras_model.train_on_batch(inputs[method], Y[queries] if method == "base" else Y[queries] - Y[sources])
        loop.train_batches(batch[None])
        for actual, expected in zip(loop.get_weights(), keras_model.weights, strict=True):
            np.testing.assert_allclose(actual, expected.value.numpy(), atol=1e-5)

    assert np.abs(loop.get_weights()[0] - weights[0]).max() > 0.01


def test_shuffle_batches_permutes_all_pairs_in_each_epoch():
    first_epoch, second_epoch = shuffle_batches(PAIRS, 2, np.random.default_rng(0)).reshape(2, -1, 2)

    assert sorted(first_epoch[:300].tolist()) == sorted(second_epoch[:300].tolist()) == sorted(PAIRS.tolist())
    assert first_epoch.tolist() != second_epoch.tolist()
    assert (first_epoch[300:] == -1).all()


def test_checkpoint_is_independent_of_earlier_checkpoints():
    (expected,) = train_epochs(CONFIG, X, Y, PAIRS, [200], np.random.default_rng(0))

    *_, actual = train_epochs(CONFIG, X, Y, PAIRS, [0, 1, 7, 200], np.random.default_rng(0))

    assert actual.steps == expected.steps == 600
    np.testing.assert_array_equal(actual.weights[0], expected.weights[0])


def test_train_epochs_raises_on_divergence():
    with raises_code("training_diverged", TrainingError):
        list(train_epochs(CONFIG, X * 1e30, Y, PAIRS, [2], np.random.default_rng(0)))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_exported_network_matches_keras(activation):
    (checkpoint,) = train_epochs(CONFIG, X, Y, PAIRS, [50], np.random.default_rng(0))
    inputs = np.random.default_rng(3).normal(size=(500, 10)).astype(np.float32)

    network = export_network(partial(apply_mlp, checkpoint.weights, activation), inputs[:4])

    expected = build_keras_model(checkpoint.weights, activation)(inputs).numpy()
    assert np.abs(network(inputs) - expected).max() < 1e-4 * Y.std()
