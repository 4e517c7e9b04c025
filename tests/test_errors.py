import copy
import pickle

import pytest

from deltamodels.errors import Diagnostic, QueryError, RowError, TableError, check_format_version, check_unicode
from tests.support.errors import raises_code


def test_query_error_has_code_of_first_row():
    error = QueryError([RowError(3, "a", "Invalid.", "invalid_cell"), RowError(1, "b", "Absent.", "missing_column")])

    assert error.code == "missing_column"
    assert [row_error.query for row_error in error.row_errors] == [1, 3]


@pytest.mark.parametrize(
    "original",
    [
        TableError("Empty.", code="empty_table"),
        QueryError([RowError(0, "a", "Invalid.", "invalid_cell")]),
        Diagnostic("Skipped.", code="rows_skipped"),
    ],
)
def test_code_survives_transfer_between_processes(original):
    for restored in (pickle.loads(pickle.dumps(original)), copy.deepcopy(original)):
        assert (type(restored), str(restored), restored.code) == (type(original), str(original), original.code)


def test_check_unicode_rejects_only_surrogates():
    assert check_unicode("Südost 🚗") == "Südost 🚗"
    with raises_code("invalid_unicode"):
        check_unicode("a\ud800")


def test_check_format_version_rejects_only_newer_versions():
    check_format_version("state.json", 1, 2)
    check_format_version("state.json", 2, 2)
    with raises_code("unsupported_format_version"):
        check_format_version("state.json", 3, 2)
