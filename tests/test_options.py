import pytest

from deltamodels.options import validate_options
from deltamodels.training.options import TrainOptions
from tests.support.errors import raises_code


@pytest.mark.parametrize(
    ("values", "code", "expected_names"),
    [
        ({"epoch": 3}, "unknown_field", ['"epoch"', '"epochs"']),
        ({"split": {"split": "a"}}, "unknown_field", ['"split.split"']),
        ({"ignore": 3}, "invalid_field", ['"ignore"', '"3"', "list"]),
        ({"split": 3}, "invalid_field", ['"split"', '"3"', "object"]),
    ],
)
def test_invalid_option_error_names_field_value_and_json_type(values, code, expected_names):
    with raises_code(code) as exception_info:
        validate_options(TrainOptions, {"target": "y"} | values)

    assert [name for name in expected_names if name not in str(exception_info.value)] == []


def test_column_list_option_accepts_single_name():
    assert validate_options(TrainOptions, {"target": "y", "ignore": "id"}).ignore == ("id",)
