"""Compare `read_table` with pandas on large files: several CSV dialects, JSON Lines and Parquet."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import numpy as np
import pandas as pd

from deltamodels import read_table
from deltamodels.datasets import make_synthetic_cars
from scripts.benchmarks.timing import describe_hardware, format_duration, format_number, format_table, measure_call

type FileOperation = Callable[[Path], object]


def _iter_formats(row_count: int) -> Iterator[tuple[str, FileOperation, FileOperation]]:
    """Yield each format's name, its writer, and a pandas reader that is configured to return the same columns."""
    rng, cars = np.random.default_rng(0), make_synthetic_cars(row_count)
    timestamps = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(10**8, size=row_count), "s")
    dated_cars = cars.assign(id=rng.permutation(row_count) + 10**9, sold=timestamps)
    decimals = pd.DataFrame(rng.normal(size=(row_count, 10)).round(6)).add_prefix("x")
    csv_formats: list[tuple[str, pd.DataFrame, dict]] = [
        ("4 numbers, 3 categories", cars, {}),
        ("10 decimals", decimals, {}),
        ("with ids and ISO timestamps", dated_cars, {}),
        ("with day-first timestamps", dated_cars, {"date_format": "%d/%m/%Y %H:%M:%S"}),
        ("semicolons and decimal commas", cars, {"sep": ";", "decimal": ","}),
    ]
    for name, frame, dialect in csv_formats:
        read_csv = partial(pd.read_csv, parse_dates=["sold"] if "sold" in frame else None, **dialect)
        yield name, partial(frame.to_csv, index=False, **dialect), read_csv
    ragged_csv = cars.to_csv(index=False).replace("\nCoupe,2012", "\nCoupe,red,2012")
    yield "some ragged rows", lambda path: path.write_text(ragged_csv), partial(pd.read_csv, on_bad_lines="skip")
    yield "JSON Lines", partial(cars.to_json, orient="records", lines=True), partial(pd.read_json, lines=True)
    yield "Parquet", cars.to_parquet, pd.read_parquet


@click.command(help=__doc__)
@click.option("--rows", "row_count", default=1_000_000, show_default=True)
def main(row_count: int) -> None:
    rows = []
    with TemporaryDirectory() as directory:
        path = Path(directory, "table")
        for name, write_file, read_with_pandas in _iter_formats(row_count):
            write_file(path)
            peer_seconds = measure_call(partial(read_with_pandas, path), budget_seconds=1)
            seconds = measure_call(partial(read_table, path), budget_seconds=1)
            megabytes, ratio = format_number(path.stat().st_size / 1e6), format_number(seconds / peer_seconds)
            rows.append([name, megabytes, format_duration(peer_seconds), format_duration(seconds), ratio])
    click.echo(format_table(["file", "MB", "pandas", "`read_table`", "ratio"], rows))
    click.echo(f"\n{describe_hardware()}, pandas {pd.__version__}.")
