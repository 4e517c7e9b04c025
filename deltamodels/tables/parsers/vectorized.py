"""Vectorized equivalents of `Column.parse` and `Column.clean_cell`, which avoid a Python loop over the cells.

Cells are cast by Arrow where that gives the same result, and are otherwise parsed once per distinct value.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from deltamodels.errors import CellError
from deltamodels.tables import arrow_utils
from deltamodels.tables.arrow_utils import Cells, DistinctValues, find_distinct, is_text, may_contain, try_cast
from deltamodels.tables.columns import MAX_MAGNITUDE, MISSING_LABELS, Column
from deltamodels.tables.parsers.numbers import FLOAT_PATTERN, POINT_GROUPED_PATTERN

_WHITESPACE = r"[\t-\r\x1c-\x20\x85\p{Z}]+"
_DATE_AND_TIME = (
    r"^(?P<date>[0-9]{1,4}[-/. ](?:[0-9]{1,2}|[A-Za-z]{3})[-/. ][0-9]{1,4}),? "
    r"(?P<time>[0-9]{1,2}:[0-9]{2})(?::(?P<second>[0-5][0-9]))?(?P<meridiem> ?[AaPp][Mm]|)$"
)
# By ASCII code, whether a cell that starts with it may have leading whitespace or be a missing-value marker.
_MAY_NEED_CLEANING = np.array([chr(code).lower() in {" ", *(key[:1] for key in MISSING_LABELS)} for code in range(128)])


@dataclass(frozen=True, slots=True)
class ParsedColumn:
    """The result of parsing every cell of a column."""

    values: NDArray[np.float64]
    """Shape (row_count,). NaN where a cell is missing or invalid. For label kinds, an index into `keys`."""
    keys: list[str] = field(default_factory=list)
    """The normalized keys, sorted."""
    labels: list[str] = field(default_factory=list)
    """The most frequent spelling of each key."""
    errors: dict[int, str] = field(default_factory=dict)
    """The error message of each invalid cell, by row index."""


def parse_cells(column: Column, cells: Cells) -> ParsedColumn:
    """Parse raw or cleaned `cells` of any Arrow type by the kind and rule of `column`."""
    cells = arrow_utils.normalize_type(cells)
    if column.is_label:
        return parse_distinct(column, find_distinct(cells))
    values = _cast_cells(column, cells)
    uncast_rows = np.flatnonzero(np.isnan(values))
    if len(uncast_rows) == cells.null_count:
        return ParsedColumn(values)
    parsed = parse_distinct(column, find_distinct(cells if len(uncast_rows) == len(cells) else cells.take(uncast_rows)))
    values[uncast_rows] = parsed.values
    return ParsedColumn(values, errors={int(uncast_rows[index]): message for index, message in parsed.errors.items()})


def parse_distinct(column: Column, distinct: DistinctValues) -> ParsedColumn:
    """Call `column.parse` once per value of `distinct`, and expand the results to all rows."""
    results: list[Any] = []
    messages = {}
    for index, value in enumerate(distinct.values):
        try:
            results.append(column.parse(value))
        except CellError as error:
            results.append(None)
            messages[index] = str(error)
    invalid_rows = np.flatnonzero(np.isin(distinct.indices, list(messages))).tolist() if messages else []
    errors = {row_index: messages[distinct.indices[row_index]] for row_index in invalid_rows}
    if not column.is_label:
        return ParsedColumn(np.array(results, dtype=np.float64)[distinct.indices], errors=errors)
    spellings: dict[str, tuple[int, str]] = {}
    for key, value, count in zip(results, distinct.values, distinct.counts, strict=True):
        if key is not None:
            spelling = (-count, " ".join(value.split()) if isinstance(value, str) else key)
            if spellings.setdefault(key, spelling) > spelling:
                spellings[key] = spelling
    keys = sorted(spellings)
    key_indices = {key: index for index, key in enumerate(keys)}
    values = np.array([key_indices.get(key) for key in results], dtype=np.float64)[distinct.indices]
    return ParsedColumn(values, keys, [spellings[key][1] for key in keys], errors)


def _cast_cells(column: Column, cells: Cells) -> NDArray[np.float64]:
    """Return the values of the `cells` that are float literals, ISO dates or timestamps, and NaN for the others."""
    floats = None
    if column.kind == "number" and (arrow_utils.is_numeric(cells) or is_text(cells)):
        floats = _cast_numbers(cells, column.decimal)
    elif column.kind == "date" and (is_text(cells) or pa.types.is_timestamp(cells.type)):
        floats = _cast_iso_dates(cells) or _parse_timestamps(column, cells)
    if not floats:
        return np.full(len(cells), np.nan)
    values: NDArray[np.float64] = arrow_utils.to_numpy(floats)
    if not -MAX_MAGNITUDE < values.min() <= values.max() < MAX_MAGNITUDE:
        values[np.abs(values) >= MAX_MAGNITUDE] = np.nan
    return values


def _cast_numbers(cells: Cells, decimal: str) -> Cells:
    if decimal == "," and is_text(cells) and may_contain(cells, b".,"):
        is_grouped = pc.match_substring_regex(cells, rf"^\s*{POINT_GROUPED_PATTERN}\s*$")
        cells = pc.replace_substring(pc.if_else(is_grouped, None, cells), ",", ".")
    if (floats := try_cast(cells, pa.float64())) is not None:
        return floats
    cells = pc.ascii_trim_whitespace(cells)
    if (floats := try_cast(pc.if_else(pc.equal(cells, ""), None, cells), pa.float64())) is not None:
        return floats
    return pc.if_else(pc.match_substring_regex(cells, f"^{FLOAT_PATTERN}$"), cells, None).cast(pa.float64())


def _cast_iso_dates(cells: Cells) -> Cells | None:
    timestamps = try_cast(cells, pa.timestamp("us"))
    if timestamps is None:
        cells = pc.if_else(pc.less(pc.binary_length(cells), len("2024-01-31")), None, cells)
        timestamps = try_cast(cells, pa.timestamp("us")) or try_cast(cells, pa.timestamp("us", "UTC"))
    return pc.divide(timestamps.cast(pa.int64()).cast(pa.float64(), safe=False), 86_400e6) if timestamps else None


def _parse_timestamps(column: Column, cells: Cells) -> Cells | None:
    """Parse the dates and times of `cells` separately, since these repeat while whole timestamps rarely do."""
    if not may_contain(cells, b":"):
        return None
    parts = pc.extract_regex(cells, _DATE_AND_TIME)
    date, time, second, meridiem = (pc.struct_field(parts, index) for index in range(4))
    days = parse_distinct(column, find_distinct(date)).values
    minutes = parse_distinct(Column("", "time"), find_distinct(pc.binary_join_element_wise(time, meridiem, ""))).values
    seconds = arrow_utils.to_numpy(pc.ascii_lpad(second, 1, "0").cast(pa.float64()))
    return pa.array((days * 86_400 + minutes * 60 + seconds) * 1e6 / 86_400e6)


def clean_labels(cells: Cells) -> Cells:
    """Convert `cells` of any type to trimmed strings, with null for missing values."""
    if pa.types.is_integer(cells.type):
        return cells.cast(pa.string())
    if is_text(cells):
        if all(map(_is_clean_chunk, arrow_utils.get_chunks(cells))):
            return cells
        return _transform_distinct(lambda values: _set_missing_to_null(normalize_whitespace(values)), cells)
    distinct = find_distinct(cells)
    values = [cell if not isinstance(cell, float) or abs(cell) < MAX_MAGNITUDE else None for cell in distinct.values]
    return pa.array(list(map(Column("", "category").clean_cell, values)), pa.string()).take(distinct.indices)


def normalize_whitespace(cells: Cells) -> Cells:
    """Trim the strings in `cells`, and collapse each run of whitespace to one space."""
    if arrow_utils.is_printable_ascii(cells) and not may_contain(cells, b" "):
        return cells
    return _transform_distinct(_collapse_whitespace, cells)


def _collapse_whitespace(cells: Cells) -> Cells:
    if not arrow_utils.is_printable_ascii(cells) or pc.any(pc.match_substring(cells, "  ")).as_py():
        cells = pc.replace_substring_regex(cells, _WHITESPACE, " ")
    return pc.ascii_trim(cells, " ")


def _set_missing_to_null(cells: Cells) -> Cells:
    return arrow_utils.set_null(cells, pc.is_in(pc.ascii_lower(cells), pa.array(MISSING_LABELS)))


def _transform_distinct(transform: Callable[[Cells], Cells], cells: Cells) -> Cells:
    """Apply `transform` to `cells`. If values repeat, apply it once per value, and copy only if any changes."""
    if len(cells) < 1000 or len(pc.unique(cells[:1000])) > 500:
        return transform(cells)
    values = pc.unique(cells)
    transformed = transform(values)
    return cells if transformed.equals(values) else transformed.take(pc.index_in(cells, values))


def _is_clean_chunk(chunk: pa.Array) -> bool:
    """Return True only if the buffers show that no string is empty, has extra whitespace or may be missing."""
    _, offset_buffer, data_buffer = chunk.buffers()
    if not len(chunk) or not data_buffer or not arrow_utils.is_printable_ascii(chunk):
        return False
    offsets = np.frombuffer(offset_buffer, np.int32)[chunk.offset :][: len(chunk) + 1]
    characters = np.frombuffer(data_buffer, np.uint8)
    if not np.diff(offsets).all() or _MAY_NEED_CLEANING.take(characters.take(offsets[:-1])).any():
        return False
    is_space = characters == ord(" ")
    return not (is_space.any() and (is_space.take(offsets[1:] - 1).any() or (is_space[1:] & is_space[:-1]).any()))
