"""A test table is parsed with the kinds and parse rules of the training table."""

import re

import pytest

from deltamodels.errors import TableError
from deltamodels.tables.loading import load_test_table
from deltamodels.tables.options import DEFAULT_READ_OPTIONS
from tests.support.errors import raises_code

TRAINING_CSV = "Doors,zip,sold,junk,price\n" + "2,02134,13/02/2024,a,1.5\n5more,98178,14/02/2024,b,2.5\n" * 5


@pytest.fixture
def load_test_content(load_content, write_file):
    training_table = load_content(TRAINING_CSV, "price", ignore=("junk",))
    return lambda content: load_test_table(write_file(content, "test"), DEFAULT_READ_OPTIONS, training_table)


def test_load_test_table_applies_training_kinds_and_rules(load_test_content):
    table = load_test_content("price,doors,zip,sold\n3,2,2134,01/02/2024\n,2,2134,01/02/2024\n")

    assert (table.parse_column("Doors").keys, table.parse_column("zip").keys) == (["2"], ["02134"])
    assert table.get_column("sold").format_number(table.parse_column("sold").values[0]) == "2024-02-01"
    assert (table.notes[0].code, table.row_numbers.tolist()) == ("rows_without_target", [2])
    assert re.findall(r"\d+", table.notes[0]) == ["1", "2", "3"]


def test_load_test_table_converts_other_locale(load_test_content):
    table = load_test_content("doors;zip;sold;price\n2;2134;02/13/2024;1.250\n2;2134;02/01/2024;2,5\n")

    assert table.parse_column("price").values.tolist() == [1250, 2.5]
    assert table.get_column("sold").format_number(table.parse_column("sold").values[1]) == "2024-02-01"


@pytest.mark.parametrize(
    ("content", "code"),
    [("doors,zip,price\n2,2134,3\n", "unknown_column"), ("doors,zip,sold,price\n2,2134,soon,3\n", "kind_mismatch")],
)
def test_load_test_table_names_missing_or_mismatched_column(load_test_content, content, code):
    with raises_code(code, TableError) as raised:
        load_test_content(content)
    assert '"sold"' in str(raised.value)
