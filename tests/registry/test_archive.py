"""Export and import of models."""

import hashlib
import json
from zipfile import ZipFile

import onnx
import pytest

from deltamodels import import_model, load_model
from deltamodels.datasets import EXAMPLE_CAR, make_synthetic_cars
from deltamodels.errors import ConflictError, DeltaModelsError, InputError, LimitError
from deltamodels.storage.filesystem import Home
from tests.support.errors import raises_code
from tests.support.models import get_source_ids, train_small_model

NETWORK_MEMBER = "versions/1/difference.onnx"


@pytest.fixture
def archive_path(model, tmp_path):
    """An export of the model `cars`, after one case was retained and one forgotten."""
    model.retain(EXAMPLE_CAR, 17_500, ids="a1")
    model.forget(get_source_ids(model, EXAMPLE_CAR)[1])
    model.export(tmp_path / "cars.zip")
    return tmp_path / "cars.zip"


def rewrite_archive(path, modify, *, update_checksums=True):
    """Rewrite the export at `path` after calling `modify` with its members' bytes, by name, and its parsed index."""
    with ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    index = json.loads(members.pop("export.json"))
    modify(members, index)
    if update_checksums:
        index["files"] = {name: hashlib.sha256(content).hexdigest() for name, content in members.items()}
    with ZipFile(path, "w") as archive:
        for name, content in (members | {"export.json": json.dumps(index)}).items():
            archive.writestr(name, content)


def import_invalid_archive(path, home):
    """Assert that importing `path` into `home` fails and leaves no files, and return the error."""
    with raises_code("invalid_archive", InputError) as raised:
        import_model(path, "copy", home.root)
    assert [entry.name for entry in (*home.models.iterdir(), *home.staging.iterdir())] == ["cars"]
    return raised.value


def test_import_preserves_predictions_and_edits(model, archive_path, tmp_path):
    other_home = Home(tmp_path / "other")

    imported_model = import_model(archive_path, "copy", other_home.root)

    queries = make_synthetic_cars(50, seed=2)
    for method in model.manifest.methods:
        expected_values = model.predict(queries, method=method)
        assert imported_model.predict(queries, method=method) == pytest.approx(expected_values, rel=1e-6)
    assert list(imported_model.cases()) == list(model.cases())
    assert imported_model.log()[1:] == model.log()
    pinned_model = load_model("copy", other_home.root, version=1, revision=0)
    assert pinned_model.explain(EXAMPLE_CAR)[0]["warning_codes"] == ["cases_forgotten"]
    assert list(train_small_model(other_home, make_synthetic_cars(600), "copy").cases()) == list(model.cases())
    with raises_code("model_exists", ConflictError):
        import_model(archive_path, "copy", other_home.root)


def test_import_restores_version_with_all_cases_forgotten(tmp_path):
    home = Home(tmp_path / "home")
    model = train_small_model(home, make_synthetic_cars(20), target="price")
    model.forget(case["id"] for case in model.cases())
    model.retain(EXAMPLE_CAR, 17_500, ids="a1")
    model.export(tmp_path / "export.zip")

    assert import_model(tmp_path / "export.zip", "copy", home.root).explain(EXAMPLE_CAR) == model.explain(EXAMPLE_CAR)


@pytest.mark.parametrize(
    ("modify", "update_checksums", "cause_code", "member_name"),
    [
        (lambda members, index: members.update({"../outside": b""}), True, "invalid_archive", "../outside"),
        (lambda members, index: members.update({NETWORK_MEMBER: b"x"}), False, "checksum_mismatch", NETWORK_MEMBER),
        (lambda members, index: index.update(format=99), True, "unsupported_format_version", "export.json"),
        (lambda members, index: index["state"].update(live=7), True, "invalid_archive", "export.json"),
        (lambda members, index: members.pop(NETWORK_MEMBER), True, "corrupt_file", "difference.onnx"),
    ],
    ids=["unexpected member", "wrong checksum", "newer format", "inconsistent state", "missing network"],
)
def test_import_rejects_modified_archive(home, archive_path, modify, update_checksums, cause_code, member_name):
    rewrite_archive(archive_path, modify, update_checksums=update_checksums)

    error = import_invalid_archive(archive_path, home)

    assert error.__cause__.code == cause_code
    assert member_name in str(error)


@pytest.mark.parametrize(
    "modify",
    [
        lambda members, index: members.update({NETWORK_MEMBER: b"truncated"}),
        lambda members, index: members.update({"versions/1/cases.arrow": b"truncated"}),
    ],
    ids=["truncated network", "truncated cases"],
)
def test_import_translates_library_errors(home, archive_path, modify):
    rewrite_archive(archive_path, modify)

    assert not isinstance(import_invalid_archive(archive_path, home).__cause__, DeltaModelsError)


def test_import_rejects_network_with_external_weights(home, archive_path, tmp_path, monkeypatch):
    def externalize_weights(members, index):
        network = onnx.load_from_string(members[NETWORK_MEMBER])
        onnx.save(network, tmp_path / "net.onnx", save_as_external_data=True, location="weights", size_threshold=500)
        members[NETWORK_MEMBER] = (tmp_path / "net.onnx").read_bytes()

    monkeypatch.chdir(tmp_path)
    rewrite_archive(archive_path, externalize_weights)

    assert (tmp_path / "weights").stat().st_size
    assert not isinstance(import_invalid_archive(archive_path, home).__cause__, DeltaModelsError)


def test_import_rejects_archive_over_unpacked_size_limit(home, archive_path, monkeypatch):
    monkeypatch.setenv("DELTAMODELS_MAX_UNPACKED_BYTES", "1000")

    with raises_code("archive_too_large", LimitError):
        import_model(archive_path, "copy", home.root)
