"""Stored models exclude cases with an outlier target value until these are corrected or confirmed."""

import json
import shutil
from pathlib import Path

import pytest

from deltamodels import import_model, load_model
from deltamodels.datasets import make_synthetic_cars
from deltamodels.errors import ConflictError, InputError, QueryError
from deltamodels.registry.descriptions import describe_model
from deltamodels.storage.filesystem import Home
from deltamodels.training.options import VersionOptions
from deltamodels.training.pipeline import train_version
from tests.support.errors import raises_code
from tests.support.models import FAST_TRAIN_OPTIONS, find_files_containing, get_source_ids, train_small_model
from tests.support.processes import run_cli, start_server

METHODS = ("difference", "twin")
OPTIONS = {"name": "typos", "target": "price", "id": ("plate",), "methods": METHODS, "effort": 0.05}
OUTLIER_IDS = ["P7", "P9"]

# The case "copy" has the features and the true price of P7. format-1-outliers.zip was trained on CORRUPTED_CARS.
CARS = make_synthetic_cars(150).assign(plate=[f"P{row}" for row in range(150)]).set_index("plate")
CARS.loc["copy"] = CARS.loc["P7"]
CORRUPTED_CARS = CARS.assign(price=CARS["price"].mask(CARS.index.isin(OUTLIER_IDS), CARS["price"] * 100)).reset_index()


def get_query(case_id):
    return CARS.drop(columns="price").loc[[case_id]].reset_index(drop=True)


def list_outlier_ids(model):
    ids = describe_model(model.snapshot).outliers
    assert ids == [case["id"] for case in model.cases(outliers=True)]
    assert ids == [case["id"] for case in model.cases() if case["outlier"]]
    return ids


@pytest.fixture(scope="module")
def trained_home(tmp_path_factory):
    home = Home(tmp_path_factory.mktemp("outliers") / "home")
    train_small_model(home, CORRUPTED_CARS, **OPTIONS)
    return home


@pytest.fixture(params=["current", "format-1"])
def home(request, tmp_path):
    if request.param == "current":
        shutil.copytree(request.getfixturevalue("trained_home").root, tmp_path / "home")
    else:
        shutil.unpack_archive(Path(__file__).parents[1] / "formats" / "format-1-outliers.zip", tmp_path)
    return Home(tmp_path / "home")


@pytest.fixture
def model(home):
    return load_model("typos", home.root)


def test_training_equals_training_without_outliers(trained_home, tmp_path):
    expected = train_small_model(Home(tmp_path / "home"), CARS.drop(OUTLIER_IDS).reset_index(), **OPTIONS)

    model = load_model("typos", trained_home.root)

    assert (model.manifest.outliers, model.manifest.warning_codes) == (tuple(OUTLIER_IDS), ["target_outlier"])
    assert model.manifest.evaluation == expected.manifest.evaluation
    assert model.predictor.schema == expected.predictor.schema
    for method in METHODS:
        queries = CARS.drop(columns="price")
        assert model.predict(queries, method=method) == pytest.approx(expected.predict(queries, method=method))


@pytest.mark.parametrize("method", METHODS)
def test_outliers_are_listed_and_are_not_sources(model, method):
    assert list_outlier_ids(model) == OUTLIER_IDS
    assert len(list(model.cases())) - 2 == describe_model(model.snapshot).cases == 149
    assert set(OUTLIER_IDS).isdisjoint(get_source_ids(model, get_query("P7"), method=method, nte=149))
    assert "P9" not in get_source_ids(model, get_query("P9"), method=method, where={"year": {"min": 1}})
    assert model.predict(get_query("P9"), method="twin")[0] == pytest.approx(CARS["price"]["P9"], rel=0.5)


@pytest.mark.parametrize("method", METHODS)
def test_corrected_outlier_is_a_source_at_once(home, model, method):
    query = get_query("P7").assign(mileage=CARS["mileage"]["P7"] + 1)
    original_prediction = model.explain(query, method=method)

    model.correct("P7", value=float(CARS["price"]["P7"]))

    assert list_outlier_ids(model) == ["P9"]
    assert set(get_source_ids(model, query, method=method)[:2]) == {"P7", "copy"}
    assert load_model("typos", home.root, revision=0).explain(query, method=method) == original_prediction


def test_confirmation_is_logged_and_survives_import_and_retraining(home, model, tmp_path):
    with raises_code("empty_correction", InputError):
        model.correct("P9")
    with raises_code("target_outlier", QueryError):
        model.correct("P9", {"mileage": 1000})
    with raises_code("case_id_conflict", ConflictError):
        model.retain(get_query("P9"), 5000, ids=["P9"])

    for _ in range(2):
        model.correct("P9", confirm=True)

    assert (model.revision, model.log()[0]["case"]) == (1, "P9")
    model.export(tmp_path / "export.zip")
    imported = import_model(tmp_path / "export.zip", "imported", home.root)
    retrained = [train_small_model(home, frame, "typos") for frame in (None, CORRUPTED_CARS)]
    for version in (model, imported, *retrained):
        assert list_outlier_ids(version) == ["P7"]
        assert get_source_ids(version, get_query("P9"))[0] == "P9"


def test_confirmation_does_not_accept_another_value(home, model):
    model.correct("P9", confirm=True)
    cars = CORRUPTED_CARS.assign(price=CORRUPTED_CARS["price"].mask(CORRUPTED_CARS["plate"] == "P9", 9e6))

    assert list_outlier_ids(train_small_model(home, cars, "typos")) == OUTLIER_IDS


def test_description_lists_category_of_confirmed_outlier(tmp_path):
    cars = CORRUPTED_CARS.assign(body=CORRUPTED_CARS["body"].mask(CORRUPTED_CARS["plate"] == "P9", "Limousine"))
    model = train_small_model(Home(tmp_path / "home"), cars, **OPTIONS | {"methods": ("base",), "hide": ("engine",)})

    def get_body_categories():
        return next(column.categories for column in describe_model(model.snapshot).columns if column.name == "body")

    trained_categories = get_body_categories()
    model = load_model("typos", tmp_path / "home")
    model.correct("P9", confirm=True)

    assert get_body_categories() == [*trained_categories, "Limousine"]


def test_forgotten_outlier_is_erased(home, model):
    value = model.case("P9")["value"]

    model.forget("P9")

    assert list_outlier_ids(load_model("typos", home.root)) == ["P7"]
    assert not {"cases.arrow", "values.npy"}.intersection(find_files_containing(home.root, value))


def test_forgetting_other_cases_keeps_the_outliers(home, model):
    model.forget(CARS.index[12:])

    assert list_outlier_ids(load_model("typos", home.root)) == OUTLIER_IDS


def test_scores_exclude_outliers_of_test_table(tmp_path):
    paths = tmp_path / "train.csv", tmp_path / "test.csv"
    CORRUPTED_CARS[30:].to_csv(paths[0], index=False)
    CORRUPTED_CARS[:30].to_csv(paths[1], index=False)
    options = VersionOptions(**FAST_TRAIN_OPTIONS, target="price", id=("plate",), split="table:test.csv")

    manifest = train_version(Home(tmp_path / "home"), "cars", paths[0], options, test_path=paths[1]).manifest

    assert (manifest.evaluation.test_rows, manifest.warning_codes) == (28, ["test_target_outlier"])


def test_cli_and_http_list_and_confirm_outliers(trained_home, tmp_path):
    root = shutil.copytree(trained_home.root, tmp_path / "home")
    run_cli("cases", "correct", "typos", "P7", "--confirm", "--home", root)
    assert json.loads(run_cli("cases", "list", "typos", "--outliers", "--home", root).stdout)["id"] == "P9"

    with start_server(root) as server:
        url = "/v1/models/typos"
        assert server.client.get(f"{url}/cases?outliers=true").json()["total"] == 1
        assert server.client.patch(f"{url}/cases/P9", json={"confirm": True}).json()["revision"] == 2
        description = server.client.get(url).json()
    assert (description["outliers"], description["warning_codes"]) == ([], [])
