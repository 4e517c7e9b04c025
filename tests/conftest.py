"""Fixtures that several packages' tests share."""

import os
import shutil
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings

from deltamodels import load_model
from deltamodels.datasets import make_synthetic_cars
from deltamodels.storage.filesystem import Home
from tests.support.models import RETRIEVAL_KINDS, force_retrieval_kind
from tests.support.prerequisites import report_missing_prerequisite
from tests.support.processes import run_cli, start_server

os.environ["DELTAMODELS_JOB_PRIORITY"] = "normal"
os.environ.pop("DELTAMODELS_HOME", None)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data():
    """The directory of public tables, which is not part of the project."""
    directory = Path(os.environ.get("DELTAMODELS_DATA") or Path(__file__).parents[2] / "shared" / "data")
    if not directory.is_dir():
        report_missing_prerequisite(f"The public data directory {directory} does not exist. Set DELTAMODELS_DATA.")
    return directory


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A read-only directory with cars.csv, train.out and a home with the model `cars` from `deltamodels train`."""
    base_directory = tmp_path_factory.getbasetemp()
    directory = (base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory) / "trained"
    with FileLock(directory.with_suffix(".lock")):
        if not (directory / "train.out").exists():
            directory.mkdir(exist_ok=True)
            make_synthetic_cars(600).to_csv(directory / "cars.csv", index=False)
            options = ["--target", "price", "--epochs", 30, "--ntr", 3, "--nte", 5, "--home", directory / "home"]
            (directory / "train.out").write_text(run_cli("train", directory / "cars.csv", *options).stdout)
    return directory


@pytest.fixture
def home(trained, tmp_path):
    """A writable copy of the home with the model `cars`."""
    return Home(shutil.copytree(trained / "home", tmp_path / "home"))


@pytest.fixture(scope="session")
def server(trained, tmp_path_factory):
    """A running server with the model `cars`. Tests may add other models and tables, but must not modify `cars`."""
    with start_server(shutil.copytree(trained / "home", tmp_path_factory.mktemp("server") / "home")) as running_server:
        yield running_server


@pytest.fixture
def model(home):
    return load_model("cars", home.root)


@pytest.fixture(params=RETRIEVAL_KINDS)
def retrieval(request):
    with force_retrieval_kind(request.param):
        yield request.param
