"""API keys, access scopes, and the restrictions of a server without keys."""

import hashlib
import re
import sys

import httpx
import pytest

from deltamodels.errors import ConflictError, CorruptDataError, NotFoundError
from deltamodels.storage.api_keys import PERMISSIONS, Keyring, create_key, is_loopback, revoke_key
from deltamodels.storage.filesystem import Home
from tests.api.http_helpers import (
    CLOSE_HEADER,
    PREDICT_PATH,
    build_bearer_header,
    get_status_and_code,
    read_response,
    send_post_headers,
)
from tests.support.errors import raises_code
from tests.support.processes import find_free_port, run_cli, start_listener, start_server

PROBE_PATHS = {"/health", "/health/live", "/health/ready", "/v2/health/live", "/v2/health/ready", "/ping", "/version"}


def list_operations(server):
    """Return (method, path template, URL, OpenAPI operation) for each route. The URLs name nonexistent resources."""
    paths = server.client.get("/openapi.json").json()["paths"]
    return [
        (method.upper(), path, re.sub(r"{\w+}", "9", path), operation)
        for path, operations in paths.items()
        for method, operation in operations.items()
    ]


def get_expected_permission(method, path):
    """Return the scope that the manual specifies for a route, or None if it needs no particular scope."""
    if path.endswith(("/predict", "/infer", "/invocations")):
        return "predict"
    if method != "GET":
        return "change"
    is_metadata = re.fullmatch(r"/(metrics|v1/key|v1/models(/\{name\})?|v2.*)", path)
    return None if is_metadata or path in PROBE_PATHS else "read"


def test_only_probes_are_public(keyed_server):
    with httpx.Client(base_url=keyed_server.url, trust_env=False) as client:
        for method, path, url, _ in list_operations(keyed_server):
            assert client.request(method, url).status_code == (200 if path in PROBE_PATHS else 401), (method, path)
        for response in (client.get("/v1/jobs"), client.get("/unknown"), client.put("/health/live")):
            assert get_status_and_code(response) == (401, "api_key_required")
            assert response.headers["WWW-Authenticate"] == "Bearer"


def test_each_scope_grants_only_its_routes(keyed_server):
    for method, path, url, _ in list_operations(keyed_server):
        expected_permission = get_expected_permission(method, path)
        for permission in PERMISSIONS:
            response = keyed_server.client.request(
                method, url, headers=build_bearer_header(keyed_server.secrets[permission])
            )
            assert (response.status_code != 403) == (expected_permission in (None, permission)), (method, path)


def test_openapi_security_matches_scopes(keyed_server):
    for method, path, _, operation in list_operations(keyed_server):
        permission = get_expected_permission(method, path)
        expected = None if path in PROBE_PATHS else [{"key": [permission] if permission else []}, {}]
        assert operation.get("security") == expected, (method, path)


@pytest.mark.parametrize("route_type", ["app", "router", "starlette", "mount/file"])
def test_route_without_scope_is_denied(extended_server, route_type):
    path = f"/unscoped/{route_type}"
    assert get_status_and_code(extended_server.client.get(path)) == (403, "route_without_scope")
    assert extended_server.client.head(path).status_code == 403


@pytest.mark.parametrize("path", [PREDICT_PATH, "/v1/models/cars/cases", "/invocations"])
def test_authentication_precedes_reading_body(keyed_server, path):
    with send_post_headers(keyed_server, 100, path) as connection:
        status, problem = read_response(connection)
    assert (status, problem["code"]) == (401, "api_key_required")


def test_head_and_encoded_paths_do_not_bypass_scope(keyed_server):
    headers = build_bearer_header(keyed_server.secrets["predict"])
    assert keyed_server.client.head("/v1/jobs", headers=headers).status_code == 403
    for path in ("/v1/jobs/", "/v1/%6Aobs", "/v1/jobs%0A", "/v1/models/cars%2Fexport", "/docs/..%2Fcore.py"):
        assert keyed_server.client.get(path, headers=headers).status_code in (403, 404), path


def test_key_creation_and_revocation_reach_every_worker(keyed_server, queries):
    client, home = keyed_server.client, keyed_server.home
    headers = build_bearer_header(run_cli("keys", "create", "shop", "--home", home).stdout.strip()) | CLOSE_HEADER

    def collect_statuses():
        return {client.post(PREDICT_PATH, json={"queries": queries}, headers=headers).status_code for _ in range(20)}

    assert collect_statuses() == {200}
    assert client.get("/v1/key", headers=headers).json() == {"name": "shop", "rights": ["predict"]}
    run_cli("keys", "revoke", "shop", "--home", home)
    assert collect_statuses() == {401}
    assert re.search(r"shop +predict .* revoked", run_cli("keys", "list", "--home", home).stdout)


@pytest.mark.parametrize(
    ("headers", "code"),
    [
        ({"Host": "localhost:PORT", "Origin": "http://localhost:PORT"}, None),
        ({"Host": "[::1]:PORT"}, None),
        ({"Host": "localhost:1"}, "non_local_host"),
        ({"Host": "localhost"}, "non_local_host"),
        ({"Host": "shop.example:PORT"}, "non_local_host"),
        ({"Host": "127.0.0.1.shop.example"}, "non_local_host"),
        ({"Origin": "https://shop.example"}, "cross_origin_request"),
        ({"Origin": "null"}, "cross_origin_request"),
        ({"Origin": "http://localhost:1"}, "cross_origin_request"),
        ({"X-Forwarded-For": "192.0.2.1"}, "non_local_request"),
        ({"X-Forwarded-Proto": "https"}, "non_local_request"),
        ({"X-Real-IP": "192.0.2.1"}, "non_local_request"),
        ({"Via": "1.1 proxy"}, "non_local_request"),
    ],
)
def test_keyless_server_accepts_only_local_requests(server, queries, headers, code):
    headers = {name: value.replace("PORT", str(server.client.base_url.port)) for name, value in headers.items()}
    response = server.client.post(PREDICT_PATH, json={"queries": queries}, headers=headers)
    assert (response.status_code, response.json().get("code")) == (403 if code else 200, code)


def test_keyed_server_accepts_any_host_header(keyed_server):
    assert keyed_server.client.get("/v1/models", headers={"Host": "prices.example"}).status_code == 200


def test_serve_rejects_non_loopback_host_without_key(tmp_path):
    port = find_free_port()
    result = run_cli("serve", "--home", tmp_path, "--host", "0.0.0.0", "--port", port, check=False, timeout=60)
    (error_line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert error_line.endswith("[api_key_required]")
    assert "deltamodels keys create" in error_line


def test_uvicorn_on_all_addresses_always_requires_key(tmp_path):
    port, home = find_free_port(), Home(tmp_path)
    command = [sys.executable, "-m", "uvicorn", "--factory", "deltamodels_api.app:create_app", "--host", "0.0.0.0"]
    with start_listener([*command, "--port", port], port, env={"DELTAMODELS_HOME": str(tmp_path)}) as server:
        assert server.client.get("/health/ready").status_code == 200
        assert server.client.get("/v1/models").status_code == 401
        secret = create_key(home, "first", ["read"])
        assert server.client.get("/v1/models", headers=build_bearer_header(secret)).status_code == 200
        revoke_key(home, "first")
        assert server.client.get("/v1/models").status_code == 401
        (tmp_path / "keys.json").write_text("{")
        assert server.client.get("/v1/models").status_code == 503
        assert server.client.get("/health/live").status_code == 200
        (tmp_path / "keys.json").unlink()
        assert server.client.get("/v1/models").status_code == 401


def test_admin_key_has_every_scope(tmp_path):
    with start_server(tmp_path, env={"DELTAMODELS_ADMIN_KEY": "k" * 32}) as server:
        assert server.client.get("/v1/key").status_code == 401
        assert server.client.get("/v1/key", headers=build_bearer_header("k" * 32)).json()["rights"] == list(PERMISSIONS)


def test_create_key_stores_only_digest(tmp_path):
    secret = create_key(Home(tmp_path), "shop", ["predict"])
    stored_text = "".join(path.read_text() for path in tmp_path.iterdir())
    assert secret not in stored_text
    assert hashlib.sha256(secret.encode()).hexdigest() in stored_text


def test_revoke_key_frees_name(tmp_path):
    home = Home(tmp_path)
    create_key(home, "shop", ["predict"])
    with raises_code("api_key_exists", ConflictError):
        create_key(home, "shop", ["read"])
    with raises_code("api_key_not_found", NotFoundError) as error_info:
        revoke_key(home, "shops")
    assert '"shop"' in str(error_info.value)
    revoke_key(home, "shop")
    assert Keyring(home).get_active_keys() == {}
    create_key(home, "shop", ["read"])
    assert [key.rights for key in Keyring(home).get_active_keys().values()] == [("read",)]


def test_keyring_rejects_newer_format(tmp_path):
    (tmp_path / "keys.json").write_text('{"format": 2}')
    with raises_code("unsupported_format_version", CorruptDataError) as error_info:
        Keyring(Home(tmp_path)).get_active_keys()
    assert "2" in str(error_info.value)


def test_is_loopback_classifies_addresses():
    assert all(map(is_loopback, ["localhost", "127.0.0.1", "127.8.0.1", "::1", "::ffff:127.0.0.1"]))
    assert not any(map(is_loopback, ["", "0.0.0.0", "::", "192.0.2.1", "localhost.example", "/run/socket"]))
