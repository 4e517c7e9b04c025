"""A bundle: the files of one model version.

manifest.json    options, scores and the checksums of the other files
schema.json      each column's kind, role and parse rule; ranges, scales and categories
METHOD.onnx      one network per method
METHOD.npz       the calibration of its intervals, if rows could be held out
cases.arrow      each case's id and cells, in the user's spelling
derived/*.npy    parsed cases, their JSON and the k-NN indexes: computed from the rest, memory-mapped by all workers
"""

import mmap
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple, Self, cast
from weakref import finalize

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter

from deltamodels._typing import BoolArray, Float32Array
from deltamodels.cases.case_base import CaseBase, StringArray, build_cases
from deltamodels.cases.ranges import RangeIndex
from deltamodels.cases.records import Cells, to_portable_cells
from deltamodels.errors import CorruptDataError, quote_value
from deltamodels.methods import KNN, METHODS
from deltamodels.methods.onnx_network import OnnxNetwork
from deltamodels.prediction.adaptation import (
    FittedMethod,
    RetrievalSpace,
    build_lazy_points,
    build_space,
    get_space_methods,
)
from deltamodels.prediction.intervals import Calibration, TemporalCalibration
from deltamodels.prediction.predictor import Predictor
from deltamodels.preprocessing.schema import Schema
from deltamodels.retrieval.exact import ExactIndex
from deltamodels.storage.access import translate_access_errors
from deltamodels.storage.filesystem import compute_block_checksum
from deltamodels.storage.hidden_migration import add_retraining_warning, build_masked_predictor
from deltamodels.storage.manifest import MANIFEST_FILE, Manifest, read_manifest, write_manifest

if TYPE_CHECKING:
    import pyarrow as pa

    from deltamodels.retrieval.ivf import ApproximateIndex
    from deltamodels.tables.table import Table

SCHEMA_FILE = "schema.json"
CELLS_FILE = "cases.arrow"
DERIVED_FILE = "derived/{}.npy"
RANGE_ARRAY = "range_index"  # A format-1 bundle gets it when a case is forgotten.
ID_FIELD = ""  # The id column of CELLS_FILE. No user's column can have this name.
CASE_ARRAYS = {"parsed": "parsed", "values": "values", "described": "metadata", "gone": "erased"}  # File: attribute.
MAX_MAPPED_TEXT_BYTES = 8 << 20  # Larger files use pread. With mmap, readahead would soon make them fully resident.
SCHEMA_ADAPTER = TypeAdapter(Schema)


class MappedArray(NamedTuple):
    """A read-only, memory-mapped `array`, whose data starts `offset` bytes into its file."""

    array: NDArray[Any]
    offset: int


class Bundle:
    """The bundle in `directory`. Files are opened on first use, and only the manifest is verified by default."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.manifest = read_manifest(directory)
        self._memmaps: dict[str, MappedArray] = {}
        if unknown_methods := self.manifest.methods.keys() - METHODS:
            message = f"method {quote_value(min(unknown_methods))} requires a later release of deltamodels"
            raise CorruptDataError(message, code="unsupported_format_version")

    @cached_property
    def schema(self) -> Schema:
        with _translate_read_errors(SCHEMA_FILE):
            return SCHEMA_ADAPTER.validate_json((self.directory / SCHEMA_FILE).read_bytes())

    @property
    def space_names(self) -> list[str]:
        return sorted({KNN.space, *(METHODS[name].space for name in self.manifest.methods)})

    @cached_property
    def cases(self) -> CaseBase:
        return CaseBase(self._load_strings("ids"), self._load_strings("shown"), *map(self.load_array, CASE_ARRAYS))

    @cached_property
    def mapped_cells(self) -> tuple[pa.Buffer, pa.Table]:
        """The memory-mapped CELLS_FILE, and a table whose columns point into it."""
        import pyarrow as pa

        with _translate_read_errors(CELLS_FILE), (self.directory / CELLS_FILE).open("rb") as file:
            buffer = pa.py_buffer(_map_file(file.fileno()))
            return buffer, pa.ipc.open_file(buffer).read_all()

    def verify_checksums(self, suffixes: str | tuple[str, ...] = "") -> None:
        """Raise CorruptDataError if a file that ends in one of `suffixes` is missing or fails its checksum."""
        for file_name, expected_checksum in self.manifest.files.items():
            if file_name.endswith(suffixes):
                with _translate_read_errors(file_name):
                    checksum = compute_block_checksum(self.directory / file_name)
                if checksum != expected_checksum:
                    raise CorruptDataError(f"{file_name} does not match its checksum", code="checksum_mismatch")

    def open_files(self) -> Self:
        """Open the schema and the case files now, so that a corrupt one raises CorruptDataError here."""
        _ = self.schema, self.cases, self.mapped_cells
        return self

    def read_case_cells(self, position: int) -> Cells:
        """Return the cells of the case at `position`, by column name."""
        (row,) = _restore_booleans(self.mapped_cells[1].slice(position, 1)).to_pylist()
        return to_portable_cells((column, row.get(column.name)) for column in self.schema.columns)

    def read_table(self) -> tuple[Table, list[str]]:
        """Return a copy of the cases that are not erased, and their ids."""
        cells = self.mapped_cells[1].take(np.arange(len(self.cases)))  # Copy before masking: erasure is concurrent.
        return _build_table(self.schema, cells.filter(self.cases.live_mask))

    def load_fitted_methods(self, *, lazy: bool = False) -> dict[str, FittedMethod]:
        """Return each method's network and calibrations, by method name.

        If `lazy`, a network loads on its first call, and there are no calibrations.
        """
        fitted_methods = {}
        for name, record in self.manifest.methods.items():
            with _translate_read_errors(f"{name}.onnx"):
                onnx = (self.directory / f"{name}.onnx").read_bytes()
            with _translate_read_errors(f"{name}.npz"):
                calibrations = (None, None) if lazy else _read_calibrations(self.directory / f"{name}.npz")
            network = _LazyNetwork(onnx) if lazy else OnnxNetwork(onnx)
            fitted_methods[name] = FittedMethod(METHODS[name], network, record.nte, *calibrations)
        return fitted_methods

    def find_temporal_features(self) -> set[int]:
        """Return the indices of the features whose last training date selects a temporal calibration."""
        self.verify_checksums(".npz")
        calibrations = [_read_calibrations(self.directory / f"{name}.npz")[1] for name in self.manifest.methods]
        return {calibration.feature_index for calibration in calibrations if calibration}

    def load_range_index(self) -> RangeIndex:
        """Return the range index of the cases. If none is stored, its first use scans them."""
        entries = np.array(self.load_array(RANGE_ARRAY)) if self.has_array(RANGE_ARRAY) else None
        return RangeIndex(self.schema, self.cases, entries)

    def attach_ranges(self, predictor: Predictor) -> Predictor:
        """Return `predictor`, which has the cases of this bundle, with their range index and ranges."""
        index = self.load_range_index()
        ranges = index.compute_ranges() if self.has_array(RANGE_ARRAY) else None
        return replace(predictor, known_ranges=ranges, range_index=index)

    def has_array(self, name: str) -> bool:
        """Return whether the bundle has the derived array `name`."""
        return DERIVED_FILE.format(name) in self.manifest.files

    def map_array(self, name: str) -> MappedArray:
        """Return the cached, read-only memory map of the derived array `name`."""
        if name not in self._memmaps:
            with _translate_read_errors(DERIVED_FILE.format(name)):
                self._memmaps[name] = _map_array_file(self.directory / DERIVED_FILE.format(name))
        return self._memmaps[name]

    def load_array(self, name: str) -> NDArray[Any]:
        """Return the derived array `name` as a plain ndarray view of its memory map."""
        return self.map_array(name).array

    def load_space(self, name: str, points: Float32Array) -> RetrievalSpace:
        """Load the space `name`. `points`, shape (case_count, dimension), serve an IVF index that stores none."""
        states = self.load_array(f"{name}.states") if self.has_array(f"{name}.states") else None
        index: ExactIndex | ApproximateIndex
        if self.has_array(f"{name}.clusters"):
            from deltamodels.retrieval import ivf

            rows = self.load_array(f"{name}.routines").tolist()
            settings = tuple(ivf.ProbeSetting(int(k), int(probe_count), radius) for k, probe_count, radius in rows)
            has_points = self.has_array(f"{name}.points")
            points = self.load_array(f"{name}.points") if has_points else points
            inverted_file = ivf.InvertedFile(self.load_array(f"{name}.clusters"))
            index = ivf.ApproximateIndex(points, inverted_file, settings, has_points or states is None)
        else:
            index = ExactIndex(*(self.load_array(f"{name}.{field.name}") for field in fields(ExactIndex)))
        return RetrievalSpace(index, index.points if states is None else states)

    def _load_strings(self, name: str) -> StringArray:
        (data, data_offset), offsets = self.map_array(f"{name}.letters"), self.load_array(f"{name}.offsets")
        if len(data) <= MAX_MAPPED_TEXT_BYTES:
            return StringArray(data, offsets)
        file_name = DERIVED_FILE.format(f"{name}.letters")
        with _translate_read_errors(file_name):
            descriptor = os.open(self.directory / file_name, os.O_RDONLY)
        strings = _FileBackedStringArray(data, offsets, descriptor, data_offset)
        finalize(strings, os.close, descriptor)
        return strings


@dataclass(frozen=True)
class _FileBackedStringArray(StringArray):
    descriptor: int
    data_offset: int

    def take(self, positions: Iterable[int]) -> list[bytes]:
        offsets, descriptor, start = self.offsets.data, self.descriptor, self.data_offset
        return [os.pread(descriptor, offsets[row + 1] - offsets[row], start + offsets[row]) for row in positions]

    def match_regex(self, pattern: str) -> BoolArray:
        data = np.frombuffer(_map_file(self.descriptor), np.uint8, offset=self.data_offset)  # Unmapped on return.
        return StringArray(data, self.offsets).match_regex(pattern)


@dataclass
class _LazyNetwork:
    onnx: bytes

    @cached_property
    def _network(self) -> OnnxNetwork:
        return OnnxNetwork(self.onnx)

    def __call__(self, inputs: Float32Array) -> Float32Array:
        return self._network(inputs)


def _map_file(descriptor: int) -> mmap.mmap:
    """Return a read-only map of the open file `descriptor`. Unlike `np.memmap`, it keeps no descriptor open."""
    return mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ, trackfd=False)


def _map_array_file(path: Path) -> MappedArray:
    with path.open("rb") as file:
        np.lib.format.read_magic(file)
        shape, is_fortran_order, dtype = np.lib.format.read_array_header_1_0(file)
        array = np.frombuffer(_map_file(file.fileno()), dtype, offset=file.tell())
        return MappedArray(array.reshape(shape, order="F" if is_fortran_order else "C"), file.tell())


def read_bundle(directory: Path, *, lazy: bool = False) -> tuple[Predictor, Manifest]:
    """Verify the bundle in `directory`, and return its predictor and manifest.

    A `lazy` predictor is only for describing the model: its networks are not loaded, nor its case arrays verified.
    """
    bundle = Bundle(directory)
    bundle.verify_checksums((".json", ".onnx", ".clusters.npy", f"{RANGE_ARRAY}.npy") if lazy else "")
    manifest, schema, cases = bundle.manifest, bundle.schema, bundle.cases
    fitted_methods = bundle.load_fitted_methods(lazy=lazy)
    refuse_beyond = float(manifest.options["refuse_beyond"])
    if schema.has_hidden_features and not schema.trained_with_masking:
        manifest = add_retraining_warning(manifest)
        if not lazy:
            return bundle.attach_ranges(build_masked_predictor(schema, cases, fitted_methods, refuse_beyond)), manifest
    spaces = {
        name: bundle.load_space(name, build_lazy_points(fitted, schema, cases.parsed))
        for name, fitted in get_space_methods(fitted_methods).items()
    }
    predictor = Predictor(schema, cases, fitted_methods, spaces, refuse_beyond, manifest.unlike_beyond)
    return bundle.attach_ranges(predictor), manifest


def write_bundle(directory: Path, predictor: Predictor, table: Table, manifest: Manifest) -> None:
    """Write `predictor` and `manifest` into `directory`. `table` holds the predictor's cases, in the same order."""
    (directory / SCHEMA_FILE).write_bytes(SCHEMA_ADAPTER.dump_json(predictor.schema, indent=2))
    for name, fitted in predictor.fitted_methods.items():
        assert isinstance(fitted.network, OnnxNetwork)
        (directory / f"{name}.onnx").write_bytes(fitted.network.onnx)
        _write_calibrations(directory / f"{name}.npz", fitted)
    write_cells(directory, table, predictor.cases.ids.take(range(len(table))))
    (directory / "derived").mkdir()
    for name, array in _collect_derived_arrays(predictor).items():
        with (directory / DERIVED_FILE.format(name)).open("wb") as file:
            # With a real file object, NumPy bypasses Python's I/O and reports a full disk without an errno.
            np.save(SimpleNamespace(write=file.write), array, allow_pickle=False)
    paths = (path for path in sorted(directory.rglob("*.*")) if path.name != MANIFEST_FILE)
    checksums = {path.relative_to(directory).as_posix(): compute_block_checksum(path) for path in paths}
    write_manifest(directory, manifest.model_copy(update={"files": checksums, "erased": 0}))


def rebuild_bundle(directory: Path) -> None:
    """Compute the derived files in `directory` from its other files, which are untrusted."""
    import pyarrow as pa

    bundle = Bundle(directory)
    cells = pa.ipc.open_file((directory / CELLS_FILE).read_bytes()).read_all()
    cells.validate(full=True)
    table, ids = _build_table(bundle.schema, cells)
    if any(previous_id >= next_id for previous_id, next_id in pairwise(ids)):
        raise CorruptDataError(f"the ids in {CELLS_FILE} are not sorted", code="corrupt_file")
    cases, fitted_methods = build_cases(bundle.schema, table, ids), bundle.load_fitted_methods()
    methods = get_space_methods(fitted_methods)
    spaces = {name: build_space(fitted, bundle.schema, cases.parsed) for name, fitted in methods.items()}
    write_bundle(directory, Predictor(bundle.schema, cases, fitted_methods, spaces), table, bundle.manifest)


def write_cells(directory: Path, table: Table, ids: Sequence[str] | Sequence[bytes]) -> None:
    """Write `table` and `ids` into `directory`. Booleans become int8, so that erasure can overwrite a single cell."""
    import pyarrow as pa

    arrays = {ID_FIELD: pa.array(ids, pa.string())}
    for column in table.columns:
        if column.role != "ignored":
            array = table.cells[column.name]
            non_numeric_type = pa.int8() if array.type == pa.bool_() else pa.string()
            arrays[column.name] = array.cast(pa.float64() if column.kind == "number" else non_numeric_type)
    cells = pa.table(arrays)
    with (directory / CELLS_FILE).open("wb") as file, pa.ipc.new_file(file, cells.schema) as writer:
        writer.write_table(cells)


def _restore_booleans(cells: pa.Table) -> pa.Table:
    import pyarrow as pa

    arrow_fields = [field.with_type(pa.bool_()) if field.type == pa.int8() else field for field in cells.schema]
    return cells.cast(pa.schema(arrow_fields))


def _build_table(schema: Schema, stored_cells: pa.Table) -> tuple[Table, list[str]]:
    import pyarrow as pa

    from deltamodels.tables.table import Table

    cells, nulls = _restore_booleans(stored_cells), pa.nulls(len(stored_cells), pa.string())
    arrays = {column.name: nulls if column.role == "ignored" else cells[column.name] for column in schema.columns}
    return Table(schema.columns, pa.table(arrays), np.arange(len(cells))), cells[ID_FIELD].to_pylist()


def _collect_derived_arrays(predictor: Predictor) -> dict[str, NDArray[Any]]:
    arrays = {name: getattr(predictor.cases, attribute) for name, attribute in CASE_ARRAYS.items()}
    arrays[RANGE_ARRAY] = RangeIndex(predictor.schema, predictor.cases).refresh_entries()
    for name, strings in ("ids", predictor.cases.ids), ("shown", predictor.cases.visible_json):
        arrays |= {f"{name}.letters": strings.data, f"{name}.offsets": strings.offsets}
    for name, space in predictor.spaces.items():
        if isinstance(space.index, ExactIndex):
            arrays |= {f"{name}.{field.name}": getattr(space.index, field.name) for field in fields(ExactIndex)}
        else:
            index = cast("ApproximateIndex", space.index)
            arrays[f"{name}.clusters"] = index.clusters.serialized
            arrays[f"{name}.routines"] = np.array(index.probe_settings)
            if index.refined and space.states is not index.points:  # Only a network's points are costly to recompute.
                arrays[f"{name}.points"] = index.points
        if space.states is not space.index.points:
            arrays[f"{name}.states"] = space.states
    return arrays


def _write_calibrations(path: Path, fitted: FittedMethod) -> None:
    arrays = dict(vars(fitted.calibration)) if fitted.calibration else {}
    if fitted.temporal_calibration:
        arrays |= {f"later_{name}": array for name, array in vars(fitted.temporal_calibration.calibration).items()}
        arrays["later_feature"] = fitted.temporal_calibration.feature_index
    if fitted.masked_calibration:
        arrays |= {f"masked_{name}": array for name, array in vars(fitted.masked_calibration).items()}
    np.savez(path, allow_pickle=False, **arrays)


def _read_calibrations(path: Path) -> tuple[Calibration | None, TemporalCalibration | None, Calibration | None]:
    names = [field.name for field in fields(Calibration)]
    with np.load(path, allow_pickle=False) as arrays:
        calibration, later, masked = (
            Calibration(*(arrays[prefix + name] for name in names)) if f"{prefix}scores" in arrays else None
            for prefix in ("", "later_", "masked_")
        )
        return calibration, TemporalCalibration(int(arrays["later_feature"]), later) if later else None, masked


@contextmanager
def _translate_read_errors(file_name: str) -> Iterator[None]:
    try:
        with translate_access_errors():
            yield
    except OSError, ValueError, EOFError:
        raise CorruptDataError(f"{file_name} is missing or unreadable", code="corrupt_file") from None
