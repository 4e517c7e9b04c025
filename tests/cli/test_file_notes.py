"""What scoring and `cases retain` report about the file as a whole."""

import io

import pandas as pd
import pytest

from deltamodels.datasets import EXAMPLE_CAR
from tests.support.processes import run_cli

CARS = pd.DataFrame([EXAMPLE_CAR, EXAMPLE_CAR | {"mileage": 12_345}]).assign(price=15_250)


@pytest.fixture
def workbook_path(tmp_path):
    with pd.ExcelWriter(tmp_path / "cars.xlsx") as writer:
        for name in ("north", "south"):
            CARS.to_excel(writer, sheet_name=name, index=False)
    return tmp_path / "cars.xlsx"


def test_predict_and_retain_report_skipped_sheets(home, workbook_path):
    for command in (["predict"], ["cases", "retain", "--confirm"]):
        assert "[sheet_selected]" in run_cli(*command, "cars", workbook_path, "--home", home.root).stderr


def test_http_scoring_reports_skipped_sheets(server, workbook_path):
    def post_workbook(**parameters):
        headers = {"Content-Type": "application/octet-stream"}
        return server.client.post(
            "/v1/models/cars/predict", content=workbook_path.read_bytes(), headers=headers, params=parameters
        )

    scored = pd.read_csv(io.StringIO(post_workbook().text), keep_default_na=False)
    assert ["sheet_selected" in codes for codes in scored.warning_codes] == [True, False]
    assert "sheet_selected" not in post_workbook(sheet="south").text
    error = post_workbook(header_row=0).json()
    assert error["code"] == "missing_column"
    assert '"south"' in error["detail"]


@pytest.mark.parametrize("frame", [CARS.assign(mileage="far"), CARS[:0]])
def test_predict_fails_if_no_row_is_scored(home, tmp_path, frame):
    frame.to_csv(tmp_path / "cars.csv", index=False)
    result = run_cli("predict", "cars", tmp_path / "cars.csv", "--home", home.root, check=False)
    assert result.returncode == 1
    assert result.stderr.rstrip().endswith("[no_rows_scored]")
    assert len(pd.read_csv(io.StringIO(result.stdout)).error.dropna()) == len(frame)


def test_retain_reads_target_with_decimal_mark_of_file(home, model, tmp_path):
    CARS.assign(price="15.250", id=["a", "b"]).to_csv(tmp_path / "cars.csv", index=False, sep=";")
    run_cli(
        "cases",
        "retain",
        "cars",
        tmp_path / "cars.csv",
        "--column-decimal",
        "price=,",
        "--confirm",
        "--home",
        home.root,
    )
    assert model.case("a")["value"] == 15_250
