"""Training behavior on large tables, with the size thresholds lowered, and concurrent fitting of methods."""

import threading
import time
from unittest.mock import Mock

import numpy as np
import pytest

from deltamodels.datasets import make_synthetic_cars
from deltamodels.training.difference import trainer as difference_trainer
from deltamodels.training.evaluation import ValidationSet
from deltamodels.training.options import FitOptions
from deltamodels.training.pipeline import fit_and_evaluate
from deltamodels.training.splits import Split
from deltamodels.training.trainer import fit_method, run_per_method
from tests.support.training_sets import build_training_set


@pytest.fixture
def large_dataset(tmp_path, monkeypatch):
    """A training set of 1,500 rows, which exceeds the lowered thresholds."""
    monkeypatch.setattr("deltamodels.training.evaluation.MAX_ROWS_TO_REFIT", 500)
    monkeypatch.setattr("deltamodels.training.evaluation.MAX_VALIDATION_ROWS", 100)
    monkeypatch.setattr("deltamodels.training.dataset.MAX_PAIRED_CASES", 700)
    monkeypatch.setattr("deltamodels.training.dataset.MAX_TEST_ROWS", 150)
    monkeypatch.setattr(difference_trainer, "MAX_STEPS", 1500)
    return build_training_set(tmp_path, make_synthetic_cars(1500), "price")


def test_build_pairs_caps_cases_and_searches_all_rows(large_dataset):
    cases, sources = large_dataset.build_pairs(1).T

    encoded = large_dataset.space.states.astype(float)
    distances = np.linalg.norm(encoded[cases, None] - encoded, axis=2)
    distances[np.arange(700), cases] = np.inf
    assert len(set(cases)) == 700
    assert distances[np.arange(700), sources] == pytest.approx(distances.min(1))


def test_approximate_pairing_has_high_recall(tmp_path, monkeypatch):
    monkeypatch.setattr("deltamodels.training.dataset.MAX_EXACT_PAIRING_ROWS", 1000)
    dataset = build_training_set(tmp_path, make_synthetic_cars(3000), "price")

    cases, sources = dataset.build_pairs(1).T

    encoded = dataset.space.states
    approximate_distances = np.linalg.norm(encoded - encoded[sources], axis=1)
    exact_distances = np.linalg.norm(encoded - encoded[dataset.find_nearest_others(1)[:, 0]], axis=1)
    assert (cases != sources).all()
    assert np.mean(approximate_distances <= exact_distances + 1e-6) > 0.98


def test_fit_excludes_validation_rows_from_pairs_and_skips_refit(large_dataset, monkeypatch):
    options = FitOptions(ntr=3)
    iter_checkpoints = Mock(wraps=difference_trainer.iter_checkpoints)
    monkeypatch.setattr(difference_trainer, "iter_checkpoints", iter_checkpoints)

    result = fit_method("difference_context", large_dataset, options)

    iter_checkpoints.assert_called_once()
    pairs = iter_checkpoints.call_args.args[2]
    held_out_mask = ValidationSet(large_dataset, options).held_out_mask
    assert held_out_mask.sum() >= 100
    assert not held_out_mask[pairs].any()
    assert result.options.nte > 1  # If validation rows could retrieve themselves, nte=1 would be selected.


def test_evaluation_caps_test_rows(large_dataset):
    evaluation = fit_and_evaluate(["difference_context"], large_dataset, FitOptions(ntr=3), Split()).evaluation

    assert (evaluation.training_rows, evaluation.test_rows) == (pytest.approx(1200, abs=5), 150)
    assert evaluation.scores["difference_context"].rmse < evaluation.scores["knn"].rmse


def test_run_per_method_is_concurrent_and_reports_in_calling_thread():
    barrier, reporting_threads = threading.Barrier(2, timeout=60), set()

    def run_task(method, progress):
        progress(0.5)
        barrier.wait()
        return method.upper()

    def record_thread(fraction, method):
        reporting_threads.add(threading.get_ident())

    results = run_per_method(run_task, ["base", "twin"], record_thread)

    assert results == {"base": "BASE", "twin": "TWIN"}
    assert reporting_threads == {threading.get_ident()}


def test_run_per_method_cancels_background_task_on_failure():
    started, finished_methods = threading.Event(), []

    def run_task(method, progress):
        if method == "base":
            started.wait(60)
            raise ZeroDivisionError
        started.set()
        for _ in range(1000):
            progress(0)
            time.sleep(0.01)
        finished_methods.append(method)

    with pytest.raises(ZeroDivisionError):
        run_per_method(run_task, ["base", "twin"], lambda fraction, method: None)
    assert not finished_methods
