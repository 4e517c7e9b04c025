"""The untyped rows that every reader returns, and the detection of rows that are not data."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from deltamodels.errors import Diagnostic
from deltamodels.tables.arrow_utils import Cells, build_array, is_blank, is_numeric, is_text
from deltamodels.tables.columns import Column, format_cell, normalize_key
from deltamodels.tables.options import ROW_LIMIT
from deltamodels.tables.parsers.vectorized import parse_cells

BLOCK_ROWS = 16_384
BLOCK_CELLS = 1 << 20
BLOCK_LENGTH = 1 << 21  # The characters of text per block, where Python parses it.
MAX_LISTED_ROWS = 10
TOTALS_ERROR = "the row contains totals"

_MAX_FOOTER_ROWS = 9
_TOTALS_LABEL = re.compile(r"((grand|sub) ?)?(totals?|sum|summe|gesamt|totale|totaal|average|mean):?")
_FOOTNOTE_PREFIX = re.compile(r"[#*]|```|(source|notes?|exported|generated)\b|\(?\d+ rows")


@dataclass(frozen=True, slots=True)
class Block:
    """A run of raw rows with their numbers in the file, and the messages for unusable rows by row number."""

    cells: pa.Table
    row_numbers: NDArray[np.int64]
    row_errors: dict[int, str] = field(default_factory=dict)

    def filter_rows(self, mask: NDArray[np.bool_]) -> Block:
        """Return the rows where `mask`, of shape (row_count,), is true. All `row_errors` are retained."""
        return self if mask.all() else Block(self.cells.filter(mask), self.row_numbers[mask], self.row_errors)

    def drop_invalid_rows(self) -> Block:
        """Return the rows that are not in `row_errors`."""
        return self.filter_rows(~np.isin(self.row_numbers, list(self.row_errors))) if self.row_errors else self

    def add_row_errors(self, row_errors: dict[int, str]) -> Block:
        """Return a copy that also has `row_errors`."""
        return replace(self, row_errors=self.row_errors | row_errors)


@dataclass(frozen=True, slots=True)
class RawTable:
    """An open table whose cells are not typed yet. `separator` is empty unless it is delimited text."""

    names: list[str]
    iter_blocks: Callable[[], Iterator[Block]]
    """Starts a pass over the rows in bounded memory."""
    notes: list[Diagnostic] = field(default_factory=list)
    separator: str = ""
    read_all: Callable[[Collection[str]], Iterator[Block]] | None = None
    """Starts a faster pass in unbounded memory, which may convert to floats any column that its argument omits."""
    sheets: tuple[str, ...] = ()
    """The names of a workbook's sheets or an archive's files, starting with the one that is read."""
    narrow_types: dict[str, pa.DataType] = field(default_factory=dict)
    """The type of each column that the file stores as float16 or float32."""


def batch_by_length[Row](rows: Iterable[Row], get_length: Callable[[Row], int], max_count: int) -> Iterator[list[Row]]:
    """Yield `rows` in lists that end at `max_count` rows, or once the sum of `get_length` reaches BLOCK_LENGTH."""
    batch, length = [], 0
    for row in rows:
        batch.append(row)
        length += get_length(row)
        if length >= BLOCK_LENGTH or len(batch) >= max_count:
            yield batch
            batch, length = [], 0
    if batch:
        yield batch


def concatenate_cells(arrays: Sequence[pa.ChunkedArray]) -> pa.ChunkedArray:
    """Concatenate one column's `arrays` from several blocks, whose types may differ in a format without a schema."""
    chunks = [chunk for array in arrays for chunk in array.chunks]
    data_types = {array.type for array in arrays if array.null_count < len(array)} or {arrays[0].type}
    if len(data_types) > 1:
        return pa.chunked_array([build_array([value for chunk in chunks for value in chunk.to_pylist()])])
    [data_type] = data_types
    chunks = [chunk if chunk.type == data_type else pa.nulls(len(chunk), data_type) for chunk in chunks]
    return pa.chunked_array(chunks, data_type)


def clean_blocks(blocks: Iterable[Block]) -> Iterator[Block]:
    """Drop the empty rows of `blocks`, and add row errors for repeated headers, trailing totals and footnotes."""
    previous = None  # Yielding lags by one block, since only the last can have a footer.
    for block in blocks:
        if len(block.cells):
            ROW_LIMIT.check(int(block.row_numbers[-1]) - 1)
        block = _drop_empty_rows(block)
        if len(block.cells):
            if previous is not None:
                yield previous
            previous = block.add_row_errors(_find_repeated_headers(block))
    if previous is not None:
        yield previous.add_row_errors(_find_footer_rows(previous))


def _drop_empty_rows(block: Block) -> Block:
    empty_indices = np.flatnonzero(is_blank(block.cells.column(0)))
    for cells in block.cells.columns[1:]:
        if len(empty_indices):
            empty_indices = empty_indices[is_blank(cells.take(empty_indices))]
    if not len(empty_indices):
        return block
    has_error = np.isin(block.row_numbers, list(block.row_errors))
    return block.filter_rows(has_error | ~np.isin(np.arange(len(block.cells)), empty_indices))


def _find_repeated_headers(block: Block) -> dict[int, str]:
    """Find the headers that concatenating files leaves among the rows."""
    names, last_column = block.cells.column_names, block.cells.columns[-1]
    if not is_text(last_column) or len(names) < 2:
        return {}
    indices = pc.indices_nonzero(pc.equal(last_column, names[-1])).to_numpy()
    rows = block.cells.take(indices).to_pylist() if len(indices) else []
    return {
        int(block.row_numbers[index]): "the row repeats the header"
        for index, row in zip(indices, rows, strict=True)
        if all(not cell or normalize_key(format_cell(cell)) == normalize_key(name) for name, cell in row.items())
    }


def _find_footer_rows(block: Block) -> dict[int, str]:
    row_errors, column_count = {}, block.cells.num_columns
    for index in reversed(range(1, len(block.cells))[-_MAX_FOOTER_ROWS:]):
        cells = [column[index].as_py() for column in block.cells.columns]
        keys = [key for cell in cells if cell is not None and (key := normalize_key(format_cell(cell)))]
        if not keys:
            break
        row_number = int(block.row_numbers[index])
        is_detached_sentence = row_number - block.row_numbers[index - 1] > 1 and column_count > 2 and " " in keys[0]
        if _TOTALS_LABEL.fullmatch(keys[0]) and (len(keys) < column_count or _ends_with_column_sum(block, index)):
            row_errors[row_number] = TOTALS_ERROR
        elif len(keys) == 1 < column_count and (_FOOTNOTE_PREFIX.match(keys[0]) or is_detached_sentence):
            row_errors[row_number] = "the row is a footnote"
        else:
            break
    return row_errors


def _ends_with_column_sum(block: Block, row_index: int) -> bool:
    """Return whether the row's last cell sums the cells above it. A label is not enough: Total is also a brand."""
    cells = block.cells.columns[-1]
    column = Column("", "number", decimal="," if "," in str(cells[row_index]) else ".")
    values = parse_cells(column, cells[: row_index + 1][-1000:]).values
    return bool(values[-1] > 0 and values[-1] >= 0.99 * np.nansum(values[:-1]))


def has_totals_row(columns: Sequence[Cells]) -> bool:
    """Return whether the last row of the cleaned `columns` sums the other rows, whatever its label."""
    filled = [cells for cells in columns if cells[-1].is_valid]
    numeric = list(filter(is_numeric, filled))
    sum_count = sum(map(_is_last_cell_sum, numeric))
    has_only_sums_and_label = 0 < sum_count == len(numeric) >= len(filled) - 1
    return sum_count >= max(2, len(numeric) / 2) or (has_only_sums_and_label and len(filled) < len(columns))


def _is_last_cell_sum(cells: Cells) -> bool:
    last_value, others = cells[-1].as_py(), cells[:-1]
    if last_value <= 0 or last_value < (pc.sum(others[:1000]).as_py() or 0) * 0.999:  # avoids summing every row
        return False
    is_sum = math.isclose(pc.sum(others).as_py() or 0, last_value, rel_tol=1e-6)
    return is_sum and pc.sum(pc.greater(others, 0)).as_py() >= 4 and pc.min(cells).as_py() >= 0


def format_row_numbers(row_numbers: Sequence[int] | NDArray[np.int64]) -> str:
    """Format `row_numbers` like "rows 3, 4", truncated to `MAX_LISTED_ROWS`."""
    noun = "rows" if len(row_numbers) > 1 else "row"
    suffix = f" and {len(row_numbers) - MAX_LISTED_ROWS:,} more" if len(row_numbers) > MAX_LISTED_ROWS else ""
    return f"{noun} {', '.join(map(str, row_numbers[:MAX_LISTED_ROWS]))}{suffix}"
