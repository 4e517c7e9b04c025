"""Construction, inspection and conversion of Arrow arrays, independent of column kinds."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from deltamodels.errors import CellError, check_unicode
from deltamodels.tables.columns import format_cell
from deltamodels.tables.floats import widen_floats

type Cells = pa.Array | pa.ChunkedArray

_MIN_PARALLEL_ROWS = 50_000


@dataclass(frozen=True, slots=True)
class DistinctValues:
    """A dictionary-encoded column: row `i` is `values[indices[i]]`. The last value is None, for null cells."""

    values: list[Any]
    indices: NDArray[np.int32]

    @property
    def counts(self) -> list[int]:
        """The number of rows with each value."""
        return list(np.bincount(self.indices, minlength=len(self.values)).tolist())


def find_distinct(cells: Cells) -> DistinctValues:
    """Dictionary-encode `cells`. Nested values are not deduplicated, since Arrow cannot hash them."""
    if pa.types.is_nested(cells.type):
        return DistinctValues([*cells.to_pylist(), None], np.arange(len(cells), dtype=np.int32))
    encoded = combine_chunks(pc.dictionary_encode(cells))
    values = encoded.dictionary.to_pylist()
    return DistinctValues([*values, None], encoded.indices.fill_null(len(values)).to_numpy())


def get_chunks(cells: Cells) -> list[pa.Array]:
    """Return the contiguous arrays that make up `cells`."""
    return cells.chunks if isinstance(cells, pa.ChunkedArray) else [cells]


def combine_chunks(cells: Cells) -> pa.Array:
    """Return `cells` as one contiguous array."""
    return cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells


def to_numpy(cells: Cells) -> NDArray[Any]:
    """Copy `cells` once, into a writable array of shape (row_count,)."""
    return np.concatenate([chunk.to_numpy(zero_copy_only=False) for chunk in get_chunks(cells)])


def is_text(cells: Cells) -> bool:
    """Return whether `cells` has a string type."""
    return bool(pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type))


def is_numeric(cells: Cells) -> bool:
    """Return whether `cells` has an integer or floating-point type."""
    return bool(pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type))


def _iter_data_buffers(cells: Cells) -> Iterator[NDArray[np.uint8]]:
    for chunk in get_chunks(cells):
        if buffer := chunk.buffers()[2]:
            yield np.frombuffer(buffer, np.uint8)


def may_contain(cells: Cells, characters: bytes) -> bool:
    """Return False only if no string in `cells` has any of the ASCII `characters`. Faster than a search per cell."""
    return any((buffer == character).any() for buffer in _iter_data_buffers(cells) for character in characters)


def is_printable_ascii(cells: Cells) -> bool:
    """Return True only if the strings in `cells` are printable ASCII, whose only whitespace is U+0020."""
    return all(buffer.min() >= 32 and buffer.max() < 128 for buffer in _iter_data_buffers(cells))


def is_blank(cells: Cells) -> NDArray[np.bool_]:
    """Return a mask of shape (row_count,) of the `cells` that are null, NaN, empty or only whitespace."""
    if not is_text(cells):
        return np.asarray(cells.is_null(nan_is_null=True).to_numpy(zero_copy_only=False))
    mask = pc.equal(pc.binary_length(cells), 0)
    if may_contain(cells, b" ") or not is_printable_ascii(cells):
        mask = pc.or_(mask, pc.utf8_is_space(cells))
    return np.asarray(mask.fill_null(True).to_numpy(zero_copy_only=False))


def normalize_type(cells: Cells) -> Cells:
    """Cast `cells` to a type that Arrow can compare and Python can represent, and replace NaN with null."""
    if pa.types.is_dictionary(cells.type):
        encoded = combine_chunks(cells)  # Arrow can neither cast nor index the string views that Polars encodes.
        return normalize_type(encoded.dictionary).take(encoded.indices)
    if pa.types.is_floating(cells.type):
        if cells.type != pa.float64():
            cells = pa.array(widen_floats(cells.to_numpy(zero_copy_only=False)))
        return set_null(cells, pc.is_nan(cells))
    if pa.types.is_timestamp(cells.type):
        return cells.cast(pa.timestamp("us"), safe=False)
    if pa.types.is_duration(cells.type):
        return cells.cast(pa.duration("us"), safe=False)
    if pa.types.is_time(cells.type):
        return cells.cast(pa.time64("us"), safe=False)
    if pa.types.is_null(cells.type) or pa.types.is_string_view(cells.type) or pa.types.is_large_string(cells.type):
        return cells.cast(pa.string())
    return cells.cast(pa.binary()) if pa.types.is_binary_view(cells.type) else cells


def set_null(cells: Cells, mask: Cells) -> Cells:
    """Return `cells` with null where `mask` is true. Nothing is copied if it is false everywhere."""
    return pc.if_else(mask, None, cells) if pc.any(mask).as_py() else cells


def flatten_cells(cells: pa.Array) -> pa.Array:
    """Normalize the type of `cells`, and convert nested, binary and extension values to strings."""
    cells = normalize_type(cells)
    if pa.types.is_binary(cells.type) or pa.types.is_large_binary(cells.type):
        return build_array([_format_bytes(value) if value else None for value in cells.to_pylist()])
    if pa.types.is_nested(cells.type) or isinstance(cells.type, pa.BaseExtensionType | pa.FixedSizeBinaryType):
        return normalize_type(build_array(cells.to_pylist()))
    return cells


def try_cast(cells: Cells, data_type: pa.DataType) -> Cells | None:
    """Cast `cells` to `data_type`, or return None if any cell fails."""
    with suppress(pa.ArrowInvalid):
        cells[:200].cast(data_type, safe=False)  # Each failing cell is slow, so fail early on a prefix.
        return cells.cast(data_type, safe=False)
    return None


def map_columns[T, U](function: Callable[[T], U], columns: Iterable[T], row_count: int) -> list[U]:
    """Apply `function` to `columns`, in threads if `row_count` is large: Arrow and NumPy release the GIL."""
    if row_count < _MIN_PARALLEL_ROWS:
        return list(map(function, columns))
    with ThreadPoolExecutor(min(8, pa.cpu_count())) as executor:
        return list(executor.map(function, columns))


def build_array(values: Sequence[Any]) -> pa.Array:
    """Convert Python `values` to a typed array if they share a scalar type, and otherwise to a string array."""
    if set(map(type, values)) - {type(None)} in ({float}, {int}, {str}, {bool}, {int, float}):
        with suppress(pa.ArrowInvalid, OverflowError, UnicodeError):  # integers over 64 bits, or lone surrogates
            return pa.array(values)
    return pa.array([None if value is None else _format_value(value) for value in values], pa.string())


def _format_value(value: object) -> str:
    if not isinstance(value, list | dict):
        return check_unicode(format_cell(value))
    try:
        return orjson.dumps(value, default=str, option=orjson.OPT_NON_STR_KEYS).decode()
    except orjson.JSONEncodeError as error:
        raise CellError(f"a nested value cannot be converted to text: {error}", code="invalid_cell") from None


def _format_bytes(value: bytes) -> str:
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value.hex()
