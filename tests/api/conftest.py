"""Fixtures of the HTTP tests."""

import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest

from deltamodels.storage.api_keys import PERMISSIONS, create_key
from deltamodels.storage.filesystem import Home
from tests.api.http_helpers import build_bearer_header
from tests.support.processes import find_free_port, start_listener, start_server

LOW_LIMITS = {
    "MAX_BODY_BYTES": 2_000_000,
    "MAX_HELD_BYTES": 3_000_000,
    "MAX_REQUESTS": 10,
    "MAX_UPLOADS": 1,
    "MAX_WAITING": 1,
    "STALL_SECONDS": 3,
}


@pytest.fixture(scope="session")
def queries(trained):
    """Twenty queries for the model `cars` that equal none of its cases."""
    frame = pd.read_csv(trained / "cars.csv").drop(columns="price").dropna().head(20)
    return frame.assign(mileage=frame["mileage"] + 777).to_dict("records")


@pytest.fixture(scope="session")
def keyed_server(trained, tmp_path_factory):
    """A server with two workers and API keys. Its client has every scope, and `secrets` has one key per scope."""
    home = Home(shutil.copytree(trained / "home", tmp_path_factory.mktemp("keyed") / "home"))
    secrets = {permission: create_key(home, f"only-{permission}", [permission]) for permission in PERMISSIONS}
    secrets["all"] = create_key(home, "all", PERMISSIONS)
    with start_server(home.root, "--workers", 2) as server:
        server.secrets = secrets
        server.client.headers.update(build_bearer_header(secrets["all"]))
        yield server


@pytest.fixture(scope="session")
def extended_server(trained, tmp_path_factory):
    """The app of extended_app.py with LOW_LIMITS, started by uvicorn's own command."""
    home = shutil.copytree(trained / "home", tmp_path_factory.mktemp("extended") / "home")
    port = find_free_port()
    command = [sys.executable, "-m", "uvicorn", "extended_app:app", "--app-dir", Path(__file__).parent, "--port", port]
    environment = {f"DELTAMODELS_{name}": str(value) for name, value in (LOW_LIMITS | {"HOME": home}).items()}
    with start_listener(command, port, home, environment) as server:
        yield server
