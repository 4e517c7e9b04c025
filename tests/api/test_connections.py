"""Requests with an `Upgrade` header, and the timeouts and size limit of request heads."""

import json
import re
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import pytest

from deltamodels_api.connections import MAX_HEAD_BYTES
from tests.api.http_helpers import PREDICT_PATH, read_response
from tests.support.prerequisites import find_program
from tests.support.processes import start_server

UPGRADE_HEADERS = "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"


@pytest.fixture(scope="module")
def short_timeout_server(tmp_path_factory):
    environment = {"DELTAMODELS_STALL_SECONDS": "1", "DELTAMODELS_KEEP_ALIVE_SECONDS": "1"}
    with start_server(tmp_path_factory.mktemp("home"), env=environment) as server:
        yield server


def open_connection(server):
    connection = socket.create_connection(("127.0.0.1", server.client.base_url.port), timeout=30)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def build_request(server, method_and_path, body="", headers=""):
    head = f"{method_and_path} HTTP/1.1\r\nHost: localhost:{server.client.base_url.port}\r\n{headers}"
    return f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode()


def assert_closed_by_server(connection):
    with suppress(ConnectionResetError):
        assert connection.recv(1) == b""


@pytest.mark.parametrize("client_name", ["curl", "java"])
def test_client_that_offers_h2c_predicts(server, queries, client_name):
    url, body = server.url + PREDICT_PATH, json.dumps({"queries": queries[:2]})
    if client_name == "curl":
        command = [find_program("curl"), "-s", "--noproxy", "*", "--http2", "-w", "\\n", "-d", body, url, url]
    else:
        command = [Path(find_program("javac")).with_name("java"), Path(__file__).with_name("Post.java"), url, body]
    replies = subprocess.check_output(command, timeout=120).splitlines()
    assert list(map(json.loads, replies)) == [server.client.post(PREDICT_PATH, content=body).json()] * 2


def test_upgrade_is_ignored_on_reused_connection_with_fragmented_head(server, queries):
    body = json.dumps({"queries": queries[:1]})
    request = build_request(server, f"POST {PREDICT_PATH}", body, UPGRADE_HEADERS)
    with open_connection(server) as connection:
        connection.sendall(build_request(server, f"POST {PREDICT_PATH}", body))
        expected = read_response(connection)
        for index in (1, request.index(b"grade: h2c"), len(request) - len(body) - 1, len(request) - len(body)):
            connection.sendall(request[:index])
            time.sleep(0.05)
            connection.sendall(request[index:])
            assert read_response(connection) == expected
    assert expected[0] == 200


def test_upgrade_is_ignored_in_pipelined_requests(server, queries):
    body = json.dumps({"queries": queries[:1]})
    upgrade_request = build_request(server, f"POST {PREDICT_PATH}", body, UPGRADE_HEADERS)
    last_request = build_request(server, f"POST {PREDICT_PATH}", body, "Connection: close\r\n")
    with open_connection(server) as connection, connection.makefile("rb") as responses:
        connection.sendall(upgrade_request * 2 + last_request)
        assert re.findall(rb"HTTP/1.1 (\d+)", responses.read()) == [b"200"] * 3


def test_head_with_bare_line_feeds_is_rejected(server):
    with open_connection(server) as connection:
        connection.sendall(b"GET /health/live HTTP/1.1\nHost: localhost\n\n")
        assert connection.recv(100).startswith(b"HTTP/1.1 400")


def test_body_that_resembles_head_is_not_rewritten(server, queries):
    row = ",".join(map(str, queries[0].values()))
    body = f'note,{",".join(queries[0])}\r\n"GET / HTTP/1.1\r\nUpgrade: h2c\r\n\r\n",{row}'
    request = build_request(server, "POST /v1/models/cars/invocations", body, "Content-Type: text/csv\r\n")
    with open_connection(server) as connection:
        for part in (request[: request.index(b"GET")], request[request.index(b"GET") :]):
            connection.sendall(part)
            time.sleep(0.05)
        assert read_response(connection)[0] == 200


@pytest.mark.parametrize("is_reused", [False, True])
@pytest.mark.parametrize("data", [b"", b"\r\n", b"GET /health/live HTTP/1.1\r\nHost: loc"])
def test_incomplete_head_closes_connection(short_timeout_server, is_reused, data):
    with open_connection(short_timeout_server) as connection:
        if is_reused:
            connection.sendall(build_request(short_timeout_server, "GET /health/live"))
            assert read_response(connection)[0] == 200
        connection.sendall(data)
        assert_closed_by_server(connection)


def test_slow_head_does_not_extend_timeout(short_timeout_server):
    with open_connection(short_timeout_server) as connection, pytest.raises(ConnectionError):  # noqa: PT012
        connection.sendall(b"GET / HTTP/1.1\r\n")
        for _ in range(300):
            time.sleep(0.1)
            connection.sendall(b"Padding: 1\r\n")


def test_incomplete_body_after_response_closes_connection(short_timeout_server):
    request = build_request(short_timeout_server, "POST /unknown", "body")
    with open_connection(short_timeout_server) as connection:
        connection.sendall(request[:-2])
        assert read_response(connection)[0] == 404
        connection.sendall(request[-2:-1])
        assert_closed_by_server(connection)


def test_request_in_progress_outlasts_head_timeout(short_timeout_server):
    def iter_lines():
        yield b"x,y\n"
        for index in range(30):
            time.sleep(0.1)
            yield f"{index},{index % 7}\n".encode()

    assert short_timeout_server.client.put("/v1/tables/slow", content=iter_lines()).is_success


def test_oversized_head_closes_connection(server):
    with open_connection(server) as connection:
        connection.sendall(b"GET /" + b"x" * MAX_HEAD_BYTES)
        assert_closed_by_server(connection)
