"""Round trips and fuzzing. DELTAMODELS_FUZZ multiplies the number of examples."""

import csv
import gzip
import io
import os
from collections import Counter
from datetime import date, datetime
from typing import get_args

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from deltamodels.errors import CellError, DeltaModelsError
from deltamodels.tables.columns import Column, Kind
from deltamodels.tables.csv_writer import encode_csv
from deltamodels.tables.description import describe_table
from deltamodels.tables.loading import load_table, stream_cells
from deltamodels.tables.options import FileOptions
from deltamodels.tables.parsers.vectorized import clean_labels, parse_cells
from deltamodels.tables.readers.base import clean_blocks
from deltamodels.tables.readers.detection import open_table

FUZZ_MULTIPLIER = int(os.environ.get("DELTAMODELS_FUZZ", "1"))


def limit_examples(count):
    return settings(
        max_examples=count * FUZZ_MULTIPLIER, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
    )


TEXT_FRAGMENTS = [
    *"0123456789.,-+:/ eEhmTZ%$()'\"\n\t",
    "2024",
    "01",
    "12",
    "000",
    "Feb",
    "pm",
    "NA",
    "inf",
    "nan",
    "−",
    "\u00a0",
]
texts = (
    st.lists(st.sampled_from(TEXT_FRAGMENTS), max_size=9).map("".join)
    | st.text(max_size=6)
    | st.floats().map(repr)
    | st.datetimes().map(datetime.isoformat)
)
columns = st.builds(
    Column,
    name=st.just("x"),
    kind=st.sampled_from(get_args(Kind)),
    decimal=st.sampled_from(".,"),
    first=st.sampled_from([None, "day", "month"]),
    serial=st.booleans(),
    width=st.sampled_from([0, 5]),
)
typed_values = st.one_of(st.none(), st.booleans(), st.integers(), st.floats(), st.dates(), st.times(), st.timedeltas())


def try_parse(column, value):
    """Return the parsed `value`, or the class CellError if it is invalid."""
    try:
        return column.parse(value)
    except CellError:
        return CellError


@limit_examples(300)
@given(columns, st.lists(texts, min_size=1, max_size=3))
def test_parse_cells_matches_column_parse(column, cells):
    parsed = parse_cells(column, pa.array(cells))
    for index, (cell, value) in enumerate(zip(cells, parsed.values, strict=True)):
        actual = None if np.isnan(value) else parsed.keys[int(value)] if column.is_label else value
        assert (CellError if index in parsed.errors else actual) == try_parse(column, cell)
    if column.is_label:
        cleaned = clean_labels(pa.array(cells)).to_pylist()
        assert [column.parse(cell) for cell in cleaned] == [column.parse(cell) for cell in cells]
        assert all(cell is None or cell == " ".join(cell.split()) != "" for cell in cleaned)


@limit_examples(400)
@given(columns, texts | typed_values | st.lists(st.integers(), max_size=1))
def test_clean_cell_preserves_parsed_value(column, value):
    parsed = try_parse(column, value)
    if parsed is not CellError:
        assert column.parse(column.clean_cell(value)) == parsed
        if isinstance(parsed, float):
            assert column.format_number(parsed) is not None


@limit_examples(40)
@given(
    st.lists(
        st.tuples(
            st.integers(-(10**11), 10**11),
            st.dates(date(1900, 1, 1)),
            st.text("xé市,;\"|' ", max_size=6).map("k{}k".format),
        ),
        min_size=1,
        max_size=8,
    ),
    st.sampled_from(",;\t|"),
    st.sampled_from(["{:.2f}", "{:,.2f}", "€{:,.2f}"]),
    st.sampled_from([",.", ".,", " ,", "'."]),
    st.sampled_from(["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d %b %Y"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n"]),
)
def test_load_table_round_trips_any_locale_and_dialect(
    load_content, rows, separator, number_format, marks, date_format, encoding, line_end
):
    rows = [*rows, (5, date(2024, 1, 31), "k"), (5, date(2024, 1, 31), "k")]
    buffer = io.StringIO()
    writer = csv.writer(buffer, delimiter=separator, lineterminator=line_end)
    writer.writerow(["amount", "day", "label"])
    for cents, day, label in rows:
        amount = number_format.format(cents / 100).translate(str.maketrans(",.", marks))
        writer.writerow([amount, day.strftime(date_format), label])
    table = load_content(buffer.getvalue().encode(encoding))
    assert table.cells["amount"].to_pylist() == [cents / 100 for cents, _, _ in rows]
    assert table.parse_column("day").values.tolist() == [(day - date(1970, 1, 1)).days for _, day, _ in rows]
    assert table.cells["label"].to_pylist() == [" ".join(label.split()) for _, _, label in rows]


@limit_examples(100)
@given(
    st.lists(st.tuples(texts.filter(lambda text: "'" not in text), st.floats(allow_nan=False)), min_size=1, max_size=4)
)
def test_encode_csv_round_trips(rows):
    output = encode_csv(pa.table(list(zip(*rows, strict=True)), names=["a", "b"]), header=False)
    reader = csv.reader(io.StringIO(output.decode(), newline=""))
    assert [(text.replace("'", ""), float(number)) for text, number in reader] == rows


def stream_file(path):
    model_columns = [Column("a", "number"), Column("b", "date"), Column("c", "number", decimal=",")]
    for batch in stream_cells(path, columns=model_columns):
        encode_csv(batch)


def load_file(path):
    table = load_table(path)
    assert describe_table(table).rows == len(table.to_frame()) > 0


def find_successful_readers(path):
    """Return which of `stream_file` and `load_file` read `path`. Only a DeltaModelsError counts as a rejection."""
    readers = []
    for reader in (stream_file, load_file):
        try:
            reader(path)
        except DeltaModelsError:
            continue
        readers.append(reader)
    return readers


def test_arbitrary_text_is_read_or_rejected_with_code(write_file):
    example_count = 80
    success_counts = Counter()

    @limit_examples(example_count)
    @given(st.lists(st.lists(texts, max_size=4), max_size=6), st.sampled_from(",;\t"), st.booleans())
    def read_text(rows, separator, has_header):
        rows = [["a", "b", "c"], *rows] if has_header else rows
        success_counts.update(find_successful_readers(write_file("\n".join(map(separator.join, rows)))))

    read_text()
    # Many examples are empty or ragged, but a reader that rejects everything must not pass.
    assert min(success_counts[stream_file], success_counts[load_file]) >= example_count * FUZZ_MULTIPLIER / 5


@pytest.mark.parametrize("file_format", ["csv", "gzip", "zip", "json", "parquet", "xlsx"])
def test_corrupt_file_is_read_or_rejected_with_code(write_file, file_format):
    frame = pd.DataFrame({"a": [1.5, 2, 3] * 3, "b": pd.date_range("2024-01-30", periods=9), "c": list("xyé") * 3})
    buffer = io.BytesIO()
    match file_format:
        case "json":
            frame.to_json(buffer, orient="records", lines=True, date_format="iso")
        case "parquet":
            frame.to_parquet(buffer)
        case "xlsx":
            frame.to_excel(buffer)
        case _:
            frame.to_csv(buffer, compression="zip" if file_format == "zip" else None)
    content = gzip.compress(buffer.getvalue(), mtime=0) if file_format == "gzip" else buffer.getvalue()
    assert find_successful_readers(write_file(content)) == [stream_file, load_file]
    rng = np.random.default_rng(0)
    for _ in range(25 * FUZZ_MULTIPLIER):
        corrupted = np.frombuffer(content, np.uint8).copy()
        corrupted[rng.integers(len(content), size=2)] = rng.integers(256, size=2)
        find_successful_readers(write_file(corrupted[: rng.integers(len(content) * 5)].tobytes()))


@limit_examples(60)
@given(
    st.lists(st.lists(st.sampled_from(["", "1", "x y", '"a,b"', '"two\nlines"']), max_size=5), max_size=5),
    st.sampled_from(["a,b,c", 'Title\n\n"a\nz",b,c']),
    st.sampled_from(["\n", "\r\n"]),
)
def test_read_all_matches_iter_blocks_on_ragged_rows(write_file, rows, header, line_end):
    text = "\n".join([header, *["1,2,3"] * 30, *map(",".join, rows), "4,5,6"]).replace("\n", line_end)

    def collect_rows(blocks):
        return [
            (row_number, cells, block.row_errors.get(row_number))
            for block in clean_blocks(blocks)
            for row_number, cells in zip(block.row_numbers, block.cells.to_pylist(), strict=True)
        ]

    with open_table(write_file(text), FileOptions()) as (_, raw):
        assert collect_rows(raw.read_all(())) == collect_rows(raw.iter_blocks())


@limit_examples(100)
@given(
    st.lists(st.datetimes(datetime(1000, 1, 1)), min_size=1, max_size=3),
    st.sampled_from(["%d/%m/%Y ", "%m-%d-%y, ", "%d %b %Y ", "%Y/%m/%d ", "%d.%m.%y "]),
    st.sampled_from(["%H:%M", "%H:%M:%S", "%I:%M %p", "%I:%M:%S%p", "%H:%M %p", "%M:%S"]),
    st.sampled_from([None, "day", "month"]),
)
def test_parse_cells_matches_column_parse_for_timestamps(timestamps, date_format, time_format, date_order):
    column = Column("x", "date", first=date_order)
    cells = [timestamp.strftime(date_format + time_format) for timestamp in timestamps]
    parsed = parse_cells(column, pa.array([*cells, None]))
    actual = [CellError if index in parsed.errors else value for index, value in enumerate(parsed.values[:-1])]
    assert actual == [try_parse(column, cell) for cell in cells]
