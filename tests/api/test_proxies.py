"""Servers behind the real nginx, and cross-origin requests."""

import shutil
import sys

import httpx
import pytest

from tests.api.http_helpers import PREDICT_PATH, build_bearer_header, get_status_and_code
from tests.support.nginx import start_nginx, start_shipped_proxy
from tests.support.processes import find_free_port, run_cli, start_listener, start_server

ADMIN_KEY = "k" * 32
ORIGINS = ["https://shop.example", "http://localhost:3000"]


@pytest.fixture(scope="module")
def proxy_client(trained, tmp_path_factory):
    """A client of deploy/nginx.conf, in front of a server with a root path and ORIGINS. It sends no key."""
    directory = tmp_path_factory.mktemp("proxy")
    home = shutil.copytree(trained / "home", directory / "home")
    flags = ["--root-path", "/deltamodels/", *(f"--cors-origin={origin}" for origin in ORIGINS)]
    with (
        start_server(home, *flags, env={"DELTAMODELS_ADMIN_KEY": ADMIN_KEY}) as server,
        start_shipped_proxy(directory, server) as url,
        httpx.Client(base_url=url, verify=False, trust_env=False, timeout=120) as client,
    ):
        yield client


def test_keyless_server_rejects_nginx_that_speaks_http_1_0(server, tmp_path):
    port = find_free_port()
    location = f"location / {{ proxy_pass {server.url}; proxy_http_version 1.0; }}"  # Debian's default version.
    with start_nginx(tmp_path, port, f"server {{ listen 127.0.0.1:{port}; {location} }}"):
        response = httpx.get(f"http://127.0.0.1:{port}/v1/models/cars/cases", trust_env=False)
    assert get_status_and_code(response) == (403, "non_local_request")


def test_keyless_server_rejects_shipped_proxy(server, tmp_path):
    with start_shipped_proxy(tmp_path, server) as url:
        response = httpx.get(f"{url}/v1/models", headers={"Host": "localhost"}, verify=False, trust_env=False)
    assert get_status_and_code(response) == (403, "non_local_request")


def test_shipped_proxy_forwards_predictions_and_errors(proxy_client, server, queries):
    body, headers = {"queries": queries}, build_bearer_header(ADMIN_KEY)
    assert get_status_and_code(proxy_client.post(PREDICT_PATH, json=body)) == (401, "api_key_required")
    expected = server.client.post(PREDICT_PATH, json=body).json()
    assert proxy_client.post(PREDICT_PATH, json=body, headers=headers).json() == expected
    assert proxy_client.put(PREDICT_PATH, headers=headers).headers["Allow"] == "POST"
    assert proxy_client.get("/v2/models/unknown", headers=headers).json().keys() == {"error", "code"}
    response = proxy_client.post(PREDICT_PATH, content=b" " * (2 << 20), headers=headers)  # Over nginx's default limit.
    assert response.status_code == 422


def test_openapi_and_location_follow_root_path(proxy_client, trained):
    assert proxy_client.get("/openapi.json").json()["servers"] == [{"url": "/deltamodels"}]
    headers = build_bearer_header(ADMIN_KEY)
    proxy_client.put("/v1/tables/cars", content=(trained / "cars.csv").read_bytes(), headers=headers).raise_for_status()
    response = proxy_client.post("/v1/models/cars/versions", json={"table": "cars"}, headers=headers).raise_for_status()
    job_url = response.url.join(response.headers["Location"])
    assert job_url.path == f"/deltamodels/v1/jobs/{response.json()['id']}"
    assert proxy_client.get(job_url, headers=headers).status_code == 200


@pytest.mark.parametrize("origin", [*ORIGINS, "https://other.example"])
def test_cors_allows_only_configured_origins(proxy_client, origin):
    expected_origin = origin if origin in ORIGINS else None
    preflight_headers = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    preflight = proxy_client.options(PREDICT_PATH, headers={"Origin": origin, **preflight_headers})
    assert preflight.is_success == (origin in ORIGINS)
    assert preflight.headers.get("Access-Control-Allow-Origin") == expected_origin
    response = proxy_client.post(PREDICT_PATH, headers={"Origin": origin})
    assert (response.status_code, response.headers.get("Access-Control-Allow-Origin")) == (401, expected_origin)
    assert response.headers["Access-Control-Expose-Headers"] == "*"


@pytest.mark.parametrize(
    ("environment", "code"),
    [
        ({"DELTAMODELS_ROOT_PATH": "/"}, "api_key_required"),
        ({"DELTAMODELS_CORS_ORIGIN": ORIGINS[0]}, "api_key_required"),
        ({"DELTAMODELS_ROOT_PATH": "//host", "DELTAMODELS_ADMIN_KEY": ADMIN_KEY}, "invalid_setting"),
        ({"DELTAMODELS_CORS_ORIGIN": "shop.example", "DELTAMODELS_ADMIN_KEY": ADMIN_KEY}, "invalid_setting"),
        ({"PROMETHEUS_MULTIPROC_DIR": f"{__file__}/metrics"}, "invalid_setting"),
    ],
)
def test_serve_rejects_unsafe_or_invalid_setting(tmp_path, monkeypatch, environment, code):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    result = run_cli("serve", "--home", tmp_path, "--port", find_free_port(), check=False, timeout=60)
    assert (result.returncode, result.stderr.split()[-1]) == (1, f"[{code}]")


@pytest.mark.parametrize(("flags", "origin"), [(["--root-path", "/prices"], ""), ([], ORIGINS[0])])
def test_uvicorn_with_root_path_or_cors_requires_key(tmp_path, flags, origin):
    port, environment = find_free_port(), {"DELTAMODELS_HOME": str(tmp_path), "DELTAMODELS_CORS_ORIGIN": origin}
    command = [sys.executable, "-m", "uvicorn", "--factory", "deltamodels_api.app:create_app", "--port", port, *flags]
    with start_listener(command, port, env=environment) as server:
        assert get_status_and_code(server.client.get("/v1/models")) == (401, "api_key_required")
