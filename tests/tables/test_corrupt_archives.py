"""A file that cannot be decompressed gives an error code, whatever its compression method."""

import io
import zipfile

import pandas as pd
import pytest

from deltamodels import import_model
from tests.support.errors import raises_code

FRAME = pd.DataFrame({"mileage": range(500), "price": range(0, 3500, 7)})
METHODS = [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA, zipfile.ZIP_ZSTANDARD]


def read_members(file):
    with zipfile.ZipFile(file) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def build_corrupt_zip(members, method):
    """Return a zip file of `members` in which the start of each compressed stream is overwritten."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    for member in archive.infolist():
        buffer.seek(member.header_offset + len(member.FileHeader()) + 2)
        buffer.write(b"\x05\x00" + b"\xff" * 8)
    return buffer.getvalue()


@pytest.mark.parametrize("method", METHODS)
def test_upload_and_scoring_reject_corrupt_zip(server, method):
    FRAME.to_excel(workbook := io.BytesIO(), index=False)
    for members in ({"table.csv": FRAME.to_csv(index=False)}, read_members(workbook)):
        request = {
            "content": build_corrupt_zip(members, method),
            "headers": {"Content-Type": "application/octet-stream"},
        }
        for reply in (
            server.client.put("/v1/tables/corrupt", **request),
            server.client.post("/v1/models/cars/predict", **request),
        ):
            assert (reply.status_code, reply.json()["code"]) == (422, "malformed_file")


@pytest.mark.parametrize("method", METHODS)
def test_import_rejects_corrupt_zip(model, home, write_file, tmp_path, method):
    model.export(tmp_path / "cars.zip")
    with raises_code("invalid_archive"):
        import_model(write_file(build_corrupt_zip(read_members(tmp_path / "cars.zip"), method)), "copy", home.root)
