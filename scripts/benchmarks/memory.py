"""Measure the peak memory that the largest requests add to a server worker, and the delay that batches cause.

Each request gets a new server. Requires Linux.
"""

import gzip
import io
import re
import shutil
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import click
import httpx
import numpy as np
import orjson
import pandas as pd
import psutil

from tests.support.processes import Server, run_cli, start_server

MAX_ADDED_MEGABYTES = 300
CASE_COUNT = 1200
FEATURE_COUNTS = {"narrow": 8, "notes": 8, "essays": 8, "wide": 90, "widest": 1000}
TEXT_LENGTHS = {"notes": 3000, "essays": 100_000}
TINY_VALUES = b"[%b{}]" % (b"{}," * 10_000_000)


class Scenario(NamedTuple):
    """A request, and the status that it must get. Without `build_body` its method is GET."""

    path: str
    build_body: Callable[[], Any] | None
    status: int = 200
    content_type: str = "application/json"


def make_frame(model: str, row_count: int, shift: int = 0, *, with_text: bool = False) -> pd.DataFrame:
    """Return `row_count` random rows for `model`. A `shift` of 10 puts every cell outside the training range."""
    names = [f"{index:x}x" for index in range(FEATURE_COUNTS[model])]
    cells = np.random.default_rng(row_count).integers(0, 10, (row_count, len(names))) + shift
    frame = pd.DataFrame(cells, columns=names)
    if with_text and model in TEXT_LENGTHS:
        frame["note"] = [f"{index} ".ljust(TEXT_LENGTHS[model], "n") for index in range(row_count)]
    return frame


def train_models(home: Path) -> None:
    """Train those models of FEATURE_COUNTS that `home` lacks."""
    for model in FEATURE_COUNTS:
        if not (home / "models" / model).exists():
            frame = make_frame(model, CASE_COUNT, with_text=True)
            with TemporaryDirectory() as directory:
                path = Path(directory, f"{model}.csv")
                frame.assign(price=frame.iloc[:, :8].sum(axis=1) + 100).to_csv(path, index=False)
                options = ["--method", "difference_context", "--epochs", 2, "--ntr", 2, "--nte", 25, "--home", home]
                run_cli("train", path, "--target", "price", *options, *(["--show", "note"] * ("note" in frame)))


def build_native_body(model: str, row_count: int, shift: int = 0, **options: object) -> dict[str, Any]:
    return {"queries": make_frame(model, row_count, shift).to_dict("records"), **options}


def build_v2_body(model: str, row_count: int, shift: int = 0, *, output: str) -> dict[str, Any]:
    inputs = [
        {"name": name, "shape": [row_count, 1], "datatype": "INT32", "data": [[value] for value in values]}
        for name, values in make_frame(model, row_count, shift).to_dict("list").items()
    ]
    return {"inputs": inputs, "outputs": [{"name": output}]}


def build_cases_body(model: str, row_count: int, shift: int = 0) -> dict[str, Any]:
    records = make_frame(model, row_count, shift, with_text=True).to_dict("records")
    return {"cases": [{"features": record, "value": 130.0} for record in records], "confirm": True}


def build_file(model: str, row_count: int, file_format: str, shift: int = 0) -> bytes:
    frame, file = make_frame(model, row_count, shift, with_text=True), io.BytesIO()
    match file_format:
        case "parquet":
            frame.to_parquet(file)
        case "xlsx":
            frame.to_excel(file, index=False)
        case "jsonl" | "json":
            frame.to_json(file, orient="records", lines=file_format == "jsonl")
        case _:
            frame.to_csv(file, index=False)
    content = file.getvalue().replace(b"\n", b"\n1,2\n", 1) if file_format == "ragged" else file.getvalue()
    return gzip.compress(content, 1)


def list_scenarios() -> dict[str, Scenario]:
    """Return the worst known request of each kind, by name."""

    def predict(model: str, row_count: int, shift: int = 0, status: int = 200, **options: object) -> Scenario:
        body = partial(build_native_body, model, row_count, shift, **options)
        return Scenario(f"/v1/models/{model}/predict", body, status)

    def score(model: str, *arguments: Any, query: str = "", status: int = 200) -> Scenario:
        body = partial(build_file, model, *arguments)
        return Scenario(f"/v1/models/{model}/predict{query}", body, status, "application/octet-stream")

    def retain(model: str, row_count: int, shift: int = 0, status: int = 201) -> Scenario:
        return Scenario(f"/v1/models/{model}/cases", partial(build_cases_body, model, row_count, shift), status)

    def send_tiny_values(path: str, template: bytes, status: int) -> Scenario:
        return Scenario(path, lambda: template % TINY_VALUES, status)

    native, invocations = "/v1/models/narrow/predict", "/v1/models/wide/invocations"
    return {
        "predict: 20,000 queries, 3 KB cases": predict("notes", 20_000),
        "predict: 20 queries, nte 200, 100 KB cases": predict("essays", 20, nte=200),
        "predict: 50,000 queries, nte 200, no sources": predict("narrow", 50_000, nte=200, explain="none"),
        "predict: 500,000 filtered sources": predict("narrow", 20_000, where={"0x": {"min": 3}}),
        "predict: features": predict("narrow", 300, explain="features"),
        "predict: features of 1,000 columns": predict("widest", 1, nte=16, explain="features"),
        "predict: 1,000 columns": predict("widest", 3000, nte=200, explain="none"),
        "predict: 900,000 warnings": predict("wide", 10_000, 10, explain="none"),
        "predict: 900,000 row errors": predict("wide", 10_000, 10**6, 422, explain="none", refuse_beyond=1),
        "predict: 50,000 empty queries": Scenario(
            "/v1/models/wide/predict", lambda: {"queries": [{}] * 50_000, "explain": "none"}, 422
        ),
        "tiny values: queries": send_tiny_values(native, b'{"queries":%b}', 422),
        "tiny values: one cell": send_tiny_values(native, b'{"queries":[{"0x":%b}]}', 413),
        "tiny values: filter": send_tiny_values(native, b'{"queries":[],"where":{"0x":%b}}', 413),
        "tiny values: V2": send_tiny_values("/v2/models/narrow/infer", b'{"inputs":%b}', 413),
        "tiny values: MLflow": send_tiny_values(invocations, b'{"instances":%b}', 422),
        "tiny values: retain": send_tiny_values("/v1/models/narrow/cases", b'{"cases":%b}', 422),
        "V2: 4,500,000 values": Scenario(
            "/v2/models/wide/infer", partial(build_v2_body, "wide", 50_000, output="prediction")
        ),
        "V2: sources of 3 KB": Scenario(
            "/v2/models/notes/infer", partial(build_v2_body, "notes", 10_000, output="sources")
        ),
        "MLflow: 4,500,000 values": Scenario(
            invocations, lambda: {"dataframe_split": make_frame("wide", 50_000).to_dict("split")}
        ),
        "MLflow: CSV": Scenario(
            invocations, lambda: make_frame("wide", 50_000).to_csv(index=False).encode(), content_type="text/csv"
        ),
        "file: nte 200": score("narrow", 50_000, "csv", query="?nte=200"),
        "file: 900,000 warnings": score("wide", 10_000, "csv", 10),
        "file: 1,000 columns": score("widest", 20_000, "csv"),
        "file: CSV, 100 KB cells": score("essays", 3000, "csv"),
        "file: ragged CSV, 100 KB cells": score("essays", 3000, "ragged"),
        "file: JSON Lines, 100 KB cells": score("essays", 3000, "jsonl"),
        "file: Parquet, 100 KB cells": score("essays", 3000, "parquet", status=413),
        "file: Parquet, 32 MB page": score("essays", 330, "parquet"),
        "file: Parquet, 3 KB cells": score("notes", 100_000, "parquet"),
        "file: Parquet, 1,000 columns": score("widest", 20_000, "parquet"),
        "file: JSON array": score("wide", 100_000, "json"),
        "file: workbook": score("wide", 13_000, "xlsx"),
        "file: workbook, 3 KB cells": score("notes", 12_000, "xlsx"),
        "retain: 3 KB cases": retain("notes", 10_000),
        "retain: 900,000 cells": retain("wide", 10_000),
        "retain: 900,000 warnings": retain("wide", 10_000, 10),
        "retain: 1,000,000 cells": retain("widest", 999),
        "retain: 3,000,000 cells": retain("widest", 3000, status=413),
        "list: 1,000 cases of 100 KB": Scenario("/v1/models/essays/cases?limit=1000", None),
        "list: search in 100 KB cases": Scenario("/v1/models/essays/cases?search=absent", None),
    }


@contextmanager
def start_isolated_server(home: Path, source: Path | None) -> Iterator[Server]:
    """Serve a copy of `home`, with the code in the checkout `source` if given."""
    environment = {"PYTHONPATH": f"{source}:{source}/api", "PYTHONSAFEPATH": "1"} if source else {}
    with TemporaryDirectory() as directory:
        copy = shutil.copytree(home, Path(directory, "home"))
        with start_server(copy, env=environment) as server:
            server.client.timeout = httpx.Timeout(600)
            yield server


def read_memory_bytes(process_id: int, field: str) -> int:
    """Return the `field`, such as VmHWM, of the status file of `process_id`."""
    return int(re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{process_id}/status").read_text())[0]) << 10


def measure_scenario(server: Server, scenario: Scenario, cap_megabytes: int | None) -> tuple[int, float, float]:
    """Return the status of `scenario` (0 for a broken connection), the MB that it added, and its CPU seconds."""
    body = scenario.build_body() if scenario.build_body else None
    content = orjson.dumps(body) if isinstance(body, dict) else body
    process = psutil.Process(server.process.pid)
    model_path = f"/v1/models/{scenario.path.split('/')[3]}"
    server.client.get(model_path).raise_for_status()
    if cap_megabytes:
        process.rlimit(psutil.RLIMIT_DATA, (read_memory_bytes(process.pid, "VmData") + cap_megabytes * 10**6,) * 2)
    Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # Resets VmHWM.
    start_bytes, start_seconds = read_memory_bytes(process.pid, "VmRSS"), sum(process.cpu_times()[:2])
    method, headers = "GET" if body is None else "POST", {"Content-Type": scenario.content_type}
    try:
        with server.client.stream(method, scenario.path, content=content, headers=headers) as response:
            for _ in response.iter_raw():
                pass
        server.client.get(model_path).raise_for_status()  # Loads the cases that were retained.
    except httpx.TransportError:
        return 0, np.nan, np.nan
    added_megabytes = (read_memory_bytes(process.pid, "VmHWM") - start_bytes) / 1e6
    return response.status_code, added_megabytes, sum(process.cpu_times()[:2]) - start_seconds


def measure_delay(server: Server) -> list[float]:
    """Return the latencies in seconds of single filtered predictions during 8 batches with `explain: "features"`."""
    post = partial(server.client.post, "/v1/models/narrow/predict")
    batch, single = build_native_body("narrow", 70, explain="features", nte=180), build_native_body("narrow", 1)
    latencies = []
    with ThreadPoolExecutor(8) as pool:
        futures = [pool.submit(post, json=batch) for _ in range(8)]
        time.sleep(0.3)
        while not all(future.done() for future in futures):
            start_time = time.perf_counter()
            post(json=single | {"where": {"0x": {"min": 3}}}).raise_for_status()
            latencies.append(time.perf_counter() - start_time)
            time.sleep(0.1)
    for future in futures:
        future.result().raise_for_status()
    return latencies


@click.command(help=__doc__)
@click.option("--home", type=click.Path(path_type=Path), help="Keep the trained models here for the next run.")
@click.option("--source", type=click.Path(exists=True, path_type=Path), help="Measure this checkout's server.")
@click.option("--cap", type=int, help="The MB that the server may allocate beyond its idle size (RLIMIT_DATA).")
@click.option("--only", default="", help="A regular expression that selects requests by name.")
def main(home: Path | None, source: Path | None, cap: int | None, only: str) -> None:
    failure_count = 0
    with TemporaryDirectory() as directory:
        home = home or Path(directory)
        train_models(home)
        for name, scenario in list_scenarios().items():
            if re.search(only, name):
                with start_isolated_server(home, source) as server:
                    status, megabytes, seconds = measure_scenario(server, scenario, cap)
                is_failed = status != scenario.status or megabytes > MAX_ADDED_MEGABYTES
                failure_count += is_failed
                click.echo(f"{name:<48}{status:4}{megabytes:8,.0f} MB{seconds:7.1f} CPU s{'  FAILED' * is_failed}")
        if re.search(only, "delay"):
            with start_isolated_server(home, source) as server:
                latencies = measure_delay(server)
            click.echo(f"delay of a filtered prediction: median {median(latencies):.3f} s, max {max(latencies):.3f} s")
    if failure_count:
        raise click.ClickException(f"{failure_count} requests failed or added more than {MAX_ADDED_MEGABYTES} MB.")
