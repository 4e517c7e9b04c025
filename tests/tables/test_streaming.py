"""Streaming of raw cells for scoring, and CSV output."""

import csv
import io
import json

import pyarrow as pa
import pytest
from pyarrow import parquet

from deltamodels.errors import TableError
from deltamodels.tables.columns import Column
from deltamodels.tables.csv_writer import encode_csv, iter_csv_chunks
from deltamodels.tables.loading import ROW_ERROR_COLUMN, stream_cells
from deltamodels.tables.options import FileOptions
from deltamodels.tables.parsers.vectorized import parse_cells
from tests.support.errors import raises_code

POINT_NUMBER, COMMA_NUMBER = Column("x", "number"), Column("x", "number", decimal=",")
ISO_DATE, DAY_FIRST = Column("x", "date"), Column("x", "date", first="day")


@pytest.fixture
def stream_values(write_file):
    """A function that streams a file's column "x" and parses it by a model's `column`."""

    def parse_stream(text, column, **options):
        cells = pa.Table.from_batches(stream_cells(write_file(text), FileOptions(**options), [column]))
        parsed = parse_cells(column, cells["x"])
        return [
            "invalid" if index in parsed.errors else column.format_number(value)
            for index, value in enumerate(parsed.values)
        ]

    return parse_stream


def test_stream_cells_keeps_late_ragged_row_in_order(write_file):
    rows = [f"{index},some words to fill the blocks" for index in range(80_000)]
    rows[70_000] += ",surplus"
    batches = list(stream_cells(write_file("\n".join(["n,note", *rows]))))
    cells = pa.Table.from_batches(batches)
    assert max(map(len, batches)) < 40_000
    assert cells["n"].to_pylist() == [str(index) for index in range(80_000)]
    assert [index for index, error in enumerate(cells[ROW_ERROR_COLUMN].to_pylist()) if error] == [70_000]


def test_stream_cells_yields_empty_batch_for_header_only_file(write_file):
    (batch,) = stream_cells(write_file("a,b\n"))
    assert (batch.schema.names, len(batch)) == (["a", "b", ROW_ERROR_COLUMN], 0)


@pytest.mark.parametrize(
    ("text", "column", "expected"),
    [
        ("x;n\n1.234;1\n2,5;2\n7,25;3\n", POINT_NUMBER, [1234, 2.5, 7.25]),
        ("x,n\n1.234,1\n2.5,2\n", COMMA_NUMBER, [1.234, 2.5]),
        ("x;n\n1.234;1\n", COMMA_NUMBER, [1234]),
        ('x,n\n"1,234",1\n', POINT_NUMBER, [1234]),
        ('x,n\n1.5,1\n"2,5",2\n3.25,3\n', POINT_NUMBER, [1.5, "invalid", 3.25]),
        ("x,n\n01/02/2024,1\n", DAY_FIRST, ["2024-02-01"]),
        ("x,n\n01/02/2024,1\n01/13/2024,2\n", DAY_FIRST, ["2024-01-02", "2024-01-13"]),
        ("x,n\n01/02/2024,1\n13/01/2024,2\n", ISO_DATE, ["2024-02-01", "2024-01-13"]),
    ],
)
def test_stream_cells_converts_file_locale(stream_values, text, column, expected):
    assert stream_values(text, column) == expected


@pytest.mark.parametrize(
    ("text", "column", "options", "code", "expected"),
    [
        ("x;n\n1.234;1\n", POINT_NUMBER, {"decimal": ","}, "ambiguous_decimal_mark", 1234),
        ("x,n\n1.234,1\n", COMMA_NUMBER, {"decimal": "."}, "ambiguous_decimal_mark", 1.234),
        ("x,n\n01/02/2024,1\n", ISO_DATE, {"dates": "month-first"}, "ambiguous_date_order", "2024-01-02"),
    ],
)
def test_stream_cells_requires_option_for_ambiguous_file(stream_values, text, column, options, code, expected):
    with raises_code(code, TableError) as raised:
        stream_values(text, column)
    assert f"--{next(iter(options))}" in str(raised.value)
    assert stream_values(text, column, **options) == [expected]


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-2+3", "@SUM(1)", "\t=1", "\r=1", " =1", "\uff1d1", "a;=1", '"=1'])
def test_encode_csv_escapes_formulas_in_cells_and_names(text):
    output = encode_csv(pa.table({text: [text]})).decode()
    for separator in ",;":
        for row in csv.reader(io.StringIO(output, newline=""), delimiter=separator):
            assert not any(cell.lstrip().startswith(("=", "+", "-", "@", "\uff1d")) for cell in row)
    assert output.count("'") == 2


def test_iter_csv_chunks_keeps_numbers_and_writes_header_once():
    batch = pa.record_batch({"text": ["-1.5", "-", "a,b"], "number": [-2.5, float("nan"), 3.0]})
    lines = b'-1.5,-2.5\n-,\n"a,b",3\n'
    assert b"".join(iter_csv_chunks([batch, batch])) == b"text,number\n" + lines * 2


@pytest.mark.parametrize("file_format", ["ragged csv", "json lines", "json array", "parquet"])
def test_long_cells_are_streamed_in_small_batches(tmp_path, file_format):
    path, records = tmp_path / "table", [{"x": str(index), "note": "n" * 50_000} for index in range(500)]
    if file_format == "parquet":
        parquet.write_table(pa.Table.from_pylist(records), path)
    elif file_format == "ragged csv":
        path.write_text("x,note\n" + "".join(f"{record['x']},{record['note']},\n" for record in records))
    else:
        path.write_text(json.dumps(records) if file_format == "json array" else "\n".join(map(json.dumps, records)))

    batches = list(stream_cells(path, FileOptions(header_row=1)))

    assert [cell for batch in batches for cell in batch["x"].to_pylist()] == [record["x"] for record in records]
    assert max(batch.nbytes for batch in batches) < 10e6
