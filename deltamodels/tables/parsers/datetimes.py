"""Parsing and formatting of dates (as days since 1970), times of day and durations (both as minutes).

Each parser takes a `key`, which is text that `normalize_key` has normalized.
"""

import re
from contextlib import suppress
from datetime import datetime, timedelta

EPOCH_SERIAL_DATE = 25569  # the spreadsheet serial date of 1970-01-01

_EPOCH = datetime(1970, 1, 1)
_MAX_LENGTH = 60
_MONTH_NAMES = "january february march april may june july august september october november december"
_MONTHS = {name[:length]: number for number, name in enumerate(_MONTH_NAMES.split(), 1) for length in (3, 4, 9)}

_TIME = re.compile(r"(\d\d?)(?::(\d\d)(?::(\d\d(?:[.,]\d+)?))?)? ?(?:([ap])\.?m\.?)?")
_COMPACT_DATE = re.compile(r"(\d{4})(\d\d)(\d\d)(?:[t ](\d\d)(\d\d)(\d\d)?(z|[+-]\d{4})?)?")
_DATE_AND_TIME = re.compile(
    r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?(?P<date>.+?)"
    r"(?:(?:t|,? (?:at )?)(?P<time>\d\d?:[\d:.,]+(?: ?[ap]\.?m\.?)?) ?(?:z|utc|gmt)?(?P<offset>[+-]\d\d(?::?\d\d)?)?)?"
)
_YEAR_FIRST_DATE = re.compile(r"(\d{4})([-/.])(\d\d?)\2(\d\d?)")
_YEAR_LAST_DATE = re.compile(r"(\d\d?)([-/.]) ?(\d\d?)\2 ?(\d{4}|\d\d)")
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th)?"
_OTHER_DATE_PATTERNS = [
    re.compile(rf"{_DAY}\.?[-/ ]?(?P<month>[a-z]+)\.?,?[-/ ]?(?P<year>\d{{4}}|\d\d)"),
    re.compile(rf"(?P<month>[a-z]+)\.?[-/ ]{_DAY}(?:, ?|[-/ ])(?P<year>\d{{4}}|\d\d)"),
    re.compile(rf"(?P<year>\d{{4}})[-/ ](?P<month>[a-z]+)[-/ ]{_DAY}"),
    re.compile(r"(?P<year>\d{4})年(?P<month>\d\d?)月(?P<day>\d\d?)日"),
    re.compile(r"(?P<month>[a-z]+)\.?[- ](?P<year>\d{4})"),
    re.compile(r"(?P<year>(?:19|20)\d\d)-(?P<month>\d\d)"),
    re.compile(r"(?P<month>\d\d?)/(?P<year>(?:19|20)\d\d)"),
]
_AMOUNT = r"(\d+(?:[.,]\d+)?) ?"
_UNIT_DURATION = re.compile(
    rf"(?:p(?=[\dt]))?(?:{_AMOUNT}d(?:ays?)?,? ?)?t?(?:{_AMOUNT}h(?:ours?|rs?)?,? ?)?"
    rf"(?:{_AMOUNT}m(?:inutes?|ins?)?,? ?)?(?:{_AMOUNT}s(?:econds?|ecs?)?)?"
)
_COLON_DURATION = re.compile(r"(?:(\d+) days?,? )?(\d+)[:h]([0-5]\d)(?::([0-5]\d(?:[.,]\d+)?))?")


def parse_date(key: str) -> dict[str, float]:
    """Return the candidate values of `key` in UTC, by the date order that each needs. Empty if it is not a date.

    "01/02/2024" has the keys "day" and "month", "13/02/2024" only "day", and "2024-02-13" only "" (any order).
    """
    if match := _COMPACT_DATE.fullmatch(key):
        year, month, day, hour, minute, second, offset = match.groups("")
        key = f"{year}-{month}-{day}" + (f"t{hour}:{minute}:{second or '00'}{offset}" if hour else "")
    match = _DATE_AND_TIME.fullmatch(key) if len(key) <= _MAX_LENGTH else None
    minutes = parse_time(match["time"]) if match and match["time"] else 0.0
    if match is None or minutes is None:
        return {}
    if offset := match["offset"]:
        digits = offset[1:].replace(":", "")
        minutes -= (int(digits[:2]) * 60 + int(digits[2:] or 0)) * (-1 if offset[0] == "-" else 1)
    candidates = {}
    for date_order, (year, month, day) in _split_date(match["date"]).items():
        full_year = int(year) if len(year) == 4 else int(year) + (1900 if int(year) >= 69 else 2000)
        with suppress(ValueError, OverflowError):
            timestamp = datetime(full_year, _MONTHS.get(month) or int(month), int(day)) + timedelta(minutes=minutes)
            candidates[date_order] = float((timestamp - _EPOCH) // timedelta(microseconds=1)) / 86_400e6
    return candidates


def _split_date(text: str) -> dict[str, tuple[str, str, str]]:
    """Return the (year, month, day) of `text` for each date order that its pattern allows."""
    if match := _YEAR_FIRST_DATE.fullmatch(text):
        return {"": (match[1], match[3], match[4])}
    if match := _YEAR_LAST_DATE.fullmatch(text):
        first, separator, second, year = match.groups()
        if separator == "." and len(year) == 2 and len(first + second) < 4:
            return {}  # more likely a version number, such as 1.2.10
        return {"day": (year, second, first), "month": (year, first, second)}
    for pattern in _OTHER_DATE_PATTERNS:
        if match := pattern.fullmatch(text):
            return {"": (match["year"], match["month"], match.groupdict().get("day", "1"))}
    return {}


def parse_time(key: str) -> float | None:
    """Return the minutes since midnight of `key`, such as "18:55" or "6 pm", or None if it is not a time of day."""
    match = _TIME.fullmatch(key)
    if not match or not (match[2] or match[4]):
        return None
    hour, minute, second, meridiem = int(match[1]), int(match[2] or 0), _parse_amount(match[3]), match[4]
    if meridiem:
        if not 1 <= hour <= 12:
            return None
        hour = hour % 12 + (12 if meridiem == "p" else 0)
    return hour * 60 + minute + second / 60 if hour < 24 and minute < 60 and second < 60 else None


def parse_duration(key: str) -> float | None:
    """Return the minutes of `key`, such as "2h 10m", "pt2h10m" or "1 day, 2:10", or None if it is not a duration."""
    unsigned = key.removeprefix("-")
    if len(unsigned) > _MAX_LENGTH or re.fullmatch(r"p[^t]*m", unsigned):  # In ISO 8601, P3M is three months.
        return None
    unsigned = re.sub(r"^(\d+):([0-5]\d[.,]\d+)$", r"\1m \2s", unsigned)  # A fraction implies seconds, as in 1:05.3.
    match = _COLON_DURATION.fullmatch(unsigned) or _UNIT_DURATION.fullmatch(unsigned)
    if not match or not any(match.groups()) or re.search(r"[1-9]\d*,\d{3}(?!\d)", unsigned):
        return None
    days, hours, minutes, seconds = map(_parse_amount, match.groups())
    return (days * 1440 + hours * 60 + minutes + seconds / 60) * (-1 if key.startswith("-") else 1)


def _parse_amount(text: str | None) -> float:
    return float(text.replace(",", ".")) if text else 0.0


def format_date(days: float) -> str:
    """Format `days` since 1970 as ISO 8601, to the millisecond. The time is omitted at midnight."""
    milliseconds = min(max(round(days * 86_400e3), -62_135_596_800_000), 253_402_300_799_999)  # years 1 to 9999
    timestamp = _EPOCH + timedelta(milliseconds=milliseconds)
    return timestamp.isoformat(timespec="milliseconds").removesuffix(".000").removesuffix("T00:00:00")


def format_time(minutes: float) -> str:
    """Format `minutes` since midnight as HH:MM, or HH:MM:SS if the seconds are not zero."""
    whole_minutes, seconds = divmod(round(minutes * 60) % 86_400, 60)
    return f"{whole_minutes // 60:02}:{whole_minutes % 60:02}" + (f":{seconds:02}" if seconds else "")


def format_duration(minutes: float) -> str:
    """Format `minutes` like "2h 10m", with seconds if they are not zero."""
    whole_minutes, milliseconds = divmod(round(abs(minutes) * 60_000), 60_000)
    seconds = f" {milliseconds / 1000:g}s" if milliseconds else ""
    return f"{'-' if minutes < 0 else ''}{whole_minutes // 60}h {whole_minutes % 60:02}m{seconds}"
