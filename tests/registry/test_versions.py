"""Training a version into a home, and loading it."""

import json

import numpy as np
import pandas as pd
import pytest

from deltamodels import load_model
from deltamodels.datasets import EXAMPLE_CAR, make_synthetic_cars
from deltamodels.errors import CorruptDataError, InputError, QueryError
from deltamodels.registry.descriptions import describe_model
from deltamodels.storage.filesystem import Home
from deltamodels.training.options import TrainOptions
from deltamodels.training.pipeline import hold_out_rows, train_version
from deltamodels.training.splits import Split
from tests.support.errors import raises_code
from tests.support.training_sets import build_training_set

DEFAULT_OPTIONS = {"target": "price", "methods": ("difference_context",), "epochs": 10, "ntr": 3, "nte": 5}


def train_model(directory, frame, **options):
    """Train the next version of the model `model` on `frame`, in a home under `directory`."""
    table_path = directory / "table.csv"
    frame.to_csv(table_path, index=False)
    return train_version(Home(directory / "home"), "model", table_path, TrainOptions(**DEFAULT_OPTIONS | options))


def truncate_file(path):
    """Remove the last bytes of the file at `path`."""
    path.write_bytes(path.read_bytes()[:-9])


def test_retrain_adds_version_with_every_row_as_case(tmp_path):
    cars = make_synthetic_cars(200)
    first_prediction = train_model(tmp_path, cars).predict(EXAMPLE_CAR)

    model = train_model(tmp_path, pd.concat([cars, cars[:10]]))

    assert (model.version, len(model.predictor.cases)) == (2, 210)
    assert load_model("model", tmp_path / "home", version=1).predict(EXAMPLE_CAR) == first_prediction


def test_held_out_rows_do_not_leak_into_training_rows_or_scales(tmp_path):
    all_rows = build_training_set(tmp_path, pd.concat([make_synthetic_cars(100)] * 2), "price")

    training_rows, test_features, test_values = hold_out_rows(all_rows, Split(), seed=0)

    assert (len(training_rows), len(test_values)) == (160, 40)
    assert not training_rows.cases.contains_rows(test_features).any()
    assert training_rows.schema.target.center == pytest.approx((all_rows.values.sum() - test_values.sum()) / 160)


def test_three_row_table_trains_without_scores_or_intervals(tmp_path):
    model = train_model(tmp_path, pd.DataFrame({"x": [1, 2, 3], "price": [2, 4, 6]}), ntr=None, nte=None, epochs=None)

    (prediction,) = model.explain({"x": 2.5})

    assert prediction["value"] == pytest.approx(5, abs=0.3)
    assert (model.manifest.evaluation, prediction["interval"]) == (None, None)
    assert prediction["warning_codes"][0] == "no_interval"
    with raises_code("too_few_cases", InputError) as raised:
        model.predict({"x": 2.5}, nte=4)
    raised.match(r"nte.*\b4\b")


def test_out_of_range_value_in_constant_column_only_warns(tmp_path):
    model = train_model(tmp_path, make_synthetic_cars(100).assign(doors=5))

    (prediction,) = model.explain(EXAMPLE_CAR | {"doors": 50_000})

    assert prediction["warning_codes"][0] == "out_of_range"
    assert "doors" in prediction["warnings"][0]


def test_duplicate_id_keeps_all_rows_and_query_id_excludes_them(tmp_path):
    cars = make_synthetic_cars(100).assign(plate=[f"P{index // 2}" for index in range(100)])
    cars.iloc[1, :6] = cars.iloc[0, :6]
    model, query = train_model(tmp_path, cars, id=("plate",)), cars.iloc[0].to_dict()

    without_id, with_id = model.explain([query | {"plate": None}, query])

    assert [source["id"] for source in without_id["sources"][:2]] == ["P0", "P0~2"]
    assert not {"P0", "P0~2"} & {source["id"] for source in with_id["sources"]}


def test_hidden_column_affects_predictions_but_is_never_shown(tmp_path):
    cars = make_synthetic_cars(200).assign(address="1 High St").rename(columns={"mileage": "secret"})
    model = train_model(tmp_path, cars, hide=("secret", "fuel"), show=("address",))
    query = {name: value for name, value in EXAMPLE_CAR.items() if name != "mileage"}

    predictions = model.explain([query | {"secret": 1000}, query | {"secret": 1e6}, query], explain="features")

    in_range, _, without_value = predictions
    assert in_range["value"] != without_value["value"]
    assert in_range["sources"][0]["features"]["address"] == "1 High St"
    assert "(hidden)" in in_range["sources"][0]["contributions"]
    output = json.dumps(predictions) + describe_model(model.snapshot).model_dump_json()
    assert not [word for word in ("secret", "fuel", "Petrol") if word in output]
    with raises_code("far_out_of_range", QueryError) as raised:
        model.predict(query | {"secret": 1e12})
    assert not any(character.isdigit() for character in raised.value.row_errors[0].cause)


def test_promotion_blocker_omits_hidden_column_name(tmp_path):
    cars = make_synthetic_cars(100)
    train_model(tmp_path, cars)

    manifest = train_model(tmp_path, cars, hide=("engine",)).manifest

    assert manifest.waiting_codes == ["columns_changed"]
    assert "engine" not in manifest.waiting[0]


def test_table_with_dates_is_scored_and_calibrated_on_latest_rows(tmp_path):
    cars = make_synthetic_cars(500).assign(sold=pd.date_range("2025-01-01", periods=500))
    cars["price"] = cars.price * np.where(cars.index < 400, 1, 1.6)
    model = train_model(tmp_path, cars)

    predictions = model.explain([EXAMPLE_CAR | {"sold": date} for date in ("2026-05-15", "2026-05-20", "2028-01-01")])

    evaluation, latest_evaluation = model.manifest.evaluation, model.manifest.latest_evaluation
    assert (latest_evaluation.split, latest_evaluation.test_rows) == ("time:sold", 100)
    assert latest_evaluation.scores["difference_context"].rmse > evaluation.scores["difference_context"].rmse
    widths = [prediction["interval"]["upper"] - prediction["interval"]["lower"] for prediction in predictions]
    assert widths[1] > 1.3 * widths[0]  # The first date is inside the training range, and the second just after it.
    assert predictions[1]["warning_codes"] == []
    assert predictions[2]["warning_codes"][0] == "out_of_range"


def test_contradicted_ranks_mistyped_value_first(tmp_path):
    cars = make_synthetic_cars(300)
    cars.loc[17, "price"] *= 10

    case = train_model(tmp_path, cars).contradicted(3)[0]

    assert case["value"] == cars.price[17]
    assert case["expected"] == pytest.approx(cars.price[17] / 10, rel=0.4)


@pytest.mark.parametrize(
    "pattern", ["manifest.json", "schema.json", "difference.onnx", "twin.npz", "**/encoded.points.npy"]
)
@pytest.mark.parametrize("corrupt_file", [truncate_file, lambda path: path.unlink()], ids=["truncated", "missing"])
def test_load_error_names_model_version_and_corrupt_file(home, pattern, corrupt_file):
    (path,) = (home.models / "cars/versions/1").glob(pattern)
    corrupt_file(path)

    with pytest.raises(CorruptDataError, match=rf"cars.*\b1\b.*{path.name}") as raised:
        load_model("cars", home.root)
    assert raised.value.code in ("corrupt_file", "checksum_mismatch")


@pytest.mark.parametrize(
    ("overrides", "code"), [({"format": 99}, "unsupported_format_version"), ({"unlike_beyond": 0}, "checksum_mismatch")]
)
def test_load_rejects_modified_manifest(home, overrides, code):
    path = home.models / "cars/versions/1/manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | overrides))

    with raises_code(code, CorruptDataError):
        load_model("cars", home.root)
