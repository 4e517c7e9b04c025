"""Deleted, inaccessible and corrupt files are each reported as what they are."""

import json
import os
import resource
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest
from filelock import FileLock

from deltamodels import delete_model, load_model
from deltamodels.datasets import EXAMPLE_CAR
from deltamodels.errors import ConflictError, NotFoundError, UnavailableError
from deltamodels.jobs.queue import QUEUE_FILE, JobQueue
from deltamodels.registry import model_cache, promotion
from deltamodels.registry.catalog import ModelCatalog
from deltamodels.registry.descriptions import describe_model
from deltamodels.registry.model_cache import ModelCache
from deltamodels.storage import table_store
from deltamodels.storage.api_keys import Keyring, create_key
from deltamodels.storage.repository import ModelDirectory
from deltamodels.tables.options import ReadOptions
from tests.support.errors import raises_code

NOBODY_UID = 65534
OPERATIONS = {
    "retain": lambda model, case_id: model.retain(EXAMPLE_CAR, 17_500),
    "correct": lambda model, case_id: model.correct(case_id, value=17_500, confirm=True),
    "forget": lambda model, case_id: model.forget(case_id),
    "promote": lambda model, case_id: model.promote(1),
    "delete version": lambda model, case_id: model.delete_version(1),
    "export": lambda model, case_id: model.export(model._home.root / "cars.zip"),
    "delete": lambda model, case_id: promotion.delete_model(model._directory),
}


@contextmanager
def deny_access(path):
    """Remove all permissions from `path`, and act as another user if root, to whom they would not apply."""
    with ExitStack() as stack:
        modes = {parent: parent.stat().st_mode | 0o111 for parent in path.parents if not parent.stat().st_mode & 1}
        for changed_path, mode in (modes | {path: 0}).items():
            stack.callback(changed_path.chmod, changed_path.stat().st_mode)
            changed_path.chmod(mode)
        if os.geteuid() == 0:
            os.setresuid(NOBODY_UID, NOBODY_UID, 0)
            stack.callback(os.setresuid, 0, 0, 0)
        yield


@contextmanager
def exhaust_descriptors(free_count):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
        descriptors = []
        with suppress(OSError):
            while True:
                descriptors.append(os.open(os.devnull, os.O_RDONLY))
        for _ in range(free_count):
            os.close(descriptors.pop())
        for descriptor in descriptors:
            stack.callback(os.close, descriptor)
        yield


@pytest.mark.parametrize("operation", OPERATIONS)
def test_write_that_waits_for_deletion_raises_not_found(home, model, monkeypatch, operation):
    case_id, acquire = next(model.cases())["id"], FileLock.acquire

    def delete_then_acquire(lock, *arguments, **options):
        if "models" in Path(lock.lock_file).parts:
            monkeypatch.undo()
            delete_model("cars", home.root)
        return acquire(lock, *arguments, **options)

    monkeypatch.setattr(FileLock, "acquire", delete_then_acquire)

    with raises_code("model_not_found", NotFoundError):
        OPERATIONS[operation](model, case_id)
    assert list(home.models.iterdir()) == []


def test_reads_that_overlap_deletion_raise_not_found(home, model, monkeypatch):
    snapshot, read_bundle = model.snapshot, model_cache.read_bundle

    def delete_then_read(*arguments, **options):
        delete_model("cars", home.root)
        return read_bundle(*arguments, **options)

    monkeypatch.setattr(model_cache, "read_bundle", delete_then_read)

    with raises_code("model_not_found", NotFoundError):
        load_model("cars", home.root)
    with raises_code("model_not_found", NotFoundError):
        describe_model(snapshot)


def test_operations_that_race_with_deletions_raise_only_expected_errors(home, model, trained):
    case_id, is_running = next(model.cases())["id"], True
    reads = [lambda model, _: describe_model(model.snapshot), lambda model, _: model.log(), type(model).case]

    def repeat_operation(operation):
        while is_running:
            with suppress(NotFoundError, ConflictError):
                operation(model, case_id)

    with ThreadPoolExecutor(10) as executor:
        futures = [executor.submit(repeat_operation, operation) for operation in [*OPERATIONS.values(), *reads]]
        try:
            for index in range(8):
                copy_path = shutil.copytree(trained / "home/models/cars", home.root / f"copy{index}")
                state = json.loads((copy_path / "state.json").read_text()) | {"origin": str(index)}
                (copy_path / "state.json").write_text(json.dumps(state))
                while copy_path.exists() and not any(future.done() for future in futures):
                    time.sleep(0.002)
                    with suppress(OSError):
                        copy_path.rename(home.models / "cars")
        finally:
            is_running = False
    for future in futures:
        future.result()


@pytest.mark.parametrize("path", [".", "state.json", "log.sqlite", "versions", "versions/1/derived/parsed.npy"])
def test_unreadable_model_is_neither_absent_nor_corrupt(home, model, path):
    describe_model(model.snapshot)  # Imports every module first, since the other user may be unable to.

    with deny_access(home.models / "cars" / path):
        with raises_code("permission_denied", UnavailableError):
            describe_model(load_model("cars", home.root).snapshot)
        _, errors = ModelCatalog(ModelCache(home)).describe_models()

    assert errors["cars"].code == "permission_denied"


def test_unreadable_models_directory_is_not_empty(home):
    with deny_access(home.models):
        with raises_code("permission_denied", UnavailableError):
            ModelDirectory.open_existing(home, "cars")
        with raises_code("permission_denied", UnavailableError):
            ModelCatalog(ModelCache(home)).describe_models()


@pytest.mark.parametrize("path", [".", "keys.json"])
def test_unreadable_key_file_does_not_disable_authentication(home, path):
    create_key(home, "admin", ["change"])

    with deny_access(home.root / path), raises_code("permission_denied", UnavailableError):
        Keyring(home).get_active_keys()


@pytest.mark.parametrize(("target", "code"), [("unmounted.json", "corrupt_file"), ("keys.json", "file_inaccessible")])
def test_broken_key_file_link_does_not_disable_authentication(home, target, code):
    (home.root / "keys.json").symlink_to(target)

    with raises_code(code):
        Keyring(home).get_active_keys()


@pytest.mark.parametrize("path", [".", QUEUE_FILE])
def test_unreadable_job_queue_is_not_empty(home, path):
    with JobQueue(home.jobs):
        pass

    with deny_access(home.jobs / path), raises_code("permission_denied", UnavailableError):
        JobQueue(home.jobs)


def test_unreadable_table_is_neither_absent_nor_corrupt(home, trained, tmp_path):
    table_store.store_table(home, "cars", Path(shutil.copy(trained / "cars.csv", tmp_path)), ReadOptions())

    for path in (".", "cars.json", "content"):
        with deny_access(home.tables / path), raises_code("permission_denied", UnavailableError):
            table_store.get_table_path(home, *table_store.list_table_names(home))


@pytest.mark.parametrize("free_count", range(4))
def test_lack_of_descriptors_is_not_corruption_and_skips_no_erasure(home, model, free_count):
    first_id, second_id = (case["id"] for case in list(model.cases())[:2])
    model.forget(first_id)
    snapshot = model.snapshot

    for operation in (
        lambda: load_model("cars", home.root),
        lambda: describe_model(snapshot),
        lambda: model.forget(second_id),
    ):
        with (
            exhaust_descriptors(free_count),
            pytest.raises(UnavailableError) if free_count == 0 else suppress(UnavailableError),
        ):
            operation()

    cases = load_model("cars", home.root).snapshot.overlay.base.cases
    assert cases.erased.sum() == model.revision


def test_lack_of_memory_is_not_corruption(home, monkeypatch):
    def raise_no_memory(*arguments, **options):
        raise OSError(12, "Cannot allocate memory")

    monkeypatch.setattr("mmap.mmap", raise_no_memory)

    with raises_code("resources_exhausted", UnavailableError):
        load_model("cars", home.root)
