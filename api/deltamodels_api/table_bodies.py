"""Decoding of CSV and Parquet request bodies.

Predictions are matched to rows by position. Unlike the table readers, these functions therefore infer no format, repair
no header and drop no row.
"""

import csv
import re
from collections.abc import Iterator
from itertools import islice

import numpy as np

from deltamodels.errors import InputError, LimitError
from deltamodels.tables.options import FileOptions, check_shape
from deltamodels.tables.readers.detection import open_table
from deltamodels.tables.temporary_files import create_temporary_file
from deltamodels_api import codecs
from deltamodels_api.json_bodies import MAX_EAGER_BYTES, MAX_PART_BYTES, Items, LazyList
from deltamodels_api.schemas import MAX_QUERIES

LINE_PATTERN = re.compile(rb"[^\r\n]+[\r\n]*")
"""A line with the blank lines that follow it."""
MAX_UNPACKED_BYTES = 64 << 20


def decode_csv(body: bytes) -> Items:
    """Return the records of `body`, which is UTF-8 CSV with a header. Blank lines are skipped, as in pandas."""
    body = body.removeprefix(b"\xef\xbb\xbf")
    rows = _iter_csv_rows(body)
    names, header_end = next(rows, ([], 0))
    if not names:
        raise InputError("The CSV body has no header.", code="invalid_body")
    check_shape(0, len(names))
    if len(body) <= MAX_EAGER_BYTES:
        return codecs.convert_rows(names, [row for row, _ in rows])
    offsets = np.array([header_end, *(end for _, end in islice(rows, MAX_QUERIES + 1))])

    def decode_rows(start: int, stop: int) -> list[list[str]]:
        return [row for row, _ in _iter_csv_rows(body[offsets[start] : offsets[stop]])]

    return codecs.convert_rows(names, LazyList(offsets, decode_rows))


def decode_parquet(body: bytes) -> Items:
    """Return the records of the Parquet file `body`. This does I/O."""
    import pyarrow as pa
    from pyarrow import parquet

    try:
        metadata = parquet.read_metadata(pa.BufferReader(body))
        names = metadata.schema.to_arrow_schema().names
    except pa.ArrowException, OSError, UnicodeError:
        names = []
    if not names or not body.startswith(b"PAR1"):
        raise InputError("The body is not a Parquet file with columns.", code="invalid_body")
    codecs.convert_rows(names, [])  # Rejects duplicate names.
    codecs.check_request_size(metadata.num_rows, len(names))
    _check_unpacked_size(sum(metadata.row_group(index).total_byte_size for index in range(metadata.num_row_groups)))
    tables, unpacked_bytes = [], 0
    with create_temporary_file() as (file, path):
        file.write(body)
        file.flush()
        with open_table(path, FileOptions()) as (_, table):
            for block in table.iter_blocks():
                unpacked_bytes += block.cells.nbytes
                _check_unpacked_size(unpacked_bytes)
                tables.append(block.cells)
    return codecs.convert_tables(tables)


def _iter_csv_rows(text: bytes) -> Iterator[tuple[list[str], int]]:
    """Yield each row of `text`, and the offset at which it ends."""
    row_start = line_end = 0

    def iter_lines() -> Iterator[str]:
        nonlocal line_end
        for line in LINE_PATTERN.finditer(text):
            line_end = line.end()
            if line_end - row_start > MAX_PART_BYTES:
                raise LimitError(f"A CSV row exceeds the limit of {MAX_PART_BYTES:,} bytes.", code="row_too_large")
            yield line[0].decode()

    try:
        for row in csv.reader(iter_lines(), strict=True):
            row_start = line_end
            yield row, line_end
    except UnicodeError, csv.Error:
        message = f"The row at byte {row_start:,} is not valid UTF-8 CSV. The predict route reads other formats."
        raise InputError(message, code="invalid_body") from None


def _check_unpacked_size(size: int) -> None:
    if size > MAX_UNPACKED_BYTES:
        message = f"The unpacked body exceeds the limit of {MAX_UNPACKED_BYTES:,} bytes; split it."
        raise LimitError(message, code="body_too_large")
