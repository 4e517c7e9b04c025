"""Helpers for sending requests to a test server and reading its log."""

import json
import socket
from http.client import HTTPResponse

from tests.support.waiting import wait_until

PREDICT_PATH = "/v1/models/cars/predict"
CLOSE_HEADER = {"Connection": "close"}
"""Forces a new connection per request, so that requests are distributed over the workers."""


def build_bearer_header(secret):
    return {"Authorization": f"Bearer {secret}"}


def get_status_and_code(response):
    return response.status_code, response.json()["code"]


def send_post_headers(server, content_length, path=PREDICT_PATH, content_type="application/json"):
    """Send a request without its body. Return the socket once the server has requested the body or responded."""
    connection = socket.create_connection(("127.0.0.1", server.client.base_url.port), timeout=60)
    connection.sendall(
        f"POST {path} HTTP/1.1\r\nHost: localhost:{server.client.base_url.port}\r\nContent-Type: {content_type}\r\n"
        f"Content-Length: {content_length}\r\nExpect: 100-continue\r\n\r\n".encode()
    )
    connection.recv(1, socket.MSG_PEEK)
    return connection


def read_response(connection):
    """Return the status and the JSON body of the next response on the socket `connection`."""
    with HTTPResponse(connection) as response:
        response.begin()
        return response.status, json.loads(response.read())


def read_log_entries(server):
    """Return the complete lines of the log of `server`, parsed as JSON."""
    text = server.log.read_text()
    return [json.loads(line) for line in text[: text.rfind("\n") + 1].splitlines()]


def wait_for_log_entry(server, request_id):
    """Return the only log entry of `server` that has `request_id`."""
    (entry,) = wait_until(lambda: [item for item in read_log_entries(server) if item.get("request_id") == request_id])
    return entry
