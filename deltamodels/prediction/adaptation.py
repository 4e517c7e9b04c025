"""The paper's steps (retrieve, adapt, aggregate) for a block of queries, and the retrieval spaces that they use."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple, cast

import numpy as np

from deltamodels._typing import BoolArray, Float32Array, Float64Array, IndexArray
from deltamodels.cases.case_base import CaseBase
from deltamodels.methods import KNN
from deltamodels.methods.base import Method, Network, Representation
from deltamodels.prediction.intervals import (
    DIFFICULTY_SOURCE_COUNT,
    Calibration,
    DifficultyFeatures,
    TemporalCalibration,
)
from deltamodels.preprocessing.schema import Schema
from deltamodels.retrieval.base import Exclusions, NeighborIndex, Neighbors
from deltamodels.retrieval.factory import build_index

ROWS_PER_BLOCK = 4096  # The approximate number of rows per network call, which bounds the memory of a large batch.


@dataclass(frozen=True)
class FittedMethod:
    """A method with its trained network, default number of sources (`nte`) and interval calibrations."""

    method: Method
    network: Network
    nte: int
    calibration: Calibration | None = None
    temporal_calibration: TemporalCalibration | None = None
    masked_calibration: Calibration | None = None  # For queries with an empty hidden feature.


@dataclass(frozen=True)
class RetrievalSpace:
    """The index and states of the cases, shared by all methods with the same `Method.space`."""

    index: NeighborIndex
    states: Float32Array


class PredictionBatch(NamedTuple):
    """Predictions in the target's unit. The fields from `positions` to `identical` have shape (query_count, nte)."""

    values: Float64Array
    positions: IndexArray
    source_values: Float64Array
    distances: Float64Array
    weights: Float64Array
    adjustments: Float64Array
    adapted_values: Float64Array
    identical: BoolArray  # Whether the source equals the query in every feature.
    mean_adapted_value: Float64Array
    adapted_value_std: Float64Array
    nearest_distance: Float64Array

    @property
    def difficulty_features(self) -> DifficultyFeatures:
        """The per-query statistics that predict the size of the error."""
        return DifficultyFeatures(self.mean_adapted_value, self.adapted_value_std, self.nearest_distance)


@dataclass(frozen=True)
class CaseAdapter:
    """Applies one fitted method to one case base."""

    fitted_method: FittedMethod
    schema: Schema
    cases: CaseBase
    space: RetrievalSpace
    encoded_space: RetrievalSpace

    def predict_block(self, parsed: Float64Array, nte: int, exclusions: Exclusions | None) -> PredictionBatch:
        """Predict each `parsed` query (query_count, feature_count) from `nte` sources that are not in `exclusions`."""
        masked = self.schema.mask_hidden(parsed)
        points, states = self._represent_queries(parsed, masked)
        if not self.fitted_method.method.uses_cases:
            return self._predict_without_sources(points, states)
        positions, distances = self.retrieve_sources(points, nte, exclusions)
        source_values, adjustments, adapted_values, identical = self.adapt_sources(parsed, states, positions)
        difficulty_features = self._compute_difficulty_features(masked, positions, distances, adapted_values)
        distances, adapted_values = distances[:, :nte], adapted_values[:, :nte]
        values, weights = self.aggregate_values(adapted_values, distances, exclusions is not None)
        return PredictionBatch(
            values,
            positions[:, :nte],
            source_values[:, :nte],
            distances,
            weights,
            adjustments[:, :nte],
            adapted_values,
            identical[:, :nte],
            *difficulty_features,
        )

    def _represent_queries(self, parsed: Float64Array, masked: Float64Array) -> Representation:
        """Compute states from `parsed`, and points from `masked`, whose hidden features are NaN like a source's."""
        method, network = self.fitted_method.method, self.fitted_method.network
        if masked is parsed:
            return method.compute_representation(network, self.schema, parsed)
        points, states = method.compute_representation(network, self.schema, np.concatenate([masked, parsed]))
        return Representation(points[: len(parsed)], states[len(parsed) :])

    def retrieve_sources(self, points: Float32Array, nte: int, exclusions: Exclusions | None) -> Neighbors:
        """Retrieve the `nte` nearest cases to `points` outside `exclusions`, or more if the difficulty needs more."""
        available_count = len(self.space.index) - (0 if exclusions is None else exclusions.count_max_per_query())
        return self.space.index.search(points, max(nte, min(DIFFICULTY_SOURCE_COUNT, available_count)), exclusions)

    def adapt_sources(
        self, parsed: Float64Array, states: Float32Array, positions: IndexArray
    ) -> tuple[Float64Array, Float64Array, Float64Array, BoolArray]:
        """Adapt the sources at `positions`, shape (query_count, source_count), to the `parsed` queries with `states`.

        Returns the source values, adjustments, adapted values and `identical` mask, all shaped like `positions`.
        """
        source_values = self.cases.values.take(positions)
        equal_cells = self.cases.parsed.take(positions, 0).view(np.int64) == parsed.view(np.int64)[:, None]
        identical = np.logical_and.reduce(equal_cells, 2)
        adjustments = self.compute_adjustments(states, positions, source_values)
        if self.fitted_method.method.exact_on_cases:
            adjustments[identical] = 0  # The stored states come from another batch, which may round differently.
        return source_values, adjustments, source_values + adjustments, identical

    def aggregate_values(
        self, adapted_values: Float64Array, distances: Float64Array, has_exclusions: bool
    ) -> tuple[Float64Array, Float64Array]:
        """Return the weighted mean of `adapted_values` (query_count, nte), and the weights given by `distances`."""
        weights = self.fitted_method.method.compute_weights(distances)
        if has_exclusions and np.isinf(distances).any():  # Fewer than nte cases remained, so the sources are padded.
            weights = np.where(np.isinf(distances), 0, weights)
            weights /= weights.sum(1, keepdims=True)
        return np.vecdot(weights, adapted_values), weights

    def compute_adjustments(
        self, states: Float32Array, positions: IndexArray, source_values: Float64Array
    ) -> Float64Array:
        """Compute the adjustments of `source_values` at `positions` for the query `states`, in the target's unit."""
        method, target = self.fitted_method.method, self.schema.target
        standardized = method.compute_adjustments(self.fitted_method.network, states, self.space.states[positions])
        adjustments: Float64Array = np.multiply(standardized, target.scale, dtype=float)
        if method.clips_at_zero and target.low >= 0:
            np.maximum(adjustments, 0.0 - source_values, out=adjustments)
        return adjustments

    def _compute_difficulty_features(
        self, parsed: Float64Array, positions: IndexArray, distances: Float64Array, adapted_values: Float64Array
    ) -> DifficultyFeatures:
        nearest_values = adapted_values[:, :DIFFICULTY_SOURCE_COUNT]
        means = np.add.reduce(nearest_values, 1) / nearest_values.shape[1]
        deviations = nearest_values - means[:, None]
        stds = np.sqrt(np.vecdot(deviations, deviations) / nearest_values.shape[1])
        if self.space is self.encoded_space:
            return DifficultyFeatures(means, stds, distances[:, 0])
        # A learned space changes its scale with each fit, and suppresses differences that the network does not use.
        encoded_sources = self.encoded_space.index.points[positions[:, :DIFFICULTY_SOURCE_COUNT]]
        differences = encoded_sources - self.schema.encode(parsed)[:, None]
        nearest_distances = np.sqrt(np.minimum.reduce(np.vecdot(differences, differences), 1), dtype=float)
        return DifficultyFeatures(means, stds, nearest_distances)

    def _predict_without_sources(self, points: Float32Array, states: Float32Array) -> PredictionBatch:
        target = self.schema.target
        values = (
            self.fitted_method.method.estimate_values(self.fitted_method.network, states).astype(float) * target.scale
            + target.center
        )
        empty = np.empty((len(values), 0))
        source_fields = empty.astype(np.intp), empty, empty, empty, empty, empty, empty.astype(bool)
        nearest_distances = self.space.index.search(points, 1).distances[:, 0]
        return PredictionBatch(values, *source_fields, values, np.zeros(len(values)), nearest_distances)


def build_knn_baseline(nte: int) -> FittedMethod:
    """Build plain k-NN with `nte` sources. Its network is a placeholder that is never called."""
    return FittedMethod(KNN, np.asarray, nte)


def get_space_methods(fitted_methods: Mapping[str, FittedMethod]) -> dict[str, FittedMethod]:
    """Map the encoded space and each retrieval space of `fitted_methods` to a method that computes its points."""
    return {fitted.method.space: fitted for fitted in fitted_methods.values()} | {KNN.space: build_knn_baseline(1)}


def compute_representation(fitted: FittedMethod, schema: Schema, parsed: Float64Array) -> Representation:
    """Compute the points and states of the `parsed` rows with the `fitted` method, in blocks of ROWS_PER_BLOCK."""
    blocks = [
        fitted.method.compute_representation(fitted.network, schema, parsed[start : start + ROWS_PER_BLOCK])
        for start in range(0, len(parsed), ROWS_PER_BLOCK)
    ]
    points = np.concatenate([block.points for block in blocks])
    states_are_points = blocks[0].states is blocks[0].points
    return Representation(points, points if states_are_points else np.concatenate([block.states for block in blocks]))


def build_space(fitted: FittedMethod, schema: Schema, parsed: Float64Array) -> RetrievalSpace:
    """Build the retrieval space of the `fitted` method for the `parsed` cases, shape (case_count, feature_count)."""
    points, states = compute_representation(fitted, schema, parsed)
    index = build_index(points, refined=states is points)
    return RetrievalSpace(index, index.points if states is points else states)


def compute_novelty_threshold(index: NeighborIndex, positions: IndexArray) -> float:
    """Compute a distance well above the 99th percentile of nearest-neighbor distances at `positions` of `index`."""
    sample = index.points[positions[:: ceil(len(positions) / 2000)]]
    distances = index.search(sample, min(2, len(positions))).distances[:, -1]
    return max(0.5, 1.25 * float(np.quantile(distances, 0.99)))


@dataclass(frozen=True)
class _LazyPoints:
    fitted: FittedMethod
    schema: Schema
    parsed: Float64Array

    def __len__(self) -> int:
        return len(self.parsed)

    def __getitem__(self, positions: IndexArray) -> Float32Array:
        rows = self.parsed.take(np.ravel(positions), 0)
        points = self.fitted.method.compute_representation(self.fitted.network, self.schema, rows).points
        return points.reshape(*np.shape(positions), points.shape[1])


def build_lazy_points(fitted: FittedMethod, schema: Schema, parsed: Float64Array) -> Float32Array:
    """Return a proxy that computes points of the `parsed` cases when indexed, so that a large base stores none."""
    return cast(Float32Array, _LazyPoints(fitted, schema, parsed))
