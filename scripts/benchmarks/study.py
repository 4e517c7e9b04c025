"""Time the paper's full grid against scikit-learn and Keras implementations on the same cores.

deltamodels runs in full, from files to reports. The peers are timed on a sample and extrapolated, and their times
exclude startup, reading and reports.
"""

import copy
import os
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import pairwise, product
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import cast

import click
import numpy as np
import psutil

from deltamodels._runtime import SINGLE_THREAD_ENVIRONMENT
from deltamodels.methods import METHODS
from deltamodels.methods.difference import PaperMethod
from deltamodels.studies.factorial.runner import TrainTestSplit, score_adaptations, score_estimates
from deltamodels.studies.factorial.spec import FactorialSpec
from deltamodels.studies.kinds import StudyData, load_study_data
from deltamodels.training.dataset import build_pairs, build_self_pairs
from scripts.public_data import data_option
from scripts.reproduce_paper import read_paper_spec, studies_option

BATCH_SIZE = 128
KERAS_FITS_PER_TABLE = 8
SCIKIT_LEARN_TEST_SIZES = (0.2, 0.5, 0.8)
"""The cost of a split is nearly linear in its test size, so three symmetric sizes represent all of them."""


def _time_reproduction(*arguments: object) -> float:
    """Run reproduce_paper with `arguments`, print its memory use, and return its duration in seconds."""
    start_time, megabytes = time.perf_counter(), []
    process = psutil.Popen([sys.executable, "-m", "scripts.reproduce_paper", *map(str, arguments)])
    while True:
        try:
            exit_code = process.wait(1)
            break
        except psutil.TimeoutExpired:
            megabytes.append(_measure_resident_megabytes(process))
    if exit_code:
        raise click.ClickException(f"scripts.reproduce_paper exited with status {exit_code}.")
    seconds = time.perf_counter() - start_time
    peaks = [f"{samples.max():,.0f}" for samples in np.array_split(megabytes, min(10, len(megabytes)))]
    click.echo(f"deltamodels: {seconds:.0f} s\n  peak MB of all processes, by tenth of the run: {', '.join(peaks)}")
    return seconds


def _measure_resident_megabytes(parent: psutil.Process) -> float:
    try:
        return sum(process.memory_info().rss for process in [parent, *parent.children(recursive=True)]) / 1e6
    except psutil.NoSuchProcess:
        return 0


def _list_network_configs(spec: FactorialSpec) -> list[tuple[PaperMethod, int]]:
    """Return the (method, ntr) combinations of `spec`."""
    methods = [cast(PaperMethod, METHODS[name]) for name in spec.methods]
    return [(method, ntr) for method in methods for ntr in (spec.ntr if method.uses_cases else [1])]


def _build_training_data(split: TrainTestSplit, method: PaperMethod, ntr: int) -> tuple[np.ndarray, np.ndarray]:
    training_set = split.training
    if method.uses_cases:
        pairs = build_pairs(split.get_case_sources("nearest").positions[:, :ntr])
    else:
        pairs = build_self_pairs(len(training_set))
    inputs = np.hstack(method.build_inputs(*training_set.space.states[pairs.T]))
    return inputs, method.build_target(*training_set.schema.standardize_target(training_set.values)[pairs.T])


def _score_networks(split: TrainTestSplit, method: PaperMethod, networks: list[Callable], nte: Sequence[int]) -> None:
    if method.uses_cases:
        sources = split.get_query_sources("nearest").positions[:, : max(nte)]
        score_adaptations(split, method, networks, sources, nte).compute_scores()
    else:
        score_estimates(split, method, networks).compute_scores()


def _estimate_scikit_learn_seconds(spec: FactorialSpec, data: StudyData) -> float:
    """Time one float32 fit per split, method and ntr, with the retrieval and scoring of deltamodels."""
    from sklearn import set_config
    from sklearn.neural_network import MLPRegressor

    set_config(assume_finite=True, skip_parameter_validation=True)
    start_time = time.perf_counter()
    for test_size in SCIKIT_LEARN_TEST_SIZES:
        split = TrainTestSplit(spec, data, test_size, 1)
        for method, ntr in _list_network_configs(spec):
            X, y = _build_training_data(split, method, ntr)
            model = MLPRegressor(hidden_layer_sizes=spec.hidden[0], alpha=0, batch_size=min(BATCH_SIZE, len(y)))
            networks: list[Callable] = []
            for start_epoch, end_epoch in pairwise([0, *spec.epochs]):
                for _ in range(start_epoch, end_epoch):
                    model.partial_fit(X, y)
                checkpoint = copy.copy(model)
                checkpoint.coefs_, checkpoint.intercepts_ = copy.deepcopy((model.coefs_, model.intercepts_))
                networks.append(lambda inputs, checkpoint=checkpoint: checkpoint.predict(inputs)[:, None])
            _score_networks(split, method, networks, spec.nte)
    return (time.perf_counter() - start_time) * len(spec.test_size) / len(SCIKIT_LEARN_TEST_SIZES)


def _fit_keras(X: np.ndarray, y: np.ndarray, hidden_sizes: tuple[int, ...], epochs: int) -> Callable:
    import keras

    layers = [keras.layers.Dense(size, activation="relu") for size in hidden_sizes]
    model = keras.Sequential([keras.Input(X.shape[1:]), *layers, keras.layers.Dense(1)])
    model.compile(loss="mse", optimizer="adam")
    model.fit(X, y, epochs=epochs, batch_size=BATCH_SIZE, verbose=0)
    return lambda inputs: model.predict(inputs, batch_size=len(inputs), verbose=0)


def _estimate_keras_seconds(spec: FactorialSpec, data: StudyData) -> float:
    """Time one fit per epochs value and one prediction per nte, without retrieval, at quantiles of the step count."""
    _fit_keras(np.zeros((2, 1)), np.zeros(2), (1,), 1)(np.zeros((2, 1)))  # Warm-up.
    fits = sorted(
        ((1 - test_size) * ntr * epochs, test_size, method.name, ntr, epochs)
        for test_size, (method, ntr), epochs in product(spec.test_size, _list_network_configs(spec), spec.epochs)
    )
    seconds = 0.0
    for quantile in (np.arange(KERAS_FITS_PER_TABLE) + 0.5) / KERAS_FITS_PER_TABLE:
        _, test_size, method_name, ntr, epochs = fits[int(quantile * len(fits))]
        split, method = TrainTestSplit(spec, data, test_size, 1), cast(PaperMethod, METHODS[method_name])
        X, y = _build_training_data(split, method, ntr)
        split.get_query_sources("nearest")  # Cache the retrieval before timing starts.
        nte_values, start_time = spec.nte if method.uses_cases else [1], time.perf_counter()
        network = _fit_keras(X, y, spec.hidden[0], epochs)
        for nte in nte_values:
            _score_networks(split, method, [network], [nte])
        seconds += time.perf_counter() - start_time
    return seconds * len(fits) / KERAS_FITS_PER_TABLE


PEERS = {"scikit-learn": _estimate_scikit_learn_seconds, "keras": _estimate_keras_seconds}


def _estimate_peer_seconds(peer: str, table_directory: Path, study_name: str) -> float:
    spec = read_paper_spec(study_name)
    return PEERS[peer](spec, load_study_data(spec, {"table": table_directory / spec.table}))


@click.command(help=__doc__)
@data_option
@studies_option
@click.option("--workers", default=2, show_default=True)
@click.option("--peer", "peers", multiple=True, type=click.Choice(PEERS), default=list(PEERS), help="Default: both.")
def main(data_directory: Path, study_names: tuple[str, ...], workers: int, peers: tuple[str, ...]) -> None:
    with TemporaryDirectory() as directory:
        table_flags = [f"--table={name}" for name in study_names]
        seconds = _time_reproduction("--data", data_directory, "--out", directory, "--workers", workers, *table_flags)
        os.environ.update(SINGLE_THREAD_ENVIRONMENT, TF_CPP_MIN_LOG_LEVEL="3")
        with ProcessPoolExecutor(workers, get_context("spawn")) as pool:
            for peer in peers:
                estimate_seconds = partial(_estimate_peer_seconds, peer, Path(directory, "tables"))
                durations = list(pool.map(estimate_seconds, study_names))
                peer_seconds = sum(durations) / workers
                click.echo(f"{peer}: {peer_seconds:,.0f} s extrapolated, {peer_seconds / seconds:.1f}× deltamodels")
                for name, duration in zip(study_names, durations, strict=True):
                    click.echo(f"  {name}: {duration:,.0f} s on one core")
