"""The manifest of a bundle, and the reading and migration of JSON files that have a format version."""

import hashlib
from datetime import datetime
from pathlib import Path
from typing import Any

import orjson
from pydantic import BaseModel, ConfigDict, Field

from deltamodels.errors import CorruptDataError, check_format_version
from deltamodels.storage.access import translate_access_errors
from deltamodels.storage.filesystem import write_atomically

FORMAT_VERSION = 2
MANIFEST_FILE = "manifest.json"
CODE_FIELDS = {"notes": "note_codes", "warnings": "warning_codes", "waiting": "waiting_codes"}  # New in format 2.


class FrozenModel(BaseModel):
    """The base class of immutable stored records and replies."""

    model_config = ConfigDict(frozen=True, protected_namespaces=())


class VersionInfo(FrozenModel):
    """A model's name, version and revision."""

    model: str
    version: int = Field(description="The live version.")
    revision: int = Field(description="The number of requests that edited cases.")


class Score(FrozenModel):
    """One method's accuracy on held-out rows."""

    r2: float | None = Field(description="Null if the held-out values are all equal.")
    rmse: float
    mae: float


class Evaluation(FrozenModel):
    """Scores on rows that were used neither for fitting nor for choosing hyperparameters."""

    split: str
    training_rows: int
    test_rows: int
    recurring_rows: int = Field(description="The number of test rows whose features equal those of a training row.")
    scores: dict[str, Score] = Field(description="By method; `knn` is retrieval with no adjustment.")


class Scatter(FrozenModel):
    """A histogram of held-out rows by actual and predicted value. Single values would outlive a forgotten case."""

    low: float
    high: float
    bins: int = Field(description="The number of equal bins from `low` to `high`. Predictions are clipped to them.")
    counts: dict[str, list[tuple[int, int, int]]] = Field(description="By method: [actual bin, predicted bin, rows].")


class MethodRecord(FrozenModel):
    """The hyperparameters with which a method was fitted."""

    nte: int = Field(description="The default number of sources per query; 0 if the method uses none.")
    ntr: int | None
    epochs: int | None


class Manifest(FrozenModel):
    """The options, scores, diagnostics and file checksums of one version. Each code list parallels its text list."""

    format: int = FORMAT_VERSION
    created: datetime
    table_hash: str = Field(description="SHA-256 of the training file; empty if trained on the stored cases.")
    sheets: tuple[str, ...] = Field((), description="A workbook's sheets, starting with the one that was read.")
    options: dict[str, Any]
    libraries: dict[str, str]
    methods: dict[str, MethodRecord] = Field(description="The last one is the default.")
    evaluation: Evaluation | None = Field(description="Null if there were too few rows to hold any out.")
    latest_evaluation: Evaluation | None = Field(description="Scores on the latest rows, fitted on earlier rows only.")
    scatter: Scatter | None = None
    unlike_beyond: float = Field(description="The distance to the nearest case above which a query gets a warning.")
    notes: tuple[str, ...] = Field((), description="What was skipped or assumed in reading the table.")
    warnings: tuple[str, ...] = Field((), description="Data quality findings, such as target leakage.")
    note_codes: list[str] = []
    warning_codes: list[str] = []
    outliers: tuple[str, ...] | None = Field(None, description="The ids of the cases excluded from the fit, if known.")
    job: str | None = None
    revision: int = Field(0, ge=0, description="The last revision whose edits are part of the training data.")
    unfit: dict[str, str] = Field({}, description="By case id, why an edit up to `revision` could not be applied.")
    waiting: tuple[str, ...] = Field((), description="The promotion blockers, as lowercase clauses.")
    waiting_codes: list[str] = []
    erased: int = Field(0, description="The last revision whose erasures are reflected in `files`.")
    files: dict[str, str] = Field({}, description="The block checksum of every other file of the bundle.")


def write_manifest(bundle_directory: Path, manifest: Manifest) -> None:
    """Write `manifest` and its checksum atomically into `bundle_directory`."""
    record = manifest.model_dump(mode="json")
    with write_atomically(bundle_directory / MANIFEST_FILE) as file:
        file.write(orjson.dumps(record | {"checksum": _hash_record(record)}, option=orjson.OPT_INDENT_2))


def read_manifest(bundle_directory: Path) -> Manifest:
    """Read and verify the manifest in `bundle_directory`, and migrate it in memory to the current format."""
    record = read_versioned_json(bundle_directory / MANIFEST_FILE, FORMAT_VERSION)
    if record.pop("checksum", None) != _hash_record(record):
        raise CorruptDataError(f"{MANIFEST_FILE} does not match its checksum", code="checksum_mismatch")
    return Manifest.model_validate(migrate_to_format_2(record))


def _hash_record(record: dict[str, Any]) -> str:
    return hashlib.sha256(orjson.dumps(record)).hexdigest()


def migrate_to_format_2(record: dict[str, Any]) -> dict[str, Any]:
    """Return the manifest or table `record`, with the code "unclassified" for each text if it has format 1."""
    if record["format"] >= 2:
        return record
    codes = {CODE_FIELDS[field]: ["unclassified"] * len(record[field]) for field in CODE_FIELDS if field in record}
    return record | codes | {"format": 2}


def read_versioned_json(path: Path, supported_version: int) -> dict[str, Any]:
    """Read the JSON object at `path`. Raise CorruptDataError unless its "format" is at most `supported_version`."""
    try:
        with translate_access_errors():
            record = orjson.loads(path.read_bytes())
    except OSError, ValueError:
        record = None
    if not isinstance(record, dict) or not isinstance(record.get("format"), int):
        raise CorruptDataError(f"{path.name} is missing or unreadable", code="corrupt_file")
    check_format_version(path.name, record["format"], supported_version)
    return record
