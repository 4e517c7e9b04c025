"""Fitting of the paper's three methods, and selection of their epochs, ntr and nte on a validation set."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from deltamodels.methods import get_method
from deltamodels.methods.difference import PaperMethod
from deltamodels.prediction.adaptation import FittedMethod
from deltamodels.training.dataset import Pairs, TrainingSet, build_self_pairs
from deltamodels.training.difference import mlp
from deltamodels.training.evaluation import MIN_ROWS_TO_HOLD_OUT, ValidationSet
from deltamodels.training.options import FitOptions
from deltamodels.training.tensorflow_backend import export_network
from deltamodels.training.trainer import FitResult, ProgressCallback

NTR_CANDIDATES = (8, 3)
MAX_PAIRS = 400_000  # A table that would exceed this has enough pairs with the smallest ntr.
MASKED_QUERY_STRIDE = 5  # One pair in this many is repeated with a query that omits its hidden cells.
MIN_STEPS, MAX_STEPS = 1000, 30_000
EARLY_STOPPING_FACTOR = 3  # The search stops after this multiple of the steps of its best checkpoint.


class _Selection(NamedTuple):
    epochs: int = 200  # The defaults apply to tables that are too small for a validation set.
    ntr: int = 3
    nte: int = 3
    weights: mlp.Weights | None = None  # Set if the checkpoint was trained on nearly all rows, and needs no refit.


def train_method(name: str, dataset: TrainingSet, options: FitOptions, progress: ProgressCallback) -> FitResult:
    """Select the unset `options`, fit the method `name` on `dataset`, and export its network."""
    method = get_method(name)
    assert isinstance(method, PaperMethod)
    config = mlp.NetworkConfig(method, options.hidden, options.activation, options.loss)
    weights = None
    tunable_fields = ("epochs", "ntr", "nte") if method.uses_cases else ("epochs",)
    if unset_fields := [field for field in tunable_fields if getattr(options, field) is None]:
        can_hold_out = len(dataset) >= MIN_ROWS_TO_HOLD_OUT
        selection = _select_options(config, dataset, options, progress) if can_hold_out else _Selection()
        options = options.model_copy(update={field: getattr(selection, field) for field in unset_fields})
        weights = selection.weights
    if weights is None:
        pairs = _build_training_pairs(method, dataset, min(options.ntr or 1, len(dataset) - 1))
        weights = next(iter_checkpoints(config, dataset, pairs, [options.epochs or 1], options.seed)).weights

    queries = dataset.space.states[:: max(1, len(dataset) // 256)]
    sample = method.build_pair_inputs(queries, np.roll(queries, 1, axis=0)[:, None])
    network = export_network(partial(mlp.apply_mlp, weights, config.activation), sample)
    nte = min(options.nte or 1, len(dataset)) if method.uses_cases else 0
    return FitResult(FittedMethod(method, network, nte), options)


def iter_checkpoints(
    config: mlp.NetworkConfig, dataset: TrainingSet, pairs: Pairs, epochs: Iterable[int], seed: int
) -> Iterator[mlp.Checkpoint]:
    """Train a network on `pairs` of rows of `dataset`, and yield a checkpoint at each of the ascending `epochs`."""
    encoded, values = dataset.space.states, dataset.schema.standardize_target(dataset.values)
    if dataset.schema.has_hidden_features:  # Append the rows with their hidden cells, which only queries use.
        encoded, values = np.concatenate([encoded, dataset.schema.encode(dataset.parsed)]), np.tile(values, 2)
        pairs = np.concatenate([pairs + np.array([len(dataset), 0], np.int32), pairs[::MASKED_QUERY_STRIDE]])
    return mlp.train_epochs(config, encoded, values, pairs, epochs, np.random.default_rng(seed))


def _build_training_pairs(method: PaperMethod, dataset: TrainingSet, ntr: int) -> Pairs:
    return dataset.build_pairs(ntr) if method.uses_cases else build_self_pairs(len(dataset))


def _select_options(
    config: mlp.NetworkConfig, dataset: TrainingSet, options: FitOptions, progress: ProgressCallback
) -> _Selection:
    validation = ValidationSet(dataset, options)
    training, trials = validation.training, []
    candidates = [ntr for ntr in NTR_CANDIDATES if ntr * len(dataset) <= MAX_PAIRS] or [min(NTR_CANDIDATES)]
    if not config.method.uses_cases:
        candidates = [1]
    elif options.ntr:
        candidates = [options.ntr]
    for index, candidate in enumerate(candidates):
        ntr = min(candidate, len(training) - 1)
        pairs = _build_training_pairs(config.method, training, ntr)
        pairs = pairs[~validation.held_out_mask[pairs].any(1)]
        epoch_grid = [options.epochs] if options.epochs else _build_epoch_grid(len(pairs))
        best_error, best_steps = np.inf, 0
        for epochs, steps, weights in iter_checkpoints(config, training, pairs, epoch_grid, options.seed):
            nte, error = validation.select_nte(config.method, mlp.build_network(weights, config.activation))
            trials.append((error, _Selection(epochs, ntr, nte, weights if training is dataset else None)))
            progress(0.8 * (index + epochs / epoch_grid[-1]) / len(candidates))
            if error < best_error:
                best_error, best_steps = error, steps
            elif steps > max(MIN_STEPS, EARLY_STOPPING_FACTOR * best_steps):
                break
    return min(trials)[1]


def _build_epoch_grid(pair_count: int) -> list[int]:
    """Return the epoch counts to evaluate, a geometric sequence with a ratio of about 4/3."""
    maximum = min(2000, max(8, MAX_STEPS // mlp.count_steps_per_epoch(pair_count)))
    return sorted({round(epochs) for epochs in np.geomspace(1, maximum, int(np.log(maximum) / np.log(4 / 3)) + 1)})
