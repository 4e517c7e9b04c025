"""Measure training on small tables: steps per second against scikit-learn and Keras, and `deltamodels train`."""

import warnings
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import click
from sklearn.neural_network import MLPRegressor
from threadpoolctl import threadpool_limits

from deltamodels.methods.difference import DifferenceContext
from deltamodels.tables.loading import load_table
from deltamodels.training.dataset import TrainingSet
from deltamodels.training.difference.mlp import BATCH_SIZE, NetworkConfig, count_steps_per_epoch
from deltamodels.training.difference.trainer import iter_checkpoints
from deltamodels.training.tensorflow_backend import tf
from scripts.benchmarks.timing import describe_hardware, format_duration, format_number, format_table, time_call
from scripts.public_data import REGRESSION_TABLES, data_option
from tests.support.processes import run_cli

HIDDEN_SIZES = {"airfoil": (20, 10), "toyota": (50, 30)}
METHOD_FLAGS = {"all methods": [], "twin": ["--method=twin"], "difference_context": ["--method=difference_context"]}
NTR, STEP_COUNT = 5, 2500


def _time_best_of_two(function: Callable[[], object]) -> float:
    """Return the shorter duration of two calls, which excludes compilation."""
    return min(time_call(function), time_call(function))


def _measure_steps_per_second(path: Path, target: str, hidden_sizes: tuple[int, ...]) -> dict[str, float]:
    training_set, method = TrainingSet(load_table(path, target=target)), DifferenceContext()
    sources, states = training_set.find_nearest_others(NTR), training_set.space.states
    values = training_set.schema.standardize_target(training_set.values)
    inputs, targets = method.build_pair_inputs(states, states[sources]), (values[:, None] - values[sources]).ravel()
    steps_per_epoch = count_steps_per_epoch(len(inputs))
    epochs = STEP_COUNT // steps_per_epoch

    def fit_deltamodels() -> None:
        config = NetworkConfig(method, hidden_sizes)
        list(iter_checkpoints(config, training_set, training_set.build_pairs(NTR), [epochs], 0))

    def time_scikit_learn(thread_count: int) -> float:
        model = MLPRegressor(
            hidden_layer_sizes=hidden_sizes, batch_size=BATCH_SIZE, max_iter=epochs, n_iter_no_change=epochs
        )
        with threadpool_limits(thread_count), warnings.catch_warnings(action="ignore"):
            return _time_best_of_two(lambda: model.fit(inputs, targets))

    def time_keras(use_xla: bool) -> float:
        layers = [tf.keras.layers.Dense(size, "relu") for size in hidden_sizes]
        model = tf.keras.Sequential([tf.keras.Input(inputs.shape[1:]), *layers, tf.keras.layers.Dense(1)])
        model.compile("adam", "mse", jit_compile=use_xla, steps_per_execution=steps_per_epoch)
        return _time_best_of_two(lambda: model.fit(inputs, targets, batch_size=BATCH_SIZE, epochs=epochs, verbose=0))

    durations = {
        "deltamodels": _time_best_of_two(fit_deltamodels),
        "MLPRegressor": min(time_scikit_learn(1), time_scikit_learn(2)),
        "Keras": min(time_keras(use_xla=True), time_keras(use_xla=False)),
    }
    return {name: epochs * steps_per_epoch / seconds for name, seconds in durations.items()}


def _time_train_command(path: Path, target: str, flags: list[str]) -> float:
    with TemporaryDirectory() as home:
        return time_call(lambda: run_cli("train", path, "--target", target, "--home", home, *flags))


@click.command(help=__doc__)
@data_option
def main(data_directory: Path) -> None:
    rate_rows, command_rows = [], []
    for name, hidden_sizes in HIDDEN_SIZES.items():
        path, target = data_directory / REGRESSION_TABLES[name].path, REGRESSION_TABLES[name].target
        rates = _measure_steps_per_second(path, target, hidden_sizes)
        speedup = rates["deltamodels"] / max(rates["MLPRegressor"], rates["Keras"])
        rate_rows.append([f"{name} {hidden_sizes}", *map(format_number, rates.values()), f"{speedup:.1f}×"])
        durations = [_time_train_command(path, target, flags) for flags in METHOD_FLAGS.values()]
        command_rows.append([name, *map(format_duration, durations)])
    click.echo(f"Steps per second on {describe_hardware()}\n")
    click.echo(format_table(["table (layers)", *rates, "to the faster peer"], rate_rows))
    click.echo(f"\n`deltamodels train` from a cold start\n\n{format_table(['table', *METHOD_FLAGS], command_rows)}")
