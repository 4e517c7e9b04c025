"""Per-column statistics from the training rows, and the conversion of parsed cells to numbers."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from hashlib import blake2b
from math import nan
from typing import TYPE_CHECKING, Literal

import numpy as np

from deltamodels._typing import BoolArray, Float64Array
from deltamodels.preprocessing.outliers import compute_clipping_limits
from deltamodels.tables.columns import Column

if TYPE_CHECKING:
    from deltamodels.tables.parsers.vectorized import ParsedColumn

Scaling = Literal["standard", "none"]
CategoryEncoder = Callable[[str], float]

DAYS_PER_YEAR = 365.2425
MAX_ONE_HOT_WIDTH = 64  # Only the most frequent categories get an input, which bounds the encoded matrix's width.
REDACTED_KEY_PREFIX = "HASH:"  # Followed by the hash of the key. No normalized key has upper case letters.


@dataclass(frozen=True)
class Feature:
    """A column with its encoding parameters, fitted in training. The field names are stored in schema.json."""

    column: Column
    has_gaps: bool  # Whether any training value is missing.
    low: float = 0.0
    high: float = 0.0
    center: float = 0.0
    scale: float = 1.0
    periods: tuple[float, ...] = ()  # Cycle lengths in the column's unit, such as 7 days. Each adds a sine and cosine.
    keys: tuple[str, ...] = ()  # Normalized categories, most frequent first. A category's code is its index.
    labels: tuple[str, ...] = ()  # The display spelling of each key.
    shares: tuple[float, ...] = ()  # The mean of each one-hot input, if those inputs are standardized.
    limits: tuple[float, ...] = ()  # The (lower, upper) clipping bounds of network inputs, if the column has outliers.

    @property
    def is_one_hot(self) -> bool:
        """Whether the column is one-hot encoded."""
        return self.column.is_label or self.column.kind == "boolean"

    @property
    def one_hot_width(self) -> int:
        """The number of dimensions of the one-hot encoding."""
        return 2 if self.column.kind == "boolean" else min(len(self.keys), MAX_ONE_HOT_WIDTH)

    @cached_property
    def _codes_by_key(self) -> dict[str, float]:
        return {key: float(code) for code, key in enumerate(self.keys)}

    def get_code(self, key: str) -> float:
        """Return the code of category `key`. An unseen category gets its negated hash, so that it equals itself."""
        code = self._codes_by_key.get(key)
        if code is None:
            key_hash = hash_category(key)
            return self._codes_by_key.get(f"{REDACTED_KEY_PREFIX}{int(key_hash)}", -key_hash)
        return code

    def redact_categories(self, mask: BoolArray) -> Feature:
        """Return a copy that has only a hash of each category in `mask`, and still gives it the same code."""
        keys, labels = list(self.keys), list(self.labels)
        for code in np.flatnonzero(mask).tolist():
            if not keys[code].startswith(REDACTED_KEY_PREFIX):
                keys[code], labels[code] = f"{REDACTED_KEY_PREFIX}{int(hash_category(keys[code]))}", ""
        return replace(self, keys=tuple(keys), labels=tuple(labels))

    def to_numbers(self, parsed: ParsedColumn) -> Float64Array:
        """Convert the `parsed` cells of this feature to numbers or category codes, shape (row_count,)."""
        return convert_column_to_numbers(self.column, parsed, self.get_code)


def hash_category(key: str) -> float:
    """Hash category `key` to a positive integer that a float64 represents exactly."""
    return float(int.from_bytes(blake2b(key.encode(), digest_size=6).digest()) + 1)


def convert_cell_to_number(value: float | str | None, encode_category: CategoryEncoder = hash_category) -> float:
    """Convert `value`, a result of `Column.parse`: None becomes NaN, and a category is passed to `encode_category`."""
    if isinstance(value, float):
        return value + 0.0  # Rows are compared bitwise, and the addition turns -0.0 into 0.0.
    return nan if value is None else encode_category(value)


def convert_column_to_numbers(column: Column, parsed: ParsedColumn, encode_category: CategoryEncoder) -> Float64Array:
    """Convert the `parsed` cells of `column` to numbers, calling `encode_category` once per distinct key."""
    if not column.is_label:
        return parsed.values
    numbers = np.array([convert_cell_to_number(key, encode_category) for key in (*parsed.keys, None)])
    return numbers[np.nan_to_num(parsed.values, nan=-1).astype(np.intp)]


def compute_mean_and_std(values: Float64Array) -> tuple[float, float]:
    """Compute the mean and standard deviation of `values`. Constant values get a standard deviation of 1."""
    low, high = float(values.min()), float(values.max())
    if low == high:
        return low, 1.0
    magnitude = max(abs(low), abs(high))  # Unscaled squares could overflow or underflow float64.
    return float((values / magnitude).mean()) * magnitude, float((values / magnitude).std()) * magnitude


def fit_feature(column: Column, parsed: ParsedColumn, scaling: Scaling | None = None) -> Feature:
    """Fit `column` to its `parsed` cells. Without `scaling`, numbers are standardized and one-hot inputs are not."""
    values = parsed.values[~np.isnan(parsed.values)]
    has_gaps = len(values) < len(parsed.values)
    if not len(values):
        return Feature(column, has_gaps)
    if column.is_label:
        counts = np.bincount(values.astype(np.intp), minlength=len(parsed.keys))
        order = sorted(np.flatnonzero(counts).tolist(), key=lambda index: (-counts[index], parsed.keys[index]))
        keys, labels = tuple(parsed.keys[index] for index in order), tuple(parsed.labels[index] for index in order)
        shares = tuple((counts[order[:MAX_ONE_HOT_WIDTH]] / len(parsed.values)).tolist())
        return Feature(column, has_gaps, keys=keys, labels=labels, shares=shares if scaling == "standard" else ())
    low, high = float(values.min()), float(values.max())
    limits = compute_clipping_limits(values)
    center, scale = compute_mean_and_std(values.clip(limits[0], limits[1]) if limits else values)
    if column.kind == "boolean":
        return Feature(column, has_gaps, low, high, shares=(1 - center, center) if scaling == "standard" else ())
    scale = 1.0 if scaling == "none" else scale
    return Feature(column, has_gaps, low, high, center, scale, _detect_periods(column, values), limits=limits)


def _detect_periods(column: Column, values: Float64Array) -> tuple[float, ...]:
    """Return the periods that `values` span more than once and within which their phases vary."""
    if column.kind == "time":
        return (24 * 60.0,)
    if column.kind != "date":
        return ()
    span = float(np.ptp(values))
    return tuple(
        period for period in (1.0, 7.0, DAYS_PER_YEAR) if span > 1.5 * period and np.ptp(values % period) > period / 4
    )
