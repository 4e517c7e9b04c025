"""The harness of the feature benchmark: timed access to one home, and a fixture for each generated table."""

import json
import shutil
import sqlite3
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cache, cached_property
from http.client import HTTPConnection
from itertools import count, islice
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np
import pandas as pd
from catboost import CatBoostRegressor
from sklearn.compose import ColumnTransformer, make_column_selector, make_column_transformer
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from deltamodels import Model, load_model
from deltamodels.datasets import make_synthetic_cars
from deltamodels.storage.filesystem import Home
from deltamodels.storage.repository import list_model_names
from scripts.benchmarks.load_generator import PREDICT_PATH, JsonObject, start_noop_server, to_json_records
from scripts.benchmarks.timing import measure_call, measure_median
from tests.support.processes import COMMAND, start_server

TARGET = "price"
BASE_ROW_COUNTS = {"small": 300, "wide": 300, "large": 10_000}
EFFORT = 0.1
"""The fraction of the default training effort that `twin` and CatBoost use."""

type Operation = Callable[[], object]


@dataclass(frozen=True)
class Workload:
    """One feature on one table: the peer's implementation, and that of each deltamodels interface."""

    peer: Operation
    peer_imports: str | None
    """The modules that a script running `peer` would import. None if `peer` starts a process itself."""
    http: Operation | None = None
    cli: Operation | None = None
    python: Operation | None = None
    warmup_interfaces: tuple[str, ...] = ()
    """The interfaces that get an untimed first call, because their process imports and compiles only once."""


class Cost(NamedTuple):
    """The duration of an operation and, if it ran in a subprocess, its peak memory."""

    seconds: float
    megabytes: float = 0


def measure_cost(operation: Operation) -> Cost:
    """Return the median cost of `operation`. If it returns a `Cost`, use that instead of timing the call."""
    costs = []

    def measure_seconds() -> float:
        start_time, result = time.perf_counter(), operation()
        costs.append(result if isinstance(result, Cost) else Cost(time.perf_counter() - start_time))
        return costs[-1].seconds

    return Cost(measure_median(measure_seconds), costs[-1].megabytes)


def run_process(*command: object) -> Cost:
    """Run `command` and return its cost."""
    arguments, wrapper = list(map(str, command)), str(Path(__file__).with_name("measure_process.py"))
    result = subprocess.run([sys.executable, "-SI", wrapper, *arguments], capture_output=True, text=True, check=False)
    if result.returncode:
        raise click.ClickException(f"{' '.join(arguments)} failed:\n{result.stderr}")
    return Cost(*map(float, result.stdout.split()))


@cache
def measure_import_seconds(modules: str) -> float:
    """Return the time to start an interpreter and import the comma-separated `modules`."""
    return measure_median(lambda: run_process(sys.executable, "-c", f"import {modules}").seconds, 2, max_runs=5)


@cache
def measure_noop_request_seconds() -> float:
    """Return the latency of the empty FastAPI route."""
    with start_noop_server() as server, closing(HTTPConnection(server.url.removeprefix("http://"))) as connection:
        return measure_call(
            lambda: _send_request(connection, "POST", PREDICT_PATH, {}, "application/json"), max_runs=300
        )


def build_encoder() -> ColumnTransformer:
    """Build the peers' encoder: standardized numbers and one-hot categories."""
    numeric = StandardScaler(), make_column_selector(dtype_include="number")
    return make_column_transformer(numeric, remainder=OneHotEncoder(handle_unknown="ignore"), sparse_threshold=0)


def _send_request(connection: HTTPConnection, method: str, path: str, body: Any, content_type: str) -> bytes:
    content = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    connection.request(method, path, content, {"Content-Type": content_type})
    response = connection.getresponse()
    content = response.read()
    if response.status >= 300:
        raise click.ClickException(f"{method} {path} returned {response.status}: {content[:500]!r}")
    return content


class Harness(ExitStack):
    """A home in `directory`, with CLI access and a lazily started server."""

    def __init__(self, directory: Path) -> None:
        super().__init__()
        self.directory, self.home = directory, directory / "home"
        self._name_counter, self._last_request_time = count(1), 0.0

    def make_name(self) -> str:
        """Return an unused name for a model, table or file."""
        return f"n{next(self._name_counter)}"

    def make_path(self, suffix: str = "") -> Path:
        """Return an unused path that ends in `suffix`."""
        return self.directory / f"{self.make_name()}{suffix}"

    def write_csv(self, frame: pd.DataFrame) -> Path:
        """Write `frame` to a new CSV file and return its path."""
        path = self.make_path(".csv")
        frame.to_csv(path, index=False)
        return path

    def run_cli(self, *arguments: object) -> Cost:
        """Run `deltamodels` with `arguments` on this home."""
        return run_process(*COMMAND, *arguments, "--home", self.home)

    def send_request(self, method: str, path: str, body: Any = None, content_type: str = "application/json") -> bytes:
        """Send `body`, as JSON unless it is bytes, and return the response body."""
        if time.monotonic() - self._last_request_time > 60:  # The server closes idle connections.
            self._connection.close()
        self._last_request_time = time.monotonic()
        return _send_request(self._connection, method, path, body, content_type)

    def run_job(self, path: str, body: JsonObject) -> None:
        """POST `body` to `path` and poll the resulting job until it succeeds."""
        job = json.loads(self.send_request("POST", path, body))
        while job["state"] in ("queued", "running"):
            time.sleep(0.02)
            job = json.loads(self.send_request("GET", f"/v1/jobs/{job['id']}"))
        if job["state"] != "succeeded":
            raise click.ClickException(f"The job of POST {path} has state {job['state']}: {job['error']}")

    @cached_property
    def _connection(self) -> HTTPConnection:
        """A standard library connection, which has the lowest client overhead."""
        server = self.enter_context(start_server(self.home))
        return self.enter_context(closing(HTTPConnection(server.url.removeprefix("http://"))))


class TableFixture:
    """A generated table, and the deltamodels and peer models that are built from it on first use."""

    def __init__(self, harness: Harness, shape: str, multiplier: int, cache_directory: Path) -> None:
        self.harness, self._shape, self.row_count = harness, shape, BASE_ROW_COUNTS[shape] * multiplier
        self.name = f"{shape}-{self.row_count}"
        self.cache_home, self.frame = Home(cache_directory / self.name), self._make_rows(self.row_count, seed=0)
        self.X, self.y, self.path = self.frame.drop(columns=TARGET), self.frame[TARGET], harness.write_csv(self.frame)
        self.query = to_json_records(self.make_queries(1))[0]

    def _make_rows(self, row_count: int, seed: int) -> pd.DataFrame:
        """Generate cars. The wide shape adds 194 columns, of which 10 affect the price."""
        cars = make_synthetic_cars(row_count, seed)
        if self._shape != "wide":
            return cars
        features = np.random.default_rng(seed).normal(size=(row_count, 194)).round(3)
        prices = (cars.pop(TARGET) * np.exp(0.03 * features[:, :10].sum(1))).round()
        return cars.join(pd.DataFrame(features).add_prefix("x")).assign(**{TARGET: prices})

    def make_queries(self, row_count: int) -> pd.DataFrame:
        """Generate `row_count` new rows without the target."""
        return self._make_rows(row_count, seed=1).drop(columns=TARGET)

    def train_twin(self) -> Cost:
        """Train `twin` with the CLI. The first model is stored in `cache_home`; later ones are discarded."""
        home = self.harness.make_path() if list_model_names(self.cache_home) else self.cache_home.root
        options = ["--target", TARGET, "--method", "twin", "--effort", EFFORT, "--name", self.name, "--home", home]
        return run_process(*COMMAND, "train", self.path, *options)

    def fit_catboost(self) -> CatBoostRegressor:
        """Fit a new CatBoost model on the table."""
        categorical = list(self.X.select_dtypes(exclude="number"))
        model = CatBoostRegressor(round(1000 * EFFORT), cat_features=categorical, verbose=0, allow_writing_files=False)
        return model.fit(self.X, self.y)

    @cached_property
    def uploaded_table(self) -> str:
        self.harness.send_request("PUT", f"/v1/tables/{self.name}", self.path.read_bytes(), "text/csv")
        return self.name

    @cached_property
    def model(self) -> Model:
        """A copy of the cached model in the harness's home, so that edits do not change the cache."""
        if not list_model_names(self.cache_home):
            self.train_twin()
        shutil.copytree(self.cache_home.models / self.name, Home(self.harness.home).models / self.name)
        return load_model(self.name, self.harness.home)

    @cached_property
    def unedited_ids(self) -> Iterator[str]:
        return iter([case["id"] for case in islice(self.model.cases(), 300)])

    @cached_property
    def catboost(self) -> CatBoostRegressor:
        return self.fit_catboost()

    @cached_property
    def catboost_path(self) -> Path:
        path = self.harness.make_path(".cbm")
        self.catboost.save_model(path)
        return path

    @cached_property
    def encoded_rows(self) -> np.ndarray:
        return build_encoder().fit_transform(self.X)

    @cached_property
    def neighbor_index(self) -> NearestNeighbors:
        return NearestNeighbors(n_neighbors=5).fit(self.encoded_rows)

    @cached_property
    def database_path(self) -> Path:
        path = self.harness.make_path(".sqlite")
        with closing(sqlite3.connect(path)) as connection:
            self.frame.to_sql("cases", connection, index=False)
        return path

    @cached_property
    def database(self) -> sqlite3.Connection:
        """A connection with the durability and secure deletion that case edits have."""
        connection = sqlite3.connect(self.database_path, isolation_level=None)
        connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = ON")
        return self.harness.enter_context(closing(connection))
