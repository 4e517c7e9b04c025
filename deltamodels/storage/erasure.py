"""In-place erasure of forgotten cases from a bundle whose files other processes have memory-mapped.

The manifest gets the new checksums and the revision first, so recovery from a crash just repeats the same writes.
A case is removed from the indexes, then flagged as erased, and only then overwritten. A prediction that finds none of
its sources flagged when it finishes has therefore read them intact.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack

import numpy as np

from deltamodels.storage.bundle import CELLS_FILE, DERIVED_FILE, ID_FIELD, Bundle
from deltamodels.storage.filesystem import Patch, update_block_checksum
from deltamodels.storage.manifest import write_manifest
from deltamodels.storage.outlier_migration import list_outlier_ids

ERASED_COORDINATE = 1e15  # Infinity would put NaN into a search.
CASE_FILL_VALUES = {"parsed": ERASED_COORDINATE, "values": 0, "described": 0}
SPACE_FILL_VALUES = {"points": ERASED_COORDINATE, "by_column": ERASED_COORDINATE, "copies": 0, "states": 0}
_sync_data = getattr(os, "fdatasync", os.fsync)  # No length changes, so metadata need not sync. macOS has only fsync.


def erase_cases(bundle: Bundle, case_ids: Sequence[str], revision: int) -> None:
    """Erase from `bundle` the `case_ids` that were forgotten at `revision`. Calls must be in order of revision."""
    manifest = bundle.manifest
    positions = sorted({position for position in map(bundle.cases.find_position, case_ids) if position is not None})
    if not positions or revision <= manifest.revision:
        return
    patches = [*_iter_removal_patches(bundle, positions), *_iter_content_patches(bundle, positions)]
    file_names = {patch.file for patch in patches}
    if manifest.erased < revision:
        checksums = dict(manifest.files)
        for name in file_names:
            file_patches = (patch for patch in patches if patch.file == name)
            checksums[name] = update_block_checksum(bundle.directory / name, checksums[name], file_patches)
        changes = {"files": checksums, "erased": revision, "outliers": list_outlier_ids(bundle)}
        write_manifest(bundle.directory, manifest.model_copy(update=changes))
    with ExitStack() as stack:
        files = {name: stack.enter_context((bundle.directory / name).open("r+b", buffering=0)) for name in file_names}
        for name, offset, content in patches:
            os.pwrite(files[name].fileno(), content, offset)
        for file in files.values():
            _sync_data(file.fileno())


def _iter_removal_patches(bundle: Bundle, positions: list[int]) -> Iterator[Patch]:
    for space in bundle.space_names:
        if bundle.has_array(f"{space}.clusters"):
            from deltamodels.retrieval.ivf import InvertedFile

            for offset, content in InvertedFile(bundle.load_array(f"{space}.clusters")).get_erasure_patches(positions):
                yield _build_array_patch(bundle, f"{space}.clusters", offset, content)
        else:
            yield from _iter_row_patches(bundle, f"{space}.half_norms", positions, np.inf)
    yield from _iter_row_patches(bundle, "gone", positions, True)


def _iter_content_patches(bundle: Bundle, positions: list[int]) -> Iterator[Patch]:
    for name, fill_value in CASE_FILL_VALUES.items():
        yield from _iter_row_patches(bundle, name, positions, fill_value)
    for space in bundle.space_names:
        for suffix, fill_value in SPACE_FILL_VALUES.items():
            if bundle.has_array(f"{space}.{suffix}"):
                yield from _iter_row_patches(bundle, f"{space}.{suffix}", positions, fill_value)
    for position in positions:
        start, end = bundle.cases.visible_json.offsets[position : position + 2].tolist()
        yield _build_array_patch(bundle, "shown.letters", start, b"{}".ljust(end - start))
        yield from _iter_cell_patches(bundle, position)


def _iter_row_patches(bundle: Bundle, name: str, positions: list[int], fill_value: float) -> Iterator[Patch]:
    array = bundle.load_array(name)
    element = np.array(fill_value, array.dtype).tobytes()
    for position in positions:
        row_offset = position * array.strides[0]
        if array.flags.c_contiguous:
            yield _build_array_patch(bundle, name, row_offset, element * array[position].size)
        else:
            for column_index in range(array.shape[1]):
                yield _build_array_patch(bundle, name, row_offset + column_index * array.strides[1], element)


def _build_array_patch(bundle: Bundle, name: str, offset: int, content: bytes) -> Patch:
    return Patch(DERIVED_FILE.format(name), bundle.map_array(name).offset + offset, content)


def _iter_cell_patches(bundle: Bundle, position: int) -> Iterator[Patch]:
    import pyarrow as pa

    file_buffer, cells = bundle.mapped_cells
    for column in cells.drop_columns(ID_FIELD).columns:
        (cell,) = filter(len, column.slice(position, 1).chunks)
        if pa.types.is_string(cell.type):
            start, end = np.frombuffer(cell.buffers()[1], np.int32, count=2, offset=4 * cell.offset).tolist()
        else:
            start, end = cell.offset * cell.type.byte_width, (cell.offset + 1) * cell.type.byte_width
        if end > start:
            yield Patch(CELLS_FILE, cell.buffers()[-1].address - file_buffer.address + start, bytes(end - start))
