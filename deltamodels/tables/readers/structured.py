"""Readers of the formats whose cells have types: Parquet, JSON and Excel workbooks."""

import json
import re
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from itertools import batched, chain, islice, pairwise, repeat
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, CellError, SheetTypeEnum, SheetVisibleEnum

from deltamodels.errors import Diagnostic, LimitError, TableError, quote_value
from deltamodels.tables.arrow_utils import build_array, flatten_cells, normalize_type
from deltamodels.tables.columns import format_cell, match_name, normalize_header
from deltamodels.tables.options import (
    COLUMN_LIMIT,
    ROW_LIMIT,
    SHEET_CELL_LIMIT,
    UNPACKED_BYTE_LIMIT,
    FileOptions,
    check_shape,
)
from deltamodels.tables.readers.base import (
    BLOCK_CELLS,
    BLOCK_ROWS,
    Block,
    RawTable,
    batch_by_length,
    format_row_numbers,
)
from deltamodels.tables.readers.json_values import MAX_RECORD_LENGTH, iter_document_items, iter_lines
from deltamodels.tables.readers.sniffing import HEAD_ROWS, find_header

_MAX_CACHED_JSON_BYTES = 1 << 25
_BLOCK_BYTES = 1 << 23
_PARQUET_PAGE_ROWS = 1024  # Arrow's writer checks the size of a page at this interval. A reader holds whole pages.
# With `limit_memory`, these apply to the data that cannot be streamed.
_MAX_PARQUET_PAGE_BYTES = 32 << 20
_MAX_XLSX_BYTES = 40 << 20
_MAX_XLS_BYTES = 16 << 20
_MAX_SHEET_CELLS = 2_000_000
_STRING_TYPES = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
_FILLED_CELL_REFERENCE = re.compile(rb"""\sr=["']([A-Z]{1,7})([0-9]{1,10})["'][^>/]*>""")


class _JsonBatch(NamedTuple):
    """Consecutive JSON records, with one array for each key that occurs in them."""

    arrays: dict[str, pa.Array]
    row_numbers: list[int]
    row_errors: dict[int, str]


def read_parquet(path: Path, *, limit_memory: bool = False) -> RawTable:
    """Open the Parquet file at `path`. With `limit_memory`, raise LimitError if its pages are probably too large."""
    from pyarrow import parquet  # slow to import, and rarely needed

    with parquet.ParquetFile(path) as file:
        schema, metadata = file.schema_arrow, file.metadata
    check_shape(metadata.num_rows, len(schema))
    row_groups = list(map(metadata.row_group, range(metadata.num_row_groups)))
    UNPACKED_BYTE_LIMIT.check(sum(row_group.total_byte_size for row_group in row_groups))
    page_sizes = (
        group.total_byte_size * _PARQUET_PAGE_ROWS // max(_PARQUET_PAGE_ROWS, group.num_rows) for group in row_groups
    )
    if limit_memory and max(page_sizes, default=0) > _MAX_PARQUET_PAGE_BYTES:
        raise LimitError(
            f"A row group exceeds the limit of {_MAX_PARQUET_PAGE_BYTES:,} bytes per {_PARQUET_PAGE_ROWS:,} rows; "
            "write smaller row groups, send CSV, or use `deltamodels predict`.",
            code="row_group_too_large",
        )
    row_bytes = max((group.total_byte_size // max(1, group.num_rows) for group in row_groups), default=0)
    batch_size = max(1, min(BLOCK_ROWS, BLOCK_CELLS // max(1, len(schema)), _BLOCK_BYTES // max(1, row_bytes)))
    # Read strings as dictionaries until their size is checked: one long, repeated value compresses to nothing.
    # Arrow accumulates a dictionary over a whole row group, so large columns are instead decoded in smaller batches.
    string_columns = {field.name for field in schema if field.type in _STRING_TYPES}
    large_columns = {
        chunk.path_in_schema
        for group in row_groups
        for chunk in map(group.column, range(group.num_columns))
        if chunk.path_in_schema in string_columns and chunk.total_uncompressed_size * len(string_columns) > _BLOCK_BYTES
    }
    if large_columns:
        max_row_bytes = _measure_dictionary_row_bytes(path, list(large_columns))
        batch_size = max(1, min(batch_size, 4 * _BLOCK_BYTES // max(1, max_row_bytes)))
    names = normalize_header(schema.names)
    if any(map(pa.types.is_nested, schema.types)):
        pa.array([0]).to_pandas()  # Arrow needs pandas for nanoseconds in a list, and may have started without it.

    def iter_blocks() -> Iterator[Block]:
        first_row_number, string_bytes = 1, 0
        with _open_parquet(path, list(string_columns - large_columns)) as file:
            for batch in file.iter_batches(batch_size, use_threads=False):
                row_sizes = np.zeros(len(batch), np.int64)
                for cells in batch.columns:
                    if pa.types.is_dictionary(cells.type) and cells.type.value_type in _STRING_TYPES:
                        row_sizes += np.asarray(pc.binary_length(cells.dictionary).take(cells.indices).fill_null(0))
                    elif cells.type in _STRING_TYPES:
                        row_sizes += np.asarray(pc.binary_length(cells).fill_null(0))
                string_bytes += int(row_sizes.sum())
                UNPACKED_BYTE_LIMIT.check(string_bytes)
                batch.validate(full=True)
                block_starts = np.flatnonzero(np.diff(row_sizes.cumsum() // _BLOCK_BYTES, prepend=-1))
                for start, stop in pairwise([*block_starts.tolist(), len(batch)]):
                    table = pa.table(list(map(flatten_cells, batch[start:stop].columns)), names=names)
                    yield Block(table, np.arange(start, stop) + first_row_number)
                first_row_number += len(batch)

    types = zip(names, schema.types, strict=True)
    narrow_types = {name: data_type for name, data_type in types if data_type in (pa.float16(), pa.float32())}
    return RawTable(names, iter_blocks, narrow_types=narrow_types)


def _open_parquet(path: Path, dictionary_columns: list[str]) -> Any:
    from pyarrow import parquet

    return parquet.ParquetFile(path, read_dictionary=dictionary_columns, buffer_size=1 << 16, pre_buffer=False)


def _measure_dictionary_row_bytes(path: Path, columns: list[str]) -> int:
    """Return the maximum size of a row of the dictionary-encoded strings in `columns` of the Parquet file `path`."""
    max_row_bytes = 0
    with _open_parquet(path, columns) as file:
        for group_index in range(file.num_row_groups):
            for batch in islice(file.iter_batches(1, [group_index], columns, use_threads=False), 1):
                dictionaries = [cells.dictionary for cells in batch.columns if pa.types.is_dictionary(cells.type)]
                row_bytes = sum(pc.max(pc.binary_length(values)).as_py() or 0 for values in dictionaries)
                max_row_bytes = max(max_row_bytes, row_bytes)
    return max_row_bytes


def read_json(path: Path, encoding: str) -> RawTable:
    """Open the JSON Lines or JSON array at `path`, which is text in `encoding`."""
    keys: dict[str, None] = {}
    cached_batches, total_bytes = [], 0
    # Any record may add a key, so a first pass collects the names. Only a very large file is parsed twice.
    for batch in _iter_json_batches(path, encoding):
        keys |= dict.fromkeys(batch.arrays)
        COLUMN_LIMIT.check(len(keys))
        total_bytes += sum(array.nbytes for array in batch.arrays.values())
        if total_bytes <= _MAX_CACHED_JSON_BYTES:
            cached_batches.append(batch)
        else:
            cached_batches.clear()
    if not keys:
        raise TableError("The JSON has no objects; expected one per line, or an array of them.", code="empty_table")
    names = normalize_header(list(keys))

    def iter_blocks() -> Iterator[Block]:
        batches = cached_batches if total_bytes <= _MAX_CACHED_JSON_BYTES else _iter_json_batches(path, encoding)
        for arrays, row_numbers, row_errors in batches:
            nulls = pa.nulls(len(row_numbers), pa.string())
            yield Block(pa.table([arrays.get(key, nulls) for key in keys], names), np.array(row_numbers), row_errors)

    return RawTable(names, iter_blocks)


def _iter_json_batches(path: Path, encoding: str) -> Iterator[_JsonBatch]:
    with path.open(encoding=encoding) as file:
        line_starts = iter(lambda: file.readline(MAX_RECORD_LENGTH), "")
        first_line = next((line.strip() for line in line_starts if line.strip()), "")
        file.seek(0)
        is_document = first_line.startswith("[") or first_line == "{"
        sized_rows = iter_document_items(file) if is_document else ((line, len(line)) for line in iter_lines(file))
        row_count = 0
        for batch in batch_by_length(sized_rows, itemgetter(1), BLOCK_ROWS):
            rows = dict(enumerate(map(itemgetter(0), batch), row_count + 1))
            row_count += len(rows)
            ROW_LIMIT.check(row_count)
            records = rows if is_document else _parse_json_lines(rows)
            key_count = len(set(chain.from_iterable(record for record in records.values() if isinstance(record, dict))))
            COLUMN_LIMIT.check(key_count)
            for items in batched(records.items(), max(1, BLOCK_CELLS // max(1, key_count)), strict=False):
                yield _build_json_batch(dict(items))


def _build_json_batch(records: dict[int, Any]) -> _JsonBatch:
    errors = {number: "the row is not a JSON object" for number in records if not isinstance(records[number], dict)}
    objects: list[dict[str, Any]] = [{} if number in errors else record for number, record in records.items()]
    keys = dict.fromkeys(chain.from_iterable(objects))
    arrays = {key: normalize_type(build_array(list(map(dict.get, objects, repeat(key))))) for key in keys}
    return _JsonBatch(arrays, list(records), errors)


def _parse_json_lines(lines: dict[int, str]) -> dict[int, Any]:
    """Parse `lines` by row number, with None for invalid ones. Unlike faster decoders, `json` keeps long integers."""
    with suppress(ValueError, RecursionError):
        return dict(zip(lines, json.loads(f"[{','.join(lines.values())}]"), strict=True))
    records: dict[int, Any] = {}
    for row_number, line in lines.items():
        if not line.isspace() and not line.startswith(("//", "```")):
            try:
                records[row_number] = json.loads(line.rstrip().removesuffix(","))
            except ValueError, RecursionError:
                records[row_number] = None
    return records


def check_xls_size(path: Path) -> None:
    """Raise LimitError if the xls workbook at `path` is too large to read with `limit_memory`."""
    _check_workbook_limit(path.stat().st_size, _MAX_XLS_BYTES, "bytes")


def _check_workbook_limit(amount: int, maximum: int, unit: str) -> None:
    if amount > maximum:
        raise LimitError(
            f"The workbook exceeds the limit of {maximum:,} {unit}; send CSV or Parquet, or use `deltamodels predict`.",
            code="workbook_too_large",
        )


def check_xlsx_size(archive: zipfile.ZipFile, *, limit_memory: bool = False) -> None:
    """Raise LimitError if the xlsx `archive` or one of its sheets is too large. `limit_memory` lowers the limits.

    Calamine allocates a sheet's whole bounding rectangle, so one distant cell in a tiny file could exhaust memory.
    """
    unpacked_bytes = sum(member.file_size for member in archive.infolist())
    UNPACKED_BYTE_LIMIT.check(unpacked_bytes)
    if limit_memory:
        _check_workbook_limit(unpacked_bytes, _MAX_XLSX_BYTES, "bytes when unpacked")
    for member in archive.infolist():
        if not member.filename.endswith(".xml"):
            continue
        height, last_column, overlap = 0, b"", b""
        with archive.open(member) as file:
            while chunk := file.read(1 << 20):
                if references := _FILLED_CELL_REFERENCE.findall(overlap + chunk):
                    column_labels, row_numbers = map(set, zip(*references, strict=True))
                    last_column = max(last_column, *column_labels, key=lambda label: (len(label), label))
                    height = max(height, *map(int, row_numbers))
                overlap = chunk[-200:]
        width = sum((letter - ord("A") + 1) * 26**exponent for exponent, letter in enumerate(reversed(last_column)))
        check_shape(height, width)
        SHEET_CELL_LIMIT.check(height * width)
        if limit_memory:
            _check_workbook_limit(height * width, _MAX_SHEET_CELLS, "cells in a sheet")


def read_workbook(path: Path, options: FileOptions) -> RawTable:
    """Read one sheet of the Excel workbook at `path`, according to `options.sheet` and `options.header_row`."""
    try:
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as workbook:
            sheet_name, notes = _select_sheet(workbook, options.sheet)
            sheets = tuple(dict.fromkeys([sheet_name, *workbook.sheet_names]))
            rows = _read_sheet_rows(workbook.get_sheet_by_name(sheet_name, load_merged_cells=True))
    except BaseException as error:  # A Rust panic does not derive from Exception.
        if isinstance(error, CalamineError | OverflowError) or type(error).__name__ == "PanicException":
            message = f"The workbook is corrupt or encrypted: {quote_value(error)}."
            raise TableError(message, code="malformed_file") from None
        raise
    error_rows = _clear_formula_errors(rows)
    head = [list(map(format_cell, cells)) for cells in rows[: HEAD_ROWS + (options.header_row or 0)]]
    header = find_header(head, options.header_row)
    names, body, arrays = normalize_header(header.cells), rows[header.row_number :], []
    for index, name in enumerate(names):
        arrays.append(build_array([None if cells[index] == "" else cells[index] for cells in body]))
        if row_numbers := [number for number in error_rows.get(index, ()) if number > header.row_number]:
            message = (
                f"Column {quote_value(name)} has formula errors, read as missing: {format_row_numbers(row_numbers)}."
            )
            notes.append(Diagnostic(message, code="invalid_cells"))
    table = pa.table(arrays, names=names)
    block_rows = max(1, min(BLOCK_ROWS, _BLOCK_BYTES * len(table) // max(1, table.nbytes)))

    def iter_blocks() -> Iterator[Block]:
        for start in range(0, len(table), block_rows):
            cells = table.slice(start, block_rows)
            yield Block(cells, np.arange(len(cells)) + header.row_number + 1 + start, header.row_errors)

    return RawTable(names, iter_blocks, notes + header.notes, sheets=sheets)


def _read_sheet_rows(sheet: CalamineSheet) -> list[list[Any]]:
    """Return the rows of `sheet`, with the value of a vertically merged cell repeated in each of its rows."""
    rows: list[list[Any]] = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    for (top, left), (bottom, right) in sheet.merged_cell_ranges or ():
        if left == right and top < len(rows) and left < len(rows[top]):
            for cells in rows[top + 1 : bottom + 1]:
                cells[left] = rows[top][left]
    return rows


def _clear_formula_errors(rows: list[list[Any]]) -> dict[int, list[int]]:
    """Empty the cells of `rows` that hold errors such as #DIV/0!, and return their row numbers by column index."""
    error_rows: dict[int, list[int]] = {}
    for row_number, cells in enumerate(rows, 1):
        if CellError in map(type, cells):
            for index, cell in enumerate(cells):
                if isinstance(cell, CellError):
                    cells[index] = ""
                    error_rows.setdefault(index, []).append(row_number)
    return error_rows


def _select_sheet(workbook: CalamineWorkbook, requested_name: str | None) -> tuple[str, list[Diagnostic]]:
    """Select `requested_name`, or else the first visible sheet that is not empty or tiny relative to the largest."""
    sheets = [sheet for sheet in workbook.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    names = [sheet.name for sheet in sheets]
    if requested_name is not None:
        names_by_number = {str(number): name for number, name in enumerate(names, 1)}
        selected = match_name(requested_name, names) or names_by_number.get(requested_name)
        if selected is None:
            message = f"--sheet {quote_value(requested_name)} is not one of {', '.join(map(quote_value, names))}."
            raise TableError(message, code="sheet_not_found")
        return selected, []
    names = [sheet.name for sheet in sheets if sheet.visible == SheetVisibleEnum.Visible] or names
    if len(names) == 1:
        return names[0], []
    loaded_sheets = (workbook.get_sheet_by_name(name, load_merged_cells=False) for name in names)
    shapes = {sheet.name: (sheet.height, sheet.width) for sheet in loaded_sheets}
    sizes = {name: height * width for name, (height, width) in shapes.items() if height}
    if not sizes:
        raise TableError("The workbook is empty.", code="empty_table")
    largest = max(sizes, key=sizes.__getitem__)
    min_size = min(50, sizes[largest] / 4)
    selected = next((name for name, size in sizes.items() if min(shapes[name]) > 1 and size >= min_size), largest)
    other_names = ", ".join(quote_value(name) for name in sizes if name != selected)
    message = f"Sheet {quote_value(selected)} is read; set --sheet to read one of {other_names}."
    return selected, [Diagnostic(message, code="sheet_selected")] if other_names else []
