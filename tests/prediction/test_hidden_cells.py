"""No reply depends on a hidden cell of any case, except through trained weights."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from deltamodels import import_model, load_model
from deltamodels.datasets import EXAMPLE_CAR, make_synthetic_cars
from deltamodels.methods import METHODS
from deltamodels.prediction.file_scoring import FileScorer, ScoreOptions
from deltamodels.prediction.frames import explain_rows
from deltamodels.prediction.predictor import PredictOptions
from deltamodels.storage.bundle import Bundle, rebuild_bundle, write_cells
from deltamodels.storage.filesystem import Home
from deltamodels.tables.loading import load_table
from deltamodels.tables.options import ReadOptions
from deltamodels.training.dataset import build_study_set
from tests.support.errors import raises_code
from tests.support.models import (
    RETRIEVAL_KINDS,
    find_files_containing,
    force_retrieval_kind,
    get_source_ids,
    train_small_model,
)

HIDDEN_NAMES = ("mileage", "fuel")
CARS = make_synthetic_cars(120).assign(plate=[f"P{index}" for index in range(120)])  # Also the format-1 table.
VISIBLE_CAR = {name: cell for name, cell in EXAMPLE_CAR.items() if name not in HIDDEN_NAMES}
QUERIES = [
    EXAMPLE_CAR,
    VISIBLE_CAR,
    EXAMPLE_CAR | {"mileage": 900_000, "fuel": "Hydrogen"},
    EXAMPLE_CAR | {"body": "City", "year": 2012, "engine": 2.8},
    *CARS.drop(columns=["price", "plate"])[3:6].to_dict("records"),
]
# Each recorded model has the edits: retain "new", correct the mileage of "P1", forget "P2".
FORMAT_1_RECORDING = Path(__file__).parents[1] / "formats" / "format-1-hidden.zip"
FORMAT_1_MODELS = ["exact", "approximate"]


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory):
    """A directory whose home has the format-1 models, and a model new-KIND for each retrieval kind."""
    directory = tmp_path_factory.mktemp("hidden")
    shutil.unpack_archive(FORMAT_1_RECORDING, directory)
    options = {"target": "price", "id": ("plate",), "hide": HIDDEN_NAMES, "effort": 0.05}
    for kind in RETRIEVAL_KINDS:
        methods = {"exact": tuple(METHODS), "approximate": ("difference", "twin"), "rough": ("difference",)}[kind]
        with force_retrieval_kind(kind):
            train_small_model(Home(directory / "home"), CARS, f"new-{kind}", methods=methods, **options)
    return directory


@pytest.fixture
def home_path(template_directory, tmp_path):
    return shutil.copytree(template_directory / "home", tmp_path / "home")


@pytest.fixture(params=[*FORMAT_1_MODELS, *(f"new-{kind}" for kind in RETRIEVAL_KINDS)])
def model(request, home_path):
    return load_model(request.param, home_path)


def collect_replies(model, directory):
    """Return each kind of reply of each method of `model`. The file to score is written to `directory`."""
    path = directory / "queries.csv"
    CARS.drop(columns="plate").to_csv(path, index=False)
    replies = [model.contradicted(20)]
    for method in model.manifest.methods:
        scorer = FileScorer(model.predictor, ScoreOptions(method=method))
        replies += [b"".join(scorer.stream_csv(path)), scorer.known_count]
        replies.append(model.explain(QUERIES, method=method, explain="features"))
        if METHODS[method].uses_cases:
            replies.append(model.explain(QUERIES, method=method, nte=100))
            replies.append(model.explain(QUERIES, method=method, where={"year": {"min": 2020}}))
    return replies


def test_correcting_hidden_cells_changes_no_reply(model, tmp_path):
    expected_replies = collect_replies(model, tmp_path)

    for case_id in {*get_source_ids(model, EXAMPLE_CAR), "P1", "P3", "P4"}:
        model.correct(case_id, {"mileage": 77_777, "fuel": "Hydrogen"}, confirm=True)

    assert collect_replies(model, tmp_path) == expected_replies
    assert collect_replies(load_model(model.name, tmp_path / "home"), tmp_path) == expected_replies


@pytest.mark.parametrize("name", ["exact", "new-exact", "new-approximate"])
def test_homes_that_differ_in_hidden_cells_give_equal_replies(home_path, tmp_path, name):
    replies = []
    for shift in (0, 1):
        other_home = shutil.copytree(home_path, tmp_path / f"home-{shift}")
        bundle = Bundle(other_home / "models" / name / "versions" / "1")
        table, ids = bundle.read_table()
        cells = table.cells
        for column_name in HIDDEN_NAMES:
            shifted = cells[column_name].take(np.roll(np.arange(len(ids)), shift))
            cells = cells.set_column(cells.column_names.index(column_name), column_name, shifted)
        write_cells(bundle.directory, replace(table, cells=cells), ids)
        shutil.rmtree(bundle.directory / "derived")
        with force_retrieval_kind(name.removeprefix("new-")):
            rebuild_bundle(bundle.directory)
        replies.append(collect_replies(load_model(name, other_home), tmp_path))

    assert replies[0] == replies[1]


def test_query_hidden_cells_change_adjustments_but_not_distances(model):
    for method in filter(lambda name: METHODS[name].uses_cases, model.manifest.methods):
        queries = [VISIBLE_CAR, EXAMPLE_CAR, EXAMPLE_CAR | {"mileage": 90_000}]
        predictions = model.explain(queries, method=method, explain="features")

        distances = [[(source["id"], source["distance"]) for source in item["sources"]] for item in predictions]
        assert distances[0] == distances[1] == distances[2]
        assert predictions[1]["value"] != predictions[2]["value"]
        for query, prediction in zip(queries, predictions, strict=True):
            sources = prediction["sources"]
            assert prediction["value"] == pytest.approx(sum(item["weight"] * item["adapted_value"] for item in sources))
            for source in sources:
                assert ("(hidden)" in source["contributions"]) == ("mileage" in query)
                assert source["adjustment"] == pytest.approx(source["offset"] + sum(source["contributions"].values()))


def test_hidden_range_and_categories_affect_no_warning_or_interval(home_path):
    predictor = replace(load_model("new-exact", home_path).predictor, novelty_threshold=-1)
    changes = [{}, {"mileage": int(CARS.mileage.max()) + 1}, {"mileage": -1}, {"fuel": "Hydrogen"}, {"fuel": None}]

    predictions = explain_rows(predictor, [EXAMPLE_CAR | change for change in changes], {"refuse_beyond": 1e-9})

    assert [item["warning_codes"] for item in predictions] == [["unusual_combination"]] * len(changes)
    assert all(item["interval"] for item in predictions)


def test_scored_file_counts_known_rows_by_visible_features(home_path, tmp_path):
    CARS.drop(columns="plate").assign(mileage=1).to_csv(tmp_path / "queries.csv", index=False)
    scorer = FileScorer(load_model("new-exact", home_path).predictor, ScoreOptions())

    list(scorer.stream_csv(tmp_path / "queries.csv"))

    assert scorer.known_count == len(CARS)


@pytest.mark.parametrize("error", [0, 1])
def test_edits_do_not_confirm_guessed_hidden_cell(home_path, error):
    model = load_model("new-exact", home_path)
    guesses = CARS.assign(mileage=CARS.mileage + error)

    model.retain(guesses[5:6])
    assert model.revision == 0
    model.correct("P6", {"mileage": int(guesses.mileage[6])}, confirm=True)
    assert model.revision == 1
    model.forget("P7")
    with raises_code("case_forgotten"):
        model.retain(guesses[7:8])


def test_outlier_error_does_not_depend_on_stored_hidden_cells(home_path):
    model, messages = load_model("new-exact", home_path), set()
    for mileage in (1000, 90_000):
        model.correct("P5", {"mileage": mileage}, confirm=True)
        with raises_code("target_outlier") as raised:
            model.correct("P5", value=1e9)
        messages.add(str(raised.value))

    assert len(messages) == 1


def test_corrected_hidden_cell_survives_later_correction_and_retraining(home_path):
    model = load_model("new-rough", home_path)
    model.correct("P5", {"mileage": 77_777}, confirm=True)
    model.correct("P5", {"gearbox": CARS.gearbox[5].upper()}, confirm=True)
    assert model.case("P5")["features"]["gearbox"] == CARS.gearbox[5].upper()

    train_small_model(Home(home_path), None, model.name)

    bundle = Bundle(home_path / "models" / model.name / "versions" / "2")
    assert bundle.read_case_cells(bundle.cases.find_position("P5"))["mileage"] == 77_777


def test_hidden_column_improves_accuracy_without_bias(tmp_path):
    rng = np.random.default_rng(0)
    cars = make_synthetic_cars(2500)[["year", "engine"]].assign(secret=rng.lognormal(0, 0.5, 2500))
    signal = 0.3 * cars.year + cars.engine + 3 * cars.secret  # Without `secret`, the RMSE is at least 1.8.
    values, queries = (signal + rng.normal(0, 0.3, 2500)).to_numpy(), cars[1000:]
    options = {"hide": ("secret",), "methods": tuple(METHODS), "epochs": 30, "ntr": 5, "nte": 20, "effort": 0.2}
    model = train_small_model(Home(tmp_path / "home"), cars.assign(y=values)[:1000], target="y", **options)

    for method in METHODS:
        errors = model.predict(queries, method=method) - values[1000:]
        assert np.sqrt(np.mean(errors**2)) < 0.8
        assert abs(errors.mean()) < 0.2
        for rows in (queries, queries.drop(columns="secret")):
            intervals = [item["interval"] for item in model.explain(rows, method=method, explain="none")]
            is_covered = [item["lower"] <= y <= item["upper"] for item, y in zip(intervals, values[1000:], strict=True)]
            assert 0.83 < np.mean(is_covered) < 0.97


def test_study_uses_hidden_columns_as_features(tmp_path):
    CARS.to_csv(tmp_path / "cars.csv", index=False)
    tables = (
        load_table(tmp_path / "cars.csv", ReadOptions(id=["plate"], hide=hide), "price") for hide in ([], ["fuel"])
    )

    np.testing.assert_array_equal(*(build_study_set(table, None).space.states for table in tables))


@pytest.mark.parametrize("name", FORMAT_1_MODELS)
def test_format_1_model_has_no_interval_until_retrained(home_path, name):
    model = load_model(name, home_path)
    (prediction,) = model.explain(EXAMPLE_CAR)
    assert (prediction["interval"], prediction["warning_codes"]) == (None, ["no_interval"])
    assert "retraining_required" in model.manifest.warning_codes

    retrained = train_small_model(Home(home_path), None, name)

    assert retrained.explain(EXAMPLE_CAR)[0]["interval"]
    assert "retraining_required" not in retrained.manifest.warning_codes


def test_format_1_model_loads_without_writing(home_path):
    for state_path in home_path.glob("models/*/state.json"):  # With a forgotten case, loading would redact the files.
        state_path.write_text(json.dumps(json.loads(state_path.read_text()) | {"forgotten": 0, "erased": 0}))
    contents = {path: path.read_bytes() for path in home_path.glob("models/*/versions/**/*.*")}

    for name in FORMAT_1_MODELS:
        load_model(name, home_path).predict(EXAMPLE_CAR)

    assert {path: path.read_bytes() for path in home_path.glob("models/*/versions/**/*.*")} == contents


@pytest.mark.parametrize("name", FORMAT_1_MODELS)
def test_format_1_model_erases_case_under_another_worker(home_path, name):
    model = load_model(name, home_path)
    model.forget("new")
    stale_predictor, (forgotten_id, *other_ids) = model.predictor, get_source_ids(model, EXAMPLE_CAR, nte=4)
    mileage = float(CARS.set_index("plate").mileage[forgotten_id])
    assert find_files_containing(home_path / "models" / name, mileage)

    load_model(name, home_path).forget(forgotten_id)

    queries = stale_predictor.query_parser.parse_records([EXAMPLE_CAR])
    positions = stale_predictor.predict_batch(queries, PredictOptions(nte=3)).positions[0]
    assert [case_id.decode() for case_id in stale_predictor.cases.ids.take(positions)] == other_ids
    assert get_source_ids(load_model(name, home_path), EXAMPLE_CAR, nte=3) == other_ids
    assert not find_files_containing(home_path / "models" / name, mileage)


def test_export_and_import_preserve_predictions(model, tmp_path):
    model.export(tmp_path / "export.zip")

    with force_retrieval_kind(model.name.removeprefix("new-")):
        imported = import_model(tmp_path / "export.zip", "copy", tmp_path / "home")

    assert imported.explain(QUERIES) == model.explain(QUERIES)
