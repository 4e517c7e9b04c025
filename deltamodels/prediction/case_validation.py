"""Validation of retained and corrected cases: the checks of a query, a check of the value, and id assignment."""

from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, StrictFloat, StrictInt, StrictStr

from deltamodels._typing import Float64Array
from deltamodels.cases.case_base import CaseBase, get_metadata_columns
from deltamodels.cases.records import Cells, ParsedCase, to_portable_cell, to_portable_cells
from deltamodels.errors import CellError, ConflictError, QueryError, RowError, quote_value
from deltamodels.prediction.predictor import PredictOptions, Predictor, compute_half_widths
from deltamodels.prediction.queries import Queries
from deltamodels.preprocessing.case_ids import (
    DUPLICATE_SEPARATOR,
    compute_row_digests,
    convert_row_to_numbers,
    get_digest_columns,
    get_id_columns,
    join_id_cells,
)
from deltamodels.preprocessing.outliers import find_new_case_outliers
from deltamodels.preprocessing.schema import MAX_TARGET_MAGNITUDE
from deltamodels.tables.floats import widen_floats

TargetValue = Annotated[StrictFloat | StrictStr, BeforeValidator(widen_floats)]

MAX_ID_LENGTH = 200


def _validate_case_id(case_id: str) -> str:
    if not 0 < len(case_id) <= MAX_ID_LENGTH or not case_id.isprintable() or case_id in (".", ".."):
        raise ValueError(f'an id must have 1 to {MAX_ID_LENGTH} printable characters, and cannot be "." or ".."')
    return case_id


class NewCase(BaseModel):
    """A case to retain."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    id: Annotated[StrictStr | StrictInt, AfterValidator(str), AfterValidator(_validate_case_id)] | None = Field(
        None, description="Default: from the model's id columns, else from the case's content."
    )
    features: dict[str, Any] = Field(description="The feature values, as in a query.")
    value: TargetValue = Field(description="The known target value.")


class CaseError(QueryError):
    """One or more invalid cases, listed in `row_errors` by index. The whole edit is rejected."""

    message_template = "Case {details} Nothing was changed."


def parse_new_cases(predictor: Predictor, cases: Sequence[NewCase]) -> tuple[Queries, list[Cells]]:
    """Return `cases` as queries of `predictor` and as portable cells, or raise CaseError."""
    queries = predictor.query_parser.parse_records([case.features for case in cases])
    queries.range_remedy = "train with a higher refuse_beyond"  # An edit request has no refuse_beyond option.
    invalid_rows = {error.query for error in queries.row_errors}
    results = [_convert_case(predictor, case, index) for index, case in enumerate(cases) if index not in invalid_rows]
    queries.row_errors += [result for result in results if isinstance(result, RowError)]
    if queries.row_errors:
        raise CaseError(queries.row_errors)
    return queries, [result for result in results if not isinstance(result, RowError)]


def _convert_case(predictor: Predictor, case: NewCase, case_index: int) -> Cells | RowError:
    """Return the portable cells of `case`, or its first error, reported under `case_index`."""
    target, value = predictor.schema.target.column, case.value
    column_values = [(predictor.query_parser.find_column(name), cell) for name, cell in case.features.items()]
    if isinstance(value, float) and target.kind != "number" and np.isfinite(value):
        value = target.format_number(value)  # The number is in the unit of a prediction, such as minutes.
    cells: Cells = {}
    for column, cell in (*column_values, (target, value)):
        if column is None:
            continue
        try:
            cells |= to_portable_cells([(column, cell)])
        except CellError as error:
            return RowError(case_index, column.name, f"Column {quote_value(column.name)}: {error}.", error.code)
    if to_portable_cell(target, value) is None:
        return RowError(case_index, target.name, "The target value is missing.", code="missing_target")
    number = target.parse(value)
    if isinstance(number, float) and abs(number) > MAX_TARGET_MAGNITUDE:
        message = f"The magnitude of the value exceeds the limit of {MAX_TARGET_MAGNITUDE:g}."
        return RowError(case_index, target.name, message, code="value_too_large")
    return cells


def check_new_cases(predictor: Predictor, queries: Queries, values: Float64Array, indices: Sequence[int]) -> None:
    """Add warnings to `queries`. Raise CaseError if one is invalid, or if `values` has an outlier at `indices`."""
    fitted, target = predictor.get_fitted_method(None), predictor.schema.target
    if len(predictor.cases) <= fitted.nte:
        predictor.range_checker.check_queries(queries, predictor.refuse_beyond)
    else:
        batch = predictor.predict_batch(queries, PredictOptions(), strict=False)
        # An outlier among the sources shifts the mean and widens the interval, which would admit the next outlier.
        expected = np.median(batch.adapted_values, 1) if batch.adapted_values.shape[1] > 2 else batch.values
        half_widths = np.nan_to_num(compute_half_widths(fitted.calibration, batch, 0.9)[0], nan=target.scale / 2)
        is_outlier = find_new_case_outliers(values, expected, np.minimum(half_widths, 2 * target.scale))
        for index in indices:
            if is_outlier[index]:
                message = f"Expected about {expected[index]:,.6g}, got {values[index]:,.10g}; correct or confirm it."
                queries.row_errors.append(RowError(index, target.column.name, message, code="target_outlier"))
    if queries.row_errors:
        raise CaseError(queries.row_errors)


def assign_case_ids(
    predictor: Predictor, cases: Sequence[NewCase], case_cells: Sequence[Cells], digest_counts: Counter[str]
) -> list[str]:
    """Return the id of each of `cases`. The default is derived from `case_cells` as in a table, so retries are safe.

    `digest_counts` counts equal contents across the blocks of a request, and is updated.
    """
    id_columns, digest_columns = get_id_columns(predictor.schema.columns), get_digest_columns(predictor.schema.columns)
    ids = []
    for case, cells in zip(cases, case_cells, strict=True):
        case_id = join_id_cells([cells.get(column.name) for column in id_columns]) if case.id is None else str(case.id)
        if case_id is None:
            (digest,) = compute_row_digests(convert_row_to_numbers(cells, digest_columns))
            digest_counts[digest] += 1
            case_id = digest if digest_counts[digest] == 1 else f"{digest}{DUPLICATE_SEPARATOR}{digest_counts[digest]}"
        ids.append(case_id)
    return ids


def is_same_case(predictor: Predictor, left: ParsedCase, right: ParsedCase) -> bool:
    """Return whether `left` and `right` have equal parsed values, ignoring id columns, which only repeat the id."""
    indices = [index for index, column in enumerate(get_metadata_columns(predictor.schema)) if column.role == "shown"]
    rows = [[*case.parsed, case.value, *(case.metadata[index] for index in indices)] for case in (left, right)]
    return left is right or bool(np.array_equal(rows[0], rows[1], equal_nan=True))


def is_new_case(predictor: Predictor, cases: CaseBase, case_id: str, case: ParsedCase) -> bool:
    """Return whether `case_id` is unused in `cases`. Raise ConflictError if it names a case other than `case`."""
    position = cases.find_position(case_id)
    if position is None:
        return True
    parsed, metadata = cases.parsed[position].tolist(), cases.metadata[position].tolist()
    if not is_same_case(predictor, ParsedCase(b"", parsed, float(cases.values[position]), metadata), case):
        message = f"Case {quote_value(case_id)} already exists with other content; correct it, or use another id."
        raise ConflictError(message, code="case_id_conflict")
    return False
