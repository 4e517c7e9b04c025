"""The result rows of a learning-curve study, and their grouping into curves."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce
from operator import and_
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from deltamodels._typing import Float64Array
from deltamodels.studies.curves.spec import Condition, CurveSpec
from deltamodels.studies.report import Finding

if TYPE_CHECKING:
    import pandas as pd

RESULT_SCHEMA = pa.schema(
    {"learner": pa.string(), "noise": pa.float64(), "noise_distribution": pa.string()}
    | dict.fromkeys(["binned_features", "components", "seed", "fold", "anchor"], pa.int64())
    | {"train_error": pa.float64(), "test_error": pa.float64(), "metric": pa.string()}
    | {"test_rows": pa.int64(), "tuned": pa.string()}
    | {"missing_classes": pa.int64(), "missing_class_names": pa.string(), "missing_class_test_rows": pa.int64()}
    | {"fit_seconds": pa.float64(), "note": pa.string(), "error": pa.string()}
)


@dataclass(frozen=True)
class Curve:
    """The errors of one condition. An anchor is excluded unless it has a score in every split that has any."""

    condition: Condition
    name: str
    splits: list[tuple[int, int]]  # The (seed, fold) of each row of the errors.
    anchors: Float64Array
    excluded_anchors: list[int]
    test_errors: Float64Array  # Shape (split_count, anchor_count), like `train_errors`.
    train_errors: Float64Array
    resolution: float  # The smallest change of an error: 1 / test rows for classification, and 0 for regression.


def build_cells(settings: dict[str, Any], results: list[dict[str, Any]]) -> pa.Table:
    """Build the cells of the unit with `settings` from `results`, which has one entry per anchor."""
    pairs = zip(settings["anchors"], results, strict=True)
    return pa.Table.from_pylist([{**settings, "anchor": anchor, **result} for anchor, result in pairs], RESULT_SCHEMA)


def select_cells(cells: pa.Table, condition: Condition) -> pd.DataFrame:
    """Return the rows of `cells` that have the levels of `condition`."""
    levels = condition._asdict().items()
    filters = (pc.field(factor).is_null() if level is None else pc.field(factor) == level for factor, level in levels)
    frame: pd.DataFrame = cells.filter(reduce(and_, filters)).to_pandas()
    return frame


def build_curves(spec: CurveSpec, cells: pa.Table) -> list[Curve]:
    """Group `cells` into curves, in the order of `spec.conditions()`. A curve with no complete anchor is omitted."""
    curves = (_build_curve(spec, condition, select_cells(cells, condition)) for condition in spec.list_conditions())
    return [curve for curve in curves if curve]


def _build_curve(spec: CurveSpec, condition: Condition, cells: pd.DataFrame) -> Curve | None:
    scored = cells[cells["test_error"].notna()]
    if scored.empty:
        return None
    splits, split_indices = np.unique(scored[["seed", "fold"]].to_numpy(), axis=0, return_inverse=True)
    anchors = np.unique(cells["anchor"])
    errors = np.full((len(splits), len(anchors), 2), np.nan)
    errors[split_indices.ravel(), anchors.searchsorted(scored["anchor"])] = scored[["test_error", "train_error"]]
    is_complete = ~np.isnan(errors).any(axis=(0, 2))
    if not is_complete.any():
        return None
    return Curve(
        condition,
        name=format_curve_name(spec, condition),
        splits=[(seed, fold) for seed, fold in splits.tolist()],
        anchors=anchors[is_complete].astype(float),
        excluded_anchors=anchors[~is_complete].tolist(),
        test_errors=errors[:, is_complete, 0],
        train_errors=errors[:, is_complete, 1],
        resolution=1 / float(scored["test_rows"].min()) if scored["metric"].iloc[0] == "error_rate" else 0.0,
    )


def align_curves(curves: list[Curve]) -> tuple[Float64Array, Float64Array]:
    """Return the anchors that all `curves` share, and the test errors, shape (curves, shared splits, anchors)."""
    splits = set.intersection(*(set(curve.splits) for curve in curves))
    anchors = np.array(sorted(set.intersection(*(set(curve.anchors.tolist()) for curve in curves))))
    errors = [
        curve.test_errors[[split in splits for split in curve.splits]][:, np.isin(curve.anchors, anchors)]
        for curve in curves
    ]
    return anchors, np.array(errors)


def format_levels(condition: Condition) -> dict[str, str]:
    """Return a label for each level of `condition`, with the keys of `CurveSpec.get_factors()`."""
    noise = f"{condition.noise_distribution} noise {condition.noise}".removesuffix(".0")
    components = "1 component" if condition.components == 1 else f"{condition.components} components"
    return {
        "learner": condition.learner,
        "noise": noise if condition.noise else "no noise",
        "binning": f"{condition.binned_features} binned",
        "components": components if condition.components else "no PCA",
    }


def format_curve_name(spec: CurveSpec, condition: Condition) -> str:
    """Name `condition` by its levels of the factors that vary in `spec`, or by its learner if none varies."""
    labels = format_levels(condition)
    return ", ".join(labels[factor] for factor in spec.varied_factors or ["learner"])


def get_condition(finding: Finding) -> Condition:
    """Return the condition that `finding` describes. A factor that it omits is None."""
    return Condition._make(finding.get(factor) for factor in Condition._fields)


def group_curves[Item](curves: Iterable[Item], factor: str, key: Callable[[Item], Condition]) -> list[list[Item]]:
    """Group the `curves` that differ only in `factor`. `key` returns the condition of a curve."""
    groups: dict[tuple[str, ...], list[Item]] = {}
    for curve in curves:
        other_levels = tuple(label for name, label in format_levels(key(curve)).items() if name != factor)
        groups.setdefault(other_levels, []).append(curve)
    return list(groups.values())
