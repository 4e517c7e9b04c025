"""The data of a learning curve: features, target, noise and folds, and the preprocessing that is fitted per anchor."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import count, takewhile
from math import ceil
from typing import Self

import numpy as np
import pyarrow as pa

from deltamodels._typing import Float64Array, IndexArray
from deltamodels.errors import InputError, LimitError, quote_value
from deltamodels.preprocessing.encoders import Feature, compute_mean_and_std, fit_feature
from deltamodels.preprocessing.schema import Schema
from deltamodels.studies.curves.spec import CurveSpec, Distribution, Task
from deltamodels.studies.kinds import check_target_varies
from deltamodels.tables.columns import Column, match_name
from deltamodels.tables.parsers.vectorized import ParsedColumn
from deltamodels.tables.table import Table

MAX_CLASSES = 1000
NOISE_STREAM, SHUFFLE_STREAM = 1, 2  # Combined with the seed, so that each use has independent random numbers.
PLACEHOLDER_TARGET = Feature(Column("", "number", "target"), has_gaps=False)

Folds = list[tuple[IndexArray, IndexArray]]  # The training and test row indices of each fold.


@dataclass(frozen=True)
class Features:
    """A table's features as one matrix, which is cheaper than a `Table` to slice and transform."""

    columns: tuple[Column, ...]
    values: Float64Array  # Shape (row_count, column_count): numbers or category indices, with NaN for missing values.
    categories: tuple[tuple[list[str], list[str]], ...]  # The category keys and labels of each column.

    @classmethod
    def from_table(cls, table: Table) -> Self:
        """Parse the feature columns of `table`."""
        columns = tuple(column for column in table.columns if column.role in ("feature", "hidden"))
        if not columns:
            raise InputError("The table has no feature columns.", code="no_features")
        parsed_columns = [table.parse_column(column.name) for column in columns]
        values = np.column_stack([parsed.values for parsed in parsed_columns])
        return cls(columns, values, tuple((parsed.keys, parsed.labels) for parsed in parsed_columns))

    @classmethod
    def from_components(cls, values: Float64Array) -> Self:
        """Wrap the PCA output `values`, shape (row_count, component_count), as numeric features."""
        columns = tuple(Column(f"component {index + 1}", "number") for index in range(values.shape[1]))
        return cls(columns, values, (([], []),) * len(columns))

    def __len__(self) -> int:
        return len(self.values)

    @property
    def numeric_indices(self) -> list[int]:
        """The indices of the columns that noise and binning apply to."""
        return [index for index, column in enumerate(self.columns) if not column.is_label and column.kind != "boolean"]

    def take(self, row_indices: IndexArray) -> Self:
        """Return the rows at `row_indices`."""
        return replace(self, values=self.values[row_indices])

    def get_column(self, index: int) -> ParsedColumn:
        """Return the column at `index`."""
        return ParsedColumn(self.values[:, index], *self.categories[index])

    def to_table(self, target_values: Float64Array | None = None) -> Table:
        """Convert to a `Table`, with `target_values`, shape (row_count,), as its target column unless it is None."""
        columns = list(self.columns)
        arrays = {column.name: self._convert_to_arrow(index) for index, column in enumerate(columns)}
        if target_values is not None:
            target_name = "value"
            while match_name(target_name, list(arrays)):
                target_name += " 2"
            columns.append(Column(target_name, "number", "target"))
            arrays[target_name] = pa.array(target_values)
        return Table(tuple(columns), pa.table(arrays), np.arange(len(self)))

    def _convert_to_arrow(self, index: int) -> pa.Array:
        column, values = self.columns[index], self.values[:, index]
        is_missing = np.isnan(values)
        if column.kind == "number":
            return pa.array(values, mask=is_missing)
        if column.kind == "boolean":
            return pa.array(values == 1, mask=is_missing)
        if column.is_label:
            category_indices = pa.array(np.nan_to_num(values).astype(np.int64), mask=is_missing)
            return pa.array(self.get_column(index).labels, pa.string()).take(category_indices)
        return pa.array([None if np.isnan(value) else column.format_number(value) for value in values], pa.string())


@dataclass(frozen=True)
class Target:
    """The target column. `values`, shape (row_count,), has numbers for regression, and otherwise `classes` indices."""

    values: Float64Array
    classes: tuple[str, ...] = ()
    metric: str = "error_rate"

    @property
    def task(self) -> Task:
        """Classification if there are `classes`, and otherwise regression."""
        return "classification" if self.classes else "regression"

    def take(self, row_indices: IndexArray) -> Self:
        """Return the rows at `row_indices`."""
        return replace(self, values=self.values[row_indices])

    def compute_error(self, predictions: Float64Array) -> float:
        """Return the `metric` of `predictions`, shape (row_count,)."""
        if self.classes:
            return float(np.mean(predictions != self.values))
        absolute_errors = np.abs(predictions - self.values)
        if self.metric == "mae":
            return float(absolute_errors.mean())
        return float(np.square(absolute_errors).mean() ** (0.5 if self.metric == "rmse" else 1))


@dataclass(frozen=True)
class Dataset:
    """All rows, for one seed and noise level. `for_testing` has no noise if `Noise.test_rows` is false."""

    train_features: Features
    test_features: Features
    target: Target
    folds: Folds


def make_dataset(spec: CurveSpec, table: Table, seed: int, distribution: Distribution | None, level: float) -> Dataset:
    """Parse `table` according to `spec`, add noise of `distribution` and `level`, and make folds with `seed`."""
    features, target = read_features(spec, table), read_target(spec, table)
    train_features = add_noise(features, distribution, level, seed) if distribution else features
    test_features = features if spec.noise and not spec.noise.test_rows else train_features
    return Dataset(train_features, test_features, target, make_shuffled_folds(target, spec.folds, seed))


def read_features(spec: CurveSpec, table: Table) -> Features:
    """Return the features of `table`. If `spec` has noise or binning, dates, times and durations are plain numbers."""
    features = Features.from_table(table)
    # The calendar fields of a noisy or binned date are meaningless. The curves without noise or binning use plain
    # numbers too, so that curves differ only in their factor levels.
    columns = list(features.columns)
    if spec.noise or spec.binning:
        for index in features.numeric_indices:
            columns[index] = Column(columns[index].name, "number")
    return replace(features, columns=tuple(columns))


def read_target(spec: CurveSpec, table: Table) -> Target:
    """Return the target of `table` as numbers or classes, according to `spec.task` and `spec.two_classes`."""
    column, parsed = table.target, table.parse_column(table.target.name)
    quoted_name = quote_value(column.name)
    if column.is_label and (spec.task == "regression" or spec.two_classes is not None):
        message = f'The target {quoted_name} has labels, but regression and "two_classes" need numbers.'
        raise InputError(message, code="target_not_numeric")
    if spec.two_classes is not None:
        if spec.task == "regression":
            raise InputError('"two_classes" conflicts with task="regression"; omit one.', code="conflicting_options")
        return _binarize_target(parsed.values, spec.two_classes, quoted_name)
    check_target_varies(table)
    levels, class_indices = np.unique(parsed.values, return_inverse=True)
    if spec.task == "regression" or (spec.task is None and not column.is_label and len(levels) > 2):
        return Target(parsed.values, metric=spec.metric)
    if len(levels) > MAX_CLASSES:
        message = f"The target {quoted_name} has {len(levels):,} classes and the limit is {MAX_CLASSES:,}."
        raise LimitError(message, code="too_many_classes")
    classes = (parsed.labels[int(level)] if column.is_label else str(column.format_number(level)) for level in levels)
    return Target(class_indices.astype(float), tuple(classes))


def _binarize_target(values: Float64Array, two_classes: str | float, quoted_name: str) -> Target:
    threshold = float(getattr(np, two_classes)(values)) if isinstance(two_classes, str) else two_classes
    is_above = values > threshold
    if is_above.all() or not is_above.any():
        raise InputError(f"two_classes={threshold:g} leaves one class of {quoted_name} empty.", code="empty_class")
    return Target(is_above.astype(float), (f"up to {threshold:g}", f"above {threshold:g}"))


def add_noise(features: Features, distribution: Distribution, level: float, seed: int) -> Features:
    """Add `level` × σ × z to the numeric `features`, with z drawn from `distribution` using `seed`.

    All levels share the same z, so that their curves can be compared by paired tests.
    """
    rng, shape = np.random.default_rng([seed, NOISE_STREAM]), (len(features), len(features.numeric_indices))
    noise = rng.standard_normal(shape) if distribution == "normal" else rng.uniform(-(3**0.5), 3**0.5, shape)
    values = features.values.copy()
    for index, column_noise in zip(features.numeric_indices, noise.T, strict=True):
        observed = values[~np.isnan(values[:, index]), index]
        if len(observed) and np.ptp(observed):
            values[:, index] += level * compute_mean_and_std(observed)[1] * column_noise
    return replace(features, values=values)


def make_folds(target: Target, fold_count: int, seed: int | None = None) -> Folds:
    """Split `target` into `fold_count` folds, shuffled with `seed` unless it is None.

    Classes are stratified where scikit-learn allows it. A class with fewer rows than folds is not dropped.
    """
    from sklearn.model_selection import KFold, StratifiedKFold

    can_stratify = target.classes and np.bincount(target.values.astype(np.intp)).max() >= fold_count
    splitter = (StratifiedKFold if can_stratify else KFold)(fold_count, shuffle=seed is not None, random_state=seed)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The least populated class|The number of unique classes")
        return list(splitter.split(target.values, target.values))


def make_shuffled_folds(target: Target, fold_count: int, seed: int) -> Folds:
    """Like `make_folds`, but shuffle each fold's training indices, because an anchor's rows are a prefix of them."""
    rng = np.random.default_rng([seed, SHUFFLE_STREAM])
    return [(rng.permutation(train), test) for train, test in make_folds(target, fold_count, seed)]


def compute_anchors(spec: CurveSpec, row_count: int) -> list[int]:
    """Return the anchors of `spec` for `row_count` rows. The smallest training fold is the limit for all folds."""
    max_anchor = row_count - ceil(row_count / spec.folds)
    if row_count < spec.folds or max_anchor < 2:
        raise InputError(f"The table's {row_count:,} rows are too few for folds={spec.folds}.", code="too_few_rows")
    if spec.anchors is None:
        sizes = (ceil(2 ** (exponent / 2)) for exponent in count(8))
        return [*takewhile(lambda size: size < max_anchor, sizes), max_anchor]
    if spec.anchors[-1] > max_anchor:
        message = f"The anchor {spec.anchors[-1]:,} exceeds the {max_anchor:,} training rows of a fold."
        raise InputError(message, code="too_few_rows")
    return list(spec.anchors)


@dataclass(frozen=True)
class Preprocessing:
    """Binning, encoding and PCA, in that order. Each `fit_` method and function returns the fitted transform."""

    bin_count: int
    binned_features: int
    components: int | None

    def fit_matrix_transform(self, train_features: Features) -> Callable[[Features], Float64Array]:
        """Fit all steps on `train_features`, for an estimator that needs a numeric matrix."""
        apply_bins = fit_bins(train_features, self.binned_features, self.bin_count)
        encode_features = fit_encoder(apply_bins(train_features))
        if self.components is None:
            return lambda features: encode_features(apply_bins(features))
        apply_pca = _fit_pca(encode_features(apply_bins(train_features)), self.components)
        return lambda features: apply_pca(encode_features(apply_bins(features)))

    def fit_column_transform(self, train_features: Features) -> Callable[[Features], Features]:
        """Fit binning and PCA on `train_features`, for a learner that encodes the columns itself."""
        if self.components is None:
            return fit_bins(train_features, self.binned_features, self.bin_count)
        transform = self.fit_matrix_transform(train_features)
        return lambda features: Features.from_components(transform(features))


def fit_bins(train_features: Features, feature_count: int, bin_count: int) -> Callable[[Features], Features]:
    """Fit `bin_count` equal-width bins to the first `feature_count` numeric `train_features`.

    A value outside the training range goes to the nearest bin.
    """
    inner_edges = {}
    for index in train_features.numeric_indices[:feature_count]:
        observed = train_features.values[~np.isnan(train_features.values[:, index]), index]
        varies = len(observed) and np.ptp(observed)
        inner_edges[index] = np.linspace(observed.min(), observed.max(), bin_count + 1)[1:-1] if varies else np.empty(0)

    def apply_bins(features: Features) -> Features:
        values = features.values.copy()
        for index, edges in inner_edges.items():
            bin_indices = edges.searchsorted(values[:, index], side="right")
            values[:, index] = np.where(np.isnan(values[:, index]), np.nan, bin_indices)
        return replace(features, values=values)

    return apply_bins


def fit_encoder(train_features: Features) -> Callable[[Features], Float64Array]:
    """Fit the models' encoding to `train_features`: standardization, one-hot encoding and missing-value indicators."""
    columns = train_features.columns
    encoders = tuple(fit_feature(column, train_features.get_column(index)) for index, column in enumerate(columns))
    schema = Schema(columns, encoders, PLACEHOLDER_TARGET)

    def encode_features(features: Features) -> Float64Array:
        parsed = [encoder.to_numbers(features.get_column(index)) for index, encoder in enumerate(encoders)]
        return schema.encode(np.column_stack(parsed)).astype(np.float64)

    return encode_features


def _fit_pca(X: Float64Array, component_count: int) -> Callable[[Float64Array], Float64Array]:
    """Fit a projection to `component_count` dimensions, or to fewer if `X` has too few rows or columns."""
    from sklearn.decomposition import PCA

    with np.errstate(invalid="ignore", divide="ignore"):  # The explained variance ratio of identical rows is 0 / 0.
        pca = PCA(max(1, min(component_count, len(X) - 1, X.shape[1])), svd_solver="full").fit(X)
    return lambda matrix: (matrix - pca.mean_) @ pca.components_.T
