import re
from fractions import Fraction

import numpy as np
import pytest
from playwright.sync_api import expect

from deltamodels.datasets import EXAMPLE_CAR
from tests.e2e.browser import build_predict_route, parse_number
from tests.support.processes import run_cli, start_server

PHONE_VIEWPORT = {"width": 375, "height": 700}


def request_prediction(server, query=EXAMPLE_CAR, **options):
    reply = server.client.post("/v1/models/cars/predict", json={"queries": [query], **options})
    return reply.raise_for_status().json()["predictions"][0]


def expect_value(session, prediction):
    expect(session.page.locator(".predicted-value")).to_have_text(f"{prediction['value']:,.0f}")


def test_page_opens_on_stored_case_excluded_from_sources(server, open_page):
    case = server.client.get("/v1/models/cars/cases").json()["cases"][0]
    session = open_page(server, "predict/cars")
    prediction = request_prediction(server, case["features"] | {"id": case["id"]})
    expect_value(session, prediction)
    expect(session.get_field("mileage")).to_have_value(str(case["features"]["mileage"]))
    expect(session.page.locator(".interval")).to_contain_text(f"{prediction['interval']['upper']:,.0f}")
    expect(session.page.locator(".explanation")).not_to_contain_text(case["id"])
    session.check_accessibility()


@pytest.mark.parametrize(("method", "nte"), [("twin", 50), ("difference", 3), ("difference_context", 1)])
def test_displayed_amounts_sum_exactly(server, open_page, method, nte):
    session = open_page(server, build_predict_route("cars", EXAMPLE_CAR, method=method, nte=nte))
    prediction = request_prediction(server, method=method, nte=nte, explain="features")
    expect_value(session, prediction)

    expect(session.page.locator(".comparison-grid .total .total-column")).to_be_in_viewport(ratio=0.9)
    source_values, *parts = session.get_table_rows(".comparison-grid tbody tr")
    adjustments, adapted, weights, shares = (
        [*map(parse_number, row[1:])] for row in session.get_table_rows(".comparison-grid tfoot tr")
    )
    amounts = [[parse_number(cell) if re.fullmatch(r"[+−][\d,]+", cell) else 0 for cell in row[2:]] for row in parts]
    assert [sum(column) for column in zip(*amounts, strict=True)] == adjustments
    assert [
        parse_number(value) + change for value, change in zip(source_values[1:], adjustments, strict=True)
    ] == adapted
    assert sum(weights[:-1]) == weights[-1] == 1
    assert method == "twin" or set(weights[:-1]) == {Fraction(1, nte)}
    assert sum(shares[:-1]) == shares[-1] == adapted[-1] == round(prediction["value"])

    first = prediction["sources"][0]
    displayed = {row[0]: float(amount[0]) for row, amount in zip(parts, amounts, strict=True) if row[0] in EXAMPLE_CAR}
    assert displayed == pytest.approx(dict.fromkeys(EXAMPLE_CAR, 0) | first["contributions"], abs=1.5)
    marked = session.page.locator(".comparison-grid tbody tr:has(td:nth-child(3) mark) th").all_text_contents()
    assert set(marked) == {name for name in EXAMPLE_CAR if EXAMPLE_CAR[name] != first["features"][name]}

    lines = session.get_table_rows(".adaptation-chart tbody tr")
    assert [parse_number(line[4]) for line in lines] == [
        round(source["adapted_value"]) for source in prediction["sources"]
    ]
    assert sum(parse_number(line[6]) for line in lines) == shares[-1]


def test_inputs_methods_and_exclusions_update_prediction(server, open_page):
    session = open_page(server, build_predict_route("cars", EXAMPLE_CAR))
    session.get_field("mileage").fill("90,000")
    query = EXAMPLE_CAR | {"mileage": 90000}
    expect_value(session, request_prediction(server, query))

    session.get_field("Method").select_option("difference")
    session.get_field("Sources (nte)").fill("12")
    expect_value(session, before := request_prediction(server, query, method="difference", nte=12))
    session.click_button("Further sources")
    expect(session.page.locator(".comparison-grid thead")).not_to_contain_text(nearest := before["sources"][0]["id"])
    session.click_button("Nearer sources")

    session.page.locator(".comparison-grid").get_by_label("Exclude source 1", exact=True).press("Enter")
    expect_value(
        session, request_prediction(server, query, method="difference", nte=12, where={"$id": {"not": [nearest]}})
    )
    expect(session.page.locator(":focus")).to_have_attribute("aria-label", "Exclude source 1")

    session.get_field("Method").select_option("base")
    expect(session.page.get_by_role("heading", name="No sources")).to_be_visible()
    expect_value(session, request_prediction(server, query, method="base"))

    session.page.reload()
    session.get_field("Method").select_option("difference")
    session.get_field("Sources (nte)").fill("12")
    session.click_button(f"Restore {nearest}")
    expect_value(session, before)


def test_aggregate_column_summarizes_its_sources(server, open_page):
    session = open_page(server, build_predict_route("cars", EXAMPLE_CAR, nte=200))
    expect(session.page.locator(".comparison-grid")).to_be_visible()
    aggregated_sources = request_prediction(server, nte=200)["sources"][
        session.page.locator(".comparison-grid thead .source").count() :
    ]
    mileage = np.average(
        [source["features"]["mileage"] for source in aggregated_sources],
        weights=[source["weight"] for source in aggregated_sources],
    )
    other_bodies = sum(source["features"]["body"] != EXAMPLE_CAR["body"] for source in aggregated_sources)
    for column, summary in {"mileage": f"mean {mileage:,.0f}", "body": f"{other_bodies} differ"}.items():
        assert session.page.locator(
            f".comparison-grid tr:has(th:text-is('{column}')) .aggregate-column small"
        ).all_inner_texts() == [summary]


def test_late_response_does_not_replace_newer_one(server, open_page):
    session, delayed_routes = open_page(server, build_predict_route("cars", EXAMPLE_CAR)), []
    expect_value(session, request_prediction(server))
    session.page.route(
        "**/predict", lambda route: route.continue_() if delayed_routes else delayed_routes.append(route)
    )
    with session.page.expect_request("**/predict"):
        session.get_field("mileage").fill("20000")
    expect(session.page.locator(".prediction-values")).to_have_attribute("aria-busy", "true")
    session.get_field("mileage").fill("120000")
    expect_value(session, newer := request_prediction(server, EXAMPLE_CAR | {"mileage": 120000}))
    delayed_routes[0].fulfill(response=delayed_routes[0].fetch())
    session.click_button("Share…")
    expect(session.get_field("Link")).to_have_value(re.compile("120000"))
    expect_value(session, newer)


def test_invalid_input_is_reported_and_clears_prediction(server, open_page):
    session = open_page(server, build_predict_route("cars", EXAMPLE_CAR))
    session.expected_statuses = [404, 422]
    expect_value(session, request_prediction(server))
    session.get_field("mileage").fill("lots")
    expect(session.page.get_by_role("alert")).to_have_text(re.compile('"mileage".*"lots"'))
    expect(session.get_field("mileage")).to_have_attribute("aria-invalid", "true")
    expect(session.page.locator(".predicted-value, .comparison-grid")).to_have_count(0)

    expect(session.open_route("predict/carz").page.get_by_role("main")).to_contain_text('"carz"')
    expect(session.open_route("predict/cars?query=%7B%22bo").page.get_by_role("main")).to_contain_text("“query”")


def test_fifty_sources_print_on_one_page(server, open_page):
    session = open_page(server, build_predict_route("cars", EXAMPLE_CAR, nte=50), color_scheme="dark")
    expect_value(session, request_prediction(server, nte=50))
    for paper in ("A4", "Letter"):
        assert len(re.findall(rb"/Type\s*/Page\b", session.page.pdf(format=paper))) == 1
    expect(session.page.locator(".adaptation-chart tbody tr")).to_have_count(50)


def test_pages_fit_phone_viewport_in_dark_mode(server, open_page):
    session = open_page(server, "predict/cars", viewport=PHONE_VIEWPORT, color_scheme="dark")
    expect(session.page.locator(".comparison-grid")).to_be_visible()
    session.page.keyboard.press("End")
    expect(session.page.locator(".adaptation-chart tfoot")).to_be_in_viewport()
    expect(session.page.locator(".predicted-value")).to_be_in_viewport(ratio=1)
    session.check_accessibility()
    for route, last in [("model/cars", ".scatter-plots"), ("cases/cars", ".search-bar")]:
        expect(session.open_route(route).page.locator(last)).to_be_visible()
        session.check_accessibility()
    session.click_button("Light")
    session.page.reload()
    expect(session.page.locator("body")).to_have_css("background-color", "rgb(245, 245, 242)")


def test_page_prompts_for_key_and_works_with_predict_permission(home, open_page):
    key = run_cli("keys", "create", "clerk", "--right", "predict", "--home", home.root).stdout.strip()
    with start_server(home.root) as server:
        session = open_page(server, "")
        session.expected_statuses = [401, 403]
        session.click_button("Enter a key")
        session.check_accessibility()
        session.page.keyboard.type(f"{key}\n")
        expect(session.page.locator(".comparison-grid")).to_be_visible()
        assert key not in session.page.url
        session.click_link("Compare its methods, or score a file")
        session.drop_file("one.csv", f"{','.join(EXAMPLE_CAR)}\n{','.join(map(str, EXAMPLE_CAR.values()))}\n")
        assert "prediction" in session.download_file("Download the result").read_text()
        expect(session.open_route("cases/cars").page.get_by_role("main")).to_contain_text('"clerk"')
