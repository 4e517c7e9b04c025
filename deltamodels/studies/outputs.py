"""The output files of a study, and the provenance that they record."""

import platform
from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, BinaryIO

import orjson
import pyarrow as pa

from deltamodels.studies.kinds import get_study_kind
from deltamodels.studies.report import write_report
from deltamodels.studies.spec import StudySpec
from deltamodels.tables.csv_writer import iter_csv_chunks

SUMMARY_FORMAT_VERSION = 1
ROWS_PER_CHUNK = 50_000
PACKAGES = ("deltamodels", "numpy", "scipy", "scikit-learn", "tensorflow", "tensorflow-cpu", "onnxruntime", "faiss-cpu")


def get_library_versions() -> dict[str, str]:
    """Return the version of each installed package that can affect a cell's scores."""
    versions = {}
    for name in PACKAGES:
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    return versions


def diff_library_versions(expected: Mapping[str, str], actual: Mapping[str, str]) -> list[tuple[str, str, str]]:
    """Return (name, version in `expected`, version in `actual`) for each package whose versions differ."""
    names = [name for name in sorted({*expected, *actual}) if expected.get(name) != actual.get(name)]
    return [(name, expected.get(name, "absent"), actual.get(name, "absent")) for name in names]


def get_numerics_versions(spec: StudySpec) -> dict[str, str]:
    """Return the versions that the scores of `spec` depend on. Cells can be combined only if these are equal."""
    return {"numerics": str(get_study_kind(spec).numerics), **get_library_versions()}


def build_provenance(spec: StudySpec, checksums: Mapping[str, str], descriptions: Mapping[str, Any]) -> dict[str, Any]:
    """Build the provenance of `spec` from its tables' SHA-256 `checksums` and `StudyData.describe_tables()`."""
    tables = {
        field: {"name": name, "sha256": checksums[field], **descriptions.get(field, {})}
        for field, name in spec.tables().items()
    }
    return {"tables": tables, "versions": {**get_numerics_versions(spec), "python": platform.python_version()}}


def write_results(cells: pa.Table, file: BinaryIO) -> None:
    """Write `cells` to `file` as CSV. The header is written even if there are no rows."""
    offsets = range(0, max(len(cells), 1), ROWS_PER_CHUNK)
    file.writelines(iter_csv_chunks(cells.slice(offset, ROWS_PER_CHUNK) for offset in offsets))


def build_summary(spec: StudySpec, cells: pa.Table, provenance: Mapping[str, Any]) -> dict[str, Any]:
    """Build the content of summary.json from `provenance` and any subset of the `cells` of `spec`."""
    error_counts = cells["error"].drop_null().value_counts().to_pylist()
    return {
        "format": SUMMARY_FORMAT_VERSION,
        "kind": spec.kind,
        "spec": spec.model_dump(mode="json"),
        "provenance": dict(provenance),
        "cells": len(cells),
        "failed_cells": sum(entry["counts"] for entry in error_counts),
        "failures": [{"reason": entry["values"], "cells": entry["counts"]} for entry in error_counts],
        **get_study_kind(spec).summarise(spec, cells),
    }


def write_outputs(spec: StudySpec, cells: pa.Table, provenance: Mapping[str, Any], directory: Path) -> list[Path]:
    """Write all output files for the `cells` of `spec` to `directory`, and return their paths.

    This imports matplotlib, so a server must call it in a worker process.
    """
    directory.mkdir(parents=True, exist_ok=True)
    results_path, summary_path = directory / "results.csv", directory / "summary.json"
    with results_path.open("wb") as file:
        write_results(cells, file)
    kind, summary = get_study_kind(spec), build_summary(spec, cells, provenance)
    summary_path.write_bytes(orjson.dumps(summary, option=orjson.OPT_INDENT_2 | orjson.OPT_SERIALIZE_NUMPY))
    title = f"{kind.title}: {spec.target} in {Path(spec.table).name}"
    report_paths = write_report(title, lambda: kind.sections(spec, cells, summary), summary, directory)
    return [results_path, summary_path, *report_paths]
