"""Entry points that load a file or DataFrame as a `Table`, or stream a file's raw cells for scoring."""

import hashlib
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from deltamodels.errors import Diagnostic, TableError, emit_warning, quote_value
from deltamodels.options import validate_options
from deltamodels.tables.arrow_utils import build_array, combine_chunks, flatten_cells, is_blank, is_numeric, is_text
from deltamodels.tables.columns import (
    LABEL_KINDS,
    Column,
    Kind,
    is_code_like_name,
    is_unnamed,
    normalize_header,
    resolve_name,
)
from deltamodels.tables.floats import widen_floats
from deltamodels.tables.locale_inference import build_locale_converter
from deltamodels.tables.options import (
    DEFAULT_READ_OPTIONS,
    ColumnOverride,
    FileOptions,
    ReadOptions,
    check_shape,
    resolve_column_overrides,
)
from deltamodels.tables.readers import base
from deltamodels.tables.readers.base import MAX_LISTED_ROWS, Block, RawTable, clean_blocks, format_row_numbers
from deltamodels.tables.readers.detection import open_table
from deltamodels.tables.table import KINDS_ATTRIBUTE, Table
from deltamodels.tables.type_inference import TypedColumn, apply_column, infer_columns

if TYPE_CHECKING:
    import pandas as pd

# The last column of streamed cells, with each row's error message or null. `normalize_header` never returns this name.
ROW_ERROR_COLUMN = "\0error"
# The codes of the notes that report skipped or discarded input.
DATA_LOSS_CODES = frozenset(
    {"rows_skipped", "rows_without_target", "invalid_cells", "short_rows_padded", "sheet_selected"}
)


def read_table(path: str | PathLike[str], *, target: str | None = None, **options: Any) -> pd.DataFrame:
    """Read the file at `path` into a typed DataFrame, whose `attrs["notes"]` lists what was skipped or assumed.

    Rows without a value in the column `target` are skipped. `options` are the fields of `ReadOptions`. Skipped rows and
    sheets, and cells that are read as missing, emit a `DeltaModelsWarning`.
    """
    if "kind" in options:  # the name of the CLI flag
        options["column_kind"] = options.pop("kind")
    read_options = validate_options(ReadOptions, options)
    with open_table(Path(path), read_options) as (_, raw):
        table = _infer_table(raw, read_options, target)
    warn_about_data_loss(table.notes)
    return table.to_frame()


def warn_about_data_loss(notes: Iterable[Diagnostic]) -> None:
    """Emit a `DeltaModelsWarning` for each of `notes` whose code is in `DATA_LOSS_CODES`."""
    for note in notes:
        if note.code in DATA_LOSS_CODES:
            emit_warning(note)


def load_table(
    path: str | PathLike[str],
    options: ReadOptions = DEFAULT_READ_OPTIONS,
    target: str | None = None,
    fallbacks: Iterable[ColumnOverride] = (),
) -> Table:
    """Read the file at `path` with `options`. Rows without a value in the column `target` are skipped with a note.

    `fallbacks` specify, by column name, the decimal mark or date order to use if the cells are ambiguous.
    """
    with open_table(Path(path), options) as (file_path, raw), ThreadPoolExecutor(1) as executor:
        digest_future = executor.submit(_compute_sha256, file_path)
        return replace(_infer_table(raw, options, target, fallbacks), digest=digest_future.result())


def load_test_table(path: str | PathLike[str], options: FileOptions, training_table: Table) -> Table:
    """Read `path` with `options`, parsing the features and target with the column definitions of `training_table`."""
    columns = [column for column in training_table.columns if column.role in ("feature", "hidden", "target")]
    try:
        with open_table(Path(path), options) as (file_path, raw):
            names = [resolve_name(column.name, raw.names) for column in columns]
            convert_locale = build_locale_converter(raw, options, columns, include_target=True)

            def convert_columns(cells: pa.Table) -> list[TypedColumn]:
                return list(map(apply_column, columns, convert_locale(cells).select(names).columns, strict=True))

            table = _build_table(raw, _read_all_rows(raw, names), convert_columns)
            return replace(table, digest=_compute_sha256(file_path))
    except TableError as error:
        raise TableError(f"In the test table: {error}", code=error.code) from None


def stream_cells(
    path: str | PathLike[str],
    options: FileOptions = DEFAULT_READ_OPTIONS,
    columns: Sequence[Column] = (),
    *,
    include_target: bool = False,
    report_note: Callable[[Diagnostic], None] = lambda note: None,
    limit_memory: bool = False,
) -> Iterator[pa.RecordBatch]:
    """Yield at least one batch of raw cells from `path`, under the file's own header plus `ROW_ERROR_COLUMN`.

    Numbers and dates that `columns` would misparse are rewritten. If they are ambiguous under `options`, TableError
    is raised before the first batch. The target is rewritten only if `include_target` is set. `report_note` is called
    before the first batch with each note on what was skipped or assumed. See `open_table` for `limit_memory`.
    """
    with open_table(Path(path), options, limit_memory=limit_memory) as (_, raw):
        convert_locale = build_locale_converter(raw, options, columns, include_target=include_target)
        for note in raw.notes:
            report_note(note)
        is_empty = True
        for block in clean_blocks(raw.iter_blocks()):
            errors = pa.nulls(len(block.cells), pa.string())
            if block.row_errors:
                errors = pa.array(map(block.row_errors.get, block.row_numbers.tolist()), pa.string())
            yield from convert_locale(block.cells).append_column(ROW_ERROR_COLUMN, errors).combine_chunks().to_batches()
            is_empty = False
        if is_empty:
            names = [*raw.names, ROW_ERROR_COLUMN]
            yield pa.record_batch([pa.array([], pa.string())] * len(names), names=names)


def _compute_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _infer_table(
    raw: RawTable, options: ReadOptions, target: str | None, fallbacks: Iterable[ColumnOverride] = ()
) -> Table:
    fallbacks_by_name = {fallback.name: fallback for fallback in fallbacks}
    overrides = resolve_column_overrides(raw.names, options, target)
    overrides = [replace(override, fallback=fallbacks_by_name.get(override.name)) for override in overrides]
    text_columns = [
        override.name for override in overrides if override.kind or override.decimal or override.role == "id"
    ]
    block = _read_all_rows(raw, text_columns)
    padding_columns = {name for name in raw.names if is_unnamed(name) and is_blank(block.cells[name]).all()}
    overrides = [override for override in overrides if override.role or override.name not in padding_columns]

    def convert_columns(cells: pa.Table) -> list[TypedColumn]:
        return infer_columns(
            [cells[override.name] for override in overrides], overrides, raw.separator, options.decimal
        )

    return replace(_build_table(raw, block, convert_columns), sheets=raw.sheets, narrow_types=raw.narrow_types)


def _read_all_rows(raw: RawTable, text_columns: list[str]) -> Block:
    """Read the valid rows of `raw` into one block. The cells of `text_columns` keep their original text."""
    blocks, row_count = [], 0
    errors: dict[int, str] = {}
    for block in clean_blocks(raw.read_all(text_columns) if raw.read_all else raw.iter_blocks()):
        row_count += len(block.cells)
        check_shape(row_count, len(raw.names))
        errors |= block.row_errors
        blocks.append(block.drop_invalid_rows())
    if len(errors) > max(5, row_count / 10) or (errors and len(errors) >= row_count):
        cause = f"{len(errors):,} of {row_count:,} rows are malformed. In row {min(errors)}, {errors[min(errors)]}"
        raise TableError(f"{cause}; check its quotes, --separator and --header-row.", code="too_many_malformed_rows")
    if not blocks:
        raise TableError("The table has column names but no rows.", code="empty_table")
    arrays = [base.concatenate_cells([block.cells[name] for block in blocks]) for name in raw.names]
    return Block(pa.table(arrays, names=raw.names), np.concatenate([block.row_numbers for block in blocks]), errors)


def _build_table(raw: RawTable, block: Block, convert_columns: Callable[[pa.Table], list[TypedColumn]]) -> Table:
    """Type the cells of `block`, and drop a trailing totals row and the rows without a target."""
    typed_columns = convert_columns(block.cells)
    if base.has_totals_row([typed.cells for typed in typed_columns]):
        block = block.add_row_errors({int(block.row_numbers[-1]): base.TOTALS_ERROR}).drop_invalid_rows()
        typed_columns = convert_columns(block.cells)
    table = _assemble_table(typed_columns, block.row_numbers, raw.notes + _describe_row_errors(block.row_errors))
    target = next((column.name for column in table.columns if column.role == "target"), None)
    if target is None or not table.cells[target].null_count:
        return table
    missing_target_mask = np.asarray(table.cells[target].is_null())
    if missing_target_mask.all():
        raise TableError(f"The target column {quote_value(target)} has no values.", code="missing_target")
    row_numbers = table.row_numbers[missing_target_mask]
    message = (
        f"Skipped {len(row_numbers):,} of {len(table):,} rows without a target: {format_row_numbers(row_numbers)}."
    )
    return replace(table, notes=(*table.notes, Diagnostic(message, code="rows_without_target"))).take(
        ~missing_target_mask
    )


def _assemble_table(typed_columns: list[TypedColumn], row_numbers: NDArray[np.int64], notes: list[Diagnostic]) -> Table:
    for typed in typed_columns:
        notes = notes + typed.notes + _describe_cell_errors(typed.column, typed.errors, row_numbers)
    cells = pa.table({typed.column.name: typed.cells for typed in typed_columns})
    return Table(tuple(typed.column for typed in typed_columns), cells, row_numbers, notes=tuple(notes))


def _describe_row_errors(row_errors: Mapping[int, str]) -> list[Diagnostic]:
    rows_by_cause = defaultdict(list)
    for row_number, cause in sorted(row_errors.items()):
        rows_by_cause[cause].append(row_number)
    messages = [f"Skipped {format_row_numbers(row_numbers)}: {cause}." for cause, row_numbers in rows_by_cause.items()]
    return [Diagnostic(message, code="rows_skipped") for message in messages]


def _describe_cell_errors(column: Column, errors: dict[int, str], row_numbers: NDArray[np.int64]) -> list[Diagnostic]:
    if not errors or column.role == "ignored":
        return []
    if column.role == "hidden":  # The messages quote the values.
        details = format_row_numbers(row_numbers[list(errors)])
    else:
        details = "; ".join(f"row {row_numbers[index]}: {errors[index]}" for index in islice(errors, MAX_LISTED_ROWS))
        if len(errors) > MAX_LISTED_ROWS:
            details += f"; and {len(errors) - MAX_LISTED_ROWS:,} more"
    message = f"Column {quote_value(column.name)} has invalid cells ({len(errors):,}), read as missing: {details}."
    return [Diagnostic(message, code="invalid_cells")]


def convert_frame_to_cells(X: Any) -> pa.Table:
    """Convert a DataFrame or 2-D array `X` to raw cells, with NaN as null. Unnamed columns become x0, x1 and so on."""
    names = None
    if _is_pandas_frame(X):
        if any(isinstance(name, str) for name in X.columns):
            names = list(map(str, X.columns))
        arrays = [
            _convert_to_arrow(series.to_numpy() if isinstance(series.dtype, np.dtype) else series)
            for _, series in X.items()
        ]
    elif hasattr(X, "__arrow_c_stream__") and hasattr(X, "columns"):
        table = pa.table(X)
        names, arrays = table.column_names, [flatten_cells(column.combine_chunks()) for column in table.columns]
    else:
        matrix = np.asarray(widen_floats(X), dtype=object if isinstance(X, list | tuple) else None)
        if matrix.ndim != 2:
            raise TableError(f"Expected a DataFrame or a 2-D array, not {matrix.ndim}-D data.", code="invalid_shape")
        arrays = list(map(_convert_to_arrow, matrix.T))
    return pa.table(arrays, names=normalize_header(names or [f"x{index}" for index in range(len(arrays))]))


def convert_frame_to_table(X: Any, options: ReadOptions = DEFAULT_READ_OPTIONS) -> Table:
    """Type a DataFrame or 2-D array `X` like a file with `options`, except that dtypes and `attrs` declare kinds."""
    cells = convert_frame_to_cells(X)
    if not cells.num_rows or not cells.num_columns:
        raise TableError(f"The DataFrame has no {'rows' if cells.num_columns else 'columns'}.", code="empty_table")
    kinds = _get_declared_kinds(X, cells)
    overrides = resolve_column_overrides(cells.column_names, options, None)
    overrides = [replace(override, kind=override.kind or kinds.get(override.name)) for override in overrides]
    try:
        typed_columns = infer_columns(cells.columns, overrides, "", options.decimal)
    except TableError as error:
        message = f"{error} For a DataFrame, convert the column first, or load it with read_table."
        raise TableError(message, code=error.code) from None
    return _assemble_table(typed_columns, np.arange(cells.num_rows), [])


def _is_pandas_frame(X: Any) -> bool:
    return "pandas" in sys.modules and isinstance(X, sys.modules["pandas"].DataFrame)


def _get_declared_kinds(X: Any, cells: pa.Table) -> dict[str, Kind]:
    """Return the kinds that follow from dtypes, or that `read_table` stored in `X.attrs`. Infinite values raise."""
    stored_kinds = X.attrs.get(KINDS_ATTRIBUTE, {}) if _is_pandas_frame(X) else {}
    dtypes = getattr(X, "dtypes", [None] * cells.num_columns)
    kinds: dict[str, Kind] = {}
    for name, array, dtype in zip(cells.column_names, cells.columns, dtypes, strict=True):
        if array.null_count == len(array):  # Its dtype is only a default, such as float64 for NaN.
            continue
        if type(dtype).__name__ in ("CategoricalDtype", "Categorical", "Enum"):  # of pandas or Polars
            kinds[name] = "category"
        elif is_text(array) and stored_kinds.get(name) in LABEL_KINDS:
            kinds[name] = stored_kinds[name]
        elif is_numeric(array) and (stored_kinds.get(name) == "number" or not is_code_like_name(name)):
            kinds[name] = "number"
        if pa.types.is_floating(array.type) and pc.any(pc.is_inf(array)).as_py():
            raise TableError(f"Column {quote_value(name)} contains infinity; use NaN if missing.", code="invalid_cell")
    return kinds


def _convert_to_arrow(values: Any) -> pa.Array:
    """Convert a pandas Series or a 1-D NumPy array."""
    if values.dtype.kind == "c":  # scikit-learn's estimator checks require this wording.
        raise TableError("Complex data not supported: convert the column to a real dtype.", code="invalid_cell")
    if values.dtype.kind == "f" and isinstance(values.dtype, np.dtype):
        return pa.array(np.asarray(widen_floats(values), np.float64), from_pandas=True)
    if values.dtype.kind in "iub" and isinstance(values, np.ndarray) and values.dtype.isnative:
        return pa.array(values)
    if values.dtype != object and not values.dtype.name.startswith(("period", "Sparse")):
        with suppress(pa.ArrowException, TypeError, UnicodeError):  # mixed types, a dtype Arrow lacks, or surrogates
            return flatten_cells(combine_chunks(pa.array(values, from_pandas=True)))
    return flatten_cells(build_array(list(map(_convert_to_python_scalar, values))))


def _convert_to_python_scalar(value: Any) -> Any:
    if type(value) is str:
        return value
    if isinstance(value, np.datetime64 | np.timedelta64):
        value = value.astype(f"{value.dtype.char}8[us]")
    if isinstance(value, np.generic):
        value = float(widen_floats(value)) if isinstance(value, np.floating) else value.item()
    is_missing = type(value).__name__ in ("NAType", "NaTType") or (isinstance(value, float) and value != value)
    return None if is_missing else value
