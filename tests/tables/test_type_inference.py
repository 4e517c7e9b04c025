"""Inference of kinds, parse rules and roles, for files and DataFrames."""

import re

import numpy as np
import pandas as pd
import pytest

from deltamodels.errors import CellError, DeltaModelsWarning, InputError, TableError
from deltamodels.tables.loading import convert_frame_to_cells, convert_frame_to_table, load_table, read_table
from tests.support.errors import raises_code


@pytest.mark.parametrize(
    ("name", "cells", "kind"),
    [
        ("G1", ["5", "14", "0"], "number"),
        ("zipcode", ["98178", "98125"], "code"),
        ("Postal Code", ["2000", "3000.0"], "code"),
        ("lines of code", ["2000", "300"], "number"),
        ("branch", ["0012", "4410", "1200"], "code"),
        ("branch", ["4410"] * 3000 + ["0012"] + ["4410"] * 3000, "code"),
        ("age", [*map(str, range(5, 60)), "07"], "number"),
        ("account", ["12345678901234567890", "12345678901234567891"], "code"),
        ("doors", ["2", "3", "4", "5more"] * 30, "category"),
        ("size", ["4A", "5A", "6A"], "category"),
        ("sex", ["F", "F"], "category"),
        ("smoker", ["yes", "No", ""], "boolean"),
        ("departure", ["18:55", "06:20"], "time"),
        ("duration", ["1:55", "2:20"], "duration"),
        ("trip", ["1:55", "36:20"], "duration"),
        ("sale date", ["20240131", "20231205"], "date"),
        ("sale date", ["45322", "45000"], "date"),
        ("version", ["1.2.10", "2.1.11"], "category"),
        ("address", [f"{number} High Street" for number in range(60)], "text"),
        ("flight", [f"SG-{number % 1500}" for number in range(5000)], "category"),
        ("rare", [""] * 5000 + ["2.5"] + [""] * 5000, "number"),
    ],
)
def test_kind_is_inferred_from_name_and_cells(load_column, name, cells, kind):
    assert load_column(cells, name).get_column(name).kind == kind


@pytest.mark.parametrize(
    ("cells", "separator", "expected"),
    [
        (["5,953", "1,14,434"], ";", 5953),
        (["5,953", "2,5"], ";", 5.953),
        (["5,953"] * 5000 + ["0,125"] + ["5,953"] * 5000, ";", 5.953),
        (["5.953", "1.200.000"], ",", 5953),
        (["5,953", "12,000"], ",", 5953),
        (["5.953", "12.000"], ",", 5.953),
        (["1 234,5 €", "17 €"], ";", 1234.5),
        (["12.5%", "7%"], ",", 12.5),
    ],
)
def test_decimal_mark_is_inferred_from_whole_column(load_column, cells, separator, expected):
    assert load_column(cells, separator=separator).cells["x"][0].as_py() == expected


def test_decimal_mark_is_inferred_from_other_columns(load_content):
    assert load_content("a;b\n1.234;2,5\n7.000;3,25\n").cells["a"].to_pylist() == [1234, 7000]


def test_ambiguous_decimal_mark_requires_option(load_column):
    with raises_code("ambiguous_decimal_mark", TableError) as raised:
        load_column(["1.234", "950"])
    assert '"x"' in str(raised.value)
    assert '"1.234"' in str(raised.value)
    assert "--decimal" in str(raised.value)
    assert load_column(["1.234", "950"], decimal=",").cells["x"].to_pylist() == [1234, 950]
    assert load_column(["1.234", "950"], column_decimal={"X": "."}).cells["x"].to_pylist() == [1.234, 950]


def test_single_typo_does_not_decide_decimal_mark(load_column):
    with raises_code("ambiguous_decimal_mark", TableError) as raised:
        load_column(["5,953"] * 99 + ["5,95"], separator=",")
    assert "--decimal" in str(raised.value)


def test_date_order_is_inferred_from_whole_column(load_column):
    def load_first_date(cells, **options):
        table = load_column(cells, **options)
        return table.get_column("x").format_number(table.parse_column("x").values[0])

    ambiguous = ["01/02/2024"] * 3000
    assert load_first_date([*ambiguous, "13/02/2024", *ambiguous]) == "2024-02-01"
    assert load_first_date([*ambiguous, "02/13/2024", *ambiguous]) == "2024-01-02"
    assert load_first_date(ambiguous, dates="month-first") == "2024-01-02"
    assert load_first_date(ambiguous, column_dates={"x": "day-first"}) == "2024-02-01"
    with raises_code("ambiguous_date_order", TableError) as raised:
        load_column(ambiguous)
    assert '"x"' in str(raised.value)
    assert '"01/02/2024"' in str(raised.value)
    assert "--dates" in str(raised.value)
    with raises_code("mixed_date_order", TableError) as raised:
        load_column(["13/02/2024", "02/13/2024"])
    assert "--dates" in str(raised.value)
    assert load_column(ambiguous, ignore=["x"]).get_column("x").role == "ignored"


def test_mixed_currencies_are_rejected(load_column):
    with raises_code("mixed_currencies", TableError):
        load_column(["$5", "€7", "$9", "€1"] * 5)


def test_invalid_cells_note_lists_rows_and_omits_hidden_values(load_column):
    cells = [*map(str, range(40)), "secret", "#DIV/0!"]
    table = load_column(cells)
    assert table.cells["x"].to_pylist() == [*range(40), None, None]
    [note], [hidden_note] = table.notes, load_column(cells, hide=["x"]).notes
    assert note.code == hidden_note.code == "invalid_cells"
    assert re.findall(r'"[^"]*"|\d+', note) == ['"x"', "2", "42", '"secret"', "43", '"#DIV/0!"']
    assert re.findall(r'"[^"]*"|\d+', hidden_note) == ['"x"', "2", "42", "43"]
    assert "secret" not in hidden_note


def test_rows_without_target_are_skipped_with_note(load_content):
    table = load_content("a,Price\n1,5\n2,\n3,n/a\n4,7\n", target="price")
    assert (table.target.name, table.row_numbers.tolist()) == ("Price", [2, 5])
    [note] = table.notes
    assert (note.code, re.findall(r"\d+", note)) == ("rows_without_target", ["2", "4", "3", "4"])


def test_target_may_be_category_but_not_code(load_content):
    assert load_content("a,class\n1,cat\n2,\n3,dog\n", target="class").parse_column("class").keys == ["cat", "dog"]
    assert load_content("a,y\n1,05\n2,07\n", target="y").cells["y"].to_pylist() == [5, 7]


def test_category_label_is_most_frequent_spelling_in_any_order(load_column):
    cells = ["petrol", "Petrol", " Petrol ", "DIESEL", "Diesel", "NA"]
    for ordered_cells in (cells, cells[::-1]):
        assert load_column(ordered_cells).parse_column("x").labels == ["DIESEL", "NA", "Petrol"]


def test_roles_are_inferred_and_overridden(load_content):
    rows = [f"{index},{900 + index},{index % 3},{index} High Street,,{index % 7}" for index in range(60)]
    text = "\n".join([",id,store_id,address,spare,y", *rows])
    expected_roles = ["ignored", "id", "feature", "shown", "ignored", "feature"]
    assert [column.role for column in load_content(text).columns] == expected_roles
    for name in ("", "Unnamed: 0"):
        assert load_content(text, feature=[name]).columns[0].role == "feature"
    table = load_content(text, id=["Address"], hide=["Store ID"], column_kind={"y": "category"})
    assert [column.role for column in table.columns[1:4]] == ["shown", "hidden", "id"]
    assert table.get_column("y").kind == "category"


@pytest.mark.parametrize(
    ("options", "code", "name"),
    [
        ({"ignore": ["milage"]}, "unknown_column", "mileage"),
        ({"target": "mileage", "hide": ["MILEAGE"]}, "conflicting_options", "mileage"),
        ({"kind": {"model": "number"}}, "kind_mismatch", "model"),
        ({"seperator": ";"}, "unknown_field", "separator"),
    ],
)
def test_read_table_rejects_invalid_options(write_file, options, code, name):
    with raises_code(code, InputError) as raised:
        read_table(write_file("model,mileage\nYaris,5\n"), **options)
    assert f'"{name}"' in str(raised.value)


@pytest.mark.parametrize("last_cell", ["NA", "nan", "inf", " 7", "about 7", "1,234"])
def test_arrow_float_conversion_matches_text_parsing(load_content, last_cell):
    lines = "".join(f"{index % 977},{index / 8},k{index % 5}\n" for index in range(150_000))
    text = f'a,b,c\n{lines}5,"{last_cell}",k1\n'
    actual, expected = load_content(text), load_content(text, column_kind={"a": "number", "b": "number"})
    assert actual.cells.equals(expected.cells)
    assert (actual.columns, len(actual.notes)) == (expected.columns, len(expected.notes))


def test_read_table_returns_writable_frame_that_round_trips(write_file):
    text = "n,x,ok,day,at,took,zip,grade\n1,1.5,yes,13/02/2024,18:55,2h 10m,02134,1\n2,,no,,06:00,0h 50m,98178,2\n"
    frame = read_table(write_file(text), kind={"grade": "category"})
    expected_row = [1, 1.5, True, pd.Timestamp("2024-02-13"), "18:55", pd.Timedelta(minutes=130), "02134", "1"]
    assert frame.iloc[0].tolist() == expected_row
    table = convert_frame_to_table(frame)
    assert " ".join(column.kind for column in table.columns) == "number number boolean date time duration code category"
    pd.testing.assert_frame_equal(table.to_frame(), frame)
    frame.loc[0, ["n", "x"]] = 7
    assert frame["n"].tolist() == [7, 2]


def test_convert_frame_to_table_accepts_any_dtype_and_arrays():
    frame = pd.DataFrame(
        {
            "mixed": [1, "two", None, pd.NA],
            "nullable": pd.array([1, None, 3, 4], "Int64"),
            "zipcode": [98178.0, np.nan, 2134, 2134],
            "size": pd.Categorical([1, 2, 1, None]),
            "when": pd.to_datetime(["2024-01-01 01:00"] * 4).tz_localize("Europe/Paris"),
            "date": [45000, 45001, 45002, 45003],
        }
    )
    table = convert_frame_to_table(frame)
    assert " ".join(column.kind for column in table.columns) == "category number code category date number"
    assert list(table.cells.to_pylist()[0].values()) == ["1", 1, "98178", "1", "2024-01-01", 45000]
    assert convert_frame_to_cells(np.array([[1, np.nan]])).to_pylist() == [{"x0": 1, "x1": None}]
    with raises_code("invalid_cell", TableError):
        convert_frame_to_table(np.array([[np.inf]]))


@pytest.mark.parametrize(
    "X",
    [
        [["a\ud800"]],
        np.array([["a\ud800"]]),
        pd.DataFrame([[1]], columns=pd.Index(["a\ud800"], dtype=object)),
        pd.DataFrame({"a": pd.Series(["a\ud800"], dtype="string[python]")}),
    ],
    ids=["list", "array", "column name", "string dtype"],
)
def test_convert_frame_to_cells_rejects_lone_surrogate(X):
    with raises_code("invalid_unicode", CellError):
        convert_frame_to_cells(X)


# The row count, and the kinds of the columns that are not numbers.
PUBLIC_TABLES = {
    "paper/airfoil.csv": (1503, ""),
    "paper/toyota.csv": (6738, "category category category"),
    "paper/business.csv.zip": (93487, "date category code code time category duration category time category"),
    "tables/king-county.csv": (21613, "code date code"),
    "tables/bike-hourly.csv": (17379, "date"),
    "tables/california.csv": (20640, "category"),
    "tables/concrete.csv": (1030, ""),
    "tables/energy.xlsx": (768, ""),
    "tables/insurance.csv": (1338, "category boolean category"),
    "curves/fri_c0_1000_5.tsv.gz": (1000, ""),
}


@pytest.mark.parametrize("relative_path", PUBLIC_TABLES)
def test_public_table_has_expected_kinds(data, relative_path):
    table = load_table(data / relative_path)
    kinds = " ".join(column.kind for column in table.columns if column.kind != "number")
    assert (len(table), kinds) == PUBLIC_TABLES[relative_path]


def test_paper_tables_have_expected_values(data):
    with pytest.warns(DeltaModelsWarning, match="invalid_cells"):
        fares = read_table(data / "paper/economy.csv.zip")
    assert (fares["date"].min(), fares["date"].max()) == (pd.Timestamp("2022-02-11"), pd.Timestamp("2022-03-31"))
    assert fares["price"].max() > 40_000
    assert fares["time_taken"].isna().sum() == 4
    assert load_table(data / "paper/student-mat.csv").get_column("G1").kind == "number"


def test_possible_serial_dates_stay_numbers_with_note(load_column):
    serial_dates = ["45322", "45000"]
    [note] = load_column(serial_dates, "created_at").notes
    assert (note.code, '--kind "created_at=date"' in note) == ("possible_serial_dates", True)
    assert load_column(serial_dates, "created_at", column_kind={"created_at": "date"}).get_column("created_at").serial
    assert not load_column(serial_dates, "mileage").notes + load_column(["3", "4"], "day").notes
