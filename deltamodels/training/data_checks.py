"""Warnings about training data: a converted or constant target, id-like features, and target leakage."""

from collections.abc import Iterator
from math import ceil

import numpy as np

from deltamodels._typing import BoolArray, Float64Array
from deltamodels.errors import Diagnostic, quote_value
from deltamodels.preprocessing.encoders import Feature
from deltamodels.tables.columns import is_id_like_name
from deltamodels.training.dataset import TrainingSet

MIN_ROWS, MAX_SAMPLED_ROWS = 30, 20_000
MAX_LEAKING_COLUMNS = 4
MAX_RESIDUAL_VARIANCE = 1e-3  # Columns leak the target if they leave less than this fraction of its variance.
TARGET_UNITS = {
    "boolean": "1 for true and 0 for false",
    "date": "days since 1970-01-01",
    "time": "minutes since midnight",
    "duration": "minutes",
}


def check_data_quality(dataset: TrainingSet) -> Iterator[Diagnostic]:
    """Yield a warning for each property of `dataset` that could make a model or its scores misleading."""
    target, features = dataset.schema.target, dataset.schema.features
    name, kind = quote_value(target.column.name), target.column.kind
    if unit := TARGET_UNITS.get(kind):
        yield Diagnostic(f"Target {name} is a {kind} and is predicted as a number: {unit}.", code="target_converted")
    if target.low == target.high:
        yield Diagnostic(f"Target {name} is constant, so there is nothing to learn.", code="constant_target")
    if len(dataset) < MIN_ROWS:
        return
    for feature, values in zip(features, dataset.parsed.T, strict=True):
        if feature.column.role == "feature" and _is_id_like(feature, values):
            message = f"Feature {quote_value(feature.column.name)} is probably an id. Consider --id or --ignore."
            yield Diagnostic(message, code="id_like_feature")
    stride = ceil(len(dataset) / MAX_SAMPLED_ROWS)
    if leaking_features := _find_target_leakage(features, dataset.parsed[::stride], dataset.values[::stride]):
        columns = (feature.column for feature in leaking_features)
        names = (quote_value(column.name) if column.role == "feature" else "a hidden column" for column in columns)
        yield Diagnostic(
            f"The target is almost exactly determined by {' and '.join(names)}. Exclude columns that are unknown at "
            "prediction time with --ignore, or the scores are invalid.",
            code="target_leakage",
        )


def _is_id_like(feature: Feature, values: Float64Array) -> bool:
    if feature.column.is_label:
        return len(feature.keys) > 0.9 * len(values)
    if feature.column.kind != "number" or (values != np.round(values)).any():
        return False
    distinct_count = len(np.unique(values))
    is_row_number = distinct_count == len(values) and feature.high - feature.low < 2 * len(values)
    return is_row_number or (is_id_like_name(feature.column.name) and distinct_count > 0.9 * len(values))


def _find_target_leakage(features: tuple[Feature, ...], parsed: Float64Array, values: Float64Array) -> list[Feature]:
    """Return one feature with the target's rank order, or else a few whose sum or product is the target."""
    numeric_columns, is_complete = _select_complete_rows(features, parsed)
    numbers, values = parsed[is_complete][:, numeric_columns], values[is_complete]
    if not numeric_columns or np.ptp(values) == 0:
        return []
    is_positive = values > 0
    ranks = [np.sort(column).searchsorted(column).astype(float) for column in (values, *numbers.T)]
    logarithms = np.log(np.where((numbers[is_positive] > 0).all(0), numbers[is_positive], 1))
    for columns, target, max_count in (
        (np.column_stack(ranks[1:]), ranks[0], 1),
        (numbers, values, MAX_LEAKING_COLUMNS),
        (logarithms, np.log(values[is_positive]), MAX_LEAKING_COLUMNS),
    ):
        if len(target) >= MIN_ROWS and (selected := _run_forward_selection(columns, target, max_count)):
            return [features[numeric_columns[index]] for index in selected]
    return []


def _select_complete_rows(features: tuple[Feature, ...], parsed: Float64Array) -> tuple[list[int], BoolArray]:
    """Select numeric columns, most complete first, while enough rows have all of them. Also return the row mask."""
    is_present, is_complete, columns = ~np.isnan(parsed), np.ones(len(parsed), bool), []
    min_row_count = max(MIN_ROWS, len(parsed) / 2)
    for index in np.argsort(-is_present.sum(0), kind="stable").tolist():
        if not features[index].is_one_hot and (is_complete & is_present[:, index]).sum() >= min_row_count:
            columns.append(index)
            is_complete &= is_present[:, index]
    return sorted(columns), is_complete


def _run_forward_selection(columns: Float64Array, target: Float64Array, max_count: int) -> list[int]:
    """Return up to `max_count` indices of `columns` that fit `target` almost exactly by least squares, or none."""
    columns, residuals = _center_columns(columns), _center_columns(target)
    tolerance = 1e-12 * np.vecdot(columns.T, columns.T) + 1e-300
    total = residuals @ residuals
    if not total:
        return []
    selected = []
    for _ in range(max_count):
        squares = np.vecdot(columns.T, columns.T)
        gains = np.where(squares > tolerance, (residuals @ columns) ** 2 / np.maximum(squares, tolerance), 0)
        if not gains.any():
            break
        selected.append(int(gains.argmax()))
        direction = columns[:, selected[-1]] / np.sqrt(squares[selected[-1]])
        columns = columns - np.outer(direction, direction @ columns)
        residuals = residuals - direction * (direction @ residuals)
        if residuals @ residuals < MAX_RESIDUAL_VARIANCE * total:
            return sorted(selected)
    return []


def _center_columns(numbers: Float64Array) -> Float64Array:
    scaled = numbers / np.maximum(np.abs(numbers).max(0), 1e-300)  # Prevents overflow in sums of squares.
    return np.asarray(scaled - scaled.mean(0))
