"""Inference of each column's kind, parse rule and role from its name and raw cells."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from deltamodels.errors import Diagnostic, TableError, quote_value
from deltamodels.tables import arrow_utils, columns, locale_inference
from deltamodels.tables.arrow_utils import Cells, DistinctValues, find_distinct, is_numeric, is_text, try_cast
from deltamodels.tables.columns import Column, DecimalMark, Kind, Role, format_cell, is_code_like_name, normalize_key
from deltamodels.tables.locale_inference import SAMPLE_SIZE, Evidence, sample_cells
from deltamodels.tables.options import ColumnOverride
from deltamodels.tables.parsers.datetimes import parse_date, parse_duration, parse_time
from deltamodels.tables.parsers.numbers import is_currency, is_same_unit, parse_numeral
from deltamodels.tables.parsers.vectorized import ParsedColumn, clean_labels, normalize_whitespace, parse_cells

_DURATION_WORDS = {"duration", "elapsed", "taken", "length", "runtime", "spent", "delay"}
_DISTINCT_SAMPLE_SIZE = 1 << 16


@dataclass(slots=True)
class TypedColumn:
    """A column with its cleaned cells, the error messages of invalid cells by row index, and notes for the user."""

    column: Column
    cells: Cells
    errors: dict[int, str] = field(default_factory=dict)
    notes: list[Diagnostic] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class _Profile:
    """A raw column with the statistics of a sample of its cells, and the provisional kind."""

    override: ColumnOverride
    cells: Cells
    sample: DistinctValues
    text_counts: Counter[str]
    kind: Kind
    mark_evidence: Evidence


def infer_columns(
    cells: Sequence[Cells], overrides: Sequence[ColumnOverride], separator: str, decimal: DecimalMark | None
) -> list[TypedColumn]:
    """Type the raw `cells` of each column, subject to its entry in `overrides` and to the --decimal option `decimal`.

    An ambiguous column takes its decimal mark from the other columns and from the field `separator`.
    """
    profiles = list(map(_profile_column, cells, overrides, strict=True))
    default_mark = locale_inference.infer_default_mark((profile.mark_evidence for profile in profiles), separator)
    has_id = any(override.role == "id" for override in overrides)

    def infer_column(profile: _Profile) -> TypedColumn:
        try:
            typed = _convert_column(profile, default_mark, decimal)
        except TableError:
            if profile.override.role not in ("ignored", "shown"):
                raise
            typed = _convert_labels(profile, "text")  # Nothing is computed from it, so it may stay ambiguous.
        typed.notes += _check_serial_dates(profile.override, typed)
        role = profile.override.role or _infer_role(
            typed, is_first=profile is profiles[0], has_id=has_id, is_declared_number=profile.override.kind == "number"
        )
        return replace(typed, column=replace(typed.column, role=role))

    return arrow_utils.map_columns(infer_column, profiles, len(cells[0]))


def apply_column(column: Column, cells: Cells) -> TypedColumn:
    """Type raw `cells` by the kind and rule of `column`, which were inferred from another table."""
    if column.is_label:
        return TypedColumn(column, clean_labels(cells))
    parsed = parse_cells(column, cells)
    _check_any_valid(column, parsed, hidden=column.role == "hidden")
    return TypedColumn(column, _clean_cells(column, cells, parsed), parsed.errors)


def _profile_column(cells: Cells, override: ColumnOverride) -> _Profile:
    is_measurement = pa.types.is_floating(cells.type) and not override.kind and not is_code_like_name(override.name)
    if is_measurement or (is_numeric(cells) and override.kind == "number"):
        return _Profile(override, cells, find_distinct(cells[:0]), Counter(), "number", Evidence())
    sample = sample_cells(cells)
    text_counts = _count_texts(sample)
    if text_counts.total() < 50 and len(cells) > SAMPLE_SIZE:  # a sparse column
        sample = sample_cells(cells.filter(~arrow_utils.is_blank(cells)))
        text_counts = _count_texts(sample) or _count_texts(find_distinct(cells))
    kind = override.kind or _infer_kind(override.name, cells, text_counts)
    may_be_code = kind == "number" and not override.kind and override.role != "target"
    if may_be_code and _is_digit_code(override.name, cells, text_counts):
        kind = "code"
    evidence = locale_inference.count_decimal_marks(sample) if kind == "number" and is_text(cells) else Evidence()
    return _Profile(override, cells, sample, text_counts, kind, evidence)


def _count_texts(sample: DistinctValues) -> Counter[str]:
    """Count the values of `sample` that are not missing, as trimmed text."""
    text_counts: Counter[str] = Counter()
    for value, count in zip(sample.values, sample.counts, strict=True):
        text = "" if value is None else format_cell(value)
        if text[-1:].isdigit() or normalize_key(text) not in columns.MISSING:
            text_counts[text.strip()] += count
    return text_counts


def _is_within_tolerance(invalid_count: int, total_count: int, distinct_count: int) -> bool:
    """Return whether the invalid cells are typos. With few distinct values ("2", "4", "5more") they are categories."""
    return (
        invalid_count <= (0.2 if distinct_count > 20 else 0.05) * total_count
        or (invalid_count <= 3 and invalid_count <= total_count / 4 < distinct_count)
        or (invalid_count == 1 and total_count > 2)
    )


def _is_mostly_valid(text_counts: Counter[str], is_valid: Callable[[str], object]) -> bool:
    invalid_count, total_count = 0, text_counts.total()
    for text, count in text_counts.items():
        if not is_valid(text):
            invalid_count += count
            if not _is_within_tolerance(invalid_count, total_count, len(text_counts)):
                return False
    return invalid_count < total_count


def _infer_kind(name: str, cells: Cells, text_counts: Counter[str]) -> Kind:
    """Return the kind that the sample fits, where "category" stands for every label kind."""
    if is_numeric(cells) or pa.types.is_decimal(cells.type):
        return "number"
    texts = pa.array(list(text_counts), pa.string())
    if try_cast(texts, pa.float64()) and not arrow_utils.may_contain(texts, b"iI"):  # Arrow accepts "inf".
        return "number"
    if try_cast(texts, pa.timestamp("us")):
        return "date"
    column_unit = _infer_unit(text_counts)

    def is_number(text: str) -> bool:
        candidates, unit = parse_numeral(text)
        return bool(candidates) and (not unit or is_same_unit(unit, column_unit))

    if _is_mostly_valid(text_counts, is_number):
        return "number"
    keys = set(map(normalize_key, text_counts))
    # Single letters are booleans only in pairs: a column of F may mean female, and one of N north.
    if keys and keys <= set(columns.BOOLEANS) and (keys in ({"t", "f"}, {"y", "n"}) or max(map(len, keys)) > 1):
        return "boolean"
    if _is_mostly_valid(text_counts, lambda text: parse_date(normalize_key(text))):
        return "date"
    is_time = _is_mostly_valid(text_counts, lambda text: parse_time(normalize_key(text)) is not None)
    hours = (int(key.partition(":")[0]) for key in keys if re.fullmatch(r"[0-9]{2,6}:[0-5][0-9:]+", key))
    if is_time and _DURATION_WORDS.isdisjoint(columns.split_words(name)) and max(hours, default=0) <= 24:
        return "time"
    # A few short values such as "3d" and "5s" are more often names than durations.
    may_be_duration = len(keys) > 10 or any(len(key) > 3 or key.endswith("h") for key in keys)
    if may_be_duration and _is_mostly_valid(text_counts, lambda text: parse_duration(normalize_key(text)) is not None):
        return "duration"
    return "time" if is_time else "category"


def _count_units(text_counts: Counter[str]) -> Counter[str]:
    unit_counts: Counter[str] = Counter()
    for text, count in text_counts.items():
        candidates, unit = parse_numeral(text) if text.strip("-.0123456789") else ({}, "")
        if candidates:
            unit_counts[unit] += count
    return unit_counts


def _infer_unit(text_counts: Counter[str]) -> str:
    """Return the most frequent unit. A word needs a majority of the cells, so "5 approx" is an invalid cell."""
    ranking = [(count, unit) for unit, count in _count_units(text_counts).items() if unit]
    _, top_unit = max(ranking, default=(0, ""))
    top_count = sum(count for count, unit in ranking if is_same_unit(unit, top_unit))
    return top_unit if top_count > text_counts.total() / 2 or not top_unit.isalpha() else ""


def _is_digit_code(name: str, cells: Cells, text_counts: Counter[str]) -> bool:
    """Return whether integers are codes, judging by `name`, leading zeros, or more digits than float64 holds."""
    if is_code_like_name(name):
        formatted = (text for text in list(text_counts)[:100] if not text.isdecimal() and text[-1].isdigit())
        return all(any(number.is_integer() for number in parse_numeral(text)[0].values()) for text in formatted)
    total_count = text_counts.total()
    length_counts: Counter[int] = Counter()  # Length 0 counts the texts that are not all digits.
    for text, count in text_counts.items():
        length_counts[len(text) if text.isdecimal() else 0] += count
    if not text_counts or length_counts[0] > total_count / 4:
        return False
    long_count = sum(count for length, count in length_counts.items() if length > 15)
    padded_count = sum(count for text, count in text_counts.items() if text[0] == "0" and text[1:].isdecimal())
    if long_count > total_count / 2 or padded_count > 0.05 * total_count + 1:
        return True
    # If all have the same length, one leading zero anywhere in the column is enough.
    length, count = length_counts.most_common(1)[0]
    if length < 2 or count < 0.99 * (total_count - length_counts[0]) or not is_text(cells):
        return False
    padded_pattern = rf"^\s*0[0-9]{{{length - 1}}}\s*$"
    return padded_count > 0 or len(_filter_by_regex(cells.filter(pc.less(cells, "1")), padded_pattern)) > 0


def _filter_by_regex(cells: Cells, pattern: str) -> Cells:
    return cells.filter(pc.match_substring_regex(cells, pattern))


def _convert_column(profile: _Profile, default_mark: DecimalMark | None, decimal: DecimalMark | None) -> TypedColumn:
    override, cells = profile.override, profile.cells
    if override.role == "id" and not override.kind and profile.kind in ("number", "category"):
        return _convert_labels(profile, "code")
    if profile.kind in columns.LABEL_KINDS:
        _check_single_currency(profile)
        return _convert_labels(profile, "code" if profile.kind == "code" else override.kind)
    column, notes = _infer_rule(profile, default_mark, decimal)
    if _is_already_clean(column, cells):
        return TypedColumn(column, cells)
    parsed = parse_cells(column, cells)
    if override.role != "target" and (date_column := _detect_numeric_dates(override, column, parsed)):
        column, parsed = date_column, parse_cells(date_column, cells)
        message = f"Column {quote_value(column.name)} is read as spreadsheet serial dates."
        notes = [Diagnostic(message, code="serial_dates_assumed")] if column.serial else []
    if override.kind:
        _check_any_valid(column, parsed, hidden=override.role == "hidden")
    elif parsed.errors and not (override.date_order or override.decimal):
        total_count = len(parsed.errors) + int(np.count_nonzero(~np.isnan(parsed.values)))
        if not _is_within_tolerance(len(parsed.errors), total_count, len(profile.text_counts)):
            return _convert_labels(profile, None)
    return TypedColumn(column, _clean_cells(column, cells, parsed), parsed.errors, notes)


def _infer_rule(
    profile: _Profile, default_mark: DecimalMark | None, decimal: DecimalMark | None
) -> tuple[Column, list[Diagnostic]]:
    override, cells, evidence = profile.override, profile.cells, profile.mark_evidence
    column, hidden = Column(override.name, profile.kind), override.role == "hidden"
    fallback = override.fallback or override
    if column.kind == "date":
        date_order = override.date_order
        if not date_order and is_text(cells) and not all(text[:4].isdigit() for text in profile.text_counts):
            evidence = locale_inference.scan_date_orders(cells)
            try:
                date_order = locale_inference.resolve_date_order(column.name, evidence, None, hidden=hidden)
            except TableError:
                if not fallback.date_order or evidence.votes.keys() - {fallback.date_order}:
                    raise
                message = f"Column {quote_value(column.name)} is ambiguous and inherits the live version's date order."
                return replace(column, first=fallback.date_order), [Diagnostic(message, code="date_order_inherited")]
        return replace(column, first=date_order), []
    if column.kind != "number" or not is_text(cells):
        return column, []
    column = replace(column, unit=_infer_unit(profile.text_counts))
    if override.decimal:
        return replace(column, decimal=override.decimal), []
    # The sample is enough if a point is expected and there is no comma. Otherwise any single cell may decide.
    expects_point = (decimal or default_mark) == "." and "," not in evidence.votes
    if (not evidence.consensus or evidence.is_weak) and (not expects_point or arrow_utils.may_contain(cells, b",")):
        evidence = locale_inference.scan_decimal_marks(cells)
    try:
        mark = locale_inference.resolve_decimal_mark(column.name, evidence, default_mark, decimal, hidden=hidden)
    except TableError:
        if not fallback.decimal or evidence.votes.keys() - {fallback.decimal}:
            raise
        message = f"Column {quote_value(column.name)} is ambiguous and inherits the live version's decimal mark."
        return replace(column, decimal=fallback.decimal), [Diagnostic(message, code="decimal_mark_inherited")]
    notes = []
    if evidence.ambiguous_count and not (evidence.votes or decimal or hidden or mark in evidence.ambiguous_example):
        subject = f"In column {quote_value(column.name)}, {quote_value(evidence.ambiguous_example)}"
        message = f"{subject} is read with a thousands separator; set --decimal to override."
        notes.append(Diagnostic(message, code="thousands_separator_assumed"))
    return replace(column, decimal=mark), notes


def _is_already_clean(column: Column, cells: Cells) -> bool:
    """Return whether `cells` are finite floats or ISO dates, which need no parsing."""
    if column.kind == "date":
        return is_text(cells) and try_cast(cells, pa.timestamp("us")) is not None
    is_float = column.kind == "number" and cells.type == pa.float64() and not columns.is_date_like_name(column.name)
    return is_float and abs(pc.sum(cells).as_py() or 0) < columns.MAX_MAGNITUDE


def _clean_cells(column: Column, cells: Cells, parsed: ParsedColumn) -> Cells:
    """Apply `column.clean_cell` to all `cells` of a kind other than a label kind. Invalid cells become null."""
    is_null = np.isnan(parsed.values)
    if column.kind == "number":
        return pa.array(parsed.values, from_pandas=bool(is_null.any()))
    cells = arrow_utils.set_null(cells, pa.array(is_null))
    if is_text(cells):
        return normalize_whitespace(cells)
    distinct = find_distinct(cells)
    return pa.array(list(map(column.clean_cell, distinct.values))).take(distinct.indices)


def _check_any_valid(column: Column, parsed: ParsedColumn, *, hidden: bool) -> None:
    if parsed.errors and np.isnan(parsed.values).all():
        cause = "" if hidden else f": {next(iter(parsed.errors.values()))}"
        message = f"No cell of column {quote_value(column.name)} is valid for the kind {column.kind}{cause}."
        raise TableError(message, code="kind_mismatch")


def _detect_numeric_dates(override: ColumnOverride, column: Column, parsed: ParsedColumn) -> Column | None:
    """Return `column` as a date column if it holds compact dates (20240131) or serial dates (45322), else None."""
    if override.kind == "date" and parsed.errors and np.isnan(parsed.values).all():
        return replace(column, serial=True)
    if override.kind or column.kind != "number" or not columns.is_date_like_name(column.name):
        return None
    values = np.unique(parsed.values[~np.isnan(parsed.values)])
    if len(values) and values[0] >= 19000101 and values[-1] <= 21991231:
        is_compact = all(parse_date(format_cell(value)) for value in values[:1000].tolist())
        return Column(column.name, "date") if is_compact else None
    return Column(column.name, "date", serial=True) if _is_in_serial_date_range(values) else None


def _is_in_serial_date_range(values: NDArray[np.float64]) -> bool:
    values = values[~np.isnan(values)]
    return bool(len(values) and values.min() >= 20_000 and values.max() <= 60_000)  # the years 1954 to 2064


def _check_serial_dates(override: ColumnOverride, typed: TypedColumn) -> list[Diagnostic]:
    """Return a note if a column that was inferred to hold numbers may hold serial dates."""
    name = override.name
    if typed.column.kind != "number" or override.kind or override.role not in (None, "feature") or typed.column.unit:
        return []
    if not columns.has_date_hint(name) or not _is_in_serial_date_range(typed.cells.to_numpy(zero_copy_only=False)):
        return []
    remedy = f"if they are spreadsheet serial dates, set --kind {quote_value(name + '=date')}"
    return [Diagnostic(f"Column {quote_value(name)} is read as numbers; {remedy}.", code="possible_serial_dates")]


def _check_single_currency(profile: _Profile) -> None:
    override, unit_counts = profile.override, _count_units(profile.text_counts)
    currencies = sorted(filter(is_currency, unit_counts))
    if len(currencies) > 1 and not override.kind and unit_counts.total() > profile.text_counts.total() / 2:
        details = "" if override.role == "hidden" else f" ({', '.join(currencies)})"
        message = f"Column {quote_value(override.name)} mixes currencies{details}; convert them, or set --ignore."
        raise TableError(message, code="mixed_currencies")


def _convert_labels(profile: _Profile, kind: Kind | None) -> TypedColumn:
    """Convert the column to the label kind `kind`, which is inferred if None."""
    name, role, cells = profile.override.name, profile.override.role, clean_labels(profile.cells)
    notes = []
    if not kind:
        number_counts = [count for text, count in profile.text_counts.items() if parse_numeral(text)[0]]
        if role != "ignored" and len(number_counts) > 10 and sum(number_counts) > profile.text_counts.total() / 2:
            cause = f"Column {quote_value(name)} is read as labels, since too many cells are not numbers in one unit"
            remedy = f"set --kind {quote_value(name + '=number')} to read those as missing"
            notes.append(Diagnostic(f"{cause}; {remedy}.", code="numbers_read_as_labels"))
        if is_code_like_name(name) and role != "target":
            kind = "code"
        else:
            kind = "text" if _is_free_text(cells, profile.sample) else "category"
    return TypedColumn(Column(name, kind, width=_infer_code_width(cells) if kind == "code" else 0), cells, notes=notes)


def _is_free_text(cells: Cells, sample: DistinctValues) -> bool:
    """Return whether the cleaned labels in `cells` repeat too rarely to be categories."""
    texts = [text for text in sample.values if isinstance(text, str) and text.strip()]
    filled_count = len(cells) - cells.null_count
    if filled_count < 8 or len(texts) <= len(sample.indices) * filled_count / len(cells) / 3:
        return False
    mean_word_count = sum(len(text.split()) for text in texts) / max(1, len(texts))
    ratio = _estimate_distinct_ratio(cells)
    return (ratio > 0.5 and mean_word_count >= 5) or (ratio >= 0.9 and (filled_count >= 50 or mean_word_count >= 3))


def _estimate_distinct_ratio(cells: Cells) -> float:
    """Return the distinct values per non-null cell, or 1 if a sample of a long column has almost no duplicates."""
    if len(cells) > 4 * _DISTINCT_SAMPLE_SIZE and not cells.null_count:
        mask = np.random.default_rng(0).random(len(cells), np.float32) < _DISTINCT_SAMPLE_SIZE / len(cells)
        sample = cells.filter(mask)
        # A pair of equal cells is sampled with the square of the probability of one cell.
        pair_count = (len(sample) - pc.count_distinct(sample).as_py()) * (len(cells) / len(sample)) ** 2
        if pair_count < 0.03 * len(cells):
            return 1.0
    return int(pc.count_distinct(cells).as_py()) / max(1, len(cells) - int(cells.null_count))


def _infer_code_width(cells: Cells) -> int:
    """Return the length of zero-padded codes, so that 2134 matches "02134", or 0 if padding would merge two codes."""
    padded = _filter_by_regex(cells.filter(pc.starts_with(cells, "0")), "^0[0-9]+$")
    widths: list[int] = pc.unique(pc.binary_length(padded)).to_pylist()
    if len(widths) != 1:
        return 0
    shorter = _filter_by_regex(cells.filter(pc.less(pc.binary_length(cells), widths[0])), "^[0-9]+$")
    has_collision = len(shorter) and pc.any(pc.is_in(padded, pc.ascii_lpad(pc.unique(shorter), widths[0], "0"))).as_py()
    return 0 if has_collision else widths[0]


def _infer_role(typed: TypedColumn, *, is_first: bool, has_id: bool, is_declared_number: bool) -> Role:
    """Return the default role of the column. If that is "ignored", append the reason to `typed.notes`."""
    name, cells = typed.column.name, typed.cells
    if cells.null_count == len(cells) and not is_declared_number:
        typed.notes.append(Diagnostic(f"Column {quote_value(name)} is empty and ignored.", code="empty_column_ignored"))
        return "ignored"
    has_index_name = columns.is_unnamed(name) or name.lower() in ("index", "#")
    is_index = name == "__index_level_0__" or (is_first and has_index_name)
    if is_index and typed.column.kind == "number":
        values = cells.to_numpy(zero_copy_only=False)
        if (values == np.trunc(values)).all() and np.diff(np.sort(values)).all():
            message = f"Column {quote_value(name)} looks like row numbers and is ignored; set --feature to use it."
            typed.notes.append(Diagnostic(message, code="row_number_column_ignored"))
            return "ignored"
    if typed.column.is_label and (is_index or columns.is_id_like_name(name)) and _estimate_distinct_ratio(cells) >= 0.9:
        return "shown" if has_id else "id"
    return "shown" if typed.column.kind == "text" else "feature"
