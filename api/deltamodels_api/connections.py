"""What uvicorn's HTTP protocol lacks: limits on request headers, ignoring `Upgrade`, and one write per response."""

import asyncio
import re
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from time import monotonic
from typing import Any, cast

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn import Config
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from deltamodels_api.settings import Settings

MAX_HEAD_BYTES = 64 << 10
HEAD_TERMINATOR = b"\r\n\r\n"
UPGRADE_LINE_PATTERN = re.compile(rb"\n(?=(?i:upgrade:))")
BARE_LINE_FEED_PATTERN = re.compile(rb"\n(?<!\r\n)")
MAX_DEFERRED_BYTES = 1024  # More than the head of a response.
STATE_KEY = "deltamodels_connection"

_get_settings = cache(Settings.from_environment)


class CoalescingTransport:
    """Defers a short write to `transport` until the next write, or until the next iteration of the event loop.

    uvicorn writes the head and the body of a response separately, and the second system call costs 10% of a prediction.
    """

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self._deferred_data = transport, b""
        self._call_soon = asyncio.get_running_loop().call_soon
        self.is_closing = transport.is_closing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        """Write `data` after any deferred bytes, or defer it."""
        if self._deferred_data or len(data) > MAX_DEFERRED_BYTES:
            data, self._deferred_data = self._deferred_data + data, b""
            self._transport.write(data)
        else:
            self._deferred_data = data
            self._call_soon(self._flush)

    def close(self) -> None:
        """Write any deferred bytes, and close the transport."""
        self._flush()
        self._transport.close()

    def _flush(self) -> None:
        if self._deferred_data and not self.is_closing():
            self.write(b"")


class HttpConnection(asyncio.Protocol):
    """The value of uvicorn's `http` option. It wraps uvicorn's httptools protocol, and takes the same arguments.

    The app must have ConnectionActivityMiddleware, which reports the requests that are in progress.
    """

    def __init__(self, config: Config, app_state: dict[str, Any], **options: Any) -> None:
        self._state = app_state | {STATE_KEY: self}  # uvicorn copies this to `scope["state"]`.
        self._protocol = HttpToolsProtocol(config=config, app_state=self._state, **options)
        self._head_timeout = _get_settings().stall_seconds
        self._idle_timeout = config.timeout_keep_alive + self._head_timeout
        self._deadline = monotonic() + self._head_timeout
        self._active_request_count = 0
        self._partial_head = bytearray()
        self._is_in_message = self._is_in_head = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        """Start the timeout of `transport`."""
        self._transport = transport
        self._boundary_parser = HttpRequestParser(self)  # Only finds the message boundaries.
        self._timer = asyncio.get_running_loop().call_later(self._head_timeout, self._check_deadline)
        self._protocol.connection_made(cast("asyncio.Transport", CoalescingTransport(transport)))

    def connection_lost(self, error: Exception | None) -> None:
        """Stop the timeout, and break the reference cycles."""
        self._timer.cancel()
        del self._boundary_parser, self._state[STATE_KEY]
        self._protocol.connection_lost(error)

    def data_received(self, data: bytes) -> None:
        """Forward `data`. The head of a request is forwarded only when it is complete."""
        if not self._is_in_message and not (data := self._collect_head(data)):
            return
        if UPGRADE_LINE_PATTERN.search(data):
            data = b"".join(self._rename_upgrade_headers(data))
        else:
            self._feed_boundary_parser(data)
        self._protocol.data_received(data)

    def pause_writing(self) -> None:
        """Forward the transport's flow control."""
        self._protocol.pause_writing()

    def resume_writing(self) -> None:
        """Forward the transport's flow control."""
        self._protocol.resume_writing()

    def on_message_begin(self) -> None:
        """Record the start of a request. httptools calls this."""
        self._is_in_message = self._is_in_head = True

    def on_headers_complete(self) -> None:
        """Record the end of a request's head. httptools calls this."""
        self._is_in_head = False

    def on_message_complete(self) -> None:
        """Record the end of a request's body. httptools calls this."""
        self._is_in_message = False

    def begin_request(self) -> None:
        """Suspend the timeout. RequestLimiter limits the idle time of a request in progress."""
        self._active_request_count += 1

    def end_request(self) -> None:
        """Restart the timeout. uvicorn's keep-alive timeout is not enough, because any received byte cancels it."""
        self._active_request_count -= 1
        self._deadline = monotonic() + self._idle_timeout

    def _collect_head(self, data: bytes) -> bytes:
        """Return the buffered bytes and `data` once they contain a complete head, and until then no bytes."""
        if self._partial_head or HEAD_TERMINATOR not in data:
            if not self._partial_head and not data.lstrip()[:1].isalpha():
                return data  # Blank lines, or another protocol such as TLS, which uvicorn rejects immediately.
            self._deadline = min(self._deadline, monotonic() + self._head_timeout)
            search_start = max(0, len(self._partial_head) - len(HEAD_TERMINATOR))
            self._partial_head += data
            is_complete = self._partial_head.find(HEAD_TERMINATOR, search_start) >= 0
            # uvicorn rejects a bare line feed immediately, and a head that uses them would never be complete.
            if not is_complete and not BARE_LINE_FEED_PATTERN.search(self._partial_head, search_start):
                if len(self._partial_head) > MAX_HEAD_BYTES:
                    self._transport.close()
                return b""
            data, self._partial_head = bytes(self._partial_head), bytearray()
        return data

    def _rename_upgrade_headers(self, data: bytes) -> Iterator[bytes]:
        """Parse and yield the parts of `data`, with `Upgrade` renamed in every head and unchanged in every body.

        httptools does not parse the body of a request with that header, which a server may ignore (RFC 9110, 7.8).
        """
        line_starts = [match.end() for match in UPGRADE_LINE_PATTERN.finditer(data)]
        for start, stop in pairwise([0, *line_starts, len(data)]):
            part = b"ignored-" + data[start:stop] if start and self._is_in_head else data[start:stop]
            self._feed_boundary_parser(part)
            yield part

    def _feed_boundary_parser(self, data: bytes | memoryview) -> None:
        while data:
            try:
                self._boundary_parser.feed_data(data)
            except HttpParserUpgrade as upgrade:  # CONNECT.
                data = memoryview(data)[upgrade.args[0] :]
                continue
            except HttpParserError:
                self._is_in_message = True  # uvicorn rejects the same bytes, and closes the connection.
            break

    def _check_deadline(self) -> None:
        remaining_seconds = self._head_timeout if self._active_request_count else self._deadline - monotonic()
        if remaining_seconds > 0:
            delay = min(remaining_seconds, self._head_timeout)
            self._timer = asyncio.get_running_loop().call_later(delay, self._check_deadline)
        else:
            self._transport.abort()


class ConnectionActivityMiddleware:
    """Reports the start and end of each request to its HttpConnection, if the server uses that class."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Handle the ASGI request in `scope`."""
        connection: HttpConnection | None = scope.get("state", {}).get(STATE_KEY)
        if connection is None:
            await self.app(scope, receive, send)
            return
        connection.begin_request()
        try:
            await self.app(scope, receive, send)
        finally:
            connection.end_request()
