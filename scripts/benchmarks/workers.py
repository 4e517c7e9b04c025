"""Measure the throughput gain from a second worker, for each method and for an empty FastAPI route."""

from contextlib import ExitStack
from pathlib import Path
from statistics import quantiles

import click
import numpy as np

from scripts.benchmarks import load_generator
from scripts.benchmarks.load_generator import NOOP_LABEL, PREDICT_PATH, generate_load, prepare_model, start_noop_server
from scripts.benchmarks.timing import format_table
from tests.support.processes import start_server

SCENARIOS = (NOOP_LABEL, "difference_context", "twin")


@click.command(help=__doc__)
@load_generator.add_load_options
def main(table: Path, target: str, home: Path | None, connections: int, seconds: int, rounds: int) -> None:
    with prepare_model(table, target, home) as (home, queries), ExitStack() as stack:
        peers = [stack.enter_context(start_noop_server(workers)) for workers in (1, 2)]
        servers = [stack.enter_context(start_server(home, "--workers", workers)) for workers in (1, 2)]

        def measure_rates(scenario: str) -> list[float]:
            bodies = [{"queries": [query], "method": scenario, "nte": 5} for query in queries]
            urls = [server.url + PREDICT_PATH for server in (peers if scenario == NOOP_LABEL else servers)]
            return [generate_load(url, bodies, connections, seconds).requests_per_second for url in urls]

        # Interleaved, so that changes in machine load affect all scenarios equally. The first round is a warm-up.
        rates = np.array([[measure_rates(scenario) for scenario in SCENARIOS] for _ in range(rounds + 1)])[1:]

    gains, rows = rates[..., 1] / rates[..., 0] - 1, []  # Shape (rounds, scenario_count).
    for index, scenario in enumerate(SCENARIOS):
        lower, median, upper = quantiles(gains[:, index])
        median_rates = [f"{rate:,.0f}" for rate in np.median(rates[:, index], axis=0)]
        relative_gain = median / np.median(gains[:, 0])
        rows.append([scenario, *median_rates, f"{median:.0%} ({lower:.0%} to {upper:.0%})", f"{relative_gain:.0%}"])
    click.echo(format_table(["requests per second", "1 worker", "2 workers", "gain (quartiles)", "to peer"], rows))
