"""The findings of a factorial study in summary.json: the paper's Tables 2 and 3, and statistics that it omits."""

from collections.abc import Mapping
from itertools import combinations, product
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy.special import stdtr, stdtrit

from deltamodels.studies.factorial.planning import (
    CONTROL,
    FACTORS,
    HYPERPARAMETERS,
    PAPER_HYPERPARAMETERS,
    RESULT_SCHEMA,
)
from deltamodels.studies.report import Finding

PEAK_TOLERANCE = 0.002  # The paper's "within 0.2% of the maximum".
WORK_TOLERANCE = 0.01
CONFIDENCE = 0.95
REPLICATES = ["seed", "restart"]


def summarize_cells(results: pa.Table) -> Finding:
    """Return all findings for `results`, which has the schema `RESULT_SCHEMA`."""
    cells = select_scored_cells(results)
    seed_scores = _compute_seed_scores(cells)
    return {
        "best_cell": _find_best_cell(cells),
        "peaks": find_peak_cells(cells),
        "best_source_counts": _find_best_source_counts(cells),
        "levels": _compute_level_scores(cells),
        "gains_over_retrieval": _compute_gains_over_retrieval(cells),
        "recurrence": _compute_recurrence(cells),
        "work": _compute_required_work(cells),
        "intervals": _compute_intervals(seed_scores),
        "comparisons": _compare_methods(seed_scores),
        "variance_shares": _compute_variance_shares(cells),
    }


def select_scored_cells(results: pa.Table) -> pd.DataFrame:
    """Return the rows of `results` that have an R², with their total `seconds`. An inapplicable factor is NaN."""
    cells: pd.DataFrame = results.filter(results["r2"].is_valid()).to_pandas(strings_to_categorical=True)
    return cells.assign(seconds=cells["fit_seconds"] + cells["retrieval_seconds"])


def select_trainable_cells(cells: pd.DataFrame) -> pd.DataFrame:
    """Return `cells` without knn and random sources, which are controls and cannot be trained as a model."""
    return cells[(cells["method"] != CONTROL) & (cells["sources"] != "random")]


def average_cells(cells: pd.DataFrame, factors: list[str]) -> pd.DataFrame:
    """Average R², steps and seconds of `cells` over `factors`, so that a maximum does not select the easiest split.

    A setting with fewer cells than others of its method, because it diverged or has not finished, is dropped: its
    mean would be over different splits.
    """
    keys = [factor for factor in FACTORS if factor not in factors]
    groups = cells.groupby(keys, dropna=False, observed=True, sort=False)
    means = groups[["r2", "steps", "seconds"]].mean().assign(count=groups.size()).reset_index()
    return means[means["count"] == means.groupby(["method", "test_size"], observed=True)["count"].transform("max")]


def find_nearest_test_size(cells: pd.DataFrame, preferred_size: float = 0.2) -> float:
    """Return the test size in `cells` that is nearest to `preferred_size`."""
    return float(min(cells["test_size"].unique(), key=lambda size: abs(size - preferred_size)))


def find_peak_cells(cells: pd.DataFrame) -> list[Finding]:
    """Return Table 3 for `cells`: the least epochs, then ntr, then nte within `PEAK_TOLERANCE` of the best R²."""
    peaks = []
    for (test_size, method), means in average_cells(cells, ["seed"]).groupby(["test_size", "method"], observed=True):
        best_r2 = float(means["r2"].max())
        candidates = means[means["r2"] >= best_r2 - PEAK_TOLERANCE]
        peak = candidates.sort_values([*PAPER_HYPERPARAMETERS, "r2"], ascending=[True, True, True, False]).iloc[0]
        restart_maxima = means.groupby("restart", dropna=False)["r2"].max()
        peaks.append(
            {"test_size": test_size, "method": method, "r2": float(peak["r2"]), **_get_levels(peak, HYPERPARAMETERS)}
            | {"best_r2": best_r2, "median_r2": float(restart_maxima.median()), "restarts": len(restart_maxima)}
        )
    return peaks


def _list_applicable_factors(method_cells: pd.DataFrame, factors: list[str]) -> list[str]:
    return [factor for factor in factors if method_cells[factor].notna().any()]


def _select_complete_splits(method_cells: pd.DataFrame) -> pd.DataFrame:
    """Drop splits with missing cells. Otherwise a level that is infeasible on hard splits would have the best mean."""
    counts = method_cells.groupby(["test_size", "seed"])["r2"].transform("size")
    complete_cells: pd.DataFrame = method_cells[counts == counts.max()]
    return complete_cells


def _get_levels(cell: pd.Series[Any], factors: list[str]) -> Finding:
    """Return the JSON value in `cell` of each of `factors` that applies to it."""
    converters = {pa.int64(): int, pa.float64(): float, pa.string(): str}
    return {name: converters[RESULT_SCHEMA.field(name).type](cell[name]) for name in factors if pd.notna(cell[name])}


def _get_best_row(cells: pd.DataFrame) -> pd.Series[Any]:
    return cells.iloc[int(cells["r2"].argmax())]


def _find_best_cell(cells: pd.DataFrame) -> Finding | None:
    """Return the trainable levels with the best mean over seeds and restarts, at the test size nearest to 0.2."""
    cells = select_trainable_cells(cells)
    if cells.empty:
        return None
    means = average_cells(cells[cells["test_size"] == find_nearest_test_size(cells)], REPLICATES)
    return _get_levels(_get_best_row(means), ["method", *HYPERPARAMETERS])


def _find_best_source_counts(cells: pd.DataFrame) -> list[Finding]:
    """Return Table 2: the ntr and nte with the highest mean R², and with the highest single R²."""
    findings = []
    for method, method_cells in cells.groupby("method", observed=True):
        for factor in _list_applicable_factors(method_cells, ["ntr", "nte"]):
            means = _select_complete_splits(method_cells).groupby(factor)["r2"].mean().reset_index()
            best_mean_level, best_level = int(_get_best_row(means)[factor]), int(_get_best_row(method_cells)[factor])
            findings.append({"method": method, "factor": factor, "mean": best_mean_level, "best": best_level})
    return findings


def _compute_level_scores(cells: pd.DataFrame) -> list[Finding]:
    """Return the mean and best R² at each level of each varied hyperparameter, except epochs, which is plotted."""
    findings = []
    for method, method_cells in cells.groupby("method", observed=True):
        means = average_cells(_select_complete_splits(method_cells), REPLICATES)
        for factor in (name for name in HYPERPARAMETERS if name != "epochs" and means[name].nunique() > 1):
            for _, level_means in means.groupby(factor, observed=True):
                level = _get_levels(level_means.iloc[0], [factor])[factor]
                scores = {"mean_r2": float(level_means["r2"].mean()), "best_r2": float(level_means["r2"].max())}
                findings.append({"method": method, "factor": factor, "level": level, **scores})
    return findings


def _compute_gains_over_retrieval(cells: pd.DataFrame) -> list[Finding]:
    """Compare each method's best R² with the control's best, and with the control's R² on the same sources."""
    findings = []
    for test_size, means in average_cells(cells, REPLICATES).groupby("test_size"):
        control = means[means["method"] == CONTROL]
        if control.empty:
            continue
        for method, method_means in means[means["method"] != CONTROL].groupby("method", observed=True):
            best_row = _get_best_row(method_means)
            r2, knn_r2 = float(best_row["r2"]), float(control["r2"].max())
            matched_r2 = control[(control["nte"] == best_row["nte"]) & (control["sources"] == best_row["sources"])][
                "r2"
            ]
            matched_gain = float(r2 - matched_r2.iloc[0]) if len(matched_r2) else None
            gains = {"gain": r2 - knn_r2, "gain_on_same_sources": matched_gain}
            findings.append({"test_size": test_size, "method": method, "r2": r2, "knn_r2": knn_r2, **gains})
    return findings


def _compute_recurrence(cells: pd.DataFrame) -> list[Finding]:
    """Return the fraction of test rows that equal a training row in every feature, and in all but at most one."""
    count_columns = ["test_rows", "recurring_rows", "nearly_recurring_rows"]
    totals = cells.drop_duplicates(["test_size", "seed"]).groupby("test_size")[count_columns].sum()
    return [
        {"test_size": size, "share": float(exact_count / row_count), "nearly_share": float(near_count / row_count)}
        for size, row_count, exact_count, near_count in totals.itertuples()
    ]


def _compute_required_work(cells: pd.DataFrame) -> list[Finding]:
    """Return the minimum epochs, steps and seconds that each network needs for an R² that all networks reach."""
    findings = []
    for test_size, means in average_cells(cells[cells["epochs"].notna()], REPLICATES).groupby("test_size"):
        threshold = float(means.groupby("method", observed=True)["r2"].max().min()) - WORK_TOLERANCE
        for method, candidates in means[means["r2"] >= threshold].groupby("method", observed=True):
            epochs, steps, seconds = candidates[["epochs", "steps", "seconds"]].min()
            work = {"epochs": int(epochs), "steps": float(steps), "seconds": float(seconds)}
            findings.append({"test_size": test_size, "method": method, "r2": threshold, **work})
    return findings


def _compute_seed_scores(cells: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Return two tables of R², "best" and "all", with a row per (test size, seed) and a column per method.

    "best" uses the setting with the best mean over seeds, which favors the method with the most settings. Only "all",
    the mean over all settings at the maximum epochs, is therefore valid for a significance test.
    """
    best_scores, mean_scores = {}, {}
    for method, method_cells in cells.groupby("method", observed=True):
        means = average_cells(method_cells, ["restart"])
        groups = means.groupby(_list_applicable_factors(means, ["test_size", *HYPERPARAMETERS]), observed=True)
        means = means.assign(setting=groups.ngroup(), seed_count=groups["r2"].transform("size"))
        means = means.assign(mean_r2=groups["r2"].transform("mean"))
        means = means[means["seed_count"] == means.groupby("test_size")["seed_count"].transform("max")]
        best_settings = means.loc[means.groupby("test_size")["mean_r2"].idxmax(), "setting"]
        has_max_epochs = means["epochs"].isna() | (means["epochs"] == means["epochs"].max())
        best_scores[method] = means[means["setting"].isin(best_settings)].groupby(["test_size", "seed"])["r2"].mean()
        mean_scores[method] = means[has_max_epochs].groupby(["test_size", "seed"])["r2"].mean()
    tables = {"best": best_scores, "all": mean_scores}
    return {name: pd.DataFrame(scores).sort_index() for name, scores in tables.items() if scores}


def _run_t_test(sample: pd.Series[float]) -> tuple[Finding, float | None]:
    """Return Student's interval for the mean of `sample`, and the two-sided p-value against a mean of zero."""
    count, mean = len(sample), float(sample.mean())
    if count < 2:
        return {"seeds": count, "mean": mean, "lower": None, "upper": None}, None
    standard_error = float(sample.std()) / count**0.5
    half_width = float(stdtrit(count - 1, (1 + CONFIDENCE) / 2)) * standard_error
    p_value = float(2 * stdtr(count - 1, -abs(mean) / standard_error)) if standard_error else None
    return {"seeds": count, "mean": mean, "lower": mean - half_width, "upper": mean + half_width}, p_value


def _compute_intervals(seed_scores: Mapping[str, pd.DataFrame]) -> list[Finding]:
    return [
        {"settings": settings, "test_size": test_size, "method": method, **_run_t_test(scores[method].dropna())[0]}
        for settings, table in seed_scores.items()
        for test_size, scores in table.groupby("test_size")
        for method in scores.dropna(axis="columns", how="all")
    ]


def _compare_methods(seed_scores: Mapping[str, pd.DataFrame]) -> list[Finding]:
    """Compare each pair of methods on the same splits, over all test sizes (`test_size` is None) and at each."""
    findings = []
    for settings, table in seed_scores.items():
        pairs = list(combinations(sorted(table.columns, key=lambda method: method != CONTROL), 2))
        for (test_size, scores), (baseline, method) in product([(None, table), *table.groupby("test_size")], pairs):
            differences = (scores[method] - scores[baseline]).dropna()
            if differences.empty:
                continue
            # The splits of one seed share a permutation, so each seed is one observation for any number of test sizes.
            interval, p_value = _run_t_test(differences.groupby("seed").mean())
            pair = {"settings": settings, "test_size": test_size, "method": method, "against": baseline}
            counts = {"splits": len(differences), "wins": int((differences > 0).sum())}
            findings.append({**pair, **counts, **interval, "p": None if settings == "best" else p_value})
    return findings


def _compute_variance_shares(cells: pd.DataFrame) -> dict[str, dict[str, float]]:
    """Return each factor's main effect as a fraction of the variance of R², per method and across the networks."""
    grids = {str(method): method_cells for method, method_cells in cells.groupby("method", observed=True)}
    networks = cells[cells["epochs"].notna()]
    if networks["method"].nunique() > 1:
        # Averaging over the factors that apply to only some methods makes the design balanced again.
        grids["networks"] = average_cells(networks, [name for name in HYPERPARAMETERS if networks[name].isna().any()])
    return {name: _compute_main_effects(grid) for name, grid in grids.items() if 0 < grid["r2"].var(ddof=0) < np.inf}


def _compute_main_effects(grid: pd.DataFrame) -> dict[str, float]:
    total_variance = float(grid["r2"].var(ddof=0))
    # Failed cells unbalance the design and correlate its factors, so each effect is fitted to the previous residuals.
    residuals, shares = grid["r2"], {}
    for factor in (name for name in FACTORS if name in grid and grid[name].nunique() > 1):
        effect = residuals.groupby(grid[factor], observed=True).transform("mean")
        shares[factor] = float(effect.var(ddof=0)) / total_variance
        residuals = residuals - effect
    return {**shares, "interactions": float(residuals.var(ddof=0)) / total_variance}
