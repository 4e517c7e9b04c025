"""Requests that are computed in blocks, their scheduling, and the temporary files of uploads."""

import gzip
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

from deltamodels import load_model
from deltamodels_api.app import BULK_THREADS
from deltamodels_api.responses import MAX_BUFFERED_BYTES
from tests.api.http_helpers import PREDICT_PATH, get_status_and_code, send_post_headers
from tests.support.processes import start_server
from tests.support.waiting import wait_until

CASES_PATH = "/v1/models/cars/cases"
INFER_PATH = "/v2/models/cars/infer"
INVOCATIONS_PATH = "/v1/models/cars/invocations"
JSON_HEADERS = {"Content-Type": "application/json"}
requires_linux = pytest.mark.skipif(not psutil.LINUX, reason="Reads /proc.")


@pytest.fixture
def many_queries(queries):
    """2,000 queries, of which the last has a warning."""
    records = [query | {"mileage": query["mileage"] + offset} for offset in range(100) for query in queries]
    return [*records[:-1], records[-1] | {"fuel": "Steam"}]


def read_peak_megabytes(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def list_open_files(server, directory):
    targets = []
    for descriptor in Path(f"/proc/{server.process.pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            targets.append(descriptor.readlink())
    return [target for target in targets if target.parent == directory]


def test_spooled_reply_equals_library_result(server, many_queries):
    response = server.client.post(PREDICT_PATH, json={"queries": many_queries, "nte": 20})

    assert int(response.headers["content-length"]) == len(response.content) > MAX_BUFFERED_BYTES
    predictions, expected = (
        response.json()["predictions"],
        load_model("cars", server.home).explain(many_queries, nte=20),
    )
    np.testing.assert_allclose([item["value"] for item in predictions], [item["value"] for item in expected], 1e-5)
    assert [item["warning_codes"] for item in predictions] == [item["warning_codes"] for item in expected]


def test_other_protocols_join_blocks_in_order(server, many_queries):
    records, options = many_queries * 3, {"nte": 20}
    columns = {name: [record[name] for record in records] for name in records[0]}
    split_frame = {"columns": list(columns), "data": [list(record.values()) for record in records]}
    inputs = [{"name": name, "shape": [6000], "datatype": "BYTES", "data": data} for name, data in columns.items()]
    expected = load_model("cars", server.home).predict(records, **options)

    for body in ({"dataframe_records": records}, {"inputs": columns}, {"dataframe_split": split_frame}):
        reply = server.client.post(INVOCATIONS_PATH, json=body | {"params": options}).json()
        np.testing.assert_allclose(reply["predictions"], expected, 1e-5)
        assert "unseen_category" in reply["warning_codes"]["5999"]
    outputs = [{"name": "warning_codes"}, {"name": "prediction", "parameters": {"binary_data": True}}]
    response = server.client.post(INFER_PATH, json={"inputs": inputs, "outputs": outputs, "parameters": options})
    json_length = int(response.headers["Inference-Header-Content-Length"])
    assert "unseen_category" in json.loads(response.content[:json_length])["outputs"][0]["data"][5999]
    np.testing.assert_allclose(np.frombuffer(response.content[json_length:], "<f8"), expected, 1e-5)


def test_errors_of_all_blocks_have_request_indices(server, many_queries):
    for index in (700, 1999):
        many_queries[index] = many_queries[index] | {"mileage": "low"}

    response = server.client.post(PREDICT_PATH, json={"queries": many_queries, "nte": 50})

    assert get_status_and_code(response) == (422, "invalid_cell")
    assert [error["query"] for error in response.json()["errors"]] == [700, 1999]


def test_source_limit_applies_to_all_blocks_together(server, many_queries):
    response = server.client.post(PREDICT_PATH, json={"queries": many_queries * 2, "nte": 200})
    assert get_status_and_code(response) == (413, "too_many_sources")


@requires_linux
def test_large_requests_add_little_memory(home, many_queries):
    tiny_values = b"[%b{}]" % (b"{}," * 3_000_000)
    rejected_requests = [
        (PREDICT_PATH, b'{"queries":%b}', 422, "invalid_field"),
        (PREDICT_PATH, b'{"queries":[{"year":%b}]}', 413, "row_too_large"),
        (PREDICT_PATH, b'{"queries":[],"where":{"year":%b}}', 413, "body_too_large"),
        (INFER_PATH, b'{"inputs":%b}', 413, "too_many_values"),
        (INVOCATIONS_PATH, b'{"instances":%b}', 422, "invalid_field"),
        (CASES_PATH, b'{"cases":%b}', 422, "invalid_field"),
    ]
    with start_server(home.root) as server:
        idle_megabytes = read_peak_megabytes(server)
        for path, template, *expected in rejected_requests:
            response = server.client.post(path, content=template % tiny_values, headers=JSON_HEADERS)
            assert list(get_status_and_code(response)) == expected
        assert server.client.post(PREDICT_PATH, json={"queries": many_queries, "nte": 150}).status_code == 200
        assert read_peak_megabytes(server) - idle_megabytes < 120


def test_large_retention_is_atomic_and_listed(home, many_queries):
    cases = [{"id": f"new{index}", "features": query, "value": 9000} for index, query in enumerate(many_queries)]
    with start_server(home.root) as server:
        response = server.client.post(CASES_PATH, json={"cases": [*cases, {"value": 1}], "confirm": True})
        assert get_status_and_code(response) == (422, "missing_field")
        result = server.client.post(CASES_PATH, json={"cases": cases, "confirm": True}).json()
        page = server.client.get(CASES_PATH, params={"search": "new", "limit": 1000}).json()
    assert (result["revision"], result["ids"]) == (1, [case["id"] for case in cases])
    assert (page["total"], len(page["cases"])) == (2000, 1000)


def test_expensive_small_body_does_not_delay_filtered_prediction(extended_server, queries):
    client = extended_server.client
    with ThreadPoolExecutor(BULK_THREADS + 2) as pool:
        for _ in range(BULK_THREADS):
            pool.submit(client.post, "/bulk/block")
        try:
            client.post("/bulk/wait").raise_for_status()
            body = {"queries": queries, "nte": 100, "explain": "features"}
            futures = [pool.submit(client.post, PREDICT_PATH, json=body) for _ in range(2)]
            wait_until(lambda: any(future.done() for future in futures))
            assert client.post(PREDICT_PATH, json={"queries": queries[:1], "where": {"fuel": "Hybrid"}}).is_success
        finally:
            client.post("/bulk/release")
    # Both were queued for the bulk threads, which admit one waiting request.
    assert sorted(future.result().status_code for future in futures) == [200, 503]


@requires_linux
def test_uploads_do_not_outlive_disconnect_or_kill(home, trained, tmp_path):
    header, _, rows = (trained / "cars.csv").read_bytes().partition(b"\n")
    body = gzip.compress(header + b"\n" + rows * 1000, 1)
    temporary_directory = tmp_path / "temporary"
    temporary_directory.mkdir()

    def start_scoring():
        connection = send_post_headers(server, len(body), content_type="application/gzip")
        connection.sendall(body)
        wait_until(lambda: b" 200 " in connection.recv(1000))
        assert len(list_open_files(server, temporary_directory)) >= 2  # The upload and its unpacked copy.
        return connection

    with start_server(home.root, env={"TMPDIR": str(temporary_directory)}) as server:
        start_scoring().close()
        wait_until(lambda: not list_open_files(server, temporary_directory))
        with start_scoring(), socket.create_connection(("127.0.0.1", server.client.base_url.port)) as upload:
            host = b"localhost:%d" % upload.getpeername()[1]
            upload.sendall(b"PUT /v1/tables/cars HTTP/1.1\r\nHost: %b\r\nContent-Length: 99\r\n\r\na,b" % host)
            wait_until(lambda: list(home.staging.glob("*/upload")))
            server.process.kill()
            server.process.wait()
    assert not [path for path in temporary_directory.rglob("*") if path.is_file()]
    with start_server(home.root):
        assert not list(home.staging.iterdir())
