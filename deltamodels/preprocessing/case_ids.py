"""Case ids and row hashes, which depend on the content of a row and never on its position."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from hashlib import blake2b
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from deltamodels._typing import Float32Array, Float64Array, IndexArray
from deltamodels.preprocessing.encoders import convert_cell_to_number, convert_column_to_numbers, hash_category
from deltamodels.tables.columns import Column, normalize_key

if TYPE_CHECKING:
    from deltamodels.tables.table import Table

DUPLICATE_SEPARATOR = "~"  # Rows that share the id a1 become a1, a1~2 and a1~3.


def get_id_columns(columns: Iterable[Column]) -> list[Column]:
    """Return the `columns` with the role "id", sorted by name."""
    return _select_columns(columns, "id")


def get_digest_columns(columns: Sequence[Column]) -> list[Column]:
    """Return the `columns` that are hashed into a default id. It omits hidden ones, which could be brute-forced."""
    return [*_select_columns(columns, "feature", "shown"), *_select_columns(columns, "target")]


def _select_columns(columns: Iterable[Column], *roles: str) -> list[Column]:
    return sorted((column for column in columns if column.role in roles), key=lambda column: normalize_key(column.name))


def join_id_cells(cells: Sequence[object]) -> str | None:
    """Join the `cells` of a row's id columns into an id, or return None if all of them are empty."""
    if all(cell is None for cell in cells):
        return None
    return ":".join("" if cell is None else str(cell) for cell in cells)


def strip_duplicate_suffix(case_id: str) -> str:
    """Return `case_id` without a duplicate suffix such as "~2"."""
    base_id, separator, suffix = case_id.rpartition(DUPLICATE_SEPARATOR)
    return base_id if separator and suffix.isdecimal() else case_id


def build_case_ids(table: Table) -> list[str]:
    """Build a unique id for each row of `table`, from its id columns or else from its digest."""
    base_ids = digests = compute_row_digests(convert_table_to_numbers(table, get_digest_columns(table.columns)))
    if id_columns := get_id_columns(table.columns):
        id_rows = zip(*(table.cells[column.name].to_pylist() for column in id_columns), strict=True)
        base_ids = [join_id_cells(cells) or digest for cells, digest in zip(id_rows, digests, strict=True)]
    id_counts = Counter(base_ids)
    if len(id_counts) == len(base_ids):
        return base_ids
    hidden_columns = _select_columns(table.columns, "hidden")
    hidden_digests = compute_row_digests(convert_table_to_numbers(table, hidden_columns)) if hidden_columns else digests
    duplicate_rows = [row_index for row_index, base_id in enumerate(base_ids) if id_counts[base_id] > 1]
    case_ids, last_suffixes = list(base_ids), Counter[str]()
    for row_index in sorted(duplicate_rows, key=lambda index: (digests[index], hidden_digests[index])):
        base_id = base_ids[row_index]
        suffix = last_suffixes[base_id] + 1
        while suffix > 1 and f"{base_id}{DUPLICATE_SEPARATOR}{suffix}" in id_counts:
            suffix += 1
        last_suffixes[base_id] = suffix
        if suffix > 1:
            case_ids[row_index] = f"{base_id}{DUPLICATE_SEPARATOR}{suffix}"
    return case_ids


def argsort_ids(ids: Sequence[str]) -> IndexArray:
    """Return the indices that sort `ids`. Cases are stored in this order, so ties by position are ties by id."""
    return np.array(sorted(range(len(ids)), key=ids.__getitem__), np.intp)


def convert_table_to_numbers(table: Table, columns: Sequence[Column]) -> Float64Array:
    """Parse `table` by the rules of `columns` to shape (row_count, column_count), with categories as their hashes."""
    from deltamodels.tables.parsers.vectorized import parse_cells

    numbers = np.empty((len(table), len(columns)))
    for column_index, column in enumerate(columns):
        parsed = parse_cells(column, table.cells[table.get_column(column.name).name])
        numbers[:, column_index] = convert_column_to_numbers(column, parsed, hash_category)
    return numbers


def convert_row_to_numbers(cells: Mapping[str, object], columns: Sequence[Column]) -> Float64Array:
    """Parse the `cells` of one row by the rules of `columns` to shape (1, column_count), with hashed categories."""
    return np.array([[convert_cell_to_number(column.parse(cells.get(column.name))) for column in columns]])


def compute_row_digests(numbers: Float64Array) -> list[str]:
    """Compute a 12-character hexadecimal digest of each row of `numbers`, shape (row_count, column_count)."""
    # NaN and zero have several bit patterns, which must give the same digest.
    canonical_numbers = np.ascontiguousarray(np.where(np.isnan(numbers), np.inf, numbers + 0.0), "<f8")
    rows = canonical_numbers.view(f"V{8 * numbers.shape[1]}").ravel().tolist()
    return [blake2b(row, digest_size=6).hexdigest() for row in rows]


def hash_rows(rows: Float64Array | Float32Array) -> NDArray[np.uint64]:
    """Compute a fast non-cryptographic hash of each of `rows`, shape (row_count, column_count)."""
    hashes = np.zeros(len(rows), np.uint64)
    for column in rows.T:
        bits = column.astype(np.float64).view(np.uint64)
        hashes = (hashes ^ bits ^ (bits >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
        hashes ^= hashes >> np.uint64(29)
    return hashes
