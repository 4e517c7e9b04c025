"""Measure prediction latency while the server is idle, runs a study, and serves a large study's partial results."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click
import numpy as np
import psutil

from deltamodels.datasets import EXAMPLE_CAR, make_synthetic_cars
from scripts.benchmarks.timing import describe_hardware, format_duration, format_table, time_call
from tests.support.processes import Server, start_server
from tests.support.waiting import wait_until

BASE_SPEC = {"kind": "factorial", "target": "price", "test_size": {"min": 0.05, "max": 0.95, "step": 0.05}}
NETWORK_SPEC = BASE_SPEC | {
    "table": "cars",
    "epochs": {"min": 1, "max": 20},
    "ntr": [1, 2, 3, 4, 5],
    "nte": [1, 2, 3, 4, 5],
    "seeds": {"min": 1, "max": 20},
}
KNN_SPEC = BASE_SPEC | {
    "table": "small",
    "methods": ["knn"],
    "nte": {"min": 1, "max": 200},
    "seeds": {"min": 1, "max": 999},
}
MIN_PARTIAL_CELLS = 250_000
TRAINING = {"table": "cars", "target": "price", "methods": ["difference_context"], "epochs": 5, "ntr": 3, "nte": 5}
PREDICT_BODY = json.dumps({"queries": [EXAMPLE_CAR]}).encode()
REQUEST_DELAYS = {"5 ms apart": 0.005, "back to back": 0.0}

type Latencies = dict[tuple[str, str], np.ndarray]
"""The median and the 99th percentile in ms, by server state and key of REQUEST_DELAYS."""


def _submit_job(server: Server, path: str, body: dict[str, Any]) -> str:
    return server.client.post(path, json=body).raise_for_status().json()["id"]


def _get_job(server: Server, job_id: str) -> dict[str, Any]:
    return server.client.get(f"/v1/jobs/{job_id}").json()


def _measure_latency(server: Server, seconds: float, pacing: str, job_id: str) -> np.ndarray:
    """Return p50 and p99 in ms on one connection, while polling `job_id` as a waiting client would."""
    latencies, deadline, next_poll_time = [], time.monotonic() + seconds, 0.0
    with closing(HTTPConnection(server.url.removeprefix("http://"))) as connection:

        def send_prediction() -> None:
            connection.request("POST", "/v1/models/cars/predict", PREDICT_BODY, {"Content-Type": "application/json"})
            response = connection.getresponse()
            content = response.read()
            assert response.status == 200, content

        while (now := time.monotonic()) < deadline:
            if now > next_poll_time:
                next_poll_time = now + 0.5
                _get_job(server, job_id)
            latencies.append(1000 * time_call(send_prediction))
            if delay := REQUEST_DELAYS[pacing]:
                time.sleep(delay)
    return np.percentile(latencies, [50, 99])


def _measure_during_study(server: Server, seconds: float) -> Latencies:
    job_id = _submit_job(server, "/v1/studies", NETWORK_SPEC)
    # The lighter load runs first and longer, so that it covers the workers' imports and compilation.
    latencies = {
        ("runs a study", pacing): _measure_latency(server, duration, pacing, job_id)
        for pacing, duration in (("5 ms apart", 3 * seconds), ("back to back", seconds))
    }
    if _get_job(server, job_id)["state"] != "running":
        raise click.ClickException(f"The study ended before the measurement with --seconds {seconds} did.")
    server.client.post(f"/v1/jobs/{job_id}/cancel")
    shutdown_seconds = time_call(lambda: wait_until(lambda: not psutil.Process(server.process.pid).children()))
    click.echo(f"From cancellation to worker exit: {format_duration(shutdown_seconds)}")
    return latencies


def _measure_during_downloads(server: Server, seconds: float) -> Latencies:
    job_id = _submit_job(server, "/v1/studies", KNN_SPEC)
    wait_until(lambda: _get_job(server, job_id)["progress"]["cells_done"] >= MIN_PARTIAL_CELLS)
    cell_count = server.client.post(f"/v1/jobs/{job_id}/cancel").json()["progress"]["cells_done"]

    def time_downloads(path: str) -> list[str]:
        durations, deadline = [], time.monotonic() + seconds
        while time.monotonic() < deadline:
            durations.append(format_duration(time_call(lambda: server.client.get(path).raise_for_status())))
        return durations

    latencies, pacing = {}, "5 ms apart"
    for resource in ("results", "summary"):
        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(time_downloads, f"/v1/studies/{job_id}/{resource}")
            latencies[f"serves partial `/{resource}`", pacing] = _measure_latency(server, seconds, pacing, job_id)
        click.echo(f"/{resource} of {cell_count:,} cells: first {future.result()[0]}, last {future.result()[-1]}")
    return latencies


@click.command(help=__doc__)
@click.option("--seconds", default=6.0, show_default=True, help="The duration of one measurement.")
def main(seconds: float) -> None:
    with TemporaryDirectory() as home, start_server(Path(home)) as server:
        for name, row_count in (("cars", 7000), ("small", 500)):
            server.client.put(f"/v1/tables/{name}", content=make_synthetic_cars(row_count).to_csv(index=False))
        job_id = _submit_job(server, "/v1/models/cars/versions", TRAINING)
        wait_until(lambda: _get_job(server, job_id)["finished_at"])
        _measure_latency(server, 1, "back to back", job_id)  # Warm-up.
        latencies = {
            ("is idle", pacing): _measure_latency(server, seconds, pacing, job_id) for pacing in REQUEST_DELAYS
        }
        latencies |= _measure_during_study(server, seconds) | _measure_during_downloads(server, seconds)
    rows = [
        (state, pacing, f"{p50:.2f}", f"{p99:.2f}", f"{p99 / latencies['is idle', pacing][1]:.1f}")
        for (state, pacing), (p50, p99) in latencies.items()
    ]
    click.echo(format_table(["the server", "requests", "p50, ms", "p99, ms", "p99 ratio"], rows, label_count=2))
    click.echo(describe_hardware())
