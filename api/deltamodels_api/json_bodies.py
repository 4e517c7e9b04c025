"""Limits on JSON bodies, and incremental parsing of their large arrays.

Parsed JSON takes up to 50 times the memory of its text. A large body is therefore only indexed, and the items of its
arrays are parsed one block at a time.
"""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel
from pydantic_core import from_json

from deltamodels.errors import InputError, LimitError
from deltamodels.options import validate_options
from deltamodels_api.schemas import MAX_QUERIES

type JsonPath = tuple[str | int, ...]

MAX_JSON_DEPTH = 32
MAX_JSON_VALUES = 1 << 17
"""In a document that is validated at once. Each invalid value costs about 1 KB in pydantic's error."""
MAX_EAGER_BYTES = 128 << 10
"""A body up to this size is parsed at once."""
MAX_PART_BYTES = 2 << 20
"""The size of one query, and of all of a body outside its arrays of queries."""
MAX_CONTAINER_ITEMS = 10_000
"""In the objects and arrays that enclose the arrays of queries."""
SCAN_CHUNK_BYTES = 1 << 18
WILDCARD = "*"
NON_STRUCTURAL_BYTES = bytes(set(range(256)) - set(b'[]{}",'))
DEPTH_CHANGES = bytes(1 if byte in b"[{" else 255 if byte in b"]}" else 0 for byte in range(256))  # As int8.
WHITESPACE = re.compile(rb"[ \t\r\n]*+")
OBJECT_KEY = re.compile(rb'[ \t\r\n]*+("(?:[^"\\]|\\.){0,65536}+")[ \t\r\n]*+:')


@dataclass(frozen=True, slots=True)
class LazyList:
    """A list whose items are decoded on demand."""

    offsets: NDArray[np.integer]
    """Item i has an encoded size of `offsets[i + 1] - offsets[i]` bytes."""
    decode_items: Callable[[int, int], list[Any]]
    """Returns the items from a start index up to a stop index."""

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def read_block(self, start: int, max_count: int) -> list[Any]:
        """Decode up to `max_count` items from index `start`, as far as they fit in MAX_PART_BYTES."""
        sizes = self.offsets[start : start + max_count + 1] - self.offsets[start]
        count = int(sizes.searchsorted(MAX_PART_BYTES, "right")) - 1
        if not count and start < len(self):
            raise LimitError(f"Row {start} exceeds the limit of {MAX_PART_BYTES:,} bytes.", code="row_too_large")
        return self.decode_items(start, start + count)


type Items = list[Any] | LazyList


def map_items(items: Items, convert: Callable[[list[Any], int], list[Any]]) -> Items:
    """Apply `convert(block, start_index)` to `items`: at once for a list, and on demand for a LazyList."""
    if isinstance(items, list):
        return convert(items, 0)
    return LazyList(items.offsets, lambda start, stop: convert(items.decode_items(start, stop), start))


def zip_items(columns: Sequence[Items]) -> Items:
    """Return one tuple per row of `columns`, which have equal lengths."""
    lazy_columns = [column for column in columns if isinstance(column, LazyList)]
    if not lazy_columns:
        return list(zip(*columns, strict=True))

    def decode_rows(start: int, stop: int) -> list[Any]:
        blocks = (
            items[start:stop] if isinstance(items, list) else items.decode_items(start, stop) for items in columns
        )
        return list(zip(*blocks, strict=True))

    offsets = sum((column.offsets for column in lazy_columns), np.zeros(len(columns[0]) + 1, np.int64))
    return LazyList(offsets, decode_rows)


def check_item_types(items: Items, item_type: type[dict[str, Any] | list[Any]], field: str) -> Items:
    """Return `items`, the array `field`. Decoding an item that is not an `item_type` raises InputError."""

    def check_block(block: list[Any], start: int) -> list[Any]:
        for index, item in enumerate(block, start):
            if not isinstance(item, item_type):
                expected = "an object" if item_type is dict else "an array"
                raise InputError(f'"{field}.{index}": input should be {expected}.', code="invalid_field")
        return block

    return map_items(items, check_block)


def check_json_media_type(content_type: str) -> None:
    """Raise InputError unless `content_type` is that of JSON, which a form on another site cannot send."""
    if not re.fullmatch(r"application/(.+\+)?json", content_type.partition(";")[0].strip().lower()):
        message = "Send the body as JSON, with the header `Content-Type: application/json`."
        raise InputError(message, code="unsupported_media_type")


def check_json_limits(body: bytes) -> None:
    """Raise InputError if `body` has more than MAX_JSON_DEPTH levels or MAX_JSON_VALUES values, without parsing it."""
    if len(body) <= MAX_JSON_VALUES and body.count(b"{") + body.count(b"[") <= MAX_JSON_DEPTH:
        return
    tokens = _mask_escapes(body).translate(None, NON_STRUCTURAL_BYTES).replace(b'""', b"")
    # Each value follows an opening bracket or a comma.
    if (
        sum(np.count_nonzero((changes > 0) | is_comma) for changes, is_comma, _ in _scan_chunks(tokens))
        > MAX_JSON_VALUES
    ):
        raise LimitError(
            f"The body exceeds the limit of {MAX_JSON_VALUES:,} JSON values; split it.", code="too_many_values"
        )


def parse_body[Model: BaseModel](
    model: type[Model], body: bytes, patterns: Collection[JsonPath]
) -> tuple[Model, dict[JsonPath, LazyList]]:
    """Validate the JSON `body` as `model`. Also return, by path, the arrays that are empty in `model` and unvalidated.

    Only a large body has such arrays: those whose path matches one of `patterns`. One that is longer than MAX_QUERIES
    has the length MAX_QUERIES + 1, and must be rejected.
    """
    arrays: dict[JsonPath, LazyList] = {}
    if len(body) > MAX_EAGER_BYTES:
        splitter = _BodySplitter(body)
        splitter.split_value(0, len(body), (), patterns)
        body, arrays = bytes(splitter.remainder), splitter.arrays
    check_json_limits(body)
    return validate_options(model, body), arrays


def _mask_escapes(body: bytes) -> bytes:
    return body.replace(b"\\\\", b"__").replace(b'\\"', b"__") if b"\\" in body else body


def _scan_chunks(text: bytes) -> Iterator[tuple[NDArray[np.int8], NDArray[np.bool_], NDArray[np.int8]]]:
    """For each chunk of `text`, yield each byte's change of depth, whether it is a separating comma, and its depth."""
    depth, is_in_string = 0, False
    for start in range(0, len(text), SCAN_CHUNK_BYTES):
        chunk = text[start : start + SCAN_CHUNK_BYTES]
        characters = np.frombuffer(chunk, np.uint8)
        is_outside = np.logical_xor.accumulate(characters == ord('"')) == is_in_string
        changes = np.frombuffer(chunk.translate(DEPTH_CHANGES), np.int8) * is_outside
        depths = changes.cumsum(dtype=np.int8) + np.int8(depth)
        if depths.max() > MAX_JSON_DEPTH:  # The depth changes by 1 at a time, so int8 cannot overflow before this.
            raise InputError(f"The body exceeds the nesting limit of {MAX_JSON_DEPTH} levels.", code="nesting_too_deep")
        yield changes, is_outside & (characters == ord(",")), depths
        depth, is_in_string = int(depths[-1]), not is_outside[-1]


class _BodySplitter:
    """Splits a body into lazy `arrays` and a `remainder`. A JSON parser reads every byte in one of them."""

    def __init__(self, body: bytes) -> None:
        self._body, self._item_count = body, 0
        self._comma_depths = np.empty(len(body), np.int8)  # 0 for any other byte.
        for index, (_, is_comma, depths) in enumerate(_scan_chunks(_mask_escapes(body))):
            self._comma_depths[index * SCAN_CHUNK_BYTES :][: len(depths)] = depths * is_comma
        self.remainder = bytearray()
        self.arrays: dict[JsonPath, LazyList] = {}

    def split_value(self, start: int, stop: int, path: JsonPath, patterns: Collection[JsonPath]) -> None:
        """Process the value at `body[start:stop]`, whose `path` is a prefix of each of `patterns`."""
        body = self._body
        start = self._skip_whitespace(start, stop)
        closing_bracket = {b"[": b"]", b"{": b"}"}.get(body[start : start + 1]) if patterns else None
        end = body.rfind(closing_bracket, start, stop) if closing_bracket else -1
        if end < 0 or self._skip_whitespace(end + 1, stop) < stop or self._skip_whitespace(start + 1, stop) == end:
            self._copy_bytes(start, stop)  # It is not selected, a scalar, empty, or invalid.
            return
        offsets = self._find_separators(start, end, len(path) + 1)
        if closing_bracket == b"]" and len(path) in map(len, patterns):
            self.arrays[path] = LazyList(offsets, lambda first, last: _parse_items(body, offsets[first : last + 1]))
            self.remainder += b"[]"
            return
        self._item_count += len(offsets) - 1
        if self._item_count > MAX_CONTAINER_ITEMS:
            raise LimitError(f"The body exceeds the limit of {MAX_CONTAINER_ITEMS:,} fields.", code="too_many_values")
        seen_keys: set[str | int] = set()
        for index, (separator, item_stop) in enumerate(pairwise(offsets.tolist())):
            match = OBJECT_KEY.match(body, separator + 1, item_stop) if closing_bracket == b"}" else None
            key, item_start = (_parse_json(match[1]), match.end()) if match else (index, separator + 1)
            if key in seen_keys:  # The last value of a repeated key applies.
                self.arrays = {
                    other: items for other, items in self.arrays.items() if other[: len(path) + 1] != (*path, key)
                }
            seen_keys.add(key)
            self._copy_bytes(separator, item_start)
            matches = [pattern for pattern in patterns if pattern[len(path) :][:1] in ((key,), (WILDCARD,))]
            self.split_value(item_start, item_stop, (*path, key), matches)
        self._copy_bytes(end, end + 1)

    def _skip_whitespace(self, start: int, stop: int) -> int:
        match = WHITESPACE.match(self._body, start, stop)
        return match.end() if match else start

    def _copy_bytes(self, start: int, stop: int) -> None:
        if len(self.remainder) + stop - start > MAX_PART_BYTES:
            message = f"Apart from its queries, the body exceeds the limit of {MAX_PART_BYTES:,} bytes."
            raise LimitError(message, code="body_too_large")
        self.remainder += self._body[start:stop]

    def _find_separators(self, start: int, end: int, depth: int) -> NDArray[np.integer]:
        """Return the offsets of the brackets at `start` and `end`, and of up to MAX_QUERIES commas between them."""
        commas = np.empty(0, np.intp)
        for chunk_start in range(start, end, SCAN_CHUNK_BYTES):
            chunk = self._comma_depths[chunk_start : min(end, chunk_start + SCAN_CHUNK_BYTES)]
            commas = np.append(commas, np.flatnonzero(chunk == depth) + chunk_start)[:MAX_QUERIES]
        return np.concatenate([[start], commas, [end]]).astype(np.int32 if end < 1 << 31 else np.int64)


def _parse_items(body: bytes, separators: NDArray[np.integer]) -> list[Any]:
    items: list[Any] = _parse_json(b"[%b]" % body[separators[0] + 1 : separators[-1]])
    if len(items) != len(separators) - 1:
        raise InputError(f"Invalid JSON: expected a value at byte {separators[-1]:,}.", code="invalid_field")
    return items


def _parse_json(text: bytes) -> Any:
    try:
        return from_json(text)
    except ValueError as error:
        cause = str(error).partition(" at line ")[0]  # The position is relative to `text`, not to the body.
        raise InputError(f"Invalid JSON: {cause}.", code="invalid_field") from None
