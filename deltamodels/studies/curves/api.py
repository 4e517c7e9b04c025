"""The public function `learning_curves`, which accepts any scikit-learn estimator."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pyarrow as pa
from sklearn.base import is_classifier, is_regressor
from sklearn.utils.parallel import Parallel, delayed

from deltamodels.errors import Diagnostic, InputError, quote_value
from deltamodels.options import validate_options
from deltamodels.studies.curves.dataset import Folds, compute_anchors, make_shuffled_folds, read_target
from deltamodels.studies.curves.learners import CustomLearner
from deltamodels.studies.curves.spec import CurveSpec
from deltamodels.studies.curves.study import KIND, plan_units
from deltamodels.studies.kinds import StudyData, StudyUnit, sample_rows
from deltamodels.studies.outputs import build_provenance, build_summary, write_outputs
from deltamodels.tables.loading import convert_frame_to_table, load_table, warn_about_data_loss
from deltamodels.tables.table import Table

if TYPE_CHECKING:
    import pandas as pd


class _CustomLearnerSpec(CurveSpec):
    allows_custom_learners: ClassVar[bool] = True


@dataclass(frozen=True, repr=False)
class LearningCurves:
    """The result of `learning_curves`.

    Attributes
    ----------
    spec : CurveSpec
        The validated options, with defaults filled in.
    table : Table
        The rows that were studied. Its `columns` give each column's kind and role, and its `notes` what was excluded.
    """

    spec: CurveSpec
    table: Table
    _cells: pa.Table

    @cached_property
    def cells(self) -> pd.DataFrame:
        """The content of results.csv: `train_error` and `test_error`, in one row per curve, seed, fold and anchor."""
        frame: pd.DataFrame = self._cells.to_pandas()
        return frame

    @cached_property
    def summary(self) -> dict[str, Any]:
        """The content of summary.json. Its key "curves" has each curve's mean errors, shape tests and forecasts."""
        return build_summary(self.spec, self._cells, self._build_provenance())

    @property
    def anchors(self) -> list[int]:
        """The training sizes in ascending order, usable as `train_sizes` of scikit-learn's `learning_curve`."""
        return compute_anchors(self.spec, len(self.table))

    @property
    def folds(self) -> Folds:
        """The (training, test) row indices into `table`, ordered by seed and fold, usable as scikit-learn's `cv`.

        The anchor of size n is the first n training indices.
        """
        target = read_target(self.spec, self.table)
        return [fold for seed in self.spec.seeds for fold in make_shuffled_folds(target, self.spec.folds, seed)]

    def save(self, output_directory: str | PathLike[str]) -> list[Path]:
        """Write results.csv, summary.json, report.html, report.json and the PNG figures, and return their paths.

        `output_directory` is created if it does not exist, and files of the same names in it are overwritten.
        """
        return write_outputs(self.spec, self._cells, self._build_provenance(), Path(output_directory))

    def _build_provenance(self) -> dict[str, Any]:
        descriptions = StudyData({"table": self.table}).describe_tables()
        return build_provenance(self.spec, {"table": self.table.digest}, descriptions)


def learning_curves(
    table: Any, target: str, learners: Any = "linear_svm", *, encode: bool = True, n_jobs: int = 1, **options: Any
) -> LearningCurves:
    """Measure the cross-validated error of each learner at increasing training sizes (anchors), without a job queue.

    Parameters
    ----------
    table : DataFrame, Table or path
        The features and the target. Rows whose target is missing are excluded.
    target : str
        The name of the column to predict.
    learners : str, estimator, or a list or dict of them
        Names of built-in learners, or scikit-learn estimators. A dict's keys name the curves. An estimator is cloned
        for each anchor, so a `GridSearchCV` is tuned on each. A classifier receives sorted class indices 0, 1, 2, ...
    encode : bool
        Whether estimators receive a matrix of standardized numbers and one-hot categories, or a DataFrame of columns.
    n_jobs : int
        The number of processes, as in scikit-learn. The results do not depend on it.
    **options
        Any other field of a learning-curve spec, such as `folds`, `seeds`, `noise`, `binning` or `components`.

    Returns
    -------
    LearningCurves
        The errors in `cells` and the findings in `summary`. Its `save` method writes a report.

    Raises
    ------
    InputError
        If the table, an option or a learner is invalid, or if an estimator fails at every anchor.
    """
    learners = _name_learners(learners)
    custom = {name: CustomLearner(value, encode) for name, value in learners.items() if not isinstance(value, str)}
    is_path = isinstance(table, str | PathLike)
    table_name = Path(table).name if is_path else "a DataFrame"
    fields = {"table": table_name, "target": target, "task": _infer_task(custom), **options}
    # The first validation rejects unknown built-in names. The second adds the names of the caller's estimators.
    validate_options(CurveSpec, {**fields, "learners": [name for name in learners if name not in custom] or "constant"})
    spec = validate_options(_CustomLearnerSpec, {**fields, "learners": list(learners)})
    table = load_table(table, spec, target) if is_path else _assign_target(table, spec)
    warn_about_data_loss(table.notes)
    table = sample_rows(spec, table)

    # The units of a batch share one dataset. Several processes need smaller batches, so they get one per fold.
    units = plan_units(spec, table, custom)
    groups = groupby(units, lambda unit: (unit.affinity, None if n_jobs == 1 else unit.settings["fold"]))
    batches = [list(batch) for _, batch in groups]
    cells = pa.concat_tables(Parallel(n_jobs)(delayed(_run_units)(spec, table, batch, custom) for batch in batches))
    for name in custom:
        reasons = cells["error"].filter(np.array(cells["learner"]) == name)
        if not reasons.null_count:
            message = f"The learner {quote_value(name)} failed at every anchor: {reasons[-1]}"
            raise InputError(message, code="learner_failed")
    return LearningCurves(spec, table, cells)


def _run_units(spec: CurveSpec, table: Table, units: list[StudyUnit], custom: Mapping[str, CustomLearner]) -> pa.Table:
    data = StudyData({"table": table})
    return pa.concat_tables(KIND.run_unit(spec, data, unit, custom.get(unit.settings["learner"])) for unit in units)


def _name_learners(learners: Any) -> dict[str, Any]:
    """Validate `learners`, and return them by curve name. An estimator's default name is that of its class."""
    if isinstance(learners, Mapping):
        pairs = list(learners.items())
    else:
        learners = learners if isinstance(learners, list | tuple) else [learners]
        pairs = [(learner if isinstance(learner, str) else type(learner).__name__, learner) for learner in learners]
    for name, learner in pairs:
        if isinstance(learner, str) and learner != name:
            message = f"The built-in learner {quote_value(learner)} cannot be renamed to {quote_value(name)}."
            raise InputError(message, code="invalid_learner")
        if not isinstance(learner, str) and (isinstance(learner, type) or not hasattr(learner, "predict")):
            message = f"{quote_value(learner)} is neither a learner name nor an estimator instance."
            raise InputError(message, code="invalid_learner")
    if len(dict(pairs)) < len(pairs):
        raise InputError("Two learners have the same name; pass a dict with distinct keys.", code="duplicate_learner")
    return dict(pairs)


def _infer_task(custom: Mapping[str, CustomLearner]) -> str | None:
    """Return the task that the estimators in `custom` imply. A numeric target alone could be either."""
    has_classifier = any(is_classifier(learner.estimator) for learner in custom.values())
    if not any(is_regressor(learner.estimator) for learner in custom.values()):
        return "classification" if has_classifier else None
    if has_classifier:
        raise InputError("learners mixes classifiers and regressors; run two studies.", code="mixed_learner_tasks")
    return "regression"


def _assign_target(source: Table | pd.DataFrame, spec: CurveSpec) -> Table:
    """Return `source` as a `Table` whose target is `spec.target`, without the rows where the target is missing."""
    if not isinstance(source, Table):
        source = convert_frame_to_table(source, spec.model_copy(update={"feature": (*spec.feature, spec.target)}))
    target_name = source.get_column(spec.target).name
    columns = [replace(column, role="ignored") if column.role == "target" else column for column in source.columns]
    columns = [replace(column, role="target") if column.name == target_name else column for column in columns]
    table = replace(source, columns=tuple(columns))
    is_missing, notes = np.isnan(table.parse_column(target_name).values), table.notes
    if is_missing.any():
        notes += (Diagnostic(f"Rows excluded for a missing target: {is_missing.sum():,}.", code="rows_without_target"),)
    return replace(table.take(~is_missing), notes=notes)
