"""Parsing, cleaning and formatting of single values."""

import json
import subprocess
import sys
from dataclasses import asdict
from datetime import date, datetime, timedelta

import numpy as np
import pytest

from deltamodels.errors import CellError
from deltamodels.tables.columns import Column, normalize_key
from tests.support.errors import raises_code

NUMBER, COMMA_NUMBER = Column("x", "number"), Column("x", "number", decimal=",")
DATE, DAY_FIRST = Column("x", "date"), Column("x", "date", first="day")
TIME, DURATION, BOOLEAN = Column("x", "time"), Column("x", "duration"), Column("x", "boolean")
CATEGORY, ZIP_CODE = Column("x", "category"), Column("x", "code", width=5)
FEBRUARY_11 = (date(2022, 2, 11) - date(1970, 1, 1)).days


@pytest.mark.parametrize(
    ("column", "expected", "spellings"),
    [
        (NUMBER, 5953, [5953, 5953.0, np.int64(5953), " 5953 ", "5,953", "5 953", "5'953", "5.953e3", "£5,953"]),
        (NUMBER, 114434, ["1,14,434", "114,434.0", "\uff11\uff11\uff14\uff14\uff13\uff14"]),
        (NUMBER, -12.5, ["-12.5", "−12.5", "(12.5)", "12.5-", "-$12.50", "$-12.5"]),
        (COMMA_NUMBER, 1234.5, [1234.5, "1234,5", "1.234,5", "1\u00a0234,5", "1\u202f234,50 €", "1234.5", "1.2345e3"]),
        (COMMA_NUMBER, 1234, ["1.234"]),
        (COMMA_NUMBER, 1.234, [1.234, "1,234", "1.234e0"]),
        (Column("x", "number", unit="%"), 12, ["12%", "12 %", 12]),
        (Column("weight (kg)", "number"), 5, ["5 kg", "5kg"]),
        (NUMBER, None, [None, "", " ", "NA", "n/a", "NaN", "null", "None", "-", "?", "#N/A"]),
        (BOOLEAN, 1, [True, 1, "TRUE", "Yes", "y", "1"]),
        (DATE, FEBRUARY_11, ["2022-02-11", "2022/2/11", "11 Feb 2022", "February 11th, 2022", "11-Feb-22", 20220211]),
        (DATE, FEBRUARY_11, ["20220211T000000", "2022-02-11T05:30:00+05:30", "Fri, 11 Feb 2022 00:00:00 GMT"]),
        (DAY_FIRST, FEBRUARY_11, ["11-02-2022", "11.2.2022", "11/02/22", "2022-02-11", date(2022, 2, 11)]),
        (DAY_FIRST, FEBRUARY_11 + 0.75, ["11/02/2022 6:00 PM", "2022-02-11 18:00Z", datetime(2022, 2, 11, 18)]),
        (TIME, 18 * 60 + 55, ["18:55", "6:55 pm", "18:55:00"]),
        (TIME, 0, ["12 AM", "0:00"]),
        (DURATION, 130, ["02h 10m", "2:10", "PT2H10M", "2 hours, 10 minutes", "130 min", timedelta(minutes=130)]),
        (DURATION, 1.5, ["1:30.0", "90s"]),
        (Column("x", "number", unit="beds"), 1, ["1 Bed"]),
        (NUMBER, 0, ["$ -"]),
        (DURATION, 26 * 60, ["26:00", "1 day, 2:00:00", "1d 2h", "P1DT2H"]),
        (CATEGORY, "citroën c3", ["Citroën C3", " CITROE\u0308N\u00a0 c3\n", "Citroën \uff23\uff13"]),
        (CATEGORY, "na", ["NA"]),
        (CATEGORY, "acme ltd", ["Acme Ltd."]),
        (CATEGORY, "none", ["None"]),
        (ZIP_CODE, "98178", [98178, 98178.0, "98178", "98178.0", "98,178"]),
        (ZIP_CODE, "02134", [2134, '="02134"', "02134", "2134"]),
    ],
)
def test_parse_gives_same_value_for_raw_and_cleaned_spellings(column, expected, spellings):
    for spelling in spellings:
        assert column.parse(spelling) == expected, spelling
        assert column.parse(column.clean_cell(spelling)) == expected, spelling


@pytest.mark.parametrize(
    ("column", "value", "named_values"),
    [
        (NUMBER, "about 5", ['"about 5"']),
        (NUMBER, "1,5", ['"1,5"', '"."']),
        (NUMBER, "12,34,5", ['"12,34,5"']),
        (NUMBER, "1_000", ['"1_000"']),
        (NUMBER, "10²", ['"10²"']),
        (NUMBER, "inf", ['"inf"']),
        (NUMBER, "12%", ['"12%"', '"%"']),
        (Column("x", "number", unit="£"), "$5", ['"$"', '"£"']),
        (NUMBER, True, ['"true"']),
        (NUMBER, [1], ["list"]),
        (NUMBER, float("nan"), ["nan"]),
        (NUMBER, float("inf"), ["inf"]),
        pytest.param(NUMBER, 10**400, ["1e+300"], id="overflow"),
        (DATE, "01/02/2024", ['"01/02/2024"', "day-first", "month-first"]),
        (DAY_FIRST, "02/13/2024", ['"02/13/2024"', "day-first"]),
        (DATE, "2023-02-29", ['"2023-02-29"']),
        (TIME, "25:00", ['"25:00"']),
        (DURATION, "1.03h m", ['"1.03h m"']),
        (DURATION, 5, ['"5"']),
        (CATEGORY, {"a": 1}, ["object"]),
    ],
)
def test_parse_rejects_invalid_value_and_names_it(column, value, named_values):
    with raises_code("invalid_cell", CellError) as raised:
        column.parse(value)
    assert all(named_value in str(raised.value) for named_value in named_values)


def test_parse_rejects_lone_surrogate():
    with raises_code("invalid_unicode", CellError):
        CATEGORY.parse("a\ud800")


def test_clean_cell_preserves_spelling():
    assert repr(NUMBER.clean_cell("5,953")) == "5953"
    assert CATEGORY.clean_cell("  Land \n Cruiser ") == "Land Cruiser"
    assert DAY_FIRST.clean_cell("11-02-2022") == "11-02-2022"


def test_format_number_inverts_parse():
    assert DATE.format_number(FEBRUARY_11) == "2022-02-11"
    assert TIME.format_number(1135) == "18:55"
    assert DURATION.format_number(130) == "2h 10m"


def test_column_round_trips_through_json():
    column = Column("Preis", "number", "hidden", decimal=",", unit="€")
    assert Column(**json.loads(json.dumps(asdict(column)))) == column


def test_normalize_key_ignores_case_whitespace_and_unicode_form():
    assert normalize_key("\ufeffGRO\u0308SSE  (m²)") == normalize_key("Größe (m2)")


def test_table_modules_import_pyarrow_and_pandas_only_where_needed():
    script = (
        "import sys, deltamodels.tables.columns, deltamodels.tables.options\n"
        "assert not {'pyarrow', 'pandas'} & set(sys.modules)\n"
        "import deltamodels.tables.loading\n"
        "assert 'pandas' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
