"""A forgotten case without an id must not go live again after its row has changed."""

import shutil

import pandas as pd
import pytest

from deltamodels import load_model
from deltamodels.datasets import make_synthetic_cars
from deltamodels.registry import case_editor
from deltamodels.storage.filesystem import Home
from tests.support.models import train_small_model

# The tests identify a row by its unique mileage. The first row is forgotten.
CARS = make_synthetic_cars(150).assign(mileage=range(10_001, 10_151), owners=[1, 2, 3] * 50, seats=[4, 5] * 75)
NEW_CARS = make_synthetic_cars(20, seed=3).assign(mileage=range(20_001, 20_021), owners=4, seats=7)


@pytest.fixture(scope="module")
def template_home(tmp_path_factory):
    home = Home(tmp_path_factory.mktemp("forgotten") / "home")
    train_small_model(home, CARS, "cars", target="price")
    return home


@pytest.fixture
def home(template_home, tmp_path):
    return Home(shutil.copytree(template_home.root, tmp_path / "home"))


def forget_first_row(home):
    model = load_model("cars", home.root)
    model.forget(case["id"] for case in model.cases(where={"mileage": 10_001}))
    return model


def change_first_row(**cells):
    return pd.concat([CARS[:1].assign(**cells), CARS[1:], NEW_CARS])


def get_mileages(model):
    return {case["features"]["mileage"] for case in model.cases()}


def omit_subset_digests(monkeypatch):
    """Write tombstones as format 1 did."""
    build = case_editor.build_tombstone
    monkeypatch.setattr(case_editor, "build_tombstone", lambda *args: build(*args).model_copy(update={"subsets": ()}))


@pytest.mark.parametrize(
    ("cars", "options"),
    [
        (change_first_row(price=9_999), {}),
        (change_first_row(fuel=None), {}),
        (change_first_row(price=9_999).assign(doors=5), {"column_kind": {"year": "category"}}),
    ],
    ids=["target", "emptied cell", "added and retyped columns"],
)
@pytest.mark.parametrize("has_format_1", [False, True])
def test_retrain_drops_forgotten_row_with_one_changed_cell(home, monkeypatch, cars, options, has_format_1):
    if has_format_1:
        omit_subset_digests(monkeypatch)
    forget_first_row(home)

    model = train_small_model(home, cars, "cars", **options)

    assert get_mileages(model) == set(cars.mileage) - {10_001}
    assert "forgotten_rows_skipped" in model.manifest.note_codes
    assert not [code for code in model.manifest.waiting_codes if code.startswith("forgotten")]


@pytest.mark.parametrize(
    "cars",
    [
        change_first_row(price=9_999, mileage=15_000),
        change_first_row(price=9_999, year=2001, seats=9),
        change_first_row(price=9_999).drop(columns="seats"),
        change_first_row().assign(price=lambda cars: cars.price + 10),
    ],
    ids=["two cells", "three cells", "one cell and a removed column", "every price"],
)
def test_version_waits_if_row_may_be_forgotten_case(home, cars):
    live_model = forget_first_row(home)

    model = train_small_model(home, cars, "cars")

    assert "forgotten_cases_suspected" in model.manifest.waiting_codes
    assert (live_model.version, len(model.predictor.cases)) == (1, 170)


def test_suspected_row_blocks_every_version_until_it_is_forgotten(home):
    live_model, cars = forget_first_row(home), change_first_row(price=9_999, year=2001)
    train_small_model(home, cars, "cars")

    model = train_small_model(home, cars, "cars")

    (case,) = model.cases(where={"mileage": 10_001})
    assert live_model.version == 1
    assert case["id"] in model.manifest.waiting[0]
    live_model.forget(case["id"])
    assert train_small_model(home, cars, "cars").version == live_model.version
    assert 10_001 not in get_mileages(live_model)


def test_version_waits_if_most_rows_changed_in_many_cells(home):
    forget_first_row(home)
    cars = CARS.assign(**{name: CARS[name] + 1 for name in ("price", "mileage", "year", "owners", "seats")})

    assert "forgotten_cases_unverifiable" in train_small_model(home, cars, "cars").manifest.waiting_codes


def test_version_waits_if_format_1_tombstone_cannot_rule_out_new_rows(home, monkeypatch):
    omit_subset_digests(monkeypatch)
    forget_first_row(home)

    model = train_small_model(home, change_first_row(price=9_999, year=2001), "cars")

    assert model.manifest.waiting_codes == ["forgotten_cases_unverifiable"]


def test_version_goes_live_if_forgotten_row_is_absent(home):
    live_model = forget_first_row(home)

    train_small_model(home, pd.concat([CARS[1:], NEW_CARS]), "cars")

    assert (live_model.version, len(live_model.predictor.cases)) == (2, 169)


@pytest.mark.parametrize("new_price", [9_999, 8_888], ids=["unchanged", "changed"])
def test_retrain_keeps_live_case_that_resembles_forgotten_one(home, new_price):
    model = train_small_model(home, pd.concat([CARS, CARS[:1].assign(price=9_999)]), "cars")
    model.forget(case["id"] for case in model.cases(where={"mileage": 10_001}) if case["value"] != 9_999)

    model = train_small_model(home, change_first_row(price=new_price), "cars")

    assert [case["value"] for case in model.cases(where={"mileage": 10_001})] == [new_price]
    assert bool(model.manifest.waiting) == (new_price != 9_999)


def test_retrain_keeps_equal_row_with_other_id(tmp_path):
    home, cars = Home(tmp_path / "home"), CARS.assign(id=range(150))
    train_small_model(home, cars, target="price").forget("0")

    model = train_small_model(home, pd.concat([cars[1:], cars[:1].assign(id=999)]))

    assert (model.case("999")["features"]["mileage"], model.manifest.waiting) == (10_001, ())
