"""`Column`, which defines what a value means in both files and queries, and the handling of column names."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from functools import lru_cache
from math import isfinite
from typing import Literal

from deltamodels.errors import CellError, TableError, check_unicode, find_close_match, format_suggestion, quote_value
from deltamodels.tables.floats import is_narrow_float, widen_floats
from deltamodels.tables.parsers import datetimes
from deltamodels.tables.parsers.numbers import format_numeral, is_currency, is_same_unit, parse_numeral, to_int_if_exact

Kind = Literal["number", "boolean", "date", "time", "duration", "category", "code", "text"]
Role = Literal["id", "feature", "ignored", "shown", "hidden", "target"]
DecimalMark = Literal[".", ","]
DateOrder = Literal["day", "month"]

MAX_MAGNITUDE = 1e300
LABEL_KINDS = frozenset({"category", "code", "text"})
# Label columns have fewer missing-value markers, since NA may be Namibia and None a type of garage.
MISSING_LABELS = frozenset({"", "n/a", "#n/a", "<na>", "nan", "null", "(null)", "\\n", "?", "(blank)"})
MISSING = MISSING_LABELS | {"na", "n.a.", "nat", "none", "nil", "missing", "unknown", "-", "--", "–", "—", ".", ".."}
BOOLEANS = dict.fromkeys(("true", "yes", "t", "y"), 1.0) | dict.fromkeys(("false", "no", "f", "n"), 0.0)

_MAX_CACHED_LENGTH = 100
_EXPECTED_VALUES = {"number": "a number", "boolean": "true or false", "date": "a date", "time": "a time of day"}
_EXPECTED_VALUES |= {"duration": 'a duration such as "2h 10m"'} | dict.fromkeys(LABEL_KINDS, "text or a number")
_INVISIBLE_CHARACTERS = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f\u2060\u00ad"))
_INTEGER_LABEL = re.compile(r"""(?:'|=")?([0-9]+)(?:[.,]0{1,2}|")?""")  # Exports write ="007" to keep leading zeros.
_GROUPED_INTEGER = re.compile(r"[1-9][0-9]{0,2}([,. ])[0-9]{3}(?:\1[0-9]{3})*")
_WORD = re.compile(r"[^\W_]+")
_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])")
_ID_WORDS = {"id", "uuid", "guid", "identifier", "vin"}
_CODE_WORDS = {"zip", "zipcode", "zip5", "postcode", "postalcode", "pincode", "plz", "fips", "code", "sku", "isbn"}
_CODE_WORDS |= {"ean", "upc", "gtin", "barcode", "phone", "postal"}
_DATE_HINT_WORDS = {"sold", "created", "updated", "listed", "timestamp", "datetime", "when"}


def normalize_key(text: str) -> str:
    """Normalize the case, whitespace and Unicode form of `text`, for comparing names and categories."""
    if text.isascii():
        return " ".join(text.lower().split())
    folded = unicodedata.normalize("NFKC", text.translate(_INVISIBLE_CHARACTERS)).casefold()
    return " ".join(unicodedata.normalize("NFKC", folded).split())


def format_cell(value: object) -> str:
    """Format a typed `value` as the text of a cell."""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, float):
        return format_numeral(float(value))
    if isinstance(value, date | time):
        return value.isoformat().removesuffix("T00:00:00")
    if isinstance(value, timedelta):
        return datetimes.format_duration(value.total_seconds() / 60)
    return str(value)


@dataclass(frozen=True, slots=True)
class Column:
    """A column's name, kind, role and parse rule. The rule is the fields from `decimal` on. All fields are stored."""

    name: str
    kind: Kind
    role: Role = "feature"
    decimal: DecimalMark = "."
    unit: str = ""
    """The currency, percent sign or unit written with the numbers. It never scales them: "12%" is 12."""
    first: DateOrder | None = None
    """Whether 01/02/2024 starts with the day or the month. If None, such a date is invalid."""
    serial: bool = False
    """Whether a bare number is a spreadsheet serial date."""
    width: int = 0
    """The length to which digit codes are zero-padded."""

    @property
    def is_label(self) -> bool:
        """Whether values are compared as strings rather than as numbers."""
        return self.kind in LABEL_KINDS

    def parse(self, value: object) -> float | str | None:
        """Parse `value` to a normalized key for label kinds, a float for other kinds, or None if it is missing.

        Booleans are 0 or 1, dates are days since 1970, and times and durations are minutes. Raises CellError.
        """
        if isinstance(value, str):
            parse_text = _parse_text_cached if len(value) <= _MAX_CACHED_LENGTH else _parse_text
            try:
                return parse_text(value, self.kind, self.decimal, self.unit, self.first, self.serial, self.width)
            except CellError:
                number = self._parse_with_implied_unit(value) if self.kind == "number" else None
                if number is None:
                    raise
                return number
        if self.kind == "number" and (type(value) is float or type(value) is int) and abs(value) < MAX_MAGNITUDE:
            return float(value)
        return None if value is None else self._parse_typed(value)

    def clean_cell(self, value: object) -> int | float | str | bool | None:
        """Return `value` as a case stores it: numbers parsed, and other text as written, with whitespace collapsed."""
        parsed = self.parse(value)
        if parsed is None:
            return None
        if self.kind == "number":
            return to_int_if_exact(float(parsed))
        if isinstance(value, str):
            return " ".join(value.split())
        if self.kind == "boolean":
            return bool(parsed)
        return parsed if isinstance(parsed, str) else format_cell(value)

    def format_number(self, number: float) -> int | float | str | bool:
        """Convert `number`, a result of `parse`, to its display form for ranges and messages."""
        number = float(number)
        match self.kind:
            case "boolean":
                return number >= 0.5
            case "date":
                return datetimes.format_date(number)
            case "time":
                return datetimes.format_time(number)
            case "duration":
                return datetimes.format_duration(number)
        return to_int_if_exact(number)

    def _parse_typed(self, value: object) -> float | str | None:
        if getattr(value, "shape", None) == () and hasattr(value, "item"):  # a NumPy scalar
            return self.parse(widen_floats(value) if is_narrow_float(value) else value.item())
        if isinstance(value, Decimal):
            return self.parse(str(value) if self.is_label else float(value))
        if isinstance(value, float) and not isfinite(value):
            raise CellError(f"{value} is not a finite number", code="invalid_cell")
        if not isinstance(value, int | float | date | time | timedelta):
            type_name = type(value).__name__
            actual = {"list": "a list", "dict": "an object"}.get(type_name, f"a value of type {type_name}")
            raise CellError(f"{actual} is not {_EXPECTED_VALUES[self.kind]}", code="invalid_cell")
        if isinstance(value, int | float):
            _check_magnitude(value)
        return self.parse(repr(to_int_if_exact(value)) if isinstance(value, float) else format_cell(value))

    def _parse_with_implied_unit(self, text: str) -> float | None:
        """In a column without a unit, accept any currency, or a unit in the name, such as "5 kg" in "weight (kg)"."""
        candidates, unit = parse_numeral(text.strip())
        if not unit or self.unit:
            return None
        is_in_name = re.search(rf"(?<![^\W_]){re.escape(normalize_key(unit))}(?![^\W_])", normalize_key(self.name))
        return _select_candidate(candidates, self.decimal) if is_in_name or is_currency(unit) else None


def _parse_text(
    text: str, kind: Kind, decimal: DecimalMark, unit: str, date_order: DateOrder | None, is_serial: bool, width: int
) -> float | str | None:
    key = normalize_key(text)
    if kind in LABEL_KINDS:
        return _parse_label(check_unicode(key), kind, width)
    if key in MISSING:
        return None
    match kind:
        case "number":
            number = _parse_number(text.strip(), decimal, unit)
        case "boolean":
            number = BOOLEANS.get(key, {"0": 0.0, "1": 1.0, "0.0": 0.0, "1.0": 1.0}.get(key))
        case "date":
            number = _parse_date(key, date_order, is_serial)
        case "time":
            number = datetimes.parse_time(key)
        case _:
            number = datetimes.parse_duration(key)
    if number is None:
        raise CellError(f"{quote_value(text.strip())} is not {_EXPECTED_VALUES[kind]}", code="invalid_cell")
    return number


_parse_text_cached = lru_cache(maxsize=1 << 15)(_parse_text)


def _parse_label(key: str, kind: Kind, width: int) -> str | None:
    if match := _INTEGER_LABEL.fullmatch(key):
        return match[1].zfill(width)
    if kind == "code" and (match := _GROUPED_INTEGER.fullmatch(key)):  # A spreadsheet formatted it as a number.
        return key.replace(match[1], "").zfill(width)
    if kind == "category" and key.endswith(".") and key[-2:-1].isalpha():  # "Ltd." matches "Ltd".
        key = key[:-1]
    return None if key in MISSING_LABELS else key


def _select_candidate(candidates: dict[str, float], decimal: DecimalMark) -> float | None:
    # Programs write a decimal point in any locale, so accept it wherever it cannot be a thousands separator.
    return candidates.get(decimal, candidates.get("."))


def _parse_number(text: str, decimal: DecimalMark, column_unit: str) -> float | None:
    candidates, unit = parse_numeral(text)
    if not candidates:
        return None
    number = _select_candidate(candidates, decimal)
    if number is None:
        raise CellError(f'{quote_value(text)} has a decimal comma, but the column has "."', code="invalid_cell")
    if unit and not is_same_unit(unit, column_unit):
        expected = quote_value(column_unit) if column_unit else "no unit"
        message = f"{quote_value(text)} has the unit {quote_value(unit)}, but the column has {expected}"
        raise CellError(message, code="invalid_cell")
    _check_magnitude(number)
    return number


def _check_magnitude(number: float) -> None:
    if abs(number) >= MAX_MAGNITUDE:
        raise CellError(f"the number's magnitude must be below {MAX_MAGNITUDE}", code="invalid_cell")


def _parse_date(key: str, date_order: DateOrder | None, is_serial: bool) -> float | None:
    if is_serial and re.fullmatch(r"[0-9]{1,6}(?:[.,][0-9]+)?", key):
        return float(key.replace(",", ".")) - datetimes.EPOCH_SERIAL_DATE
    candidates = datetimes.parse_date(key)
    if date_order and candidates and "" not in candidates:
        if date_order not in candidates:
            raise CellError(f"{quote_value(key)} is not a {date_order}-first date", code="invalid_cell")
        return candidates[date_order]
    if len(set(candidates.values())) > 1:
        raise CellError(f"{quote_value(key)} could be day-first or month-first; use YYYY-MM-DD", code="invalid_cell")
    return next(iter(candidates.values()), None)


def normalize_header(header: Sequence[str]) -> list[str]:
    """Return unique, trimmed names for `header`. Blank cells get pandas' default names, and duplicates a number."""
    names_by_key: dict[str, str] = {}
    for index, cell in enumerate(map(check_unicode, header)):
        name = base_name = " ".join(cell.replace("\ufeff", "").replace("\0", "").split()) or f"Unnamed: {index}"
        suffix = 1
        while normalize_key(name) in names_by_key:
            suffix += 1
            name = f"{base_name} ({suffix})"
        names_by_key[normalize_key(name)] = name
    return list(names_by_key.values())


def is_unnamed(name: str) -> bool:
    """Return whether `name` is the default name of a blank header cell."""
    return re.fullmatch(r"Unnamed: \d+", name) is not None


def match_name(requested_name: str, names: Iterable[str]) -> str | None:
    """Return the one of `names` that matches `requested_name` best, or None. "Fuel Type" also matches fuel_type."""
    names = list(names)
    if not requested_name.strip():
        return next(filter(is_unnamed, names), None)
    if requested_name in names:
        return requested_name
    for normalize in (normalize_key, lambda name: re.sub(r"[ _-]", "", normalize_key(name))):
        key = normalize(requested_name)
        matches = [name for name in names if normalize(name) == key]
        if len(matches) == 1:
            return matches[0]
    return None


def resolve_name(requested_name: str, names: Sequence[str]) -> str:
    """Return the one of `names` that matches `requested_name`, or raise TableError."""
    name = match_name(requested_name, names)
    if name is not None:
        return name
    if find_close_match(requested_name, names):
        hint = format_suggestion(requested_name, names)
    else:
        hint = f", whose columns are {', '.join(map(quote_value, names[:12]))}{', ...' if len(names) > 12 else '.'}"
    raise TableError(f"Column {quote_value(requested_name)} is not in the table{hint}", code="unknown_column")


def split_words(name: str) -> list[str]:
    """Split `name` into normalized words, at punctuation and camelCase boundaries. The result is never empty."""
    return _WORD.findall(normalize_key(_CAMEL_CASE_BOUNDARY.sub(" ", name))) or [""]


def is_id_like_name(name: str) -> bool:
    """Return whether `name` denotes an identifier, such as "car_id"."""
    words = split_words(name)
    return words[-1] in _ID_WORDS or words[0] == "id"


def is_code_like_name(name: str) -> bool:
    """Return whether `name` denotes an identifier or a code, such as "zip code" but not "lines of code"."""
    words = split_words(name)
    ends_in_code_word = words[-1] in _CODE_WORDS and words[-2:-1] != ["of"]
    return ends_in_code_word or is_id_like_name(name) or words == ["phone", "number"]


def is_date_like_name(name: str) -> bool:
    """Return whether `name` denotes a date, such as "sale date" but not "sales to date"."""
    words = split_words(name)
    return "to" not in words and not {"date", "datum", "fecha", "dob"}.isdisjoint(words)


def has_date_hint(name: str) -> bool:
    """Return whether `name` may denote a date. It cannot decide the kind, since "sold" and "day" also name amounts."""
    *prefix, last_word = split_words(name)
    is_preposition = bool(prefix) and last_word in ("at", "on")
    return is_preposition or last_word.endswith(("date", "day")) or last_word in _DATE_HINT_WORDS
