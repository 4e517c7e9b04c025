"""Progress bars, notes and warnings, on standard error."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, repeat
from typing import TYPE_CHECKING, NoReturn

import click

if TYPE_CHECKING:
    from tqdm import tqdm

    from deltamodels.jobs.schemas import Job

STATUS_INTERVAL_SECONDS = 10


def format_diagnostics(label: str, messages: Sequence[str], codes: Sequence[str]) -> list[str]:
    """Return a line `label: message [code]` for each of `messages`. Format 1 stored messages without `codes`."""
    padded_codes = chain(codes, repeat("unclassified"))
    return [f"{label}: {message} [{code}]" for message, code in zip(messages, padded_codes, strict=False)]


def print_diagnostics(label: str, messages: Sequence[str], codes: Sequence[str]) -> None:
    """Print the lines of `format_diagnostics`."""
    for line in format_diagnostics(label, messages, codes):
        click.echo(line, err=True)


@contextmanager
def show_training_progress() -> Iterator[Callable[[float, str], None]]:
    """Yield a callback that updates a bar on a terminal, and otherwise prints a line per stage."""
    with _create_progress_bar() as bar:
        seen_stages: set[str] = set()

        def report_stage(fraction: float, stage: str) -> None:
            if not bar.disable:
                bar.n = fraction
                bar.set_description_str(stage)
            elif seen_stages and stage not in seen_stages:  # Omit the first stage, so an input error is one line.
                click.echo(f"{fraction:4.0%} {stage}", err=True)
            seen_stages.add(stage)

        yield report_stage


@contextmanager
def show_job_progress() -> Iterator[Callable[[Sequence[Job]], None]]:
    """Yield a callback that updates a bar on a terminal, and otherwise prints periodically and on state changes."""
    with _create_progress_bar() as bar:
        next_print_time, printed_states = 0.0, None

        def report_jobs(jobs: Sequence[Job]) -> None:
            nonlocal next_print_time, printed_states
            states = [(job.state, job.progress.stage) for job in jobs]
            if not bar.disable:
                bar.n = sum(job.progress.done for job in jobs) / sum(job.progress.total for job in jobs)
                bar.set_description_str(format_job_status(jobs))
            elif states != printed_states or time.monotonic() >= next_print_time:
                next_print_time, printed_states = time.monotonic() + STATUS_INTERVAL_SECONDS, states
                click.echo(format_job_status(jobs), err=True)

        yield report_jobs


def format_job_status(jobs: Sequence[Job]) -> str:
    """Summarize `jobs` in one line, such as `running, 120 of 209 units, about 01:05 left`."""
    done_count, total_count = sum(job.progress.done for job in jobs), sum(job.progress.total for job in jobs)
    amount = f"{done_count:,} of {total_count:,} units" if jobs[0].units else f"{done_count}%"
    if len(jobs) > 1:
        return f"{sum(job.is_finished for job in jobs)} of {len(jobs)} studies finished, {amount}"
    progress = jobs[0].progress
    parts = [jobs[0].state, amount, f"{progress.failed:,} failed" if progress.failed else None, progress.stage]
    if progress.seconds_left:
        minutes, seconds = divmod(round(progress.seconds_left), 60)
        parts.append(f"about {minutes:02}:{seconds:02} left")
    return ", ".join(filter(None, parts))


def _create_progress_bar() -> tqdm[NoReturn]:
    from tqdm import tqdm

    bar_format = "{percentage:3.0f}% |{bar:30}| {elapsed} {desc}"
    return tqdm(total=1, bar_format=bar_format, leave=False, disable=not sys.stderr.isatty())
