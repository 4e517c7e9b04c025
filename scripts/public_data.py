"""The public tables listed in docs/benchmarks.md: their paths, targets and loaders."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
import pandas as pd

from deltamodels.tables.columns import Column
from deltamodels.tables.loading import load_table
from deltamodels.tables.table import Table


class PublicTable(NamedTuple):
    """A table's path relative to the data directory, its target, and the columns that are not features."""

    path: str
    target: str
    ignored_columns: tuple[str, ...] = ()


REGRESSION_TABLES = {
    "airfoil": PublicTable("paper/airfoil.csv", "SSPL"),
    "toyota": PublicTable("paper/toyota.csv", "price"),
    "vauxhall": PublicTable("paper/vauxhall.csv", "price"),
    "student-mat": PublicTable("paper/student-mat.csv", "G3"),
    "student-por": PublicTable("paper/student-por.csv", "G3"),
    "economy": PublicTable("paper/economy.csv.zip", "price", ("ch_code", "num_code")),
    "business": PublicTable("paper/business.csv.zip", "price", ("ch_code", "num_code")),
    "california": PublicTable("tables/california.csv", "median_house_value"),
    "king-county": PublicTable("tables/king-county.csv", "price", ("id",)),
    "bike-hourly": PublicTable("tables/bike-hourly.csv", "cnt", ("instant", "casual", "registered")),
    "concrete": PublicTable("tables/concrete.csv", "Concrete compressive strength(MPa, megapascals)"),
    "power": PublicTable("tables/power.csv", "PE"),
    "kin8nm": PublicTable("tables/kin8nm.csv", "y"),
    "energy": PublicTable("tables/energy.xlsx", "Y1", ("Y2",)),
    "insurance": PublicTable("tables/insurance.csv", "charges"),
    "abalone": PublicTable("tables/abalone.csv", "Class_number_of_rings"),
    "flights": PublicTable("tables/flights.csv.zip", "price", ("Unnamed: 0",)),
}
PAPER_FLIGHT_TABLES = ("economy", "business")
FLIGHT_SAMPLE_SIZE = 15_000

data_option = click.option(
    "--data",
    "data_directory",
    envvar="DELTAMODELS_DATA",
    required=True,
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="The directory of public tables. Default: $DELTAMODELS_DATA.",
)


def load_paper_flights(path: Path, *, authors_dates: bool = False) -> pd.DataFrame:
    """Load the flights at `path` as the paper does: no flight codes, and numeric dates, times and stop counts.

    With `authors_dates`, parse dates month first where possible and encode them as 100 × month + day, as its code does.
    """
    table = load_table(path)
    numeric_columns = ("date", "dep_time", "time_taken", "arr_time", "price")
    frame = pd.DataFrame({name: table.parse_column(name).values for name in numeric_columns}).astype("Int64")
    stops = table.parse_column("stop")
    stop_counts = np.array([0 if key.startswith("non") else int(key[0]) for key in stops.keys])
    frame["stop"] = stop_counts[stops.values.astype(int)]
    if authors_dates:
        dates = pd.to_datetime(frame["date"], unit="D").dt
        frame["date"] = np.where(dates.day <= 12, 100 * dates.day + dates.month, 100 * dates.month + dates.day)
    return frame.rename(columns={"date": "day"}).join(table.cells.select(["airline", "from", "to"]).to_pandas())


@cache
def load_dataset(data_directory: Path, table_name: str) -> tuple[pd.DataFrame, np.ndarray]:
    """Return the features and the target of `table_name` as numbers and strings, with dates as day counts."""
    path, target, ignored_columns = REGRESSION_TABLES[table_name]
    if table_name in PAPER_FLIGHT_TABLES:
        frame = load_paper_flights(data_directory / path).sample(FLIGHT_SAMPLE_SIZE, random_state=1)
        frame = frame.astype(dict.fromkeys(frame.select_dtypes("number"), float))
    else:
        table = load_table(data_directory / path)
        frame = pd.DataFrame({column.name: _convert_column(table, column) for column in table.columns})
        frame = frame.drop(columns=list(ignored_columns))
    return frame.drop(columns=target), frame[target].to_numpy(float)


def _convert_column(table: Table, column: Column) -> np.ndarray:
    parsed = table.parse_column(column.name)
    if not column.is_label:
        return parsed.values
    labels = np.array(parsed.labels)[parsed.values.astype(int)]
    # All-digit labels, such as zip codes, become numbers, as they do in pandas.
    return labels.astype(float) if all(map(str.isdigit, parsed.labels)) else labels
