"""Uploaded tables, the table store and `deltamodels inspect`."""

import gzip
import json
import os

import pytest

from deltamodels.errors import CorruptDataError, NotFoundError, TableError
from deltamodels.storage.filesystem import Home
from deltamodels.storage.table_store import (
    FORMAT_VERSION,
    delete_table,
    get_stored_table,
    get_table_path,
    merge_upload_options,
    store_table,
)
from deltamodels.tables.options import DEFAULT_READ_OPTIONS, ReadOptions
from tests.support.errors import raises_code
from tests.support.processes import run_cli, start_server

SALES_CSV = "sold;owner;rooms;price\n01/02/2024;Quill;3;1.250,5\n03/02/2024;Quill;4;990\n"


@pytest.fixture
def empty_home(tmp_path):
    return Home(tmp_path / "home")


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with start_server(tmp_path_factory.mktemp("home"), env={"DELTAMODELS_MAX_TABLE_BYTES": "10000"}) as server:
        yield server.client


def test_upload_matches_inspect_and_omits_hidden_values(client, write_file):
    compressed = gzip.compress(SALES_CSV.encode())
    reply = client.put("/v1/tables/sales?dates=day-first&hide=Owner&kind=rooms=category", content=compressed)
    flags = ["--dates", "day-first", "--hide", "Owner", "--kind", "rooms=category"]
    inspected = json.loads(run_cli("inspect", write_file(compressed), "--json", *flags).stdout)
    assert reply.json().items() >= inspected.items()
    assert [(column["kind"], column["role"], column["max"]) for column in inspected["columns"]] == [
        ("date", "feature", "2024-02-03"),
        ("category", "hidden", None),
        ("category", "feature", None),
        ("number", "feature", 1250.5),
    ]
    assert "Quill" not in reply.text
    assert client.get("/v1/tables/sales").json() == reply.json()


def test_rejected_upload_leaves_existing_table(client):
    description = client.put("/v1/tables/existing", content="a,b\n1,2\n").json()
    for status, code, named_value, request in [
        (422, "ambiguous_date_order", "--dates", {"content": SALES_CSV}),
        (422, "unknown_field", '"ignore"', {"content": SALES_CSV, "params": {"ignor": "a"}}),
        (422, "unsupported_media_type", "", {"files": {"file": SALES_CSV}}),
        (413, "table_too_large", "10,000", {"content": "a,b\n" * 3000}),
        (413, "table_too_large", "10,000", {"content": iter([b"a,b\n" * 3000])}),
    ]:
        reply = client.put("/v1/tables/existing", **request)
        assert (reply.status_code, reply.json()["code"]) == (status, code), reply.text
        assert named_value in reply.json()["detail"]
    assert client.get("/v1/tables/existing").json() == description
    assert "existing" in [table["name"] for table in client.get("/v1/tables").json()["tables"]]
    assert [client.delete("/v1/tables/existing").status_code for _ in range(2)] == [204, 404]


def test_inspect_prints_columns_or_one_error_line(write_file):
    lines = run_cli("inspect", write_file(SALES_CSV), "--dates", "day-first").stdout.splitlines()
    assert " ".join(lines[-1].split()) == "price number feature 0 2 990 to 1250.5 (decimal comma)"
    failure = run_cli("inspect", write_file(SALES_CSV), check=False)
    assert (failure.returncode, len(failure.stderr.splitlines())) == (1, 1)
    assert failure.stderr.rstrip().endswith("[ambiguous_date_order]")


def test_table_store_shares_file_until_last_name_is_deleted(empty_home, write_file, tmp_path):
    for name in ("first", "second"):
        store_table(empty_home, name, write_file("a,b\n1,2\n"), DEFAULT_READ_OPTIONS)
    shared_path = get_table_path(empty_home, "first")
    assert get_table_path(empty_home, "second") == shared_path
    os.link(shared_path, tmp_path / "job")
    store_table(empty_home, "first", write_file("a,b\n3,4\n"), DEFAULT_READ_OPTIONS)
    assert shared_path.exists()
    delete_table(empty_home, "second")
    assert not shared_path.exists()
    assert (tmp_path / "job").read_text() == "a,b\n1,2\n"
    with raises_code("empty_table", TableError):
        store_table(empty_home, "second", write_file(""), DEFAULT_READ_OPTIONS)
    with raises_code("table_not_found", NotFoundError):
        get_table_path(empty_home, "second")


def test_merge_upload_options_extends_stored_options(empty_home, write_file):
    store_table(
        empty_home, "sales", write_file(SALES_CSV), ReadOptions(dates="day-first", hide=["owner"], ignore=["Rooms"])
    )
    merged = merge_upload_options(empty_home, "sales", ReadOptions(hide=["rooms"]))
    assert (merged.dates, merged.hide, merged.ignore) == ("day-first", ("owner", "rooms"), ())


def test_table_store_rejects_newer_format_and_keeps_its_file(empty_home, write_file):
    store_table(empty_home, "new", write_file("a,b\n1,2\n"), DEFAULT_READ_OPTIONS)
    table_path, record_path = get_table_path(empty_home, "new"), empty_home.tables / "new.json"
    record_path.write_text(json.dumps(json.loads(record_path.read_text()) | {"format": FORMAT_VERSION + 1}))
    with raises_code("unsupported_format_version", CorruptDataError) as raised:
        get_stored_table(empty_home, "new")
    assert str(FORMAT_VERSION + 1) in str(raised.value)
    store_table(empty_home, "other", write_file("a,b\n3,4\n"), DEFAULT_READ_OPTIONS)
    assert table_path.exists()
