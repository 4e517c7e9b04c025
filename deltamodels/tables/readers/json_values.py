"""Incremental reading of JSON text: the lines of JSON Lines, and the items of an array."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from deltamodels.errors import LimitError, TableError, quote_value

MAX_RECORD_LENGTH = 1 << 21  # In characters. Parsed JSON takes up to 50 times as many bytes.

_WHITESPACE = re.compile(r"[ \t\r\n]*")
_DECODER = json.JSONDecoder()


def iter_lines(file: TextIO) -> Iterator[str]:
    """Yield the lines of `file`, or raise LimitError at one that exceeds MAX_RECORD_LENGTH."""
    while line := file.readline(MAX_RECORD_LENGTH + 1):
        if len(line) > MAX_RECORD_LENGTH:
            raise LimitError(f"A JSON line has more than {MAX_RECORD_LENGTH:,} characters.", code="table_too_large")
        yield line


def iter_document_items(file: TextIO) -> Iterator[tuple[Any, int]]:
    """Yield each item of the JSON array in `file`, or else its only value, with the length of its text."""
    reader = _TokenReader(file)
    if not reader.skip_token("["):
        yield reader.read_value()
    elif not reader.skip_token("]"):
        yield reader.read_value()
        while reader.skip_token(","):
            yield reader.read_value()
        if not reader.skip_token("]"):
            raise _build_syntax_error("Expecting a comma or a closing bracket")
    if not reader.skip_token(""):
        raise _build_syntax_error("Extra data")


class _TokenReader:
    """A window on `file` that extends at least MAX_RECORD_LENGTH characters past the next token."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._text, self._index, self._is_exhausted = file, "", 0, False

    def skip_token(self, token: str) -> bool:
        """Consume the character `token` if it is next, and return whether it was. "" is the end of the file."""
        self._skip_whitespace()
        is_next = self._text[self._index : self._index + 1] == token
        self._index += is_next
        return is_next

    def read_value(self) -> tuple[Any, int]:
        """Consume the next value, and return it with the length of its text."""
        self._skip_whitespace()
        start = self._index
        try:
            value, self._index = _DECODER.raw_decode(self._text, start)
        except (ValueError, RecursionError) as error:
            raise _build_syntax_error(getattr(error, "msg", error)) from None
        return value, self._index - start

    def _skip_whitespace(self) -> None:
        while True:
            if match := _WHITESPACE.match(self._text, self._index):
                self._index = match.end()
            if self._is_exhausted or len(self._text) - self._index >= MAX_RECORD_LENGTH:
                return
            chunk = self._file.read(MAX_RECORD_LENGTH // 2)
            self._text, self._index, self._is_exhausted = self._text[self._index :] + chunk, 0, not chunk


def _build_syntax_error(cause: object) -> TableError:
    expected = f"JSON Lines nor a JSON array of records of up to {MAX_RECORD_LENGTH:,} characters"
    return TableError(f"The file is neither {expected}: {quote_value(cause)}.", code="malformed_file")
