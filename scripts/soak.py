"""Soak test: send predictions and edits to two workers at a constant rate while switching the live version.

Fails if any request fails, or if the workers' memory grows by more than 3% after the first fifth of the run.
"""

import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import click
import httpx
import numpy as np
import psutil

from scripts.example_server import MODEL_PATH, make_example_queries, start_example_server
from tests.support.processes import Server

PREDICTION_THREAD_COUNT = 4
PROMOTION_INTERVAL_SECONDS = 2
EDIT_INTERVAL_SECONDS = 1
MAX_MEMORY_GROWTH = 0.03
BATCH_SIZE = 200
QUERIES = make_example_queries(2000)

type Operation = Callable[[httpx.Client, int], str]
"""Sends the request of one iteration and returns the name of the counter to increment."""


def _send_prediction(client: httpx.Client, iteration: int) -> str:
    """Send one query. Of every 100 requests, one is a batch, one requests contributions and one has a filter."""
    offset = iteration % (len(QUERIES) - BATCH_SIZE)
    overrides: dict[int, dict] = {
        0: {"queries": QUERIES[offset : offset + BATCH_SIZE]},
        30: {"explain": "features"},
        60: {"where": {"year": {"min": 2016}}},
    }
    # Reconnect periodically, so that both workers receive requests.
    headers = {"Connection": "close"} if iteration % 20 == 0 else {}
    body = {"queries": [QUERIES[offset]], **overrides.get(iteration % 100, {})}
    response = client.post(f"{MODEL_PATH}/predict", json=body, headers=headers).raise_for_status()
    return f"predictions by version {response.json()['version']}"


def _send_promotion(client: httpx.Client, iteration: int) -> str:
    client.post(f"{MODEL_PATH}/versions/{1 + iteration % 2}/promote").raise_for_status()
    return "version swaps"


def _send_edit(client: httpx.Client, iteration: int) -> str:
    if iteration % 2:
        client.delete(f"{MODEL_PATH}/cases/soak-{iteration - 1}").raise_for_status()
    else:
        case = {"id": f"soak-{iteration}", "features": QUERIES[iteration % len(QUERIES)], "value": 10_000}
        client.post(f"{MODEL_PATH}/cases", json={"cases": [case], "confirm": True}).raise_for_status()
    return "edits"


def _repeat_operation(server: Server, operation: Operation, interval: float, deadline: float) -> Counter[str]:
    counts, start_time, iteration = Counter[str](), time.monotonic(), 0
    with httpx.Client(base_url=server.url, headers=server.client.headers, timeout=60, trust_env=False) as client:
        while time.monotonic() < deadline:
            try:
                counts[operation(client, iteration)] += 1
            except httpx.HTTPError as error:
                counts["failed"] += 1
                click.echo(error.response.text if isinstance(error, httpx.HTTPStatusError) else repr(error))
            iteration += 1
            time.sleep(max(0, start_time + iteration * interval - time.monotonic()))
    return counts


@click.command(help=__doc__)
@click.option("--minutes", default=10.0, show_default=True)
@click.option("--rate", default=100.0, show_default=True, help="Prediction requests per second.")
def main(minutes: float, rate: float) -> None:
    schedule = [(_send_prediction, PREDICTION_THREAD_COUNT / rate)] * PREDICTION_THREAD_COUNT
    schedule += [(_send_promotion, PROMOTION_INTERVAL_SECONDS), (_send_edit, EDIT_INTERVAL_SECONDS)]
    with start_example_server("--workers", 2, version_count=2) as server, ThreadPoolExecutor(len(schedule)) as pool:
        children = psutil.Process(server.process.pid).children()
        workers = [child for child in children if "spawn_main" in str(child.cmdline())]
        deadline, megabytes = time.monotonic() + 60 * minutes, []
        click.echo(f"Started at {time.strftime('%X')}")
        futures = [pool.submit(_repeat_operation, server, *entry, deadline) for entry in schedule]
        while time.monotonic() < deadline:
            megabytes.append(sum(worker.memory_info().rss for worker in workers) / 1e6)
            time.sleep(1)
        counts = sum((future.result() for future in futures), Counter[str]())

    medians = [np.median(samples) for samples in np.array_split(megabytes, 10)]
    for name, count in sorted({"failed": 0, **counts}.items()):
        click.echo(f"{count:8,} {name}")
    print("MB of both workers, by tenth of the run:", *(f"{median:.0f}" for median in medians))
    raise SystemExit(bool(counts["failed"] or medians[-1] > medians[2] * (1 + MAX_MEMORY_GROWTH)))


if __name__ == "__main__":
    main()
