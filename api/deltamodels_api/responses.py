"""Responses of bounded memory: replies that are spooled to unlinked files, and streams that release their files."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, Any

import orjson
from fastapi import Response
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from deltamodels.errors import LimitError

MAX_BUFFERED_BYTES = 8 << 20
"""A larger part of a reply is moved to a file."""
MAX_REPLY_BYTES = 4 << 30
CHUNK_BYTES = 1 << 20
PLACEHOLDER = b"\0"  # JSON text never contains this byte.


class ClosingStreamingResponse(StreamingResponse):
    """Streams `chunks`, and takes over `resources`, which it closes even if the client disconnects."""

    def __init__(
        self, chunks: Iterable[bytes], resources: ExitStack, headers: Mapping[str, str], media_type: str
    ) -> None:
        super().__init__(chunks, headers=headers, media_type=media_type)
        self._resources = resources.pop_all()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Send the response to the ASGI request in `scope`."""
        with self._resources:
            if size := min(int(self.headers.get("content-length", 0)), MAX_BUFFERED_BYTES):
                self._resources.enter_context(scope["tracker"].hold_bytes(size))
            await super().__call__(scope, receive, send)


def iter_file_chunks(file: IO[bytes]) -> Iterator[bytes]:
    """Iterate over the content of `file` from its start."""
    file.seek(0)
    return iter(partial(file.read, CHUNK_BYTES), b"")


class ReplySpool:
    """The named parts of one reply, which are appended block by block and sent once all are complete.

    An error in any block therefore gets its own status. Large parts are in unlinked files in `directory`, if it is
    writable, because the system's temporary directory is often in memory.
    """

    def __init__(self, directory: Path | None = None) -> None:
        self.resources = ExitStack()
        self._directory = str(directory) if directory and os.access(directory, os.W_OK) else None
        self._files: dict[str, IO[bytes]] = {}
        self._json_names: list[str] = []
        self._byte_count = 0

    def append_bytes(self, name: str, content: bytes | memoryview) -> None:
        """Append `content` to the part `name`."""
        self._byte_count += len(content)
        if self._byte_count > MAX_REPLY_BYTES:
            message = f"The reply exceeds the limit of {MAX_REPLY_BYTES:,} bytes; send fewer queries or decrease nte."
            raise LimitError(message, code="reply_too_large")
        if name not in self._files:
            file = SpooledTemporaryFile(MAX_BUFFERED_BYTES, dir=self._directory)  # noqa: SIM115
            self._files[name] = self.resources.enter_context(file)
        self._files[name].write(content)

    def append_json(self, name: str, items: list[Any] | dict[str, Any]) -> None:
        """Append `items` to the part `name`, which holds the items of one JSON array or object."""
        if items and self.get_size(name):
            self.append_bytes(name, b",")
        self.append_bytes(name, memoryview(orjson.dumps(items))[1:-1])

    def get_size(self, name: str) -> int:
        """Return the number of bytes in the part `name`."""
        return self._files[name].tell() if name in self._files else 0

    def embed_json(self, name: str, brackets: bytes = b"[]") -> orjson.Fragment:
        """Return a placeholder for the JSON part `name`. Call this in the order of the parts in the document."""
        self._json_names.append(name)
        return orjson.Fragment(brackets[:1] + PLACEHOLDER + brackets[1:])

    def create_response(
        self, document: Mapping[str, Any], binary_names: Iterable[str] = (), json_length_header: str = ""
    ) -> Response:
        """Return `document` with its embedded parts, then the parts `binary_names`. The response closes the files.

        If there are binary parts, the header `json_length_header` has the length of the JSON.
        """
        texts = orjson.dumps(document).split(PLACEHOLDER)
        json_length = sum(map(len, texts)) + sum(map(self.get_size, self._json_names))
        headers, media_type = {}, "application/json"
        if binary_names := list(binary_names):
            headers, media_type = {json_length_header: str(json_length)}, "application/octet-stream"
        length = json_length + sum(map(self.get_size, binary_names))

        def iter_chunks() -> Iterator[bytes]:
            for text, name in zip(texts, self._json_names, strict=False):
                yield text
                yield from iter_file_chunks(self._files[name])
            yield texts[-1]
            for name in binary_names:
                yield from iter_file_chunks(self._files[name])

        if length > MAX_BUFFERED_BYTES:
            headers["Content-Length"] = str(length)
            return ClosingStreamingResponse(iter_chunks(), self.resources, headers, media_type)
        with self.resources:
            return Response(b"".join(iter_chunks()), 200, headers, media_type)
