"""The demo's tables, which need no download."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    import pandas as pd


EXAMPLE_CAR = {
    "body": "Estate",
    "year": 2021,
    "mileage": 38000,
    "fuel": "Hybrid",
    "gearbox": "Automatic",
    "engine": 1.8,
}


def make_synthetic_cars(row_count: int = 3000, seed: int = 0) -> pd.DataFrame:
    """Generate `row_count` cars from `seed`. The price decreases with age and mileage, and has 5% noise."""
    import pandas as pd

    rng = np.random.default_rng(seed)
    body, fuel = rng.integers(5, size=row_count), rng.choice(3, row_count, p=[0.5, 0.2, 0.3])
    age = np.minimum(rng.gamma(3, 1.7, row_count).astype(int), 16)
    mileage = np.round((age + 0.5) * rng.lognormal(8.9, 0.4, row_count), -1).astype(int)
    engine = np.round(np.array([1.0, 1.4, 1.8, 2.2, 2.4])[body] + 0.2 * rng.integers(-1, 3, row_count), 1)
    automatic = (fuel == 2) | (rng.random(row_count) < 0.3)
    new_price = (
        np.array([13_000, 19_000, 23_000, 30_000, 35_000])[body] + 2500 * engine + np.array([0, 600, 3000])[fuel]
    )
    residual_fraction = np.exp(-age * np.array([0.09, 0.115, 0.075])[fuel] - mileage / 300_000)
    price = (new_price + 1500 * automatic) * residual_fraction * rng.lognormal(0, 0.05, row_count)
    return pd.DataFrame(
        {
            "body": np.array(["City", "Hatchback", "Estate", "SUV", "Coupe"])[body],
            "year": 2026 - age,
            "mileage": mileage,
            "fuel": np.array(["Petrol", "Diesel", "Hybrid"])[fuel],
            "gearbox": np.where(automatic, "Automatic", "Manual"),
            "engine": engine,
            "price": np.round(price, -1).astype(int),
        }
    )


def load_diabetes_table() -> pd.DataFrame:
    """Return scikit-learn's diabetes table, unscaled, with the target `progression`."""
    from sklearn.datasets import load_diabetes

    frame: pd.DataFrame = load_diabetes(as_frame=True, scaled=False).frame
    return frame.rename(columns={"target": "progression"})


class DemoTable(NamedTuple):
    """A table that `deltamodels demo` trains on."""

    load: Callable[[], pd.DataFrame]
    target: str
    description: str


DEMO_TABLES = {
    "synthetic-cars": DemoTable(make_synthetic_cars, "price", "3,000 generated used cars. The prices are synthetic."),
    "diabetes": DemoTable(
        load_diabetes_table, "progression", "442 patients (Efron, Hastie, Johnstone and Tibshirani, 2004)."
    ),
}
