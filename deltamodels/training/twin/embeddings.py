"""Piecewise-linear embeddings: `twin` interpolates each input in its column's range of entries of a learned table.

A column's first entry is for a missing value. Then come a number's knots, or a label's categories between an entry for
unseen and one for rare categories. Entries form equal blocks, each a learned combination of fixed basis functions.
"""

from math import ceil
from typing import Any, NamedTuple

import numpy as np

from deltamodels._typing import Float32Array, Float64Array, IndexArray
from deltamodels.methods.twin import MISSING_INPUT
from deltamodels.training.tensorflow_backend import tf

BLOCK_SIZE, SMALL_BLOCK_SIZE = 64, 16
MAX_FULL_BLOCK_COLUMNS = 100  # A step costs columns × block_size², and wider tables rarely have rows for more knots.
RESERVED_ENTRIES = 3  # Per column: one for a missing value, and one at each end of the knots or categories.
UNIFORM_KNOT_FRACTION = 14 / 64  # The fraction of a block for evenly spaced knots. The other knots are quantiles.
EXTRAPOLATION_MARGIN = 0.3  # A number's trend continues for this fraction of its range past each end, then is flat.
DEFAULT_LABEL_ENTRIES, MAX_LABEL_ENTRIES = 1024, 4096
MAX_TAIL_FRACTION = 0.05  # A label gets MAX_LABEL_ENTRIES if the default would omit more than this fraction of rows.
MIN_ROWS_PER_CATEGORY = 3  # Applies only if a column's categories do not fit in one full block.
METRIC_WIDTH = 4  # Fixed features per column, from which metric learning builds the retrieval space.
FIXED_POINT_SCALE = 4096  # Table indices and points are fixed-point sums. These are exact, so batching changes no tie.
MAX_CHUNK_ROWS, MAX_CHUNK_CELLS = 4096, 1 << 18
TREND, STEP, CATEGORY = range(3)  # The kinds of basis function.


class _ColumnLayout(NamedTuple):
    knots: Float64Array  # A label has one long segment, on which its position is the category's code.
    spans: Float64Array  # The number of entries that each segment between two knots spans.
    basis: Float64Array
    basis_kinds: IndexArray
    metric_features: Float64Array


class EmbeddingLayout(NamedTuple):
    """The fixed part of the embeddings. Columns and blocks are padded, so that tables share compiled programs."""

    column_count: int  # Without the padding.
    segments: Float32Array  # (3, columns, segments): each linear segment's first input, slope, and span in entries.
    offsets: Any  # (padded_columns,): the first entry of each column.
    block_columns: Any  # (blocks,): the column of each block.
    basis: Float32Array  # (blocks, block_size, functions), with as many functions as entries in a block.
    basis_kinds: IndexArray  # (blocks, functions)
    metric_features: Float32Array  # (entries, METRIC_WIDTH)

    def compute_indices(self, inputs: Any) -> Any:
        """Map the tensor `inputs` (rows, columns) to fractional indices into each column's entries."""
        starts, slopes, spans = self.segments
        advances = tf.nn.relu((inputs[:, :, None] - starts) * (slopes * FIXED_POINT_SCALE))
        return tf.reduce_sum(tf.floor(tf.minimum(advances, spans * FIXED_POINT_SCALE)), 2) / FIXED_POINT_SCALE

    def compute_padded_indices(self, inputs: Float32Array) -> Float32Array:
        """Apply `compute_indices` to the array `inputs`, and pad the result to (rows, padded_columns)."""
        indices = np.concatenate([self.compute_indices(chunk) for chunk in split_chunks(inputs)])
        return np.pad(indices, ((0, 0), (0, len(self.offsets) - self.column_count)))


def split_chunks(rows: Float32Array) -> list[Float32Array]:
    """Split `rows` along the first axis, to bound the memory of intermediate results."""
    return np.array_split(rows, ceil(len(rows) / min(MAX_CHUNK_ROWS, 1 + MAX_CHUNK_CELLS // rows.shape[1])))


def interpolate_table(table: Any, offsets: Any, indices: Any) -> Any:
    """Interpolate `table` (entries, width) at `offsets` + `indices` (rows, columns), giving (rows, columns, width)."""
    integer_parts = tf.floor(indices)
    entries = tf.cast(integer_parts, tf.int32) + offsets
    increments = tf.concat([table[1:], table[:1]], 0) - table
    return tf.gather(table, entries) + tf.expand_dims(indices - integer_parts, -1) * tf.gather(increments, entries)


def build_layout(inputs: Float32Array, is_label: list[bool], rng: np.random.Generator) -> EmbeddingLayout:
    """Choose the knots and basis functions of each column of `inputs` (rows, columns), categorical if `is_label`."""
    block_size = BLOCK_SIZE if len(is_label) <= MAX_FULL_BLOCK_COLUMNS else SMALL_BLOCK_SIZE
    columns = []
    for index, is_categorical in enumerate(is_label):
        cells = inputs[:, index].astype(float)
        if is_categorical:
            columns.append(_build_label_layout(cells, block_size, rng))
        else:
            columns.append(_build_number_layout(cells, block_size))
    empty_column = _build_number_layout(np.empty(0), block_size)
    padded_columns = columns + [empty_column] * _compute_padding(len(columns))
    block_counts = np.array([len(column.basis) for column in padded_columns])
    block_padding = _compute_padding(int(block_counts.sum()))
    padded_blocks = padded_columns + [empty_column] * block_padding

    segments = np.zeros((3, len(columns), 1 + max(len(column.spans) for column in columns)), np.float32)
    starts, slopes, spans = segments
    starts[:, -1], slopes[:, -1], spans[:, -1] = MISSING_INPUT, 1, 1  # Every non-missing value skips the first entry.
    for index, column in enumerate(columns):
        count = len(column.spans)
        starts[index, :count], spans[index, :count] = column.knots[:-1], column.spans
        slopes[index, :count] = np.minimum(column.spans / np.diff(column.knots), 1e27)
    return EmbeddingLayout(
        column_count=len(columns),
        segments=segments,
        offsets=(block_size * (block_counts.cumsum() - block_counts)).astype(np.int32),
        block_columns=np.pad(np.arange(len(padded_columns), dtype=np.int32).repeat(block_counts), (0, block_padding)),
        basis=np.concatenate([column.basis for column in padded_blocks], dtype=np.float32),
        basis_kinds=np.concatenate([column.basis_kinds for column in padded_blocks]),
        metric_features=np.concatenate([column.metric_features for column in padded_blocks], dtype=np.float32),
    )


def _compute_padding(count: int) -> int:
    """Return what must be added to `count` to reach the next of 8, 12, 16, 24, 32, 48 and so on."""
    multiple = max(4, 1 << max(0, (count - 1).bit_length() - 2))
    return max(8 - count, -count % multiple)


def _build_number_layout(cells: Float64Array, block_size: int) -> _ColumnLayout:
    """Build a basis of two trends, in value and in rank, and a step between adjacent knots, scaled as a random walk."""
    values = np.sort(cells[cells != MISSING_INPUT])
    knots = _select_knots(values, block_size)
    basis, metric_features = np.zeros((block_size, block_size)), np.zeros((block_size, METRIC_WIDTH))
    if len(knots) > 2:
        z_scores = (knots - values.mean()) / values.std()
        ranks = (values.searchsorted(knots) + values.searchsorted(knots, "right")) / (2 * len(values))
        ranks = 0.75 * ranks + 0.25 * np.clip((knots - values[0]) / np.ptp(values), 0, 1)
        steps = np.tri(len(knots), len(knots) - 1, -1) * np.sqrt(6 * np.diff(ranks))
        functions = np.column_stack([0.7 * z_scores / np.hypot(1, z_scores / 4), 2.4 * ranks, steps[:, 1:-1]])
        counts = np.bincount(np.rint(np.interp(values, knots, range(len(knots)))).astype(int), minlength=len(knots))
        basis[1 : len(knots) + 1, : functions.shape[1]] = functions - counts @ functions / len(values)
        metric_features[:, :2] = basis[:, :2]
    if 0 < len(values) < len(cells):
        basis[0, -1] = metric_features[0, 2] = 1  # The missing-value indicator.
    kinds = np.array([[TREND, TREND, *[STEP] * (block_size - 3), CATEGORY]])
    return _ColumnLayout(knots, np.ones(len(knots) - 1), basis[None], kinds, metric_features)


def _select_knots(sorted_values: Float64Array, block_size: int) -> Float64Array:
    knots = np.unique(sorted_values)
    if len(knots) < 2:
        return np.array([0.0, 1.0])
    low, high, max_count = knots[0], knots[-1], block_size - RESERVED_ENTRIES
    if len(knots) > max_count:
        uniform_count = int(UNIFORM_KNOT_FRACTION * block_size)
        quantiles = np.quantile(sorted_values, np.linspace(0, 1, max_count - uniform_count), method="nearest")
        knots = np.r_[quantiles, np.linspace(low, high, uniform_count + 2)[1:-1]]
    margin = EXTRAPOLATION_MARGIN * (high - low)
    return np.unique(np.r_[low - margin, knots, high + margin].astype(np.float32)).astype(float)


def _build_label_layout(cells: Float64Array, block_size: int, rng: np.random.Generator) -> _ColumnLayout:
    """Build a centered one-hot basis, so unseen and rare categories embed as the mean. Code 0 is the most frequent."""
    is_missing = cells == MISSING_INPUT
    counts = np.bincount(cells[~is_missing].astype(int))
    if len(counts) > BLOCK_SIZE - RESERVED_ENTRIES:
        counts = counts[counts >= MIN_ROWS_PER_CATEGORY]
        has_long_tail = counts[DEFAULT_LABEL_ENTRIES - RESERVED_ENTRIES :].sum() > MAX_TAIL_FRACTION * len(cells)
        counts = counts[: (MAX_LABEL_ENTRIES if has_long_tail else DEFAULT_LABEL_ENTRIES) - RESERVED_ENTRIES]
    block_count = ceil((len(counts) + RESERVED_ENTRIES) / block_size)
    entry_counts = np.pad(np.r_[is_missing.sum(), 0, counts], (0, block_count * block_size - len(counts) - 2))
    entry_counts = entry_counts.reshape(block_count, block_size, 1)
    basis = (entry_counts > 0) * (np.eye(block_size) - entry_counts.transpose(0, 2, 1) / len(cells))

    # The most frequent categories are equidistant, and random unit vectors make the others nearly so.
    vectors = np.r_[np.eye(METRIC_WIDTH), rng.normal(size=(entry_counts.size - METRIC_WIDTH, METRIC_WIDTH))]
    vectors = np.roll(vectors / np.linalg.norm(vectors, axis=1, keepdims=True), 2, axis=0)
    metric_features = vectors * (entry_counts.reshape(-1, 1) > 0)
    kinds = np.full((block_count, block_size), CATEGORY)
    span = len(counts) + 1.0
    return _ColumnLayout(np.array([-1, span - 1]), np.array([span]), basis, kinds, metric_features)
