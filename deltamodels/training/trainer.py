"""Dispatch to each method's trainer module, and concurrent fitting of several methods."""

from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from statistics import fmean
from threading import Event

from deltamodels.errors import InputError
from deltamodels.methods import get_method
from deltamodels.prediction.adaptation import FittedMethod
from deltamodels.training.dataset import TrainingSet
from deltamodels.training.options import FitOptions

REPORT_INTERVAL_SECONDS = 0.5
TRAINER_MODULES = {  # Each defines `train_method`. They are imported lazily, because they import TensorFlow.
    "base": "deltamodels.training.difference.trainer",
    "difference": "deltamodels.training.difference.trainer",
    "difference_context": "deltamodels.training.difference.trainer",
    "twin": "deltamodels.training.twin.trainer",
}

ProgressCallback = Callable[[float], None]  # Receives the completed fraction of a fit.
StageCallback = Callable[[float, str], None]  # Receives the completed fraction of all work, and the current stage.


@dataclass(frozen=True)
class FitResult:
    """A fitted method, and its options with the selected values filled in, for a refit on more rows."""

    fitted: FittedMethod
    options: FitOptions


def fit_method(
    method: str, dataset: TrainingSet, options: FitOptions, progress: ProgressCallback = lambda fraction: None
) -> FitResult:
    """Fit and export `method`. Unset `options` are selected on held-out rows, and `dataset` caps ntr and nte."""
    result: FitResult = import_module(TRAINER_MODULES[method]).train_method(method, dataset, options, progress)
    return result


def check_case_count(method: str, case_count: int, options: FitOptions) -> None:
    """Raise InputError if `case_count` is too small for `method`, or for the ntr or nte in `options`."""
    if not get_method(method).uses_cases:
        return
    if case_count < 2:  # scikit-learn's estimator checks require the words "1 sample".
        raise InputError(f"Method {method} requires 2 rows, but got {case_count} sample.", code="too_few_cases")
    for name, value, maximum in (("ntr", options.ntr, case_count - 1), ("nte", options.nte, case_count)):
        if value is not None and value > maximum:
            raise InputError(f"{name} is {value}, but {case_count} cases allow up to {maximum}.", code="too_few_cases")


def run_per_method[Result](
    task: Callable[[str, ProgressCallback], Result], methods: Sequence[str], report: StageCallback
) -> dict[str, Result]:
    """Run `task` for each of `methods`. Only the calling thread calls `report`, with a method's name as the stage.

    Methods with the first one's trainer share cached searches, so they run in sequence. The others run in a second
    thread: the paper's networks use one core, and `twin` leaves cores idle while it compiles and exports.
    """
    trainers = {method: import_module(TRAINER_MODULES[method]) for method in methods}
    foreground = [method for method in methods if trainers[method] is trainers[methods[0]]]
    fractions, canceled = dict.fromkeys(methods, 0.0), Event()

    def record_progress(method: str, fraction: float) -> None:
        if canceled.is_set():
            raise CancelledError
        fractions[method] = fraction

    def report_progress(method: str, fraction: float = 0) -> None:
        record_progress(method, max(fraction, fractions[method]))
        report(fmean(fractions.values()), method)

    results, pool = {}, ThreadPoolExecutor(1)
    try:
        background = [method for method in methods if method not in foreground]
        futures = {method: pool.submit(task, method, partial(record_progress, method)) for method in background}
        for method in foreground:
            report_progress(method)
            results[method] = task(method, partial(report_progress, method))
            record_progress(method, 1)
        for method, future in futures.items():
            report_progress(method)
            while wait([future], REPORT_INTERVAL_SECONDS).not_done:
                report_progress(method)
            results[method] = future.result()
    finally:
        canceled.set()
        pool.shutdown(cancel_futures=True)
    return {method: results[method] for method in methods}
