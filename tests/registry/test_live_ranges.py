"""Ranges and categories follow the live cases, and a forgotten case's label and extreme values leave the files."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

from deltamodels import import_model, load_model
from deltamodels.cases import ranges
from deltamodels.errors import CorruptDataError, QueryError
from deltamodels.registry.descriptions import describe_model, read_scatter
from deltamodels.storage import redaction, repository
from deltamodels.storage.filesystem import Home
from deltamodels.storage.manifest import Scatter, read_manifest, write_manifest
from deltamodels.storage.scatter import clip_scatter, compute_scatter_bounds
from tests.support.errors import raises_code
from tests.support.models import find_files_containing, train_small_model

MANSION = {"id": "mansion", "area": 1354.25, "style": "Palazzo", "owner": "Medici", "rooms": "twenty-nine"}
MANSION |= {"sold": "2024-03-01", "price": 3_712_345.5}
MANSION_TEXTS = ("Palazzo", "palazzo", "Medici", "medici", "twenty-nine", MANSION["price"])
QUERY = {"area": 150, "style": "Terrace", "rooms": 4, "sold": "2024-03-01"}


def make_houses(row_count=200):
    rng = np.random.default_rng(0)
    areas = rng.uniform(50, 250, row_count).round(1)
    return pd.DataFrame(
        {
            "id": [f"h{index}" for index in range(row_count)],
            "area": areas,
            "style": rng.choice(["Terrace", "Villa", "Flat"], row_count, p=[0.6, 0.3, 0.1]),
            "owner": rng.choice(["Bank", "Family"], row_count),
            "rooms": rng.integers(1, 30, row_count),
            "sold": pd.date_range("2024-01-01", periods=row_count).strftime("%Y-%m-%d"),
            "price": (areas * 3000 * rng.uniform(0.9, 1.1, row_count)).round(),
        }
    )


HOUSES = make_houses()


@pytest.fixture(scope="module")
def trained_home(tmp_path_factory):
    """A home whose model has version 1 with `twin`, and the live version 2 without it."""
    home = Home(tmp_path_factory.mktemp("ranges") / "home")
    table = pd.concat([HOUSES, pd.DataFrame([MANSION])])
    train_small_model(home, table, target="price", hide=["owner"], methods=("twin",))
    train_small_model(home, table).promote()
    return home


@pytest.fixture
def home(trained_home, tmp_path):
    return Home(shutil.copytree(trained_home.root, tmp_path / "home"))


@pytest.fixture
def model(home):
    return load_model("made", home.root)


def describe_columns(model):
    return {column.name: column for column in describe_model(model.snapshot).columns}


def get_warning_codes(model, **cells):
    return set(model.explain(QUERY | cells)[0]["warning_codes"]) - {"unusual_combination"}


def assert_mansion_is_erased(directory):
    assert find_files_containing(directory, *MANSION_TEXTS) == []
    assert find_files_containing(directory, MANSION["area"]) == ["schema.json"]  # It scales the inputs of twin.
    assert find_files_containing(next(directory.glob("**/versions/2")), MANSION["area"]) == []


@pytest.mark.parametrize("pin", [{}, {"version": 1}, {"version": 2, "revision": 0}])
def test_forgotten_case_leaves_ranges_and_categories(home, model, pin):
    earlier_reader = load_model("made", home.root, **pin)
    assert describe_columns(earlier_reader)["price"].max == MANSION["price"]

    model.forget("mansion")

    for reader in (earlier_reader, load_model("made", home.root, **pin)):
        columns = describe_columns(reader)
        assert (columns["area"].max, columns["price"].max) == (HOUSES.area.max(), HOUSES.price.max())
        assert columns["style"].categories == ["Terrace", "Villa", "Flat"]
        assert f"to {HOUSES.area.max()})" in reader.explain(QUERY | {"area": 300})[0]["warnings"][0]
        assert get_warning_codes(reader, style="Palazzo") == get_warning_codes(reader, style="Igloo")
        assert HOUSES.price.max() * 0.8 < read_scatter(reader.snapshot).high < HOUSES.price.max() * 1.15
        with raises_code("far_out_of_range", QueryError):
            reader.explain(QUERY | {"area": 1000}, refuse_beyond=1)


def test_ranges_follow_retained_and_corrected_cases(home, model):
    model.correct("mansion", {"area": 260, "style": "Villa"}, value=800_000, confirm=True)
    model.retain(QUERY | {"area": 20, "style": "Yurt"}, 50_000, ids=["yurt"], confirm=True)

    columns = describe_columns(model)
    assert (columns["area"].min, columns["area"].max, columns["price"].min) == (20, 260, 50_000)
    assert columns["style"].categories == ["Terrace", "Villa", "Flat", "Yurt"]
    assert get_warning_codes(model, area=25) == set()
    assert get_warning_codes(model, style="yurt") == {"no_interval"}
    assert describe_columns(load_model("made", home.root, revision=0))["area"].max == MANSION["area"]

    model.forget("yurt")

    assert describe_columns(model)["area"].min == HOUSES.area.min()
    assert get_warning_codes(model, area=25, style="Yurt") == {"out_of_range", "unseen_category", "no_interval"}


def test_retained_sale_ends_date_warning_and_keeps_temporal_calibration(model):
    query = QUERY | {"sold": "2025-01-10"}
    before = model.explain(query)[0]
    assert "out_of_range" in before["warning_codes"]

    model.retain({"area": 1300, "style": "Flat", "rooms": 29, "sold": "2025-01-05"}, 3e6, confirm=True)

    after = model.explain(query)[0]
    assert (after["warning_codes"], after["interval"]) == ([], before["interval"])


def test_forget_erases_labels_and_bounds_from_home_and_export(home, model, tmp_path):
    assert find_files_containing(home.root, "twenty-nine") == ["manifest.json"]

    model.forget("mansion")
    model.export(tmp_path / "export.zip")

    shutil.unpack_archive(tmp_path / "export.zip", tmp_path / "export")
    assert_mansion_is_erased(home.root)
    assert_mansion_is_erased(tmp_path / "export")
    assert describe_columns(import_model(tmp_path / "export.zip", "copy", home.root)) == describe_columns(model)


@pytest.mark.parametrize("version", [1, 2])
def test_redaction_changes_no_prediction(home, model, monkeypatch, tmp_path, version):
    model.retain(QUERY | {"style": "Palazzo"}, 450_000, ids=["second palazzo"], confirm=True)
    shutil.copytree(home.root, tmp_path / "unredacted")
    ids = ["mansion", "h0", "h199", HOUSES.id[HOUSES.price.idxmin()]]
    queries = [
        QUERY | {"style": style, "owner": owner, "sold": sold}
        for style in ("Villa", "PALAZZO")
        for owner in ("Bank", "Medici")
        for sold in ("2024-07-18", "2024-08-01")
    ]
    model.forget(*ids)
    actual = load_model("made", home.root, version).explain(queries)

    monkeypatch.setattr(repository, "redact_bundle", lambda bundle: None)
    load_model("made", tmp_path / "unredacted").forget(*ids)

    assert actual == load_model("made", tmp_path / "unredacted", version).explain(queries)
    assert describe_columns(model)["style"].categories[-1] == "Palazzo"


def test_load_erases_what_format_1_left(home, model, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(repository, "redact_bundle", lambda bundle: None)
        model.forget("mansion")
    state_path = home.models / "made" / "state.json"
    state_path.write_text(json.dumps(json.loads(state_path.read_text()) | {"format": 1}))
    for directory in home.models.glob("made/versions/*"):
        (directory / redaction.RANGE_FILE).unlink()
        manifest = read_manifest(directory)
        del manifest.files[redaction.RANGE_FILE]
        notes = (
            'Column "rooms" has 1 bad cell, read as missing: row 202: "twenty-nine" is not a number.',
            'In column "area", "Medici" is read as having a thousands separator; the option --decimal changes that.',
        )
        write_manifest(directory, manifest.model_copy(update={"notes": notes}))

    upgraded_model = load_model("made", home.root)

    assert_mansion_is_erased(home.root)
    assert describe_columns(upgraded_model)["area"].max == HOUSES.area.max()
    assert "row 202" in upgraded_model.manifest.notes[0]


@pytest.mark.parametrize("written_file_count", [0, 1, 2, 3])
def test_interrupted_redaction_completes_at_next_load(home, model, monkeypatch, written_file_count):
    write_atomically, paths = redaction.write_atomically, []

    def fail_after_limit(path):
        paths.append(path)
        if len(paths) > written_file_count:
            raise KeyboardInterrupt
        return write_atomically(path)

    with monkeypatch.context() as patch:
        patch.setattr(redaction, "write_atomically", fail_after_limit)
        with pytest.raises(KeyboardInterrupt):
            model.forget("mansion")

    for version in (1, 2):
        assert describe_columns(load_model("made", home.root, version))["area"].max == HOUSES.area.max()
    assert_mansion_is_erased(home.root)


def test_redaction_keeps_corrupt_schema_detectable(home, model):
    path = home.models / "made/versions/1/schema.json"
    path.write_text(path.read_text().replace("Villa", "Vills"))

    model.forget("mansion")

    with raises_code("checksum_mismatch", CorruptDataError):
        load_model("made", home.root, 1)


@pytest.mark.parametrize("file_name", ["difference_context.npz", "derived/values.npy", redaction.RANGE_FILE])
def test_forget_succeeds_with_corrupt_version(home, model, file_name):
    model.promote(1)
    path = home.models / "made/versions/2" / file_name
    path.write_bytes(path.read_bytes()[:-80] + np.full(10, np.inf).tobytes())

    model.forget("h199")

    assert describe_columns(model)["sold"].max == HOUSES.sold[198]


def test_ranges_match_listed_cases_after_witnesses_are_exhausted(home, model):
    largest_ids = HOUSES.sort_values("area").id.tolist()[-2 * ranges.WITNESS_COUNT :]
    for case_id in largest_ids[::2]:
        model.correct(case_id, {"area": 100, "style": "Flat"}, confirm=True)
    model.forget("mansion", *{*largest_ids[1::2], *HOUSES.id[HOUSES["style"] == "Villa"]})

    cases = pd.DataFrame([case["features"] | {"price": case["value"]} for case in model.cases()])
    for reader in (model, load_model("made", home.root)):
        columns = describe_columns(reader)
        assert columns["style"].categories == ["Terrace", "Flat"]
        for name in ("area", "rooms", "sold", "price"):
            assert (columns[name].min, columns[name].max) == (cases[name].min(), cases[name].max())


def test_load_and_edits_scan_no_column(home, monkeypatch):
    load_model("made", home.root).forget("mansion")
    monkeypatch.delattr(ranges.RangeIndex, "_find_witnesses")

    model = load_model("made", home.root)
    model.correct(HOUSES.id[HOUSES.area.idxmax()], {"area": 100}, confirm=True)

    assert describe_columns(model)["area"].max == HOUSES.area.nlargest(2).min()


def test_model_without_cases_has_no_ranges_and_accepts_new_cases(model):
    model.forget("mansion", *HOUSES.id)
    columns = describe_columns(model)
    assert (columns["area"].max, columns["style"].categories, read_scatter(model.snapshot)) == (None, [], None)

    for area in (100, 100.1, 240):
        model.retain(QUERY | {"area": area}, 3000 * area)

    assert describe_columns(model)["area"].max == 240


@pytest.mark.parametrize(("low", "high"), [(75_123, 7_712_345), (-0.00123, 0.00871), (5, 5), (1e15, 1e15 + 3)])
def test_scatter_bounds_are_stable_under_clipping(low, high):
    bounds = compute_scatter_bounds(low, high)
    scatter = Scatter(low=bounds[0], high=bounds[1], bins=64, counts={"twin": [(32, 30, 1)]})

    assert bounds[0] < low <= high < bounds[1]
    assert clip_scatter(scatter, low, high) == scatter


def test_clip_scatter_drops_rows_outside_range():
    scatter = Scatter(low=0, high=1000, bins=10, counts={"twin": [(0, 1, 5), (1, 9, 2), (9, 9, 1)]})

    assert clip_scatter(scatter, 0, 200) == Scatter(low=0, high=210, bins=10, counts={"twin": [(2, 7, 5), (7, 9, 2)]})
