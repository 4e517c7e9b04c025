"""The `StudyKind` of factorial studies. Imports are lazy, so that planning loads neither pandas nor matplotlib."""

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from deltamodels.errors import InputError, quote_value
from deltamodels.options import validate_options
from deltamodels.studies.factorial import planning
from deltamodels.studies.factorial.spec import FactorialSpec
from deltamodels.studies.kinds import StudyData, StudyKind, StudyUnit
from deltamodels.studies.report import Section, Summary
from deltamodels.tables.options import ReadOptions
from deltamodels.training.options import TrainOptions


class FactorialKind(StudyKind[FactorialSpec]):
    """Scores every combination of methods and hyperparameters on held-out rows."""

    spec_type = FactorialSpec
    title = "Factorial study"
    columns = planning.RESULT_SCHEMA
    numerics = 1

    def plan(self, spec: FactorialSpec, data: StudyData) -> list[StudyUnit]:
        return planning.plan_units(spec, data)

    def run_unit(self, spec: FactorialSpec, data: StudyData, unit: StudyUnit) -> pa.Table:
        from deltamodels.studies.factorial.runner import run_unit

        return run_unit(spec, data, unit)

    def failed_cells(self, spec: FactorialSpec, unit: StudyUnit, reason: str) -> pa.Table:
        grid = planning.CellGrid(spec, unit)
        grid.mark_failed(reason)
        return grid.to_table()

    def summarise(self, spec: FactorialSpec, cells: pa.Table) -> dict[str, Any]:
        from deltamodels.studies.factorial.analysis import summarize_cells

        return summarize_cells(cells)

    def sections(self, spec: FactorialSpec, cells: pa.Table, summary: Summary) -> Sequence[Section]:
        from deltamodels.studies.factorial.report import build_sections

        return build_sections(spec, cells, summary)

    def needs_tensorflow(self, spec: FactorialSpec) -> bool:
        return bool(spec.network_methods)

    def train_options(self, spec: FactorialSpec, cell: Mapping[str, Any]) -> dict[str, Any]:
        """Return the options of `train` for `cell`, which may omit any factor that has one level in `spec`."""
        if unknown_names := [name for name in cell if name not in self.columns.names]:
            choices = ", ".join(["method", *planning.HYPERPARAMETERS])
            raise InputError(f"Unknown factor {quote_value(unknown_names[0])}; use {choices}.", code="unknown_factor")
        if cell.get("method") == planning.CONTROL or not spec.network_methods:
            raise InputError(
                "The control, knn, has no network to train; set another method.", code="cell_not_trainable"
            )
        method = _resolve_level("method", cell.get("method"), spec.network_methods)
        factors = spec.get_factors(method)
        restart = _resolve_level("restart", cell.get("restart") or 0, factors.pop("restart"))
        seed = spec.seeds[0] if cell.get("seed") is None else _resolve_level("seed", cell["seed"], spec.seeds)
        options = {factor: _resolve_level(factor, cell.get(factor), levels) for factor, levels in factors.items()}
        if options.pop("sources", "nearest") != "nearest":
            raise InputError('sources="random" is a control; a model needs "nearest".', code="cell_not_trainable")
        if "hidden" in options:
            options["hidden"] = planning.parse_layer_sizes(options["hidden"])
        options |= spec.model_dump(include={*ReadOptions.model_fields, "target", "scaling", "split"})
        options |= {"methods": [method], "seed": planning.derive_random_state(seed, restart)}
        # Unset options, such as `refuse_beyond`, are omitted so that they are inherited from an existing model.
        return validate_options(TrainOptions, options).model_dump(mode="json", exclude_unset=True)


def _resolve_level(factor: str, value: Any, levels: Sequence[Any]) -> Any:
    """Return the level that equals `value`, or that is written as `value` in results.csv. A sole level is a default."""
    is_missing = value in (None, "")
    if is_missing and len(levels) == 1:
        return levels[0]
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    for level in levels:
        if level == value or text in (str(level), str(level).removesuffix(".0")):
            return level
    choices = ", ".join(map(quote_value, levels[:10])) + (", ..." if len(levels) > 10 else "")
    problem = f"The cell must specify {factor}" if is_missing else f"The study has no {factor} {quote_value(text)}"
    raise InputError(f"{problem}; its levels are {choices}.", code="unknown_level")


KIND = FactorialKind()
