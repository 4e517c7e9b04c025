"""CSV output that is safe from spreadsheet formula injection."""

from collections.abc import Generator, Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from deltamodels.tables.arrow_utils import build_array, combine_chunks, is_numeric, is_text, normalize_type, try_cast

# A formula may also start after a semicolon or tab, since some spreadsheets split fields there instead of at commas.
_FORMULA = r"(^|[;\t])([\s\p{Z}\x22]*[-+=@\x{FF0B}\x{FF0D}\x{FF1D}\x{FF20}])"
_SIGNED_NUMBER = r"^ *[-+](?:[$£€¥₹]?[0-9.,][0-9.,\p{Z}]*(?:[eE][-+]?[0-9]+)?[%€]?)? *$"


def encode_csv(cells: pa.RecordBatch | pa.Table, *, header: bool = True) -> bytes:
    """Encode `cells` as minimally quoted UTF-8, after a line of names if `header` is set. Null and NaN are empty."""
    header_line = _encode_lines([pa.array([name], pa.string()) for name in cells.schema.names]) if header else b""
    return header_line + (_encode_lines(list(map(combine_chunks, cells.columns))) if len(cells) else b"")


def iter_csv_chunks(batches: Iterable[pa.RecordBatch | pa.Table]) -> Generator[bytes]:
    """Yield one CSV chunk for each of `batches`, with the header in the first."""
    for index, batch in enumerate(batches):
        yield encode_csv(batch, header=index == 0)


def _encode_lines(columns: list[pa.Array]) -> bytes:
    fields = [_format_fields(normalize_type(cells)) for cells in columns]
    if len(fields) == 1:  # Readers skip an empty line, so quote the empty field.
        fields[0] = pc.if_else(pc.equal(fields[0], ""), '""', fields[0])
    fields[-1] = pc.binary_join_element_wise(fields[-1], "\n", "")
    return _concatenate_strings(pc.binary_join_element_wise(*fields, ","))


def _concatenate_strings(texts: pa.Array) -> bytes:
    _, offsets, buffer = texts.buffers()
    start, end = np.frombuffer(offsets, np.int32)[[texts.offset, texts.offset + len(texts)]]
    return bytes(buffer[start:end]) if end > start else b""


def _format_fields(cells: pa.Array) -> pa.Array:
    if is_numeric(cells) or pa.types.is_boolean(cells.type):
        return cells.cast(pa.string()).fill_null("")
    texts = (cells if is_text(cells) else build_array(cells.to_pylist())).cast(pa.string()).fill_null("")
    content = _concatenate_strings(texts)  # Searching the raw bytes first lets most columns skip every regex.
    if b"-" in content and not content.translate(None, b"-.0123456789") and try_cast(texts, pa.float64()) is not None:
        return texts
    if any(sign in content for sign in (b"-", b"+", b"=", b"@", b"\xef\xbc")):
        is_formula = pc.match_substring_regex(texts, _FORMULA)
        if pc.any(is_formula).as_py():
            is_formula = pc.and_not(is_formula, pc.match_substring_regex(texts, _SIGNED_NUMBER))
            escaped = pc.replace_substring_regex(texts.filter(is_formula), _FORMULA, r"\1'\2")
            texts = pc.replace_with_mask(texts, is_formula, escaped)
    if any(character in content for character in b'",\n\r;\t'):
        quoted = pc.binary_join_element_wise('"', pc.replace_substring(texts, '"', '""'), '"', "")
        texts = pc.if_else(pc.match_substring_regex(texts, r'[",\n\r;\t]'), quoted, texts)
    return texts
