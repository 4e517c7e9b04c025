"""Studies on a real Dask scheduler with real workers."""

import json
import os
import shutil
import socket
import ssl
import subprocess
import sys

import dask
import psutil
import pytest
from distributed import Client

from deltamodels.errors import InputError
from deltamodels.jobs.coordinator import create_executor, run_jobs_in_background
from deltamodels.jobs.executors.base import FINAL_STEP
from deltamodels.jobs.offline import run_studies
from deltamodels.jobs.settings import validate_scheduler_address
from deltamodels.studies.kinds import parse_spec
from tests.jobs.clusters import Cluster, create_tls_keys, stop_process
from tests.jobs.fake_tasks import (
    SENSITIVE_CELL,
    TABLE_TEXT,
    create_fake_executor,
    read_attempts,
    read_finished_numbers,
    start_coordinator_process,
    submit_job,
    unblock_job,
)
from tests.jobs.studies import KNN_SPEC, NETWORK_SPEC, make_cars_csv, parse_cells, read_cells
from tests.support.errors import raises_code
from tests.support.processes import run_cli, start_server
from tests.support.waiting import is_process_alive, wait_for_job, wait_until

CURVE_SPEC = {"kind": "learning_curve", "target": "price", "learners": ["linear"], "anchors": [20, 80], "folds": 3}
TLS_PREFIX = "DASK_DISTRIBUTED__COMM__TLS__"
# A sitecustomize.py that hides a directory from a process and its children, as if they ran on another machine.
HIDE_DIRECTORY_SCRIPT = """import sys
def deny_access(event, arguments):
    if event in ("open", "os.listdir", "os.scandir", "sqlite3.connect") and str(arguments[0]).startswith({!r}):
        raise FileNotFoundError(2, "On another machine")
sys.addaudithook(deny_access)
"""
# A worker preload that delays one handler's table uploads until the file "unblocked" exists.
DELAY_UPLOAD_SCRIPT = """import asyncio, pathlib
def dask_setup(worker):
    handler, directory = worker.handlers[{handler_name!r}], pathlib.Path({directory!r})
    async def handle_with_delay(comm, **message):
        is_upload = "data" in message or {cell!r} in message["args"]
        while is_upload and not (directory / "unblocked").exists():
            (directory / "sent").touch()
            await asyncio.sleep(0.05)
        reply = handler(**message) if "data" in message else await handler(comm, **message)
        if is_upload:
            (directory / "received").touch()
        return reply
    worker.handlers[{handler_name!r}] = handle_with_delay
"""
# A worker preload that aborts the scheduler's "run" calls until the file "unblocked" exists.
ABORT_CALLS_SCRIPT = """import pathlib
def dask_setup(worker):
    handler = worker.handlers["run"]
    async def handle_or_abort(comm, **message):
        if pathlib.Path({directory!r}, "unblocked").exists():
            return await handler(comm, **message)
        comm.abort()
    worker.handlers["run"] = handle_or_abort
"""


@pytest.fixture
def cluster(tmp_path):
    """Return a cluster whose processes are not started yet."""
    with Cluster(tmp_path / "cluster") as dask_cluster:
        yield dask_cluster


@pytest.fixture
def local_directory(tmp_path):
    """Return a directory of the coordinator's machine that contains cars.csv."""
    (tmp_path / "local").mkdir()
    (tmp_path / "local" / "cars.csv").write_bytes(make_cars_csv())
    return tmp_path / "local"


@pytest.fixture
def remote_python_path(tmp_path, local_directory):
    """Return an import path entry that hides `local_directory` from a process."""
    (tmp_path / "remote").mkdir()
    (tmp_path / "remote" / "sitecustomize.py").write_text(HIDE_DIRECTORY_SCRIPT.format(str(local_directory)))
    return tmp_path / "remote"


def run_jobs_on_cluster(queue, cluster):
    return run_jobs_in_background(queue.directory, create_executor(create_fake_executor(1), cluster.address))


def start_cluster(cluster, python_path=None, worker_count=1, **worker_options):
    """Start a scheduler and `worker_count` workers with `python_path`, and return their processes."""
    return cluster.start_scheduler(python_path), [
        cluster.start_worker(python_path, **worker_options) for _ in range(worker_count)
    ]


def create_fake_distribution(directory, name, version):
    """Return an import path entry in `directory` that declares `version` of the package `name` as installed."""
    metadata_directory = directory / name / f"{name}-{version}.dist-info"
    metadata_directory.mkdir(parents=True)
    (metadata_directory / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    return metadata_directory.parent


def wait_for_stage(queue, job_id, *codes):
    """Wait until the stage of `job_id` has one of `codes`, and return its text."""

    def get_matching_stage():
        progress = queue.get(job_id).progress
        return progress.stage if progress.stage_code in codes else None

    return wait_until(get_matching_stage)


def count_retries(queue, job_id):
    """Return the total (deaths, interruptions) of the units of `job_id`."""
    return tuple(queue._execute("SELECT sum(deaths), sum(interruptions) FROM units WHERE job = ?", job_id)[0])


def run_study(directory, output_name, spec, **options):
    [job] = run_studies([(parse_spec(spec | {"table": "cars.csv"}), directory / output_name)], 1, directory, **options)
    assert (job.state, job.result["failed_cells"]) == ("succeeded", 0)
    return read_cells(directory / output_name)


@pytest.mark.parametrize("spec", [KNN_SPEC, CURVE_SPEC], ids=["factorial", "curves"])
def test_cells_match_local_run_after_worker_kill_and_scheduler_restart(
    cluster, local_directory, remote_python_path, spec
):
    spec = spec | {"seeds": {"min": 1, "max": 25}}
    scheduler, workers = start_cluster(cluster, remote_python_path, worker_count=2)

    def restart_cluster():
        scheduler.kill()
        for worker in workers:  # Dask workers exit with their scheduler, so they need a restart too.
            worker.wait(60)
        start_cluster(cluster, remote_python_path, worker_count=2)

    failures = [(5, workers[0].kill), (20, restart_cluster)]  # (finished unit count, action)

    def inject_failure(jobs):
        if failures and failures[0][0] <= jobs[0].progress.done < jobs[0].units:
            _, action = failures.pop(0)
            action()

    cluster.wait_for_workers(2)
    cells = run_study(local_directory, "dask", spec, watch=inject_failure, scheduler=cluster.address)

    assert failures == []
    assert cells == run_study(local_directory, "local", spec)


def test_server_trains_networks_on_cluster_without_loading_tensorflow(cluster, local_directory, remote_python_path):
    spec = NETWORK_SPEC | {"methods": ["difference"], "test_size": [0.2]}
    start_cluster(cluster, remote_python_path)

    with start_server(local_directory / "home", "--scheduler", cluster.address) as server:
        server.client.put("/v1/tables/cars", content=make_cars_csv())
        study_id = server.client.post("/v1/studies", json=spec | {"table": "cars"}).json()["id"]
        wait_until(lambda: server.client.get(f"/v1/jobs/{study_id}").json()["finished_at"])
        cells = parse_cells(server.client.get(f"/v1/studies/{study_id}/results").text)
        [local_worker] = psutil.Process(server.process.pid).children()
        assert not any("tensorflow" in region.path for region in local_worker.memory_maps())
        mapped_paths = [region.path for region in psutil.Process(server.process.pid).memory_maps()]

    assert [path for path in mapped_paths if "tensorflow" in path or "matplotlib" in path] == []
    assert cells == run_study(local_directory, "local", spec)


def test_table_is_uploaded_once_and_cancel_kills_units_and_deletes_it(cluster, queue, monkeypatch):
    monkeypatch.setattr("deltamodels.jobs.executors.dask.CHUNK_BYTES", 7)
    start_cluster(cluster, threads=2)
    other_job_id = submit_job(queue, ["block"])
    job_id = submit_job(queue, ["succeed", "kill", "block"])
    with run_jobs_on_cluster(queue, cluster):
        wait_until(lambda: len(cluster.find_files("streets.csv")) == 2)
        table_paths = cluster.find_files("streets.csv")
        [blocked_pid] = wait_until(lambda: [pid for number, pid in read_attempts(queue, job_id) if number == 2])
        assert cluster.find_files("streets.csv") == table_paths
        wait_until(lambda: [path.read_text() for path in table_paths] == [TABLE_TEXT] * 2, 10)

        queue.cancel(job_id)
        wait_until(lambda: not is_process_alive(blocked_pid) and len(cluster.find_files("streets.csv")) == 1)

        unblock_job(queue, job_id)
        unblock_job(queue, other_job_id)
        queue.resume(job_id)
        assert wait_for_job(queue, other_job_id).state == "succeeded"
        assert wait_for_job(queue, job_id).progress.failed == 1
        assert "SIGKILL" in list(queue.iter_finished_units(job_id))[1][2]
        wait_until(lambda: not cluster.find_files("streets.csv"))
        *unit_attempts, (last_number, last_pid) = read_attempts(queue, job_id)
        assert (last_number, psutil.Process(last_pid).ppid()) == (FINAL_STEP, os.getpid())
        wait_until(lambda: not any(is_process_alive(pid) for _, pid in unit_attempts))


def test_worker_stops_units_and_deletes_tables_of_killed_coordinator(cluster, queue):
    start_cluster(cluster)
    job_id = submit_job(queue, ["block"])

    with start_coordinator_process(queue, cluster.address) as coordinator:
        [(_, pid)] = wait_until(lambda: read_attempts(queue, job_id))
        assert len(cluster.find_files("streets.csv")) == 1
        coordinator.kill()

    wait_until(lambda: not is_process_alive(pid) and not cluster.find_files("streets.csv"))


@pytest.mark.parametrize("handler_name", ["update_data", "run"])
def test_cancel_during_upload_leaves_no_table_on_worker(cluster, queue, tmp_path, handler_name):
    script = DELAY_UPLOAD_SCRIPT.format(
        handler_name=handler_name, directory=str(tmp_path), cell=SENSITIVE_CELL.encode()
    )
    (tmp_path / "delay_upload.py").write_text(script)
    start_cluster(cluster, options=["--preload", tmp_path / "delay_upload.py"])
    job_id = submit_job(queue, ["block"])
    with run_jobs_on_cluster(queue, cluster):
        wait_until((tmp_path / "sent").exists)
        queue.cancel(job_id)
        wait_until(lambda: any("Remove client" in log for log in cluster.read_logs()))
    (tmp_path / "unblocked").touch()
    wait_until((tmp_path / "received").exists)

    def has_table_data(dask_worker):
        from deltamodels.jobs.executors.dask_worker import _workspaces

        return SENSITIVE_CELL in repr(dict(dask_worker.data)) or bool(_workspaces)

    with Client(cluster.address, set_as_default=False) as client:
        wait_until(lambda: list(client.run(has_table_data).values()) == [False], 10)


def test_upload_write_error_fails_study_without_logging_rows(cluster, queue):
    start_cluster(cluster)
    cluster.wait_for_workers(1)
    [worker_directory] = [path for path in cluster.directory.glob("worker-*/*/worker-*") if path.is_dir()]
    shutil.rmtree(worker_directory)

    with run_jobs_on_cluster(queue, cluster):
        assert wait_for_job(queue, submit_job(queue, ["succeed"])).error_code == "io_error"

    assert not any(SENSITIVE_CELL in log for log in cluster.read_logs())


def test_slot_keeps_one_process_when_switching_studies(cluster, queue):
    _, [worker] = start_cluster(cluster, threads=2)
    first_id = submit_job(queue, ["block", *[0.1] * 600])
    with run_jobs_on_cluster(queue, cluster):
        wait_until(lambda: len({pid for _, pid in read_attempts(queue, first_id)}) == 2)
        second_id = submit_job(queue, ["block"])
        wait_until(lambda: read_attempts(queue, second_id))

        assert len(psutil.Process(worker.pid).children()) == 2


def test_unreachable_worker_is_reported_and_retried(cluster, queue, tmp_path):
    (tmp_path / "abort_calls.py").write_text(ABORT_CALLS_SCRIPT.format(directory=str(tmp_path)))
    start_cluster(cluster, options=["--preload", tmp_path / "abort_calls.py"])
    job_id = submit_job(queue, ["succeed"])
    with run_jobs_on_cluster(queue, cluster):
        assert "tcp://127.0.0.1" in wait_for_stage(queue, job_id, "worker_unreachable")
        (tmp_path / "unblocked").touch()

        job = wait_for_job(queue, job_id)

    assert (job.state, job.progress.stage, job.progress.stage_code) == ("succeeded", None, None)


def test_study_reports_cluster_problems_without_using_attempts(cluster, queue, tmp_path, monkeypatch):
    monkeypatch.setattr("deltamodels.jobs.executors.dask.CONNECT_TIMEOUT_SECONDS", 2)
    other_release_path = create_fake_distribution(tmp_path, "deltamodels", "99.1")
    other_numpy_path = create_fake_distribution(tmp_path, "numpy", "99.2")
    job_id = submit_job(queue, ["block"] * 2)
    training_id = submit_job(queue, [], kind="training")
    with run_jobs_on_cluster(queue, cluster):
        assert wait_for_job(queue, training_id).state == "succeeded"
        assert cluster.address in wait_for_stage(queue, job_id, "scheduler_unreachable")
        scheduler = cluster.start_scheduler(other_release_path)
        stage = wait_for_stage(queue, job_id, "scheduler_version_mismatch")
        assert cluster.address in stage
        assert "deltamodels 99.1" in stage
        stop_process(scheduler)
        scheduler = cluster.start_scheduler()
        wait_for_stage(queue, job_id, "no_workers")
        for python_path, code, expected_version in (
            (other_release_path, "worker_version_mismatch", "deltamodels 99.1"),
            (other_numpy_path, "worker_library_mismatch", "numpy 99.2"),
        ):
            worker = cluster.start_worker(python_path)
            assert expected_version in wait_for_stage(queue, job_id, code)
            stop_process(worker)
        assert queue.get(job_id).state == "queued"
        assert read_attempts(queue, job_id) == cluster.find_files("streets.csv") == []

        worker = cluster.start_worker()
        wait_until(lambda: read_attempts(queue, job_id) and not queue.get(job_id).progress.stage)
        scheduler.terminate()
        wait_for_stage(queue, job_id, "scheduler_disconnected", "scheduler_unreachable")
        scheduler.wait()
        worker.wait()
        _, [worker] = start_cluster(cluster)
        wait_until(lambda: len(read_attempts(queue, job_id)) == 2)
        assert count_retries(queue, job_id) == (0, 0)

        worker.kill()
        wait_until(lambda: count_retries(queue, job_id) == (0, 1))
        unblock_job(queue, job_id)
        cluster.start_worker()
        assert (wait_for_job(queue, job_id).state, read_finished_numbers(queue, job_id)) == ("succeeded", [0, 1])


def test_mutual_tls_accepts_only_client_with_cluster_certificate(local_directory, remote_python_path, tmp_path):
    cluster_keys, unrelated_keys = create_tls_keys(tmp_path / "trusted"), create_tls_keys(tmp_path / "unrelated")
    (local_directory / "spec.json").write_text(json.dumps(KNN_SPEC | {"table": "cars.csv"}))

    def run_with_keys(authority_keys, client_keys):
        paths = {"CA_FILE": authority_keys / "ca.pem"}
        if client_keys:
            paths |= {"CLIENT__CERT": client_keys / "client.pem", "CLIENT__KEY": client_keys / "client.key"}
        environment = os.environ | {TLS_PREFIX + name: str(path) for name, path in paths.items()}
        environment["DELTAMODELS_SCHEDULER"] = cluster.address
        return run_cli("study", "run", "spec.json", check=False, cwd=local_directory, env=environment)

    with Cluster(tmp_path / "cluster", cluster_keys) as cluster:
        start_cluster(cluster, remote_python_path)
        cluster.wait_for_workers(1)
        for authority_keys, client_keys, expected_code in (
            (cluster_keys, None, "tls_certificate_required"),
            (cluster_keys, unrelated_keys, "scheduler_disconnected"),
            (unrelated_keys, cluster_keys, "scheduler_untrusted"),
        ):
            result = run_with_keys(authority_keys, client_keys)
            assert (result.returncode, "Traceback" in result.stderr) == (1, False)
            assert result.stderr.endswith(f"[{expected_code}]\n")

        # The scheduler itself also rejects a client without a certificate.
        context = ssl.create_default_context(cafile=cluster_keys / "ca.pem")
        context.check_hostname = False
        with context.wrap_socket(socket.socket()) as connection, pytest.raises(ssl.SSLError) as raised:  # noqa: PT012
            connection.connect(("127.0.0.1", cluster.port))
            connection.recv(1)
        assert raised.value.reason == "TLSV13_ALERT_CERTIFICATE_REQUIRED"

        assert run_with_keys(cluster_keys, cluster_keys).returncode == 0
    assert [cell["error"] for cell in read_cells(local_directory / "spec-results")] == [""] * 4


@pytest.mark.parametrize(
    ("address", "expected_code"),
    [
        ("tcp://scheduler.invalid:8786", "tls_required"),
        ("tcp://127.0.0.1@scheduler.invalid:8786", "invalid_url"),
        ("127.0.0.1:8786", "invalid_url"),
        ("tcp://127.0.0.1", "invalid_url"),
        ("tcp://127.0.0.1:port", "invalid_url"),
        ("ws://127.0.0.1:8786", "invalid_url"),
    ],
)
def test_validate_scheduler_address_rejects_insecure_or_malformed_address(address, expected_code):
    with raises_code(expected_code, InputError):
        validate_scheduler_address(address)


@pytest.mark.parametrize(
    ("key_name", "expected_code"),
    [
        ("missing.key", "tls_file_unreadable"),
        ("worker.key", "invalid_tls_configuration"),
        (None, "invalid_tls_configuration"),
    ],
)
def test_validate_scheduler_address_rejects_invalid_client_key(tmp_path, key_name, expected_code):
    keys_directory = create_tls_keys(tmp_path / "authority")
    file_names = {"ca-file": "ca.pem", "client.cert": "client.pem", "client.key": key_name}
    config = {
        f"distributed.comm.tls.{option}": str(keys_directory / name) for option, name in file_names.items() if name
    }

    with dask.config.set(config), raises_code(expected_code, InputError) as raised:
        validate_scheduler_address("tls://127.0.0.1:8786")

    assert f"{TLS_PREFIX}CLIENT__KEY" in str(raised.value)


def test_serve_rejects_invalid_scheduler_address(tmp_path):
    result = run_cli("serve", "--home", tmp_path, "--port", 0, "--scheduler", "127.0.0.1", check=False)

    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1)
    assert result.stderr.endswith("[invalid_url]\n")


def test_server_without_scheduler_does_not_import_dask():
    script = "import sys, deltamodels_api.app as api; api.create_app(); sys.exit('dask' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
