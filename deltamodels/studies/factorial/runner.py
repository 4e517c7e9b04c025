"""Execution of one factorial unit: a single fit, scored at every level of epochs and nte."""

import time
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from deltamodels._typing import Float64Array, IndexArray
from deltamodels.errors import InputError, TrainingError
from deltamodels.methods import METHODS
from deltamodels.methods.base import Network
from deltamodels.methods.difference import PaperMethod
from deltamodels.prediction.predictor import PredictOptions
from deltamodels.prediction.queries import Queries
from deltamodels.preprocessing.case_ids import hash_rows
from deltamodels.studies.factorial.planning import CONTROL, CellGrid, parse_layer_sizes
from deltamodels.studies.factorial.spec import FactorialSpec
from deltamodels.studies.kinds import StudyData, StudyUnit
from deltamodels.training.dataset import build_pairs, build_self_pairs, build_study_set
from deltamodels.training.options import FitOptions
from deltamodels.training.splits import split_rows
from deltamodels.training.trainer import fit_method

if TYPE_CHECKING:  # `mlp` imports TensorFlow, which the control does not need.
    from deltamodels.training.difference.mlp import Checkpoint, NetworkConfig

PAIRS_PER_BLOCK = 16_384  # Amortizes the overhead of a network call, and bounds memory for any number of test rows.
WEIGHTS_PER_BATCH = 2_000_000  # Checkpoints share their inputs, so they are scored in batches of this total size.


class RetrievalResult(NamedTuple):
    """Source indices for the largest feasible ntr or nte, and the CPU time. A smaller count uses the first columns."""

    positions: IndexArray
    seconds: float


class TrainTestSplit:
    """One train/test split, with the encoding and retrieval results that all of its units share."""

    def __init__(self, spec: FactorialSpec, data: StudyData, test_size: float, seed: int) -> None:
        if "test_table" in data.tables:
            train_table, test_table = data.table, data.tables["test_table"]
        else:
            train_table, test_table = map(data.table.take, split_rows(data.table, spec.split, test_size, seed))
        self.training = build_study_set(train_table, spec.scaling)
        self.held_out = self.training.build_held_out(test_table)
        self.queries = self.training.schema.encode(self.held_out.parsed)
        self._seed = seed
        self._max_ntr = max((level for level in spec.ntr if level < len(train_table)), default=0)
        self._max_nte = max((level for level in spec.nte if level <= len(train_table)), default=0)
        exact_count, near_count = count_recurring_rows(self.training.parsed, self.held_out.parsed)
        self.row_counts = {"train_rows": len(train_table), "test_rows": len(test_table)}
        self.row_counts |= {"recurring_rows": exact_count, "nearly_recurring_rows": near_count}

    def get_case_sources(self, selection: str) -> RetrievalResult:
        """Return the "nearest" or "random" `selection` of other cases for each case, shape (case_count, max_ntr)."""
        if selection == "nearest":
            return self._nearest_case_sources
        case_count = len(self.training)
        offsets = 1 + self._draw_indices(case_count - 1, case_count, self._max_ntr, stream=0)
        return RetrievalResult((np.arange(case_count)[:, None] + offsets) % case_count, 0.0)

    def get_query_sources(self, selection: str) -> RetrievalResult:
        """Return the "nearest" or "random" `selection` of cases for each test row, shape (query_count, max_nte)."""
        if selection == "nearest":
            return self._nearest_query_sources
        return RetrievalResult(self._draw_indices(len(self.training), len(self.queries), self._max_nte, stream=1), 0.0)

    @cached_property
    def _nearest_case_sources(self) -> RetrievalResult:
        start_time = time.process_time()
        return RetrievalResult(self.training.find_nearest_others(self._max_ntr), time.process_time() - start_time)

    @cached_property
    def _nearest_query_sources(self) -> RetrievalResult:
        start_time = time.process_time()
        positions = self.training.space.index.search(self.queries, self._max_nte).positions
        return RetrievalResult(positions, time.process_time() - start_time)

    def _draw_indices(self, upper_bound: int, row_count: int, column_count: int, stream: int) -> IndexArray:
        # Drawing in column-major order makes a cell's sources independent of the other levels of ntr and nte.
        return np.random.default_rng([self._seed, stream]).integers(upper_bound, size=(column_count, row_count)).T


def count_recurring_rows(train_rows: Float64Array, test_rows: Float64Array) -> tuple[int, int]:
    """Count the parsed `test_rows` that equal one of `train_rows` in every feature, and in all but at most one."""
    train_hashes, test_hashes = _hash_values(train_rows), _hash_values(test_rows)
    # A row's hash is the sum of its values' hashes, so that one feature can be excluded by subtraction.
    train_sums, test_sums = train_hashes.sum(axis=0), test_hashes.sum(axis=0)
    near_matches = list(map(np.isin, test_sums - test_hashes, train_sums - train_hashes, strict=True))
    return int(np.isin(test_sums, train_sums).sum()), int(np.any(near_matches, axis=0).sum())


def _hash_values(rows: Float64Array) -> NDArray[np.uint64]:
    """Hash each value of `rows` together with its column index. The result has shape (feature_count, row_count)."""
    ones = np.ones(len(rows))
    return np.array([hash_rows(np.column_stack([ones * index, values, ones])) for index, values in enumerate(rows.T)])


class ErrorAccumulator:
    """Sums of signed, absolute and squared errors against `targets`, for an array of predictors with `shape`."""

    def __init__(self, targets: Float64Array, shape: tuple[int, ...]) -> None:
        self._targets = targets
        self._sums = np.zeros((3, *shape))

    def add_predictions(self, predictions: Float64Array, rows: slice = slice(None)) -> None:
        """Accumulate the errors of `predictions`, shape (*shape, row_count), for the test rows in `rows`."""
        errors = predictions - self._targets[rows]
        self._sums += errors.sum(axis=-1), np.abs(errors).sum(axis=-1), np.vecdot(errors, errors)

    def compute_scores(self) -> dict[str, Float64Array]:
        """Return each metric as scikit-learn defines it, in the target's units, with NaN where it is undefined."""
        bias, mae, mse = np.where(np.isfinite(self._sums).all(axis=0), self._sums / len(self._targets), np.nan)
        variance = self._targets.var() if np.ptp(self._targets) else np.nan
        return {"r2": 1 - mse / variance, "explained_variance": 1 - (mse - bias**2) / variance, "mae": mae, "mse": mse}


def score_estimates(split: TrainTestSplit, method: PaperMethod, networks: Sequence[Network]) -> ErrorAccumulator:
    """Score `networks` of a `method` that uses no cases on `split`. The scores have shape (len(networks), 1)."""
    target = split.training.schema.target
    errors = ErrorAccumulator(split.held_out.values, (len(networks), 1))
    for rows in _split_into_blocks(len(split.queries), PAIRS_PER_BLOCK):
        outputs = np.array([method.estimate_values(network, split.queries[rows]) for network in networks], float)
        errors.add_predictions(outputs[:, None] * target.scale + target.center, rows)
    return errors


def score_adaptations(
    split: TrainTestSplit,
    method: PaperMethod,
    networks: Sequence[Network],
    sources: IndexArray,
    nte_levels: Sequence[int],
) -> ErrorAccumulator:
    """Score `networks` of a difference `method` on `split`. The scores have shape (len(networks), len(nte_levels)).

    `sources` has shape (query_count, max(nte_levels)).
    """
    training = split.training
    errors = ErrorAccumulator(split.held_out.values, (len(networks), len(nte_levels)))
    for rows in _split_into_blocks(len(sources), max(1, PAIRS_PER_BLOCK // sources.shape[1])):
        positions = sources[rows]
        inputs = method.build_pair_inputs(split.queries[rows], training.space.states.take(positions, 0))
        outputs = np.array([network(inputs).reshape(positions.shape) for network in networks], float)
        adapted_values = training.values[positions] + outputs * training.schema.target.scale
        errors.add_predictions(_compute_prefix_means(adapted_values.swapaxes(1, 2), nte_levels), rows)
    return errors


def _compute_prefix_means(values: Float64Array, nte_levels: Sequence[int]) -> Float64Array:
    """Average the first nte sources: (..., source_count, query_count) to (..., len(nte_levels), query_count)."""
    counts = np.array(nte_levels)[:, None]
    return np.asarray(((np.arange(values.shape[-2]) < counts) / counts) @ values)


def _split_into_blocks(row_count: int, block_size: int) -> list[slice]:
    return [slice(start, start + block_size) for start in range(0, row_count, block_size)]


def run_unit(spec: FactorialSpec, data: StudyData, unit: StudyUnit) -> pa.Table:
    """Run `unit` of `spec` on `data`, and return its cells. A cell without a score has the reason in `error`."""
    grid, settings = CellGrid(spec, unit), unit.settings
    try:
        split = data.get_or_compute(
            unit.affinity, lambda: TrainTestSplit(spec, data, settings["test_size"], settings["seed"])
        )
        grid.constants |= split.row_counts
        with np.errstate(all="ignore"):  # Overflow in a diverged network is detected in its scores.
            _fill_grid(grid, split, settings)
    except (InputError, TrainingError) as error:
        grid.mark_failed(str(error))
    grid.mark_failed("r2 is undefined, because the test target is constant.", np.isfinite(grid.measurements["mse"]))
    grid.mark_failed("The fit diverged: its predictions are not finite.")
    return grid.to_table()


def _fill_grid(grid: CellGrid, split: TrainTestSplit, settings: dict[str, Any]) -> None:
    case_count = len(split.training)
    if settings.get("ntr", 0) >= case_count:
        raise InputError(f"ntr exceeds the {case_count - 1} other training rows of each case.", code="too_few_cases")
    nte_levels = [nte for nte in grid.nte if nte <= case_count]
    if len(nte_levels) < len(grid.nte):
        grid.mark_failed(f"nte exceeds the {case_count} training rows.", np.s_[:, len(nte_levels) :])
        if not nte_levels:
            return
    if settings["method"] == CONTROL:
        sources = split.get_query_sources(settings["sources"])
        grid.constants["retrieval_seconds"] = sources.seconds
        _record_predictions(grid, split, _compute_prefix_means(split.training.values[sources.positions.T], nte_levels))
        grid.measurements["steps"][:] = grid.measurements["fit_seconds"][:] = 0
    elif isinstance(method := METHODS[settings["method"]], PaperMethod):
        _run_paper_method(grid, split, settings, method, nte_levels)
    else:
        _run_trainer(grid, split, settings, nte_levels)


def _record_scores(grid: CellGrid, first_row: int, errors: ErrorAccumulator) -> None:
    for name, scores in errors.compute_scores().items():
        grid.measurements[name][first_row : first_row + scores.shape[0], : scores.shape[1]] = scores


def _record_predictions(grid: CellGrid, split: TrainTestSplit, predictions: Float64Array) -> None:
    """Score `predictions`, shape (nte levels, query_count), of a method that has no epochs factor."""
    errors = ErrorAccumulator(split.held_out.values, (1, len(predictions)))
    errors.add_predictions(predictions[None])
    _record_scores(grid, 0, errors)


def _run_paper_method(
    grid: CellGrid, split: TrainTestSplit, settings: dict[str, Any], method: PaperMethod, nte_levels: list[int]
) -> None:
    from deltamodels.training.difference.mlp import NetworkConfig, build_network, train_epochs

    training = split.training
    if method.uses_cases:
        case_sources = split.get_case_sources(settings["sources"])
        query_sources = split.get_query_sources(settings["sources"])
        pairs = build_pairs(case_sources.positions[:, : settings["ntr"]])
        grid.constants["retrieval_seconds"] = case_sources.seconds + query_sources.seconds
    else:
        pairs = build_self_pairs(len(training))
        grid.constants["retrieval_seconds"] = 0.0
    config = NetworkConfig(method, parse_layer_sizes(settings["hidden"]), settings["activation"], settings["loss"])
    inputs, targets = training.space.states, training.schema.standardize_target(training.values)
    rng = np.random.default_rng(settings["random_state"])
    checkpoints = train_epochs(config, inputs, targets, pairs, grid.epochs, rng)
    _compile_training_loop(config, *inputs.shape)

    first_row = 0
    for batch in _iter_checkpoint_batches(checkpoints, grid):
        networks: list[Network] = [build_network(checkpoint.weights, config.activation) for checkpoint in batch]
        if method.uses_cases:
            errors = score_adaptations(split, method, networks, query_sources.positions, nte_levels)
        else:
            errors = score_estimates(split, method, networks)
        _record_scores(grid, first_row, errors)
        first_row += len(batch)


@lru_cache(maxsize=16)
def _compile_training_loop(config: NetworkConfig, row_count: int, input_width: int) -> None:
    """Run one step on zeros. A worker compiles the loop only once, so `fit_seconds` must not include that time."""
    from deltamodels.training.difference.mlp import train_epochs

    zeros = np.zeros((row_count, input_width), np.float32)
    next(train_epochs(config, zeros, zeros[:, 0], build_self_pairs(1), [1], np.random.default_rng(0)))


def _iter_checkpoint_batches(checkpoints: Iterator[Checkpoint], grid: CellGrid) -> Iterator[list[Checkpoint]]:
    """Batch `checkpoints`, and record their steps and CPU time in `grid`. Divergence fails only the later epochs."""
    batch: list[Checkpoint] = []
    seconds = 0.0
    for row in range(len(grid.epochs)):
        start_time = time.process_time()
        try:
            batch.append(next(checkpoints))
        except TrainingError as error:
            grid.mark_failed(str(error), np.s_[row:])
            break
        seconds += time.process_time() - start_time
        grid.measurements["steps"][row], grid.measurements["fit_seconds"][row] = batch[-1].steps, seconds
        if len(batch) * sum(array.size for array in batch[0].weights) >= WEIGHTS_PER_BATCH:
            yield batch
            batch = []
    if batch:
        yield batch


def _run_trainer(grid: CellGrid, split: TrainTestSplit, settings: dict[str, Any], nte_levels: list[int]) -> None:
    """Score a method that chooses its architecture and epochs itself, through the training and serving code."""
    options = FitOptions(effort=settings["effort"], seed=settings["random_state"])
    start_time = time.process_time()
    fit = fit_method(settings["method"], split.training, options)
    fit_end_time = time.process_time()
    grid.measurements["fit_seconds"][:] = fit_end_time - start_time
    predictor = split.training.build_predictor({settings["method"]: fit.fitted})
    queries = Queries(split.held_out.parsed, lambda query_index, feature_index: None)
    predictions = []
    for nte in nte_levels or [0]:
        predictions.append(predictor.predict_batch(queries, PredictOptions(nte=nte or None)).values)
        grid.constants.setdefault("retrieval_seconds", time.process_time() - fit_end_time)
    _record_predictions(grid, split, np.array(predictions))
