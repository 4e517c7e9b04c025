"""Retaining, correcting and forgetting cases through the Python API."""

import errno
import os

import pandas as pd
import pytest

from deltamodels import import_model, load_model
from deltamodels.datasets import EXAMPLE_CAR, make_synthetic_cars
from deltamodels.errors import ConflictError, CorruptDataError, InputError, NotFoundError, QueryError, StorageError
from deltamodels.prediction.predictor import PredictOptions, restrict_index
from deltamodels.prediction.queries import Queries
from deltamodels.registry.descriptions import BrowseOptions, describe_model, get_case_page
from deltamodels.storage.filesystem import Home
from deltamodels.tables.loading import load_table
from deltamodels.training.dataset import TrainingSet
from tests.support.errors import raises_code
from tests.support.models import find_files_containing, get_source_ids, train_small_model


def predict_record(predictor, record, **options):
    """Return the prediction batch of `predictor` for the single query `record`."""
    return predictor.predict_batch(predictor.query_parser.parse_records([record]), PredictOptions(**options))


@pytest.mark.parametrize("method", ["difference", "twin"])
def test_retain_is_visible_to_other_readers(home, model, method):
    reader = load_model("cars", home.root)

    model.retain(EXAMPLE_CAR, 17_500, ids=["a1"])

    source = reader.explain(EXAMPLE_CAR, method=method)[0]["sources"][0]
    assert (source["id"], source["features"], source["value"], source["identical"]) == ("a1", EXAMPLE_CAR, 17_500, True)
    assert (reader.revision, describe_model(reader.snapshot).edits_since_calibration) == (1, 1)
    assert "a1" not in get_source_ids(reader, EXAMPLE_CAR | {"id": "a1"}, method=method)


def test_edited_model_predicts_like_rebuilt_case_base(tmp_path, model):
    original_cases = list(model.cases())
    duplicate_features = [case["features"] for case in original_cases[:30]]
    model.retain(make_synthetic_cars(40, seed=5), confirm=True)
    model.retain(duplicate_features, [9000] * 30, ids=[f"{index}x" for index in range(30)], confirm=True)
    model.forget(*(case["id"] for case in original_cases[20:60]))
    model.correct(original_cases[70]["id"], {"mileage": 12_345}, confirm=True)

    cases, csv_path = list(model.cases()), tmp_path / "cases.csv"
    pd.DataFrame([case["features"] | {"price": case["value"]} for case in cases]).to_csv(csv_path, index=False)
    training_set = TrainingSet(load_table(csv_path, target="price"), ids=[case["id"] for case in cases])
    training_set.schema = model.predictor.schema
    training_set.parsed = model.predictor.schema.parse(training_set.table)
    rebuilt_predictor = training_set.build_predictor(model.predictor.fitted_methods)

    assert len(cases) == 630
    for method in ("difference_context", "twin"):
        options = PredictOptions(method=method, nte=7)
        actual = model.predictor.predict_batch(Queries(training_set.parsed[::3]), options)
        expected = rebuilt_predictor.predict_batch(Queries(training_set.parsed[::3]), options)
        expected_source_ids = training_set.cases.ids.take(expected.positions.ravel().tolist())
        assert model.predictor.cases.ids.take(actual.positions.ravel().tolist()) == expected_source_ids
        assert actual.values == pytest.approx(expected.values, rel=1e-5)


def test_retain_is_idempotent_and_atomic(model):
    ids = model.retain([EXAMPLE_CAR, EXAMPLE_CAR], [17_500, 17_500])
    retried_ids = model.retain([EXAMPLE_CAR | {"fuel": " hybrid"}, EXAMPLE_CAR], [17_500, 17_500])
    assert retried_ids == ids == [ids[0], f"{ids[0]}~2"]

    for conflicting_id in (ids[0], "lot-7"):  # An id of the model, and an id that the request repeats.
        with raises_code("case_id_conflict", ConflictError) as raised:
            model.retain([EXAMPLE_CAR, EXAMPLE_CAR], [17_000, 17_001], ids=["lot-7", conflicting_id])
        assert conflicting_id in str(raised.value)
    with raises_code("far_out_of_range", QueryError) as raised:
        model.retain([EXAMPLE_CAR, EXAMPLE_CAR | {"mileage": 1e12}], [17_000, 17_000], ids=["new", "far"], confirm=True)
    assert [(row_error.query, row_error.column) for row_error in raised.value.row_errors] == [(1, "mileage")]
    assert (model.revision, len(model.predictor.cases)) == (1, 602)


def test_retain_skips_rows_of_training_table(model):
    model.retain(make_synthetic_cars(600)[:50])

    assert model.revision == 0


@pytest.mark.parametrize("factor", [10, 0.1, -1])
def test_retain_requires_confirmation_of_outlier(model, factor):
    value = factor * model.predict(EXAMPLE_CAR)[0]

    with raises_code("target_outlier", QueryError):
        model.retain(EXAMPLE_CAR, value)
    assert model.case(*model.retain(EXAMPLE_CAR, value, confirm=True))["value"] == value


@pytest.mark.parametrize("method", ["difference_context", "twin"])
def test_retained_outlier_does_not_affect_outlier_check(home, model, method):
    if method != "twin":
        model = train_small_model(home, make_synthetic_cars(600), target="price")
    model.retain(EXAMPLE_CAR, 190_000, confirm=True)

    with raises_code("target_outlier", QueryError):
        model.retain(EXAMPLE_CAR | {"mileage": 38_100}, 191_000)
    assert model.retain(EXAMPLE_CAR | {"mileage": 38_100}, 19_100, ids="inlier") == ["inlier"]


def test_retain_rejects_oversized_value_despite_confirmation(model):
    with raises_code("value_too_large", QueryError):
        model.retain(EXAMPLE_CAR, 1e200, confirm=True)


def test_correct_preserves_id_and_other_cells(model):
    case = next(model.cases())

    model.correct(case["id"], value=case["value"] + 10)
    model.correct(case["id"], {"Mileage": 777})
    model.correct(case["id"], {"mileage": 777})

    features = case["features"] | {"mileage": 777}
    assert model.case(case["id"]) == case | {"features": features, "value": case["value"] + 10, "origin": "corrected"}
    assert (model.revision, get_source_ids(model, features, nte=200).count(case["id"])) == (2, 1)


@pytest.mark.parametrize(
    "use_id",
    [
        lambda model, case_id: model.case(case_id),
        lambda model, case_id: model.correct(case_id, value=17_500),
        lambda model, case_id: model.forget(case_id),
        lambda model, case_id: get_case_page(model.snapshot, BrowseOptions(after=case_id)),
    ],
    ids=["case", "correct", "forget", "page cursor"],
)
def test_case_id_with_lone_surrogate_is_rejected(model, use_id):
    with raises_code("invalid_unicode", InputError):
        use_id(model, "a\ud800")


@pytest.mark.parametrize("method", ["difference_context", "twin"])
def test_retained_unseen_category_is_retrieved_and_filtered(model, method):
    truck = EXAMPLE_CAR | {"body": "Pick-up"}
    model.retain([truck, truck | {"body": "Van"}], [30_000, 20_000], ids=["truck", "van"])

    assert "truck" in get_source_ids(model, truck, method=method, nte=2)
    assert get_source_ids(model, EXAMPLE_CAR, method=method, where={"body": "pick-up"}) == ["truck"]


def test_forget_erases_case_from_every_file_and_version(tmp_path, retrieval):
    home, cars = Home(tmp_path / "home"), make_synthetic_cars(500).assign(owner="nobody", taxed=True)
    cars.loc[7, ["owner", "mileage", "price"]] = "Zebedee", 43_219, 14_327
    first_version = train_small_model(home, cars, target="price", show=("owner",))
    (case,) = first_version.cases("zebedee")
    stale_predictor = first_version.predictor
    position = stale_predictor.cases.find_position(case["id"])
    point_bytes = stale_predictor.spaces["encoded"].index.points[position].tobytes()
    first_version.correct(case["id"], {"owner": "Zacharias"})
    second_version = train_small_model(home, cars)
    retained_ids = [f"n{index}" for index in range(60)]  # Enough for SQLite to split pages of the log.
    for index, case_id in enumerate(retained_ids):
        features = EXAMPLE_CAR | {"owner": f"Xavier{index:02}", "taxed": False}
        second_version.retain(features, 17_000, ids=[case_id], confirm=True)
    assert find_files_containing(home.root, "Zebedee") == ["cases.arrow", "log.sqlite", "shown.letters.npy"]

    second_version.forget(case["id"], *retained_ids)

    assert find_files_containing(home.root, "Zebedee", "Zacharias", "Xavier", 43_219, 14_327) == []
    assert not any(point_bytes in path.read_bytes() for path in home.root.rglob("*.npy"))
    for version, revision in [(1, None), (1, 0), (2, None), (2, 1)]:
        pinned_model = load_model(first_version.name, home.root, version, revision)
        assert case["id"] not in get_source_ids(pinned_model, case["features"], nte=50)
    expected_values = first_version.predict(case["features"])
    assert predict_record(stale_predictor, case["features"]).values == pytest.approx(expected_values)
    with raises_code("case_forgotten", NotFoundError):
        second_version.case(case["id"])


def test_forget_erases_case_from_index_of_each_method(tmp_path, retrieval):
    cars, methods = make_synthetic_cars(500), ("difference_context", "twin")
    model = train_small_model(Home(tmp_path / "home"), cars, target="price", methods=methods, effort=0.05)
    query = cars.iloc[0, :6].to_dict()
    source_ids = {method: get_source_ids(model, query, method=method, nte=6) for method in methods}
    forgotten_id, stale_predictor = source_ids["twin"][0], model.predictor
    position = stale_predictor.cases.find_position(forgotten_id)

    model.forget(forgotten_id)

    reloaded_model = load_model(model.name, tmp_path / "home")  # Loading verifies the checksums.
    for method in methods:
        expected_ids = [case_id for case_id in source_ids[method] if case_id != forgotten_id]
        assert get_source_ids(reloaded_model, query, method=method, nte=5) == expected_ids
        assert position not in predict_record(stale_predictor, query, method=method).positions
    if retrieval == "rough":
        inverted_file = reloaded_model.snapshot.overlay.base.spaces["encoded"].index.clusters
        assert inverted_file.is_4_bit
        assert list(inverted_file.get_erasure_patches([position])) == []
        assert list(inverted_file.get_erasure_patches([(position + 1) % len(cars)]))


def test_filter_holds_when_case_is_forgotten_during_search(tmp_path, retrieval, monkeypatch):
    model = train_small_model(Home(tmp_path / "home"), make_synthetic_cars(500), target="price")
    remaining_id, forgotten_id = get_source_ids(model, EXAMPLE_CAR, nte=2)
    pending_ids = [forgotten_id]

    def restrict_then_forget(*arguments):
        index = restrict_index(*arguments)
        if pending_ids:
            model.forget(pending_ids.pop())
        return index

    monkeypatch.setattr("deltamodels.prediction.predictor.restrict_index", restrict_then_forget)

    assert get_source_ids(model, EXAMPLE_CAR, where={"$id": [remaining_id, forgotten_id]}) == [remaining_id]


def test_forget_keeps_remaining_duplicates_retrievable(tmp_path):
    cars = make_synthetic_cars(60)
    model = train_small_model(Home(tmp_path / "home"), pd.concat([cars, *[cars[:1]] * 120]), target="price")
    query = cars.iloc[0, :6].to_dict()
    source_ids = get_source_ids(model, query, nte=30)

    model.forget(*source_ids[:20])

    assert get_source_ids(model, query, nte=10) == source_ids[20:]


def test_retried_retain_does_not_restore_forgotten_case(model):
    model.retain(EXAMPLE_CAR, 17_500, ids="a1")
    model.forget("a1")

    with raises_code("case_forgotten", ConflictError):
        model.retain(EXAMPLE_CAR, 17_500, ids="a1")
    model.retain(EXAMPLE_CAR, 17_900, ids="a1")
    assert model.case("a1")["value"] == 17_900


def test_load_completes_interrupted_erasure(home, model, monkeypatch):
    case_id, byte_counts, original_pwrite = next(model.cases())["id"], [], os.pwrite

    def interrupt_tenth_write(*arguments):
        if len(byte_counts) == 9:
            raise KeyboardInterrupt
        byte_counts.append(original_pwrite(*arguments))

    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", interrupt_tenth_write)
        with pytest.raises(KeyboardInterrupt):
            model.forget(case_id)

    cases = load_model("cars", home.root).snapshot.overlay.base.cases
    assert cases.to_record(cases.find_position(case_id)) == {"id": case_id, "features": {}, "value": 0}


def test_uncommitted_log_entry_is_discarded(home, model, monkeypatch):
    def raise_disk_full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("deltamodels.storage.filesystem.move_atomically", raise_disk_full)
        with raises_code("disk_full", StorageError):
            model.retain(EXAMPLE_CAR, 17_500, ids="failed")
    model.retain(EXAMPLE_CAR, 17_600, ids="committed")

    cases = load_model("cars", home.root).cases(where={"$id": ["failed", "committed"]})
    assert [case["id"] for case in cases] == ["committed"]
    assert [line["case"] for line in model.log()] == ["committed", None, None]


def test_cache_applies_edits_without_reloading_bundle(model, monkeypatch):
    monkeypatch.setattr("deltamodels.registry.model_cache.read_bundle", None)

    model.retain(EXAMPLE_CAR, 17_500, ids="a1")
    model.forget(get_source_ids(model, EXAMPLE_CAR)[1])

    assert get_source_ids(model, EXAMPLE_CAR)[0] == "a1"


def test_pinned_revision_repeats_prediction_until_source_is_forgotten(home, model):
    original_predictions = model.explain(EXAMPLE_CAR)
    corrected_id, forgotten_id = get_source_ids(model, EXAMPLE_CAR)[:2]
    model.retain(EXAMPLE_CAR, 17_500, ids="a1")
    model.correct(corrected_id, {"mileage": 1})
    model.forget("a1")
    pinned_model = load_model("cars", home.root, version=1, revision=0)
    assert pinned_model.explain(EXAMPLE_CAR) == original_predictions

    model.forget(forgotten_id)

    assert pinned_model.explain(EXAMPLE_CAR)[0]["warning_codes"] == ["cases_forgotten"]
    assert forgotten_id not in get_source_ids(pinned_model, EXAMPLE_CAR)
    with raises_code("revision_not_found", NotFoundError) as raised:
        load_model("cars", home.root, version=1, revision=5)
    raised.match(r"\b0\b.*\b4\b")  # The valid range.


def test_description_omits_category_of_only_forgotten_cases(home, model, tmp_path):
    model.forget(case["id"] for case in model.cases(where={"body": "Coupe"}))
    model.export(tmp_path / "cars.zip")

    for snapshot in (model.snapshot, import_model(tmp_path / "cars.zip", "copy", home.root).snapshot):
        assert sorted(describe_model(snapshot).columns[0].categories) == ["City", "Estate", "Hatchback", "SUV"]


def test_training_does_not_overwrite_model_without_state_file(home, model):
    model.retain(EXAMPLE_CAR, 17_500, ids="a1")
    state_path = home.models / "cars/state.json"
    state_bytes = state_path.read_bytes()
    state_path.unlink()

    with raises_code("corrupt_file", CorruptDataError) as raised:
        train_small_model(home, make_synthetic_cars(100), "cars", target="price")

    assert "state.json" in str(raised.value)
    state_path.write_bytes(state_bytes)
    assert load_model("cars", home.root).case("a1")["value"] == 17_500
