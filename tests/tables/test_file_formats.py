"""Detection and reading of file formats, encodings, headers and malformed rows."""

import gzip
import hashlib
import io
import json
import re
import zipfile
from datetime import date, time, timedelta

import openpyxl
import pandas as pd
import pytest

from deltamodels.errors import CellError, LimitError, TableError, get_codes
from deltamodels.tables.loading import load_table
from tests.support.errors import raises_code

CARS = {
    "model": ["Yaris", "Citroën C3", "Aygo, red", "Yaris", "Prius"],
    "year": [2017, 2018, 2015, 2020, 2011],
    "mpg": [78.5, -5.25, None, 60, 44.1],
    "price": [9500, 12000, 4100, 15800, 7000],
}
FRAME = pd.DataFrame(CARS)
CSV = FRAME.to_csv(index=False)
HEADER, *ROWS = CSV.splitlines()


def build_zip(**members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def serialize_workbook(workbook):
    buffer = io.BytesIO()
    workbook.save(buffer)
    return buffer.getvalue()


def build_xlsx(**sheets):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    return serialize_workbook(workbook)


def extract_integers(message):
    return [int(digits) for digits in re.findall(r"\d+", message)]


SHEET = [list(CARS), *zip(*CARS.values(), strict=True)]
FILE_VARIANTS = {
    "semicolons and decimal commas": FRAME.to_csv(index=False, sep=";", decimal=","),
    "tabs": FRAME.to_csv(index=False, sep="\t"),
    "pipes": FRAME.to_csv(index=False, sep="|"),
    "spaces": FRAME.to_csv(index=False, sep=" ", na_rep="NA"),
    "decimal commas in quotes": FRAME.to_csv(index=False, decimal=","),
    "Windows-1252": CSV.replace("\n", "\r\n").encode("cp1252"),
    "UTF-16": FRAME.to_csv(index=False, sep="\t").encode("utf-16"),
    "byte-order mark": CSV.encode("utf-8-sig"),
    "typographic minus": CSV.replace("-5", "−5"),
    "old Mac line ends": CSV.replace("\n", "\r"),
    "separator hint": "sep=;\n" + FRAME.to_csv(index=False, sep=";"),
    "padded titles": "Used cars,,,\nExported:,2024-01-31,,\n,,,\n" + CSV,
    "comments": "# Cars, by year\n# Source: us\n" + CSV,
    "export metadata": "Exported,2024-01-31,,\nRows,5,,\n" + CSV,
    "names as a comment": "# " + CSV,
    "group names": "Details,,Figures,\n" + CSV,
    "units": "\n".join([HEADER, ",-,mpg,£", *ROWS]),
    "empty rows": "\n".join(["", HEADER, ROWS[0], "", "  ", ",,,", *ROWS[1:], ",,,", ""]),
    "empty columns": "".join(f",{line},,\n" for line in [HEADER, *ROWS]),
    "separators after the rows only": "\n".join([HEADER, *(f"{row}," for row in ROWS)]),
    "spaces around": "\n".join(f" {line} ".replace(",", ", ").replace(",  red", ", red") for line in [HEADER, *ROWS]),
    "concatenated files": "\n".join([HEADER, *ROWS[:2], HEADER, *ROWS[2:]]),
    "totals and a footnote": CSV + "Total,,,48400\n\nSource: our own books\n",
    "totals in another language": CSV + "Yhteensä,,,48400\n",
    "gzip": gzip.compress(CSV.encode()),
    "zip from a Mac": build_zip(**{"cars.csv": CSV, "__MACOSX/._cars.csv": "x", "README.txt": "Cars"}),
    "Parquet": FRAME.astype({"model": "category"}).to_parquet(),
    "JSON Lines": FRAME.to_json(orient="records", lines=True),
    "JSON array": FRAME.to_json(orient="records", indent=2),
    "workbook": build_xlsx(Notes=[["Read me"]], Empty=[], Cars=[["Used cars"], [], *([None, *row] for row in SHEET)]),
    "zipped workbook": build_zip(**{"cars.xlsx": build_xlsx(Cars=SHEET)}),
}


@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_load_table_gives_same_cells_for_every_format(load_content, variant):
    table = load_content(FILE_VARIANTS[variant])
    assert table.cells.to_pydict() == CARS
    assert [column.kind for column in table.columns] == ["category", "number", "number", "number"]


def test_load_table_hashes_compressed_bytes(load_content):
    assert load_content(FILE_VARIANTS["gzip"]).digest == hashlib.sha256(FILE_VARIANTS["gzip"]).hexdigest()


def test_load_table_ignores_file_suffix(write_file):
    assert len(load_table(write_file(CSV, "cars.csv.gz"))) == 5


def test_encoding_detection_finds_late_cp1252_character(load_content):
    table = load_content(("town,n\n" + "Leeds,1\n" * 200_000 + "Köln,2\n").encode("cp1252"))
    assert table.parse_column("town").labels == ["Köln", "Leeds"]
    assert get_codes(table.notes) == ["encoding_assumed"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_encoding_detection_does_not_split_character_at_sample_end(load_content, monkeypatch, encoding):
    content = ("\ufeffname,n\n" + "市😊é,1\n" * 20).encode(encoding)
    for sample_bytes in range(32, 64, 2):
        monkeypatch.setattr("deltamodels.tables.readers.detection._SAMPLE_BYTES", sample_bytes)
        assert load_content(content).cells["name"].to_pylist() == ["市😊é"] * 20


def test_encoding_option_overrides_detection(load_content):
    content = "город,цена\nМосква,1\nКазань,2\n".encode("cp1251")  # noqa: RUF001
    assert load_content(content, encoding="cp1251").cells["город"].to_pylist() == ["Москва", "Казань"]


@pytest.mark.parametrize(
    ("text", "expected"), [("price\n1,5\n2,25\n", [1.5, 2.25]), ("color\nred\ngreen", ["red", "green"])]
)
def test_separator_detection_keeps_single_column(load_content, text, expected):
    assert list(load_content(text).cells.to_pydict().values()) == [expected]


def test_row_numbers_match_spreadsheet_rows(load_content):
    table = load_content('Title\n\nnote,y\n"two\nlines",1\n\nplain,2\n')
    assert table.row_numbers.tolist() == [4, 6]
    assert table.cells["note"].to_pylist() == ["two lines", "plain"]


def test_ragged_row_is_skipped_with_note(load_content):
    table = load_content("\n".join([HEADER, *ROWS[:2], "Aygo, blue,2015,50,4100", *ROWS[2:]]))
    assert table.cells.to_pydict() == CARS
    assert [(note.code, extract_integers(note)) for note in table.notes] == [("rows_skipped", [4, 5, 4])]


@pytest.mark.parametrize("malformed_line", ['"Aygo,2015,50,4100', 'Aygo,2015,50,"4100'])
def test_unclosed_quote_skips_only_its_row(load_content, malformed_line):
    table = load_content("\n".join([HEADER, ROWS[0], malformed_line, ROWS[1], *ROWS[3:]]) + "\n")
    assert table.cells["price"].to_pylist() == [9500, 12000, 15800, 7000]
    assert [(note.code, extract_integers(note)) for note in table.notes] == [("rows_skipped", [3])]


def test_totals_label_is_skipped_only_if_row_is_sum(load_content):
    assert len(load_content("brand,price\nShell,11\nBP,12\nTotal,13\n")) == 3
    assert len(load_content("brand,price\nShell,11\nBP,12\nTotal,23\n")) == 2


def test_headerless_file_requires_header_row_option(load_content):
    with raises_code("header_not_found", TableError) as raised:
        load_content("\n".join(ROWS))
    assert "--header-row" in str(raised.value)
    assert load_content("\n".join(ROWS), header_row=0).cells["x3"].to_pylist() == CARS["price"]


def test_header_detection_accepts_years_and_counters(load_content):
    assert load_content("town,2020,2021,2022\na,5,6,9\nb,7,8,1\n").cells.column_names == [
        "town",
        "2020",
        "2021",
        "2022",
    ]
    assert load_content("0,1,2\n5.5,6,9\n7,8,1\n").cells.column_names == ["0", "1", "2"]


def test_header_numbers_duplicates_and_adds_r_row_names(load_content):
    assert load_content("a,A,b\n1,2,3\n").cells.column_names == ["a", "A (2)", "b"]
    assert load_content('"a" "b"\n"1" 5 6\n"2" 7 8\n"3" 9 9\n', separator=" ").cells["b"].to_pylist() == [6, 8, 9]


def test_workbook_selects_sheet_and_lists_others(load_content):
    content = build_xlsx(Cars=SHEET, Vans=[["model", "price"], *[["Hiace", 5]] * 9])
    [note] = load_content(content).notes
    assert (note.code, '"Vans"' in note) == ("sheet_selected", True)
    assert len(load_content(content, sheet="vans")) == 9
    with raises_code("sheet_not_found", TableError) as raised:
        load_content(content, sheet="Bikes")
    assert '"Cars", "Vans"' in str(raised.value)


def test_workbook_mixes_typed_and_text_cells(load_content):
    rows = [[date(2024, 2, 1), time(6, 30), timedelta(hours=30), True, 1.234]] * 6
    table = load_content(build_xlsx(S=[["d", "t", "span", "b", "x"], *rows, ["13/02/2024", "7:00", "2h", "no", "1.5"]]))
    assert [table.parse_column(column.name).values[[0, -1]].tolist() for column in table.columns] == [
        [19754, 19766],
        [390, 420],
        [1800, 120],
        [1, 0],
        [1.234, 1.5],
    ]
    float_among_decimal_commas = build_xlsx(S=[["x"], [1.234], *[["2,5"]] * 9])
    assert load_content(float_among_decimal_commas).cells["x"].to_pylist()[:2] == [1.234, 2.5]


def test_workbook_reports_formula_errors_by_row(load_content):
    table = load_content(build_xlsx(S=[["x", "y"], [1, "a"], ["#DIV/0!", "b"], [3, "#REF!"]]))
    assert table.cells.to_pydict() == {"x": [1, None, 3], "y": ["a", "b", None]}
    assert get_codes(table.notes) == ["invalid_cells"] * 2
    assert [(note.split('"')[1], extract_integers(note)) for note in table.notes] == [("x", [3]), ("y", [4])]


def test_workbook_repeats_vertically_merged_cell(load_content):
    workbook = openpyxl.load_workbook(io.BytesIO(build_xlsx(Cars=SHEET)))
    workbook.active.merge_cells("A2:A4")
    assert load_content(serialize_workbook(workbook)).cells["model"].to_pylist() == ["Yaris"] * 4 + ["Prius"]


def test_json_lines_keeps_long_ids_and_late_keys_and_skips_invalid_line(load_content):
    lines = [json.dumps({"id": 10**22 + index, "y": index}) for index in range(8)]
    table = load_content("\n".join([*lines, '{"id": 5, "y', '{"id": 7, "y": "2.5", "late": [1]}']))
    assert table.cells["id"][1].as_py() == "10000000000000000000001"
    assert table.cells.slice(8).to_pylist() == [{"id": "7", "y": 2.5, "late": "[1]"}]
    assert (table.notes[0].code, extract_integers(table.notes[0])) == ("rows_skipped", [9])


@pytest.mark.parametrize("content", [r'{"a": "\ud800"}', r'{"\ud800": 1}'])
def test_json_rejects_lone_surrogate(load_content, content):
    with raises_code("invalid_unicode", CellError):
        load_content(content)


def test_parquet_binary_column_becomes_text_or_hex(load_content):
    content = pd.DataFrame({"blob": ["Köln".encode(), b"\xff\x00", b""], "y": [1, 2, 3]}).to_parquet()
    assert load_content(content).cells["blob"].to_pylist() == ["Köln", "ff00", None]


@pytest.mark.parametrize("max_cached_bytes", [0, 10**9])
def test_json_lines_finds_key_in_last_batch(load_content, monkeypatch, max_cached_bytes):
    monkeypatch.setattr("deltamodels.tables.readers.structured._MAX_CACHED_JSON_BYTES", max_cached_bytes)
    table = load_content('{"y": 1}\n' * 17_000 + '\n{"y": 2, "late": 1.5}\n')
    assert table.cells[-2:].to_pylist() == [{"y": 1, "late": None}, {"y": 2, "late": 1.5}]
    assert table.row_numbers[-1] == 17_002


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("cell", ["5°", "–5", "é", "m²", "±0.5 m²", "£½ ™"])
def test_encoding_detection_handles_symbols_in_tiny_file(load_content, cell, encoding):
    assert load_content(f"n,x\n1,{cell}".encode(encoding), column_kind={"x": "text"}).cells["x"].to_pylist() == [cell]


UNREADABLE_FILES = {
    "empty": ("", "empty_table", []),
    "header only": ("a,b\n", "empty_table", []),
    "PDF": (b"%PDF-1.7", "unsupported_file_type", ["PDF"]),
    "HTML": ("<html><table>", "unsupported_file_type", ["HTML"]),
    "binary": (bytes(range(256)), "invalid_encoding", ["--encoding"]),
    "binary that decodes": (b"\x01\x02" + bytes(100), "unsupported_file_type", ["--encoding"]),
    "UTF-16 without BOM": (CSV.encode("utf-16-le"), "unsupported_file_type", ["--encoding"]),
    "truncated gzip": (FILE_VARIANTS["gzip"][:-20], "malformed_file", []),
    "truncated Parquet": (FILE_VARIANTS["Parquet"][:-20], "malformed_file", []),
    "truncated workbook": (FILE_VARIANTS["workbook"][:-40], "malformed_file", []),
    "two zip members": (build_zip(**{"a.csv": CSV, "b.csv": CSV}), "ambiguous_archive", ["--sheet"]),
    "ragged rows": ("a,b\n" + "1,2\n1,2,3\n" * 9, "too_many_malformed_rows", ["9", "18"]),
}


@pytest.mark.parametrize(("content", "code", "named_values"), UNREADABLE_FILES.values(), ids=UNREADABLE_FILES)
def test_load_table_rejects_unreadable_file(load_content, content, code, named_values):
    with raises_code(code, TableError) as raised:
        load_content(content)
    assert all(named_value in str(raised.value) for named_value in named_values)


@pytest.mark.parametrize(
    ("variable", "variants"),
    [
        ("DELTAMODELS_MAX_TABLE_BYTES", ["tabs"]),
        ("DELTAMODELS_MAX_UNPACKED_BYTES", ["gzip", "zip from a Mac", "workbook", "Parquet"]),
        ("DELTAMODELS_MAX_TABLE_ROWS", ["tabs", "spaces", "workbook", "Parquet", "JSON Lines"]),
        ("DELTAMODELS_MAX_TABLE_COLUMNS", ["tabs", "workbook", "Parquet", "JSON Lines"]),
        ("DELTAMODELS_MAX_TABLE_CELLS", ["tabs"]),
    ],
)
def test_limit_error_names_its_variable(load_content, monkeypatch, variable, variants):
    monkeypatch.setenv(variable, "3")
    for variant in variants:
        with raises_code("table_too_large", LimitError) as raised:
            load_content(FILE_VARIANTS[variant])
        assert variable in str(raised.value)


def test_workbook_with_distant_cell_is_rejected_before_allocation(load_content):
    workbook = openpyxl.Workbook()
    workbook.active["A1"], workbook.active["ALL1000000"] = "a", 1
    with raises_code("table_too_large", LimitError) as raised:
        load_content(serialize_workbook(workbook))
    assert "DELTAMODELS_MAX_TABLE_CELLS" in str(raised.value)
