"""Measure training on large tables: a million rows, all flights against CatBoost, and growth with the row count."""

import resource
import time
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click
import pandas as pd

from deltamodels import read_table
from deltamodels.datasets import make_synthetic_cars
from deltamodels.storage.filesystem import Home
from deltamodels.training.options import TrainOptions
from deltamodels.training.pipeline import train_version
from scripts.benchmarks.accuracy import Trial
from scripts.benchmarks.timing import describe_hardware, format_duration, format_number, format_table, time_call
from scripts.public_data import REGRESSION_TABLES, data_option
from tests.support.processes import run_cli

CAR_COUNT = 1_000_000
PARTS = ("million", "flights", "cars_growth", "flights_growth")
MIN_TRAINING_OPTIONS: dict[str, dict] = {
    "twin": {"effort": 0.01},
    "difference_context": {"epochs": 1, "ntr": 3, "nte": 5},
}
"""The default step count grows slowly with the row count, which can mask the growth of all other stages."""


def _measure_cpu_seconds(table_path: Path, method: str, overrides: dict[str, Any]) -> float:
    with TemporaryDirectory() as home:
        options = TrainOptions(target="price", methods=(method,), **overrides)
        return time_call(lambda: train_version(Home(Path(home)), "model", table_path, options), time.process_time)


def _benchmark_growth(frame: pd.DataFrame, divisors: tuple[int, ...]) -> str:
    """Time file to published version on `len(frame) // divisor` rows, after a warm-up on the smallest sample."""
    row_counts, rows = [len(frame) // divisor for divisor in divisors], []
    with TemporaryDirectory() as directory:
        paths = [Path(directory, f"{row_count}.csv") for row_count in row_counts]
        for row_count, path in zip(row_counts, paths, strict=True):
            frame.sample(row_count, random_state=1).to_csv(path, index=False)
        for method, min_options in MIN_TRAINING_OPTIONS.items():
            _measure_cpu_seconds(paths[0], method, min_options)
            for label, overrides in ((method, {}), (f"{method}, minimal training", min_options)):
                durations = [_measure_cpu_seconds(path, method, overrides) for path in paths]
                max_growth = max(larger / smaller for smaller, larger in pairwise(durations))
                rows.append([label, *map(format_number, durations), f"{max_growth:.1f}×"])
                click.echo(" ".join(rows[-1]), err=True)
    return format_table(["CPU seconds", *(f"{row_count:,} rows" for row_count in row_counts), "largest growth"], rows)


def _benchmark_flights(data_directory: Path) -> str:
    """Compare `twin` and CatBoost with their defaults on the same 80% of the rows."""
    results = {name: Trial(data_directory, "flights", 1).measure_accuracy(name) for name in ("twin", "catboost")}
    rows = [
        [name, format_number(result["rmse"]), format_number(result["cpu_seconds"])] for name, result in results.items()
    ]
    return format_table(["all flights", "test RMSE", "CPU seconds"], rows)


def _benchmark_train_command() -> str:
    """Run `deltamodels train` with its defaults, which fit all four methods."""
    with TemporaryDirectory() as directory:
        table_path, home = Path(directory, "cars.csv"), Path(directory, "home")
        make_synthetic_cars(CAR_COUNT).to_csv(table_path, index=False)
        seconds = time_call(lambda: run_cli("train", table_path, "--target", "price", "--home", home))
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    durations = map(format_duration, (seconds, usage.ru_utime + usage.ru_stime))
    row = [f"{CAR_COUNT:,}", *durations, f"{usage.ru_maxrss / 1e6:.1f} GB"]
    return format_table(["rows", "elapsed", "CPU", "peak memory"], [row], label_count=0)


@click.command(help=__doc__)
@data_option
@click.option("--part", "parts", type=click.Choice(PARTS), multiple=True, default=PARTS, help="Default: all.")
def main(data_directory: Path, parts: tuple[str, ...]) -> None:
    click.echo(describe_hardware())
    if "million" in parts:  # First, because RUSAGE_CHILDREN accumulates over all child processes.
        click.echo(f"\n{_benchmark_train_command()}")
    if "flights" in parts:
        click.echo(f"\n{_benchmark_flights(data_directory)}")
    if "cars_growth" in parts:
        click.echo(f"\n{_benchmark_growth(make_synthetic_cars(CAR_COUNT), (100, 10, 1))}")
    if "flights_growth" in parts:
        click.echo(f"\n{_benchmark_growth(read_table(data_directory / REGRESSION_TABLES['flights'].path), (10, 1))}")
