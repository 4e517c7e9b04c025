"""Migration of format-1 records, which have notes, warnings and promotion blockers but no codes."""

import hashlib
import json
import shutil
from pathlib import Path
from zipfile import ZipFile

import orjson
import pytest

from deltamodels import import_model, load_model
from deltamodels.registry.descriptions import describe_model
from deltamodels.storage.filesystem import Home
from deltamodels.storage.table_store import get_stored_table, store_table
from deltamodels.tables.options import ReadOptions

TEXTS = {
    "notes": ["First note.", "Second note."],
    "warnings": ["First warning.", "Second warning.", "Third warning."],
    "waiting": ["it has 120 cases, down from 600"],
}
EXPECTED_FIELDS = TEXTS | {
    "format": 2,
    "note_codes": ["unclassified"] * 2,
    "warning_codes": ["unclassified"] * 3,
    "waiting_codes": ["unclassified"],
}


@pytest.fixture
def format_1_home(tmp_path):
    """The recorded format-1 home, with TEXTS in the manifest of the model `exact` and the record of table `cars`."""
    shutil.unpack_archive(Path(__file__).with_name("format-1.zip"), tmp_path)
    home = Home(tmp_path / "home")
    manifest = read_manifest_json(home, "exact") | TEXTS
    assert (manifest["format"], manifest.get("note_codes")) == (1, None)
    del manifest["checksum"]
    manifest["checksum"] = hashlib.sha256(orjson.dumps(manifest)).hexdigest()
    (home.models / "exact/versions/1/manifest.json").write_bytes(orjson.dumps(manifest))
    state_path = home.models / "exact/state.json"  # With a forgotten case, loading would rewrite the manifest.
    state_path.write_text(json.dumps(json.loads(state_path.read_text()) | {"forgotten": 0, "erased": 0}))
    table_path = home.tables / "cars.json"
    table_path.write_text(json.dumps(json.loads(table_path.read_text()) | {"notes": TEXTS["notes"]}))
    return home


def read_manifest_json(home, model_name):
    """Return the stored manifest of version 1 of `model_name`, without migration."""
    return json.loads((home.models / model_name / "versions/1/manifest.json").read_bytes())


def assert_migrated(manifest):
    """Assert that the dictionary `manifest` has format 2, the original texts, and one code for each."""
    assert {field: manifest[field] for field in EXPECTED_FIELDS} == EXPECTED_FIELDS


def test_load_migrates_manifest_without_rewriting_it(format_1_home):
    model = load_model("exact", format_1_home.root)

    assert_migrated(model.manifest.model_dump(mode="json"))
    assert describe_model(model.snapshot).warning_codes == EXPECTED_FIELDS["warning_codes"]
    assert read_manifest_json(format_1_home, "exact")["format"] == 1


def test_erasure_rewrites_manifest_in_format_2(format_1_home):
    load_model("exact", format_1_home.root).forget("P5")

    assert_migrated(read_manifest_json(format_1_home, "exact"))
    assert_migrated(load_model("exact", format_1_home.root).manifest.model_dump(mode="json"))


def test_import_rewrites_manifest_in_format_2(format_1_home, tmp_path):
    load_model("exact", format_1_home.root).export(tmp_path / "exact.zip")
    with ZipFile(tmp_path / "exact.zip") as archive:
        assert json.loads(archive.read("export.json"))["format"] == 2
        assert json.loads(archive.read("versions/1/manifest.json"))["format"] == 1

    imported_model = import_model(tmp_path / "exact.zip", "copy", format_1_home.root)

    assert_migrated(read_manifest_json(format_1_home, "copy"))
    assert_migrated(imported_model.manifest.model_dump(mode="json"))


def test_table_record_gets_one_code_per_note(format_1_home):
    table = get_stored_table(format_1_home, "cars")

    assert (table.notes, table.note_codes) == (TEXTS["notes"], EXPECTED_FIELDS["note_codes"])


def test_format_2_table_record_keeps_its_codes(tmp_path):
    home, path = Home(tmp_path / "home"), tmp_path / "table.csv"
    path.write_text("A title\n\nsize,price\n1,2\n3,4\n5,6\n")

    note_codes = store_table(home, "new", path, ReadOptions()).note_codes

    assert json.loads((home.tables / "new.json").read_text())["format"] == 2
    assert note_codes
    assert get_stored_table(home, "new").note_codes == note_codes
