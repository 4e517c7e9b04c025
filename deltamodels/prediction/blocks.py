"""Division of many queries into blocks of bounded memory, and the collection of row errors across blocks."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from deltamodels.errors import QueryError, RowError
from deltamodels.prediction.predictor import PredictOptions, Predictor

MAX_BLOCK_CELLS = 200_000  # Each cell can have a warning or an error, which takes about 500 bytes.
MAX_BLOCK_SOURCES = 400_000  # Each source takes about 100 bytes in a PredictionBatch and its concatenation.
MAX_BLOCK_QUERIES = 16_384


def get_nte(predictor: Predictor, options: PredictOptions) -> int:
    """Return the number of sources per query that `options` requests from `predictor`."""
    return options.nte or predictor.get_fitted_method(options.method).nte


def compute_block_size(predictor: Predictor, options: PredictOptions) -> int:
    """Return how many queries `predictor` can parse and predict at once with `options`, in about 100 MB."""
    cell_bound = MAX_BLOCK_CELLS // len(predictor.schema.features)
    return max(1, min(MAX_BLOCK_QUERIES, cell_bound, MAX_BLOCK_SOURCES // max(1, get_nte(predictor, options))))


@dataclass
class RowErrorCollector:
    """Merges the QueryError of each block into one. It raises early once it has more than `max_count` row errors."""

    max_count: int = 100_000
    row_errors: list[RowError] = field(default_factory=list)
    error_type: type[QueryError] = QueryError

    @contextmanager
    def collect_errors(self, start: int, is_last: bool) -> Iterator[None]:
        """Catch the QueryError of the block whose first query has index `start`. If `is_last`, raise all errors."""
        try:
            yield
        except QueryError as error:
            self.error_type = type(error)
            self.row_errors += [replace(row_error, query=start + row_error.query) for row_error in error.row_errors]
        if self.row_errors and is_last:
            raise self.error_type(self.row_errors)
        if len(self.row_errors) > self.max_count:
            merged_error = self.error_type(self.row_errors)
            merged_error.args = (f"{merged_error} Later rows were not checked.",)
            raise merged_error
