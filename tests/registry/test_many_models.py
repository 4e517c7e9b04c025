"""A process uses any number of models with bounded descriptors and memory."""

import gc
import os
import shutil
import weakref

import psutil
import pytest

from deltamodels import load_model
from deltamodels.datasets import EXAMPLE_CAR
from deltamodels.errors import CorruptDataError
from deltamodels.prediction.frames import explain_rows
from deltamodels.registry.catalog import ModelCatalog
from deltamodels.registry.descriptions import describe_model
from deltamodels.registry.model_cache import ModelCache
from tests.support.errors import raises_code
from tests.support.processes import COMMAND, find_free_port, start_listener


def copy_model(home, count):
    """Add `count` copies of `cars` to `home`, and return their names."""
    names = [f"copy-{index}" for index in range(count)]
    for name in names:
        shutil.copytree(home.models / "cars", home.models / name)
    return names


def test_loaded_model_holds_no_descriptors(home, model):
    model.forget(next(model.cases())["id"])
    descriptor_count = psutil.Process().num_fds()

    models = [load_model("cars", home.root) for _ in range(3)]

    assert all(loaded_model.explain(EXAMPLE_CAR) for loaded_model in models)
    assert psutil.Process().num_fds() <= descriptor_count


def test_server_predicts_with_more_models_than_it_keeps_loaded(home):
    names, port = ["cars", *copy_model(home, 12)], find_free_port()
    command = ["sh", "-c", 'ulimit -n 64 && exec "$@"', "sh", *COMMAND, "serve", "--home", home.root, "--port", port]

    with start_listener(command, port, env={"DELTAMODELS_MAX_LOADED_MODELS": "5"}) as server:
        for name in names:
            server.client.post(f"/v1/models/{name}/predict", json={"queries": [EXAMPLE_CAR]}).raise_for_status()
        listing, metrics = server.client.get("/v1/models").json(), server.client.get("/metrics").text

    assert ([model["name"] for model in listing["models"]], listing["damaged"]) == (sorted(names), [])
    assert all(f'deltamodels_model_up{{model="{name}"}} 1.0' in metrics for name in names)


def test_cache_frees_least_recently_used_model_without_garbage_collection(home):
    cache, (first_name, second_name) = ModelCache(home, capacity=2), copy_model(home, 2)
    load_model(first_name, home.root).retain(EXAMPLE_CAR, 17_500)
    cache.get("cars")
    predictor = cache.get(first_name).predictor
    explain_rows(predictor, EXAMPLE_CAR, {"explain": "features"})
    references = [weakref.ref(predictor), weakref.ref(predictor.get_fitted_method(None).network)]
    del predictor
    cache.get("cars")

    gc.disable()
    try:
        cache.get(second_name)
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()
    assert cache.get_if_current("cars")


def test_catalog_describes_models_without_loading_them(home, model):
    cache, names = ModelCache(home, capacity=1), ["cars", *copy_model(home, 2)]
    catalog = ModelCatalog(cache)
    catalog.describe_models()
    model.retain(EXAMPLE_CAR, 17_500)

    descriptions, errors = catalog.describe_models()

    assert (descriptions, errors) == ([describe_model(load_model(name, home.root).snapshot) for name in names], {})
    assert not any(map(cache.get_if_current, names))


@pytest.mark.parametrize("file_name", ["schema.json", "twin.onnx", "derived/parsed.npy"])
def test_catalog_reports_corrupt_model_that_is_not_loaded(home, file_name):
    copy_model(home, 1)
    os.truncate(home.models / "cars/versions/1" / file_name, 200)

    descriptions, errors = ModelCatalog(ModelCache(home, capacity=1)).describe_models()

    assert ([description.name for description in descriptions], list(errors)) == (["copy-0"], ["cars"])


def test_catalog_reports_corrupt_array_after_first_use(home):
    cache, _ = ModelCache(home, capacity=1), copy_model(home, 1)
    path = home.models / "cars/versions/1/derived/values.npy"
    path.write_bytes(path.read_bytes()[:-8] + bytes(8))
    catalog = ModelCatalog(cache)
    catalog.describe_models()

    with raises_code("checksum_mismatch", CorruptDataError):
        cache.get("cars")

    assert list(catalog.describe_models()[1]) == ["cars"]
