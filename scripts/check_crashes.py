"""Kill two server workers at random times during predictions, edits and promotions, and verify the stored data.

With --small-disk, a directory on a file system of a few megabytes, fill that file system instead of killing them.
"""

import multiprocessing
import os
import re
import shutil
import signal
import socket
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import click
import httpx
import uvicorn

from deltamodels import load_model
from deltamodels.datasets import EXAMPLE_CAR, make_synthetic_cars
from deltamodels.registry.promotion import publish_version
from deltamodels.storage.filesystem import Home
from deltamodels.storage.repository import ModelDirectory
from deltamodels_api.app import create_app
from scripts.example_server import MODEL_PATH
from tests.support.processes import run_cli

# Fork workers from a process that has imported the app, because imports would otherwise dominate the run time.
FORKSERVER = multiprocessing.get_context("forkserver")
FORKSERVER.set_forkserver_preload(["deltamodels_api.app", "httpx", "uvicorn", "pyarrow.compute", "pandas"])
TRAIN_FLAGS = ["--target", "price", "--show", "owner", "--method", "difference_context", "--epochs", "3", "--ntr", "2"]
CASES_PER_RETAIN = 3
BLOCK_SIZE = 4096


@dataclass
class ExpectedState:
    """What the model may contain, given the requests that were sent and acknowledged."""

    allowed_values: dict[str, set[float | None]]
    """By case id. None means that the case is absent."""
    forgotten_ids: set[str] = field(default_factory=set)
    counts: Counter[str] = field(default_factory=Counter)
    id_counter: Iterator[int] = field(default_factory=count)
    killed: bool = False

    @property
    def edit_count(self) -> int:
        return sum(self.counts[action] for action in ("retain", "correct", "forget"))


def _run_worker(home: Path, listener: socket.socket) -> None:
    os.environ.update(DELTAMODELS_HOME=str(home), DELTAMODELS_LOG_LEVEL="error")
    uvicorn.Server(uvicorn.Config(create_app, factory=True, log_config=None)).run([listener])


def _run_publisher(home: Path, bundle: Path) -> None:
    """Publish copies of `bundle`, as a series of trainings would, until the process is killed."""
    while True:
        bundle_copy = shutil.copytree(bundle, home.with_name(f"bundle-{time.time_ns()}"))
        publish_version(ModelDirectory.open_existing(Home(home), "cars"), bundle_copy)
        time.sleep(0.5)


@contextmanager
def _start_service(home: Path, bundle: Path | None = None) -> Iterator[httpx.Client]:
    """Start two workers on one port and, with `bundle`, a publisher. Send SIGKILL to all of them on exit."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        processes = [FORKSERVER.Process(target=_run_worker, args=(home, listener)) for _ in range(2)]
        if bundle:
            processes.append(FORKSERVER.Process(target=_run_publisher, args=(home, bundle)))
        for process in processes:
            process.start()
    # Each request opens a new connection, so that either worker can receive it.
    with httpx.Client(base_url=url, headers={"Connection": "close"}, timeout=120, trust_env=False) as client:
        try:
            client.get("/health/ready").raise_for_status()
            yield client
        finally:
            for process in processes:
                process.kill()
            for process in processes:
                process.join()
            assert {process.exitcode for process in processes} == {-signal.SIGKILL}, "A process exited before SIGKILL."


def _send_edit(client: httpx.Client, expected: ExpectedState, editable_ids: list[str], rng: Random) -> None:
    """Retain, correct or forget at random. No other thread may edit the cases in `editable_ids`."""
    action = rng.choices(["retain", "correct", "forget"], [25, 35, 40])[0] if editable_ids else "retain"
    value = None if action == "forget" else float(rng.randrange(15_000, 20_000))
    if action == "retain":
        ids = [f"n{next(expected.id_counter)}" for _ in range(CASES_PER_RETAIN)]
        cases = [
            {"id": case_id, "features": EXAMPLE_CAR | {"owner": f"owner-{case_id}."}, "value": value} for case_id in ids
        ]
        request = client.build_request("POST", f"{MODEL_PATH}/cases", json={"cases": cases, "confirm": True})
    elif action == "correct":
        ids = [rng.choice(editable_ids)]
        request = client.build_request("PATCH", f"{MODEL_PATH}/cases/{ids[0]}", json={"value": value, "confirm": True})
    else:
        ids = [editable_ids.pop(rng.randrange(len(editable_ids)))]
        request = client.build_request("DELETE", f"{MODEL_PATH}/cases/{ids[0]}")
    # Until the response arrives, both the old and the new value are valid.
    for case_id in ids:
        expected.allowed_values.setdefault(case_id, {None}).add(value)
    client.send(request).raise_for_status()
    expected.allowed_values |= {case_id: {value} for case_id in ids}
    expected.counts[action] += 1
    if action == "retain":
        editable_ids += ids
    elif action == "forget":
        expected.forgotten_ids.update(ids)


def _send_prediction(client: httpx.Client, expected: ExpectedState) -> None:
    forgotten_ids = expected.forgotten_ids.copy()
    reply = client.post(f"{MODEL_PATH}/predict", json={"queries": [EXAMPLE_CAR], "nte": 40}).raise_for_status().json()
    for source in reply["predictions"][0]["sources"]:
        assert source["id"] not in forgotten_ids, f"Forgotten case {source['id']} was a source."
        assert source["features"], f"Source {source['id']} has erased features."
        assert source["value"], f"Source {source['id']} has an erased value."
    expected.counts["predict"] += 1
    time.sleep(0.005)


def _send_promotion(client: httpx.Client, expected: ExpectedState, rng: Random) -> None:
    versions = [entry["version"] for entry in client.get(MODEL_PATH).raise_for_status().json()["versions"]]
    client.post(f"{MODEL_PATH}/versions/{rng.choice(versions[:2])}/promote").raise_for_status()
    expected.counts["promote"] += 1
    for version in versions[2:]:
        client.delete(f"{MODEL_PATH}/versions/{version}")  # Rejected if the version has just become live.
    time.sleep(0.1)


def _verify_home(home: Path, expected: ExpectedState) -> None:
    """Assert that every version loads and matches `expected`, and that no file contains a forgotten case."""
    for version in ModelDirectory.open_existing(Home(home), "cars").list_versions():
        model = load_model("cars", home, version)
        values = {case["id"]: case["value"] for case in model.cases()}
        for case_id, allowed in expected.allowed_values.items():
            assert values.get(case_id) in allowed, f"Case {case_id} has {values.get(case_id)}; expected {allowed}."
            expected.allowed_values[case_id] = {values.get(case_id)}
    entries = model.log(10**9)
    retain_sizes = Counter(entry["revision"] for entry in entries if entry["action"] == "retain")
    assert set(retain_sizes.values()) <= {CASES_PER_RETAIN}, "A retain request was only partially applied."
    expected.forgotten_ids.update(entry["case"] for entry in entries if entry["action"] == "forget")
    content = b"".join(path.read_bytes() for path in (home / "models").rglob("*") if path.is_file())
    assert not expected.forgotten_ids & {case_id.decode() for case_id in re.findall(rb"owner-(\w+)\.", content)}


def _check_kills(home: Path, bundle: Path, expected: ExpectedState, kill_count: int, rng: Random) -> None:
    case_ids = list(expected.allowed_values)
    ids_by_thread = case_ids[::2], case_ids[1::2]

    def repeat_until_killed(operation: Callable[..., None], client: httpx.Client, *arguments: object) -> None:
        try:
            while True:
                operation(client, expected, *arguments)
        except httpx.TransportError, RuntimeError:
            if not expected.killed:
                raise

    for _ in range(kill_count):
        with ThreadPoolExecutor() as pool, _start_service(home, bundle) as client:
            futures = [
                pool.submit(repeat_until_killed, _send_prediction, client),
                pool.submit(repeat_until_killed, _send_promotion, client, rng),
                *(pool.submit(repeat_until_killed, _send_edit, client, ids, rng) for ids in ids_by_thread),
            ]
            min_edit_count = expected.edit_count + rng.randrange(2, 8)
            while expected.edit_count < min_edit_count and not any(future.done() for future in futures):
                time.sleep(0.005)
            time.sleep(rng.uniform(0, 0.05))
            expected.killed = True
        for future in futures:
            future.result()
        expected.killed = False
        state = ModelDirectory.open_existing(Home(home), "cars").read_state()
        expected.counts["kills"] += 1
        expected.counts["kills during erasure"] += state.erased < state.forgotten
        _verify_home(home, expected)


def _check_full_disk(home: Path, table_path: Path, expected: ExpectedState, rng: Random) -> None:
    """Increase the free space one block at a time, so that each write of an edit fails in some attempt."""
    filler_path, editable_ids = home.with_name("filler"), list(expected.allowed_values)
    with _start_service(home) as client:
        archive = client.get(f"{MODEL_PATH}/export").content
        for free_bytes in [*range(0, 60_000, BLOCK_SIZE)] * 6 + [0]:
            with suppress(OSError), filler_path.open("ab", buffering=0) as file:
                while True:
                    file.write(bytes(BLOCK_SIZE))
            os.truncate(filler_path, filler_path.stat().st_size - free_bytes)
            try:
                _send_edit(client, expected, editable_ids, rng)
            except httpx.HTTPStatusError as error:
                if error.response.status_code != 507:
                    raise
                expected.counts[f"507 {error.response.json()['code']}"] += 1
            _send_prediction(client, expected)
        assert client.put("/v1/models/copy/import", content=archive).status_code == 507
        assert client.post(f"{MODEL_PATH}/versions/1/promote").status_code == 507
        training = run_cli("train", table_path, "--home", home, check=False)
        click.echo(f"train: {training.stderr.splitlines()[-1]}")
        assert training.returncode == 1
        filler_path.unlink()
        _send_edit(client, expected, editable_ids, rng)
    _verify_home(home, expected)


@click.command(help=__doc__)
@click.option("--kills", "kill_count", default=50, show_default=True)
@click.option("--seed", default=0, show_default=True)
@click.option("--small-disk", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(kill_count: int, seed: int, small_disk: Path | None) -> None:
    if small_disk and shutil.disk_usage(small_disk).total > 100 << 20:
        raise click.BadParameter("The file system must not exceed 100 MB.", param_hint="--small-disk")
    with TemporaryDirectory() as temporary_directory, TemporaryDirectory(dir=small_disk) as home_parent:
        os.environ["TMPDIR"] = temporary_directory  # Killed workers do not remove their temporary files.
        home, table_path = Path(home_parent, "home"), Path(temporary_directory, "cars.csv")
        ids = [f"t{index}" for index in range(1000)]
        owners = [f"owner-{case_id}." for case_id in ids]
        make_synthetic_cars(len(ids)).assign(id=ids, owner=owners).to_csv(table_path, index=False)
        run_cli("train", table_path, *TRAIN_FLAGS, "--home", home)
        model_directory = ModelDirectory.open_existing(Home(home), "cars")
        bundle = shutil.copytree(model_directory.get_bundle_path(1), Path(temporary_directory, "bundle"))
        publish_version(model_directory, shutil.copytree(bundle, Path(home_parent, "second")))
        cases = list(load_model("cars", home).cases())[:180]
        expected = ExpectedState({case["id"]: {case["value"]} for case in cases})
        if small_disk:
            _check_full_disk(home, table_path, expected, Random(seed))
        else:
            _check_kills(home, bundle, expected, kill_count, Random(seed))
        expected.counts["versions published"] = model_directory.read_state().latest
    for name, total in expected.counts.items():
        click.echo(f"{total:>7,}  {name}")
    click.echo("No acknowledged edit was lost, every version loads, and no file contains a forgotten case.")


if __name__ == "__main__":
    main()
