"""Authentication of API keys, and authorization by the access scope that each route declares with `@requires`."""

import asyncio
import re
from collections.abc import Callable, Coroutine
from functools import cached_property, lru_cache
from typing import Any, Literal

import psutil
from fastapi import Request, Response
from fastapi.routing import APIRoute, RouteContext, iter_route_contexts
from starlette.routing import Match, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from deltamodels.errors import CorruptDataError, UnavailableError, quote_value
from deltamodels.storage.api_keys import PERMISSIONS, Keyring, Permission, find_key, is_loopback
from deltamodels_api.errors import HTTPError, get_route_path
from deltamodels_api.json_bodies import MAX_PART_BYTES, check_json_limits
from deltamodels_api.settings import Settings

type AccessScope = Permission | Literal["public", "any_key"]

SECURITY_SCHEME = "key"
CHALLENGE_HEADERS = {"WWW-Authenticate": "Bearer"}
AUTHORITY_PATTERN = re.compile(rb"(?:\[([0-9a-f:.]{2,45})\]|([a-z0-9.]{1,15}))(?::([0-9]{1,5}))?", re.IGNORECASE)
MAX_AUTHORITY_BYTES = 64
PROXY_HEADER_PREFIXES = (
    b"forwarded",
    b"via",
    b"x-forwarded-",
    b"x-real-ip",
    b"x-client-ip",
    b"x-original-",
    b"x-envoy-",
    b"true-client-ip",
    b"cf-connecting-ip",
    b"cdn-loop",
)
LOCAL_ONLY_HINT = "Without API keys the server accepts only local requests; see `deltamodels keys create --help`."


def requires[Endpoint: Callable[..., Any]](access_scope: AccessScope) -> Callable[[Endpoint], Endpoint]:
    """Declare the `access_scope` of an endpoint. Apply it below the decorator that registers the route."""

    def set_access_scope(endpoint: Endpoint) -> Endpoint:
        vars(endpoint)["access_scope"] = access_scope
        return endpoint

    return set_access_scope


class AuthenticationMiddleware:
    """Identifies the caller from the headers alone, and denies every route of `router` that has no access scope.

    It sets `key_name` and `permissions` in the ASGI scope. For a missing or invalid key it sets `auth_error`
    instead, which ScopedRoute raises unless the route is public.
    """

    def __init__(self, app: ASGIApp, keyring: Keyring, router: Router, settings: Settings) -> None:
        self.app, self._keyring, self._router = app, keyring, router
        self._has_cors_origins = bool(settings.cors_origin)
        self._are_keys_current = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Handle the ASGI request in `scope`."""
        if scope["type"] == "websocket":  # A WebSocket route cannot declare an access scope.
            await send({"type": "websocket.close"})
            return
        if scope["type"] == "http":
            self._authenticate_request(scope)
            for route in self._unscoped_routes:
                if route.matches(scope)[0] is not Match.NONE:
                    authorize_request(scope, "any_key")
                    detail = "Access is denied because the route is not a ScopedRoute with `@requires`."
                    raise HTTPError(403, detail, code="route_without_scope")
        await self.app(scope, receive, send)

    def _authenticate_request(self, scope: Scope) -> None:
        try:
            if not self._are_keys_current:
                # Read once per event loop iteration. Every request in this iteration arrived before the read.
                self._keys, self._are_keys_current = self._keyring.get_active_keys(), True
                asyncio.get_running_loop().call_soon(setattr, self, "_are_keys_current", False)
        except (CorruptDataError, UnavailableError) as error:
            scope["auth_error"] = error
            return
        headers = dict(scope["headers"])
        requires_key = self._keys is not None or self._has_cors_origins or scope.get("root_path")
        if not requires_key and self._listens_only_on_loopback:
            _check_local_request(scope, headers)
            scope["key_name"], scope["permissions"] = None, PERMISSIONS
            return
        scheme, _, secret = headers.get(b"authorization", b"").partition(b" ")
        if scheme.lower() != b"bearer":
            detail = "Send an API key in the header `Authorization: Bearer KEY`."
            scope["auth_error"] = HTTPError(401, detail, CHALLENGE_HEADERS, code="api_key_required")
        elif key := find_key(self._keys or {}, secret.strip()):
            scope["key_name"], scope["permissions"] = key.name, key.rights
        else:
            detail = "The API key is unknown or revoked."
            scope["auth_error"] = HTTPError(401, detail, CHALLENGE_HEADERS, code="invalid_api_key")

    @cached_property
    def _unscoped_routes(self) -> list[RouteContext]:
        return [
            route
            for route in iter_route_contexts(self._router.routes)
            if not (isinstance(route.original_route, ScopedRoute) and route.original_route.access_scope)
        ]

    @cached_property
    def _listens_only_on_loopback(self) -> bool:
        """Read from the sockets, because uvicorn may have been started directly. They exist by the first request."""
        connections = psutil.Process().net_connections("tcp")
        addresses = [connection.laddr[0] for connection in connections if connection.status == psutil.CONN_LISTEN]
        return all(map(is_loopback, addresses))


class ScopedRoute(APIRoute):
    """A route that enforces its endpoint's access scope, and documents it in OpenAPI.

    A dependency cannot do this, because FastAPI reads the request body before it solves dependencies.
    """

    max_body_bytes = MAX_PART_BYTES
    """The limit on a JSON body that FastAPI parses at once, unless the setting `max_body_bytes` is lower."""

    def __init__(self, path: str, endpoint: Callable[..., Any], **options: Any) -> None:
        super().__init__(path, endpoint, **options)
        self.access_scope: AccessScope | None = getattr(endpoint, "access_scope", None)
        if self.access_scope != "public":
            permissions = [self.access_scope] if self.access_scope in PERMISSIONS else []
            # The empty alternative is for a server without keys.
            self.openapi_extra = {**(self.openapi_extra or {}), "security": [{SECURITY_SCHEME: permissions}, {}]}
            requirement = f"the scope `{self.access_scope}`" if permissions else "any key"
            self.description = f"{self.description}\n\nIf the server has keys, requires {requirement}.".strip()

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Authorize the request in `scope`, then run the endpoint."""
        self.check_request(scope)
        await super().handle(scope, receive, send)

    def check_request(self, scope: Scope) -> None:
        """Raise HTTPError unless the method and the caller in the ASGI `scope` are allowed."""
        method = scope["method"]
        if ("GET" if method == "HEAD" else method) not in (self.methods or ()):
            authorize_request(scope, "any_key")
            # FastAPI would list the methods of this route only, but several routes can share a path.
            routes = iter_route_contexts(scope["app"].routes)
            path = get_route_path(scope)
            methods = {name for route in routes if route.path_regex.match(path) for name in route.methods or ()}
            allowed = ", ".join(sorted(methods))
            raise HTTPError(405, f"This path allows only {allowed}.", {"Allow": allowed}, code="method_not_allowed")
        scope["route_labels"] = (method, self.path_format)
        authorize_request(scope, self.access_scope)

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        """Return FastAPI's handler, preceded by the size and depth checks if the route has a JSON body."""
        handle_request = super().get_route_handler()

        async def handle_json_request(request: Request) -> Response:
            tracker = request.scope["tracker"]
            tracker.max_body_bytes = min(tracker.max_body_bytes, self.max_body_bytes)
            check_json_limits(await request.body())
            return await handle_request(request)

        return handle_json_request if self.body_field else handle_request


def authorize_request(scope: Scope, access_scope: AccessScope | None) -> None:
    """Raise an error unless the caller in the ASGI `scope` has `access_scope`. No caller has the scope None."""
    if access_scope == "public":
        return
    if "auth_error" in scope:
        raise scope.pop("auth_error")
    if access_scope != "any_key" and access_scope not in scope["permissions"]:
        detail = f'The key "{scope["key_name"]}" does not have the required scope "{access_scope}".'
        raise HTTPError(403, detail, code="insufficient_scope")


async def reject_unknown_path(scope: Scope, receive: Receive, send: Send) -> None:
    """Raise the error for the request in `scope`, which matches no route. This is the router's default app."""
    authorize_request(scope, "any_key")
    detail = f"There is no route {quote_value(get_route_path(scope))}; see /docs."
    raise HTTPError(404, detail, code="route_not_found")


def _check_local_request(scope: Scope, headers: dict[bytes, bytes]) -> None:
    """Reject requests that reach loopback through a proxy, or from another site's page in a local browser."""
    server_address, server_port = scope.get("server") or ("", None)
    if (
        not _is_loopback_cached(server_address)
        or scope["http_version"] == "1.0"  # The only sign of a bare `proxy_pass`, in nginx versions that default to it.
        or _has_proxy_header(tuple(headers))
    ):
        detail = f"The request is remote, has a proxy's header, or uses HTTP/1.0 as nginx does. {LOCAL_ONLY_HINT}"
        raise HTTPError(403, detail, code="non_local_request")
    default_port = 443 if scope["scheme"] == "https" else 80
    if _parse_loopback_port(headers.get(b"host", b"")[:MAX_AUTHORITY_BYTES], default_port) != server_port:
        detail = f"The Host header is not localhost or a loopback address, with port {server_port}. {LOCAL_ONLY_HINT}"
        raise HTTPError(403, detail, code="non_local_host")
    if (origin := headers.get(b"origin")) is not None:
        authority = origin.partition(b"://")[2][:MAX_AUTHORITY_BYTES]
        if _parse_loopback_port(authority, default_port) != server_port:
            detail = f"The Origin header names another site. {LOCAL_ONLY_HINT}"
            raise HTTPError(403, detail, code="cross_origin_request")


_is_loopback_cached = lru_cache(16)(is_loopback)


@lru_cache(16)
def _has_proxy_header(header_names: tuple[bytes, ...]) -> bool:
    return any(name.startswith(PROXY_HEADER_PREFIXES) for name in header_names)


@lru_cache(16)
def _parse_loopback_port(authority: bytes, default_port: int) -> int | None:
    """Return the port of `authority`, or else `default_port`. Return None if its host is not a loopback address."""
    match = AUTHORITY_PATTERN.fullmatch(authority)
    if match and is_loopback((match[1] or match[2]).decode()):
        return int(match[3] or default_port)
    return None
