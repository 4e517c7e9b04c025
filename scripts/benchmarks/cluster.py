"""Measure the per-unit overhead of the coordinator and the Dask scheduler, which limits the number of workers.

The units do no work, and return as many bytes as a unit of the paper's grid.
"""

import asyncio
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import psutil

from deltamodels.jobs.coordinator import run_coordinator
from deltamodels.jobs.executors.base import Executor, Task
from deltamodels.jobs.executors.dask import DaskExecutor
from deltamodels.jobs.executors.local import LocalExecutor
from deltamodels.jobs.queue import JobQueue
from deltamodels.jobs.schemas import JobRequest, JobUnit
from scripts.benchmarks.timing import describe_hardware, format_number, format_table
from tests.jobs.clusters import Cluster, create_tls_keys

REQUEST_BYTES, RESULT_BYTES = 2000, 30_000
WARMUP_FRACTION = 0.25
NOOP_FUNCTION = "scripts.benchmarks.cluster:run_noop_task"


def run_noop_task(task: Task, report_progress: object) -> bytes:
    """Return a dummy result for `task`."""
    return b"{}" if task.is_final else bytes(RESULT_BYTES)


class _UnitTimer:
    """Samples wall time, this process's CPU time and the scheduler's after the warm-up and after the last unit."""

    def __init__(self, unit_count: int, scheduler: psutil.Process | None = None) -> None:
        self.unit_count, self._scheduler = unit_count, scheduler
        self._samples: list[tuple[float, ...]] = []

    def record_progress(self, done_count: int) -> None:
        if len(self._samples) < 2 and done_count >= self.unit_count * (1 if self._samples else WARMUP_FRACTION):
            scheduler_seconds = sum(self._scheduler.cpu_times()[:2]) if self._scheduler else 0
            self._samples.append((done_count, time.perf_counter(), time.process_time(), scheduler_seconds))

    def compute_ms_per_unit(self) -> list[float]:
        unit_count, *durations = (last - first for first, last in zip(*self._samples, strict=True))
        return [1000 * seconds / unit_count for seconds in durations]


def _time_coordinator(executor: Executor, timer: _UnitTimer) -> list[float]:
    units = [JobUnit(None, 1, 1, str(index // 11)) for index in range(timer.unit_count)]
    request = JobRequest("study", "empty", {"spec": "x" * REQUEST_BYTES, "tables": {}}, units)
    with TemporaryDirectory() as directory, JobQueue(Path(directory)) as queue:
        job_id, next_poll_time = queue.submit(lambda _: request).id, 0.0

        def is_finished() -> bool:
            nonlocal next_poll_time
            if time.monotonic() < next_poll_time:
                return False
            next_poll_time, job = time.monotonic() + 0.02, queue.get(job_id)
            timer.record_progress(job.progress.done)
            return job.is_finished

        run_coordinator(Path(directory), executor, is_finished)
    return timer.compute_ms_per_unit()


async def _time_bare_dask(address: str, slot_count: int, timer: _UnitTimer) -> list[float]:
    """Time `submit` and `result` without storage, with one task in flight per slot."""
    from distributed import Client  # Not at module level, because local workers import this module.

    unit_indices, done_count = iter(range(timer.unit_count)), 0

    async def run_slot() -> None:
        nonlocal done_count
        for _ in unit_indices:
            await client.submit(bytes, RESULT_BYTES, pure=False)
            done_count += 1
            timer.record_progress(done_count)

    async with Client(address, asynchronous=True) as client:
        await asyncio.gather(*(run_slot() for _ in range(slot_count)))
    return timer.compute_ms_per_unit()


@click.command(help=__doc__)
@click.option("--units", default=400, show_default=True, help="Units per run. Some runs use a multiple of this.")
@click.option("--unit-seconds", default=0.2, show_default=True, help="The unit duration assumed in the last column.")
@click.option("--threads", default=8, show_default=True, help="Threads per Dask worker in the last two rows.")
def main(units: int, unit_seconds: float, threads: int) -> None:
    import dask

    results = []
    for unit_count in (units, 10 * units):
        local_times = _time_coordinator(LocalExecutor(2, function=NOOP_FUNCTION), _UnitTimer(unit_count))
        results.append((f"in local processes, {unit_count:,}", 2, local_times))
    with TemporaryDirectory() as directory:
        key_directory = create_tls_keys(Path(directory, "authority"))
        tls_files = {"ca-file": "ca.pem", "client.cert": "client.pem", "client.key": "client.key"}
        dask.config.set({f"distributed.comm.tls.{key}": str(key_directory / name) for key, name in tls_files.items()})
        for thread_count, unit_count in ((1, units), (threads, 4 * units)):
            with Cluster(Path(directory, str(unit_count)), key_directory) as cluster:
                scheduler, slot_count = psutil.Process(cluster.start_scheduler().pid), 2 * thread_count
                for _ in range(2):
                    cluster.start_worker(threads=thread_count)
                cluster.wait_for_workers(2)
                bare_timer = _UnitTimer(unit_count, scheduler)
                bare_times = asyncio.run(_time_bare_dask(cluster.address, slot_count, bare_timer))
                executor = DaskExecutor(cluster.address, LocalExecutor(1, function=NOOP_FUNCTION))
                queue_times = _time_coordinator(executor, _UnitTimer(unit_count, scheduler))
                results += [("bare Dask", slot_count, bare_times), ("on Dask", slot_count, queue_times)]
    rows = []
    for label, slot_count, (wall_ms, *cpu_ms) in results:
        max_workers = 1000 * unit_seconds / max(cpu_ms)
        rows.append([label, slot_count, *map(format_number, (wall_ms * slot_count, *cpu_ms, max_workers))])
    header = ["units run", "slots", "a slot's wait, ms", "coordinator CPU, ms", "scheduler CPU, ms", "max workers"]
    click.echo(f"{format_table(header, rows)}\n{describe_hardware()}")
