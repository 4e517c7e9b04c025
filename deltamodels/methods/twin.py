"""The `twin` method: one network g evaluates the query and each source, and the adjustment is g(query) − g(source).

The same network embeds rows in a learned retrieval space, where a source's weight is proportional to exp(−distance).
"""

from weakref import finalize

import numpy as np

from deltamodels._typing import Float32Array, Float64Array
from deltamodels.methods.base import Method, Network, Representation
from deltamodels.preprocessing.schema import Schema

MAX_INPUT_MAGNITUDE = 1e6
MISSING_INPUT = -2 * MAX_INPUT_MAGNITUDE  # NaN would propagate, because tf2onnx compiles a selection to a product.
POINT_UNIT = 256  # The network outputs points in this unit, so that they and their rounding errors are as small as g.
UNSEEN_BUCKET_COUNT = 1021  # Unseen categories are hashed to inputs from −3 to −1, so that equal ones stay neighbors.

_inputs_by_schema_id: dict[int, TwinInputs] = {}


class TwinInputs:
    """Converts parsed rows to network inputs: one per feature, then one per period of each date.

    A number's origin is the point of its range nearest to 0. With the mean, an outlier would cost the other rows their
    float32 precision. This conversion is not stored, so changing it changes the predictions of stored models.
    """

    def __init__(self, schema: Schema) -> None:
        features = schema.features
        date_periods = [feature.periods if feature.column.kind == "date" else () for feature in features]
        self._cyclic_indices = np.repeat(np.arange(len(features)), [len(periods) for periods in date_periods])
        self._periods = np.array([period for periods in date_periods for period in periods])
        lows, highs = np.array([feature.limits or (feature.low, feature.high) for feature in features], float).T
        self._origins = np.clip(0, lows, highs)
        self._scales = np.maximum(highs - self._origins, self._origins - lows)
        self._scales[self._scales == 0] = 1
        # After scaling, a feature's `limits` lie within 1 of the origin.
        self._upper_bounds = np.array([1 if feature.limits else MAX_INPUT_MAGNITUDE for feature in features])
        self._lower_bounds = -self._upper_bounds
        self._min_seen_codes = np.array([0 if feature.column.is_label else -np.inf for feature in features])
        self.is_label = [feature.column.is_label for feature in features] + [False] * len(self._periods)

    def __call__(self, parsed: Float64Array) -> Float32Array:
        inputs = (parsed - self._origins) / self._scales
        is_unseen = parsed < self._min_seen_codes
        if is_unseen.any():
            inputs[is_unseen] = -1 - 2 * (parsed[is_unseen] % UNSEEN_BUCKET_COUNT) / UNSEEN_BUCKET_COUNT
        inputs = np.minimum(np.maximum(inputs, self._lower_bounds), self._upper_bounds)
        if len(self._periods):
            phases = parsed.take(self._cyclic_indices, 1) % self._periods / self._periods
            inputs = np.concatenate([inputs, phases], axis=1)
        filled_inputs: Float32Array = np.fmax(inputs, MISSING_INPUT, dtype=np.float32)
        return filled_inputs


def get_twin_inputs(schema: Schema) -> TwinInputs:
    """Return the converter of `schema`. It is cached by identity, because hashing costs more than a prediction."""
    if (inputs := _inputs_by_schema_id.get(id(schema))) is None:
        inputs = _inputs_by_schema_id[id(schema)] = TwinInputs(schema)
        finalize(schema, _inputs_by_schema_id.pop, id(schema), None)
    return inputs


class Twin(Method):
    """The first network output is g, and the others are the point in the retrieval space."""

    name = space = "twin"
    exact_on_cases = clips_at_zero = scales_by_bounds = True

    def compute_representation(self, network: Network, schema: Schema, parsed: Float64Array) -> Representation:
        """Run `network` on the `parsed` rows. The state of a row is its g."""
        outputs = network(get_twin_inputs(schema)(parsed))
        return Representation(outputs[:, 1:] * POINT_UNIT, outputs[:, :1])

    def compute_adjustments(
        self, network: Network, query_states: Float32Array, source_states: Float32Array
    ) -> Float32Array:
        """Subtract `source_states` from `query_states`, giving shape (query_count, nte)."""
        return query_states - source_states[:, :, 0]

    def compute_weights(self, distances: Float64Array) -> Float64Array:
        """Compute the softmax of the negated `distances`, shape (query_count, nte), which are sorted nearest first."""
        weights: Float64Array = np.exp(distances[:, :1] - distances)
        weights /= np.add.reduce(weights, 1, keepdims=True)
        return weights

    def estimate_values(self, network: Network, query_states: Float32Array) -> Float32Array:
        """Return g from `query_states`, shape (query_count,)."""
        return query_states[:, 0]
