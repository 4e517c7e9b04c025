"""Measure milliseconds per edit, filter and search at each of the case base SIZES.

All sizes share one small network, since only the case count matters. CPU time excludes waiting for the disk.
"""

import shutil
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import numpy as np

from deltamodels import Model, load_model
from deltamodels.datasets import EXAMPLE_CAR, make_synthetic_cars
from deltamodels.registry.descriptions import BrowseOptions, get_case_page
from deltamodels.storage.filesystem import Home
from deltamodels.training.options import TrainOptions
from deltamodels.training.pipeline import train_version
from scripts.benchmarks.scale import publish_with_cases

RUN_COUNT = 15


def _build_operations(home: Home, model: Model) -> dict[str, Callable[[int], object]]:
    """Return the operations in execution order. Each takes the index of the run."""
    ids = [case.id for case in get_case_page(model.snapshot, BrowseOptions(limit=2 * RUN_COUNT)).cases]
    return {
        "load": lambda _: load_model("model", home.root),
        "predict, unedited": lambda _: model.explain(EXAMPLE_CAR),
        "retain": lambda index: model.retain(EXAMPLE_CAR, 17_000 + index, confirm=True),
        "correct": lambda index: model.correct(ids[index], value=9001, confirm=True),
        "forget": lambda index: model.forget(ids[RUN_COUNT + index]),
        "predict, edited": lambda _: model.explain(EXAMPLE_CAR),
        "predict, one id excluded": lambda _: model.explain(EXAMPLE_CAR, where={"$id": {"not": ids[:1]}}),
        "predict, half match": lambda _: model.explain(EXAMPLE_CAR, where={"fuel": "Petrol"}),
        "predict, few match": lambda _: model.explain(EXAMPLE_CAR, where={"year": 2012, "body": "SUV"}),
        "browse a page": lambda _: get_case_page(model.snapshot, BrowseOptions()),
        "search": lambda _: get_case_page(model.snapshot, BrowseOptions(search="coupe")),
        "retain 1,000": lambda index: model.retain(make_synthetic_cars(1000, index + 1), confirm=True),
        "retain one more": lambda index: model.retain(EXAMPLE_CAR, 18_000 + index, confirm=True),
    }


@click.command(help=__doc__)
@click.argument("sizes", type=int, nargs=-1)
def main(sizes: tuple[int, ...]) -> None:
    with TemporaryDirectory() as directory:
        home, table_path = Home(Path(directory)), Path(directory, "table.csv")
        make_synthetic_cars().to_csv(table_path, index=False)
        options = TrainOptions(target="price", methods=("difference_context",), epochs=3, ntr=2, nte=5)
        small_model = train_version(home, "small", table_path, options)
        for size in sizes or (10_000, 1_000_000):
            click.echo(f"{f'{size:,} cases':<28}{'elapsed':>10}{'CPU':>10}")
            model = publish_with_cases(small_model, make_synthetic_cars(size), home)
            for name, operation in _build_operations(home, model).items():
                durations = []
                for index in range(RUN_COUNT):
                    wall_start, cpu_start = time.perf_counter(), time.thread_time()
                    operation(index)
                    if name.startswith(("retain", "correct", "forget")):
                        _ = model.revision  # Include the time to apply the edit to the loaded model.
                    durations.append((time.perf_counter() - wall_start, time.thread_time() - cpu_start))
                wall_ms, cpu_ms = 1000 * np.median(durations, axis=0)
                click.echo(f"  {name:<26}{wall_ms:>10.2f}{cpu_ms:>10.2f}")
            shutil.rmtree(home.models / "model")
