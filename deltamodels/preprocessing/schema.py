"""The columns of a model, and the two numeric forms of a row.

Parsed: one float64 per feature, which is a number, a category code, or NaN for a missing value.
Encoded: the standardized, one-hot float32 vector of the paper's methods.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import nan
from typing import TYPE_CHECKING

import numpy as np

from deltamodels._typing import BoolArray, Float32Array, Float64Array
from deltamodels.errors import CellError, InputError, quote_value
from deltamodels.preprocessing.encoders import (
    Feature,
    Scaling,
    compute_mean_and_std,
    convert_cell_to_number,
    fit_feature,
)
from deltamodels.tables.columns import Column, normalize_key

if TYPE_CHECKING:
    import pyarrow as pa

    from deltamodels.tables.table import Table

InvalidCell = tuple[int, Column, str]  # The row index, the column and the cause.
ParsedRow = tuple[list[float], list[InvalidCell]]
FieldBinding = tuple[str, Column, Callable[[str], float]]  # A feature's name in a row, its column and its `get_code`.

MAX_INPUT_MAGNITUDE = 1e9  # Inputs are clipped to this many standard deviations, so that their squares fit float32.
MAX_TARGET_MAGNITUDE = 1e100  # Errors are squared in the target's unit, and must fit float64.


@dataclass(frozen=True)
class Schema:
    """The columns of a training table and their statistics. The field names are stored in schema.json."""

    columns: tuple[Column, ...]  # All columns, in file order.
    features: tuple[Feature, ...]  # Sorted by name, so that the file's column order changes no floating-point sum.
    target: Feature
    trained_with_masking: bool = False  # Whether training applied `mask_hidden` to sources. Format 1 did not.

    @cached_property
    def _encoder(self) -> _RowEncoder:
        return _RowEncoder(self.features)

    @property
    def width(self) -> int:
        """The number of dimensions of an encoded row."""
        return self._encoder.width

    @cached_property
    def is_hidden(self) -> BoolArray:
        """A mask of the features with the role "hidden", shape (feature_count,)."""
        return np.array([feature.column.role == "hidden" for feature in self.features])

    @cached_property
    def has_hidden_features(self) -> bool:
        """Whether any feature has the role "hidden"."""
        return bool(self.is_hidden.any())

    def mask_hidden(self, parsed: Float64Array) -> Float64Array:
        """Return `parsed`, shape (row_count, feature_count), with NaN in the hidden features, as sources have them."""
        return np.where(self.is_hidden, nan, parsed) if self.has_hidden_features else parsed

    def bind_fields(self, names: Iterable[str]) -> list[FieldBinding]:
        """Pair each feature with its field name in `names`, so that `parse_row` need not look it up for each row."""
        return [(name, feature.column, feature.get_code) for name, feature in zip(names, self.features, strict=True)]

    def parse_columns(self, arrays: Sequence[pa.Array | pa.ChunkedArray]) -> tuple[Float64Array, list[InvalidCell]]:
        """Parse `arrays`, one per feature, to shape (row_count, feature_count). This is `parse_row`, vectorized."""
        from deltamodels.tables.parsers.vectorized import parse_cells

        numbers, invalid_cells = np.empty((len(arrays[0]), len(self.features))), []
        for feature_index, (feature, cells) in enumerate(zip(self.features, arrays, strict=True)):
            parsed = parse_cells(feature.column, cells)
            numbers[:, feature_index] = feature.to_numbers(parsed) + 0.0  # Turns -0.0 into 0.0, as for a single cell.
            invalid_cells += [(row_index, feature.column, cause) for row_index, cause in parsed.errors.items()]
        return numbers, invalid_cells

    def parse(self, table: Table) -> Float64Array:
        """Parse the features of `table`, whose cells are already validated, to shape (row_count, feature_count)."""
        arrays = [table.cells[table.get_column(feature.column.name).name] for feature in self.features]
        return self.parse_columns(arrays)[0]

    def encode(self, parsed: Float64Array) -> Float32Array:
        """Encode `parsed`, shape (row_count, feature_count), to shape (row_count, width)."""
        return self._encoder.encode_rows(parsed)

    def standardize_target(self, values: Float64Array) -> Float32Array:
        """Convert target `values` to standard deviations from the mean, the unit in which networks are trained."""
        return ((values - self.target.center) / self.target.scale).astype(np.float32)


def parse_row(row: Mapping[str, object], bindings: list[FieldBinding], row_index: int = 0) -> ParsedRow:
    """Parse the fields of `row` in `bindings`. An invalid cell becomes NaN, and is also reported under `row_index`."""
    numbers, invalid_cells = [], []
    for name, column, encode_category in bindings:
        try:
            numbers.append(convert_cell_to_number(column.parse(row.get(name)), encode_category))
        except CellError as error:
            numbers.append(nan)
            invalid_cells.append((row_index, column, str(error)))
    return numbers, invalid_cells


def fit_schema(table: Table, scaling: Mapping[str, Scaling] | None = None) -> Schema:
    """Fit ranges, scales and categories to `table` alone. `scaling` overrides the default by column name."""
    scaling_by_name = {table.get_column(name).name: mode for name, mode in (scaling or {}).items()}
    feature_columns = [column for column in table.columns if column.role in ("feature", "hidden")]
    features = tuple(
        fit_feature(column, table.parse_column(column.name), scaling_by_name.get(column.name))
        for column in sorted(feature_columns, key=lambda column: normalize_key(column.name))
    )
    if not features:
        raise InputError("The table has no feature column besides its target.", code="no_features")
    # A hidden feature is missing in every source, so it needs a missing-value indicator.
    features = tuple(replace(item, has_gaps=True) if item.column.role == "hidden" else item for item in features)
    return Schema(table.columns, features, _fit_target(table), trained_with_masking=True)


def _fit_target(table: Table) -> Feature:
    name = quote_value(table.target.name)
    if table.target.is_label:
        raise InputError(f"The target {name} has {table.target.kind} values, not numbers.", code="target_not_numeric")
    values = table.parse_column(table.target.name).values
    low, high = float(values.min()), float(values.max())
    if max(-low, high) > MAX_TARGET_MAGNITUDE:
        message = f"The target {name} has magnitudes above {MAX_TARGET_MAGNITUDE:g}; convert it to a larger unit."
        raise InputError(message, code="value_too_large")
    mean, std = compute_mean_and_std(values)
    # Network outputs are multiplied by the scale, so a constant target gets a negligible scale.
    return Feature(table.target, False, low, high, mean, std if low < high else 1e-9 * (abs(mean) or 1))


class _RowEncoder:
    """Encodes rows in four blocks: numbers, one-hot categories, missing-value indicators and cyclic features.

    Each block takes a fixed number of array operations for any number of columns, which keeps a single query fast.
    """

    def __init__(self, features: tuple[Feature, ...]) -> None:
        self._numeric_indices = np.flatnonzero([not feature.is_one_hot for feature in features])
        numeric_features = [feature for feature in features if not feature.is_one_hot]
        self._centers = np.array([feature.center for feature in numeric_features])
        self._scales = np.array([feature.scale for feature in numeric_features])
        # The weights of a constant column are never trained, so its input is clipped to that constant.
        is_variable = np.array([feature.low < feature.high for feature in numeric_features], bool)
        with np.errstate(over="ignore"):
            max_deviations = MAX_INPUT_MAGNITUDE * self._scales * is_variable
        self._lower_bounds, self._upper_bounds = self._centers - max_deviations, self._centers + max_deviations
        for index, feature in enumerate(numeric_features):
            if feature.limits:
                self._lower_bounds[index], self._upper_bounds[index] = feature.limits

        widths = [feature.one_hot_width for feature in features]
        self._one_hot_indices = np.repeat(np.arange(len(features)), widths)
        self._codes = np.concatenate([np.arange(float(width)) for width in widths])
        means = np.concatenate([feature.shares or np.zeros(feature.one_hot_width) for feature in features])
        stds = np.sqrt(means * (1 - means))
        stds[stds == 0] = 1
        self._on_values, self._off_values = ((1 - means) / stds).astype(np.float32), (-means / stds).astype(np.float32)

        self._nullable_indices = np.flatnonzero([feature.has_gaps for feature in features])
        self._cyclic_indices = np.repeat(np.arange(len(features)), [len(feature.periods) for feature in features])
        self._periods = np.array([period for feature in features for period in feature.periods])
        self.width = len(numeric_features) + len(self._codes) + len(self._nullable_indices) + 2 * len(self._periods)

    def encode_rows(self, parsed: Float64Array) -> Float32Array:
        """Encode `parsed`, shape (row_count, feature_count), to shape (row_count, width)."""
        numbers = np.minimum(np.maximum(parsed.take(self._numeric_indices, 1), self._lower_bounds), self._upper_bounds)
        numbers = (numbers - self._centers) / self._scales
        numbers[np.isnan(numbers)] = 0
        one_hot = np.where(parsed.take(self._one_hot_indices, 1) == self._codes, self._on_values, self._off_values)
        blocks = [numbers, one_hot]
        if len(self._nullable_indices):
            blocks.append(np.isnan(parsed.take(self._nullable_indices, 1)))
        if len(self._periods):
            angles = parsed.take(self._cyclic_indices, 1) % self._periods * (2 * np.pi / self._periods)
            blocks += [np.nan_to_num(np.sin(angles)), np.nan_to_num(np.cos(angles))]
        return np.concatenate(blocks, axis=1, dtype=np.float32)
