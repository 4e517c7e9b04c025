"""The `deltamodels demo` command."""

import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from deltamodels.cli.options import home_option
from deltamodels.cli.serve import port_option, run_server
from deltamodels.datasets import DEMO_TABLES, EXAMPLE_CAR
from deltamodels.storage.filesystem import Home
from deltamodels.storage.repository import list_model_names


@click.command()
@port_option
@home_option
def demo(port: int, home: Home) -> None:
    """Train models on a synthetic table of used cars and on scikit-learn's diabetes table, and serve them."""
    if missing_names := [name for name in DEMO_TABLES if name not in list_model_names(home)]:
        # Train in a subprocess, so that the server does not import TensorFlow.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(_train_models, home, missing_names).result()
    click.echo(
        f"\nTo predict the price of a car:\n\n  curl http://127.0.0.1:{port}/v1/models/synthetic-cars/predict \\\n"
        f"    -H 'Content-Type: application/json' \\\n    -d '{json.dumps({'queries': [EXAMPLE_CAR]})}'\n",
        err=True,
    )
    run_server(home, "127.0.0.1", port, workers=1)


def _train_models(home: Home, names: list[str]) -> None:
    from deltamodels.cli.train import train_and_report
    from deltamodels.training.options import TrainOptions

    with TemporaryDirectory() as directory:
        for name in names:
            load_table, target, description = DEMO_TABLES[name]
            click.echo(f"\nTraining {name}: {description}", err=True)
            load_table().to_csv(path := Path(directory, f"{name}.csv"), index=False)
            train_and_report(home, name, path, TrainOptions(target=target))
