"""The figures and report sections of a learning-curve study, built from its summary."""

from collections.abc import Iterator, Sequence
from itertools import batched
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from deltamodels.studies.curves.analysis import FORECAST_MULTIPLES
from deltamodels.studies.curves.extrapolation import COVERAGE, MAX_SIZE_MULTIPLE, MIN_FORECAST_ANCHORS
from deltamodels.studies.curves.results import format_curve_name, format_levels, get_condition, group_curves
from deltamodels.studies.curves.spec import CurveSpec
from deltamodels.studies.plotting import create_panels, format_log_ticks
from deltamodels.studies.report import Finding, Listing, Plot, Section, Summary, truncate_listing

MARKERS = "osD^vP*Xph"
MAX_CURVES_PER_FIGURE = len(MARKERS)
MAX_LISTING_ROWS = 200
METRIC_LABELS = {"error_rate": "error rate", "rmse": "RMSE", "mse": "MSE", "mae": "MAE"}
INSUFFICIENT_DATA = "too few anchors or folds"

StyledCurves = list[tuple[Finding, dict[str, Any]]]  # The curves of one figure, each with its line style.


def _assign_figures(spec: CurveSpec, curves: list[Finding]) -> Iterator[StyledCurves]:
    """Yield each figure's curves, which differ in the last varied factor. Ordinal levels get a sequential colormap."""
    factor = (spec.varied_factors or ["learner"])[-1]
    for group in group_curves(curves, factor, get_condition):
        is_ordinal = factor != "learner" and len({curve["noise_distribution"] for curve in group} - {None}) < 2
        for batch in batched(group, MAX_CURVES_PER_FIGURE, strict=False):
            colors = colormaps["tab10"](np.arange(len(batch)))
            if is_ordinal:
                colors = colormaps["viridis"](np.linspace(0, 0.8, len(batch)))
            yield [
                (curve, {"color": tuple(color), "marker": marker, "markersize": 3, "linewidth": 1.3})
                for curve, color, marker in zip(batch, colors, MARKERS, strict=False)
            ]


def _draw_curves(curves: StyledCurves, metric_label: str) -> Figure:
    """Draw the mean test errors with their 95% bands, on linear, semi-log and log-log axes."""
    figure, (linear_axes, semi_log_axes, log_log_axes) = create_panels(3, max_columns=3)
    figure.set_figwidth(10.5)
    for axes in figure.axes:
        for curve, style in curves:
            axes.plot(curve["anchors"], curve["test_error"], label=curve["name"], **style)
            if curve["lower"]:
                band = curve["anchors"], curve["lower"], curve["upper"]
                axes.fill_between(*band, color=style["color"], alpha=0.12, linewidth=0)
        axes.set(xlabel="training rows", ylabel=metric_label)
    errors = [error for curve, _ in curves for error in curve["test_error"]]
    if min(errors) > 0:
        for axes in (semi_log_axes, log_log_axes):
            _set_log_y_axis(axes, min(errors) / 1.15, max(errors) * 1.15)
    _set_log_x_axis(log_log_axes)
    _add_legend(figure, linear_axes)
    return figure


def _draw_forecasts(curves: StyledCurves, metric_label: str) -> Figure:
    """Draw the training and test errors on the left, and the last six anchors with their forecast on the right."""
    figure, (error_axes, forecast_axes) = create_panels(2)
    for curve, style in curves:
        anchors, errors, color = curve["anchors"], curve["test_error"], style["color"]
        error_axes.plot(anchors, errors, label=curve["name"], **style)
        error_axes.plot(anchors, curve["train_error"], color=color, linewidth=1, linestyle=":")
        forecast_axes.plot(anchors[-6:], errors[-6:], **style)
        if forecast := curve["extrapolation"]:
            points = [forecast["last_anchor"], *forecast["expected"]]
            series = {key: [point[key] for point in points] for key in points[0]}
            forecast_axes.plot(series["rows"], series["error"], color=color, linewidth=1.2, linestyle="--")
            band = series["rows"], series["lower"], series["upper"]
            forecast_axes.fill_between(*band, color=color, alpha=0.15, linewidth=0)
    error_axes.set_title("test error, and training error (dotted)")
    forecast_axes.set_title("the last anchors, extrapolated")
    for axes in figure.axes:
        axes.set(xlabel="training rows", ylabel=metric_label)
        _set_log_x_axis(axes)
    _add_legend(figure, error_axes)
    return figure


def _set_log_x_axis(axes: Axes) -> None:
    axes.set(xscale="log", xlabel=f"{axes.get_xlabel()}, log scale")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 3) if axes.dataLim.xmax < 1000 * axes.dataLim.xmin else (1,)))
    format_log_ticks(axes.xaxis)


def _set_log_y_axis(axes: Axes, bottom: float, top: float) -> None:
    axes.set(yscale="log", ylim=(bottom, top), ylabel=f"{axes.get_ylabel()}, log scale")
    # Errors often span less than a power of ten, where `LogLocator` could give no tick at all.
    log_locator = LogLocator(subs=(1, 2, 5) if top < 1000 * bottom else (1,))
    axes.yaxis.set_major_locator(MaxNLocator(6) if top < 8 * bottom else log_locator)
    axes.yaxis.set_minor_locator(NullLocator())
    format_log_ticks(axes.yaxis)


def _add_legend(figure: Figure, axes: Axes) -> None:
    # Matplotlib's automatic legend would omit a learner whose name starts with an underscore.
    lines = [line for line in axes.lines if line.get_linestyle() == "-"]
    labels = [str(line.get_label()) for line in lines]
    figure.legend(lines, labels, loc="outside lower center", ncols=max(1, min(5, 110 // (8 + max(map(len, labels))))))
    figure.set_figheight(3.7)


def build_sections(spec: CurveSpec, summary: Summary) -> list[Section]:
    """Build the report sections of `spec` from its `summary`."""
    if not summary["curves"]:
        return [Section("Curves", ["No anchor has a score on all of its folds."])]
    figures, metric_label = list(_assign_figures(spec, summary["curves"])), METRIC_LABELS[summary["metric"]]
    return [
        _build_curve_section(spec, summary, figures, metric_label),
        _build_forecast_section(summary["curves"], figures, metric_label),
        _build_shape_section(summary),
        _build_comparison_section(summary["comparisons"]),
        _build_component_section(spec, summary["best_components"]),
        _build_small_anchor_section(summary["missing_classes"], summary["notes"]),
    ]


def _build_curve_section(spec: CurveSpec, summary: Summary, figures: list[StyledCurves], metric_label: str) -> Section:
    introduction = f"The task is {summary['task']}, on {spec.folds * len(spec.seeds):,} folds."
    # Curve names include only the varied factors, so the introduction states the constant ones.
    labels = format_levels(spec.list_conditions()[0])
    if constant_levels := [label for factor, label in labels.items() if factor not in spec.varied_factors]:
        introduction += f" All curves have: {', '.join(constant_levels)}."
    caption = f"Mean test {metric_label} with its 95% band over folds: linear axes, log error, and log–log."
    plots = [
        Plot(f"curves-{number}", _draw_curves(curves, metric_label), caption)
        for number, curves in enumerate(figures, 1)
    ]
    exclusions = [
        f"{curve['name']}: excluded at {_join_sizes(curve['anchors_left_out'])} rows, where some folds have no score."
        for curve in summary["curves"]
        if curve["anchors_left_out"]
    ]
    return Section("Curves", [introduction, *plots, *exclusions])


def _build_forecast_section(curves: list[Finding], figures: list[StyledCurves], metric_label: str) -> Section:
    title = "Would more rows help?"
    caption = (
        "Left: if test and training error are far apart at the last anchor, more rows can reduce the test error. "
        f"Right: the forecasts, with {COVERAGE:.0%} bands."
    )
    plots = [
        Plot(f"forecast-{number}", _draw_forecasts(figure_curves, metric_label), caption)
        for number, figure_curves in enumerate(figures, 1)
    ]
    curves = [curve for curve in curves if curve["extrapolation"]]
    if not curves:
        return Section(title, [f"A forecast needs {MIN_FORECAST_ANCHORS} anchors and 2 folds.", *plots])
    multiples = [f"{multiple}× the rows" for multiple in FORECAST_MULTIPLES]
    header = ("curve", "last anchor", *multiples, "miss", "last value's miss")
    caption = "The misses are from forecasting the last two anchors without them, and from repeating the one before."
    forecasts = Listing(header, list(map(_format_forecast_row, curves)), caption)
    rows = [
        (curve["name"], _format_number(estimate["error"]), *_format_required_rows(estimate))
        for curve in curves
        for estimate in curve["extrapolation"]["rows_needed"]
    ]
    caption = f"Not reachable means not with {MAX_SIZE_MULTIPLE:,} times the rows."
    required_rows = Listing(("curve", f"target {metric_label}", "training rows needed", "band"), rows, caption)
    return Section(title, [forecasts, truncate_listing(required_rows, MAX_LISTING_ROWS), *plots])


def _build_shape_section(summary: Summary) -> Section:
    header = ("curve", "not monotone", "not convex", "peaking", "dipping", "better fit")
    rows = [
        (curve["name"], *map(_format_violation, curve["shape"].values()), _format_decay(curve["decay"]))
        for curve in summary["curves"]
    ]
    introduction = (
        f"Paired t-tests across folds, corrected to {summary['alpha']:.0%} per test and curve. "
        '"Not shown" means no significant violation: with few folds, only large ones can be shown.'
    )
    return Section("Shapes", [introduction, Listing(header, rows)])


def _build_comparison_section(comparisons: list[Finding]) -> Section:
    rows = [
        (
            comparison["first"],
            comparison["second"],
            _format_number(comparison["last_gap"], "+"),
            *(_join_sizes(comparison[key]) for key in ("first_better_at", "second_better_at", "means_cross_at")),
            _join_sizes([crossing["rows"] for crossing in comparison["crossings"]]),
        )
        for comparison in sorted(comparisons, key=lambda comparison: not comparison["crossings"])
    ]
    header = ("first", "second", "gap", "first better at", "second better at", "means cross near", "significantly")
    caption = (
        "The gap is the first curve's error minus the second's at their last anchor; the rest is in training rows. "
        '"Better" is a two-sided test. Curves cross significantly when each is better somewhere by a one-sided test.'
    )
    listing = truncate_listing(Listing(header, rows, caption), MAX_LISTING_ROWS)
    return Section("Where curves cross", [listing] if rows else [])


def _build_component_section(spec: CurveSpec, findings: list[Finding]) -> Section:
    listings = []
    for finding in findings:
        rows = []
        for row in finding["anchors"]:
            tied_levels = ", ".join(str(level or "no PCA") for level in row["as_good"]) or None
            rows.append((f"{row['anchor']:,}", row["best"] or "no PCA", _format_number(row["test_error"]), tied_levels))
        caption = format_curve_name(spec.model_copy(update={"components": (None,)}), get_condition(finding))
        listings.append(Listing(("training rows", "best", "test error", "not significantly worse"), rows, caption))
    return Section("The best number of components", listings)


def _build_small_anchor_section(missing_classes: list[Finding], notes: list[Finding]) -> Section:
    parts: list[str | Listing] = []
    if missing_classes:
        header = ("training rows", "folds that lack a class", "test rows of such a class", "classes (folds)")
        rows = [
            (
                f"{row['anchor']:,}",
                f"{row['folds_lacking_a_class']} of {row['folds']}",
                f"{row['share_of_test_rows']:.1%}",
                ", ".join(f"{name} ({fold_count})" for name, fold_count in row["folds_lacking"].items()),
            )
            for row in missing_classes
        ]
        parts += [
            "No row is dropped. A test row whose class the anchor lacks counts as an error.",
            Listing(header, rows),
        ]
    if notes:
        listing = Listing(("note", "cells"), [(note["note"], f"{note['cells']:,}") for note in notes])
        parts.append(truncate_listing(listing, MAX_LISTING_ROWS))
    return Section("Rare classes and small anchors", parts)


def _format_forecast_row(curve: Finding) -> Sequence[str | None]:
    row: list[str | None] = [curve["name"], f"{_format_number(curve['test_error'][-1])} at {curve['anchors'][-1]:,}"]
    for point in curve["extrapolation"]["expected"]:
        error, lower, upper = (_format_number(point[key]) for key in ("error", "lower", "upper"))
        row.append(f"{error} ({lower} to {upper})")
    backtest = curve["extrapolation"]["backtest"]
    return row + [_format_number(backtest[key]) if backtest else None for key in ("forecast_miss", "last_value_miss")]


def _format_required_rows(estimate: Finding) -> tuple[str, str | None]:
    if estimate["verdict"] == "reached":
        return f"reached at {estimate['rows']:,}", None
    upper_bound = f"{estimate['most']:,}" if estimate["most"] else "never"
    band = f"{estimate['fewest']:,} to {upper_bound}" if estimate["fewest"] else None
    return f"{estimate['rows']:,}" if estimate["rows"] else "not reachable", band


def _format_violation(violation: Finding | None) -> str:
    if violation is None:
        return INSUFFICIENT_DATA
    if not violation["significant"]:
        return "not shown"
    anchors = " → ".join(f"{anchor:,}" for anchor in violation["anchors"])
    return f"by {_format_number(violation['size'])} at {anchors} (p = {violation['p']:.2g})"


def _format_decay(decay: Finding | None) -> str:
    if decay is None:
        return INSUFFICIENT_DATA
    return f"{decay['better']} (p = {decay['p']:.2g})" if decay["better"] else "undecided"


def _join_sizes(sizes: list[int]) -> str | None:
    return ", ".join(map(str, sizes)) or None


def _format_number(value: float, sign: str = "") -> str:
    return f"{value:{sign},.0f}" if abs(value) >= 999.5 else f"{value:{sign}.3g}"
