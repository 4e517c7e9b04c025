"""Incremental parsing of large JSON bodies, compared with the standard library's parser."""

import json
from typing import Any

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import RootModel

from deltamodels_api import json_bodies
from deltamodels_api.json_bodies import MAX_EAGER_BYTES, MAX_PART_BYTES, WILDCARD, parse_body
from tests.support.errors import raises_code

PATTERNS = [("a",), ("b", WILDCARD, "a")]
PADDING = b" " * MAX_EAGER_BYTES
TEXTS = st.text('ab[]{},:"\\é', max_size=5)
VALUES = st.recursive(
    st.none() | st.integers() | TEXTS,
    lambda values: st.lists(values, max_size=4) | st.dictionaries(st.sampled_from("ab") | TEXTS, values, max_size=3),
)


def parse_incrementally(body):
    model, arrays = parse_body(RootModel[Any], PADDING + body, PATTERNS)
    for (*parent_path, key), items in arrays.items():
        parent = model.root
        for parent_key in parent_path:
            parent = parent[parent_key]
        parent[key] = [item for start in range(len(items)) for item in items.read_block(start, 1)]
    return model.root


@given(st.lists(VALUES), VALUES, st.sampled_from([None, 1]), st.integers(MAX_EAGER_BYTES, MAX_EAGER_BYTES + 40))
def test_parse_body_equals_json_loads(items, value, indent, chunk_bytes):
    document = {"b": [value, {"a": items, "b": value}], "a": items, "c": value}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_bodies, "SCAN_CHUNK_BYTES", chunk_bytes)
        assert parse_incrementally(json.dumps(document, indent=indent).encode()) == document


@pytest.mark.parametrize("body", [b'{"a":[1],"a":[2]}', b'{"a":[1],"a":[]}', b'{"\\u0061":[1, 2]}', b'{"a":[ ]}'])
def test_parse_body_resolves_keys_like_json_loads(body):
    assert parse_incrementally(body) == json.loads(body)


@pytest.mark.parametrize(
    "body",
    [
        b'{"a":[1,]}',
        b'{"a":[1,,2]}',
        b'{"a":[1 2]}',
        b'{"a":[1]',
        b'{"a":[1]}}',
        b'{"a":[1] 2}',
        b'{"a":["]}',
        b"{[1]}",
    ],
)
def test_parse_body_rejects_invalid_json(body):
    with raises_code("invalid_field"):
        parse_incrementally(body)


def test_read_block_ends_at_byte_limit():
    body = json.dumps({"a": ["x" * (MAX_PART_BYTES // 3)] * 3 + ["x" * MAX_PART_BYTES]}).encode()
    items = parse_body(RootModel[Any], body, PATTERNS)[1]["a",]

    assert len(items.read_block(0, 10)) == 2
    with raises_code("row_too_large"):
        items.read_block(3, 10)
