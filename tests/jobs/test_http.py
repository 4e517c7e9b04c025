"""Jobs on a real server, through HTTP, JobClient and the commands that use it."""

import hashlib
import json
import os
import sqlite3
import sys
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import psutil
import pytest
from click.testing import CliRunner

from deltamodels.cli import main
from deltamodels.client import JobClient, RemoteError
from deltamodels.datasets import EXAMPLE_CAR, make_synthetic_cars
from deltamodels.jobs.queue import QUEUE_FILE
from tests.jobs.studies import KNN_SPEC, LONG_SPEC, NETWORK_SPEC, make_cars_csv, parse_cells, read_cells
from tests.support.errors import raises_code
from tests.support.processes import find_free_port, start_server
from tests.support.waiting import is_process_alive, wait_until

TRAINING_REQUEST = {
    "table": "cars",
    "target": "price",
    "methods": ["difference"],
    "hidden": [8],
    "epochs": 2,
    "ntr": 2,
    "nte": 3,
}
# At the default priority, any other load on the machine would delay the worker.
SERVER_ENVIRONMENT = {"DELTAMODELS_JOB_WORKERS": "1", "DELTAMODELS_JOB_PRIORITY": "normal"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Return a server that has the table `cars` and initially no models."""
    with start_server(tmp_path_factory.mktemp("home"), env=SERVER_ENVIRONMENT) as running_server:
        upload_cars(running_server.client, "cars")
        yield running_server


@pytest.fixture
def client(server):
    """Return an HTTP client for `server`."""
    return server.client


def upload_cars(client, name, seed=0):
    client.put(f"/v1/tables/{name}", content=make_cars_csv(seed)).raise_for_status()


def submit_job(client, route, body, **options):
    response = client.post(route, json=body, **options)
    assert response.status_code == 202, response.text
    assert response.headers["Location"] == f"/v1/jobs/{response.json()['id']}"
    return response.json()["id"]


def get_job(client, job_id):
    return client.get(f"/v1/jobs/{job_id}").json()


def get_cells(client, study_id):
    return parse_cells(client.get(f"/v1/studies/{study_id}/results").text)


def wait_for_success(client, job_id):
    wait_until(lambda: get_job(client, job_id)["finished_at"])
    job = get_job(client, job_id)
    assert (job["state"], job["error"], job["error_code"]) == ("succeeded", None, None)
    assert job["progress"]["done"] == job["progress"]["total"]
    return job


def invoke_cli(url, *arguments, **environment):
    return CliRunner().invoke(main, [*map(str, arguments), "--server", url], env=environment, catch_exceptions=False)


@contextmanager
def start_mock_server(status, problem=None):
    """Respond to one GET request with `status` and `problem`. Yield the URL and a list of the request's headers."""
    received_headers = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            received_headers.append(self.headers)
            self.send_response(status)
            self.send_header("Content-Type", "application/problem+json" if problem else "text/html")
            self.end_headers()
            self.wfile.write(json.dumps(problem).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as mock_server:
        threading.Thread(target=mock_server.handle_request, daemon=True).start()
        yield f"http://127.0.0.1:{mock_server.server_port}", received_headers


def test_study_serves_outputs_and_best_cell_becomes_served_model(server, client):
    spec = NETWORK_SPEC | {"table": "cars"}
    job = wait_for_success(client, submit_job(client, "/v1/studies", spec))
    route = f"/v1/studies/{job['id']}"
    size = client.post("/v1/studies/plan", json=spec).json()
    assert size == {"units": job["units"], "cells": job["cells"]} == {"units": 6, "cells": 16}
    results, summary, report = (client.get(f"{route}/{name}") for name in ("results", "summary", "report"))
    media_types = [response.headers["Content-Type"].split(";")[0] for response in (results, summary, report)]
    assert media_types == ["text/csv", "application/json", "text/html"]
    assert [cell["error"] for cell in parse_cells(results.text)] == [""] * 16
    assert "default-src 'none'" in report.headers["Content-Security-Policy"]
    assert client.get(f"{route}/files/queue.sqlite").status_code == 404

    assert invoke_cli(server.url, "study", "train", job["id"], "--name", "best").exit_code == 0
    prediction = client.post("/v1/models/best/predict", json={"queries": [EXAMPLE_CAR]}).json()
    assert prediction["method"] == summary.json()["best_cell"]["method"]
    response = client.post(f"{route}/train", json={"model": "m", "cell": {"method": "base", "epochs": 2}})
    assert (response.status_code, response.json()["code"]) == (422, "unknown_level")
    assert "epochs" in response.json()["detail"]
    mapped_paths = [region.path for region in psutil.Process(server.process.pid).memory_maps()]
    assert [path for path in mapped_paths if "tensorflow" in path or "matplotlib" in path] == []


def test_training_retried_after_publishing_adds_no_second_version(server, client):
    route = "/v1/models/retried/versions"
    job_id = submit_job(client, route, TRAINING_REQUEST)
    result = wait_for_success(client, job_id)["result"]
    assert (result["model"], result["version"]) == ("retried", 1)

    # Simulate a worker that died after publishing and before reporting its result.
    with closing(sqlite3.connect(server.home / "jobs" / QUEUE_FILE, timeout=30)) as connection, connection:
        connection.execute("UPDATE units SET state = 'pending' WHERE job = ?", [job_id])
        statement = "UPDATE jobs SET state = 'queued', run = 2, result = NULL, finished_at = NULL WHERE id = ?"
        connection.execute(statement, [job_id])

    assert wait_for_success(client, job_id)["result"] == result
    assert wait_for_success(client, submit_job(client, route, TRAINING_REQUEST))["result"]["version"] == 2


def test_cancelled_study_keeps_cells_and_resumes_with_original_table(server, client):
    upload_cars(client, "replaced")
    spec = LONG_SPEC | {"table": "replaced"}
    headers = {"Idempotency-Key": "first"}
    study_id = submit_job(client, "/v1/studies", spec, headers=headers)
    route = f"/v1/studies/{study_id}"
    upload_cars(client, "replaced", seed=1)
    wait_until(lambda: get_job(client, study_id)["progress"]["done"])
    assert client.delete(f"/v1/jobs/{study_id}").status_code == 409

    job = client.post(f"/v1/jobs/{study_id}/cancel").json()
    partial_results = client.get(f"{route}/results")
    assert job["state"] == partial_results.headers["Job-State"] == "cancelled"
    assert 0 < len(parse_cells(partial_results.text)) == job["progress"]["cells_done"] < job["cells"]
    partial_summary = client.get(f"{route}/summary").json()
    assert (partial_summary["partial"], partial_summary["cells"]) == (True, job["progress"]["cells_done"])
    assert client.get(f"{route}/report").status_code == 409

    client.delete("/v1/tables/replaced").raise_for_status()
    assert submit_job(client, "/v1/studies", spec, headers=headers) == study_id
    assert client.post("/v1/studies", json=spec | {"nte": [2]}, headers=headers).status_code == 409
    assert invoke_cli(server.url, "jobs", "resume", study_id).exit_code == 0
    wait_for_success(client, study_id)
    reference_id = submit_job(client, "/v1/studies", KNN_SPEC | {"table": "cars", "seeds": [150]})
    wait_for_success(client, reference_id)
    assert get_cells(client, study_id)[-4:] == get_cells(client, reference_id)
    provenance = client.get(f"{route}/summary").json()["provenance"]
    assert provenance["tables"]["table"]["sha256"] == hashlib.sha256(make_cars_csv()).hexdigest()

    assert client.delete(f"/v1/jobs/{study_id}").status_code == 204
    assert client.get(f"{route}/results").status_code == 404


@pytest.mark.parametrize(
    ("route", "body", "expected_status", "expected_code", "expected_name"),
    [
        ("/v1/studies", KNN_SPEC | {"table": "vans"}, 404, "table_not_found", "vans"),
        ("/v1/studies", KNN_SPEC | {"table": "cars", "target": "prise"}, 422, "unknown_column", "price"),
        ("/v1/studies", KNN_SPEC | {"table": "cars", "epoch": [1]}, 422, "unknown_field", "epochs"),
        ("/v1/models/m/versions", TRAINING_REQUEST | {"target": "prise"}, 422, "unknown_column", "price"),
        ("/v1/models/m/versions", TRAINING_REQUEST | {"split": "table:vans"}, 404, "table_not_found", "vans"),
        ("/v1/models/m/versions", TRAINING_REQUEST | {"target": "fuel"}, 422, "target_not_numeric", "fuel"),
        ("/v1/models/m n/versions", TRAINING_REQUEST, 422, "invalid_name", "m n"),
    ],
)
def test_invalid_request_queues_no_job(client, route, body, expected_status, expected_code, expected_name):
    initial_jobs = client.get("/v1/jobs").json()

    response = client.post(route, json=body)

    assert (response.status_code, response.json()["code"]) == (expected_status, expected_code)
    assert f'"{expected_name}"' in response.json()["detail"]
    assert client.get("/v1/jobs").json() == initial_jobs


def test_oversized_spec_is_rejected(client):
    response = client.post("/v1/studies", json=KNN_SPEC | {"table": "cars" * 2**18})

    assert (response.status_code, response.headers["Content-Type"]) == (413, "application/problem+json")


def test_training_result_lists_promotion_blockers_with_codes(server, client):
    route = "/v1/models/blocked/versions"
    wait_for_success(client, submit_job(client, route, TRAINING_REQUEST))
    job_id = submit_job(client, route, TRAINING_REQUEST | {"target": "mileage"})

    output = invoke_cli(server.url, "jobs", "follow", job_id).stderr

    result = get_job(client, job_id)["result"]
    assert result["live"] is False
    assert "target_changed" in result["waiting_codes"]
    assert len(result["waiting"]) == len(result["waiting_codes"])
    assert result["waiting"][0] in output


def test_training_result_lists_warnings_with_codes(client):
    cars = make_synthetic_cars(200)
    client.put("/v1/tables/leaky", content=cars.assign(tax=cars["price"] / 10).to_csv(index=False)).raise_for_status()

    job_id = submit_job(client, "/v1/models/leaky/versions", TRAINING_REQUEST | {"table": "leaky"})

    result = wait_for_success(client, job_id)["result"]
    assert "tax" in dict(zip(result["warning_codes"], result["warnings"], strict=True))["target_leakage"]


def test_cli_submits_follows_and_fetches_study(server, client, tmp_path):
    (tmp_path / "my cars.csv").write_bytes(make_cars_csv())
    (tmp_path / "later.csv").write_bytes(make_cars_csv(2))
    spec = KNN_SPEC | {"table": "my cars.csv", "test_size": [0.2], "split": "table:later.csv"}
    (tmp_path / "spec.json").write_text(json.dumps(spec))

    result = invoke_cli(server.url, "study", "submit", tmp_path / "spec.json", "--out", tmp_path / "out")

    assert result.exit_code == 0, result.stderr
    study_id = result.stdout.strip()
    file_names = sorted(path.name for path in (tmp_path / "out").iterdir())
    assert file_names == sorted(get_job(client, study_id)["result"]["files"])
    assert [cell["test_size"] for cell in read_cells(tmp_path / "out")] == ["0.5", "0.5"]
    assert invoke_cli(server.url, "jobs", "list", "--limit", 1).stdout.startswith(study_id)
    cancel_result = invoke_cli(server.url, "jobs", "cancel", study_id)
    assert (cancel_result.exit_code, "succeeded" in cancel_result.stderr) == (1, True)
    assert invoke_cli(server.url, "jobs", "delete", study_id).exit_code == 0
    assert invoke_cli(server.url, "jobs", "show", study_id).stderr.endswith("[job_not_found]\n")


def test_cli_reports_unreachable_server():
    result = invoke_cli(f"http://127.0.0.1:{find_free_port()}", "jobs", "list")

    assert result.stderr.endswith("[server_unreachable]\n")


def test_cli_sends_api_key_from_environment_without_printing_it():
    with start_mock_server(401) as (url, received_headers):
        result = invoke_cli(url, "jobs", "list", DELTAMODELS_API_KEY="sesame")

    assert [headers["Authorization"] for headers in received_headers] == ["Bearer sesame"]
    assert result.exit_code == 1
    assert "DELTAMODELS_API_KEY" in result.stderr
    assert "sesame" not in result.output


@pytest.mark.parametrize(
    ("status", "problem", "expected_code"),
    [
        (404, {"detail": "Missing.", "code": "job_not_found"}, "job_not_found"),
        (503, {"detail": "Full.", "code": "queue_full"}, "queue_full"),
        (404, {"detail": "From a release without codes."}, "server_error"),
        (500, None, "server_error"),
        (502, None, "server_unreachable"),
    ],
)
def test_remote_error_has_code_of_problem_details(status, problem, expected_code):
    with (
        start_mock_server(status, problem) as (url, _),
        JobClient(url) as client,
        raises_code(expected_code, RemoteError) as raised,
    ):
        client.list_jobs()

    assert (problem["detail"] if problem else str(status)) in str(raised.value)


def test_client_rejects_lone_surrogate_in_idempotency_key(server):
    with JobClient(server.url) as client, raises_code("invalid_unicode"):
        client.submit_study(KNN_SPEC, "\ud800")


def test_server_without_tensorflow_returns_501_and_resumes_study_after_kill(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['tensorflow'] = None")
    environment = {"PYTHONPATH": os.pathsep.join([str(tmp_path), *filter(None, sys.path)]), **SERVER_ENVIRONMENT}
    with start_server(tmp_path / "home", "--workers", 2, env=environment) as server:
        upload_cars(server.client, "cars")
        assert server.client.post("/v1/models/m/versions", json=TRAINING_REQUEST).status_code == 501
        assert server.client.post("/v1/studies", json=NETWORK_SPEC | {"table": "cars"}).status_code == 501
        study_id = submit_job(server.client, "/v1/studies", LONG_SPEC | {"table": "cars"})
        wait_until(lambda: get_job(server.client, study_id)["progress"]["done"])
        descendants = psutil.Process(server.process.pid).children(recursive=True)
        [worker] = [process for process in descendants if "deltamodels.jobs.executors.worker" in process.cmdline()]
        server.process.kill()
        worker.parent().kill()
        wait_until(lambda: not any(is_process_alive(process.pid) for process in descendants))

    with start_server(tmp_path / "home", env=environment) as restarted_server:
        wait_for_success(restarted_server.client, study_id)
        cells = get_cells(restarted_server.client, study_id)

    assert [(cell["seed"], cell["test_size"], cell["nte"]) for cell in cells] == [
        (str(seed), test_size, nte) for seed in range(1, 151) for test_size in ("0.2", "0.5") for nte in ("1", "3")
    ]
