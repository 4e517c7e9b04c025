"""Removal of what a bundle's schema, manifest and range index say about cases that it no longer has.

The result depends only on the cases that are not erased, so it also covers imports and erasures by earlier releases.
The manifest gets the new checksums first, and recovery from a crash computes and writes the same files again.
"""

import re
from dataclasses import replace
from io import BytesIO

import numpy as np

from deltamodels.cases.ranges import CaseRanges, RangeIndex
from deltamodels.errors import CorruptDataError
from deltamodels.methods import METHODS
from deltamodels.preprocessing.encoders import Feature
from deltamodels.preprocessing.schema import MAX_TARGET_MAGNITUDE, Schema
from deltamodels.storage.bundle import DERIVED_FILE, RANGE_ARRAY, SCHEMA_ADAPTER, SCHEMA_FILE, Bundle
from deltamodels.storage.filesystem import compute_block_checksum, write_atomically
from deltamodels.storage.manifest import write_manifest
from deltamodels.storage.scatter import clip_scatter

RANGE_FILE = DERIVED_FILE.format(RANGE_ARRAY)
# The notes that quote cells, in the wording of any release. Format 1 stored no codes that would identify them.
_INVALID_CELLS_NOTE = re.compile(r'(Column .* cells?(?: \([\d,]+\))?, read as missing)(.*".*)')
_SEPARATOR_NOTE = re.compile(r'(In column ".*"), ".*"( is read .*thousands separator.*)')


def redact_bundle(bundle: Bundle) -> None:
    """Remove from `bundle` the labels, bounds and quoted cells that only its erased cases may have had."""
    manifest, directory = bundle.manifest, bundle.directory
    for temporary_file in (*directory.glob(".*.tmp"), *directory.glob("derived/.*.tmp")):
        temporary_file.unlink()
    has_index = (directory / RANGE_FILE).exists() and _matches_checksum(bundle, RANGE_FILE)
    index = bundle.load_range_index() if has_index else RangeIndex(bundle.schema, bundle.cases)
    index_file = BytesIO()
    np.save(index_file, index.refresh_entries(), allow_pickle=False)
    ranges = index.compute_ranges()
    contents = {RANGE_FILE: index_file.getvalue()}
    if (schema := _redact_schema(bundle, ranges)) != bundle.schema:
        contents[SCHEMA_FILE] = SCHEMA_ADAPTER.dump_json(schema, indent=2)
    checksums = manifest.files | {name: compute_block_checksum(content) for name, content in contents.items()}
    if checksums[SCHEMA_FILE] != manifest.files[SCHEMA_FILE] and not _matches_checksum(bundle, SCHEMA_FILE):
        raise CorruptDataError(f"{SCHEMA_FILE} does not match its checksum", code="checksum_mismatch")
    if has_index and checksums[RANGE_FILE] == manifest.files[RANGE_FILE]:
        del contents[RANGE_FILE]
    low, high = float(ranges.lows[-1]), float(ranges.highs[-1])
    if max(-low, high) > MAX_TARGET_MAGNITUDE:
        raise CorruptDataError("the value of a case is out of bounds", code="corrupt_file")
    scatter = clip_scatter(manifest.scatter, low, high)
    changes = {"files": checksums, "notes": tuple(map(_redact_note, manifest.notes)), "scatter": scatter}
    if (new_manifest := manifest.model_copy(update=changes)) != manifest:
        write_manifest(directory, new_manifest)
    for name, content in contents.items():
        with write_atomically(directory / name) as file:
            file.write(content)


def _matches_checksum(bundle: Bundle, file_name: str) -> bool:
    return compute_block_checksum(bundle.directory / file_name) == bundle.manifest.files.get(file_name)


def _redact_note(note: str) -> str:
    """Remove the cells that `note` quotes. All of them go, as a case does not store its row number or invalid text."""
    if match := _INVALID_CELLS_NOTE.fullmatch(note):
        row_numbers = re.findall(r"(?:^: |; | \()(row \d+): ", match[2])
        return f"{match[1]} ({', '.join(row_numbers)})." if row_numbers else f"{match[1]}."
    return _SEPARATOR_NOTE.sub(r"\1, a number\2", note)


def _redact_schema(bundle: Bundle, ranges: CaseRanges) -> Schema:
    """Return the schema of `bundle` for cases with `ranges`. It encodes every row exactly as before."""
    schema, features = bundle.schema, []
    for index, feature in enumerate(schema.features):
        if feature.column.is_label:
            feature = feature.redact_categories(~ranges.contains_codes(index, np.arange(float(len(feature.keys)))))
        elif feature.limits or not any(METHODS[name].scales_by_bounds for name in bundle.manifest.methods):
            narrowed = _narrow_bounds(feature, float(ranges.lows[index]), float(ranges.highs[index]))
            is_last_date_erased = feature.column.kind == "date" and narrowed.high != feature.high
            if is_last_date_erased and index in bundle.find_temporal_features():
                narrowed = replace(narrowed, low=min(narrowed.low, feature.high - 1), high=feature.high)
            feature = narrowed
        features.append(feature)
    target = _narrow_bounds(schema.target, float(ranges.lows[-1]), float(ranges.highs[-1]))
    if (target.low < 0) != (schema.target.low < 0):  # The sign decides whether predictions are clipped at 0.
        target = replace(target, low=-1.0 if schema.target.low < 0 else 0.0)
    return replace(schema, features=tuple(features), target=target)


def _narrow_bounds(feature: Feature, low: float, high: float) -> Feature:
    """Return `feature` with the bounds `low` and `high`, or placeholders. Encoders only ask whether they are equal."""
    if feature.low == feature.high:
        return feature
    return replace(feature, low=low, high=high) if low < high else replace(feature, low=0.0, high=1.0)
