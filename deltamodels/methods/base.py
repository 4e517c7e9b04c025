"""The interface of a prediction method. Adjustments and estimates are in standard deviations of the target."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from deltamodels._typing import Float32Array, Float64Array
from deltamodels.preprocessing.schema import Schema

Network = Callable[[Float32Array], Float32Array]  # Maps (row_count, input_count) to (row_count, output_count).


class Representation(NamedTuple):
    """Rows in the form that a method retrieves and adapts. Both arrays are stored for the cases."""

    points: Float32Array  # Coordinates in the retrieval space, shape (row_count, dimension_count).
    states: Float32Array  # The inputs of the adjustment, shape (row_count, state_width).


class Method:
    """The base class, which implements plain k-NN: the encoded space, no adjustment and equal weights."""

    name = "knn"
    space = "encoded"  # Methods with the same retrieval space share one index and one array of states.
    uses_cases = True
    exact_on_cases = False  # Whether a source that equals the query gets an adjustment of exactly zero.
    clips_at_zero = False  # Whether adapted values are clipped at zero if no training value is negative.
    scales_by_bounds = False  # Whether its inputs depend on `low` and `high` of a feature without `limits`.

    def compute_representation(self, network: Network, schema: Schema, parsed: Float64Array) -> Representation:
        """Compute the points and states of the `parsed` rows, shape (row_count, feature_count)."""
        encoded = schema.encode(parsed)
        return Representation(encoded, encoded)

    def compute_adjustments(
        self, network: Network, query_states: Float32Array, source_states: Float32Array
    ) -> Float32Array:
        """Compute adjustments (query_count, nte) from `query_states` and `source_states` (query_count, nte, width)."""
        return np.zeros(source_states.shape[:2], np.float32)

    def compute_weights(self, distances: Float64Array) -> Float64Array:
        """Convert `distances`, shape (query_count, nte), to weights that sum to 1 for each query."""
        return np.full(distances.shape, 1 / distances.shape[1])

    def estimate_values(self, network: Network, query_states: Float32Array) -> Float32Array:
        """Predict standardized values, shape (query_count,), from `query_states` alone, without sources."""
        return network(query_states)[:, 0]
