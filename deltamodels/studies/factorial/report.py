"""The figures and report sections of a factorial study. Figures 1 to 4 and Tables 2 and 3 follow the paper."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, MaxNLocator

from deltamodels.studies.factorial import analysis
from deltamodels.studies.factorial.planning import (
    CONTROL,
    EXTRA_HYPERPARAMETERS,
    FACTORS,
    HYPERPARAMETERS,
    PAPER_HYPERPARAMETERS,
)
from deltamodels.studies.factorial.spec import FactorialSpec
from deltamodels.studies.plotting import create_panels, format_log_ticks
from deltamodels.studies.report import Finding, Listing, Plot, Section, Summary

# The paper's blue, red and yellow. The yellow is darker, for contrast on white; markers identify lines in grayscale.
METHOD_STYLES = {
    "base": {"color": "#1f4fd8", "marker": "o"},
    "difference": {"color": "#d62020", "marker": "s"},
    "difference_context": {"color": "#e6b800", "marker": "^"},
    CONTROL: {"color": "#666666", "marker": ".", "linestyle": "--"},
}
DEFAULT_STYLE = {"color": "#1a9850", "marker": "D"}
AXIS_LABELS = {"test_size": "test size", "seconds": "CPU seconds, with retrieval", "steps": "training steps"}
CLIPPING_NOTE = "R² below 0 may be cut off."
MAX_LISTED_TEST_SIZES = 4  # With more, the tables list only the paper's two. summary.json has all of them.


def draw_r2_range(axes: Axes, cells: pd.DataFrame, factor: str) -> None:
    """Draw Figure 1 or 3 on `axes`: the mean R² of `cells` at each level of `factor`, in a min-max band."""
    for method, method_cells in cells[cells[factor].notna()].groupby("method", observed=True):
        r2 = method_cells.groupby(factor)["r2"]
        _draw_line(axes, str(method), r2.mean())
        if method != CONTROL:
            _draw_band(axes, str(method), r2.min(), r2.max())
    _format_axes(axes, factor)


def draw_best_r2(axes: Axes, cells: pd.DataFrame, factor: str) -> None:
    """Draw Figure 2 or 4 on `axes`: the best R² of `cells` at each level of `factor`, averaged over seeds."""
    for method, means in analysis.average_cells(cells, ["seed"]).groupby("method", observed=True):
        if means[factor].notna().any():
            _draw_line(axes, str(method), means.groupby(factor)["r2"].max())
        else:
            _draw_horizontal_line(axes, str(method), means["r2"].max())
    _format_axes(axes, factor)


def draw_r2_by_budget(axes: Axes, cells: pd.DataFrame, unit: str) -> None:
    """Draw on `axes` the best R² within a budget of `unit` ("steps" or "seconds"). `cells` has one test size."""
    for method, means in analysis.average_cells(cells, analysis.REPLICATES).groupby("method", observed=True):
        if method == CONTROL or not (means[unit] > 0).any():
            _draw_horizontal_line(axes, str(method), means["r2"].max())
        else:
            best_r2 = means[means[unit] > 0].groupby(unit)["r2"].max().cummax()
            _draw_line(axes, str(method), best_r2, drawstyle="steps-post", markevery=list(best_r2.diff() != 0))
    _format_axes(axes, unit)
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
    format_log_ticks(axes.xaxis)


def _draw_intervals(axes: Axes, intervals: list[Finding], settings: str, title: str) -> None:
    axes.set_title(title)
    frame = pd.DataFrame([row for row in intervals if row["settings"] == settings])
    for method, rows in frame.groupby("method", sort=False):
        bounds = rows.set_index("test_size")[["mean", "lower", "upper"]].astype(float)
        _draw_line(axes, str(method), bounds["mean"])
        _draw_band(axes, str(method), bounds["lower"], bounds["upper"])
    _format_axes(axes, "test_size")


def _draw_line(axes: Axes, method: str, r2: pd.Series[float], **overrides: object) -> None:
    style = {"markersize": 3, "linewidth": 1.4, **METHOD_STYLES.get(method, DEFAULT_STYLE), **overrides}
    axes.plot(r2.index, r2, label=method)[0].set(**style)


def _draw_horizontal_line(axes: Axes, method: str, r2: float) -> None:
    axes.axhline(
        r2, label=method, linestyle="--", linewidth=1.2, color=METHOD_STYLES.get(method, DEFAULT_STYLE)["color"]
    )


def _draw_band(axes: Axes, method: str, lower: pd.Series[float], upper: pd.Series[float]) -> None:
    color = METHOD_STYLES.get(method, DEFAULT_STYLE)["color"]
    if len(lower) > 1:
        axes.fill_between(lower.index, lower, upper, color=color, alpha=0.14, linewidth=0)
    else:
        axes.vlines(lower.index, lower, upper, color=color, alpha=0.3, linewidth=5)


def _format_axes(axes: Axes, x_column: str) -> None:
    axes.set(xlabel=AXIS_LABELS.get(x_column, x_column), ylabel="R²")
    if x_column == "epochs":
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    # An untrained network can have an R² of -25, which would compress the axis. Each line's maximum stays visible.
    bottom = min(0.0, *(float(np.asarray(line.get_ydata()).max()) - 0.1 for line in axes.lines))
    if axes.get_ylim()[0] < bottom:
        top = min(axes.dataLim.ymax, 1.0)
        axes.set_ylim(bottom, top + 0.05 * (top - bottom))


def _build_plot(name: str, caption: str, *draw_functions: Callable[[Axes], None]) -> Plot:
    figure, panels = create_panels(len(draw_functions), max_columns=len(draw_functions))
    for axes, draw_panel in zip(panels, draw_functions, strict=True):
        draw_panel(axes)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=5)
    return Plot(name, figure, caption)


def build_sections(spec: FactorialSpec, results: pa.Table, summary: Summary) -> list[Section]:
    """Build the report sections of `spec` from its `results` and their `summary`."""
    cells = analysis.select_scored_cells(results)
    test_sizes = set(cells["test_size"])
    if len(test_sizes) > MAX_LISTED_TEST_SIZES:
        test_sizes = {analysis.find_nearest_test_size(cells, size) for size in (0.2, 0.8)}

    def filter_rows(key: str) -> list[Finding]:
        return [row for row in summary[key] if row["test_size"] is None or row["test_size"] in test_sizes]

    return [
        _build_peak_section(cells, filter_rows("peaks"), summary["best_cell"]),
        _build_retrieval_section(filter_rows("gains_over_retrieval"), filter_rows("recurrence")),
        _build_factor_section(cells, "test_size", figure_number=1),
        _build_factor_section(cells, "epochs", figure_number=3),
        _build_work_section(cells, filter_rows("work")),
        _build_source_count_section(summary["best_source_counts"]),
        _build_level_section(summary["levels"]),
        _build_seed_section(spec, summary["intervals"], filter_rows("intervals"), filter_rows("comparisons")),
        _build_variance_section(summary["variance_shares"]),
    ]


def _format_percent(fraction: float | None, sign: str = "") -> str | None:
    if fraction is None:
        return None
    return f"{100 * fraction:{sign}.1f}" if abs(fraction) < 1e4 else f"{100 * fraction:{sign}.2g}"


def _format_interval(row: Mapping[str, Any], sign: str = "") -> str | None:
    mean = _format_percent(row.get("mean"), sign)
    return mean if row.get("lower") is None else f"{mean} ± {_format_percent(row['upper'] - row['mean'])}"


def _build_peak_section(cells: pd.DataFrame, peaks: list[Finding], best_cell: Finding | None) -> Section:
    factors = PAPER_HYPERPARAMETERS + [factor for factor in EXTRA_HYPERPARAMETERS if cells[factor].nunique() > 1]
    labels = {"r2": "R² %", "best_r2": "best R² %"}
    if any(peak["restarts"] > 1 for peak in peaks):
        labels["median_r2"] = "median over restarts"
    rows = [
        [peak["method"], peak["test_size"], *map(peak.get, factors), *(_format_percent(peak[key]) for key in labels)]
        for peak in peaks
    ]
    caption = (
        "Table 3. The least epochs, then ntr, then nte within 0.2 points of each method's best R², averaged over "
        "seeds. knn is the control: the mean value of the sources, with no network."
    )
    notes = ["These settings were chosen on the test rows, so their scores are no estimate of accuracy on new data."]
    if best_cell:
        levels = ", ".join(f"{factor} {level}" for factor, level in best_cell.items())
        test_size = analysis.find_nearest_test_size(analysis.select_trainable_cells(cells))
        notes.append(f"The best network at test size {test_size:g}, averaged over seeds and restarts: {levels}.")
    header = ["method", "test size", *factors, *labels.values()]
    return Section("Peak performance", [Listing(header, rows, caption), *notes])


def _build_retrieval_section(gains: list[Finding], recurrence: list[Finding]) -> Section:
    rows = [
        [gain["method"], gain["test_size"], _format_percent(gain["r2"]), _format_percent(gain["knn_r2"])]
        + [_format_percent(gain[key], "+") for key in ("gain", "gain_on_same_sources")]
        for gain in gains
    ]
    header = ["method", "test size", "best R² %", "best knn R² %", "points added", "added on the same sources"]
    caption = "The last column compares the method's best setting with knn on the same nte sources."
    listings = [Listing(header, rows, caption)] if rows else []
    rows = [[row["test_size"], *map(_format_percent, (row["share"], row["nearly_share"]))] for row in recurrence]
    header = ["test size", "% equal in every feature", "% equal in all but one at most"]
    caption = (
        "Test rows that recur in training. Where many do, retrieval scores well by finding duplicates: if new rows "
        "will not recur like that, split by group or by time."
    )
    return Section("What the networks add to retrieval", [*listings, Listing(header, rows, caption)])


def _build_factor_section(cells: pd.DataFrame, factor: str, figure_number: int) -> Section:
    label, slug = factor.replace("_", " "), factor.replace("_", "-")
    if cells[factor].isna().all():
        return Section(label.capitalize(), [])
    caption = (
        f"Figure {figure_number}. R² by {label}. Lines are means over all other factors, and bands run from the "
        f"minimum to the maximum. {CLIPPING_NOTE}"
    )
    spread_plot = _build_plot(
        f"figure-{figure_number}-{slug}", caption, lambda axes: draw_r2_range(axes, cells, factor)
    )
    name = f"figure-{figure_number + 1}-best-by-{slug}"
    caption = f"Figure {figure_number + 1}. The best R² by {label}, averaged over seeds."
    best_plot = _build_plot(name, caption, lambda axes: draw_best_r2(axes, cells, factor))
    return Section(label.capitalize(), [spread_plot, best_plot])


def _build_work_section(cells: pd.DataFrame, work: list[Finding]) -> Section:
    title = "Are fewer epochs less work?"
    if not work:
        return Section(title, [])
    test_size = analysis.find_nearest_test_size(cells[cells["epochs"].notna()])
    cells = cells[cells["test_size"] == test_size]
    caption = f"The best R² within a budget of steps or seconds, at test size {test_size:g}. {CLIPPING_NOTE}"
    plot = _build_plot(
        "work", caption, *(partial(draw_r2_by_budget, cells=cells, unit=unit) for unit in ("steps", "seconds"))
    )
    rows = []
    for row in work:
        costs = row["epochs"], f"{row['steps']:,.0f}", f"{row['seconds']:.3f}"
        rows.append([row["method"], row["test_size"], _format_percent(row["r2"]), *costs])
    header = ["method", "test size", "R² % to reach", "epochs", "steps", "seconds"]
    caption = "The least work to reach one point under the weakest network's best R², minimized for each column."
    note = (
        "An epoch of a difference method has ntr times the steps of a base epoch, and its sources must be retrieved "
        "first. Seconds are CPU time for fitting and retrieval, without compiling."
    )
    return Section(title, [note, Listing(header, rows, caption), plot])


def _build_source_count_section(source_counts: list[Finding]) -> Section:
    header = ["method", "ntr, mean", "ntr, best", "nte, mean", "nte, best"]
    records: dict[str, Finding] = {}
    for row in source_counts:
        record = records.setdefault(row["method"], {"method": row["method"]})
        record |= {f"{row['factor']}, {criterion}": row[criterion] for criterion in ("mean", "best")}
    rows = [list(map(record.get, header)) for record in records.values()]
    caption = (
        "Table 2. The ntr and nte with the highest mean R² over all other factors, and with the highest R² of all."
    )
    return Section("Numbers of sources", [Listing(header, rows, caption)] if rows else [])


def _build_level_section(level_scores: list[Finding]) -> Section:
    methods = list(dict.fromkeys(row["method"] for row in level_scores))
    scores_by_level: dict[tuple[str, object], dict[str, str]] = {}
    for row in sorted(level_scores, key=lambda row: HYPERPARAMETERS.index(row["factor"])):
        text = f"{_format_percent(row['mean_r2'])} / {_format_percent(row['best_r2'])}"
        scores_by_level.setdefault((row["factor"], row["level"]), {})[row["method"]] = text
    rows = [[*key, *map(scores.get, methods)] for key, scores in scores_by_level.items()]
    caption = "Mean / best R² in percent at each level, over all other factors and averaged over seeds and restarts."
    return Section("Level by level", [Listing(["factor", "level", *methods], rows, caption)] if rows else [])


def _pair_best_with_all(rows: list[Finding], *keys: str) -> list[tuple[Finding, Finding]]:
    """Pair each row whose `settings` is "best" with the "all" row that has the same values of `keys`."""
    all_rows = {tuple(map(row.get, keys)): row for row in rows if row["settings"] == "all"}
    return [(row, all_rows.get(tuple(map(row.get, keys)), {})) for row in rows if row["settings"] == "best"]


def _build_seed_section(
    spec: FactorialSpec, all_intervals: list[Finding], intervals: list[Finding], comparisons: list[Finding]
) -> Section:
    parts: list[str | Listing | Plot] = [
        'Each method is scored twice. Its "best setting" has the best mean over seeds; as it is chosen on the test '
        'rows, it favors a method with many settings. "All settings" is the mean over its settings at the most '
        "epochs, poor ones included. That involves no selection, so it alone gets a p-value."
    ]
    has_several_seeds = any(row["seeds"] > 1 for row in all_intervals)
    if has_several_seeds:
        rows = [
            [best["method"], best["test_size"], best["seeds"], _format_interval(best), _format_interval(overall)]
            for best, overall in _pair_best_with_all(intervals, "test_size", "method")
        ]
        parts += [
            "The 95% intervals show how much the mean varies when this table is split again. It would vary more "
            "between different tables of the same kind."
            if spec.split.time is None and spec.split.table is None
            else "This split is the same for every seed, so the 95% intervals reflect only the random initial weights.",
            Listing(["method", "test size", "seeds", "R² %, best setting", "R² %, all settings"], rows),
            _build_plot(
                "intervals",
                "Mean R² over seeds, with 95% intervals.",
                lambda axes: _draw_intervals(axes, all_intervals, "best", title="best setting"),
                lambda axes: _draw_intervals(axes, all_intervals, "all", title="all settings"),
            ),
        ]
    else:
        parts.append("With one seed there are no intervals or p-values.")
    # A pooled comparison (`test_size` is None) duplicates a sole test size. With one seed, only pooled ones are useful.
    if len({row["test_size"] for row in all_intervals}) <= 1:
        comparisons = [row for row in comparisons if row["test_size"] is not None]
    elif not has_several_seeds:
        comparisons = [row for row in comparisons if row["test_size"] is None]
    rows = [
        [
            f"{best['method']} − {best['against']}",
            best["test_size"] or "all",
            _format_interval(best, "+"),
            f"{best['wins']} of {best['splits']}",
            _format_interval(overall, "+"),
            None if overall.get("p") is None else f"{overall['p']:.2g}",
        ]
        for best, overall in _pair_best_with_all(comparisons, "test_size", "method", "against")
    ]
    if rows:
        caption = "Points of R² on the same splits. p is a paired t-test over seeds, not corrected for the many pairs."
        parts.append(Listing(["pair", "test size", "best setting", "splits won", "all settings", "p"], rows, caption))
    return Section("Seeds and paired comparisons", parts)


def _build_variance_section(shares: Mapping[str, Mapping[str, float]]) -> Section:
    factors = [factor for factor in [*FACTORS, "interactions"] if any(factor in column for column in shares.values())]
    rows = [[factor, *(_format_percent(column.get(factor)) for column in shares.values())] for factor in factors]
    caption = "Each factor's main effect, in percent of the variance of R² within a method."
    if "networks" in shares:
        caption += " The last column takes the networks together, averaged over the factors that some of them lack."
    return Section("Shares of the variance", [Listing(["factor", *shares], rows, caption)] if rows else [])
