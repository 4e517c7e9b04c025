"""The case base as memory-mappable arrays that workers share."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import orjson
from numpy.typing import NDArray

from deltamodels._typing import BoolArray, Float64Array, IndexArray
from deltamodels.errors import check_unicode
from deltamodels.preprocessing.case_ids import (
    DUPLICATE_SEPARATOR,
    convert_table_to_numbers,
    hash_rows,
    strip_duplicate_suffix,
)
from deltamodels.preprocessing.schema import Schema
from deltamodels.tables.columns import Column
from deltamodels.tables.parsers.numbers import to_int_if_exact

if TYPE_CHECKING:
    import pyarrow as pa

    from deltamodels.tables.table import Table


@dataclass(frozen=True)
class StringArray:
    """Byte strings in one memory-mappable buffer. String i is `data[offsets[i] : offsets[i + 1]]`."""

    data: NDArray[np.uint8]
    offsets: NDArray[np.integer]

    @classmethod
    def from_bytes(cls, strings: Iterable[bytes]) -> StringArray:
        """Copy `strings` into a new array."""
        strings = list(strings)
        return cls(np.frombuffer(b"".join(strings), np.uint8), np.cumsum([0, *map(len, strings)], dtype=np.int64))

    @classmethod
    def from_arrow(cls, strings: pa.Array) -> StringArray:
        """Wrap `strings`, an unsliced large_string or large_binary array without nulls."""
        _, offset_buffer, data_buffer = strings.buffers()
        offsets = np.frombuffer(offset_buffer, np.int64, len(strings) + 1)
        return cls(np.frombuffer(data_buffer, np.uint8, offsets[-1]), offsets.astype(np.min_scalar_type(offsets[-1])))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, position: int) -> bytes:
        return self.take([position])[0]

    @cached_property
    def max_length(self) -> int:
        """The number of bytes of the longest string."""
        return int(np.diff(self.offsets).max(initial=0))

    def take(self, positions: Iterable[int]) -> list[bytes]:
        """Return the strings at `positions`."""
        data, offsets = self.data.data, self.offsets.data
        return [data[offsets[position] : offsets[position + 1]].tobytes() for position in positions]

    def match_regex(self, pattern: str) -> BoolArray:
        """Return a mask of the strings that contain a case-insensitive match of the RE2 `pattern`."""
        import pyarrow as pa
        import pyarrow.compute as pc

        offsets = pa.py_buffer(self.offsets.astype(np.int64))
        strings = pa.LargeStringArray.from_buffers(len(self), offsets, pa.py_buffer(self.data))
        return np.asarray(pc.match_substring_regex(strings, pattern, ignore_case=True), bool)


@dataclass(frozen=True)
class CaseBase:
    """Cases sorted by id. The position of a case is its row index in each of the arrays."""

    ids: StringArray
    visible_json: StringArray  # The visible columns of each case, serialized as a JSON object for replies.
    parsed: Float64Array  # Shape (case_count, feature_count). Hidden features are NaN, so no reply depends on them.
    values: Float64Array
    metadata: Float64Array  # The cells of `get_metadata_columns`, for filters. Categories are stored as hashes.
    erased: BoolArray  # Any process sets this just before it overwrites a forgotten case in the mapped files.

    def __len__(self) -> int:
        return len(self.values)

    @property
    def live_mask(self) -> BoolArray:
        """A new mask of the positions whose case is still in use."""
        return ~self.erased

    @property
    def sorted_positions(self) -> IndexArray:
        """The positions of the live cases, in id order."""
        return np.flatnonzero(self.live_mask)

    @cached_property
    def _sorted_row_hashes(self) -> NDArray[np.uint64]:
        return np.sort(hash_rows(np.asarray(self.parsed))[self.live_mask])

    def find_position(self, case_id: str) -> int | None:
        """Return the position of the case with `case_id`, or None."""
        return find_id(self.ids, case_id)

    def find_duplicate_positions(self, case_id: str) -> list[int]:
        """Return the positions of all cases whose id equals `case_id` if duplicate suffixes are ignored."""
        return find_duplicate_ids(self.ids, case_id)

    def to_record(self, position: int) -> dict[str, Any]:
        """Return the id, visible features and value of the case at `position`."""
        features = orjson.loads(self.visible_json[position])
        return {"id": self.ids[position].decode(), "features": features, "value": float(self.values[position])}

    def has_erased_case(self, positions: IndexArray) -> bool:
        """Return whether a case at `positions` is erased. If none is, all earlier reads of these cases were intact."""
        # An approximate index returns the position -1 in place of an erased point.
        return 1 in self.erased.take(positions).tobytes() or -1 in positions

    def contains_rows(self, parsed: Float64Array) -> BoolArray:
        """Return a mask of the `parsed` rows, shape (row_count, feature_count), that equal a case in every feature."""
        row_hashes, case_hashes = hash_rows(parsed), self._sorted_row_hashes
        is_case: BoolArray = case_hashes.take(case_hashes.searchsorted(row_hashes), mode="clip") == row_hashes
        return is_case


def find_id(sorted_ids: StringArray, case_id: str) -> int | None:
    """Return the index of `case_id` in `sorted_ids`, or None."""
    key = check_unicode(case_id).encode()
    index = bisect_left(sorted_ids, key)
    return index if index < len(sorted_ids) and sorted_ids[index] == key else None


def find_duplicate_ids(sorted_ids: StringArray, case_id: str) -> list[int]:
    """Return the indices of the `sorted_ids` that equal `case_id` if duplicate suffixes are ignored."""
    base_id = strip_duplicate_suffix(check_unicode(case_id))
    key, prefix = base_id.encode(), f"{base_id}{DUPLICATE_SEPARATOR}".encode()
    exact_matches = range(bisect_left(sorted_ids, key), bisect_left(sorted_ids, key + b"\0"))
    # A duplicate suffix starts with a digit, and ":" sorts directly after "9".
    candidates = range(bisect_left(sorted_ids, prefix + b"0"), bisect_left(sorted_ids, prefix + b":"))
    duplicates = (index for index in candidates if strip_duplicate_suffix(sorted_ids[index].decode()) == base_id)
    return [*exact_matches, *duplicates]


def get_visible_columns(schema: Schema) -> list[Column]:
    """Return the columns of `schema` that replies show for a case."""
    return [column for column in schema.columns if column.role in ("feature", "shown")]


def get_metadata_columns(schema: Schema) -> list[Column]:
    """Return the columns of `schema` that describe a case but are neither features nor the target."""
    return [column for column in schema.columns if column.role in ("shown", "id")]


def build_cases(schema: Schema, table: Table, ids: Sequence[str]) -> CaseBase:
    """Build a case base from `table`, parsed by `schema`. The rows must already be sorted by their `ids`."""
    import pyarrow as pa

    return CaseBase(
        ids=StringArray.from_arrow(pa.array(ids, pa.large_string())),
        visible_json=_serialize_rows(table.cells.select([column.name for column in get_visible_columns(schema)])),
        parsed=schema.mask_hidden(schema.parse(table)),
        values=table.parse_column(table.target.name).values,
        metadata=convert_table_to_numbers(table, get_metadata_columns(schema)),
        erased=np.zeros(len(ids), bool),
    )


def _serialize_rows(cells: pa.Table) -> StringArray:
    """Serialize each row of `cells` as a JSON object. Each distinct value of a column is serialized only once."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if not cells.num_columns:
        return StringArray.from_bytes([b"{}"] * len(cells))
    fragments: list[pa.Scalar | pa.Array] = []
    for name, column in zip(cells.column_names, cells.columns, strict=True):
        encoded = column.combine_chunks().dictionary_encode("encode")
        values = [to_int_if_exact(cell) if type(cell) is float else cell for cell in encoded.dictionary.to_pylist()]
        fragments.append(pa.scalar((b"," if fragments else b"{") + orjson.dumps(name) + b":", pa.large_binary()))
        fragments.append(pa.array(map(orjson.dumps, values), pa.large_binary(), size=len(values)).take(encoded.indices))
    closing_brace, separator = pa.scalar(b"}", pa.large_binary()), pa.scalar(b"", pa.large_binary())
    return StringArray.from_arrow(pc.binary_join_element_wise(*fragments, closing_brace, separator))
