"""The predict route and model descriptions, on a real server."""

import csv
import io
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from deltamodels import load_model
from deltamodels.datasets import EXAMPLE_CAR, make_synthetic_cars
from deltamodels_api.schemas import PredictReply
from tests.api.http_helpers import PREDICT_PATH, get_status_and_code
from tests.support.processes import start_server


def post_queries(server, *queries, **options):
    content = json.dumps({"queries": queries, **options})  # Unlike httpx, json.dumps allows NaN.
    return server.client.post(PREDICT_PATH, content=content, headers={"Content-Type": "application/json"})


def get_prediction(server, query, **options):
    response = post_queries(server, query, **options)
    assert response.status_code == 200, response.text
    return response.json()["predictions"][0]


@pytest.mark.parametrize("method", ["difference", "difference_context", "twin"])
def test_explanation_sums_to_prediction(server, method):
    reply = post_queries(server, EXAMPLE_CAR, method=method, nte=7, explain="features").json()

    assert PredictReply.model_validate(reply).model_dump() == reply
    assert (reply["model"], reply["version"], reply["revision"], reply["method"]) == ("cars", 1, 0, method)
    (prediction,) = reply["predictions"]
    sources = prediction["sources"]
    assert len(sources) == 7
    assert sum(source["weight"] for source in sources) == pytest.approx(1)
    assert sum(source["weight"] * source["adapted_value"] for source in sources) == pytest.approx(prediction["value"])
    assert prediction["interval"]["lower"] < prediction["value"] < prediction["interval"]["upper"]
    cars = make_synthetic_cars(600).to_dict("records")
    for source in sources:
        assert source["features"] | {"price": source["value"]} in cars
        assert source["value"] + source["adjustment"] == pytest.approx(source["adapted_value"])
        assert source["offset"] + sum(source["contributions"].values()) == pytest.approx(source["adjustment"])
        differing_columns = {name for name in EXAMPLE_CAR if EXAMPLE_CAR[name] != source["features"][name]}
        assert set(source["contributions"]) == differing_columns


def test_sources_are_empty_for_base_and_explain_none(server):
    assert get_prediction(server, EXAMPLE_CAR, method="base", explain="features")["sources"] == []
    assert get_prediction(server, EXAMPLE_CAR, explain="none") == get_prediction(server, EXAMPLE_CAR) | {"sources": []}


def test_large_batch_matches_python_api(server):
    cars = make_synthetic_cars(3000, seed=5).drop(columns="price")

    reply = post_queries(server, *cars.to_dict("records")).json()

    values = [prediction["value"] for prediction in reply["predictions"]]
    np.testing.assert_allclose(values, load_model("cars", server.home).predict(cars), rtol=1e-6)


@pytest.mark.parametrize(
    ("query", "column", "code", "quoted_value"),
    [
        ({name: value for name, value in EXAMPLE_CAR.items() if name != "year"}, "year", "missing_column", ""),
        (
            {name.replace("mileage", "milage"): value for name, value in EXAMPLE_CAR.items()},
            "mileage",
            "missing_column",
            '"milage"',
        ),
        (EXAMPLE_CAR | {"mileage": "low"}, "mileage", "invalid_cell", '"low"'),
        (EXAMPLE_CAR | {"mileage": float("nan")}, "mileage", "invalid_cell", "nan"),
        (EXAMPLE_CAR | {"fuel": ["Petrol"]}, "fuel", "invalid_cell", "list"),
        (EXAMPLE_CAR | {"year": 20170}, "year", "far_out_of_range", "20170"),
        (EXAMPLE_CAR | {"YEAR": 2020}, "year", "duplicate_column", '"YEAR"'),
    ],
)
def test_invalid_query_error_names_index_and_column(server, query, column, code, quoted_value):
    response = post_queries(server, EXAMPLE_CAR, query)

    assert get_status_and_code(response) == (422, code)
    assert response.headers["content-type"] == "application/problem+json"
    (row_error,) = response.json()["errors"]
    assert (row_error["query"], row_error["column"], row_error["code"]) == (1, column, code)
    assert all(part in response.json()["detail"] for part in (" 1", column, quoted_value))


@pytest.mark.parametrize(
    ("options", "code", "name"),
    [
        ({"nte": 601}, "invalid_field", "nte"),
        ({"nte": 0}, "invalid_field", "nte"),
        ({"method": "magic"}, "unknown_method", "magic"),
        ({"ntee": 1}, "unknown_field", '"nte"'),
    ],
)
def test_invalid_option_error_names_option(server, options, code, name):
    response = post_queries(server, EXAMPLE_CAR, **options)

    assert get_status_and_code(response) == (422, code)
    assert name in response.json()["detail"]


@pytest.mark.parametrize(
    ("changes", "code", "name"),
    [
        ({"fuel": "Steam"}, "unseen_category", '"Steam"'),
        ({"mileage": None}, "missing_value", '"mileage"'),
        ({"year": 2030}, "out_of_range", '"year"'),
        ({"color": "red"}, "unknown_column", '"color"'),
        ({"year": 2026, "mileage": 150_000}, "unusual_combination", ""),
    ],
)
def test_unusual_query_gets_warning(server, changes, code, name):
    assert get_prediction(server, EXAMPLE_CAR)["warnings"] == []
    prediction = get_prediction(server, EXAMPLE_CAR | changes)
    assert prediction["warning_codes"][0] == code
    assert name in prediction["warnings"][0]


def test_refuse_beyond_overrides_range_check(server):
    assert post_queries(server, EXAMPLE_CAR | {"year": 20170}, refuse_beyond=0).status_code == 200
    assert post_queries(server, EXAMPLE_CAR | {"year": 2050}, refuse_beyond=1).status_code == 422


def test_identical_case_is_flagged_and_excluded_by_id(server):
    case = get_prediction(server, EXAMPLE_CAR)["sources"][0]

    sources = get_prediction(server, case["features"])["sources"]
    sources_with_id = get_prediction(server, case["features"] | {"id": case["id"]})["sources"]

    assert (sources[0]["id"], sources[0]["identical"], sources[1]["identical"]) == (case["id"], True, False)
    assert [source["id"] for source in sources_with_id[:-1]] == [source["id"] for source in sources[1:]]


def test_batched_responses_equal_sequential_responses(server):
    def post_query(index):
        query = EXAMPLE_CAR | {"mileage": "invalid" if index % 5 == 0 else 1000 * index}
        return post_queries(server, query, nte=2 + index % 2).json()

    sequential_replies = list(map(post_query, range(200)))

    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(post_query, range(200))) == sequential_replies


def test_file_is_scored_in_order_with_row_errors(server):
    text = "Body;Year;Mileage;Fuel;Gearbox;Engine;Note\n" + "".join(
        f"Estate;{year};38000;Hybrid;Automatic;1,8;=1+1\n" for year in (2021, "old", 20170, 2020)
    )

    response = server.client.post(PREDICT_PATH, content=text, headers={"Content-Type": "text/csv"})

    rows = list(csv.DictReader(io.StringIO(response.text)))
    assert [(row["Year"], bool(row["error"]), bool(row["prediction"])) for row in rows] == [
        ("2021", False, True),
        ("old", True, False),
        ("20170", True, False),
        ("2020", False, True),
    ]
    assert float(rows[0]["prediction"]) == pytest.approx(get_prediction(server, EXAMPLE_CAR)["value"])
    assert rows[0]["Note"] == "'=1+1"


def test_model_description_has_columns_methods_and_scores(server):
    model, cars = server.client.get("/v1/models/cars").json(), make_synthetic_cars(600)

    assert model in server.client.get("/v1/models").json()["models"]
    assert set(model["evaluation"]["scores"]) == {*model["methods"], "knn"}
    year = next(column for column in model["columns"] if column["name"] == "year")
    assert (year["kind"], year["min"], year["max"]) == ("number", cars.year.min(), cars.year.max())


def test_unknown_model_error_suggests_name(server):
    for response in (server.client.get("/v1/models/carz"), server.client.post("/v1/models/carz/predict", json={})):
        assert get_status_and_code(response) == (404, "model_not_found")
        assert '"cars"' in response.json()["detail"]


def test_openapi_document_describes_predictions(server):
    schemas = server.client.get("/openapi.json").json()["components"]["schemas"]

    assert schemas["PredictRequest"]["required"] == ["queries"]
    assert schemas["PredictRequest"]["examples"]
    assert "adapted_value" in schemas["Source"]["properties"]


def test_server_binds_loopback_and_loads_no_tensorflow_or_matplotlib(server):
    get_prediction(server, EXAMPLE_CAR, explain="features")
    process = psutil.Process(server.process.pid)

    libraries = " ".join(region.path for region in process.memory_maps())
    assert "onnxruntime" in libraries
    assert "tensorflow" not in libraries
    assert "matplotlib" not in libraries
    listeners = [connection for connection in process.net_connections() if connection.status == psutil.CONN_LISTEN]
    assert {listener.laddr.ip for listener in listeners} == {"127.0.0.1"}


def test_corrupt_model_does_not_affect_other_models(home):
    corrupt_directory = shutil.copytree(home.models / "cars", home.models / "broken")
    (corrupt_directory / "versions/1/base.onnx").write_bytes(b"not a network")

    with start_server(home.root) as server:
        response = server.client.post("/v1/models/broken/predict", json={"queries": [EXAMPLE_CAR]})
        model_list = server.client.get("/v1/models").json()
        assert post_queries(server, EXAMPLE_CAR).status_code == server.client.get("/health/ready").status_code == 200

    assert get_status_and_code(response) == (503, "checksum_mismatch")
    assert '"broken"' in response.json()["detail"]
    assert "base.onnx" in response.json()["detail"]
    assert [model["name"] for model in model_list["models"]] == ["cars"]
    assert [(model["name"], model["code"]) for model in model_list["damaged"]] == [("broken", "checksum_mismatch")]
