"""The `StudyKind` of learning curves. Imports are lazy, so that planning loads neither scikit-learn nor matplotlib."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from deltamodels.errors import InputError, quote_value
from deltamodels.methods import METHODS
from deltamodels.studies.curves.dataset import compute_anchors, fit_encoder, make_dataset, read_features, read_target
from deltamodels.studies.curves.results import RESULT_SCHEMA, build_cells
from deltamodels.studies.curves.spec import BUILTIN_LEARNERS, CurveSpec, Task
from deltamodels.studies.kinds import StudyData, StudyKind, StudyUnit
from deltamodels.studies.report import Section, Summary
from deltamodels.studies.spec import MAX_CELLS, MAX_UNITS, check_study_limit
from deltamodels.tables.table import Table

if TYPE_CHECKING:
    from deltamodels.studies.curves.learners import Learner

# Up to this size, a scikit-learn fit takes less time than scheduling a unit, so a fold's anchors share one unit.
MAX_BATCHED_ANCHOR = 2048
DEFAULT_LEARNER_COST = 100  # The `Preset.cost` of methods and custom estimators.


def plan_units(spec: CurveSpec, table: Table, custom_learners: Collection[str] = ()) -> list[StudyUnit]:
    """Validate `spec` against `table`, and return its units. `custom_learners` names the caller's estimators."""
    anchors, task = compute_anchors(spec, len(table)), read_target(spec, table).task
    _check_feature_counts(spec, table)
    methods = [name for name in spec.learners if name in METHODS and name not in custom_learners]
    if methods and task == "classification":
        raise InputError(
            f"The learner {quote_value(methods[0])} is a regressor, but the target {quote_value(table.target.name)} "
            'has classes; remove the learner, or set "task" to "regression" if the target is numeric.',
            code="target_not_numeric",
        )
    for name in spec.network.scaling:
        table.get_column(name)  # Raises an error for an unknown column.

    def group_anchors(learner: str) -> list[list[int]]:
        batched = [anchor for anchor in anchors if anchor <= MAX_BATCHED_ANCHOR and learner not in methods]
        separate = [[anchor] for anchor in anchors[len(batched) :]]
        return [batched, *separate] if batched else separate

    conditions, split_count = spec.list_conditions(), len(spec.seeds) * spec.folds
    units_per_split = sum(len(group_anchors(condition.learner)) for condition in conditions)
    check_study_limit(split_count * units_per_split, MAX_UNITS, "units")
    check_study_limit(split_count * len(conditions) * len(anchors), MAX_CELLS, "cells")
    return [
        StudyUnit(
            settings={**condition._asdict(), "seed": seed, "fold": fold, "anchors": unit_anchors},
            cells=len(unit_anchors),
            cost=_estimate_seconds(condition.learner, task, unit_anchors),
            affinity=f"{seed} {condition.noise_distribution} {condition.noise}",
        )
        for seed in spec.seeds
        for condition in conditions
        for fold in range(spec.folds)
        for unit_anchors in group_anchors(condition.learner)
    ]


def _check_feature_counts(spec: CurveSpec, table: Table) -> None:
    features = read_features(spec, table)
    numeric_count, binned_count = len(features.numeric_indices), max(spec.get_factors()["binning"])
    if spec.noise and any(spec.noise.levels) and not numeric_count:
        raise InputError('"noise" needs a numeric feature, and the table has none.', code="too_few_features")
    if binned_count > numeric_count:
        message = f"binning.features={binned_count} exceeds the table's {numeric_count} numeric features."
        raise InputError(message, code="too_few_features")
    if component_count := max(count or 0 for count in spec.components):
        width = fit_encoder(features)(features.take(np.arange(1))).shape[1]
        if component_count > width:
            message = f"components={component_count} exceeds the {width} dimensions of the encoded features."
            raise InputError(message, code="too_few_features")


def _estimate_seconds(learner: str, task: Task, anchors: list[int]) -> float:
    relative_cost = BUILTIN_LEARNERS[learner][task].cost if learner in BUILTIN_LEARNERS else DEFAULT_LEARNER_COST
    return relative_cost * sum(0.01 + anchor * 2e-5 for anchor in anchors)


class CurveKind(StudyKind[CurveSpec]):
    """Measures the cross-validated error of each learner at each anchor."""

    spec_type = CurveSpec
    title = "Learning curves"
    columns = RESULT_SCHEMA
    numerics = 1

    def plan(self, spec: CurveSpec, data: StudyData) -> list[StudyUnit]:
        return plan_units(spec, data.table)

    def run_unit(self, spec: CurveSpec, data: StudyData, unit: StudyUnit, learner: Learner | None = None) -> pa.Table:
        """Run `unit` with `learner`, or by default with the built-in learner that `unit` names."""
        from deltamodels.studies.curves.learners import create_learner, run_fold

        seed, distribution, level = (unit.settings[key] for key in ("seed", "noise_distribution", "noise"))
        dataset = data.get_or_compute(unit.affinity, lambda: make_dataset(spec, data.table, seed, distribution, level))
        learner = learner or create_learner(unit.settings["learner"], spec, dataset.target.task)
        return run_fold(spec, dataset, unit.settings, learner)

    def failed_cells(self, spec: CurveSpec, unit: StudyUnit, reason: str) -> pa.Table:
        return build_cells(unit.settings, [{"error": reason}] * unit.cells)

    def summarise(self, spec: CurveSpec, cells: pa.Table) -> dict[str, Any]:
        from deltamodels.studies.curves.analysis import summarize_cells

        return summarize_cells(spec, cells)

    def sections(self, spec: CurveSpec, cells: pa.Table, summary: Summary) -> Sequence[Section]:
        from deltamodels.studies.curves.report import build_sections

        return build_sections(spec, summary)

    def needs_tensorflow(self, spec: CurveSpec) -> bool:
        return any(learner in METHODS for learner in spec.learners)


KIND = CurveKind()
