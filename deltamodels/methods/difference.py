"""The three methods of d'Aquin, Nauer and Lieber (ICCBR 2022).

`build_inputs` and `build_target` only subtract, so the compiled training loop applies the same code to tensors.
"""

from abc import ABC, abstractmethod

import numpy as np

from deltamodels._typing import Float32Array
from deltamodels.methods.base import Method, Network


class PaperMethod(Method, ABC):
    """A method whose network takes encoded (query, source) pairs."""

    @abstractmethod
    def build_inputs(self, query: Float32Array, source: Float32Array) -> tuple[Float32Array, ...]:
        """Return the blocks of the network input for `query` and `source`, all of shape (pair_count, width)."""

    def build_target(self, query: Float32Array, source: Float32Array) -> Float32Array:
        """Return the training target from the standardized values of `query` and `source`, shape (pair_count,)."""
        return query - source

    def build_pair_inputs(self, queries: Float32Array, sources: Float32Array) -> Float32Array:
        """Build one input row per pair of `queries` (query_count, width) and `sources` (query_count, nte, width)."""
        query_count, nte, width = sources.shape
        return np.concatenate(self.build_inputs(queries.repeat(nte, 0), sources.reshape(query_count * nte, width)), 1)

    def compute_adjustments(
        self, network: Network, query_states: Float32Array, source_states: Float32Array
    ) -> Float32Array:
        """Run `network` on each pair of `query_states` and `source_states`, giving shape (query_count, nte)."""
        return network(self.build_pair_inputs(query_states, source_states)).reshape(source_states.shape[:2])


class Base(PaperMethod):
    """Predicts the value from the query's features, without sources."""

    name = "base"
    uses_cases = False

    def build_inputs(self, query: Float32Array, source: Float32Array) -> tuple[Float32Array, ...]:
        """Return `query` alone."""
        return (query,)

    def build_target(self, query: Float32Array, source: Float32Array) -> Float32Array:
        """Return the value of `query`."""
        return query


class Difference(PaperMethod):
    """Predicts the difference in value from the difference in features."""

    name = "difference"

    def build_inputs(self, query: Float32Array, source: Float32Array) -> tuple[Float32Array, ...]:
        """Return `query` minus `source`."""
        return (query - source,)


class DifferenceContext(PaperMethod):
    """Predicts the difference in value from the query's features (the context) and the difference in features."""

    name = "difference_context"

    def build_inputs(self, query: Float32Array, source: Float32Array) -> tuple[Float32Array, ...]:
        """Return `query`, and `query` minus `source`."""
        return query, query - source
