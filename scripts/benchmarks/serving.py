"""Measure queries per second of one server worker for each request type, relative to an empty FastAPI route."""

from collections import defaultdict
from pathlib import Path
from statistics import median

import click
import psutil

from scripts.benchmarks import load_generator
from scripts.benchmarks.load_generator import NOOP_LABEL, PREDICT_PATH, generate_load, prepare_model, start_noop_server
from scripts.benchmarks.timing import describe_hardware, format_table
from tests.support.processes import start_server

PAPER_OPTIONS = {"method": "difference_context", "nte": 5}
MAX_BATCH_SIZE = 1000


@click.command(help=__doc__)
@load_generator.add_load_options
def main(table: Path, target: str, home: Path | None, connections: int, seconds: int, rounds: int) -> None:
    with (
        prepare_model(table, target, home) as (home, queries),
        start_noop_server() as peer,
        start_server(home) as server,
    ):
        batch_size = min(MAX_BATCH_SIZE, len(queries))
        scenarios: dict[str, tuple[int, dict]] = {
            NOOP_LABEL: (1, {}),
            "difference_context, nte 5": (1, PAPER_OPTIONS),
            "the same, explained by features": (1, PAPER_OPTIONS | {"explain": "features"}),
            "twin, nte 5": (1, {"method": "twin", "nte": 5}),
            "twin, default nte": (1, {"method": "twin"}),
            "twin, explained by features": (1, {"method": "twin", "explain": "features"}),
            f"difference_context, {batch_size:,} per request": (batch_size, PAPER_OPTIONS),
        }
        # Interleave the scenarios, so that changes in machine load affect all of them equally.
        rates = defaultdict(list)
        for _ in range(rounds):
            for name, (size, options) in scenarios.items():
                url = (peer if name == NOOP_LABEL else server).url + PREDICT_PATH
                offsets = range(0, len(queries) - size + 1, size)
                bodies = [{"queries": queries[offset : offset + size], **options} for offset in offsets]
                connection_counts = [connections, 1] if size == 1 else [1]
                for count in connection_counts:
                    rates[name, count].append(size * generate_load(url, bodies, count, seconds).requests_per_second)
        resident_bytes = psutil.Process(server.process.pid).memory_info().rss

    def format_rate(name: str, connection_count: int) -> tuple[str, str]:
        if (name, connection_count) not in rates:
            return "", ""
        rate = median(rates[name, connection_count])
        return f"{rate:,.0f}", f"{rate / median(rates[NOOP_LABEL, connection_count]):.2f}"

    header = ["queries per second", f"{connections} connections", "to peer", "1 connection", "to peer"]
    rows = [[name, *format_rate(name, connections), *format_rate(name, 1)] for name in scenarios]
    click.echo(f"{describe_hardware()}\n{format_table(header, rows)}\nFinal server RSS: {resident_bytes / 1e6:.0f} MB")
