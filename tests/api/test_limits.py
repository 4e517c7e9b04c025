"""Size limits, overload and shutdown."""

import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, nullcontext

import pytest
from hypothesis import given
from hypothesis import strategies as st

from deltamodels_api.app import BULK_THREADS
from deltamodels_api.json_bodies import MAX_JSON_DEPTH, check_json_limits
from tests.api.http_helpers import (
    PREDICT_PATH,
    get_status_and_code,
    read_log_entries,
    read_response,
    send_post_headers,
)
from tests.support.errors import raises_code
from tests.support.processes import find_free_port, run_cli, start_server
from tests.support.waiting import wait_until


def assert_overloaded(response, setting):
    assert get_status_and_code(response) == (503, "overloaded")
    assert response.headers["Retry-After"] == "1"
    assert f"DELTAMODELS_{setting}" in response.json()["detail"]


def wait_until_byte_budget_is_free(server):
    """With MAX_UPLOADS=1, an upload needs the whole budget. The empty file is then rejected with 422."""
    wait_until(lambda: server.client.put("/v1/tables/empty").status_code == 422)


@pytest.mark.parametrize(
    ("path", "max_bytes"),
    [
        (PREDICT_PATH, 2_000_000),
        ("/v1/models/cars/cases", 2_000_000),
        ("/v1/studies", 2**20),
        ("/v1/models/cars/versions", 2**20),
    ],
)
def test_excessive_content_length_is_rejected_before_body(extended_server, path, max_bytes):
    with send_post_headers(extended_server, max_bytes + 1, path) as connection:
        status, problem = read_response(connection)
    assert (status, problem["code"]) == (413, "body_too_large")
    assert f"{max_bytes:,}" in problem["detail"]


def test_excessive_chunked_body_is_rejected(extended_server):
    response = extended_server.client.post(PREDICT_PATH, content=(b" " * 100_000 for _ in range(21)))
    assert get_status_and_code(response) == (413, "body_too_large")


def test_upload_may_exceed_max_body_bytes(extended_server):
    wait_until_byte_budget_is_free(extended_server)
    response = extended_server.client.put("/v1/tables/large", content=b"a,b\n" + b"1234567,7654321\n" * 130_000)
    assert response.json()["rows"] == 130_000


@pytest.mark.parametrize("path", [PREDICT_PATH, "/v1/studies", "/invocations", "/v2/models/cars/infer"])
def test_deeply_nested_json_is_rejected(keyed_server, path):
    response = keyed_server.client.post(path, content=b"[" * 100_000, headers={"Content-Type": "application/json"})
    assert get_status_and_code(response) == (400 if path.startswith("/v2") else 422, "nesting_too_deep")
    assert "32" in response.text


@given(st.integers(MAX_JSON_DEPTH - 2, MAX_JSON_DEPTH + 2) | st.integers(1, 300), st.text('[]{}"\\a', max_size=60))
def test_check_json_limits_ignores_brackets_in_strings(depth, text):
    value = text
    for level in range(depth):
        value = [text, value] if level % 2 else {text: value}
    with raises_code("nesting_too_deep") if depth > MAX_JSON_DEPTH else nullcontext():
        check_json_limits(json.dumps(value).encode())


def test_request_limit_exempts_probes_and_times_out_idle_clients(extended_server, queries):
    client = extended_server.client
    with ExitStack() as stack:
        idle_connections = [stack.enter_context(send_post_headers(extended_server, 10)) for _ in range(10)]
        assert_overloaded(client.post(PREDICT_PATH, json={"queries": queries}), "MAX_REQUESTS")
        assert client.get("/health/live").status_code == 200
        for connection in idle_connections:
            status, problem = read_response(connection)
            assert (status, problem["code"]) == (408, "request_timeout")
    assert client.post(PREDICT_PATH, json={"queries": queries}).status_code == 200


def test_byte_budget_exempts_small_bodies(extended_server, queries):
    with send_post_headers(extended_server, 2_000_000), send_post_headers(extended_server, 1_000_000):
        assert_overloaded(extended_server.client.post(PREDICT_PATH, json={"queries": queries * 20}), "MAX_HELD_BYTES")
        assert extended_server.client.post(PREDICT_PATH, json={"queries": queries}).status_code == 200
    wait_until_byte_budget_is_free(extended_server)
    assert extended_server.client.post(PREDICT_PATH, json={"queries": queries * 20}).status_code == 200


def test_max_uploads_limits_concurrent_uploads(extended_server):
    with send_post_headers(extended_server, 10, content_type="text/csv"):
        assert_overloaded(extended_server.client.put("/v1/tables/second", content=b"a,b\n1,2\n"), "MAX_HELD_BYTES")
    wait_until_byte_budget_is_free(extended_server)


def test_busy_bulk_threads_delay_only_large_requests(extended_server, queries):
    client = extended_server.client
    with ThreadPoolExecutor(BULK_THREADS + 2) as pool:
        for _ in range(BULK_THREADS):
            pool.submit(client.post, "/bulk/block")
        try:
            client.post("/bulk/wait").raise_for_status()
            body = {"queries": queries * 50, "nte": 40}
            large_responses = as_completed([pool.submit(client.post, PREDICT_PATH, json=body) for _ in range(2)])
            assert_overloaded(next(large_responses).result(), "MAX_WAITING")
            for options in ({}, {"where": {"year": {"min": 2000}}}, {"explain": "features"}):
                assert client.post(PREDICT_PATH, json={"queries": queries[:1], **options}).status_code == 200
        finally:
            client.post("/bulk/release")
        assert len(next(large_responses).result().json()["predictions"]) == 1000


def test_full_disk_returns_507(extended_server):
    assert get_status_and_code(extended_server.client.get("/disk-full")) == (507, "disk_full")


def test_active_request_completes_after_sigterm(home, queries):
    def is_port_closed():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", server.client.base_url.port)) != 0

    body = json.dumps({"queries": queries}).encode()
    with start_server(home.root) as server, send_post_headers(server, len(body)) as connection:
        server.process.send_signal(signal.SIGTERM)
        wait_until(is_port_closed)
        connection.sendall(body)
        status, reply = read_response(connection)
        server.process.wait(30)
        assert [entry["status"] for entry in read_log_entries(server) if "status" in entry] == [200]
    assert (status, len(reply["predictions"])) == (200, len(queries))


def test_invalid_setting_prints_one_error_line(tmp_path, monkeypatch):
    monkeypatch.setenv("DELTAMODELS_MAX_REQUESTS", "many")
    result = run_cli("serve", "--home", tmp_path, "--port", find_free_port(), check=False, timeout=60)
    (error_line,) = result.stderr.splitlines()
    assert error_line.endswith("[invalid_field]")
    assert "DELTAMODELS_MAX_REQUESTS" in error_line
    assert '"many"' in error_line
