"""A version that shows a hidden column must not go live without confirmation."""

import json
import shutil

import pytest

from deltamodels import import_model, load_model
from deltamodels.datasets import make_synthetic_cars
from deltamodels.errors import ConflictError
from deltamodels.storage.filesystem import Home
from tests.support.errors import raises_code
from tests.support.models import train_small_model
from tests.support.processes import run_cli, start_server

CARS = make_synthetic_cars(100)
CODE = "version_exposes_hidden_column"


@pytest.fixture(scope="module")
def template_home(tmp_path_factory):
    """A home in which version 1 of `cars` shows the column `engine`, and the live version 2 hides it."""
    home = Home(tmp_path_factory.mktemp("hidden") / "home")
    train_small_model(home, CARS, "cars", target="price")
    train_small_model(home, CARS, "cars", hide=("engine",)).promote()
    return home


@pytest.fixture
def home(template_home, tmp_path):
    return Home(shutil.copytree(template_home.root, tmp_path / "home"))


def downgrade_state_to_format_1(home):
    path = home.models / "cars/state.json"
    path.write_text(
        json.dumps(
            {key: value for key, value in json.loads(path.read_text()).items() if key != "hidden"} | {"format": 1}
        )
    )


@pytest.mark.parametrize(
    "activate",
    [lambda model, **options: model.promote(1, **options), lambda model, **options: model.roll_back(**options)],
    ids=["promote", "rollback"],
)
@pytest.mark.parametrize("removed_files", ["none", "schema.json", "*.json"])
@pytest.mark.parametrize("has_format_1", [False, True])
def test_exposing_version_needs_confirmation(home, model, activate, removed_files, has_format_1):
    if has_format_1:
        downgrade_state_to_format_1(home)
    for path in (home.models / "cars/versions/2").glob(removed_files):
        path.unlink()

    with raises_code(CODE, ConflictError) as raised:
        activate(model)

    assert "engine" not in str(raised.value)
    activate(model, confirm=True)
    assert "engine" in next(model.cases())["features"]


def test_confirmed_column_is_no_longer_hidden(home, model):
    model.roll_back(confirm=True)

    assert train_small_model(home, CARS, "cars").version == model.version == 3


def test_column_stays_hidden_after_version_without_it_and_after_import(home, model, tmp_path):
    train_small_model(home, CARS.drop(columns="engine"), "cars").promote()
    model.export(tmp_path / "cars.zip")

    for checked_model in (model, import_model(tmp_path / "cars.zip", "copy", home.root)):
        with raises_code(CODE, ConflictError):
            checked_model.promote(1)
        checked_model.roll_back()


def test_exposing_version_waits_although_live_version_is_corrupt(home):
    shutil.rmtree(home.models / "cars/versions/2")

    assert train_small_model(home, CARS, "cars").manifest.waiting_codes == [CODE]


@pytest.mark.parametrize("arguments", [("promote", "cars", 1), ("rollback", "cars")])
def test_cli_needs_confirm_flag(home, arguments):
    command = ("models", *arguments, "--home", home.root)

    assert run_cli(*command, check=False).returncode != 0
    assert load_model("cars", home.root).version == 2
    run_cli(*command, "--confirm")
    assert load_model("cars", home.root).version == 1


def test_http_refuses_exposing_version_until_confirmed(home):
    query = CARS.drop(columns="price")[:1].to_dict("records")
    train_small_model(home, CARS, "cars", target="engine", feature=("price",))
    with start_server(home.root) as server:
        client = server.client
        for response in (
            client.post("/v1/models/cars/rollback"),
            client.post("/v1/models/cars/versions/1/promote"),
            client.post("/v1/models/cars/predict", json={"queries": query, "version": 1}),
            client.get("/v2/models/cars/versions/1"),
        ):
            assert (response.status_code, response.json()["code"]) == (409, CODE)
        assert client.get("/v1/models/cars/held-out?version=1").json()
        assert client.get("/v1/models/cars/held-out?version=3").json() is None
        assert client.post("/v1/models/cars/rollback", json={"confirm": True}).json()["version"] == 1
        assert client.post("/v1/models/cars/versions/2/promote").json()["version"] == 2
        assert client.post("/v1/models/cars/versions/1/promote", json={"confirm": True}).json()["version"] == 1
