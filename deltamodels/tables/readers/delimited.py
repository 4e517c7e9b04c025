"""The reader of delimited text. Arrow parses well-formed rows, and the `csv` module takes over where it fails."""

import csv
import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from operator import itemgetter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from deltamodels.errors import Diagnostic, TableError
from deltamodels.tables.arrow_utils import is_text, may_contain
from deltamodels.tables.columns import is_code_like_name
from deltamodels.tables.options import ROW_LIMIT, FileOptions
from deltamodels.tables.readers.base import BLOCK_ROWS, Block, RawTable, batch_by_length
from deltamodels.tables.readers.sniffing import Dialect, create_csv_reader, sniff_dialect

type _Record = tuple[int, list[str], str]  # row number, cells, and error message or ""

_LARGE_FILE_BYTES = 1 << 21
_WIDE_COLUMN_COUNT = 32
_MAX_LINE_LENGTH = 1 << 22
_MAX_RAGGED_LINES = 10_000
_MAX_UNCLOSED_QUOTES = 100
_FLOAT_LITERAL = re.compile(r"-?(?:0|[1-9][0-9]{0,14})(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")


def read_delimited(path: Path, encoding: str, head: str, options: FileOptions) -> RawTable:
    """Open the delimited text at `path`, with the dialect that `options` and its decoded start `head` imply."""
    dialect = sniff_dialect(head, options)
    read_with_arrow = partial(_read_with_arrow, path, encoding, dialect)

    def read_with_fallback(*arrow_attempts: Iterator[Block]) -> Iterator[Block]:
        last_row_number = dialect.header.row_number
        if not dialect.has_padding:  # Arrow cannot skip spaces after a separator.
            for attempt in arrow_attempts:
                with suppress(pa.ArrowInvalid):
                    for block in attempt:
                        yield block
                        last_row_number += len(block.cells)
                    return
        records = (record for record in _iter_records(path, encoding, dialect) if record[0] > last_row_number)
        max_count = max(64, min(BLOCK_ROWS, 200_000 // len(dialect.names)))
        for batch in batch_by_length(records, lambda record: len(record[1]) + len("".join(record[1])), max_count):
            yield _build_block(batch, dialect)

    def read_all(text_columns: Collection[str]) -> Iterator[Block]:
        attempts = [read_with_arrow(), _read_around_ragged_lines(path, encoding, dialect)]
        is_large = path.stat().st_size > _LARGE_FILE_BYTES or len(dialect.names) > _WIDE_COLUMN_COUNT
        if is_large and options.decimal != "," and (names := _find_float_columns(dialect).difference(text_columns)):
            attempts.insert(0, read_with_arrow(float_columns=names))
        return read_with_fallback(*attempts)

    notes = list(dialect.header.notes)
    if dialect.has_short_rows:
        notes.append(Diagnostic("Rows with too few cells are padded with empty cells.", code="short_rows_padded"))
    return RawTable(
        dialect.names, lambda: read_with_fallback(read_with_arrow(streaming=True)), notes, dialect.separator, read_all
    )


def _read_with_arrow(
    path: Path,
    encoding: str,
    dialect: Dialect,
    *,
    streaming: bool = False,
    float_columns: Collection[str] = (),
    ragged_lines: dict[int, str] | None = None,
) -> Iterator[Block]:
    """Yield strings, or floats for `float_columns`, in one block unless `streaming`. Malformed rows raise ArrowInvalid.

    If `ragged_lines` is given, lines with the wrong cell count are skipped and added to it by row index instead.
    """

    def collect_ragged_line(row: arrow_csv.InvalidRow) -> str:
        is_complete = len(row.text) < 100_000 and row.text.count('"') % 2 == 0 and not re.search("[\r\n]", row.text)
        if ragged_lines is None or len(ragged_lines) >= _MAX_RAGGED_LINES or not is_complete:
            return "error"
        ragged_lines[row.number - dialect.header_line_count - 1] = row.text
        return "skip"

    width, has_quotes = len(dialect.names), False
    with path.open("rb") as file:
        while chunk := file.read(1 << 18):
            has_quotes = has_quotes or b'"' in chunk
            # Arrow expands an empty line to `width` cells, which could take thousands of times the file's size.
            if width > _WIDE_COLUMN_COUNT and max(chunk.count(b"\n"), chunk.count(b"\r")) * width > 1 << 21:
                raise pa.ArrowInvalid("most lines are empty")
    read_options = arrow_csv.ReadOptions(
        column_names=dialect.names,
        skip_rows=dialect.header_line_count,
        encoding="utf8" if encoding == "utf-8-sig" else encoding,
        block_size=min(max(1, width // 32), 2 if streaming else 8) << 20,  # A stream reads 32 blocks ahead.
        use_threads=ragged_lines is None,  # Arrow reports row numbers only when single-threaded.
    )
    parse_options = arrow_csv.ParseOptions(
        delimiter=dialect.separator, newlines_in_values=has_quotes, ignore_empty_lines=False
    )
    if ragged_lines is not None:
        parse_options.invalid_row_handler = collect_ragged_line
    column_types = {name: pa.float64() if name in float_columns else pa.string() for name in dialect.names}
    convert_options = arrow_csv.ConvertOptions(column_types=column_types, null_values=["", "NA", "N/A", "NULL", "null"])
    first_row_number = dialect.header.row_number + 1
    with pa.OSFile(str(path)) as source:  # Given a path, Arrow would decompress according to its extension.
        arguments = (source, read_options, parse_options, convert_options)
        tables: Iterable[pa.Table]
        tables = map(pa.table, arrow_csv.open_csv(*arguments)) if streaming else [arrow_csv.read_csv(*arguments)]
        for table in tables:
            multiline = (
                cells for cells in table.columns if has_quotes and is_text(cells) and may_contain(cells, b"\n\r")
            )
            if any(_spans_rows(text, dialect) for cells in multiline for text in pc.unique(cells).to_pylist()):
                raise pa.ArrowInvalid("a quote is not closed")
            yield Block(table, np.arange(len(table)) + first_row_number, dialect.header.row_errors)
            first_row_number += len(table)


def _find_float_columns(dialect: Dialect) -> set[str]:
    """Return the columns whose sampled cells are unambiguous numbers, which Arrow may convert while reading."""
    rows = [cells for cells in dialect.sample_rows if len(cells) == len(dialect.names)]
    if dialect.separator != "," or not rows or re.search(r"\d,\d", "|".join(map("|".join, rows))):
        return set()
    names = set()
    for name, cells in zip(dialect.names, zip(*rows, strict=True), strict=True):
        texts = set(cells) - {"", "NA"}
        # Digits of a fixed length may turn out to be a code, with leading zeros in later rows.
        is_fixed_length = all(map(str.isdecimal, texts)) and len(set(map(len, texts))) == 1 and len(max(texts)) > 1
        if texts and all(map(_FLOAT_LITERAL.fullmatch, texts)) and not is_fixed_length and not is_code_like_name(name):
            names.add(name)
    return names


def _spans_rows(text: str, dialect: Dialect) -> bool:
    """Return whether the cell `text` is really several rows that follow an unclosed quote."""
    separators_per_row = len(dialect.names) - 1
    break_count = len(re.findall(r"[\r\n]+(?=[^\r\n])", text)) if dialect.separator in text else 0
    if not separators_per_row or not break_count or text.count(dialect.separator) != break_count * separators_per_row:
        return False
    return re.search(rf"{re.escape(dialect.separator)}[^ \r\n]", text) is not None


def _read_around_ragged_lines(path: Path, encoding: str, dialect: Dialect) -> Iterator[Block]:
    """Parse only the ragged lines in Python, so that a footnote does not force the whole file off the Arrow path."""
    ragged_lines: dict[int, str] = {}
    [regular] = _read_with_arrow(path, encoding, dialect, ragged_lines=ragged_lines)
    first_row_number = dialect.header.row_number + 1
    rows = {index: next(create_csv_reader([line], dialect.separator)) for index, line in ragged_lines.items()}
    records = [(first_row_number + index, cells, _check_cell_count(cells, dialect)) for index, cells in rows.items()]
    ragged = _build_block(records, dialect)
    indices = np.arange(len(regular.cells) + len(rows))
    file_order = np.argsort(np.isin(indices, list(rows)), kind="stable").argsort(kind="stable")
    cells = pa.concat_tables([regular.cells, ragged.cells]).take(file_order)
    yield Block(cells, indices + first_row_number, ragged.row_errors)


def _build_block(records: list[_Record], dialect: Dialect) -> Block:
    width = len(dialect.names)
    row_errors = dialect.header.row_errors | {row_number: error for row_number, _, error in records if error}
    rows = [cells if len(cells) == width else (cells + [""] * width)[:width] for _, cells, _ in records]
    arrays = [pa.array(map(itemgetter(index), rows), pa.string()) for index in range(width)]
    return Block(pa.table(arrays, names=dialect.names), np.array([record[0] for record in records]), row_errors)


def _iter_records(path: Path, encoding: str, dialect: Dialect) -> Iterator[_Record]:
    """Parse the rows with the `csv` module. After an unclosed quote, parsing resumes on the next line."""
    record_lines: list[str] = []
    pending_lines: deque[str] = deque()
    row_number, unclosed_count = dialect.header.row_number, 0
    max_row_number = row_number + ROW_LIMIT.maximum
    with path.open(encoding=encoding, newline="") as file:

        def iter_lines() -> Iterator[str]:
            while line := pending_lines.popleft() if pending_lines else file.readline(_MAX_LINE_LENGTH):
                record_lines.append(line)
                if len(line) == _MAX_LINE_LENGTH or len(record_lines) > 10_000:
                    raise csv.Error
                yield line

        deque(islice(file, dialect.header_line_count), maxlen=0)  # Skip the header.
        reader = create_csv_reader(iter_lines(), dialect.separator)
        while True:
            row_number += 1
            record_lines.clear()
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error:
                cells = None
            error = "" if cells is None else _check_cell_count(cells, dialect)
            is_multiline = len(record_lines) > 1
            if cells is None or (is_multiline and (error or any(_spans_rows(cell, dialect) for cell in cells))):
                unclosed_count += 1
                if not is_multiline or unclosed_count > _MAX_UNCLOSED_QUOTES:
                    message = f"Row {row_number} has an unclosed quote, or a cell of more than 128 KB."
                    raise TableError(message, code="unclosed_quote")
                cells, error = record_lines[0].rstrip("\r\n").split(dialect.separator), "a quote is not closed"
                pending_lines.extendleft(reversed(record_lines[1:]))
                reader = create_csv_reader(iter_lines(), dialect.separator)
            if row_number > max_row_number:
                ROW_LIMIT.check(row_number)
            if cells:
                yield row_number, cells, error


def _check_cell_count(cells: list[str], dialect: Dialect) -> str:
    """Return an error message if the number of `cells` does not fit the header, and otherwise ""."""
    width = len(dialect.names)
    if len(cells) == width or not any(map(str.strip, cells)) or (len(cells) < width and dialect.has_short_rows):
        return ""
    if len(cells) > width and not any(map(str.strip, cells[width:])):
        return ""
    return f"the row's cell count is {len(cells)}, but the header's is {width}"
