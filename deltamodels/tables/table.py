"""`Table`: a file or DataFrame that has been read into typed columns."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from deltamodels.errors import Diagnostic, TableError, get_codes
from deltamodels.tables.arrow_utils import Cells, get_chunks, map_columns, to_numpy, try_cast
from deltamodels.tables.columns import Column, resolve_name
from deltamodels.tables.parsers.vectorized import ParsedColumn, parse_cells

if TYPE_CHECKING:
    import pandas as pd

KINDS_ATTRIBUTE = "deltamodels_kinds"  # The key in `DataFrame.attrs` for the kinds, which dtypes cannot express.


@dataclass(frozen=True, slots=True, eq=False)
class Table:
    """Typed columns and their cleaned cells."""

    columns: tuple[Column, ...]
    cells: pa.Table
    """Null where missing or invalid. Numbers are float64; other kinds are trimmed text, or a typed file's booleans."""
    row_numbers: NDArray[np.int64]
    """Each row's number in the file, as a spreadsheet shows it."""
    digest: str = ""
    """The file's SHA-256, or empty for a DataFrame."""
    notes: tuple[Diagnostic, ...] = ()
    """What was skipped or assumed. No note contains a value of a hidden column."""
    sheets: tuple[str, ...] = ()
    """The names of a workbook's sheets or an archive's files, starting with the one that was read."""
    narrow_types: dict[str, pa.DataType] = field(default_factory=dict)
    """The type of each column that the file stores as float16 or float32."""

    def __len__(self) -> int:
        return len(self.row_numbers)

    @property
    def target(self) -> Column:
        """The column whose role is "target"."""
        for column in self.columns:
            if column.role == "target":
                return column
        raise TableError("The table was read without a target.", code="missing_target")

    def get_column(self, name: str) -> Column:
        """Return the column that matches `name`, or raise TableError."""
        names = [column.name for column in self.columns]
        return self.columns[names.index(resolve_name(name, names))]

    def parse_column(self, name: str) -> ParsedColumn:
        """Parse the cells of the column that matches `name`."""
        column = self.get_column(name)
        return parse_cells(column, self.cells[column.name])

    def take(self, indices: ArrayLike) -> Table:
        """Return the rows at `indices`, which may also be a boolean mask of shape (row_count,)."""
        indices = np.asarray(indices)
        indices = np.flatnonzero(indices) if indices.dtype == bool else indices.astype(np.int64)
        return replace(self, cells=self.cells.take(indices), row_numbers=self.row_numbers[indices])

    def to_frame(self) -> pd.DataFrame:
        """Convert the columns that are not ignored to a typed DataFrame. Labels and times of day are strings."""
        import pandas as pd

        columns = [column for column in self.columns if column.role != "ignored"]
        arrays = map_columns(self._convert_column, columns, len(self))
        frame = pd.DataFrame({column.name: array for column, array in zip(columns, arrays, strict=True)}, copy=False)
        frame.attrs[KINDS_ATTRIBUTE] = {column.name: column.kind for column in columns}
        frame.attrs.update(notes=list(map(str, self.notes)), note_codes=get_codes(self.notes))
        return frame

    def _convert_column(self, column: Column) -> Any:
        cells = self.cells[column.name]
        if column.is_label or column.kind == "time":
            return cells.to_pandas()
        if column.kind == "number":
            return _convert_to_integers_if_exact(cells)
        if column.kind == "date" and (timestamps := try_cast(cells, pa.timestamp("us"))):
            return to_numpy(timestamps)
        values = self.parse_column(column.name).values
        if column.kind == "boolean":
            return pa.array(values == 1, mask=np.isnan(values)).to_numpy(zero_copy_only=False, writable=True)
        # Round to milliseconds: days in float64 resolve only about a microsecond, so finer digits are noise.
        scale, dtype = (86_400e3, "datetime64[us]") if column.kind == "date" else (60e3, "timedelta64[us]")
        microseconds = np.clip(np.rint(np.nan_to_num(values) * scale), -9e15, 9e15).astype(np.int64) * 1000
        return np.where(np.isnan(values), np.array("NaT", dtype), microseconds.view(dtype))


def _convert_to_integers_if_exact(cells: Cells) -> NDArray[Any]:
    chunks = [chunk.to_numpy(zero_copy_only=False) for chunk in get_chunks(cells)] or [np.empty(0)]
    is_exact = all((chunk == np.trunc(chunk)).all() and np.abs(chunk).max(initial=0) <= 2**53 for chunk in chunks)
    return np.concatenate(chunks, dtype=np.int64 if is_exact else np.float64, casting="unsafe")
