"""Exceptions and warnings. Each has a stable `code` for programs, and a message for people, which may change."""

import os
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Self


class DeltaModelsError(Exception):
    """An error that the user can correct. The CLI prints it as one line, and the service as problem details."""

    def __init__(self, message: str, *, code: str) -> None:
        super().__init__(message)
        self.code = code

    def __reduce__(self) -> tuple[Any, ...]:
        # joblib pickles exceptions from its workers, and the default would call __init__ without `code`.
        return type(self).__new__, (type(self), *self.args), vars(self)


class InputError(DeltaModelsError, ValueError):
    """An invalid option, spec or value."""


class TableError(InputError):
    """A file or DataFrame that is malformed or ambiguous."""


class CellError(InputError):
    """A value that is invalid for its column."""


@dataclass(frozen=True, slots=True)
class RowError:
    """The reason why one query or case of a request is invalid. `query` is its zero-based index."""

    query: int
    column: str | None
    cause: str
    code: str


class QueryError(InputError):
    """One or more invalid queries, listed in `row_errors` by index. `code` is that of the first."""

    message_template = "Query {details}"

    def __init__(self, row_errors: Sequence[RowError]) -> None:
        self.row_errors = sorted(row_errors, key=lambda row_error: row_error.query)
        first, omitted_count = self.row_errors[0], len(row_errors) - 1
        suffix = f" ({omitted_count} more not shown)" if omitted_count else ""
        super().__init__(self.message_template.format(details=f"{first.query}: {first.cause}{suffix}"), code=first.code)


class LimitError(InputError):
    """Input that exceeds a documented limit."""


class NotFoundError(DeltaModelsError, LookupError):
    """A model, version, case, table or job that does not exist."""


class GoneError(NotFoundError):
    """A version that was deleted."""


class ConflictError(DeltaModelsError):
    """A request that conflicts with the stored state."""


class BusyError(DeltaModelsError):
    """A temporary refusal, because a queue is full or a lock timed out. The request can be retried."""


class CorruptDataError(DeltaModelsError):
    """Stored files that are corrupt, or that have a newer format version."""


class UnavailableError(DeltaModelsError):
    """Stored files that may be intact, but that the process lacks the permission or the resources to access."""


class StorageError(DeltaModelsError):
    """A failed write. The change was not applied."""


class TrainingError(DeltaModelsError):
    """A fit that diverged, or an exported network that differs from the trained one."""


class NotInstalledError(DeltaModelsError):
    """An operation that needs a package which is not installed."""


class DeltaModelsWarning(UserWarning):
    """A Python warning that rows, cells or sheets of the input were not used."""

    def __init__(self, message: str, code: str = "") -> None:  # Unpickling restores `code` after this call.
        super().__init__(message)
        self.code = code


class Diagnostic(str):
    """The message of a warning or note, which also carries its stable `code`."""

    code: str

    def __new__(cls, message: str, code: str) -> Self:
        diagnostic = super().__new__(cls, message)
        diagnostic.code = code
        return diagnostic

    def __getnewargs__(self) -> tuple[str, str]:  # type: ignore[override]
        return str(self), self.code


def emit_warning(diagnostic: Diagnostic) -> None:
    """Emit `diagnostic` as a `DeltaModelsWarning`, attributed to the first caller outside this package."""
    warning = DeltaModelsWarning(f"{diagnostic} [{diagnostic.code}]", diagnostic.code)
    warnings.warn(warning, skip_file_prefixes=(f"{Path(__file__).parent}{os.sep}",))


def get_codes(diagnostics: Iterable[Diagnostic]) -> list[str]:
    """Return the code of each of `diagnostics`, in order."""
    return [diagnostic.code for diagnostic in diagnostics]


def quote_value(value: object) -> str:
    """Format `value` for a message: in double quotes, on one line, and truncated to 80 characters."""
    text = "".join(character if character.isprintable() else " " for character in str(value)[:81])
    return f'"{text}"' if len(text) <= 80 else f'"{text[:77]}..."'


def find_close_match(name: str, candidates: Iterable[str]) -> str | None:
    """Return the candidate that is most similar to `name`, or None if none is similar."""
    return next(iter(get_close_matches(name[:200], list(candidates), n=1)), None)


def format_suggestion(name: str, candidates: Iterable[str]) -> str:
    """Return the end of a sentence about the unknown `name`, which suggests a similar candidate if there is one."""
    match = find_close_match(name, candidates)
    return "." if match is None else f"; did you mean {quote_value(match)}?"


def check_unicode(text: str) -> str:
    """Return `text`, or raise CellError if it has a lone surrogate. Call it where text enters from a Python caller."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise CellError("the text is not valid Unicode", code="invalid_unicode") from None
    return text


def check_format_version(subject: str, found_version: int, supported_version: int) -> None:
    """Raise CorruptDataError if the stored `subject` has a newer format than `supported_version`."""
    if found_version > supported_version:
        raise CorruptDataError(
            f"{subject} has format version {found_version}, but this release reads up to {supported_version}; "
            "upgrade deltamodels",
            code="unsupported_format_version",
        )
