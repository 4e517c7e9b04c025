"""Metrics, logs and the interactive API documentation."""

import re
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from deltamodels_api import logging_config
from deltamodels_api.settings import Settings
from tests.api.http_helpers import (
    CLOSE_HEADER,
    PREDICT_PATH,
    build_bearer_header,
    get_status_and_code,
    wait_for_log_entry,
)
from tests.support.processes import COMMAND, find_free_port, run_cli, start_listener, start_server
from tests.support.waiting import wait_until

PREDICT_ROUTE = "/v1/models/{name}/predict"


def sum_metric(server, name, **labels):
    families = text_string_to_metric_families(server.client.get("/metrics", headers=CLOSE_HEADER).text)
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def read_prediction_counts(server):
    """Return the numbers of successful requests, invalid requests and predicted queries."""
    return [
        sum_metric(server, "deltamodels_requests_total", route=PREDICT_ROUTE, status="200"),
        sum_metric(server, "deltamodels_request_seconds_bucket", route=PREDICT_ROUTE, status="422", le="+Inf"),
        sum_metric(server, "deltamodels_predictions_total", model="cars"),
    ]


def send_predictions(server, queries):
    """Send three valid requests, with 221 queries in total, and one invalid request."""
    for batch in (queries[:1], queries, queries * 10, [{}]):
        server.client.post(PREDICT_PATH, json={"queries": batch}, headers=CLOSE_HEADER)


def find_workers(server):
    return [child for child in psutil.Process(server.process.pid).children() if "spawn_main" in str(child.cmdline())]


def test_metrics_count_requests_of_one_worker(server, queries):
    initial_counts = read_prediction_counts(server)
    send_predictions(server, queries)
    assert read_prediction_counts(server) == [sum(pair) for pair in zip(initial_counts, [3, 1, 221], strict=True)]


def test_metrics_sum_over_workers(keyed_server, queries):
    initial_counts, workers = read_prediction_counts(keyed_server), find_workers(keyed_server)
    assert len(workers) == 2
    for worker in workers:  # While one worker is suspended, the other accepts every connection.
        worker.suspend()
        try:
            send_predictions(keyed_server, queries)
        finally:
            worker.resume()
    assert read_prediction_counts(keyed_server) == [sum(pair) for pair in zip(initial_counts, [6, 2, 442], strict=True)]
    assert sum_metric(keyed_server, "deltamodels_model_version", model="cars") == 1


def test_uvicorn_workers_share_metrics_directory_until_exit(tmp_path):
    port, environment = find_free_port(), {"DELTAMODELS_HOME": str(tmp_path)}
    command = [sys.executable, "-m", "uvicorn", "--factory", "deltamodels_api.app:create_app", "--workers", 2]
    with start_listener([*command, "--port", port], port, env=environment) as server:
        workers = wait_until(lambda: len(workers := find_workers(server)) == 2 and workers)
        for worker in workers:
            worker.suspend()
            try:
                httpx.get(f"{server.url}/v1/key", timeout=120, trust_env=False)
            finally:
                worker.resume()
        assert sum_metric(server, "deltamodels_requests_total", route="/v1/key") == 2
        (path,) = [Path(file.path) for file in workers[0].open_files() if "histogram" in file.path][:1]
    assert not path.parent.exists()


def test_missing_metrics_directory_is_created(tmp_path):
    with start_server(tmp_path, env={"PROMETHEUS_MULTIPROC_DIR": str(tmp_path / "missing/metrics")}) as server:
        assert server.client.get("/v1/key").status_code == 200
        assert sum_metric(server, "deltamodels_requests_total", route="/v1/key") == 1


def test_metrics_omit_unknown_names(keyed_server):
    keyed_server.client.post("/v1/models/nonexistent/predict", json={})
    keyed_server.client.get("/nonexistent")
    assert "nonexistent" not in keyed_server.client.get("/metrics").text


def test_log_has_request_id_and_key_name_but_no_content(keyed_server, queries):
    client, query = keyed_server.client, queries[0] | {"model": "Mrs-Private", "mileage": 98765.4321}
    client.get("/v1/models/cars/cases/Mrs-Private", params={"search": "Mrs-Private"})
    client.get("/v1/models", headers=build_bearer_header("dm_mistyped"))
    client.post(PREDICT_PATH, json={"queries": [query | {"year": "Mrs-Private"}]})
    response = client.post(PREDICT_PATH, json={"queries": [query]}, headers={"X-Request-ID": "order-17"})
    assert response.headers["X-Request-ID"] == "order-17"
    expected_fields = {"key_name": "all", "model": "cars", "status": 200, "method": "POST", "route": PREDICT_ROUTE}
    assert wait_for_log_entry(keyed_server, "order-17").items() >= expected_fields.items()
    for secret in ("Mrs-Private", "98765.4321", "dm_mistyped", *keyed_server.secrets.values()):
        assert secret not in keyed_server.log.read_text()


def test_log_has_traceback_but_no_exception_message(extended_server):
    response = extended_server.client.get("/value-error", params={"value": "Mrs-Private"})
    assert get_status_and_code(response) == (500, "internal_error")
    entry = wait_for_log_entry(extended_server, response.headers["X-Request-ID"])
    assert (entry["level"], entry["error"]) == ("error", "ValueError")
    assert entry["traceback"][-1].endswith(" parse_number")
    assert "Mrs-Private" not in extended_server.log.read_text() + response.text


def test_invalid_request_id_is_replaced(server):
    response = server.client.get("/v1/models", headers={"X-Request-ID": '" level="error'})
    assert re.fullmatch("[0-9a-f]{16}", response.headers["X-Request-ID"])


def test_unread_log_blocks_neither_requests_nor_exit(tmp_path):
    def is_ready():
        with suppress(httpx.TransportError):
            return client.get("/health/ready").is_success

    port = find_free_port()
    command = [*COMMAND, "serve", "--home", tmp_path, "--port", str(port)]
    with (
        subprocess.Popen(command, stderr=subprocess.PIPE, pipesize=4096) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=30) as client,
    ):
        try:
            wait_until(is_ready)
            assert {client.get("/v1/key").status_code for _ in range(400)} == {200}
            process.terminate()
            process.wait(30)
        finally:
            process.kill()


def test_log_handler_reports_dropped_line_count(monkeypatch):
    monkeypatch.setattr(logging_config, "MAX_QUEUED_WRITES", 2)
    handler = logging_config.LogHandler(Settings(DELTAMODELS_LOG_FORMAT="json"))
    for lines in (b"first\n", b"second\n", b"dropped\n" * 17):
        handler.enqueue(lines)
    assert [handler.queue.get_nowait() for _ in range(2)] == [b"first\n", b"second\n"]
    handler.enqueue(b"last\n")
    assert b" 17 " in handler.queue.get_nowait()
    assert handler.queue.get_nowait() == b"last\n"


def test_startup_failure_is_logged_before_exit(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        result = run_cli("serve", "--home", tmp_path, "--port", port, check=False, timeout=120)
    assert result.returncode != 0
    assert any('"level":"error"' in line and str(port) in line for line in result.stderr.splitlines())


def test_swagger_ui_needs_no_key_or_other_host(keyed_server):
    page = keyed_server.client.get("/docs", headers={"Authorization": ""})
    links = re.findall(r"""(?:src=|href=|url: )["'](?!data:)([^"']+)""", page.text)
    assert len(links) == 3
    for link in links:
        assert "//" not in link
        assert keyed_server.client.get(f"/{link}", headers={"Authorization": ""}).status_code == 200
