"""Read-only views of a model: its description, its cases and its log. None of them includes a hidden column."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import compress, pairwise
from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from deltamodels._typing import IndexArray
from deltamodels.cases.filters import build_filter_mask, build_search_mask
from deltamodels.cases.ranges import is_in_sorted
from deltamodels.cases.records import Cells
from deltamodels.errors import CorruptDataError, NotFoundError, check_unicode, quote_value
from deltamodels.prediction.predictor import WHERE_DESCRIPTION, Where
from deltamodels.registry.model_cache import Snapshot
from deltamodels.storage.edit_log import LogLine
from deltamodels.storage.manifest import Evaluation, FrozenModel, MethodRecord, Scatter, VersionInfo, read_manifest
from deltamodels.storage.repository import ModelDirectory
from deltamodels.storage.scatter import clip_scatter
from deltamodels.tables.columns import Column, DecimalMark, Kind, Role

MAX_CATEGORIES = 200
MAX_PAGE_SIZE = 1000


class ModelColumn(FrozenModel):
    """A visible column, with the range or categories of the live cases."""

    name: str
    kind: Kind
    role: Role
    unit: str = ""
    decimal: DecimalMark = Field(".", description="The decimal mark for parsing a number that is sent as text.")
    min: bool | int | float | str | None = None
    max: bool | int | float | str | None = None
    categories: list[str] | None = Field(
        None, description=f"Up to {MAX_CATEGORIES}: the most frequent in training, then new ones."
    )


class VersionSummary(FrozenModel):
    """One version of a model."""

    version: int
    live: bool
    waiting: tuple[str, ...] = Field(description="The reasons that block automatic promotion; empty once promoted.")
    waiting_codes: list[str]
    created: datetime
    target: str
    methods: list[str]
    evaluation: Evaluation | None


class ModelDescription(FrozenModel):
    """A model's versions, and the columns, methods and scores of the live one."""

    name: str
    version: int = Field(description="The live version, which the other fields describe.")
    revision: int
    versions: list[VersionSummary]
    target: str
    cases: int = Field(description="The number of cases that can be sources.")
    outliers: list[str] = Field(description="The ids of the cases that are not sources until corrected or confirmed.")
    edits_since_calibration: int = Field(description="The number of edits that scores and intervals do not reflect.")
    unfit_edits: dict[str, str] = Field(description="By case id, why this version cannot apply an edit.")
    retrieval: Literal["exact", "approximate"]
    default_method: str
    methods: dict[str, MethodRecord]
    columns: list[ModelColumn]
    evaluation: Evaluation | None
    latest_evaluation: Evaluation | None = Field(description="Scores on the latest rows, fitted on earlier rows only.")
    warnings: tuple[str, ...]
    warning_codes: list[str]
    refuse_beyond: float


class Case(FrozenModel):
    """A case's id, visible cells and target value."""

    id: str
    features: Cells
    value: float
    origin: Literal["trained", "retained", "corrected"] = Field(description="Its latest edit, or `trained` if none.")
    outlier: bool = Field(description="Whether it is excluded from the sources until it is corrected or confirmed.")


class BrowseOptions(BaseModel):
    """The filters and pagination of a case listing."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    search: str | None = Field(None, description="Words that each occur in the id or a cell, or equal the value.")
    where: Where | None = Field(None, description=WHERE_DESCRIPTION)
    outliers: bool = Field(False, description="Only the cases that are excluded from the sources as outliers.")
    after: str | None = Field(None, description="Start after this id: the `next` of the previous page.")
    offset: int = Field(0, ge=0, le=2**53, description="The number of cases to skip.")
    limit: int = Field(50, ge=1, le=MAX_PAGE_SIZE, description="The maximum number of cases on a page.")


class CasePage(VersionInfo):
    """One page of a case listing."""

    total: int = Field(description="The number of matching cases on all pages.")
    cases: list[Case] = Field(description="Sorted by id.")
    next: str | None


class LogPage(FrozenModel):
    """One page of a model's log."""

    entries: list[LogLine] = Field(description="Newest first.")
    next: int | None = Field(description="The `before` of the next page.")


def describe_versions(directory: ModelDirectory) -> list[VersionSummary]:
    """Return a summary of each version in `directory` whose manifest is readable."""
    live_version, summaries = directory.read_state().live, []
    with directory.open_log() as log:
        promoted_versions = log.get_promoted_versions()
    for version in directory.list_versions():
        with suppress(CorruptDataError):
            manifest = read_manifest(directory.get_bundle_path(version))
            summary = VersionSummary(
                version=version,
                live=version == live_version,
                waiting=() if version in promoted_versions else manifest.waiting,
                waiting_codes=[] if version in promoted_versions else manifest.waiting_codes,
                created=manifest.created,
                target=manifest.options["target"],
                methods=list(manifest.methods),
                evaluation=manifest.evaluation,
            )
            summaries.append(summary)
    return summaries


def describe_model(snapshot: Snapshot) -> ModelDescription:
    """Return the description of the model at `snapshot`."""
    predictor, schema, manifest = snapshot.predictor, snapshot.predictor.schema, snapshot.manifest
    with snapshot.directory.open_log() as log:
        edit_count = log.count_edits(manifest.revision, snapshot.revision)
    column_indices = {feature.column: index for index, feature in enumerate((*schema.features, schema.target))}
    columns = [column for column in schema.columns if column.role not in ("hidden", "ignored")]
    is_current = [code != "target_outlier" or bool(snapshot.outliers) for code in manifest.warning_codes]
    return ModelDescription(
        name=snapshot.name,
        **snapshot.version_info,
        versions=describe_versions(snapshot.directory),
        target=schema.target.column.name,
        cases=len(predictor.cases),
        outliers=list(snapshot.outliers),
        edits_since_calibration=edit_count,
        unfit_edits=snapshot.incompatible_edits,
        retrieval="exact" if predictor.get_adapter(None).space.index.is_exact else "approximate",
        default_method=predictor.get_fitted_method(None).method.name,
        methods=manifest.methods,
        columns=[_describe_column(snapshot, column, column_indices.get(column)) for column in columns],
        evaluation=manifest.evaluation,
        latest_evaluation=manifest.latest_evaluation,
        warnings=tuple(compress(manifest.warnings, is_current)),
        warning_codes=list(compress(manifest.warning_codes, is_current)),
        refuse_beyond=predictor.refuse_beyond,
    )


def _describe_column(snapshot: Snapshot, column: Column, index: int | None) -> ModelColumn:
    base = ModelColumn(name=column.name, kind=column.kind, role=column.role, unit=column.unit, decimal=column.decimal)
    if index is None:
        return base
    if column.is_label:
        return base.model_copy(update={"categories": _list_categories(snapshot, index)})
    low, high = snapshot.predictor.ranges.lows[index], snapshot.predictor.ranges.highs[index]
    bounds = {"min": column.format_number(low), "max": column.format_number(high)} if low <= high else {}
    return base.model_copy(update=bounds)


def _list_categories(snapshot: Snapshot, feature_index: int) -> list[str]:
    """Return the most frequent categories of the training, then those that only edited cases have."""
    predictor, cases = snapshot.predictor, snapshot.predictor.cases
    feature, code_arrays = predictor.schema.features[feature_index], predictor.ranges.codes[feature_index]
    trained_codes = code_arrays[0][code_arrays[0] >= 0]
    labels = [feature.labels[int(code)] for code in trained_codes[:MAX_CATEGORIES]]
    if all(is_in_sorted(codes, trained_codes).all() for codes in code_arrays):
        return labels
    positions = _find_edited_positions(snapshot)
    codes = cases.parsed[positions][:, feature_index]
    is_new = ~np.isnan(codes) & ~is_in_sorted(codes, trained_codes)
    _, first_indices, counts = np.unique(codes[is_new], return_index=True, return_counts=True)
    max_count = max(MAX_CATEGORIES - len(labels), MAX_CATEGORIES // 2)
    positions = positions[is_new][first_indices[np.argsort(-counts, kind="stable")[:max_count]]]
    new_labels = [str(cases.to_record(position)["features"][feature.column.name]) for position in positions.tolist()]
    return labels[: MAX_CATEGORIES - len(new_labels)] + new_labels


def _find_edited_positions(snapshot: Snapshot) -> IndexArray:
    """Return the positions of the confirmed outliers that keep their stored row, then of the added cases."""
    overlay = snapshot.overlay
    outlier_positions = np.fromiter(snapshot.stored_outliers.values(), np.intp)
    positions = np.setdiff1d(outlier_positions, overlay.dropped_positions)
    return np.r_[positions, len(overlay.base.cases) + overlay.added.sorted_rows] if overlay.added else positions


def read_scatter(snapshot: Snapshot) -> Scatter | None:
    """Return the held-out histogram of `snapshot`, without rows whose values are outside those of the live cases."""
    with snapshot.directory.add_error_context(snapshot.version):  # Forgetting rewrites the manifest.
        scatter = read_manifest(snapshot.directory.get_bundle_path(snapshot.version)).scatter
    if not len(snapshot.overlay.dropped_positions):
        return scatter
    ranges = snapshot.predictor.ranges
    return clip_scatter(scatter, float(ranges.lows[-1]), float(ranges.highs[-1]))


def iter_cases(snapshot: Snapshot, options: BrowseOptions) -> Iterator[Case]:
    """Iterate over all cases of `snapshot` that match `options`. Only `options.limit` are read for the first one."""
    positions, first_index = _find_matches(snapshot, options)
    bounds = [first_index, *range(first_index + options.limit, len(positions), MAX_PAGE_SIZE), len(positions)]
    return (
        case for start, end in pairwise(bounds) for case in list(_read_cases(snapshot, positions[start:end].tolist()))
    )


def get_case_page(snapshot: Snapshot, options: BrowseOptions) -> CasePage:
    """Return the page of the cases of `snapshot` that `options` selects."""
    page, cases = open_case_page(snapshot, options)
    return page.model_copy(update={"cases": list(cases)})


def open_case_page(snapshot: Snapshot, options: BrowseOptions) -> tuple[CasePage, Iterator[Case]]:
    """Return the page of `snapshot` that `options` selects without its cases, and an iterator that reads them."""
    positions, start = _find_matches(snapshot, options)
    page = positions[start : start + options.limit].tolist()
    cursor = snapshot.cases.ids[page[-1]].decode() if start + options.limit < len(positions) else None
    return CasePage(**snapshot.reply_header, total=len(positions), cases=[], next=cursor), _read_cases(snapshot, page)


def get_case(snapshot: Snapshot, case_id: str) -> Case:
    """Return the case `case_id` of `snapshot`, or raise NotFoundError."""
    if cases := list(_read_cases(snapshot, [get_case_position(snapshot, case_id)])):
        return cases[0]
    raise NotFoundError(f"Case {quote_value(case_id)} was forgotten.", code="case_forgotten")


def _find_matches(snapshot: Snapshot, options: BrowseOptions) -> tuple[IndexArray, int]:
    """Return the positions of the matching cases in id order, and the index among them at which the page starts."""
    cases = snapshot.cases
    positions, start = cases.sorted_positions, options.offset
    if options.outliers:
        positions = positions[np.isin(positions, list(snapshot.outliers.values()))]
    if options.where:
        positions = positions[build_filter_mask(snapshot.predictor.schema, cases, options.where)[positions]]
    if options.search:
        positions = positions[build_search_mask(cases, options.search)[positions]]
    if options.after is not None:
        start += bisect_right(positions, check_unicode(options.after).encode(), key=cases.ids.__getitem__)
    return positions, start


def _read_cases(snapshot: Snapshot, positions: Sequence[int]) -> Iterator[Case]:
    case_base = snapshot.cases
    with snapshot.directory.open_log() as log:
        for position in positions:
            record = case_base.to_record(position)
            if not case_base.erased[position]:  # Check after reading, because erasure is concurrent.
                action = log.get_last_action(record["id"], snapshot.revision)
                origin = {"retain": "retained", "correct": "corrected"}.get(action, "trained")
                yield Case.model_validate(record | {"origin": origin, "outlier": record["id"] in snapshot.outliers})


def get_case_position(snapshot: Snapshot, case_id: str) -> int:
    """Return the position of `case_id` in the case base of `snapshot`, or raise NotFoundError with the reason."""
    if (position := snapshot.cases.find_position(check_unicode(case_id))) is not None:
        return position
    if reason := snapshot.incompatible_edits.get(case_id):
        message = f"Version {snapshot.version} cannot use case {quote_value(case_id)}: {reason}."
        raise NotFoundError(message, code="case_incompatible")
    with snapshot.directory.open_log() as log:
        raise build_missing_case_error(snapshot.name, case_id, log.get_history(case_id, snapshot.revision))


def build_missing_case_error(model_name: str, case_id: str, history: Sequence[LogLine]) -> NotFoundError:
    """Return the error for a `case_id` that `model_name` lacks. Its `history` shows whether it was forgotten."""
    if history and history[-1].action == "forget":
        message = f"Case {quote_value(case_id)} was forgotten at revision {history[-1].revision}."
        return NotFoundError(message, code="case_forgotten")
    return NotFoundError(f"Model {quote_value(model_name)} has no case {quote_value(case_id)}.", code="case_not_found")


def read_log(directory: ModelDirectory, before: int | None = None, limit: int = 100) -> LogPage:
    """Return the newest `limit` log entries of `directory` whose number is less than `before`."""
    entry_count = directory.read_state().entries
    with directory.open_log() as log:
        lines = log.list_lines(entry_count if before is None else min(entry_count, before - 1), limit)
    return LogPage(entries=lines, next=lines[-1].number if lines and lines[-1].number > 1 else None)
