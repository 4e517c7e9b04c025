"""The in-memory migration of a bundle whose derived arrays and calibrations used the hidden cells of its cases.

No file changes, so it also works in a read-only home, and erasure and export treat the bundle like any other. The new
indexes are exact: each worker builds its own, and approximate ones would differ once a case is erased.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from deltamodels._typing import BoolArray, Float32Array, IndexArray
from deltamodels.cases.case_base import CaseBase
from deltamodels.errors import Diagnostic
from deltamodels.methods import KNN
from deltamodels.prediction.adaptation import (
    FittedMethod,
    RetrievalSpace,
    compute_novelty_threshold,
    compute_representation,
    get_space_methods,
)
from deltamodels.prediction.predictor import Predictor
from deltamodels.preprocessing.schema import Schema
from deltamodels.retrieval.base import Neighbors
from deltamodels.retrieval.exact import ExactIndex, build_exact_index
from deltamodels.storage.manifest import Manifest

RETRAINING_WARNING = Diagnostic(
    "This version was trained with the hidden cells of its sources, which predictions do not use. It is less accurate "
    "than its scores and has no intervals; retrain the model.",
    code="retraining_required",
)


@dataclass(frozen=True)
class _InMemoryIndex(ExactIndex):
    """An index that follows the memory-mapped `erased` flags, because erasure overwrites only the stored indexes."""

    erased: BoolArray

    def find_nearest(self, queries: Float32Array, k: int, excluded: IndexArray | None = None) -> Neighbors:
        self.half_norms[self.erased] = np.inf
        return super().find_nearest(queries, k, excluded)


def build_in_memory_space(fitted: FittedMethod, schema: Schema, cases: CaseBase) -> RetrievalSpace:
    """Build an exact retrieval space of the `fitted` method for the stored `cases`, in place of the stored space."""
    points, states = compute_representation(fitted, schema, cases.parsed)
    return RetrievalSpace(_InMemoryIndex(**vars(build_exact_index(points)), erased=cases.erased), states)


def build_masked_predictor(
    schema: Schema, cases: CaseBase, fitted_methods: Mapping[str, FittedMethod], refuse_beyond: float
) -> Predictor:
    """Build a predictor from the stored `cases` with empty hidden cells. Its `fitted_methods` give no intervals."""
    cases = replace(cases, parsed=schema.mask_hidden(cases.parsed))
    methods = get_space_methods(fitted_methods)
    spaces = {name: build_in_memory_space(fitted, schema, cases) for name, fitted in methods.items()}
    positions = cases.sorted_positions
    threshold = compute_novelty_threshold(spaces[KNN.space].index, positions) if len(positions) else np.inf
    return Predictor(schema, cases, fitted_methods, spaces, refuse_beyond, threshold, is_calibration_stale=True)


def add_retraining_warning(manifest: Manifest) -> Manifest:
    """Return a copy of `manifest` whose warnings end with RETRAINING_WARNING."""
    warnings, codes = (*manifest.warnings, str(RETRAINING_WARNING)), [*manifest.warning_codes, RETRAINING_WARNING.code]
    return manifest.model_copy(update={"warnings": warnings, "warning_codes": codes})
