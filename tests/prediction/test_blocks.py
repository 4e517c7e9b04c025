"""Python predictions and retentions that are split into blocks."""

import tracemalloc

import pytest

from deltamodels.datasets import make_synthetic_cars
from deltamodels.errors import QueryError
from deltamodels.prediction import blocks, explanation, shapley
from tests.support.errors import raises_code


@pytest.fixture
def cars(monkeypatch):
    """25 rows, in blocks of 10."""
    monkeypatch.setattr(blocks, "MAX_BLOCK_QUERIES", 10)
    return make_synthetic_cars(25, 7)


def test_predict_memory_does_not_grow_with_sources(model):
    frame = make_synthetic_cars(12_000).drop(columns="price")
    tracemalloc.start()
    try:
        model.predict(frame, nte=200)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 80e6  # The sources of all rows would take 240 MB.


@pytest.mark.parametrize("method_name", ["predict", "explain", "retain"])
def test_row_errors_of_all_blocks_are_merged(model, cars, method_name):
    cars.loc[[3, 24], "year"] = 20170

    with pytest.raises(QueryError) as caught:
        getattr(model, method_name)(cars)

    assert [(error.query, error.code) for error in caught.value.row_errors] == [
        (3, "far_out_of_range"),
        (24, "far_out_of_range"),
    ]
    assert model.revision == 0


def test_retain_numbers_equal_rows_across_blocks(model, cars):
    assert len(set(model.retain(cars.iloc[[0] * 25], confirm=True))) == 25


def test_evaluation_limit_applies_to_all_blocks_together(model, cars, monkeypatch):
    monkeypatch.setattr(shapley, "MAX_EVALUATED_CELLS", 16 * 10 * 64)  # 10 pairs that differ in all 6 columns.
    model.explain(cars[:10], nte=1, explain="features")
    with raises_code("explanation_too_large"):
        model.explain(cars.iloc[list(range(25)) * 30], nte=1, explain="features")


def test_text_limit_applies_to_the_sources_of_each_query(model, cars, monkeypatch):
    monkeypatch.setattr(explanation, "MAX_QUERY_TEXT_BYTES", 1000)  # A case has about 100 bytes.
    model.explain(cars, nte=5)
    with raises_code("reply_too_large"):
        model.explain(cars, nte=20)
