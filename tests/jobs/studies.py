"""Small study specs and their table. Only NETWORK_SPEC requires TensorFlow."""

import csv
from io import StringIO

from deltamodels.datasets import make_synthetic_cars

KNN_SPEC = {"kind": "factorial", "target": "price", "methods": ["knn"], "test_size": [0.2, 0.5], "nte": [1, 3]}
LONG_SPEC = KNN_SPEC | {"seeds": {"min": 1, "max": 150}}
NETWORK_SPEC = KNN_SPEC | {"methods": ["base", "difference"], "hidden": [[8]], "epochs": [1, 3], "ntr": [2]}


def make_cars_csv(seed=0):
    """Return 200 synthetic cars for `seed` as CSV bytes."""
    return make_synthetic_cars(200, seed).to_csv(index=False).encode()


def parse_cells(text):
    """Return the rows of the results.csv `text`, without the timing columns."""
    rows = csv.DictReader(StringIO(text))
    return [{name: value for name, value in row.items() if "seconds" not in name} for row in rows]


def read_cells(output_directory):
    """Return the rows of results.csv in `output_directory`, without the timing columns."""
    return parse_cells((output_directory / "results.csv").read_text())
