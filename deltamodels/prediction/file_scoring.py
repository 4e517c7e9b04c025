"""Scores a file as a stream in row order. An invalid row gets an error, and the other rows are still predicted."""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa

from deltamodels._runtime import single_blas_thread
from deltamodels.errors import Diagnostic, InputError, get_codes
from deltamodels.prediction.blocks import compute_block_size
from deltamodels.prediction.predictor import PredictOptions, Predictor, VersionPin, compute_intervals
from deltamodels.tables.columns import normalize_key
from deltamodels.tables.csv_writer import iter_csv_chunks
from deltamodels.tables.loading import ROW_ERROR_COLUMN, stream_cells
from deltamodels.tables.options import FileOptions


class ScoreOptions(VersionPin, FileOptions, PredictOptions):
    """The options for reading a file and predicting its rows."""


@dataclass
class FileScorer:
    """Scores one file. The counts are final once `stream_csv` is exhausted."""

    predictor: Predictor
    options: ScoreOptions
    version_info: Mapping[str, int] = field(default_factory=dict)  # Written as model_version and model_revision.
    limit_memory: bool = False  # Whether a large file that cannot be streamed raises LimitError.
    row_count: int = 0
    failed_count: int = 0
    known_count: int = 0  # The rows that match a case by id or in all visible features.
    notes: list[Diagnostic] = field(default_factory=list)  # On the file as a whole. They are warnings of its first row.

    def stream_csv(self, path: Path) -> Generator[bytes]:
        """Yield CSV chunks of the scored file at `path`. An error in the file as a whole precedes the first chunk."""
        block_size = compute_block_size(self.predictor, self.options)
        columns = self.predictor.schema.columns
        batches = stream_cells(
            path, self.options, columns, report_note=self.notes.append, limit_memory=self.limit_memory
        )
        return iter_csv_chunks(
            self._score_chunk(rows.slice(start, block_size))
            for rows in batches
            for start in range(0, max(1, len(rows)), block_size)
        )

    def _score_chunk(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        cells, cases = rows.drop_columns([ROW_ERROR_COLUMN]), self.predictor.cases
        try:
            queries = self.predictor.query_parser.parse_table(cells)
        except InputError as error:  # A column may be missing because the wrong sheet or header row was read.
            raise type(error)(" ".join([str(error), *self.notes]), code=error.code) from None
        with single_blas_thread:
            batch = self.predictor.predict_batch(queries, self.options, strict=False)
        lower, upper = compute_intervals(self.predictor, queries, batch, self.options)

        errors: dict[int, list[Diagnostic]] = {}
        for row_error in queries.row_errors:
            errors.setdefault(row_error.query, []).append(Diagnostic(row_error.cause, row_error.code))
        for row_index, cause in enumerate(rows[ROW_ERROR_COLUMN].to_pylist()):
            if cause:  # The cells of a malformed row are unreliable, so their errors are replaced.
                errors[row_index] = [Diagnostic(cause, code="malformed_row")]
        is_failed = np.isin(np.arange(len(rows)), list(errors))
        is_known = cases.contains_rows(self.predictor.schema.mask_hidden(queries.parsed))
        is_known[[index for index, case_id in queries.ids.items() if cases.find_duplicate_positions(case_id)]] = True
        is_first_chunk = not self.row_count
        self.row_count += len(rows)
        self.failed_count += len(errors)
        self.known_count += int((is_known & ~is_failed).sum())

        warnings = {index: diagnostics for index, diagnostics in queries.warnings.items() if index not in errors}
        if is_first_chunk and len(rows):
            warnings[0] = [*self.notes, *warnings.get(0, ())]
        warning_messages, warning_codes = _format_diagnostics(warnings, len(rows))
        error_messages, error_codes = _format_diagnostics(errors, len(rows))
        outputs = {
            "prediction": pa.array(batch.values, mask=is_failed),
            "lower": pa.array(lower, mask=is_failed | np.isnan(lower)),
            "upper": pa.array(upper, mask=is_failed | np.isnan(upper)),
            "warnings": warning_messages,
            "error": error_messages,
            **{f"model_{name}": pa.repeat(number, len(rows)) for name, number in self.version_info.items()},
            "warning_codes": warning_codes,
            "error_codes": error_codes,
        }
        # A previously scored file already has these columns, which a reader could mistake for the new ones.
        input_names = [f"{name} (input)" if normalize_key(name) in outputs else name for name in cells.column_names]
        return pa.RecordBatch.from_arrays([*cells.columns, *outputs.values()], [*input_names, *outputs])


def _format_diagnostics(by_row: Mapping[int, Sequence[Diagnostic]], row_count: int) -> tuple[pa.Array, pa.Array]:
    """Return a column of the messages and a column of the codes in `by_row`, each joined by spaces."""
    messages, codes = [""] * row_count, [""] * row_count
    for row_index, diagnostics in by_row.items():
        messages[row_index], codes[row_index] = " ".join(diagnostics), " ".join(get_codes(diagnostics))
    return pa.array(messages, pa.string()), pa.array(codes, pa.string())
