"""Detection of the header row of a text file or sheet, and of the dialect of delimited text."""

import _csv
import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from deltamodels.errors import Diagnostic, TableError
from deltamodels.tables.columns import MISSING, normalize_header, normalize_key
from deltamodels.tables.options import COLUMN_LIMIT, FileOptions
from deltamodels.tables.parsers.datetimes import parse_date, parse_time
from deltamodels.tables.parsers.numbers import parse_numeral

type _Rows = Sequence[Sequence[str]]

HEAD_ROWS = 200
HEAD_LENGTH = 1 << 20

_UNIT = re.compile(r"[(\[].{0,20}[)\]]|[-–%€$£]?|[^\W\d_]{1,3}[23²³]?(?:/\w{1,3})?|°.?|years?|days?|miles|hours?")
_COMMENT_PREFIX = re.compile(r"# |#.*:|// |```|sep=.?$")


@dataclass(frozen=True, slots=True)
class Header:
    """The header row. `row_number` counts from 1, and is 0 if there is none. `row_errors` marks a row of units."""

    row_number: int
    cells: list[str]
    notes: list[Diagnostic]
    row_errors: dict[int, str]


@dataclass(frozen=True, slots=True)
class Dialect:
    """The layout of a delimited text file."""

    separator: str
    header: Header
    header_line_count: int  # lines up to the end of the header, whose names may contain line breaks
    names: list[str]
    has_padding: bool  # whether spaces follow the separators
    has_short_rows: bool  # whether the exporter omits empty cells at the end of a row
    sample_rows: list[list[str]]  # the first rows below the header


def find_header(head: _Rows, row_number: int | None) -> Header:
    """Find the header in `head`, the first rows of a table. `row_number` is the --header-row option."""
    rows = [list(map(str.strip, cells)) for cells in head]
    filled_rows = [index for index, cells in enumerate(rows) if any(cells)]
    if not filled_rows:
        raise TableError("The file is empty.", code="empty_table")
    if row_number == 0:
        return Header(0, [f"x{index}" for index in range(len(rows[filled_rows[0]]))], [], {})
    if row_number is not None and row_number - 1 not in filled_rows:
        raise TableError(f"--header-row {row_number} refers to an empty row.", code="header_not_found")
    body = [rows[index] for index in filled_rows[len(filled_rows) // 2 :][-20:]]
    used_columns, value_columns = _classify_columns(body)
    row_number = row_number or _find_header_index(rows, filled_rows, used_columns, value_columns) + 1
    notes = []
    if filled_rows[0] + 1 < row_number:
        message = f"The header is row {row_number}; the rows above it are skipped."
        notes.append(Diagnostic(message, code="header_row_detected"))
    has_units = row_number + 1 < len(rows) and _is_units_row(rows[row_number], value_columns)
    row_errors = {row_number + 1: "the row contains units, not values"} if has_units else {}
    first_name, *other_names = rows[row_number - 1]
    return Header(row_number, [re.sub("^# (?!of )", "", first_name), *other_names], notes, row_errors)


def _is_value(cell: str) -> bool:
    """Return whether `cell` is a number, date or time, and so unlikely to be a column name."""
    candidates, unit = parse_numeral(cell.strip())
    if candidates and not (unit.isalpha() and len(unit) > 3):
        return True
    key = normalize_key(cell)
    return bool(parse_date(key)) or parse_time(key) is not None


def _select_cells(cells: Sequence[str], indices: Iterable[int]) -> list[str]:
    return [cells[index] if index < len(cells) else "" for index in indices]


def _classify_columns(body: _Rows) -> tuple[list[int], list[int]]:
    """Return the indices of the columns that most rows of `body` fill, and of those that mostly contain values."""
    indices = range(max(map(len, body)))
    columns = list(zip(*(_select_cells(cells, indices) for cells in body), strict=True))
    used_columns = [index for index in indices if sum(map(bool, columns[index])) > len(body) / 2]
    return used_columns, [index for index in used_columns if sum(map(_is_value, columns[index])) > len(body) / 2]


def _find_header_index(rows: _Rows, filled_rows: list[int], used_columns: list[int], value_columns: list[int]) -> int:
    width = len(used_columns)

    def count_names(row_index: int) -> int:
        return sum(map(bool, _select_cells(rows[row_index], used_columns)))

    def names_all_columns(row_index: int) -> bool:
        cells = rows[row_index]  # The first column may be an unnamed index, for which R writes no cell at all.
        is_shifted = len(cells) == width - 1 > 1 and all(cells) and len(rows[filled_rows[-1]]) == width
        return is_shifted or all(_select_cells(cells, used_columns[1:] or used_columns))

    preamble: list[int] = []
    comments = []
    for index in filled_rows:
        cells = rows[index]
        # Metadata such as "Exported, 2024-01-31" resembles data, but is narrower or precedes an empty row.
        is_metadata = sum(map(bool, cells)) == 2 and (width > 2 or (index + 1 < len(rows) and not any(rows[index + 1])))
        if _is_data_row(cells, value_columns):
            if not is_metadata or _is_value(cells[0]) or any(map(names_all_columns, preamble)):
                break
        elif _COMMENT_PREFIX.match(cells[0]):
            comments.append(index)
        else:
            preamble.append(index)
    if not any(map(names_all_columns, preamble)):
        preamble += comments[-1:]  # NumPy writes the header as a comment.
    candidates = list(filter(names_all_columns, preamble))
    candidates = [index for index in candidates if not rows[index][0].endswith(":")] or candidates
    if candidates:
        return _select_header_candidate(rows, candidates, used_columns, value_columns)
    if preamble and max(map(count_names, preamble)) >= width / 2:
        return max(preamble, key=count_names)
    cause = f"No header was found above the values, starting from row {filled_rows[0] + 1}"
    raise TableError(f"{cause}; set --header-row to its number, or to 0 if there is none.", code="header_not_found")


def _select_header_candidate(
    rows: _Rows, candidates: list[int], used_columns: list[int], value_columns: list[int]
) -> int:
    """Return the first of `candidates`, unless it is export metadata or names groups of columns."""
    selected = candidates[0]
    if not value_columns:
        return selected
    for index in candidates[1:3]:
        cells, names = list(filter(None, rows[selected])), _select_cells(rows[index], used_columns)
        # Export metadata contains values or ends with an empty row, and group names repeat.
        is_preamble = not any(rows[index - 1]) or len(set(cells)) < len(cells) or any(map(_is_value, cells))
        has_non_name = any(_is_value(name) or normalize_key(name) in MISSING for name in names)
        is_header = len(set(names)) == len(names) and not has_non_name and not _is_units_row(rows[index], value_columns)
        if is_preamble and is_header:
            selected = index
    return selected


def _is_data_row(cells: Sequence[str], value_columns: list[int]) -> bool:
    texts = [text for text in _select_cells(cells, value_columns) if normalize_key(text) not in MISSING]
    if not texts or len(texts) < len(value_columns) / 2 or not all(map(_is_value, texts)) or cells[0].endswith(":"):
        return False
    if len(texts) > 1 and all(map(str.isdecimal, texts)):  # Columns may be named by year, or numbered from 0.
        numbers = list(map(int, texts))
        are_years = numbers == sorted(set(numbers)) and numbers[0] >= 1900 and numbers[-1] <= 2100
        return not are_years and (len(numbers) < 3 or numbers != list(range(len(numbers))))
    return True


def _is_units_row(cells: Sequence[str], value_columns: list[int]) -> bool:
    units = _select_cells(cells, value_columns)
    if not units or not any(cells) or any(map(_is_value, units)):
        return False
    other_cells = [cell for index, cell in enumerate(cells) if index not in value_columns]
    has_only_placeholders = all(re.fullmatch(r"-?|[(\[].*[)\]]", cell) for cell in other_cells)
    return has_only_placeholders and (len(units) > 2 or all(map(_UNIT.fullmatch, units)))


def sniff_dialect(head: str, options: FileOptions) -> Dialect:
    """Detect what `options` leave unspecified from `head`, the first `HEAD_LENGTH` characters of a file."""
    if len(head) >= HEAD_LENGTH:
        head = head[: max(head.rfind("\n"), head.rfind("\r")) + 1] or head
    hint = re.match(r'"?sep=(.)"?[,;\t]*[\r\n]', head, re.IGNORECASE)
    separator = "\t" if options.separator == "tab" else options.separator
    separator = separator or (hint[1] if hint and hint[1] not in '"\r' else _detect_separator(head))
    rows, end_lines = _split_rows(head, separator, HEAD_ROWS + (options.header_row or 0))
    COLUMN_LIMIT.check(max((len(cells) - cells.count("") for cells in rows), default=0))
    header = find_header([cells[: COLUMN_LIMIT.maximum + 1] for cells in rows], options.header_row)
    names, body = header.cells, [cells for cells in rows[header.row_number :] if any(map(str.strip, cells))]
    width_counts = Counter(map(len, body))
    modal_width = max(width_counts, key=lambda width: (width_counts[width], width == len(names)), default=len(names))
    if modal_width == len(names) + 1 and _has_row_names(body):
        names = ["", *names]
    elif modal_width > len(names) and not any(cell.strip() for cells in body for cell in cells[len(names) :]):
        names = names + [""] * (min(modal_width, COLUMN_LIMIT.maximum) - len(names))
    while len(names) > modal_width and not names[-1]:
        names = names[:-1]
    COLUMN_LIMIT.check(len(names))
    has_short_rows = sum(len(cells) < len(names) for cells in body) > max(3, len(body) / 10)
    has_padding = separator == " " or f'{separator} "' in head
    line_count = end_lines[header.row_number - 1] if header.row_number else 0
    return Dialect(separator, header, line_count, normalize_header(names), has_padding, has_short_rows, body)


def _has_row_names(body: list[list[str]]) -> bool:
    """Return whether the extra cell in each row is R's row name, rather than the result of a decimal comma."""
    first_cells, last_cells = [cells[0] for cells in body], [cells[-1] for cells in body]
    is_counter = all(map(str.isdecimal, first_cells)) and first_cells[:3] == ["1", "2", "3"]
    are_labels = len(set(first_cells)) == len(first_cells) > 2 and not any(map(_is_value, first_cells))
    return (is_counter or (are_labels and not all(map(str.isdecimal, last_cells)))) and any(map(str.strip, last_cells))


def create_csv_reader(lines: Iterable[str], separator: str) -> _csv.Reader:
    """Return a reader that splits `lines` at `separator` and skips spaces after it."""
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _split_rows(text: str, separator: str, max_rows: int) -> tuple[list[list[str]], list[int]]:
    """Return the first `max_rows` rows of `text`, and the number of the line on which each ends."""
    reader = create_csv_reader(io.StringIO(text, newline=""), separator)
    rows, end_lines = [], []
    with suppress(csv.Error):  # An oversized cell is reported when its row is read.
        for cells in islice(reader, max_rows):
            rows.append(cells)
            end_lines.append(reader.line_num)
    if not rows and text.strip():
        raise TableError("Row 1 has an unclosed quote, or a cell of more than 128 KB.", code="unclosed_quote")
    return rows, end_lines


def _detect_separator(head: str) -> str:
    """Return the separator that splits most rows of `head` to the same width, starting from the earliest row."""
    scores = {}
    for priority, separator in enumerate(",|;\t"):
        if separator not in head:
            continue
        with suppress(TableError):
            rows = [cells for cells in _split_rows(head, separator, HEAD_ROWS)[0] if any(map(str.strip, cells))]
            width_counts = Counter(len(cells) for cells in rows if len(cells) > 1)
            if width_counts.total() * 2 >= len(rows) > 0 or (width_counts and len(rows[-1]) > 1):
                count, modal_width = max((count, width) for width, count in width_counts.items())
                start = next(index for index, cells in enumerate(rows) if len(cells) >= max(2, modal_width - 1))
                scores[separator] = (count >= 0.6 * (len(rows) - start), -start, count, priority)
    lines = [line.strip() for line in head[:20_000].splitlines()[:20] if line.strip()]
    if len(lines) > 1 and "," not in lines[0] and list(scores) == [","] and all(map(_is_value, lines[1:])):
        return ";"  # a single column of numbers with decimal commas
    if scores:
        return max(scores, key=scores.__getitem__)
    rows = [cells for cells in _split_rows("\n".join(lines), " ", len(lines))[0] if cells]
    is_uniform = len(rows) > 1 and len(set(map(len, rows[:-1]))) == 1 and len(rows[0]) > 1
    return " " if is_uniform and not _is_value(lines[1]) and any(map(_is_value, rows[1])) else ","
