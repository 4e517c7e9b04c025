"""Timing and output formatting for the benchmarks."""

import os
import platform
import re
import statistics
import time
from collections.abc import Callable, Iterable
from pathlib import Path


def time_call(function: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> float:
    """Return the seconds on `clock` that one call of `function` takes."""
    start_time = clock()
    function()
    return clock() - start_time


def measure_median(measure_seconds: Callable[[], float], budget_seconds: float = 0.7, max_runs: int = 30) -> float:
    """Return the median of the runs that start within `budget_seconds`. The first of several runs is a warm-up."""
    durations = [measure_seconds()]
    while sum(durations) < budget_seconds and len(durations) < max_runs:
        durations.append(measure_seconds())
    return statistics.median(durations[1:] or durations)


def measure_call(function: Callable[[], object], budget_seconds: float = 0.7, max_runs: int = 30) -> float:
    """Return the median seconds per call of `function`, repeated as in `measure_median`."""
    return measure_median(lambda: time_call(function), budget_seconds, max_runs)


def format_number(number: float) -> str:
    """Format `number` with two significant digits or all integer digits: 0.042, 4.2, 42, 4,200."""
    return f"{number:,.0f}" if number >= 9.95 else f"{number:#.2g}"


def format_duration(seconds: float) -> str:
    """Format `seconds` in s, or in ms if below one."""
    return f"{format_number(seconds)} s" if seconds >= 1 else f"{format_number(1000 * seconds)} ms"


def format_table(header: Iterable[str], rows: Iterable[Iterable[object]], label_count: int = 1) -> str:
    """Format a padded Markdown table. The first `label_count` columns are left-aligned, the rest right-aligned."""
    lines = [list(map(str, row)) for row in (header, *rows)]
    widths = [max(3, *map(len, cells)) for cells in zip(*lines, strict=True)]
    lines.insert(1, ["-" * (width - 1) + ("-" if index < label_count else ":") for index, width in enumerate(widths)])
    template = " | ".join(f"{{:{'<' if index < label_count else '>'}{width}}}" for index, width in enumerate(widths))
    return "\n".join(f"| {template.format(*cells)} |" for cells in lines)


def describe_hardware() -> str:
    """Return the number of usable cores and the CPU model."""
    cpuinfo = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return f"{os.process_cpu_count()} cores of {match[1] if match else platform.machine()}"
