"""Structured logging to standard error. Log lines contain no API keys, request content or exception messages."""

import asyncio
import atexit
import logging
import os
import select
import time
import traceback
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from logging.handlers import QueueHandler, QueueListener
from queue import Full, Queue
from typing import Any

import orjson

from deltamodels_api.settings import Settings

STDERR_DESCRIPTOR = 2
MAX_QUEUED_WRITES = 5000
MAX_TRACEBACK_FRAMES = 12
BUFFER_SECONDS = 0.1
DRAIN_TIMEOUT_SECONDS = 1
LEVEL_NAMES = {level: logging.getLevelName(level).lower() for level in logging.getLevelNamesMapping().values()}


class LogHandler(QueueHandler):
    """Formats log lines and queues them. If the queue is full, lines are dropped, so logging never blocks."""

    queue: Queue[bytes]

    def __init__(self, settings: Settings) -> None:
        super().__init__(Queue(MAX_QUEUED_WRITES))
        self.setLevel(settings.log_level.upper())
        self._format = settings.log_format or ("text" if os.isatty(STDERR_DESCRIPTOR) else "json")
        self._buffered_entries: list[dict[str, Any]] = []
        self._dropped_count = 0

    def prepare(self, record: logging.LogRecord) -> bytes:
        """Return `record` as an encoded log line."""
        lines = record.getMessage().strip().splitlines()
        if record.name == "asyncio":  # Its further lines contain the repr of objects, which can include request data.
            del lines[1:]
        # repr escapes control characters, and the lone surrogates of a file name, which cannot be encoded.
        message = "\n".join(line if line.isprintable() else repr(line) for line in lines)
        entry = create_entry(record.levelno, message)
        if record.exc_info and record.exc_info[1]:
            entry |= describe_exception(record.exc_info[1])
        return self._format_entry(entry)

    def enqueue(self, lines: bytes) -> None:  # type: ignore[override]
        """Queue `lines` for one write, preceded by a warning if earlier lines were dropped."""
        try:
            if self._dropped_count:
                message = f"Dropped {self._dropped_count} log lines because standard error is read too slowly."
                self.queue.put_nowait(self._format_entry(create_entry(logging.WARNING, message)))
                self._dropped_count = 0
            self.queue.put_nowait(lines)
        except Full:
            self._dropped_count += lines.count(b"\n")

    def buffer_entry(self, entry: dict[str, Any]) -> None:
        """Log `entry` within BUFFER_SECONDS. Call this on the event loop.

        Requests are logged in batches, because a LogRecord and a thread switch for each would reduce throughput.
        """
        if not self._buffered_entries:
            asyncio.get_running_loop().call_later(BUFFER_SECONDS, self._enqueue_buffered_entries)
        self._buffered_entries.append(entry)

    def drain_queue(self) -> None:
        """Wait up to DRAIN_TIMEOUT_SECONDS until all lines are written."""
        self._enqueue_buffered_entries()
        deadline = time.monotonic() + DRAIN_TIMEOUT_SECONDS
        while self.queue.unfinished_tasks and time.monotonic() < deadline:
            time.sleep(0.005)

    def _enqueue_buffered_entries(self) -> None:
        entries, self._buffered_entries = self._buffered_entries, []
        chunk = b""
        for line in map(self._format_entry, entries):
            # Workers share standard error, and a write to a pipe is atomic only up to PIPE_BUF bytes.
            if chunk and len(chunk) + len(line) > select.PIPE_BUF:
                self.enqueue(chunk)
                chunk = b""
            chunk += line
        if chunk:
            self.enqueue(chunk)

    def _format_entry(self, entry: dict[str, Any]) -> bytes:
        if self._format == "json":
            return orjson.dumps(entry, option=orjson.OPT_APPEND_NEWLINE)
        details = "".join(f" {name}={value}" for name, value in list(entry.items())[3:] if value is not None)
        return f"{entry['time']:%H:%M:%S} {entry['level']:7} {entry['message']}{details}\n".encode()


class _StderrListener(QueueListener):
    """Writes to the file descriptor directly. A blocked StreamHandler would hold locks that prevent process exit."""

    def handle(self, lines: bytes) -> None:  # type: ignore[override]
        """Write `lines` to standard error."""
        with suppress(OSError):  # A full disk or a closed pipe must not end the thread.
            while lines:
                lines = lines[os.write(STDERR_DESCRIPTOR, lines) :]


@cache
def configure_logging(settings: Settings) -> LogHandler:
    """Send all log records to a handler with the level and format in `settings`, and return that handler."""
    handler = LogHandler(settings)
    _StderrListener(handler.queue).start()
    atexit.register(handler.drain_queue)
    logging.basicConfig(handlers=[handler], level=max(handler.level, logging.WARNING), force=True)
    logging.captureWarnings(True)
    for name in ("uvicorn", "uvicorn.error", "uvicorn.access", "deltamodels"):
        logger = logging.getLogger(name)
        logger.handlers.clear()
        logger.setLevel(handler.level)
        logger.propagate = name != "uvicorn.access"  # uvicorn's access log contains the query string.
    return handler


def create_entry(level: int, message: str) -> dict[str, Any]:
    """Return the three fields that start every log line: the current time, the name of `level`, and `message`."""
    return {"time": datetime.now(UTC), "level": logging.getLevelName(level).lower(), "message": message}


def describe_exception(error: BaseException) -> dict[str, Any]:
    """Return the type and traceback of `error`. Its message is omitted, because libraries quote invalid values."""
    cause = f": {os.strerror(error.errno)}" if isinstance(error, OSError) and error.errno else ""
    frames = [f"{frame.filename}:{frame.lineno} {frame.name}" for frame in traceback.extract_tb(error.__traceback__)]
    return {"error": type(error).__name__ + cause, "traceback": frames[-MAX_TRACEBACK_FRAMES:]}
