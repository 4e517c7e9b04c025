"""A new version reads its file as `inspect` does. The live version's file options only resolve ambiguity."""

import io
import zipfile

import pandas as pd
import pytest

from deltamodels.storage.filesystem import Home
from deltamodels.tables.loading import load_table
from deltamodels.training.inheritance import find_live_bundle, load_version_table
from deltamodels.training.options import VersionOptions
from deltamodels.training.pipeline import train_version
from tests.support.errors import raises_code
from tests.support.waiting import wait_until

FAST_OPTIONS = {"methods": ["base"], "epochs": 1}
DAY_FIRST, MONTH_FIRST = "%d/%m/%Y", "%m/%d/%Y"
COVER = pd.DataFrame({"author": ["Quill"] * 8, "remark": "draft"})


def build_sales(year=2025, first_day=9, region="Südost"):
    """Return 8 sales on consecutive days of March, which is too few rows for a test stage."""
    dates = pd.date_range(f"{year}-03-{first_day}", periods=8)
    return pd.DataFrame({"sold": dates, "region": region, "area": 1.125, "price": range(100, 108)})


def write_csv(frame, encoding="utf-8", title="", **options):
    return (title + frame.to_csv(index=False, **options)).encode(encoding)


def write_workbook(**sheets):
    with pd.ExcelWriter(buffer := io.BytesIO()) as writer:
        for name, frame in sheets.items():
            frame.to_excel(writer, sheet_name=name, index=False)
    return buffer.getvalue()


def write_zip(**frames):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, frame in frames.items():
            archive.writestr(f"{name}.csv", write_csv(frame))
    return buffer.getvalue()


OLD, NEW, AMBIGUOUS = build_sales(2024), build_sales(), build_sales(first_day=1)


@pytest.fixture
def train_content(tmp_path):
    """A function that trains a version of one model on a file's bytes, and returns that version."""

    def train_version_on(content, **options):
        (tmp_path / "table").write_bytes(content)
        return train_version(
            Home(tmp_path / "home"), "sales", tmp_path / "table", VersionOptions(**FAST_OPTIONS | options)
        )

    return train_version_on


@pytest.fixture
def load_next(tmp_path):
    """A function that loads a file's bytes as the next version of the model of `train_content` would."""

    def load_content(content):
        (tmp_path / "next").write_bytes(content)
        return load_version_table(
            find_live_bundle(Home(tmp_path / "home"), "sales"), tmp_path / "next", VersionOptions()
        )[0]

    return load_content


def assert_table_equals(table, expected):
    pd.testing.assert_frame_equal(table.to_frame(), expected, check_dtype=False)


@pytest.mark.parametrize(
    ("old_content", "options", "new_content"),
    [
        (write_workbook(cover=COVER, old=OLD), {"sheet": "old"}, write_workbook(new=NEW, old=OLD)),
        (write_workbook(cover=COVER, old=OLD), {"sheet": "old"}, write_workbook(new=NEW)),
        (write_csv(OLD, date_format=DAY_FIRST), {"dates": "day-first"}, write_csv(NEW, date_format=MONTH_FIRST)),
        (
            write_csv(OLD, date_format=DAY_FIRST),
            {"column_dates": {"sold": "day-first"}},
            write_csv(NEW, date_format=MONTH_FIRST),
        ),
        (write_csv(OLD, "cp1252"), {"encoding": "cp1252"}, write_csv(NEW)),
        (write_csv(OLD, "utf-16-le"), {"encoding": "utf-16-le"}, write_csv(NEW, "cp1252")),
        (write_csv(OLD, title="Sales\n\n"), {"header_row": 3}, write_csv(NEW)),
        (write_csv(OLD, sep=";", decimal=","), {"separator": ";", "decimal": ","}, write_csv(NEW)),
        (write_csv(OLD, sep=";", decimal=","), {"column_decimal": {"area": ","}}, write_csv(NEW)),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_new_file_overrides_previous_options(train_content, tmp_path, old_content, options, new_content):
    train_content(old_content, target="price", **options)
    model = train_content(new_content)
    table, _ = find_live_bundle(Home(tmp_path / "home"), "sales").read_table()
    assert model.manifest.waiting_codes == []
    assert_table_equals(table.take(table.parse_column("price").values.argsort()), NEW)
    assert_table_equals(load_table(tmp_path / "table"), NEW)
    assert not any(model.manifest.options[field] for field in options)


@pytest.mark.parametrize(
    ("write", "options", "expected", "code"),
    [
        (
            lambda frame: write_csv(frame, date_format=DAY_FIRST),
            {"dates": "day-first"},
            AMBIGUOUS,
            "date_order_inherited",
        ),
        (lambda frame: write_csv(frame, sep=";", decimal=","), {"decimal": ","}, NEW, "decimal_mark_inherited"),
        (lambda frame: write_csv(frame, sep=";"), {"column_decimal": {"area": "."}}, NEW, "decimal_mark_inherited"),
        (
            lambda frame: write_csv(frame, "cp1250"),
            {"encoding": "cp1250"},
            build_sales(region="Łódź"),
            "file_option_inherited",
        ),
        (lambda frame: write_csv(frame, sep="!"), {"separator": "!", "decimal": "."}, NEW, "file_option_inherited"),
        (lambda frame: write_workbook(cover=COVER, sales=frame), {"sheet": "sales"}, NEW, "file_option_inherited"),
        (lambda frame: write_zip(cover=COVER, sales=frame), {"sheet": "sales.csv"}, NEW, "file_option_inherited"),
    ],
)
def test_previous_options_resolve_ambiguous_file(train_content, load_next, write, options, expected, code):
    train_content(write(OLD), target="price", **options)
    manifest = train_content(write(expected)).manifest
    assert code in manifest.note_codes
    assert manifest.waiting_codes == []
    assert_table_equals(load_next(write(expected)), expected)  # The choice passes on to a third version.


def test_previous_header_row_zero_applies_only_without_header(train_content, load_next):
    train_content(write_csv(OLD, header=False), target="x3", header_row=0)
    assert len(load_next(write_csv(NEW, header=False))) == len(NEW)
    with raises_code("unknown_column"):
        load_next(write_csv(NEW))


def test_ambiguous_dates_follow_latest_version_unless_contradicted(train_content, load_next):
    train_content(write_csv(OLD.assign(listed=OLD.sold), date_format=DAY_FIRST), target="price", dates="day-first")
    train_content(write_csv(NEW.assign(listed=NEW.sold), date_format=MONTH_FIRST))
    assert_table_equals(load_next(write_csv(AMBIGUOUS, date_format=MONTH_FIRST)), AMBIGUOUS)
    with raises_code("ambiguous_date_order"):
        load_next(write_csv(AMBIGUOUS.assign(listed=NEW.sold), date_format=DAY_FIRST))
    with raises_code("mixed_date_order"):
        load_next(write_csv(NEW.assign(sold=["13/03/2025", "03/13/2025"] * 4)))


def test_previous_sheet_does_not_replace_table_with_renamed_target(train_content, load_next):
    train_content(write_workbook(cover=COVER, old=OLD), target="price", sheet="old")
    with raises_code("unknown_column"):
        load_next(write_workbook(new=NEW.rename(columns={"price": "amount"}), old=OLD))


@pytest.mark.parametrize(
    ("old_content", "options", "new_content", "code"),
    [
        (write_workbook(old=OLD, new=NEW), {"sheet": "new"}, write_workbook(old=OLD, new=NEW), "sheet_unconfirmed"),
        (
            write_workbook(cover=COVER, old=OLD),
            {"sheet": "old"},
            write_workbook(cover=COVER, old=OLD, new=NEW),
            "sheet_unconfirmed",
        ),
        (write_zip(cover=COVER, old=OLD), {"sheet": "old.csv"}, write_zip(old=OLD, new=NEW), "sheet_unconfirmed"),
        (write_csv(OLD, decimal=","), {"decimal": ","}, write_csv(NEW, decimal=","), "decimal_mark_unconfirmed"),
    ],
    ids=["skipped-sheet", "added-sheet", "added-file", "decimal"],
)
def test_doubtful_reading_blocks_promotion(train_content, old_content, options, new_content, code):
    train_content(old_content, target="price", **options)
    assert train_content(new_content).manifest.waiting_codes == [code]
    assert train_content(new_content, **options).manifest.waiting_codes == []


def test_http_training_reads_table_as_its_upload_shows(server):
    client = server.client
    previous_options = {"dates": "day-first", "encoding": "cp1252", "header_row": 2}
    for content, options in [
        (write_csv(OLD, "cp1252", "Sales\n", date_format=DAY_FIRST), previous_options),
        (write_csv(NEW, date_format=MONTH_FIRST), {}),
    ]:
        client.put("/v1/tables/regional", content=content, params=options).raise_for_status()
        job = client.post("/v1/models/regional/versions", json={"table": "regional", "target": "price", **FAST_OPTIONS})
        wait_until(lambda job=job: client.get(job.headers["Location"]).json()["state"] not in ("queued", "running"))
    cases = client.get("/v1/models/regional/cases").json()["cases"]
    actual = sorted((case["features"]["sold"], case["features"]["region"]) for case in cases)
    assert actual == [(f"03/{day:02}/2025", "Südost") for day in range(9, 17)]
