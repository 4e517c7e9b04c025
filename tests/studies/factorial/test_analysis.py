"""Findings for synthetic grids with known answers, and for the grids that the paper's authors published."""

from itertools import product

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy import stats

from deltamodels.studies.factorial.analysis import summarize_cells
from deltamodels.studies.factorial.planning import RESULT_SCHEMA

DEFAULT_CELL = {"test_size": 0.2, "seed": 1, "restart": 0, "steps": 1, "fit_seconds": 1.0, "retrieval_seconds": 0.0}
ROW_COUNTS = {"test_rows": 10, "recurring_rows": 0, "nearly_recurring_rows": 0}


def summarize_rows(rows):
    """Return the findings for the partial result `rows`, completed with default values."""
    return summarize_cells(pa.Table.from_pylist([DEFAULT_CELL | ROW_COUNTS | row for row in rows], RESULT_SCHEMA))


def summarize_grid(method, factors, r2_by_levels):
    """Return the findings for one `method`. The keys of `r2_by_levels` are tuples of levels of `factors`."""
    return summarize_rows(
        {"method": method, "r2": r2, **dict(zip(factors, levels, strict=True))} for levels, r2 in r2_by_levels.items()
    )


@pytest.mark.parametrize(
    ("file_name", "expected"),
    [("airfoil.csv", [(88.8, 392), (75.5, 262)]), ("students-mat.csv", [(76.7, 96), (53.5, 66)])],
)
def test_peaks_of_published_grids_match_table_3(data, file_name, expected):
    frame = pd.read_csv(data / "published" / file_name).round({"test_size": 2}).assign(method="base")
    peaks = [peak for peak in summarize_rows(frame.to_dict("records"))["peaks"] if peak["test_size"] in (0.2, 0.8)]
    assert [(round(100 * peak["r2"], 1), peak["epochs"]) for peak in peaks] == expected


def test_best_source_counts_distinguish_mean_from_maximum():
    summary = summarize_grid("difference", ("ntr", "nte"), {(1, 3): 0.9, (1, 4): 0.1, (2, 3): 0.5, (2, 4): 0.8})
    source_counts = [(row["factor"], row["mean"], row["best"]) for row in summary["best_source_counts"]]
    assert source_counts == [("ntr", 2, 1), ("nte", 3, 3)]


def test_level_means_exclude_splits_with_infeasible_cells():
    r2_by_levels = {(0.2, 1): 0.9, (0.2, 50): 0.8, (0.9, 1): 0.1, (0.9, 50): None}
    summary = summarize_grid("knn", ("test_size", "nte"), r2_by_levels)
    assert summary["best_source_counts"][0]["mean"] == 1
    assert [(row["level"], row["mean_r2"]) for row in summary["levels"]] == [(1, 0.9), (50, 0.8)]


def test_peak_has_minimum_epochs_within_tolerance_and_median_of_restarts():
    r2_by_levels = {(0, 1): 0.5, (0, 2): 0.6, (1, 1): 0.899, (1, 2): 0.9, (2, 1): 0.7, (2, 2): 0.1}
    (peak,) = summarize_grid("base", ("restart", "epochs"), r2_by_levels)["peaks"]
    assert (peak["epochs"], peak["r2"], peak["best_r2"], peak["median_r2"]) == (1, 0.899, 0.9, 0.7)


def test_best_cell_excludes_settings_that_lack_a_seed():
    summary = summarize_grid("base", ("epochs", "seed"), {(1, 1): 0.9, (1, 2): 0.3, (2, 1): 0.8, (2, 2): None})
    assert summary["best_cell"] == {"method": "base", "epochs": 1}


def test_gain_is_relative_to_best_control_and_to_same_sources():
    scores = [("knn", 1, 0.5), ("knn", 5, 0.7), ("difference", 1, 0.8), ("difference", 5, 0.75)]
    summary = summarize_rows({"method": name, "sources": "nearest", "nte": nte, "r2": r2} for name, nte, r2 in scores)
    (gain,) = summary["gains_over_retrieval"]
    assert (gain["gain"], gain["gain_on_same_sources"]) == pytest.approx((0.1, 0.3))


def test_work_counts_steps_and_retrieval_time_separately_from_epochs():
    rows = [{"method": "base", "epochs": epochs, "steps": 10 * epochs, "r2": 0.2 * epochs} for epochs in (1, 2, 3, 4)]
    rows.append({"method": "difference", "epochs": 1, "steps": 50, "retrieval_seconds": 2.0, "r2": 0.9})
    work = [(row["epochs"], row["steps"], row["seconds"]) for row in summarize_rows(rows)["work"]]
    assert work == [(4, 40, 1), (1, 50, 3)]


def test_intervals_and_comparisons_match_scipy():
    base_r2, difference_r2 = np.random.default_rng(0).normal(0.8, 0.05, (2, 6))
    summary = summarize_rows(
        {"method": method, "epochs": 1, "seed": seed, "r2": r2}
        for method, scores in {"base": base_r2, "difference": difference_r2}.items()
        for seed, r2 in enumerate(scores)
    )
    interval, comparison = summary["intervals"][0], summary["comparisons"][-1]
    one_sample_test, paired_test = stats.ttest_1samp(base_r2, 0), stats.ttest_rel(difference_r2, base_r2)
    assert (interval["lower"], interval["upper"]) == pytest.approx(one_sample_test.confidence_interval())
    assert (comparison["lower"], comparison["upper"]) == pytest.approx(paired_test.confidence_interval())
    assert comparison["p"] == pytest.approx(paired_test.pvalue)
    assert (comparison["method"], comparison["against"]) == ("difference", "base")
    assert comparison["wins"] == (difference_r2 > base_r2).sum()


def test_comparison_p_value_is_not_biased_by_setting_count():
    rng = np.random.default_rng(1)
    summary = summarize_rows(
        {"method": method, "nte": nte, "seed": seed, "r2": rng.normal(0.5, 0.1)}
        for method, setting_count in {"base": 1, "difference": 100}.items()
        for nte, seed in product(range(setting_count), range(20))
    )
    best_setting, _, all_settings, _ = summary["comparisons"]
    assert (best_setting["settings"], best_setting["p"]) == ("best", None)
    assert best_setting["mean"] > all_settings["mean"]
    assert all_settings["p"] > 0.05


def test_variance_shares_recover_known_effects():
    r2_by_levels = {(0.5 + a / 4, 2 + b): (3 * a + 2 * b + a * b) / 10 for a, b in product((-1, 1), repeat=2)}
    summary = summarize_grid("base", ("test_size", "epochs"), r2_by_levels)
    expected = {"test_size": 9 / 14, "epochs": 4 / 14, "interactions": 1 / 14}
    assert summary["variance_shares"] == {"base": pytest.approx(expected)}
