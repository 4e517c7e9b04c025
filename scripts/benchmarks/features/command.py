"""Time every feature against its peer on generated tables, and print the largest ratios first."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import click

from scripts.benchmarks.features import harness
from scripts.benchmarks.features.workloads import FEATURES
from scripts.benchmarks.timing import describe_hardware, format_duration, format_number, format_table

INTERFACES, ROW_MULTIPLIERS = ("http", "cli", "python"), (1, 10)


class Measurement(NamedTuple):
    """The cost of one feature through one interface on one table."""

    seconds: float
    megabytes: float
    peer_ratio: float


type Results = dict[tuple[str, str], dict[tuple[str, int], Measurement]]
"""The outer key is (feature, interface) and the inner key is (shape, row multiplier)."""


def _iter_measurements(
    features: Sequence[str], shapes: Sequence[str], interfaces: Sequence[str], cache_directory: Path | None
) -> Iterator[tuple[str, str, str, int, Measurement]]:
    with TemporaryDirectory() as directory, harness.Harness(Path(directory)) as session:
        for shape, multiplier in product(shapes, ROW_MULTIPLIERS):
            table = harness.TableFixture(session, shape, multiplier, Path(cache_directory or directory).absolute())
            for feature in FEATURES:
                if feature not in features or (feature == "start" and (shape, multiplier) != (shapes[0], 1)):
                    continue
                workload = FEATURES[feature].build_workload(session, table)
                operations = {name: getattr(workload, name) for name in interfaces if getattr(workload, name)}
                peer_seconds = harness.measure_cost(workload.peer).seconds if operations else 0
                for interface, operation in operations.items():
                    overhead_seconds = 0.0
                    if interface in workload.warmup_interfaces and multiplier == 1:
                        operation()
                    if interface == "http":
                        overhead_seconds = harness.measure_noop_request_seconds()
                        session.send_request("GET", "/health/ready")  # Start the server before timing.
                    elif interface == "cli" and workload.peer_imports:
                        overhead_seconds = harness.measure_import_seconds(workload.peer_imports)
                    cost = harness.measure_cost(operation)
                    peer_ratio = cost.seconds / (peer_seconds + overhead_seconds)
                    yield feature, interface, shape, multiplier, Measurement(*cost, peer_ratio)


def _format_results(results: Results, shapes: Sequence[str]) -> str:
    rows, max_ratios = [], {key: max(cell.peer_ratio for cell in row.values()) for key, row in results.items()}
    for feature, interface in sorted(results, key=lambda key: -max_ratios[key]):
        measurements, cells = results[feature, interface], []
        for shape in shapes:
            base, scaled = (measurements.get((shape, multiplier)) for multiplier in ROW_MULTIPLIERS)
            cells.append(f"{format_duration(base.seconds)} ({format_number(base.peer_ratio)}×)" if base else "")
            if base and scaled:
                cells.append(f"{format_number(scaled.seconds / base.seconds)} ({format_number(scaled.peer_ratio)}×)")
            else:
                cells.append("")
        peak_mb = max(measurement.megabytes for measurement in measurements.values())
        rows.append([feature, interface, FEATURES[feature].peer_label, *cells, f"{peak_mb:,.0f}" if peak_mb else ""])
    header = ["feature", "interface", "peer", *(name for shape in shapes for name in (shape, "growth")), "MB"]
    return format_table(header, rows, label_count=3)


def _make_filter_option(name: str, choices: Iterable[str]) -> Callable[[Callable], Callable]:
    choice = click.Choice(choices)
    return click.option(
        f"--{name}", f"{name}s", type=choice, multiple=True, default=list(choices), help="Default: all."
    )


@click.command(help=__doc__)
@_make_filter_option("feature", FEATURES)
@_make_filter_option("shape", harness.BASE_ROW_COUNTS)
@_make_filter_option("interface", INTERFACES)
@click.option("--keep", "cache_directory", type=Path, help="A directory that caches trained models between runs.")
def main(
    features: Sequence[str], shapes: Sequence[str], interfaces: Sequence[str], cache_directory: Path | None
) -> None:
    start_time = time.monotonic()
    results: Results = {}
    try:
        measurements = _iter_measurements(features, shapes, interfaces, cache_directory)
        for feature, interface, shape, multiplier, measurement in measurements:
            results.setdefault((feature, interface), {})[shape, multiplier] = measurement
            duration, ratio = format_duration(measurement.seconds), format_number(measurement.peer_ratio)
            click.echo(f"{shape} ×{multiplier} {feature} {interface}: {duration} ({ratio}×)", err=True)
    finally:  # Print partial results if the run is interrupted.
        click.echo(_format_results(results, shapes))
        click.echo(f"\n{describe_hardware()}; the run took {time.monotonic() - start_time:,.0f} s.")
