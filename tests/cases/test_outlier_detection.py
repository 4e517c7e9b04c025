"""Which target values are outliers."""

import numpy as np
import pytest

from deltamodels.cases.outlier_detection import detect_outliers
from deltamodels.datasets import make_synthetic_cars
from deltamodels.tables.loading import load_table
from deltamodels.training.dataset import TrainingSet
from tests.support.training_sets import build_training_set

RNG = np.random.default_rng(0)
NORMAL, NOISE, SIZES = RNG.normal(size=(2, 1000)), RNG.normal(size=1000), RNG.uniform(1, 2, 1000)
ROWS = np.arange(1000)
TABLES_WITHOUT_OUTLIERS = {
    "rare category": {"size": SIZES, "yacht": ROWS < 4, "y": SIZES * np.where(ROWS < 4, 1e4, 1)},
    "proportional to an extreme feature": {"size": np.r_[150, SIZES[1:]], "y": np.r_[150, SIZES[1:]] * (9 + NOISE / 2)},
    "extreme feature only": {"size": np.r_[1e12, SIZES[1:]], "y": SIZES},
    "exponential": {"x": NORMAL[0], "y": np.exp(3 * NORMAL[0] + NOISE / 5)},
    "lognormal noise": {"x": NORMAL[0], "y": np.exp(1.5 * NOISE)},
    "crosses zero": {"a": NORMAL[0], "b": NORMAL[1], "y": NORMAL[0] * NORMAL[1]},
    "approaches zero": {"x": SIZES, "y": SIZES - 1},
    "zero-inflated": {"x": ROWS, "y": np.where(ROWS % 70, 0, 5 + ROWS * 10 / 7)},
    "frequent large values": {"x": SIZES, "y": np.where(ROWS % 25, SIZES, 100 * SIZES)},
}


def find_outlier_rows(dataset, values=None):
    mask = detect_outliers(dataset.schema, dataset.parsed, dataset.values if values is None else values)
    return np.flatnonzero(mask).tolist()


def scale_values(dataset, rows, factor):
    return dataset.values * np.where(np.isin(np.arange(len(dataset)), rows), factor, 1)


@pytest.mark.parametrize("row_count", [30, 1000])
@pytest.mark.parametrize(("quantile", "factor"), [(0, 100), (0.5, 100), (1, 100), (0.5, -100), (1, 0.01)])
def test_detects_scaled_price(tmp_path, row_count, quantile, factor):
    dataset = build_training_set(tmp_path, make_synthetic_cars(row_count), "price")
    row = np.argsort(dataset.values)[int(quantile * (row_count - 1))]

    assert find_outlier_rows(dataset) == []
    assert find_outlier_rows(dataset, scale_values(dataset, row, factor)) == [row]


def test_detects_scaled_values_within_the_target_range(tmp_path):
    dataset = build_training_set(tmp_path, {"x": NORMAL[0], "y": np.exp(2 * NORMAL[0] + NOISE / 5)})
    rows = np.sort(np.argsort(dataset.values)[300:500:20])
    values = scale_values(dataset, rows, 100)

    assert values.max() == dataset.values.max()
    assert find_outlier_rows(dataset, values) == rows.tolist()


def test_detects_scaled_value_in_wide_table(tmp_path):
    columns = {f"x{index}": cells for index, cells in enumerate(np.random.default_rng(1).normal(size=(300, 60)))}
    dataset = build_training_set(tmp_path, columns | {"y": 10 + columns["x0"]})

    assert find_outlier_rows(dataset, scale_values(dataset, 5, 100)) == [5]


@pytest.mark.parametrize("name", TABLES_WITHOUT_OUTLIERS)
def test_explained_or_usual_values_are_not_outliers(tmp_path, name):
    assert find_outlier_rows(build_training_set(tmp_path, TABLES_WITHOUT_OUTLIERS[name])) == []


@pytest.mark.parametrize("hidden_names", [("yacht",), ("yacht", "size")])
def test_outliers_do_not_depend_on_hidden_cells(tmp_path, hidden_names):
    results = []
    for is_yacht in (ROWS < 4, ROWS >= 996):
        columns = TABLES_WITHOUT_OUTLIERS["rare category"] | {"yacht": is_yacht}
        dataset = build_training_set(tmp_path, columns, hide=hidden_names)
        results.append(sorted(dataset.values[find_outlier_rows(dataset)]))

    assert results[0] == results[1]


@pytest.mark.parametrize(
    ("path", "target"),
    [
        ("paper/toyota.csv", "price"),
        ("listings/laptops.csv.gz", "Price"),
        ("listings/melbourne.csv.gz", "Price"),
    ],
)
def test_detects_only_scaled_prices_in_public_table(data, path, target):
    dataset = TrainingSet(load_table(data / path, target=target))
    rows = np.sort(np.argsort(dataset.values)[np.linspace(0, len(dataset) - 1, 9).astype(int)])

    assert find_outlier_rows(dataset) == []
    assert find_outlier_rows(dataset, scale_values(dataset, rows, 100)) == rows.tolist()
