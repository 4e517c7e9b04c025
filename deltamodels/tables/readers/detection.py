"""Detection of a file's compression, format and text encoding from its content, never from its name."""

import codecs
import errno
import gzip
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator
from compression import zstd
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import filterfalse
from pathlib import Path, PurePosixPath
from typing import IO

import charset_normalizer
import pyarrow as pa

from deltamodels.errors import Diagnostic, TableError, quote_value
from deltamodels.tables.columns import match_name
from deltamodels.tables.options import BYTE_LIMIT, UNPACKED_BYTE_LIMIT, FileOptions, Limit
from deltamodels.tables.readers.base import RawTable
from deltamodels.tables.readers.delimited import read_delimited
from deltamodels.tables.readers.sniffing import HEAD_LENGTH
from deltamodels.tables.readers.structured import (
    check_xls_size,
    check_xlsx_size,
    read_json,
    read_parquet,
    read_workbook,
)
from deltamodels.tables.temporary_files import create_temporary_file

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_SAMPLE_BYTES = 1 << 18
_REST_OF_LINE = re.compile(rb"(?s)(?:..)*?(?:[\r\n]\0|\0[\r\n])|[^\r\n]*")  # in UTF-16, or in a byte encoding
_TABLE_SUFFIXES = {".csv", ".tsv", ".tab", ".xlsx", ".xlsm", ".xls", ".parquet", ".jsonl", ".ndjson", ".gz"}
_UNSUPPORTED_SIGNATURES = {
    b"%PDF-": "a PDF document",
    b"\x89PNG": "an image",
    b"\xff\xd8\xff": "an image",
    b"BZh91AY": "a bzip2 archive",
    b"\xfd7zXZ": "an xz archive",
    b"7z\xbc\xaf": "a 7z archive",
    b"\x28\xb5\x2f\xfd": "a Zstandard archive",
    b"SQLite format": "an SQLite database",
}
_FORMAT_HINT = "save the table as CSV, xlsx, Parquet or JSON Lines, optionally in a .gz or .zip file."
_BINARY_MESSAGE = f"The file is binary, or text that needs --encoding; {_FORMAT_HINT}"
_DECOMPRESSION_ERRORS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, zstd.ZstdError)  # bzip2 raises OSError.
_CORRUPTION_ERRORS = (*_DECOMPRESSION_ERRORS, EOFError, NotImplementedError, OverflowError, pa.ArrowException)


@contextmanager
def open_table(path: Path, options: FileOptions, *, limit_memory: bool = False) -> Iterator[tuple[Path, RawTable]]:
    """Yield `path` (or a copy, for a pipe) and its rows as read with `options`. Read errors become TableError.

    With `limit_memory`, a large file that cannot be streamed raises LimitError.
    """
    with ExitStack() as temporary_files:
        try:
            if not path.is_file():
                with path.open("rb") as pipe:
                    path = _copy_stream(pipe, temporary_files, BYTE_LIMIT)
            BYTE_LIMIT.check(path.stat().st_size)
            yield path, _open_file(path, options, temporary_files, 0, limit_memory)
        except FileNotFoundError, NotADirectoryError:
            raise TableError(f"File {quote_value(path)} does not exist.", code="file_not_found") from None
        except (IsADirectoryError, PermissionError) as error:
            raise TableError(f"{quote_value(path)} cannot be read: {error.strerror}.", code="file_unreadable") from None
        except UnicodeError:
            message = "The file's text cannot be decoded; save it as UTF-8, or set --encoding."
            raise TableError(message, code="invalid_encoding") from None
        except (*_CORRUPTION_ERRORS, OSError) as error:
            if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):  # not caused by the content
                raise
            message = f"The file is corrupt or truncated: {quote_value(error)}."
            raise TableError(message, code="malformed_file") from None


def _open_file(
    path: Path, options: FileOptions, temporary_files: ExitStack, depth: int, limit_memory: bool
) -> RawTable:
    """Dispatch on the signature of `path`, which is nested in `depth` archives."""
    with path.open("rb") as file:
        prefix = file.read(512)
    if depth > 2:
        raise TableError("The table is nested in more than two archives; unpack it first.", code="unsupported_archive")
    if prefix.startswith(b"\x1f\x8b"):
        with gzip.open(path) as stream:
            unpacked_path = _copy_stream(stream, temporary_files, UNPACKED_BYTE_LIMIT)
        return _open_file(unpacked_path, options, temporary_files, depth + 1, limit_memory)
    if prefix.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return _open_zip(path, options, temporary_files, depth, limit_memory)
    if prefix.startswith(b"\xd0\xcf\x11\xe0"):
        if limit_memory:
            check_xls_size(path)
        return read_workbook(path, options)
    if prefix.startswith(b"PAR1") and not prefix[4:5].isalnum() and prefix[4:5] not in b",;\t":
        return read_parquet(path, limit_memory=limit_memory)
    for signature, description in _UNSUPPORTED_SIGNATURES.items():
        if prefix.startswith(signature):
            raise TableError(f"The file is {description}; {_FORMAT_HINT}", code="unsupported_file_type")
    return _open_text(path, options)


def _open_text(path: Path, options: FileOptions) -> RawTable:
    encoding = _resolve_encoding(options.encoding or _detect_encoding(path))
    with path.open(encoding=encoding, newline="") as file:
        head = file.read(HEAD_LENGTH)
    if re.search(r"(\0.?){4}", head[:2000]):  # binary data that happens to decode, or UTF-16 without a BOM
        raise TableError(_BINARY_MESSAGE, code="unsupported_file_type")
    if re.match(r"\s*<(!doctype|html|\?xml|table)", head, re.IGNORECASE):
        raise TableError(f"The file is HTML or XML; {_FORMAT_HINT}", code="unsupported_file_type")
    is_json = re.match(r'\s*((//|```).*\s+)?(\{\s*["}]|\[\s*[{\[\]])', head[:2000])
    raw = read_json(path, encoding) if is_json else read_delimited(path, encoding, head, options)
    if encoding == "cp1252" and not options.encoding:
        message = "The text is not UTF-8 and is read as Windows-1252; set --encoding to override."
        raw.notes.append(Diagnostic(message, code="encoding_assumed"))
    return raw


def _detect_encoding(path: Path) -> str:
    """Return the first of `_ENCODINGS` that decodes the first non-ASCII block of lines in `path`."""
    with path.open("rb") as file:  # Sample the file, because charset_normalizer allocates three times its input.
        sample = next(filterfalse(bytes.isascii, iter(partial(file.read, _SAMPLE_BYTES), b"")), b"")
        sample += next(_REST_OF_LINE.finditer(file.read(_SAMPLE_BYTES)))[0]
    # chunk_size=0 disables the scoring, which is tuned for prose: it rejects or mislabels tables with many symbols.
    match = charset_normalizer.from_bytes(
        sample, steps=1, chunk_size=0, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    ).best()
    if match is None:
        raise TableError(_BINARY_MESSAGE, code="invalid_encoding")
    return match.encoding


def _resolve_encoding(name: str) -> str:
    """Validate the codec `name`, and map UTF-8 to the variant that skips a BOM."""
    try:
        "".encode(name)
    except LookupError, ValueError:
        message = f"--encoding {quote_value(name)} is not a text encoding, such as utf-8, cp1252 or shift_jis."
        raise TableError(message, code="unknown_encoding") from None
    return "utf-8-sig" if codecs.lookup(name).name == "utf-8" else name


def _open_zip(path: Path, options: FileOptions, temporary_files: ExitStack, depth: int, limit_memory: bool) -> RawTable:
    with zipfile.ZipFile(path) as archive:
        if any(member.flag_bits & 1 for member in archive.infolist()):
            raise TableError("The archive is encrypted; unpack it first.", code="unsupported_archive")
        if "xl/workbook.xml" in archive.namelist():
            check_xlsx_size(archive, limit_memory=limit_memory)
            return read_workbook(path, options)
        member_names = _list_members(archive)
        name = _select_member(member_names, options.sheet)
        UNPACKED_BYTE_LIMIT.check(archive.getinfo(name).file_size)
        with archive.open(name) as stream:
            unpacked_path = _copy_stream(stream, temporary_files, UNPACKED_BYTE_LIMIT)
    if options.sheet in (name, PurePosixPath(name).name):  # It selected the member, not a sheet inside it.
        raw = _open_file(
            unpacked_path, options.model_copy(update={"sheet": None}), temporary_files, depth + 1, limit_memory
        )
        return replace(raw, sheets=tuple(dict.fromkeys([name, *member_names])))
    return _open_file(unpacked_path, options, temporary_files, depth + 1, limit_memory)


def _list_members(archive: zipfile.ZipFile) -> list[str]:
    """Return the names of the files in `archive`, except hidden ones."""
    names = archive.namelist()
    if "mimetype" in names or "[Content_Types].xml" in names:
        raise TableError(f"The file is an office document but not xlsx; {_FORMAT_HINT}", code="unsupported_file_type")
    return [name for name in names if not re.search(r"(^|/)(__MACOSX/|\.[^./])|/$", name)]


def _select_member(names: list[str], requested_name: str | None) -> str:
    names_by_alias = {PurePosixPath(name).name: name for name in names} | {name: name for name in names}
    if requested_name and (alias := match_name(requested_name, names_by_alias)):
        return names_by_alias[alias]
    candidates = [name for name in names if PurePosixPath(name).suffix.lower() in _TABLE_SUFFIXES] or names
    if len(candidates) == 1:
        return candidates[0]
    if not candidates:
        raise TableError("The archive is empty.", code="empty_table")
    message = f"The archive has several files ({', '.join(map(quote_value, candidates[:10]))}); set --sheet to one."
    raise TableError(message, code="ambiguous_archive")


def _copy_stream(source: IO[bytes] | gzip.GzipFile, temporary_files: ExitStack, limit: Limit) -> Path:
    """Copy `source` to a file that exists until `temporary_files` is closed, and return its path."""
    file, path = temporary_files.enter_context(create_temporary_file())
    while chunk := source.read(1 << 20):
        limit.check(file.tell() + len(chunk))
        file.write(chunk)
    file.flush()
    return path
