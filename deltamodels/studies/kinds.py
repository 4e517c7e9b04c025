"""The interface that each kind of study implements, and the loading of specs and their tables."""

import json
import tomllib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, cast

import numpy as np
import pyarrow as pa

from deltamodels.errors import InputError, get_codes, quote_value
from deltamodels.options import validate_options
from deltamodels.studies.report import Section
from deltamodels.studies.spec import StudySpec
from deltamodels.tables.loading import load_table, load_test_table
from deltamodels.tables.table import Table

# Maps each value of `StudySpec.kind` to a module whose attribute `KIND` is a `StudyKind` instance. The module must not
# import TensorFlow or matplotlib at import time, because the server imports it to plan and summarize studies.
KINDS = {"factorial": "deltamodels.studies.factorial.study", "learning_curve": "deltamodels.studies.curves.study"}


class StudyUnit(NamedTuple):
    """One fit, which is the unit of scheduling. The job queue stores `_asdict()` as JSON."""

    settings: dict[str, Any]
    cells: int  # The number of result rows.
    cost: float  # Estimated CPU seconds. Only the ratios between units matter.
    affinity: str  # Units with equal keys share preprocessing, so one worker should run them consecutively.


class StudyData:
    """A study's tables, keyed like `StudySpec.tables()`. A worker reuses one instance for all units of the study."""

    def __init__(self, tables: Mapping[str, Table]) -> None:
        self.tables, self.table = tables, tables["table"]
        self._cache: dict[str, Any] = {}

    def describe_tables(self) -> dict[str, dict[str, Any]]:
        """Return each table's row count, features and notes, so that the report can show what was excluded."""
        return {
            field: {
                "rows": len(table),
                "features": [column.name for column in self.table.columns if column.role in ("feature", "hidden")],
                "notes": list(map(str, table.notes)),
                "note_codes": get_codes(table.notes),
            }
            for field, table in self.tables.items()
        }

    def get_or_compute[Value](self, affinity: str, compute_value: Callable[[], Value]) -> Value:
        """Return the result of `compute_value`, cached by `affinity`. The cache has one entry, to bound memory."""
        if affinity not in self._cache:
            self._cache.clear()
            self._cache[affinity] = compute_value()
        return cast(Value, self._cache[affinity])


class StudyKind[Spec: StudySpec](ABC):
    """A kind of study. The job queue, the routes and the report use a study only through this interface.

    Attributes
    ----------
    spec_type : the `StudySpec` subclass that validates specs of this kind.
    title : the start of the report's title.
    columns : the schema of the cells. The last column is `error`: null, or the reason why the cell has no score.
    numerics : increment it when a unit's results change, so that a resumed study never mixes old and new results.
    """

    spec_type: type[Spec]
    title: ClassVar[str]
    columns: ClassVar[pa.Schema]
    numerics: ClassVar[int]

    @abstractmethod
    def plan(self, spec: Spec, data: StudyData) -> list[StudyUnit]:
        """Return the units of `spec` in a deterministic order, in which units of equal `affinity` are adjacent.

        Raise InputError if `spec` is invalid for the tables in `data`.
        """

    @abstractmethod
    def run_unit(self, spec: Spec, data: StudyData, unit: StudyUnit) -> pa.Table:
        """Run `unit` of `spec` on the tables in `data`, and return `unit.cells` rows with the schema `columns`.

        An infeasible or diverged cell is not an exception: return it with the reason in its `error` column.
        """

    @abstractmethod
    def failed_cells(self, spec: Spec, unit: StudyUnit, reason: str) -> pa.Table:
        """Return the `unit.cells` rows of a `unit` of `spec` that could not run, with `reason` as their `error`."""

    @abstractmethod
    def summarise(self, spec: Spec, cells: pa.Table) -> dict[str, Any]:
        """Return this kind's keys of summary.json. `cells` is any subset of the cells of `spec`, even an empty one."""

    @abstractmethod
    def sections(self, spec: Spec, cells: pa.Table, summary: Mapping[str, Any]) -> Sequence[Section]:
        """Return the report's sections for `spec`, given its `cells` and `summary`, the content of summary.json.

        It is called only if some cell has a score, and it is the only method that may import matplotlib.
        """

    def needs_tensorflow(self, spec: Spec) -> bool:
        """Return whether running `spec` imports TensorFlow."""
        return True

    def train_options(self, spec: Spec, cell: Mapping[str, Any]) -> dict[str, Any]:
        """Return the options of `train` for the factor levels in `cell`, a full or partial result row of `spec`."""
        raise InputError(f"A cell of a {spec.kind} study cannot be trained as a model.", code="cell_not_trainable")


def _import_kind(name: object) -> StudyKind[Any]:
    if not isinstance(name, str) or name not in KINDS:
        choices = " or ".join(map(quote_value, KINDS))
        suffix = "" if name is None else f", not {quote_value(name)}"
        raise InputError(f'The spec field "kind" must be {choices}{suffix}.', code="unknown_study_kind")
    return cast(StudyKind[Any], import_module(KINDS[name]).KIND)


def get_study_kind(spec: StudySpec) -> StudyKind[Any]:
    """Return the implementation of `spec.kind`."""
    return _import_kind(spec.kind)


def parse_spec(document: object) -> StudySpec:
    """Validate `document`, which is decoded JSON or TOML. This is the inverse of `spec.model_dump(mode="json")`."""
    if not isinstance(document, Mapping):
        raise InputError('A spec must be an object with "kind", "table" and "target".', code="invalid_spec")
    return cast(StudySpec, validate_options(_import_kind(document.get("kind")).spec_type, document))


def read_spec(path: Path) -> StudySpec:
    """Read and validate the JSON or TOML spec at `path`. Table paths in it are not resolved."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        document = tomllib.loads(text) if path.suffix.lower() == ".toml" else json.loads(text)
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"The spec {quote_value(path.name)} cannot be read: {error}", code="invalid_spec") from None
    return parse_spec(document)


def load_study_data(spec: StudySpec, paths: Mapping[str, Path]) -> StudyData:
    """Load the files in `paths`, which has the keys of `spec.tables()`, and sample the main table."""
    table = load_table(paths["table"], spec, spec.target)
    test_tables = {field: load_test_table(path, spec, table) for field, path in paths.items() if field != "table"}
    return StudyData({"table": sample_rows(spec, table), **test_tables})


def sample_rows(spec: StudySpec, table: Table) -> Table:
    """Return `spec.sample` random rows of `table`, or all of `table` if it has no more rows than that."""
    if spec.sample is None or spec.sample >= len(table):
        return table
    return table.take(np.random.RandomState(spec.sample_seed).permutation(len(table))[: spec.sample])


def check_target_varies(table: Table) -> None:
    """Raise InputError if the target of `table` is constant."""
    name = table.target.name
    if not np.ptp(table.parse_column(name).values):
        raise InputError(f"The target {quote_value(name)} has the same value in every row.", code="constant_target")
