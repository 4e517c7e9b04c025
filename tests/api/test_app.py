"""Middleware, routing errors and connection handling."""

import socket
import time
from contextlib import closing
from http.client import HTTPConnection

import pytest

from deltamodels_api.server import MAX_CONNECTION_AGE_SECONDS
from tests.api.http_helpers import PREDICT_PATH, get_status_and_code


def test_user_middleware_sees_predictions(extended_server, queries):
    for path, body, status in [
        (PREDICT_PATH, {"queries": queries[:1]}, 200),
        (PREDICT_PATH, {"queries": [{}]}, 422),
        ("/invocations", {"instances": queries}, 200),
        ("/v2/models/cars/infer", {}, 400),
    ]:
        response = extended_server.client.post(path, json=body)
        assert (response.status_code, response.headers["X-Middleware-Path"]) == (status, path)


@pytest.mark.parametrize("path", ["/v1/unknown", "/v1/jobs/", "/v2/unknown"])
def test_unknown_path_returns_404(server, path):
    assert get_status_and_code(server.client.get(path)) == (404, "route_not_found")


@pytest.mark.parametrize(("path", "allowed_methods"), [(PREDICT_PATH, "POST"), ("/v1/models/cars/cases", "GET, POST")])
def test_unsupported_method_lists_allowed_methods(server, path, allowed_methods):
    response = server.client.put(path)
    assert get_status_and_code(response) == (405, "method_not_allowed")
    assert response.headers["Allow"] == allowed_methods


@pytest.mark.parametrize(("fixture_name", "expected_close"), [("server", False), ("keyed_server", True)])
def test_old_connection_closes_only_with_several_workers(request, fixture_name, expected_close):
    port = request.getfixturevalue(fixture_name).client.base_url.port
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        close_flags = []
        for delay_seconds in (0, MAX_CONNECTION_AGE_SECONDS):
            time.sleep(delay_seconds)
            connection.request("GET", "/health/live")
            with connection.getresponse() as response:
                assert response.read() == b'{"status":"ok"}'
                close_flags.append(response.will_close)
    assert close_flags == [False, expected_close]


def test_pipelined_head_responses_arrive_before_close(server):
    headers = b"HEAD / HTTP/1.1\r\nHost: localhost:%d\r\n" % server.client.base_url.port
    with socket.create_connection(("127.0.0.1", server.client.base_url.port), timeout=60) as connection:
        connection.sendall((headers + b"\r\n") * 2 + headers + b"Connection: close\r\n\r\n")
        with connection.makefile("rb") as responses:
            assert responses.read().count(b"HTTP/1.1 200 OK") == 3
