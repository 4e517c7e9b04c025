"""Limits and subprocesses that bound the memory which a file or a retain request adds to a server worker."""

import gzip
import io
import zipfile

import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from deltamodels.errors import DeltaModelsError
from deltamodels.storage.filesystem import Home
from deltamodels.tables.loading import stream_cells
from deltamodels.tables.options import ReadOptions
from deltamodels_api import uploads
from deltamodels_api.routes import cases
from tests.api.http_helpers import PREDICT_PATH, get_status_and_code

FILE_HEADERS = {"Content-Type": "application/octet-stream"}


def test_retain_request_limits_cell_count():
    body = b'{"cases":[%b]}' % b",".join([b'{"features":{},"value":1}'] * 1001)

    with pytest.raises(DeltaModelsError, check=lambda error: error.code == "too_many_cells"):
        cases._retain_body(None, body, column_count=1000)


@pytest.mark.parametrize(("padding_bytes", "reference"), [(64 << 20, "A1"), (0, "Z100000")])
def test_large_workbook_is_rejected(server, padding_bytes, reference):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("xl/workbook.xml", b" " * padding_bytes)
        archive.writestr("xl/worksheets/sheet1.xml", f'<c r="{reference}"><v>1</v></c>')

    response = server.client.post(PREDICT_PATH, content=gzip.compress(file.getvalue()), headers=FILE_HEADERS)

    assert get_status_and_code(response) == (413, "workbook_too_large")


def test_large_parquet_page_is_rejected_only_over_http(server, tmp_path):
    path = tmp_path / "notes.parquet"
    pd.DataFrame({"note": [str(index).ljust(100_000, "n") for index in range(400)]}).to_parquet(path)

    response = server.client.post(PREDICT_PATH, content=path.read_bytes(), headers=FILE_HEADERS)

    assert get_status_and_code(response) == (413, "row_group_too_large")
    assert sum(map(len, stream_cells(path))) == 400


def test_large_parquet_row_group_is_streamed(tmp_path):
    notes = [None, *(str(index).ljust(3000, "n") for index in range(30_000))]
    parquet.write_table(pa.table({"note": notes, "fuel": ["Petrol"] * len(notes)}), tmp_path / "notes.parquet")
    start_bytes, peak_bytes, actual_notes = pa.total_allocated_bytes(), 0, []

    for batch in stream_cells(tmp_path / "notes.parquet", limit_memory=True):
        peak_bytes = max(peak_bytes, pa.total_allocated_bytes() - start_bytes)
        actual_notes += batch["note"].to_pylist()

    assert actual_notes == notes
    assert peak_bytes < 60e6


@pytest.mark.parametrize("encode", [bytes, gzip.compress])
def test_large_or_packed_upload_is_read_in_subprocess(tmp_path, monkeypatch, encode):
    monkeypatch.setattr(uploads, "store_table", None)
    (path := tmp_path / "upload").write_bytes(encode(b"width,height\n" + b"1000,2000\n" * 250_000))

    table = uploads.store_uploaded_table(Home(tmp_path), "sizes", path, ReadOptions(ignore=("width",)))

    assert (table.rows, table.options.ignore) == (250_000, ("width",))


def test_subprocess_error_keeps_status_and_code(server):
    content = gzip.compress(b",".join(b"c%d" % index for index in range(2001)) + b"\n" + b"1," * 2000 + b"1\n")

    assert get_status_and_code(server.client.put("/v1/tables/wide", content=content)) == (413, "table_too_large")
