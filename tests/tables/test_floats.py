"""float16 and float32 values keep their shortest decimal, from every source."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from deltamodels import read_table
from deltamodels.datasets import make_synthetic_cars
from deltamodels.storage.filesystem import Home
from deltamodels.tables.columns import Column
from deltamodels.tables.floats import widen_floats
from deltamodels.tables.loading import convert_frame_to_cells
from deltamodels.training.options import VersionOptions
from deltamodels.training.pipeline import train_version


@pytest.mark.parametrize(
    "values",
    [
        np.arange(1 << 16, dtype=np.uint16).view(np.float16),
        np.random.default_rng(0).integers(1 << 32, size=100_000, dtype=np.uint32).view(np.float32),
        (2.0 ** np.arange(-149, 128)).astype(np.float32),
        (10.0 ** np.arange(-45, 39)).astype(np.float32),
    ],
)
def test_widen_floats_matches_shortest_text(values):
    np.testing.assert_array_equal(widen_floats(values), values.astype(str).astype(np.float64))


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize(
    "convert",
    [
        np.asarray,
        list,
        lambda matrix: [list(row) for row in matrix],
        lambda matrix: np.array([[row[0], "text"] for row in matrix], object),
        pd.DataFrame,
        lambda matrix: pd.DataFrame(matrix).convert_dtypes() if matrix.dtype == np.float32 else pd.DataFrame(matrix),
        lambda matrix: pl.DataFrame({"x": matrix[:, 0]}),
        lambda matrix: pa.table({"x": matrix[:, 0]}),
    ],
)
def test_convert_frame_to_cells_keeps_shortest_decimal(convert, dtype):
    assert convert_frame_to_cells(convert(np.array([[1.8], [np.nan], [-0.1]], dtype)))[0].to_pylist() == [
        1.8,
        None,
        -0.1,
    ]


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_parquet_and_scalars_keep_shortest_decimal(tmp_path, dtype):
    pd.DataFrame({"engine": np.array([1.8, 1.2], dtype)}).to_parquet(tmp_path / "table")
    assert read_table(tmp_path / "table").engine.tolist() == [1.8, 1.2]
    assert [Column("engine", kind).parse(dtype(1.8)) for kind in ("number", "category")] == [1.8, "1.8"]


def test_retrain_on_narrow_floats_keeps_ids_and_edits_of_cast_values(tmp_path):
    cars = make_synthetic_cars(9).assign(engine=np.float16([1.8] * 9), mileage=np.float32(np.arange(9) + 0.1))
    home, options = Home(tmp_path / "home"), VersionOptions(target="price", methods=["base"], epochs=1)
    cars.astype({"engine": float, "mileage": float}).to_parquet(tmp_path / "cast")  # as format 1 stored them
    cars.to_parquet(tmp_path / "narrow")
    first_version = train_version(home, "cars", tmp_path / "cast", options)
    forgotten_id, corrected_id, *other_ids = [case["id"] for case in first_version.cases()]
    first_version.forget(forgotten_id)
    first_version.correct(corrected_id, value=12_345, confirm=True)

    model = train_version(home, "cars", tmp_path / "narrow", options)

    assert model.manifest.waiting_codes == []
    assert [case["id"] for case in model.cases(where={"engine": 1.8})] == [corrected_id, *other_ids]
    assert model.case(corrected_id)["value"] == 12_345
