"""Keeps cases with an outlier target value out of a fit, and puts them back into the case base that is stored."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from deltamodels.cases.case_base import build_cases
from deltamodels.cases.outlier_detection import detect_outliers
from deltamodels.errors import Diagnostic, quote_value
from deltamodels.prediction.adaptation import FittedMethod, build_space, get_space_methods
from deltamodels.prediction.predictor import Predictor
from deltamodels.tables.table import Table
from deltamodels.training.dataset import TrainingSet

MAX_LISTED_OUTLIERS = 10


def find_outliers(dataset: TrainingSet) -> dict[str, float]:
    """Return the target value of each outlier in `dataset`, by case id."""
    rows = np.flatnonzero(detect_outliers(dataset.schema, dataset.parsed, dataset.values)).tolist()
    return {dataset.ids[row]: float(dataset.values[row]) for row in rows}


def exclude_cases(dataset: TrainingSet, case_ids: Collection[str]) -> TrainingSet:
    """Return `dataset` without `case_ids`, with a schema that is fitted to the remaining rows."""
    if not case_ids:
        return dataset
    excluded_ids = set(case_ids)
    rows = [row for row, case_id in enumerate(dataset.ids) if case_id not in excluded_ids]
    return TrainingSet(dataset.table.take(rows), dataset.scaling, [dataset.ids[row] for row in rows])


def exclude_test_outliers(dataset: TrainingSet, test_table: Table) -> tuple[Table, list[Diagnostic]]:
    """Return `test_table` without the rows that are outliers among those of `dataset`, and a warning if any are."""
    _, parsed, values = dataset.build_held_out(test_table)
    all_rows = np.concatenate([dataset.parsed, parsed]), np.concatenate([dataset.values, values])
    is_outlier = detect_outliers(dataset.schema, *all_rows)[len(dataset) :]
    if is_outlier.all() or not is_outlier.any():
        return test_table, []
    rows = _format_list([str(number) for number in test_table.row_numbers[is_outlier]])
    message = f"The scores exclude {is_outlier.sum():,} rows of the test table whose target is an outlier: {rows}."
    return test_table.take(np.flatnonzero(~is_outlier)), [Diagnostic(message, code="test_target_outlier")]


def describe_outliers(case_ids: Sequence[str]) -> Diagnostic:
    """Return the training warning about `case_ids`. It quotes no value, which would outlive a forgotten case."""
    return Diagnostic(
        f"The target is an outlier in {len(case_ids):,} of the cases: {_format_list([*map(quote_value, case_ids)])}. "
        "They are excluded from the training and the scores, and are not sources until corrected or confirmed.",
        code="target_outlier",
    )


def _format_list(items: Sequence[str]) -> str:
    return ", ".join(items[:MAX_LISTED_OUTLIERS]) + (", and others" if len(items) > MAX_LISTED_OUTLIERS else "")


def build_stored_predictor(
    inliers: TrainingSet, table: Table, ids: list[str], fitted_methods: Mapping[str, FittedMethod], refuse_beyond: float
) -> Predictor:
    """Build a predictor for `fitted_methods` of `inliers`. Its cases are all rows of `table`, sorted by their `ids`."""
    if len(inliers) == len(ids):
        return inliers.build_predictor(fitted_methods, refuse_beyond)
    schema, cases = inliers.schema, build_cases(inliers.schema, table, ids)
    methods = get_space_methods(fitted_methods)
    spaces = {name: build_space(fitted, schema, cases.parsed) for name, fitted in methods.items()}
    return Predictor(schema, cases, fitted_methods, spaces, refuse_beyond, inliers.novelty_threshold)
