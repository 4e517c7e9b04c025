"""Decoding of prediction requests and encoding of responses, with the helpers that all protocols share."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import orjson
from fastapi import Response

from deltamodels.errors import InputError, LimitError, quote_value
from deltamodels.options import validate_options
from deltamodels_api.json_bodies import (
    MAX_PART_BYTES,
    Items,
    LazyList,
    check_item_types,
    map_items,
    parse_body,
    zip_items,
)
from deltamodels_api.responses import ReplySpool
from deltamodels_api.schemas import MAX_QUERIES, PredictRequest

if TYPE_CHECKING:
    import pyarrow as pa

Records = list[dict[str, Any]]

MAX_CELLS = 5_000_000
"""About as many values as fit in a body of JSON objects. A body that names each column once could hold many more."""
QUERY_PATHS = [("queries",)]


class _EncodedJSONResponse(Response):
    """Skips the constructor of Response, which takes as long as encoding a prediction."""

    status_code, background = 200, None

    def __init__(self, body: bytes) -> None:
        self.body = body
        self.raw_headers = [(b"content-length", b"%d" % len(body)), (b"content-type", b"application/json")]


class PredictionCodec:
    """The JSON format of the predict route. Other protocols subclass it."""

    is_blocking = False
    """Whether decoding does I/O, and therefore must not run on the event loop."""

    def decode_request(self, body: bytes) -> PredictRequest:
        """Parse and validate the request `body`. If it is large, the result's `queries` may be a LazyList."""
        request, arrays = parse_body(PredictRequest, body, QUERY_PATHS)
        return _attach_queries(request, check_item_types(arrays["queries",], dict, "queries")) if arrays else request

    def encode_block(self, spool: ReplySpool, predictions: Records, start: int) -> None:
        """Append `predictions`, the first of which has the query index `start`, to `spool`."""
        spool.append_json("predictions", predictions)

    def create_response(self, spool: ReplySpool, header: dict[str, Any], query_count: int) -> Response:
        """Return the response with the `query_count` predictions in `spool`. `header` has the other fields."""
        return spool.create_response(header | {"predictions": spool.embed_json("predictions")})

    def encode_response(self, header: dict[str, Any], predictions: Records) -> Response:
        """Return the response for `header` and a single block of `predictions`."""
        spool = ReplySpool()
        with spool.resources:
            self.encode_block(spool, predictions, 0)
            return self.create_response(spool, header, len(predictions))


class NativeCodec(PredictionCodec):
    """The codec of the predict route, which encodes a small reply without a spool."""

    def encode_response(self, header: dict[str, Any], predictions: Records) -> Response:
        """Serialize `header` and `predictions` as a PredictReply."""
        return _EncodedJSONResponse(orjson.dumps({**header, "predictions": predictions}))


def check_request_size(query_count: int, column_count: int) -> None:
    """Raise LimitError if `query_count` queries of `column_count` values exceed MAX_QUERIES or MAX_CELLS."""
    if query_count > MAX_QUERIES or query_count * column_count > MAX_CELLS:
        raise LimitError(
            f"The request exceeds the limit of {MAX_QUERIES:,} queries or {MAX_CELLS:,} values; split it.",
            code="too_many_queries",
        )


def convert_rows(names: Sequence[str], rows: Items) -> Items:
    """Return `rows` as records whose keys are the column `names`."""
    check_request_size(len(rows), len(names))
    for name, count in Counter(names).items():
        if count > 1:
            raise InputError(f"Column {quote_value(name)} occurs {count} times.", code="duplicate_column")

    def convert_block(block: list[Any], start: int) -> Records:
        for index, row in enumerate(block, start):
            if len(row) != len(names):
                message = f"Query {index} has {len(row):,} values for {len(names):,} columns."
                raise InputError(message, code="length_mismatch")
        return [dict(zip(names, row, strict=True)) for row in block]

    return map_items(rows, convert_block)


def convert_columns(names: Sequence[str], columns: Sequence[Items]) -> Items:
    """Return `columns` as records whose keys are the column `names`."""
    for name, column in zip(names, columns, strict=True):
        check_request_size(len(column), len(columns))
        if len(column) != len(columns[0]):
            raise InputError(
                f"Column {quote_value(name)} has {len(column):,} values, "
                f"but column {quote_value(names[0])} has {len(columns[0]):,}.",
                code="length_mismatch",
            )
    return convert_rows(names, zip_items(columns))


def convert_tables(tables: Sequence[pa.Table]) -> LazyList:
    """Return the rows of the consecutive `tables` as records. A row has the mean size of the rows of its table."""
    lengths = [len(table) for table in tables]
    starts = np.cumsum([0, *lengths]).tolist()
    row_sizes = [min(table.nbytes // max(1, len(table)), MAX_PART_BYTES) for table in tables]

    def decode_rows(start: int, stop: int) -> Records:
        slices = (
            table[max(0, start - first) : max(0, stop - first)] for first, table in zip(starts, tables, strict=False)
        )
        return [record for rows in slices if len(rows) for record in rows.to_pylist()]

    return LazyList(np.cumsum(np.repeat([0, *row_sizes], [1, *lengths])), decode_rows)


def build_predict_request(records: Items, options: Mapping[str, Any]) -> PredictRequest:
    """Return a request for `records` with `options`. NaN, which other protocols send for a missing value, is None."""
    queries = map_items(records, _replace_nan)
    if isinstance(queries, list):
        return validate_options(PredictRequest, {**options, "queries": queries})
    return _attach_queries(validate_options(PredictRequest, {**options, "queries": []}), queries)


def _replace_nan(records: Records, start: int) -> Records:
    return [{name: value if value == value else None for name, value in record.items()} for record in records]


def _attach_queries(request: PredictRequest, queries: Items) -> PredictRequest:
    if len(queries) > MAX_QUERIES:
        raise InputError(f'"queries": list should have at most {MAX_QUERIES} items.', code="invalid_field")
    return request.model_copy(update={"queries": queries})
