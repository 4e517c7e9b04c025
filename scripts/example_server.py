"""A server with an API key and one small model, shared by the conformance checks and the soak test."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from deltamodels.datasets import make_synthetic_cars
from deltamodels.storage.api_keys import PERMISSIONS, create_key
from deltamodels.storage.filesystem import Home
from tests.support.processes import Server, run_cli, start_server

MODEL_PATH = "/v1/models/cars"
ROW_COUNT = 3000


def make_example_queries(count: int) -> list[dict[str, Any]]:
    """Return `count` queries for the example model. Their mileage is shifted so that they differ from its cases."""
    frame = make_synthetic_cars(ROW_COUNT).drop(columns="price").dropna().head(count)
    return json.loads(frame.assign(mileage=frame["mileage"] + 777).to_json(orient="records"))


@contextmanager
def start_example_server(*serve_arguments: object, version_count: int = 1) -> Iterator[Server]:
    """Serve the table `cars` and `version_count` versions of the model `cars`. The client has every permission."""
    with TemporaryDirectory() as directory:
        home, table_path = Home(Path(directory, "home")), Path(directory, "cars.csv")
        make_synthetic_cars(ROW_COUNT).to_csv(table_path, index=False)
        for seed in range(version_count):
            options = ["--method", "difference_context", "--epochs", 10, "--ntr", 3, "--nte", 5, "--seed", seed]
            run_cli("train", table_path, "--target", "price", *options, "--home", home.root)
        api_key = create_key(home, "check", PERMISSIONS)
        with start_server(home.root, *serve_arguments, env={"DELTAMODELS_JOB_WORKERS": "1"}) as server:
            server.client.headers["Authorization"] = f"Bearer {api_key}"
            server.client.put("/v1/tables/cars", content=table_path.read_bytes()).raise_for_status()
            yield server
