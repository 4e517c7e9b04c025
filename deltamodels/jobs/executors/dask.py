"""The executor that runs units on a Dask cluster, and final steps locally because they write to the home."""

import asyncio
import logging
import ssl
import threading
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, cast
from uuid import uuid4

from distributed import Client, Future
from distributed.comm import CommClosedError

from deltamodels.errors import Diagnostic, InputError
from deltamodels.jobs.executors.base import Event, Executor, Interrupted, Slot, Task
from deltamodels.jobs.executors.dask_worker import append_chunk, create_workspace, run_unit
from deltamodels.jobs.executors.local import LocalExecutor
from deltamodels.jobs.settings import is_secure_address
from deltamodels.studies.outputs import diff_library_versions, get_library_versions

CHUNK_BYTES = 4 << 20
MAX_CONCURRENT_UPLOADS = 4  # Each upload holds several copies of a chunk in memory, here and on the scheduler.
CONNECT_TIMEOUT_SECONDS = 10
RESPONSE_TIMEOUT_SECONDS = 60  # Reconnect if a connected scheduler does not respond within this time.
REFRESH_SECONDS = 0.5

_logger = logging.getLogger("deltamodels.jobs")


class RemoteWorker:
    """The Dask worker at `address`. Tasks are pinned to it, so that the coordinator controls placement and retries."""

    def __init__(self, client: Client, address: str, thread_count: int, upload_limit: asyncio.Semaphore) -> None:
        self._client = client
        self.address = address
        self.thread_count = thread_count
        self._upload_limit = upload_limit
        self._uploads: dict[str, asyncio.Task[Future[Any]]] = {}
        self._closed: asyncio.Future[None] = asyncio.Future()

    async def run_task(self, function: str, task: Task, thread_index: int) -> Event:
        """Run `task` with `function` in the slot `thread_index`, after uploading its job's tables once."""
        if task.job_id not in self._uploads:
            self._uploads[task.job_id] = asyncio.create_task(self._upload_tables(task))
        workspace_key = await self._wait_for_result(self._uploads[task.job_id])
        arguments = function, replace(task, directory=""), f"{self._client.id}/{thread_index}", workspace_key
        future = self._client.submit(run_unit, *arguments, workers=[self.address], pure=False)
        try:
            event: Event | None = await self._wait_for_result(asyncio.ensure_future(future.result()))
        finally:
            future.release()
        if event is None:
            raise FileNotFoundError("The worker no longer has the job's tables.")
        return event

    def release_tables(self, active_job_ids: Collection[str]) -> None:
        """Delete the worker's tables of all jobs other than `active_job_ids`."""
        for job_id in self._uploads.keys() - active_job_ids:
            self._uploads.pop(job_id).add_done_callback(_release_upload)

    def close(self) -> None:
        """Abort the calls of `run_task` and release all tables."""
        self._closed.cancel()
        self.release_tables(active_job_ids=())

    async def _upload_tables(self, task: Task) -> Future[Any]:
        """Upload the job's tables and return the future of the workspace key. Releasing it deletes the tables."""
        # Only the key is scattered, because Dask never frees data that arrives after its client has disconnected.
        key = f"deltamodels-{uuid4().hex}"
        key_future: Future[Any] = (await self._client.scatter({key: key}, workers=[self.address]))[key]
        await self._client.run(create_workspace, key, workers=[self.address])
        async with self._upload_limit:
            chunks = _iter_table_chunks(task)
            while named_chunk := await asyncio.to_thread(next, chunks, None):
                await self._client.run(append_chunk, key, *named_chunk, workers=[self.address])
        return key_future

    async def _wait_for_result(self, future: asyncio.Future[Any]) -> Any:
        """Wait for `future` or `close`. Never cancel `future`: Dask fetches several results in one shared call."""
        # Retrieving the exception prevents asyncio from logging it if the future is abandoned.
        future.add_done_callback(lambda _: future.cancelled() or future.exception())
        await asyncio.wait([future, self._closed], return_when=asyncio.FIRST_COMPLETED)
        if not future.done() or future.cancelled():
            raise ConnectionAbortedError
        return future.result()


class WorkerRegistry:
    """The accepted `workers` and the `rejections` of one `client`, by address. Each change calls `on_change`."""

    def __init__(self, client: Client, on_change: Callable[[WorkerRegistry], None]) -> None:
        self._client = client
        self._on_change = on_change
        self.workers: dict[str, RemoteWorker] = {}
        self.rejections: dict[str, Diagnostic] = {}
        self.pending_checks: dict[str, asyncio.Task[None]] = {}
        self._upload_limit = asyncio.Semaphore(MAX_CONCURRENT_UPLOADS)
        self._library_versions = get_library_versions()

    async def refresh_workers(self) -> None:
        """Remove the workers that have left the cluster, and start checking new and previously unreachable ones."""
        thread_counts: dict[str, int] = await self._client.nthreads()
        self.rejections = {address: reason for address, reason in self.rejections.items() if address in thread_counts}
        for address in self.workers.keys() - thread_counts.keys():
            self.remove_worker(self.workers[address])
        for address in self.pending_checks.keys() - thread_counts.keys():
            self.pending_checks[address].cancel()
        incompatible = [address for address, reason in self.rejections.items() if reason.code != "worker_unreachable"]
        for address in thread_counts.keys() - {*self.workers, *incompatible, *self.pending_checks}:
            self.pending_checks[address] = asyncio.create_task(self._add_worker(address, thread_counts[address]))
        self._on_change(self)

    def remove_worker(self, worker: RemoteWorker) -> None:
        """Remove `worker`. If it is still in the cluster, the next refresh adds it again without its tables."""
        worker.close()
        if self.workers.get(worker.address) is worker:
            del self.workers[worker.address]
            self._on_change(self)

    def close(self) -> None:
        """Cancel the pending checks and remove all workers."""
        for check in self.pending_checks.values():
            check.cancel()
        for worker in self.workers.values():
            worker.close()
        self.workers = {}

    async def _add_worker(self, address: str, thread_count: int) -> None:
        rejection: Diagnostic | None
        try:
            rejection = await self._check_worker(address)
        except OSError:
            message = f"the scheduler cannot connect to worker {address}; check its --host and --worker-port"
            rejection = Diagnostic(message, code="worker_unreachable")
        except Exception as error:
            rejection = Diagnostic(f"checking worker {address} raised {error!r}", code="worker_check_failed")
        finally:
            del self.pending_checks[address]
        if rejection:
            self.rejections[address] = rejection
        else:
            self.rejections.pop(address, None)
            self.workers[address] = RemoteWorker(self._client, address, thread_count, self._upload_limit)
        self._on_change(self)

    async def _check_worker(self, address: str) -> Diagnostic | None:
        """Return the reason to reject the worker at `address`, if there is one."""

        async def call_worker(*call: Any) -> Any:
            return (await self._client.run(*call, workers=[address]))[address]

        if not is_secure_address(address):
            return Diagnostic(f"worker {address} is on another machine and does not use TLS", code="tls_required")
        # The first call uses only the standard library, because another release may lack get_library_versions.
        if mismatch := await _compare_release(call_worker(version, "deltamodels")):
            return Diagnostic(f"worker {address} {mismatch}", code="worker_version_mismatch")
        if differences := diff_library_versions(self._library_versions, await call_worker(get_library_versions)):
            versions = ", ".join(f"{name} {actual} (expected {expected})" for name, expected, actual in differences)
            return Diagnostic(f"worker {address} has {versions}", code="worker_library_mismatch")
        return None


class SchedulerConnection:
    """A reconnecting client of `scheduler` that runs tasks with `function` and adds their outcomes to `events`.

    It has its own thread, so that a slow network never blocks the coordinator. The public members are for the
    coordinator's thread. A slot is a pair of a worker's address and a thread index.
    """

    def __init__(self, scheduler: str, function: str, events: SimpleQueue[tuple[Slot, Task, Event]]) -> None:
        # Dask logs a traceback for every failed call. `problem` reports the cause once instead.
        for name in ("distributed.client", "distributed.batched", "distributed.comm", "distributed.core"):
            logging.getLogger(name).setLevel(logging.CRITICAL)
        self._scheduler = scheduler
        self._function = function
        self._events = events
        self.slots: Collection[Slot] = ()
        self.active_job_ids: Collection[str] = ()
        self.problem: Diagnostic | None = Diagnostic(f"connecting to {scheduler}", code="scheduler_connecting")
        self.initial_error: Diagnostic | None = None  # The latest connection error, until the first success.
        self._has_connected = False
        self._registry: WorkerRegistry | None = None
        self._running_tasks: dict[Slot, asyncio.Task[None]] = {}
        self._close_event = asyncio.Event()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run_event_loop, name="job-cluster", daemon=True)
        self._thread.start()

    def start_task(self, slot: Slot, task: Task) -> None:
        """Start `task` in `slot`."""

        def schedule_task() -> None:
            self._running_tasks[slot] = asyncio.create_task(self._run_task(slot, task))

        self._loop.call_soon_threadsafe(schedule_task)

    def stop_task(self, slot: Slot) -> None:
        """Cancel the task in `slot`."""
        self._loop.call_soon_threadsafe(lambda: self._running_tasks[slot].cancel())

    def close(self) -> None:
        """Disconnect. The scheduler then releases all futures, which stops the units and deletes the tables."""
        self._loop.call_soon_threadsafe(self._close_event.set)
        self._thread.join(CONNECT_TIMEOUT_SECONDS)

    def _run_event_loop(self) -> None:
        async def run_until_closed() -> None:
            connection_task = asyncio.create_task(self._maintain_connection())
            await self._close_event.wait()
            connection_task.cancel()
            await asyncio.wait([connection_task])

        asyncio.run(run_until_closed(), loop_factory=lambda: self._loop)

    async def _maintain_connection(self) -> None:
        options = {"asynchronous": True, "set_as_default": False, "direct_to_workers": False}
        while not self._close_event.is_set():
            client = None
            try:
                client = Client(self._scheduler, timeout=CONNECT_TIMEOUT_SECONDS, **options)
                self._handle_disconnect(await self._monitor_cluster(client))
            except Exception as error:
                self._handle_disconnect(_describe_connection_error(self._scheduler, error))
            finally:
                if client:
                    with suppress(Exception):
                        await client.close()
            await asyncio.sleep(REFRESH_SECONDS)

    async def _monitor_cluster(self, client: Client) -> Diagnostic:
        """Track the workers for as long as the connection of `client` is usable, then return why it is not."""
        async with asyncio.timeout(RESPONSE_TIMEOUT_SECONDS):
            await client
            # The scheduler unpickles every task, so it needs the same release too.
            if mismatch := await _compare_release(client.run_on_scheduler(version, "deltamodels")):
                return Diagnostic(f"scheduler {self._scheduler} {mismatch}", code="scheduler_version_mismatch")
        self._has_connected, self.initial_error = True, None
        self._registry = registry = WorkerRegistry(client, self._update_slots)
        # Dask's automatic reconnection replaces this stream, but by then the scheduler has released the tables.
        stream = client.scheduler_comm
        while client.scheduler_comm is stream and not stream.closed() and not self._close_event.is_set():
            async with asyncio.timeout(RESPONSE_TIMEOUT_SECONDS):
                await registry.refresh_workers()
            for worker in registry.workers.values():
                worker.release_tables(self.active_job_ids)
            await asyncio.sleep(REFRESH_SECONDS)
        return Diagnostic(f"scheduler {self._scheduler} closed the connection", code="scheduler_disconnected")

    def _handle_disconnect(self, problem: Diagnostic) -> None:
        if self._registry:
            self._registry.close()
        self._registry, self.slots = None, ()
        if not self._has_connected:
            self.initial_error = problem
        self._set_problem(problem)

    def _update_slots(self, registry: WorkerRegistry) -> None:
        workers = registry.workers.values()
        self.slots = [(worker.address, index) for worker in workers for index in range(worker.thread_count)]
        if registry.rejections:
            reason = min(registry.rejections.values())
            message = f"Dask workers: {len(workers)} usable, {len(registry.rejections)} rejected; {reason}"
            self._set_problem(Diagnostic(message, reason.code))
        elif workers:
            self._set_problem(None)
        elif not registry.pending_checks:
            self._set_problem(Diagnostic("the cluster has no workers", code="no_workers"))

    def _set_problem(self, problem: Diagnostic | None) -> None:
        if problem and problem != self.problem:
            _logger.warning("Studies are delayed: %s.", problem)
        self.problem = problem

    async def _run_task(self, slot: Slot, task: Task) -> None:
        address, thread_index = cast(tuple[str, int], slot)
        registry = self._registry
        event: Event = Interrupted()
        if registry and (worker := registry.workers.get(address)):
            try:
                event = await worker.run_task(self._function, task, thread_index)
            except Exception as error:
                registry.remove_worker(worker)
                # A stopping scheduler closes its workers first. Wait to distinguish that from the loss of one worker.
                await asyncio.sleep(2 * REFRESH_SECONDS)
                if self._registry is registry:
                    event = Interrupted(f"{type(error).__name__} on Dask worker {address}")
        self._events.put((slot, task, event))


class DaskExecutor(Executor):
    """An executor that sends units to `scheduler` and final steps to `local_executor`.

    It is connected only while a job has unfinished units, so the cluster holds no data at other times. With
    `fail_fast`, a failure of the first connection raises InputError. All other cluster problems only delay units.
    """

    def __init__(self, scheduler: str, local_executor: LocalExecutor, fail_fast: bool = False) -> None:
        self._scheduler = scheduler
        self._local_executor = local_executor
        self._fail_fast = fail_fast
        self._connection: SchedulerConnection | None = None
        self._remote_tasks: dict[Slot, Task] = {}
        self._events: SimpleQueue[tuple[Slot, Task, Event]] = SimpleQueue()

    def get_problem(self) -> Diagnostic | None:
        """Return the current problem with the scheduler or its workers."""
        return self._connection.problem if self._connection else None

    def set_active_jobs(self, job_ids: Collection[str]) -> None:
        """Connect and keep the tables of `job_ids` on the workers, or disconnect if `job_ids` is empty."""
        if job_ids:
            if self._connection is None:
                self._connection = SchedulerConnection(self._scheduler, self._local_executor.function, self._events)
            self._connection.active_job_ids = job_ids
        elif self._connection:
            self._connection.close()
            self._connection, self._remote_tasks = None, {}

    def get_slots(self, is_final: bool) -> Collection[Slot]:
        """Return the local slots if `is_final`, and otherwise one slot per thread of each usable Dask worker."""
        if is_final:
            return self._local_executor.get_slots(is_final)
        return self._connection.slots if self._connection else ()

    def start_task(self, slot: Slot, task: Task) -> None:
        """Start `task` in the local or remote `slot`."""
        if task.is_final:
            self._local_executor.start_task(slot, task)
        else:
            assert self._connection
            self._remote_tasks[slot] = task
            self._connection.start_task(slot, task)

    def stop_task(self, slot: Slot) -> None:
        """Stop the task in the local or remote `slot`."""
        if self._connection and self._remote_tasks.pop(slot, None):
            self._connection.stop_task(slot)
        else:
            self._local_executor.stop_task(slot)

    def wait_for_event(self, timeout: float) -> tuple[Slot, Event] | None:
        """Wait up to `timeout` seconds for a local or remote event."""
        if self._fail_fast and self._connection and (error := self._connection.initial_error):
            raise InputError(f"The Dask cluster is unavailable: {error}.", code=error.code)
        if not self._remote_tasks:
            return self._local_executor.wait_for_event(timeout)
        if local_event := self._local_executor.wait_for_event(0):
            return local_event
        with suppress(Empty):
            slot, task, event = self._events.get(timeout=timeout)
            if self._remote_tasks.get(slot) is task:  # Otherwise the task was stopped.
                del self._remote_tasks[slot]
                return slot, event
        return None

    def close(self) -> None:
        """Disconnect from the scheduler and stop the local workers."""
        self.set_active_jobs(())
        self._local_executor.close()


def _iter_table_chunks(task: Task) -> Iterator[tuple[str, bytes]]:
    """Yield (relative path, chunk) for the tables of `task`. Skip a missing file, which the worker then reports."""
    for field, table in task.request["tables"].items():
        path = Path(task.directory, field, table["file"])
        if path.is_file():
            with path.open("rb") as file:
                while chunk := file.read(CHUNK_BYTES):
                    yield f"{field}/{path.name}", chunk


def _release_upload(upload: asyncio.Task[Future[Any]]) -> None:
    if not upload.cancelled() and not upload.exception():
        upload.result().release()


async def _compare_release(remote_version: Awaitable[str]) -> str | None:
    """Describe how the `remote_version` of deltamodels differs from the local version, if it does."""
    expected = version("deltamodels")
    try:
        actual = await remote_version
    except PackageNotFoundError:
        return f"does not have deltamodels installed (expected {expected})"
    return None if actual == expected else f"has deltamodels {actual} (expected {expected})"


def _describe_connection_error(scheduler: str, error: BaseException) -> Diagnostic:
    while error.__cause__ and not isinstance(error, TimeoutError):
        error = error.__cause__
    prefix = f"the connection to scheduler {scheduler}"
    if isinstance(error, ConnectionRefusedError):
        return Diagnostic(f"{prefix} was refused", code="scheduler_unreachable")
    if isinstance(error, TimeoutError):
        return Diagnostic(f"{prefix} timed out", code="scheduler_unreachable")
    if isinstance(error, ssl.SSLCertVerificationError):
        return Diagnostic(f"{prefix} failed verification: {error.verify_message}", code="scheduler_untrusted")
    if isinstance(error, ssl.SSLError | ConnectionError | CommClosedError):
        remedy = "accepts the client certificate" if scheduler.startswith("tls") else "requires a tls:// address"
        return Diagnostic(f"{prefix} was closed by the peer; check whether it {remedy}", code="scheduler_disconnected")
    return Diagnostic(f"{prefix} failed: {str(error) or type(error).__name__}", code="scheduler_unreachable")
