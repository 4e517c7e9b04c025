"""The ensemble members of g, and their assembly with the retrieval space into the one function that is exported."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from deltamodels._typing import Float32Array, IndexArray
from deltamodels.methods.twin import MISSING_INPUT, POINT_UNIT
from deltamodels.training.tensorflow_backend import TensorFunction, tf
from deltamodels.training.twin.embeddings import FIXED_POINT_SCALE, EmbeddingLayout, interpolate_table, split_chunks

UNSEEN_DISTANCE = 8.0  # For a query with an unseen category, cases of that category then outweigh all other cases.
UNSEEN_SLOPE = 0.25  # Among those cases, a similar g counts most, since g's error on a category tends to grow with g.
MAX_SINGLETON_FRACTION = 0.02  # If more rows have a unique category, unseen ones are expected and move no point.


class Member(NamedTuple):
    """The weights of one ensemble member: an embedding table, then an MLP with a linear skip connection."""

    table: Any  # (entries, width)
    skip: Any  # (columns × width, 1)
    kernels: list[Any]  # (fan_in, fan_out) for each layer.
    biases: list[Any]  # (1, fan_out) for each layer.


class Architecture(NamedTuple):
    """The `width` of each column's embedding, and the sizes of the `hidden` layers."""

    width: int
    hidden: tuple[int, ...]

    def get_kernel_shapes(self, column_count: int) -> list[tuple[int, int]]:
        """Return (fan_in, fan_out) of each layer, for `column_count` inputs."""
        return list(pairwise([column_count * self.width, *self.hidden, 1]))


def build_table(basis: Any, coefficients: Any, gates: Any, block_columns: Any) -> Any:
    """Combine `basis`, `coefficients` (blocks, functions, width) and per-column `gates` into (entries, width)."""
    blocks = tf.matmul(basis, coefficients) * tf.gather(gates, block_columns)[:, None, None]
    return tf.reshape(blocks, [-1, coefficients.shape[2]])


def apply_member(member: Member, offsets: Any, indices: Any) -> Any:
    """Map table `indices` (rows, padded_columns) to the outputs of `member`, shape (rows,)."""
    return _apply_mlp(member, _embed_rows(member.table, offsets, indices))[:, 0]


def predict_mean(members: Sequence[Member], layout: EmbeddingLayout, indices: Float32Array) -> Float32Array:
    """Return the mean output of `members` at table `indices`, shape (rows,)."""
    chunks = split_chunks(indices)
    outputs = [np.concatenate([apply_member(member, layout.offsets, chunk) for chunk in chunks]) for member in members]
    return np.asarray(np.mean(outputs, axis=0))


def compute_importances(member: Member, layout: EmbeddingLayout, indices: Float32Array) -> Float32Array:
    """Return the RMS of gradient × embedding, (padded_columns,): the first-order effect of averaging out a column."""
    embeddings = _embed_rows(member.table, layout.offsets, indices)
    with tf.GradientTape() as tape:
        tape.watch(embeddings)
        outputs = _apply_mlp(member, embeddings)
    attributions = (tape.gradient(outputs, embeddings) * embeddings).numpy().reshape(*indices.shape, -1).sum(2)
    return np.asarray(np.sqrt(np.mean(attributions**2, axis=0)))


def _embed_rows(table: Any, offsets: Any, indices: Any) -> Any:
    return tf.reshape(interpolate_table(table, offsets, indices), [-1, offsets.shape[0] * table.shape[1]])


def _apply_mlp(member: Member, embeddings: Any) -> Any:
    """Map `embeddings` (rows, columns × width) to (rows, 1). Stacked members add a leading axis to both."""
    activations = embeddings
    for kernel, bias in zip(member.kernels[:-1], member.biases[:-1], strict=True):
        activations = tf.matmul(activations, kernel) + bias
        activations *= tf.sigmoid(activations)
    return tf.matmul(activations, member.kernels[-1]) + member.biases[-1] + tf.matmul(embeddings, member.skip)


def assemble_network(
    layout: EmbeddingLayout, ensembles: Sequence[tuple[float, list[Member]]], points: Float32Array, unseen: Float32Array
) -> TensorFunction:
    """Build the function from inputs (rows, columns) to g and the retrieval point, (rows, 1 + dimensions).

    `ensembles` holds (weight in g, members), each run as one batch. `points` (entries, dimensions) is the table from
    metric learning, and `unseen` comes from `build_unseen_axis`.
    """
    column_count = layout.column_count
    tables = [np.concatenate([member.table for member in members], axis=1) for _, members in ensembles]
    stacks = [_stack_members(members, column_count) for _, members in ensembles]
    member_weights = np.array([weight / len(members) for weight, members in ensembles for _ in members], np.float32)
    output_weights = member_weights.repeat(2)[:, None] / 2  # A stacked member has its output twice.
    joint_table = np.concatenate([points * FIXED_POINT_SCALE, *tables], axis=1)

    def apply_network(inputs: Any) -> Any:
        entries = interpolate_table(joint_table, layout.offsets[:column_count], layout.compute_indices(inputs))
        coordinates, *embeddings = tf.split(entries, [table.shape[1] for table in (points, *tables)], axis=2)
        member_outputs = []
        for stack, batch in zip(stacks, embeddings, strict=True):
            # From (rows, columns, members × width) to (members, rows, columns × width).
            member_count, input_size, _ = stack.skip.shape
            batch = tf.reshape(batch, [-1, column_count, member_count, input_size // column_count])
            batch = tf.reshape(tf.transpose(batch, [2, 0, 1, 3]), [member_count, -1, input_size])
            member_outputs.append(_apply_mlp(stack, batch))
        outputs_by_row = tf.reshape(tf.transpose(tf.concat(member_outputs, 0), [1, 0, 2]), [-1, len(output_weights)])
        g = tf.matmul(outputs_by_row, output_weights)
        outputs = [g, tf.reduce_sum(tf.floor(coordinates), 1) / (FIXED_POINT_SCALE * POINT_UNIT)]
        if unseen.any():
            unseen_hashes = tf.minimum(inputs, 0) * tf.cast(inputs > MISSING_INPUT, tf.float32)
            displacement = tf.matmul(unseen_hashes, unseen / POINT_UNIT)
            outputs += [displacement, displacement * g * UNSEEN_SLOPE]
        return tf.concat(outputs, 1)

    return apply_network


def _stack_members(members: list[Member], column_count: int) -> Member:
    stack: Member = tf.nest.map_structure(lambda *arrays: np.stack(arrays), *members)
    size = column_count * stack.table.shape[2]  # Drops the padded columns.
    first, *middle, last = stack.kernels
    # Duplicate the output, because ONNX Runtime's rounding of a single-column product depends on the batch.
    return stack._replace(skip=stack.skip[:, :size].repeat(2, 2), kernels=[first[:, :size], *middle, last.repeat(2, 2)])


def build_unseen_axis(inputs: Float32Array, is_label: list[bool]) -> Float32Array:
    """Return how far an unseen category in each column of `inputs` moves a point on an extra axis, (columns, 1)."""
    axis = np.zeros((len(is_label), 1), np.float32)
    for column in np.flatnonzero(is_label):
        singleton_count = np.sum(np.unique(inputs[:, column], return_counts=True)[1] == 1)
        axis[column] = UNSEEN_DISTANCE if singleton_count <= MAX_SINGLETON_FRACTION * len(inputs) else 0
    return axis


def add_input_selection(network: TensorFunction, columns: IndexArray) -> TensorFunction:
    """Wrap `network` so that it receives only the input `columns`."""
    return lambda inputs: network(tf.gather(inputs, columns, axis=1))
