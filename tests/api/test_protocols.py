"""The Open Inference Protocol and the MLflow protocol, compared with the predict route."""

import json
import shutil
import struct
from importlib import metadata

import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from tests.api.http_helpers import PREDICT_PATH, get_status_and_code
from tests.support.processes import start_server

INFER_PATH = "/v2/models/cars/infer"
INVOCATIONS_PATH = "/v1/models/cars/invocations"
JSON_LENGTH_HEADER = "Inference-Header-Content-Length"
CSV_HEADER = {"Content-Type": "text/csv"}
PARQUET_HEADER = {"Content-Type": "application/vnd.apache.parquet"}


def get_expected(server, field, queries, **options):
    """Return `field` of each prediction that the predict route gives for `queries`."""
    reply = server.client.post(PREDICT_PATH, json={"queries": queries, **options}).json()
    return [prediction[field] for prediction in reply["predictions"]]


def build_tensors(queries):
    return [
        {
            "name": name,
            "shape": [len(queries)],
            "datatype": "BYTES" if isinstance(first_value, str) else "FP64",
            "data": [query[name] for query in queries],
        }
        for name, first_value in queries[0].items()
    ]


def parse_outputs(response):
    assert response.status_code == 200, response.text
    return {output["name"]: output["data"] for output in response.json()["outputs"]}


def test_infer_matches_predict_route(server, queries):
    options = {"nte": 3, "where": {"year": {"min": 2000}}}
    parameters = {"nte": 3, "where": json.dumps(options["where"]), "added_by_proxy": 1}
    body = {"id": "r1", "inputs": build_tensors(queries), "parameters": parameters}
    response = server.client.post(INFER_PATH, json=body)
    outputs = parse_outputs(response)
    assert response.json().items() >= {"id": "r1", "model_name": "cars", "model_version": "1"}.items()
    assert outputs["prediction"] == get_expected(server, "value", queries, **options)
    assert list(map(json.loads, outputs["sources"])) == get_expected(server, "sources", queries, **options)


def test_infer_with_version_returns_intervals_and_warning_codes(server, queries):
    queries = [queries[0] | {"fuel": "Steam"}, *queries[1:]]
    body = {"inputs": build_tensors(queries)}
    outputs = parse_outputs(server.client.post("/v2/models/cars/versions/1/infer", json=body))
    intervals = get_expected(server, "interval", queries)
    assert outputs["lower"] == [interval and interval["lower"] for interval in intervals]
    assert any(intervals)
    assert list(map(json.loads, outputs["warning_codes"])) == get_expected(server, "warning_codes", queries)
    assert "unseen_category" in json.loads(outputs["warning_codes"][0])


def test_infer_accepts_nested_column_vectors(server, queries):
    inputs = [
        tensor | {"shape": [len(queries), 1], "data": [[value] for value in tensor["data"]]}
        for tensor in build_tensors(queries)
    ]
    response = server.client.post(INFER_PATH, json={"inputs": inputs, "outputs": [{"name": "prediction"}]})
    assert parse_outputs(response) == {"prediction": get_expected(server, "value", queries)}


def test_infer_with_binary_fp32_matches_predict_route(server, queries):
    queries = [query | {"mileage": query["mileage"] + 0.1} for query in queries if query["mileage"] < 99_999]
    inputs, binary_data = [], b""
    for tensor in build_tensors(queries):
        data = tensor.pop("data")
        if tensor["datatype"] == "BYTES":
            packed = b"".join(struct.pack("<I", len(text.encode())) + text.encode() for text in data)
        else:
            packed, tensor["datatype"] = struct.pack(f"<{len(data)}f", *data), "FP32"
        inputs.append(tensor | {"parameters": {"binary_data_size": len(packed)}})
        binary_data += packed
    json_part = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
    headers = {JSON_LENGTH_HEADER: str(len(json_part))}
    response = server.client.post(INFER_PATH, content=json_part + binary_data, headers=headers)
    values = struct.unpack_from(f"<{len(queries)}d", response.content, int(response.headers[JSON_LENGTH_HEADER]))
    assert list(values) == get_expected(server, "value", queries)
    for corrupt_data in (binary_data[:-1], binary_data + b"x", b"\xff" * len(binary_data)):
        response = server.client.post(INFER_PATH, content=json_part + corrupt_data, headers=headers)
        assert get_status_and_code(response) == (400, "invalid_tensor")


@pytest.mark.parametrize(
    ("changes", "status", "code", "quoted_value"),
    [
        ({"shape": [10, 2]}, 400, "invalid_tensor", "[10, 2]"),
        ({"shape": [3]}, 400, "invalid_tensor", "20"),
        ({"shape": [1], "data": ["x"]}, 400, "length_mismatch", "20"),
        ({"name": "mileage"}, 400, "duplicate_column", '"mileage"'),
        ({"datatype": "FP128"}, 400, "invalid_field", "datatype"),
        ({"shape": [10**12]}, 413, "too_many_queries", "50,000"),
    ],
)
def test_infer_rejects_invalid_tensor(server, queries, changes, status, code, quoted_value):
    first_tensor, *other_tensors = build_tensors(queries)
    response = server.client.post(INFER_PATH, json={"inputs": [first_tensor | changes, *other_tensors]})
    assert get_status_and_code(response) == (status, code)
    assert list(response.json()) == ["error", "code"]
    assert quoted_value in response.json()["error"]


def test_model_metadata_lists_one_input_per_feature(server, queries):
    inputs = server.client.get("/v2/models/cars").json()["inputs"]
    expected_types = [(tensor["name"], tensor["datatype"]) for tensor in build_tensors(queries)]
    assert [(tensor["name"], tensor["datatype"]) for tensor in inputs] == expected_types
    assert server.client.get("/v2/models/cars/versions/1/ready").json() == {"name": "cars", "ready": True}
    for path in ("/v2/models/none/ready", "/v2/models/cars/versions/2", "/v2/models/cars/versions/x"):
        assert server.client.get(path).status_code == 404


@pytest.mark.parametrize(
    ("input_field", "orient"),
    [("dataframe_records", "records"), ("dataframe_split", "split"), ("instances", "records"), ("inputs", "list")],
)
def test_invocation_matches_predict_route_with_nan_as_missing(server, queries, input_field, orient):
    queries = [queries[0] | {"mileage": None}, *queries[1:]]
    body = json.dumps({input_field: pd.DataFrame(queries).to_dict(orient), "params": {"nte": 2}})
    assert "NaN" in body
    reply = server.client.post(INVOCATIONS_PATH, content=body).json()
    assert reply["predictions"] == get_expected(server, "value", queries, nte=2)
    assert reply["warnings"]["0"] == get_expected(server, "warnings", queries, nte=2)[0]
    assert reply["warning_codes"]["0"][0] == "missing_value"
    assert reply["warning_codes"].keys() == reply["warnings"].keys()


def test_csv_invocation_of_only_model_predicts_every_row(keyed_server, queries):
    queries = [*queries[:5], dict.fromkeys(queries[0]), *queries[5:]]
    text = pd.DataFrame(queries).to_csv(index=False) + "\n"
    reply = keyed_server.client.post("/invocations", content=text, headers=CSV_HEADER).json()
    assert reply["predictions"] == get_expected(keyed_server, "value", queries)


@pytest.mark.parametrize("repeat_count", [1, 200])  # A large body is decoded in blocks.
def test_invocation_accepts_rows_without_column_names(server, queries, repeat_count):
    rows = [list(query.values()) for query in queries] * repeat_count
    expected = get_expected(server, "value", queries) * repeat_count
    for body in (
        {"inputs": rows},
        {"instances": rows, "client_request_id": "1"},
        {"dataframe_split": {"data": rows}},
        {"dataframe_split": pd.DataFrame(rows).to_dict("split")},
    ):
        assert server.client.post(INVOCATIONS_PATH, json=body).json()["predictions"] == expected
    assert server.client.post(INVOCATIONS_PATH, json={"inputs": rows[0]}).json()["predictions"] == expected[:1]


def test_parquet_invocation_matches_predict_route(server, queries):
    queries = [queries[0] | {"mileage": None}, *queries[1:]]
    body = pd.DataFrame(queries).to_parquet()
    reply = server.client.post(INVOCATIONS_PATH, content=body, headers=PARQUET_HEADER).json()
    assert reply["predictions"] == get_expected(server, "value", queries)
    response = server.client.post(INVOCATIONS_PATH, content=body[:-1], headers=PARQUET_HEADER)
    assert get_status_and_code(response) == (422, "invalid_body")


def test_parquet_invocation_limits_unpacked_size(server):
    sink = pa.BufferOutputStream()
    cells = pa.DictionaryArray.from_arrays([0] * 1000, ["x" * 100_000])
    parquet.write_table(pa.table({"body": cells}), sink, store_schema=False)
    response = server.client.post(INVOCATIONS_PATH, content=sink.getvalue().to_pybytes(), headers=PARQUET_HEADER)
    assert get_status_and_code(response) == (413, "body_too_large")


def test_table_invocation_rejects_duplicate_column(server):
    sink = pa.BufferOutputStream()
    parquet.write_table(pa.table([[2020], [2021]], names=["year", "year"]), sink)
    for body, headers in [("year,year\n2020,2021", CSV_HEADER), (sink.getvalue().to_pybytes(), PARQUET_HEADER)]:
        response = server.client.post(INVOCATIONS_PATH, content=body, headers=headers)
        assert get_status_and_code(response) == (422, "duplicate_column")


@pytest.mark.parametrize("repeat_count", [1, 200])
def test_csv_invocation_skips_blank_lines(server, queries, repeat_count):
    text = pd.DataFrame(queries * repeat_count).assign(note="a\nb").to_csv(index=False).replace("\n", "\r\n\r\n")
    reply = server.client.post(INVOCATIONS_PATH, content=f"\ufeff\n{text}", headers=CSV_HEADER).json()
    assert reply["predictions"] == get_expected(server, "value", queries) * repeat_count


def test_mlflow_version_is_plain_text(server):
    assert server.client.get("/version").text == metadata.version("deltamodels")


def test_server_readiness_follows_models(home):
    with start_server(home.root) as server:
        assert server.client.get("/v2/health/ready").json() == {"ready": True}
        directory = shutil.copytree(home.models / "cars", home.models / "broken")
        (directory / "versions/1/base.onnx").write_bytes(b"not a network")
        assert get_status_and_code(server.client.get("/v2/health/ready")) == (400, "model_not_ready")
        assert server.client.get("/health/ready").status_code == 200
        shutil.rmtree(directory)
        assert server.client.get("/v2/health/ready").json() == {"ready": True}


def test_csv_invocation_rejects_short_row(server, queries):
    text = pd.DataFrame(queries).to_csv(index=False) + "Estate,2021\n"
    response = server.client.post(INVOCATIONS_PATH, content=text, headers=CSV_HEADER)
    assert get_status_and_code(response) == (422, "length_mismatch")
    assert "20" in response.json()["detail"]


@pytest.mark.parametrize(
    ("body", "code", "quoted_value"),
    [
        ({}, "invalid_body", "dataframe_records"),
        ({"instances": [], "inputs": []}, "invalid_body", "dataframe_records"),
        ({"dataframe_split": {"columns": ["a", "b"], "data": [[1]]}}, "length_mismatch", "2"),
        ({"inputs": [[1, 2]]}, "length_mismatch", "2"),
        ({"inputs": [1, 2]}, "length_mismatch", "2"),
        ({"inputs": [[1, 2]], "params": {"version": 7}}, "column_names_required", "live"),
        ({"instances": [], "nte": 1}, "unknown_field", '"params"'),
        ({"instances": [], "params": {"nte_": 1}}, "unknown_field", '"nte"'),
    ],
)
def test_invocation_rejects_invalid_body(server, body, code, quoted_value):
    response = server.client.post(INVOCATIONS_PATH, json=body)
    assert get_status_and_code(response) == (422, code)
    assert quoted_value in response.json()["detail"]


@pytest.mark.parametrize(("name", "status"), [("wehre", 400), ("NTE", 400), ("priority", 200), ("sequence_id", 200)])
def test_infer_rejects_only_parameters_that_resemble_options(server, queries, name, status):
    body = {"inputs": build_tensors(queries), "parameters": {name: 3}}

    assert server.client.post("/v2/models/cars/infer", json=body).status_code == status
