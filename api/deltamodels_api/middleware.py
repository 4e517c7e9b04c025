"""ASGI middleware for request logging and resource limits."""

import asyncio
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from random import getrandbits
from time import monotonic

from fastapi import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from deltamodels_api import errors
from deltamodels_api.logging_config import LEVEL_NAMES, LogHandler, describe_exception
from deltamodels_api.metrics import Metrics
from deltamodels_api.settings import Settings

MAX_SMALL_BODY_BYTES = 16 << 10
"""A body up to this size is exempt from the byte budget, so large bodies cannot block single predictions."""
RESPONSE_CHUNK_BYTES = 1 << 20
PROBE_PATHS = frozenset({"/health", "/health/live", "/health/ready", "/v2/health/live", "/v2/health/ready", "/ping"})
REQUEST_ID_PATTERN = re.compile(rb"[\w.:=-]{1,100}")


class RequestLogMiddleware:
    """Gives each request an id, a duration metric and a log line, and converts unhandled exceptions to responses.

    Requests are identified by their route template, because paths and query strings contain user data.
    """

    def __init__(self, app: ASGIApp, metrics: Metrics, log_handler: LogHandler) -> None:
        self.app, self._metrics, self._log_handler = app, metrics, log_handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Handle the ASGI request in `scope`."""
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        start_time = monotonic()
        request_id = dict(scope["headers"]).get(b"x-request-id")
        if not request_id or not REQUEST_ID_PATTERN.fullmatch(request_id):
            request_id = b"%016x" % getrandbits(64)
        scope["route_labels"] = ("other", "unknown")  # The method and path template, once ScopedRoute has matched.
        status, unexpected_error = 0, None

        async def send_with_request_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                # Record before sending, so that the client's next scrape includes this request on any worker.
                self._metrics.get_duration_histogram(*scope["route_labels"], status).observe(monotonic() - start_time)
                message["headers"] = [*message.get("headers", ()), (b"x-request-id", request_id)]
            await send(message)

        try:
            await self.app(scope, receive, send_with_request_id)
        except Exception as error:
            if not isinstance(error, errors.EXPECTED_EXCEPTIONS):
                unexpected_error = error
            if not status:
                response = await errors.create_error_response(Request(scope), error)
                await response(scope, receive, send_with_request_id)
        finally:
            self._log_request(scope, request_id, status, monotonic() - start_time, unexpected_error)

    def _log_request(
        self, scope: Scope, request_id: bytes, status: int, seconds: float, error: Exception | None
    ) -> None:
        method, route = scope["route_labels"]
        if error:
            level = logging.ERROR
        elif status >= 500:
            level = logging.WARNING
        elif status < 400 and (route in PROBE_PATHS or route == "/metrics"):
            level = logging.DEBUG
        else:
            level = logging.INFO
        if level < self._log_handler.level:
            return
        entry = {
            "time": datetime.now(UTC),
            "level": LEVEL_NAMES[level],
            "message": "request",
            "request_id": request_id.decode(),
            "method": method,
            "route": route,
            "status": status,
            "ms": int(seconds * 1e5) / 100,
            "client": scope["client"][0] if scope.get("client") else None,
            "key_name": scope.get("key_name"),
            "model": scope.get("model_name"),
        }
        self._log_handler.buffer_entry(entry | describe_exception(error) if error else entry)


class RequestLimiter:
    """The requests in progress in one worker, and the bytes that they have reserved."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.active_requests: set[RequestTracker] = set()
        self.reserved_bytes = 0

    async def cancel_stalled_requests(self) -> None:
        """Cancel requests whose client has been idle for `stall_seconds`, so they do not count toward `max_requests`.

        Runs until canceled. One periodic scan is cheaper than a timer per request.
        """
        while True:
            await asyncio.sleep(min(1, self.settings.stall_seconds))
            cutoff_time = monotonic() - self.settings.stall_seconds
            for tracker in self.active_requests:
                tracker.cancel_if_idle(cutoff_time)


class RequestTracker:
    """Wraps the `receive` and `send` of one request, to limit its body size, its memory and its idle time."""

    def __init__(self, limiter: RequestLimiter, scope: Scope, receive: Receive, send: Send) -> None:
        self._limiter, self._receive, self._send = limiter, receive, send
        self._task = asyncio.current_task()
        self._content_length = int(dict(scope["headers"]).get(b"content-length", 0))
        self._received_bytes = 0
        self._is_body_complete = False
        self._idle_since: float | None = None
        self.max_body_bytes: int | None = limiter.settings.max_body_bytes
        self.reserved_bytes = 0
        self.is_stalled = False

    def start_upload(self) -> None:
        """Reserve one upload's share of the byte budget, and remove the size limit of a body that goes to disk."""
        settings = self._limiter.settings
        self._reserve_bytes(settings.max_held_bytes // settings.max_uploads)
        self.max_body_bytes = None

    def start_bulk_work(self) -> None:
        """Count the request as large even if its body is small, so that it is rejected if the byte budget is full."""
        self._reserve_bytes(max(self.reserved_bytes, MAX_SMALL_BODY_BYTES))

    @contextmanager
    def hold_bytes(self, size: int) -> Iterator[None]:
        """Count `size` bytes of a response toward the byte budget, even if they exceed it."""
        self._limiter.reserved_bytes += size
        try:
            yield
        finally:
            self._limiter.reserved_bytes -= size

    def cancel_if_idle(self, cutoff_time: float) -> None:
        """Cancel the request if it has been waiting for its client since before `cutoff_time`."""
        if self._idle_since and self._idle_since < cutoff_time and self._task and not self.is_stalled:
            self.is_stalled = True
            self._task.cancel()

    async def receive(self) -> Message:
        """Return the next ASGI message. An excessive Content-Length is rejected before the body is requested."""
        if self._is_body_complete:  # The caller is only listening for a disconnect.
            return await self._receive()
        self._check_body_size(self._content_length)
        self._idle_since = monotonic()
        message = await self._receive()
        self._idle_since = None
        self._is_body_complete = not message.get("more_body")
        self._received_bytes += len(message.get("body", b""))
        if self._received_bytes > self._content_length:  # A chunked body has no Content-Length.
            self._check_body_size(self._received_bytes)
        return message

    async def send(self, message: Message) -> None:
        """Send the ASGI `message`. A large body counts toward the byte budget until the client has read it."""
        body = message.get("body", b"")
        if len(body) > RESPONSE_CHUNK_BYTES:
            # Without chunks, the server would copy the whole body to its write buffer, outside the budget.
            with self.hold_bytes(len(body)):
                for start in range(0, len(body), RESPONSE_CHUNK_BYTES):
                    await self.send({**message, "body": body[start : start + RESPONSE_CHUNK_BYTES], "more_body": True})
            message = {**message, "body": b""}
        self._idle_since = monotonic()
        await self._send(message)
        self._idle_since = None

    def _check_body_size(self, size: int) -> None:
        if self.max_body_bytes is None:
            return
        if size > self.max_body_bytes:
            detail = f"The request body exceeds this route's limit of {self.max_body_bytes:,} bytes."
            raise errors.HTTPError(
                413, detail, code="body_too_large"
            )  # FastAPI would convert a LimitError to status 400.
        if size > MAX_SMALL_BODY_BYTES and size > self.reserved_bytes:
            self._reserve_bytes(size)

    def _reserve_bytes(self, size: int) -> None:
        other_bytes = self._limiter.reserved_bytes - self.reserved_bytes
        if other_bytes and other_bytes + size > self._limiter.settings.max_held_bytes:
            raise errors.create_overload_error("max_held_bytes")
        self._limiter.reserved_bytes = other_bytes + size
        self.reserved_bytes = size


class RequestLimitMiddleware:
    """Enforces the limits of `limiter`, and stores each request's RequestTracker in `scope["tracker"]`."""

    def __init__(self, app: ASGIApp, limiter: RequestLimiter) -> None:
        self.app, self._limiter = app, limiter

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Handle the ASGI request in `scope`. Health probes are exempt from `max_requests`."""
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        limiter = self._limiter
        if (
            len(limiter.active_requests) >= limiter.settings.max_requests
            and errors.get_route_path(scope) not in PROBE_PATHS
        ):
            raise errors.create_overload_error("max_requests")
        tracker = scope["tracker"] = RequestTracker(limiter, scope, receive, send)
        limiter.active_requests.add(tracker)
        try:
            await self.app(scope, tracker.receive, tracker.send)
        except asyncio.CancelledError:
            if tracker.is_stalled:
                detail = f"The client was idle for more than {limiter.settings.stall_seconds:g} seconds."
                raise errors.HTTPError(408, detail, {"Connection": "close"}, code="request_timeout") from None
            raise errors.HTTPError(
                503, "The server is shutting down; retry.", errors.RETRY_HEADERS, code="shutting_down"
            ) from None
        finally:
            limiter.active_requests.remove(tracker)
            limiter.reserved_bytes -= tracker.reserved_bytes
            del scope["tracker"]  # Break the reference cycle through `receive`, so that no collection is needed.
