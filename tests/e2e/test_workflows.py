"""Complete workflows from an empty home, with HTML markup in every user-controlled text."""

import json
import re

import pandas as pd
import pytest
from playwright.sync_api import expect

from deltamodels.datasets import EXAMPLE_CAR, make_synthetic_cars
from deltamodels.storage.filesystem import Home
from tests.e2e.browser import build_predict_route
from tests.support.models import train_small_model
from tests.support.processes import start_server

TARGET, COLUMN, CELL = "<u>price</u>", "<img src=x onerror=alert(1)>", "<script>alert(2)</script>"
MARKUP = "main u, main img[onerror], main script, dialog u, dialog img, dialog script"


@pytest.fixture(scope="module")
def empty_server(tmp_path_factory):
    with start_server(tmp_path_factory.mktemp("home"), env={"DELTAMODELS_JOB_WORKERS": "1"}) as server:
        yield server


@pytest.fixture(scope="module")
def cars():
    names = {"price": TARGET, "body": COLUMN, "gearbox": "__proto__"}
    return make_synthetic_cars(200).replace({"Estate": CELL, "SUV": CELL, "City": CELL}).rename(columns=names)


def check_page(session, *texts):
    for text in texts:
        expect(session.page.locator("body")).to_contain_text(text)
    expect(session.page.locator(MARKUP)).to_have_count(0)
    session.check_accessibility()


def test_upload_train_predict_retain_and_forget(empty_server, open_page, cars):
    session = open_page(empty_server, "")
    page, session.expected_statuses = session.page, [422]
    session.click_link("Train a model")
    sales = cars.assign(sold="01/02/2026", mileage=cars["mileage"] + 0.5)
    session.drop_file("Used cars (2026).csv", sales.to_csv(index=False, sep=";", decimal=","))
    expect(page.get_by_role("alert").first).to_contain_text("--dates")
    session.get_field("Dates").select_option("day-first")
    session.get_field("Role of sold").select_option("shown")
    session.get_field("Role of engine").select_option("hidden")
    expect(page.get_by_role("row", name="engine")).not_to_contain_text(" to 2")
    session.get_field("Target").select_option(TARGET)
    page.get_by_text("Options", exact=True).click()
    for method in ("base", "difference", "twin"):
        session.get_field(method).uncheck()
    session.get_field("Epochs").fill("30")
    check_page(session, COLUMN, CELL, "200 rows")
    session.click_button("Train")

    expect(page.get_by_role("progressbar")).to_be_visible()
    expect(page.get_by_role("img", name="Predicted against actual for difference_context")).to_be_visible()
    model = empty_server.client.get(model_path := "/v1/models/Used-cars-2026").json()
    check_page(session, f"{model['evaluation']['scores']['difference_context']['r2']:.4f}")
    session.drop_file("new.csv", cars.head(7).to_csv(index=False))
    assert pd.read_csv(session.download_file("Download the result"))["prediction"].notna().sum() == 7

    session.click_link("Predict")
    session.get_field(COLUMN).select_option(CELL)
    expect(session.get_field("mileage")).to_have_value(re.compile(r"^\d+,5$"))
    session.get_field("mileage").fill("12.345")  # With a decimal comma, the point separates thousands.
    expect(page.locator(".comparison-grid .query").get_by_text("12.345")).to_be_visible()
    check_page(session, TARGET, COLUMN, CELL, "__proto__", "Offset")
    expect(page.get_by_role("main")).not_to_contain_text("engine")
    before = page.locator(".predicted-value").text_content()
    session.click_button("Share…")
    link = session.get_field("Link").input_value()
    page.keyboard.press("Escape")

    session.click_button("Retain…")
    session.get_field(f"True {TARGET}").fill("9000000")
    session.get_field("Id").fill(case_id := "<u>a/1</u>")
    session.click_button("Retain")
    page.get_by_role("dialog").get_by_role("checkbox").check()
    check_page(session)
    session.click_button("Retain")
    expect(page.locator(".comparison-grid thead")).to_contain_text(case_id)
    retained = empty_server.client.get(f"{model_path}/cases", params={"search": case_id}).json()["cases"]
    assert [(case["value"], case["features"]["mileage"]) for case in retained] == [(9_000_000, 12345)]

    page.goto(link)
    expect(page.locator(".predicted-value")).to_have_text(before)
    session.click_button("Use the live model")
    expect(page.locator(".comparison-grid thead")).to_contain_text(case_id)

    page.get_by_role("link", name="Cases", exact=True).click()
    session.click_button("Next")
    check_page(session, "26–50 of 201 cases", COLUMN, CELL)
    session.get_field("Search").fill("12345")
    session.click_button(case_id)
    session.click_button("Forget…")
    session.click_button("Forget")
    expect(page.get_by_role("main")).to_contain_text("No case matches")
    assert empty_server.client.get(model_path).json()["cases"] == 200


def test_plan_and_run_factorial_study_and_train_best_cell(empty_server, server, open_page, cars):
    session = open_page(empty_server, "studies")
    page, session.expected_statuses = session.page, [422]
    page.locator("input[type=file]").set_input_files(
        {"name": "grid.csv", "mimeType": "text/csv", "buffer": cars.to_csv(index=False).encode()}
    )
    session.get_field("Target").select_option(TARGET)
    session.get_field("Preset").select_option("Paper: airfoil")
    # 19 test sizes; base, five ntr of two methods and the control; 41 epochs and 10 nte.
    check_page(session, f"{19 * 12} fits will give {19 * (41 + 2 * 5 * 41 * 10 + 10):,} cells")

    session.get_field("Preset").select_option("")
    session.get_field("Epochs").fill("1 to x")
    expect(page.get_by_role("alert").last).to_contain_text("epochs")
    expect(page.get_by_role("button", name="Start the study")).to_be_disabled()
    session.get_field("Epochs").fill("2 to 6 by 2")
    session.get_field("Hidden layers").fill("8,4")
    for method in ("base", "difference"):
        session.get_field(method).uncheck()
    expect(page.get_by_role("main")).to_contain_text("2 fits will give 12 cells")
    session.click_button("Start the study")

    expect(page.locator(".report img").first).to_be_visible()
    assert page.locator(".report img").first.evaluate("image => image.decode().then(() => image.naturalWidth)") > 300
    check_page(session, TARGET, COLUMN, "12 of 12 cells")
    assert len(pd.read_csv(session.download_file("↓ results.csv"))) == 12
    spec = json.loads(session.download_file("↓ summary.json").read_bytes())["spec"]
    assert (spec["epochs"], spec["hidden"]) == ([2, 4, 6], [[8, 4]])
    study = page.url.rpartition("/")[2]

    # The model "cars" has another target and other columns, so the new version has to wait.
    exported = server.client.get("/v1/models/cars/export").content
    empty_server.client.put("/v1/models/cars/import", content=exported).raise_for_status()
    session.click_button("Train the best cell…")
    session.get_field("Model name").fill("cars")
    session.click_button("Train")
    check_page(session, "Make it live", TARGET)
    session.click_button("Make it live")
    check_page(session, f"predicts {TARGET} from 200 cases")
    assert empty_server.client.get("/v1/models/cars").json()["version"] == 2

    session.open_route(build_predict_route("cars", EXAMPLE_CAR, method="difference", nte=50, version=1, revision=0))
    check_page(session, "Predicted price", "Known price", "version 1")
    expect(page.locator(".comparison-grid tr:has(th:text-is('gearbox'))")).to_contain_text(EXAMPLE_CAR["gearbox"])
    expect(page.locator(".warning")).to_have_count(0)
    empty_server.client.delete("/v1/models/cars").raise_for_status()

    page.goto(f"{empty_server.url}/v1/studies/{study}/report")
    expect(page.get_by_role("heading", level=1)).to_contain_text(TARGET)
    expect(page.get_by_role("main")).to_contain_text(COLUMN)
    expect(page.locator(MARKUP)).to_have_count(0)


def start_curve_study(server, open_page, cars, seeds):
    server.client.put("/v1/tables/curves", content=cars.to_csv(index=False)).raise_for_status()
    session = open_page(server, "studies")
    session.get_field("Or one uploaded before").select_option("curves")
    session.get_field("Kind").select_option("learning_curve")
    session.get_field("Target").select_option(TARGET)
    session.get_field("linear").check()
    session.get_field("linear_svm").uncheck()
    for label, text in {"Folds": "2", "Training sizes": "20, 40, 80", "Noise levels": "0, 1"}.items():
        session.get_field(label).fill(text)
    session.get_field("Seeds").fill(f"1 to {seeds}")
    expect(session.page.get_by_role("main")).to_contain_text(f"{4 * seeds:,} fits will give {12 * seeds:,} cells")
    session.click_button("Start the study")
    return session


def test_run_learning_curve_study(empty_server, open_page, cars):
    session = start_curve_study(empty_server, open_page, cars, seeds=1)
    expect(session.page.locator(".report img").first).to_be_visible()
    assert set(pd.read_csv(session.download_file("↓ results.csv"))["noise"]) == {0, 1}


def test_cancel_resume_and_delete_long_study(empty_server, open_page, cars):
    session = start_curve_study(empty_server, open_page, cars, seeds=1000)
    expect(session.page.locator(".job-status")).to_contain_text(re.compile(r"\d\d of 4,000 fits"))
    session.click_button("Show the scores so far")
    expect(session.page.get_by_role("table", name="So far")).to_contain_text("80")
    session.click_button("Cancel")
    expect(session.page.locator(".badge")).to_have_text("cancelled")
    assert 0 < len(pd.read_csv(session.download_file("↓ partial-results.csv"))) < 12_000
    check_page(session, "So far")
    session.click_button("Resume")
    session.click_button("Cancel")

    job = session.page.url.rpartition("/")[2]
    session.click_button("Delete…")
    session.click_button("Delete")
    expect(session.page.get_by_role("heading", level=1)).to_have_text("Studies")
    assert empty_server.client.get(f"/v1/jobs/{job}").status_code == 404


def test_promotion_that_shows_hidden_column_needs_confirmation(server, open_page):
    home, cars = Home(server.home), make_synthetic_cars(60)
    train_small_model(home, cars, "private", target="price")
    train_small_model(home, cars, "private", hide=("engine",)).promote()
    session = open_page(server, "model/private?version=1")
    session.expected_statuses = [409]

    session.click_button("Make it live")
    check_page(session, "Show a hidden column?")
    assert server.client.get("/v1/models/private").json()["version"] == 2
    session.click_button("Show it and make it live")

    check_page(session, "predicts price from 60 cases")
    assert server.client.get("/v1/models/private").json()["version"] == 1
    server.client.delete("/v1/models/private").raise_for_status()
