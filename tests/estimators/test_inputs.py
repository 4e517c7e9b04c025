"""Narrow floats, Polars frames, empty columns and data loss warnings in the Python API."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest

from deltamodels import DeltaModelsWarning, DifferenceRegressor, learning_curves, read_table
from deltamodels.datasets import EXAMPLE_CAR

ENGINES, PRICES = np.float32([1.2, 1.8] * 15), np.float32([0.1, 0.7] * 15)


def fit_estimator(X, y=PRICES):
    return DifferenceRegressor(epochs=1, ntr=1, nte=1).fit(X, y)


def get_warning_codes(record):
    return [warning.message.code for warning in record]


@pytest.mark.parametrize("X", [pd.DataFrame({"x0": ENGINES}), ENGINES[:, None], list(ENGINES[:, None])])
def test_float32_features_and_targets_match_their_decimals(X):
    estimator = fit_estimator(X)
    query = [{"x0": np.float32(1.8)}] if isinstance(X, pd.DataFrame) else [[1.8]]
    [prediction] = estimator.explain(query, where={"x0": 1.8})
    assert "out_of_range" not in prediction["warning_codes"]
    assert [(source["features"], source["value"]) for source in prediction["sources"]] == [({"x0": 1.8}, 0.7)]


def test_case_edits_keep_decimals_of_float32(model):
    car = EXAMPLE_CAR | {"engine": np.float32(1.8)}
    model.retain([car], np.float32([15_000.1]), ids="array", confirm=True)
    model.retain(car | {"price": np.float32(15_000.1)}, ids="scalar", confirm=True)
    model.retain(EXAMPLE_CAR, 15_000, ids="corrected", confirm=True)
    model.correct("corrected", {"engine": np.float32(1.8)}, np.float32(15_000.1), confirm=True)
    for case in map(model.case, ["array", "scalar", "corrected"]):
        assert (case["features"]["engine"], case["value"]) == (1.8, 15_000.1)


@pytest.mark.parametrize("dtype", [pl.Categorical, pl.Enum(["1", "2", "unused"])])
def test_polars_categories_match_pandas(dtype, tmp_path):
    labels = ["1", "2", None] * 10
    frame = pl.DataFrame({"trim": pl.Series(labels, dtype=dtype), "engine": ENGINES})
    expected_frame = pd.DataFrame({"trim": pd.Categorical(labels), "engine": ENGINES})
    assert fit_estimator(frame, pl.Series(PRICES)).explain(frame) == fit_estimator(expected_frame).explain(
        expected_frame
    )
    frame.write_parquet(tmp_path / "table")
    assert read_table(tmp_path / "table", kind={"trim": "category"}).trim.fillna("").tolist() == ["1", "2", ""] * 10


@pytest.mark.parametrize("convert", [lambda frame: frame, pd.DataFrame.to_numpy])
def test_column_that_was_empty_in_fit_accepts_text(convert):
    frame = pd.DataFrame({"engine": [1.2, 1.8] * 15, "remark": np.nan})
    estimator = fit_estimator(convert(frame))
    actual = estimator.predict(convert(frame.assign(remark="new tyres")))
    np.testing.assert_array_equal(actual, estimator.predict(convert(frame)))


def test_read_table_warns_about_skipped_rows_and_invalid_cells(tmp_path):
    path = tmp_path / "table.csv"
    path.write_text("Title\narea,price\n" + "50,100\n" * 30 + "1,2,3\nlarge,100\n60,\n")
    with pytest.warns(DeltaModelsWarning) as record:
        read_table(path, target="price")
    assert get_warning_codes(record) == ["rows_skipped", "invalid_cells", "rows_without_target"]
    assert {warning.filename for warning in record} == {__file__}
    assert pickle.loads(pickle.dumps(record[0].message)).code == "rows_skipped"


def test_fit_and_learning_curves_warn_about_data_loss():
    frame = pd.DataFrame({"area": [*map(str, range(29)), "large"]})
    with pytest.warns(DeltaModelsWarning) as record:
        fit_estimator(frame)
    assert get_warning_codes(record) == ["invalid_cells"]
    with pytest.warns(DeltaModelsWarning) as record:
        learning_curves(frame.assign(price=[np.nan, *range(29)]), target="price", learners="constant")
    assert get_warning_codes(record) == ["invalid_cells", "rows_without_target"]
