"""Train the paper's three networks on TABLE and copy the bundle, including their ONNX files, to --out.

python -m scripts.train_paper_networks airfoil.csv --target SSPL --hidden 20,10 --out airfoil-networks
"""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click

from deltamodels.cli.options import TABLE_PATH, add_model_options
from deltamodels.cli.study import DIRECTORY_PATH
from deltamodels.cli.train import train_and_report
from deltamodels.errors import DeltaModelsError
from deltamodels.methods import METHODS
from deltamodels.methods.difference import PaperMethod
from deltamodels.options import parse_flag_values
from deltamodels.storage.filesystem import Home
from deltamodels.storage.repository import ModelDirectory
from deltamodels.training.options import TrainOptions


@click.command(help=__doc__)
@click.argument("table", type=TABLE_PATH)
@click.option("--out", "output_directory", type=DIRECTORY_PATH, default="paper-networks", show_default=True)
@add_model_options(TrainOptions, exclude=("methods", "effort"))
def main(table: Path, output_directory: Path, **flags: Any) -> None:
    if output_directory.exists():
        raise click.ClickException(f"--out {output_directory} already exists. Specify a new directory.")
    methods = tuple(name for name, method in METHODS.items() if isinstance(method, PaperMethod))
    with TemporaryDirectory() as home_directory:
        home = Home.find(home_directory)
        try:
            train_and_report(home, "paper", table, parse_flag_values(TrainOptions, flags | {"methods": methods}))
        except DeltaModelsError as error:
            raise click.ClickException(str(error)) from None
        shutil.copytree(ModelDirectory.open_existing(home, "paper").get_bundle_path(1), output_directory)
    click.echo("\n".join(map(str, sorted(output_directory.glob("*.onnx")))))


if __name__ == "__main__":
    main()
