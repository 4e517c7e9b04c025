"""Applies the target outlier rule to parsed rows. It needs no network, so it also runs in a serving process."""

from functools import cache

import numpy as np

from deltamodels._typing import BoolArray, Float64Array, IndexArray
from deltamodels.preprocessing.outliers import find_target_outliers
from deltamodels.preprocessing.schema import Schema
from deltamodels.retrieval.base import Exclusions
from deltamodels.retrieval.exact import build_exact_index


def detect_outliers(schema: Schema, parsed: Float64Array, values: Float64Array) -> BoolArray:
    """Return a mask of the `parsed` rows, shape (row_count, feature_count), whose `values` are outliers."""
    parsed = schema.mask_hidden(parsed)  # Replies list the outliers, so the result must not depend on hidden cells.
    get_index = cache(lambda: build_exact_index(schema.encode(parsed)))  # Most tables need no search.

    def find_neighbors(rows: IndexArray, neighbor_count: int) -> IndexArray:
        index = get_index()
        return index.search(index.points[rows], neighbor_count, Exclusions(np.arange(len(rows)), rows)).positions

    return find_target_outliers(parsed, [feature.is_one_hot for feature in schema.features], values, find_neighbors)
