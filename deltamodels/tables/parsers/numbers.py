"""Parsing and formatting of localized numbers: decimal commas, digit grouping, accounting signs, and units."""

import math
import re
import unicodedata

# Arrow also runs these two patterns, so they use only the syntax that RE2 and `re` share.
FLOAT_PATTERN = r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"
POINT_GROUPED_PATTERN = r"[+-]?[1-9][0-9]{0,2}\.[0-9]{3}"

_MAX_LENGTH = 120
_VALID_WITH_POINT_ONLY = re.compile(rf"(?!{POINT_GROUPED_PATTERN}$)-?[0-9]+\.[0-9]+")
_VALID_WITH_EITHER_MARK = re.compile(rf"{POINT_GROUPED_PATTERN}|[+-]?[0-9]+")
_CURRENCY = (
    r"(?:[A-Z]{1,2}\$|[$¢£¥₹€₩₽₺₪₫฿₱₦₴]|Rs\.?|kr\.?|zł|Kč|"
    r"USD|EUR|GBP|INR|JPY|CNY|CHF|CAD|AUD|NZD|SEK|NOK|DKK|PLN|CZK|HUF|BRL|MXN|ZAR|SGD|HKD|AED|KRW|RUB|TRY)"
)
# Any word after a space is a unit. Without the space only known units match, or "4A" would be a number.
_UNIT = (
    rf"(?:{_CURRENCY}|%|‰|°[CF]?|kg|km|cm|mm|mi|ft|lbs?|sqft|m[23]|hp|cc|kWh?|mpg|mph|km/h|"
    r"(?<= )[^\W\d_][\w/^.]{0,11})"
)
_NUMERAL = re.compile(
    rf"(?P<sign>[+-]?) ?(?P<prefix>{_CURRENCY})? ?(?P<inner_sign>[+-]?)(?P<digits>[.,]?[0-9](?:[0-9.,' ]*[0-9])?\.?)"
    rf"(?P<exponent>[eE][+-]?[0-9]+)?(?P<trailing_sign>-?) ?(?P<suffix>{_UNIT})?"
)
_ASCII_PUNCTUATION = str.maketrans({"−": "-", "–": "-", "\u2019": "'"})


def _compile_digits_pattern(decimal_mark: str, separators: str) -> re.Pattern[str]:
    # Groups of three digits, or Indian grouping: groups of two followed by one of three.
    grouped = rf"[1-9]\d{{0,2}}(?:[{separators}]\d{{3}})+|[1-9]\d?(?:[{separators}]\d\d)+[{separators}]\d{{3}}"
    return re.compile(rf"(?P<integer>{grouped}|\d*)(?:[{decimal_mark}](?P<fraction>\d*))?")


_DIGITS_BY_MARK = {".": _compile_digits_pattern(".", ",' "), ",": _compile_digits_pattern(",", ".' ")}


def parse_numeral(text: str) -> tuple[dict[str, float], str]:
    """Return the candidate values of trimmed `text` by decimal mark, and its currency or unit.

    "1,234 €" gives ({".": 1234.0, ",": 1.234}, "€"), "1,5" gives ({",": 1.5}, "") and a word gives ({}, "").
    """
    if len(text) > _MAX_LENGTH:
        return {}, ""
    if _VALID_WITH_POINT_ONLY.fullmatch(text):  # Two fast paths for the most common forms, four times faster.
        return {".": float(text)}, ""
    if _VALID_WITH_EITHER_MARK.fullmatch(text):
        return {".": float(text), ",": float(text.replace(".", ""))}, ""
    if not text.isascii():
        if re.search(r"\d[²³¹⁰-⁹₀-₉]", text):  # NFKC would turn 10² into 102.
            return {}, ""
        text = unicodedata.normalize("NFKC", text).translate(_ASCII_PUNCTUATION)
    is_parenthesized = text.startswith("(") and text.endswith(")")
    match = _NUMERAL.fullmatch(text[1:-1].strip() if is_parenthesized else text)
    if not match:
        zero = re.fullmatch(rf"({_CURRENCY}) *-|- *({_CURRENCY})", text)  # Accounting formats write zero as "$ -".
        return ({".": 0.0, ",": 0.0}, zero[1] or zero[2]) if zero else ({}, "")
    signs = ("-" if is_parenthesized else "") + match["sign"] + match["inner_sign"] + match["trailing_sign"]
    if len(signs) > 1 or (match["prefix"] and match["suffix"]):
        return {}, ""
    candidates = {}
    for decimal_mark, pattern in _DIGITS_BY_MARK.items():
        if parts := pattern.fullmatch(match["digits"]):
            integer = re.sub(r"\D", "", parts["integer"])
            if match["exponent"] and integer != parts["integer"]:
                continue
            number = float(f"{signs}{integer}.{parts['fraction'] or 0}{match['exponent'] or ''}")
            if math.isfinite(number):
                candidates[decimal_mark] = number
    return candidates, (match["prefix"] or match["suffix"] or "").rstrip(".")


def is_same_unit(left: str, right: str) -> bool:
    """Return whether the units `left` and `right` are equal, ignoring case and plural: "bed" equals "Beds"."""
    return len({re.sub(r"(?<=\w\w)s$", "", unit.casefold()) for unit in (left, right)}) == 1


def is_currency(unit: str) -> bool:
    """Return whether `unit` is a currency symbol or code."""
    return re.fullmatch(_CURRENCY, unit) is not None


def to_int_if_exact(number: float) -> int | float:
    """Convert `number` to int if it is integral and at most 2**53 in magnitude."""
    return int(number) if number.is_integer() and abs(number) <= 2**53 else number


def format_numeral(number: float) -> str:
    """Format `number` so that its point cannot be parsed as a thousands separator: 1.234 becomes "1.2340"."""
    text = repr(to_int_if_exact(number))
    return text + "0" if re.fullmatch(POINT_GROUPED_PATTERN, text) else text
