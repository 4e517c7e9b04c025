"""Inference of a column's decimal mark and date order, which a single cell may leave ambiguous.

A file to be scored may use other conventions than the training table; `build_locale_converter` reconciles them.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from deltamodels.errors import TableError, quote_value
from deltamodels.tables.arrow_utils import (
    Cells,
    DistinctValues,
    find_distinct,
    get_chunks,
    is_text,
    may_contain,
    try_cast,
)
from deltamodels.tables.columns import Column, DateOrder, DecimalMark, match_name, normalize_key
from deltamodels.tables.options import DEFAULT_READ_OPTIONS, ColumnOverride, FileOptions, resolve_column_overrides
from deltamodels.tables.parsers.datetimes import format_date, parse_date
from deltamodels.tables.parsers.numbers import format_numeral, parse_numeral
from deltamodels.tables.parsers.vectorized import parse_distinct
from deltamodels.tables.readers.base import RawTable

SAMPLE_SIZE = 1000
_SAMPLE_SLICE_COUNT = 50
_MAX_NOISE_RATIO = 0.05
_AMBIGUOUS_NUMBER = re.compile(r"^\s*[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}\s*$")
_YEAR_LAST_DATE = r"^\D*(?P<date>\d\d?[-/.] ?\d\d?[-/.] ?\d{2,4})"


@dataclass(slots=True)
class Evidence:
    """Cell counts for two conventions (decimal marks or date orders). A cell valid in only one is a vote for it."""

    votes: Counter[str] = field(default_factory=Counter)
    ambiguous_count: int = 0
    ambiguous_example: str = ""

    def add_cells(self, text: str, candidates: dict[str, float], count: int) -> None:
        """Record `count` cells equal to `text`, whose values by convention are `candidates`."""
        if len(set(candidates.values())) > 1:
            self.add_ambiguous(text, count)
        elif len(candidates) == 1 and "" not in candidates:
            self.votes[next(iter(candidates))] += count

    def add_ambiguous(self, example: str, count: int) -> None:
        """Record `count` cells, such as `example`, whose value depends on the convention."""
        self.ambiguous_count += count
        self.ambiguous_example = self.ambiguous_example or example

    def merge(self, other: Evidence) -> None:
        """Add the counts of `other`."""
        self.votes += other.votes
        self.add_ambiguous(other.ambiguous_example, other.ambiguous_count)

    @property
    def consensus(self) -> str | None:
        """The convention that has all the votes except for a few typos, or None."""
        for convention, count in self.votes.most_common(1):
            opposing_count = self.votes.total() - count
            if opposing_count <= _MAX_NOISE_RATIO * count or (opposing_count == 1 and count >= 5):
                return convention
        return None

    @property
    def is_weak(self) -> bool:
        """Whether the votes are so few, relative to the ambiguous cells, that they may be typos themselves."""
        vote_count = self.votes.total()
        return vote_count < _MAX_NOISE_RATIO * self.ambiguous_count or (vote_count == 1 and self.ambiguous_count > 2)


def sample_cells(cells: Cells) -> DistinctValues:
    """Return the distinct values of at most `SAMPLE_SIZE` of `cells`, taken in evenly spaced slices."""
    if len(cells) > SAMPLE_SIZE:
        starts = (index * len(cells) // _SAMPLE_SLICE_COUNT for index in range(_SAMPLE_SLICE_COUNT))
        slices = [cells.slice(start, SAMPLE_SIZE // _SAMPLE_SLICE_COUNT) for start in starts]
        cells = pa.concat_arrays([chunk for cell_slice in slices for chunk in get_chunks(cell_slice)])
    return find_distinct(cells)


def count_decimal_marks(distinct: DistinctValues) -> Evidence:
    """Collect evidence for the decimal mark from the values of `distinct`."""
    evidence = Evidence()
    for text, count in zip(distinct.values, distinct.counts, strict=True):
        if not isinstance(text, str) or not ("." in text or "," in text):
            continue
        if _AMBIGUOUS_NUMBER.match(text):
            evidence.add_ambiguous(text.strip(), count)
        else:
            evidence.add_cells(text.strip(), parse_numeral(text.strip())[0], count)
    return evidence


def scan_decimal_marks(cells: Cells) -> Evidence:
    """Collect evidence for the decimal mark from all strings in `cells`. Votes may be extrapolated from a sample."""
    if not may_contain(cells, b".,"):
        return Evidence()
    is_ambiguous = pc.match_substring_regex(cells, _AMBIGUOUS_NUMBER.pattern)
    ambiguous, cells = cells.filter(is_ambiguous), cells.filter(pc.invert(is_ambiguous))
    cells = cells.filter(pc.or_(pc.match_substring(cells, "."), pc.match_substring(cells, ",")))
    if len(cells) and try_cast(cells, pa.float64()) is not None:
        evidence = Evidence(Counter({".": len(cells)}))
    else:
        evidence = count_decimal_marks(sample_cells(cells))
        if len(cells) > SAMPLE_SIZE and not evidence.votes:
            evidence = count_decimal_marks(find_distinct(cells))
        elif len(cells) > SAMPLE_SIZE:
            evidence.votes = Counter(
                {mark: count * len(cells) // SAMPLE_SIZE for mark, count in evidence.votes.items()}
            )
    if len(ambiguous):
        evidence.add_ambiguous(ambiguous[0].as_py().strip(), len(ambiguous))
    return evidence


def scan_date_orders(cells: Cells) -> Evidence:
    """Collect evidence for the date order from all strings in `cells`."""
    evidence = Evidence()
    dates = find_distinct(pc.struct_field(pc.extract_regex(cells, _YEAR_LAST_DATE), "date"))
    for text, count in zip(dates.values, dates.counts, strict=True):
        if text:
            evidence.add_cells(text, parse_date(normalize_key(text)), count)
    return evidence


def _find_shared_mark(column_evidence: Iterable[Evidence]) -> DecimalMark | None:
    total = Evidence()
    for evidence in column_evidence:
        if not evidence.is_weak:
            total.merge(evidence)
    if total.consensus is None:
        return None
    return "," if total.consensus == "," else "."


def infer_default_mark(column_evidence: Iterable[Evidence], separator: str) -> DecimalMark | None:
    """Infer a file's decimal mark from `column_evidence` and its field `separator` ("" if it is not delimited)."""
    shared_mark = _find_shared_mark(column_evidence)
    if separator not in ("", ","):
        return shared_mark
    return None if shared_mark == "," else "."  # Locales with a decimal comma do not separate fields with commas.


def resolve_decimal_mark(
    name: str, evidence: Evidence, default: DecimalMark | None, option: DecimalMark | None, *, hidden: bool
) -> DecimalMark:
    """Return the decimal mark of column `name`: by clear `evidence`, else the --decimal `option`, else `default`.

    Raises TableError if it stays ambiguous. The message quotes no cell of a `hidden` column.
    """
    consensus, expected = evidence.consensus, option or default
    if consensus and (expected in (None, consensus) or not evidence.is_weak or not evidence.ambiguous_count):
        return "," if consensus == "," else "."
    if option:
        return option
    if not evidence.ambiguous_count:
        return "," if evidence.votes else default or "."  # A column with decimal commas also accepts 1.5.
    if default and not evidence.votes:
        return default
    example = "a number like 1,234 or 1.234" if hidden else quote_value(evidence.ambiguous_example)
    cause = f"In column {quote_value(name)}, {example} could have three decimals or a thousands separator"
    raise TableError(f'{cause}; set --decimal "." or --decimal ",".', code="ambiguous_decimal_mark")


def resolve_date_order(name: str, evidence: Evidence, default: DateOrder | None, *, hidden: bool) -> DateOrder | None:
    """Return the date order of column `name` by `evidence`, else `default`. Raises like `resolve_decimal_mark`."""
    if evidence.consensus:
        return "day" if evidence.consensus == "day" else "month"
    subject, remedy = f"Column {quote_value(name)}", "set --dates day-first or --dates month-first."
    if evidence.votes:
        raise TableError(f"{subject} has both day-first and month-first dates; {remedy}", code="mixed_date_order")
    if default or not evidence.ambiguous_count:
        return default
    if "." in evidence.ambiguous_example:  # No locale writes dotted dates with the month first.
        return "day"
    example = "01/02/2024" if hidden else quote_value(evidence.ambiguous_example)
    raise TableError(f"{subject} has ambiguous dates like {example}; {remedy}", code="ambiguous_date_order")


def build_locale_converter(
    raw: RawTable, options: FileOptions, columns: Sequence[Column], *, include_target: bool = False
) -> Callable[[pa.Table], pa.Table]:
    """Scan `raw` for its conventions, and return a function that rewrites the cells that `columns` would misparse.

    `options` override the scan. Only features are converted, and the target if `include_target` is set.
    """
    roles = ("feature", "hidden", "target") if include_target else ("feature", "hidden")
    candidates = [column for column in columns if column.kind in ("number", "date") and column.role in roles]
    columns_by_name = {name: column for column in candidates if (name := match_name(column.name, raw.names))}
    evidence = _scan_table(raw, columns_by_name)
    settings = {option: getattr(options, option) for option in ("dates", "column_dates", "column_decimal")}
    overrides = resolve_column_overrides(raw.names, DEFAULT_READ_OPTIONS.model_copy(update=settings), None)
    shared_mark = _find_shared_mark(evidence[name] for name in evidence if columns_by_name[name].kind == "number")
    file_columns = {}
    for name, column in columns_by_name.items():
        index, default_mark = raw.names.index(name), _infer_scoring_mark(column.decimal, shared_mark, raw.separator)
        file_column = _infer_file_rule(column, overrides[index], evidence[name], default_mark, options.decimal)
        if file_column != column and (evidence[name].votes or evidence[name].ambiguous_count):
            file_columns[index] = file_column

    def convert_cells(cells: pa.Table) -> pa.Table:
        for index, file_column in file_columns.items():
            if is_text(cells[index]):
                cells = cells.set_column(index, raw.names[index], _convert_to_canonical_text(cells[index], file_column))
        return cells

    return convert_cells


def _scan_table(raw: RawTable, columns_by_name: dict[str, Column]) -> dict[str, Evidence]:
    evidence = {name: Evidence() for name in columns_by_name}
    if not columns_by_name:
        return evidence
    for block in raw.iter_blocks():
        table = block.drop_invalid_rows().cells
        for name, column in columns_by_name.items():
            if not is_text(table[name]):
                continue
            if column.kind == "date":
                evidence[name].merge(scan_date_orders(table[name]))
            elif evidence[name].votes["."] < 100 or may_contain(table[name], b","):  # More points change nothing.
                evidence[name].merge(scan_decimal_marks(table[name]))
    return evidence


def _infer_scoring_mark(model_mark: DecimalMark, shared_mark: DecimalMark | None, separator: str) -> DecimalMark | None:
    """Return the file's `shared_mark`, or else `model_mark`, or None if `separator` contradicts that mark."""
    if shared_mark:
        return shared_mark if shared_mark == model_mark or separator not in ("", ",") else None
    implied_mark = {",": ".", ";": ","}.get(separator, model_mark)
    return model_mark if implied_mark == model_mark else None


def _infer_file_rule(
    column: Column,
    override: ColumnOverride,
    evidence: Evidence,
    default: DecimalMark | None,
    option: DecimalMark | None,
) -> Column:
    hidden = column.role == "hidden"
    # If most votes agree with the model's rule, the other cells are invalid rather than in another convention.
    model_rule = column.first if column.kind == "date" else column.decimal
    agrees_with_model = model_rule is not None and evidence.votes[model_rule] * 2 >= evidence.votes.total() > 0
    if column.kind == "date":
        if agrees_with_model and not override.date_order:
            return column
        date_order = override.date_order or resolve_date_order(override.name, evidence, column.first, hidden=hidden)
        return replace(column, first=date_order)
    if agrees_with_model and not (override.decimal or option):
        return column
    mark = override.decimal or resolve_decimal_mark(override.name, evidence, default, option, hidden=hidden)
    return replace(column, decimal=mark)


def _convert_to_canonical_text(cells: Cells, file_column: Column) -> Cells:
    """Parse `cells` by the rule of `file_column`, and format them as text that is unambiguous under any rule."""
    distinct = find_distinct(cells)
    texts = list(distinct.values)
    parsed = parse_distinct(file_column, DistinctValues(distinct.values, np.arange(len(texts), dtype=np.int32)))
    for index, number in enumerate(parsed.values.tolist()):
        if index in parsed.errors:
            texts[index] = f"{texts[index]} (?)"  # The suffix makes it invalid under the model's rule too.
        elif not np.isnan(number):
            texts[index] = format_date(number) if file_column.kind == "date" else format_numeral(number)
    return pa.array(texts, pa.string()).take(distinct.indices)
