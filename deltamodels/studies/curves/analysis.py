"""The findings of a learning-curve study in summary.json."""

import json
from collections import Counter
from itertools import combinations, pairwise
from operator import attrgetter

import numpy as np
import pyarrow as pa
from scipy.special import stdtrit

from deltamodels._typing import Float64Array
from deltamodels.studies.curves import shape_tests
from deltamodels.studies.curves.extrapolation import EXPONENTS, MIN_FORECAST_ANCHORS, Forecast, run_backtest
from deltamodels.studies.curves.results import Curve, align_curves, build_curves, group_curves
from deltamodels.studies.curves.shape_tests import ALPHA
from deltamodels.studies.curves.spec import CurveSpec
from deltamodels.studies.report import Finding

FORECAST_MULTIPLES = (2, 10)  # Of the last anchor.


def summarize_cells(spec: CurveSpec, cells: pa.Table) -> Finding:
    """Return all findings for any subset of the `cells` of `spec`."""
    curves, metrics = build_curves(spec, cells), cells["metric"].drop_null()
    metric = metrics[0].as_py() if len(metrics) else None
    groups = {factor: group_curves(curves, factor, attrgetter("condition")) for factor in spec.varied_factors}
    comparisons = [
        _compare_pair(factor, first, second)
        for factor in groups
        for group in groups[factor]
        for first, second in combinations(group, 2)
    ]
    note_counts = cells["note"].drop_null().value_counts().to_pylist()
    return {
        "task": metric and ("classification" if metric == "error_rate" else "regression"),
        "metric": metric,
        "alpha": ALPHA,
        "curves": [_describe_curve(curve, spec.wanted_error) for curve in curves],
        "comparisons": list(filter(None, comparisons)),
        "best_components": list(filter(None, map(_find_best_components, groups.get("components", [])))),
        "missing_classes": _summarize_missing_classes(cells),
        "notes": [{"note": entry["values"], "cells": entry["counts"]} for entry in note_counts],
    }


def _describe_curve(curve: Curve, target_errors: tuple[float, ...] | None) -> Finding:
    """Describe `curve`. A statistic is None if it needs more folds or anchors than the curve has."""
    fold_count, means = len(curve.test_errors), curve.test_errors.mean(0)
    lower, upper = None, None
    if fold_count > 1:
        half_width = stdtrit(fold_count - 1, 1 - ALPHA / 2) * curve.test_errors.std(0, ddof=1) / fold_count**0.5
        lower, upper = np.maximum(means - half_width, 0).tolist(), (means + half_width).tolist()
    can_fit = fold_count > 1 and len(curve.anchors) >= MIN_FORECAST_ANCHORS
    return {
        "name": curve.name,
        **curve.condition._asdict(),
        "folds": fold_count,
        "anchors": curve.anchors.astype(int).tolist(),
        "anchors_left_out": curve.excluded_anchors,
        "train_error": curve.train_errors.mean(0).tolist(),
        "test_error": means.tolist(),
        "lower": lower,
        "upper": upper,
        "shape": {name: _describe_violation(curve, name) for name in shape_tests.VIOLATIONS},
        "decay": _describe_decay(curve) if can_fit else None,
        "extrapolation": _describe_forecast(curve, target_errors) if can_fit else None,
    }


def _describe_violation(curve: Curve, name: str) -> Finding | None:
    detect_violation, min_anchors = shape_tests.VIOLATIONS[name]
    if len(curve.test_errors) < 2 or len(curve.anchors) < min_anchors:
        return None
    p_value, anchor_indices, effect_size = detect_violation(curve.anchors, curve.test_errors, curve.resolution)
    details = {"anchors": curve.anchors[anchor_indices].astype(int).tolist(), "size": float(effect_size)}
    return {"significant": bool(p_value < ALPHA), "p": float(p_value), **(details if p_value < ALPHA else {})}


def _describe_decay(curve: Curve) -> Finding:
    p_exponential, p_power_law = shape_tests.compare_decay_models(curve.anchors, curve.test_errors)
    p_value, better_model = min((float(p_power_law), "power law"), (float(p_exponential), "exponential"))
    power_law, exponential = shape_tests.fit_decay_models(curve.anchors, curve.test_errors.mean(0))
    exponent = float(EXPONENTS[power_law.basis_index]) if power_law.scale else None
    return {
        "better": better_model if p_value < ALPHA else None,
        "p": p_value,
        "power_law": {"rms_residual": float(power_law.mse**0.5), "floor": float(power_law.floor), "exponent": exponent},
        "exponential": {"rms_residual": float(exponential.mse**0.5), "floor": float(exponential.floor)},
    }


def _describe_forecast(curve: Curve, target_errors: tuple[float, ...] | None) -> Finding:
    forecast, multiples = Forecast.from_errors(curve.anchors, curve.test_errors), (1, *FORECAST_MULTIPLES)
    sizes = curve.anchors[-1] * np.array(multiples)
    points = [
        {"times": multiple, "rows": int(size), "error": float(error), "lower": float(lower), "upper": float(upper)}
        for multiple, size, lower, error, upper in zip(multiples, sizes, *forecast.predict_band(sizes), strict=True)
    ]
    target_errors = target_errors or (0.9 * float(forecast.means[-1]),)
    return {
        "last_anchor": points[0],
        "expected": points[1:],
        "rows_needed": [forecast.estimate_required_rows(error) for error in target_errors],
        "backtest": run_backtest(curve.anchors, curve.test_errors),
    }


def _compare_pair(factor: str, first: Curve, second: Curve) -> Finding | None:
    """Find the anchors at which `first` or `second` is significantly better, and the sizes at which they cross."""
    anchors, (first_errors, second_errors) = align_curves([first, second])
    if len(first_errors) < 2 or not len(anchors):
        return None
    forward, reverse = (first_errors, second_errors, first.resolution), (second_errors, first_errors, first.resolution)
    differences = (first_errors - second_errors).mean(0)
    p_values = np.minimum(shape_tests.compute_p_greater(*forward), shape_tests.compute_p_greater(*reverse))
    crossings = [
        {
            "rows": _find_zero_crossings(anchors[start : end + 1], differences[start : end + 1])[-1],
            "between": [int(anchors[start]), int(anchors[end])],
            "better_after": first.name if differences[end] < 0 else second.name,
        }
        for start, end in pairwise(np.flatnonzero(p_values < ALPHA))
        if (differences[start] < 0) != (differences[end] < 0)
    ]
    return {
        "factor": factor,
        "first": first.name,
        "second": second.name,
        "first_better_at": anchors[shape_tests.compare_curves(*forward) < ALPHA].astype(int).tolist(),
        "second_better_at": anchors[shape_tests.compare_curves(*reverse) < ALPHA].astype(int).tolist(),
        "last_gap": float(differences[-1]),
        "means_cross_at": _find_zero_crossings(anchors, differences),
        "p_crossing": float(shape_tests.detect_crossing(*forward)),
        "crossings": crossings,
    }


def _find_zero_crossings(anchors: Float64Array, differences: Float64Array) -> list[int]:
    """Return the training sizes at which `differences` changes sign, interpolated linearly in log(`anchors`)."""
    segments = pairwise(zip(np.log(anchors[differences != 0]), differences[differences != 0], strict=True))
    return [round(np.exp(x0 + (x1 - x0) * y0 / (y0 - y1))) for (x0, y0), (x1, y1) in segments if (y0 > 0) != (y1 > 0)]


def _find_best_components(curves: list[Curve]) -> Finding | None:
    """Find each anchor's best number of components, and those that are not significantly worse. None is no PCA."""
    anchors, errors = align_curves(curves)
    if len(curves) < 2 or errors.shape[1] < 2 or not len(anchors):
        return None
    levels = [curve.condition.components for curve in curves]
    best_indices, p_values = shape_tests.compare_with_best(errors, curves[0].resolution)
    is_tied = p_values >= ALPHA
    rows = [
        {
            "anchor": int(anchors[anchor_index]),
            "best": levels[best_index],
            "test_error": float(errors[best_index, :, anchor_index].mean()),
            "as_good": [levels[index] for index in np.flatnonzero(is_tied[:, anchor_index]) if index != best_index],
        }
        for anchor_index, best_index in enumerate(best_indices)
    ]
    other_levels = {name: level for name, level in curves[0].condition._asdict().items() if name != "components"}
    return {**other_levels, "anchors": rows}


def _summarize_missing_classes(cells: pa.Table) -> list[Finding]:
    """Describe each anchor at which some fold lacks a class. All curves share the folds, so each is counted once."""
    keys = ["anchor", "seed", "fold"]
    columns = [*keys, "missing_classes", "missing_class_names", "missing_class_test_rows", "test_rows"]
    frame = cells.filter(cells["missing_classes"].is_valid()).select(columns).to_pandas().drop_duplicates(keys)
    findings = []
    for anchor, folds in frame.groupby("anchor"):
        if folds["missing_classes"].any():
            fold_counts = Counter(name for text in folds["missing_class_names"].dropna() for name in json.loads(text))
            findings.append(
                {
                    "anchor": int(anchor),
                    "folds": len(folds),
                    "folds_lacking_a_class": int((folds["missing_classes"] > 0).sum()),
                    "share_of_test_rows": float(folds["missing_class_test_rows"].sum() / folds["test_rows"].sum()),
                    "folds_lacking": dict(fold_counts.most_common()),
                }
            )
    return findings
