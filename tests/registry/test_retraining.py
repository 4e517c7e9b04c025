"""The options, ids and edits that a new version inherits, and the checks that block its promotion."""

import pandas as pd
import pytest

from deltamodels import load_model
from deltamodels.datasets import EXAMPLE_CAR, make_synthetic_cars
from deltamodels.errors import ConflictError, GoneError, InputError
from deltamodels.registry.descriptions import describe_model
from deltamodels.registry.row_matcher import RowMatcher
from deltamodels.storage.filesystem import Home
from deltamodels.training import pipeline
from tests.support.errors import raises_code
from tests.support.models import find_files_containing, train_small_model

# Each row has a unique mileage, by which the tests identify it independently of its case id.
CARS = make_synthetic_cars(150).assign(
    mileage=range(10_001, 10_151), sold=[f"{13 + index % 15}/02/2025" for index in range(150)]
)
PLATES = [f"P{index}" for index in range(150)]
NEW_SALE = EXAMPLE_CAR | {"mileage": 11_000, "sold": "14/02/2025"}


@pytest.fixture
def empty_home(tmp_path):
    return Home(tmp_path / "home")


def get_cases_by_mileage(model):
    """Return the cases of `model`, keyed by mileage."""
    return {case["features"]["mileage"]: case for case in model.cases()}


def train_and_edit(home, cars=CARS):
    """Train on `cars` in `home`, then retain NEW_SALE, correct the first row and forget the second."""
    model = train_small_model(home, cars, target="price")
    cases = get_cases_by_mileage(model)
    model.retain(NEW_SALE, 17_500, ids="sale", confirm=True)
    model.correct(cases[10_001]["id"], value=11_111, confirm=True)
    model.forget(cases[10_002]["id"])
    return model


def extend_and_shuffle(cars):
    """Return `cars` with 20 new rows and NEW_SALE, with the rows shuffled and the columns reversed."""
    new_cars = make_synthetic_cars(20, seed=3).assign(mileage=range(20_001, 20_021), sold="15/02/2025")
    frame = pd.concat([cars, new_cars, pd.DataFrame([NEW_SALE | {"price": 17_500}])])
    return frame.sample(frac=1, random_state=0)[frame.columns[::-1]]


def add_row_numbers(cars):
    """Return `cars` with a column `id` that numbers the rows from 1."""
    return cars.assign(id=range(1, len(cars) + 1))


def assert_cases_preserved(old_cases, new_cases):
    """Assert that each of `old_cases` has the same id and value in `new_cases`."""
    for mileage, old_case in old_cases.items():
        assert (new_cases[mileage]["id"], new_cases[mileage]["value"]) == (old_case["id"], old_case["value"])


@pytest.mark.parametrize(
    ("transform", "options"),
    [
        (lambda cars: cars, {}),
        (lambda cars: cars, {"ignore": ("engine",), "hide": ("fuel",)}),
        (lambda cars: cars, {"column_kind": {"year": "category"}}),
        (lambda cars: cars.drop(columns="gearbox"), {}),
        (lambda cars: cars.assign(doors=5, sold=pd.to_datetime(cars.sold, dayfirst=True)), {}),
    ],
    ids=["same columns", "changed roles", "changed kind", "removed column", "added column"],
)
def test_retrain_on_reordered_longer_table_preserves_ids_and_edits(empty_home, transform, options):
    old_cases = get_cases_by_mileage(train_and_edit(empty_home))

    model = train_small_model(empty_home, transform(extend_and_shuffle(CARS)), **options)

    new_cases = get_cases_by_mileage(model)
    assert len(model.predictor.cases) == len(new_cases) == 170
    assert_cases_preserved(old_cases, new_cases)
    assert 10_002 not in new_cases
    assert (model.manifest.unfit, describe_model(model.snapshot).edits_since_calibration) == ({}, 0)


def test_retrain_applies_edits_of_deleted_version(empty_home):
    train_and_edit(empty_home)
    second_version = train_small_model(empty_home, None)
    second_version.delete_version(1)

    third_version = train_small_model(empty_home, CARS)

    cases = get_cases_by_mileage(third_version)
    assert list(third_version.cases()) == list(second_version.cases())
    assert (len(cases), cases[10_001]["value"]) == (150, 11_111)
    with raises_code("version_deleted", GoneError):
        load_model(third_version.name, empty_home.root, version=1)


def test_retrain_preserves_duplicate_id_suffix_and_drops_changed_forgotten_row(empty_home):
    cars = CARS.assign(plate=PLATES)
    model = train_small_model(empty_home, cars, target="price", id=("plate",))
    model.correct("P0", value=11_111, confirm=True)
    model.forget("P1", "P2")
    resales = pd.concat([cars[:2].assign(mileage=[30_000 + index, 40_000 + index]) for index in range(4)])
    cars.loc[2, "price"] += 5

    cases = get_cases_by_mileage(train_small_model(empty_home, pd.concat([resales, cars])))

    assert (cases[10_001]["id"], cases[10_001]["value"]) == ("P0", 11_111)
    assert {cases[40_000 + index]["id"] for index in range(4)} == {"P1~2", "P1~3", "P1~4", "P1~5"}
    assert not {10_002, 10_003} & cases.keys()


def test_forget_erases_case_from_version_with_other_id_column(empty_home):
    cars = CARS.assign(plate=PLATES)
    first_version = train_small_model(empty_home, cars, target="price", ignore=("plate",))
    second_version = train_small_model(empty_home, cars, id=("plate",))

    second_version.forget("P5")

    assert get_cases_by_mileage(second_version)[10_005]["id"] == "P4"
    assert 10_006 not in get_cases_by_mileage(first_version) | get_cases_by_mileage(second_version)
    assert find_files_containing(empty_home.root, 10_006.0) == []


@pytest.mark.parametrize("options", [{}, {"ignore": ("id",)}], ids=["id column used", "id column ignored"])
def test_retrain_on_renumbered_rows_preserves_ids_and_edits(empty_home, options):
    old_cases = get_cases_by_mileage(train_and_edit(empty_home, add_row_numbers(CARS)))

    for train_options in (options, {}):  # In the second training, the live version already has the new numbers.
        model = train_small_model(empty_home, add_row_numbers(extend_and_shuffle(CARS)), **train_options)
        model.promote()

        new_cases = get_cases_by_mileage(model)
        assert len(model.predictor.cases) == len(new_cases) == 170
        assert 10_002 not in new_cases
        assert_cases_preserved(old_cases, new_cases)
        assert ("rows_renumbered" in model.manifest.note_codes) == (not options)


def test_retrain_rejects_hiding_id_column(empty_home):
    train_small_model(empty_home, add_row_numbers(CARS), target="price")

    for frame in (add_row_numbers(CARS), None):
        with raises_code("id_column_not_hideable", InputError):
            train_small_model(empty_home, frame, hide=("ID",))


def test_retrain_matches_by_id_when_all_values_change(empty_home):
    cars = add_row_numbers(CARS)
    train_and_edit(empty_home, cars).forget(cars["id"][4])

    cases = get_cases_by_mileage(train_small_model(empty_home, cars.assign(price=cars.price + 10)[::-1]))

    assert (cases[10_001]["value"], cases[10_009]["id"]) == (11_111, "9")
    assert not {10_002, 10_005} & cases.keys()


def test_new_id_column_with_overlapping_values_does_not_alias_other_cases(empty_home):
    cars = add_row_numbers(CARS).assign(lot=[1 + (index + 7) % 150 for index in range(150)])
    first_version = train_small_model(empty_home, cars, target="price", ignore=("lot",))
    second_version = train_small_model(empty_home, cars, id=("lot",), ignore=("id",))
    second_version.promote()

    second_version.forget(get_cases_by_mileage(second_version)[10_050]["id"])

    old_cases = get_cases_by_mileage(first_version)
    assert old_cases.keys() == get_cases_by_mileage(second_version).keys() == set(CARS.mileage) - {10_050}
    with raises_code("case_id_conflict", ConflictError):
        second_version.retain(NEW_SALE, 17_500, ids=old_cases[10_060]["id"], confirm=True)


def test_retrain_drops_case_forgotten_during_row_matching(empty_home, monkeypatch):
    first_version = train_small_model(empty_home, CARS, target="price")
    pending_ids = [get_cases_by_mileage(first_version)[10_077]["id"]]
    match_bundle = RowMatcher.match_bundle

    def forget_then_match(*arguments, **options):
        if pending_ids:
            first_version.forget(pending_ids.pop())
        match_bundle(*arguments, **options)

    monkeypatch.setattr(RowMatcher, "match_bundle", forget_then_match)

    second_version = train_small_model(empty_home, CARS.assign(doors=5))

    assert get_cases_by_mileage(second_version).keys() == set(CARS.mileage) - {10_077}


def test_incompatible_edit_is_reported_and_stays_in_log(empty_home):
    corrected_id = get_cases_by_mileage(train_and_edit(empty_home))[10_001]["id"]

    model = train_small_model(empty_home, CARS[1:].assign(doors=5))

    assert model.manifest.unfit.keys() == {"sale", corrected_id}
    assert "doors" in describe_model(model.snapshot).unfit_edits["sale"]
    assert train_small_model(empty_home, CARS).case("sale")["value"] == 17_500


def test_incompatible_edit_reason_omits_hidden_column_name(empty_home):
    first_version = train_small_model(empty_home, CARS.assign(markup="slim"), target="price")
    first_version.retain(NEW_SALE | {"markup": "slim"}, 17_500, ids="sale", confirm=True)

    second_version = train_small_model(
        empty_home, CARS.assign(markup=range(len(CARS))), hide=("markup",), column_kind={"markup": "number"}
    )

    reason = second_version.manifest.unfit["sale"]
    assert "markup" not in reason
    assert "slim" not in reason


def test_edits_during_training_apply_to_new_version(empty_home, monkeypatch):
    first_version = train_small_model(empty_home, CARS, target="price")
    write_bundle = pipeline.write_bundle

    def edit_then_write(*arguments):
        first_version.forget(get_cases_by_mileage(first_version)[10_077]["id"])
        first_version.retain(NEW_SALE, 17_500, ids="sale", confirm=True)
        write_bundle(*arguments)

    monkeypatch.setattr(pipeline, "write_bundle", edit_then_write)

    second_version = train_small_model(empty_home, None)

    assert get_cases_by_mileage(second_version).keys() == {*CARS.mileage, 11_000} - {10_077}
    assert find_files_containing(empty_home.root, 10_077.0) == []


def test_retrain_inherits_options_and_column_kinds(empty_home):
    with raises_code("missing_field", InputError) as raised:
        train_small_model(empty_home, CARS)
    assert "--target" in str(raised.value)
    cars = CARS.assign(trim=["1", "2", "GT"] * 50, old=1)
    train_small_model(empty_home, cars, target="price", hide=("fuel",), ignore=("old",), seed=4)

    model = train_small_model(empty_home, CARS.assign(trim=[1, 2, 3] * 50), epochs=4)

    columns = {column.name: column for column in model.predictor.schema.columns}
    assert (columns["fuel"].role, columns["trim"].kind, model.manifest.options["seed"]) == ("hidden", "category", 4)
    assert load_model(model.name, empty_home.root).version == 2


@pytest.mark.parametrize(
    ("transform", "options", "code", "named_values"),
    [
        (lambda cars: cars, {"target": "engine"}, "target_changed", ["engine", "price"]),
        (lambda cars: cars.drop(columns="fuel"), {}, "columns_changed", ["fuel"]),
        (lambda cars: cars[:300], {}, "case_count_decreased", ["300", "600"]),
        (lambda cars: cars.assign(price=cars.price[::-1].to_numpy()), {}, "score_decreased", []),
        (lambda cars: cars.assign(price=cars.price * 100), {}, "target_scale_changed", []),
    ],
)
def test_blocked_version_waits_for_manual_promotion(home, model, transform, options, code, named_values):
    second_version = train_small_model(home, transform(make_synthetic_cars(600)), "cars", **options)

    summary = describe_model(model.snapshot).versions[1]
    reasons = dict(zip(summary.waiting_codes, summary.waiting, strict=True))
    assert code in reasons
    assert all(value in reasons[code] for value in named_values)
    assert model.version == 1

    second_version.promote()

    summary = describe_model(model.snapshot).versions[1]
    assert (model.version, summary.waiting, summary.waiting_codes) == (2, (), [])


def test_large_rmse_increase_blocks_promotion_despite_high_r2(empty_home):
    cars = CARS.assign(price=CARS.mileage * 100.0)
    train_small_model(empty_home, cars, target="price", ignore=("body", "year", "fuel", "gearbox", "engine", "sold"))

    model = train_small_model(empty_home, cars.assign(price=cars.price + [1000, -1000] * 75))

    assert model.manifest.evaluation.scores["difference_context"].r2 > 0.8
    assert model.manifest.waiting_codes == ["score_decreased"]


def test_rollback_skips_deleted_versions_and_numbers_are_not_reused(empty_home):
    for _ in range(3):
        name = train_small_model(empty_home, CARS, target="price").name
    model = load_model(name, empty_home.root)

    model.delete_version(2)
    model.roll_back()
    model.delete_version(3)

    assert load_model(name, empty_home.root).version == 1
    with raises_code("no_previous_version", ConflictError):
        model.roll_back()
    with raises_code("version_is_live", ConflictError):
        model.delete_version(1)
    assert train_small_model(empty_home, None).version == 4
