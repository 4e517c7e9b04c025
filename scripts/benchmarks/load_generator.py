"""HTTP load generation with wrk, and the setup that the serving benchmarks share."""

import json
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import click
import pandas as pd

from deltamodels import read_table
from deltamodels.storage.filesystem import Home
from deltamodels.storage.repository import list_model_names
from tests.support.processes import Server, find_free_port, run_cli, start_listener

PREDICT_PATH = "/v1/models/model/predict"
NOOP_LABEL = "empty FastAPI route"
WRK_SCRIPT = """
local requests, index = {}, 0
init = function(arguments)
  wrk.headers["Content-Type"] = "application/json"
  for body in io.lines(arguments[1]) do requests[#requests + 1] = wrk.format("POST", nil, nil, body) end
end
request = function() index = index % #requests + 1; return requests[index] end
done = function(summary, latency)
  local errors = 0
  for _, count in pairs(summary.errors) do errors = errors + count end
  print(errors, summary.requests / summary.duration * 1e6, latency:percentile(50) / 1e3)
end
"""

type JsonObject = dict[str, Any]


class LoadResult(NamedTuple):
    """The throughput and the median latency of one wrk run."""

    requests_per_second: float
    latency_ms: float


class RequestsFailedError(click.ClickException):
    """wrk reported socket errors or error responses."""


def add_load_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the parameters of a serving benchmark to `command`."""
    for decorator in (
        click.option("--rounds", default=3, show_default=True, help="Report the median of this many rounds."),
        click.option("--seconds", default=1, show_default=True, help="The duration of a round."),
        click.option("--connections", default=64, show_default=True, help="Concurrent connections under load."),
        click.option("--home", type=Path, help="A home that caches the trained model between runs."),
        click.option("--target", required=True),
        click.argument("table", type=click.Path(exists=True, path_type=Path)),
    ):
        command = decorator(command)
    return command


def to_json_records(frame: pd.DataFrame) -> list[JsonObject]:
    """Convert the rows of `frame` to JSON-serializable dictionaries."""
    return json.loads(frame.to_json(orient="records", date_format="iso"))


@contextmanager
def prepare_model(table: Path, target: str, home: Path | None) -> Iterator[tuple[Path, list[JsonObject]]]:
    """Train "model" on 80% of `table` unless `home` has it. Yield the home and the distinct held-out queries."""
    if not shutil.which("wrk"):
        raise click.ClickException("This benchmark requires wrk on the PATH.")
    frame = read_table(table)
    training_rows = frame.sample(frac=0.8, random_state=1)
    with TemporaryDirectory() as directory:
        home = home or Path(directory, "home")
        if "model" not in list_model_names(Home.find(home)):
            training_rows.to_csv(Path(directory, "model.csv"), index=False)
            run_cli("train", Path(directory, "model.csv"), "--target", target, "--home", home)
        yield home, to_json_records(frame.drop(training_rows.index).drop(columns=target).drop_duplicates())


def generate_load(url: str, bodies: Iterable[JsonObject], connections: int, seconds: int) -> LoadResult:
    """POST `bodies` to `url` round-robin over `connections` connections for `seconds`."""
    with TemporaryDirectory() as directory:
        Path(directory, "script.lua").write_text(WRK_SCRIPT)
        Path(directory, "bodies.jsonl").write_text("".join(json.dumps(body) + "\n" for body in bodies))
        options = ["-t1", f"-c{connections}", f"-d{seconds}s", "--timeout", "60s", "-s", "script.lua"]
        output = subprocess.check_output(["wrk", *options, url, "bodies.jsonl"], cwd=directory, text=True)
    error_count, requests_per_second, latency_ms = map(float, output.splitlines()[-1].split())
    if error_count:
        raise RequestsFailedError(f"{error_count:.0f} requests to {url} failed.")
    return LoadResult(requests_per_second, latency_ms)


def compute_median_result(results: Iterable[LoadResult]) -> LoadResult:
    """Return the median of each field of `results`."""
    return LoadResult(*map(median, zip(*results, strict=True)))


def start_noop_server(workers: int = 1) -> AbstractContextManager[Server]:
    """Start the empty FastAPI route with `workers` processes."""
    port, app = find_free_port(), "scripts.benchmarks.services.noop_app:app"
    flags = ["--no-access-log", "--no-proxy-headers", "--no-server-header"]
    return start_listener([sys.executable, "-m", "uvicorn", app, *flags, "--port", port, "--workers", workers], port)
