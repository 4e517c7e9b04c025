"""Filters on sources, and paging and searching of cases."""

import pandas as pd
import pytest

from deltamodels.datasets import EXAMPLE_CAR, make_synthetic_cars
from deltamodels.errors import InputError
from deltamodels.registry.descriptions import BrowseOptions, get_case_page
from deltamodels.storage.filesystem import Home
from tests.support.errors import raises_code
from tests.support.models import RETRIEVAL_KINDS, force_retrieval_kind, get_source_ids, train_small_model

FILTERS_AND_PREDICATES = [
    ({"year": {"min": 2020, "max": 2022}}, lambda row: 2020 <= row["year"] <= 2022),
    ({"Fuel": ["diesel", "Hybrid"], "body": "SUV"}, lambda row: row["fuel"] != "Petrol" and row["body"] == "SUV"),
    ({"gearbox": {"not": ["Manual"]}}, lambda row: row["gearbox"] != "Manual"),
    ({"sold": {"min": "2025-01-03", "max": "2025-01-04"}}, lambda row: "2025-01-03" <= row["sold"] < "2025-01-05"),
    ({"sold": "2025-01-04"}, lambda row: row["sold"].startswith("2025-01-04")),
    ({"sold": {"not": "2025-01-04"}}, lambda row: not row["sold"].startswith("2025-01-04")),
    ({"dealer": [None, "D3"]}, lambda row: row["dealer"] in (None, "D3")),
    ({"price": {"max": 9000}}, lambda row: row["price"] <= 9000),
    ({"id": {"not": ["c5", "c9", "new"]}}, lambda row: row["id"] not in ("c5", "c9", "new")),
    ({"$id": ["c5", "new", "absent"]}, lambda row: row["id"] in ("c5", "new")),
]
QUERY = EXAMPLE_CAR | {"sold": "2025-01-04T09:00"}


@pytest.fixture(scope="module", params=RETRIEVAL_KINDS)
def edited_model(request, tmp_path_factory):
    """Return a model with id, date, shown and hidden columns, after one edit of each kind."""
    cars = make_synthetic_cars(400).assign(
        id=[f"c{index}" for index in range(400)],
        sold=pd.date_range("2025-01-01", periods=400, freq="7h").strftime("%Y-%m-%dT%H:%M"),
        dealer=[f"D{index % 7}" if index % 5 else None for index in range(400)],
        secret=range(400),
    )
    home = Home(tmp_path_factory.mktemp("edited_model") / "home")
    with force_retrieval_kind(request.param):
        model = train_small_model(home, cars, target="price", show=("dealer",), hide=("secret",))
    model.retain(QUERY | {"dealer": "D3", "secret": 4}, 17_000, ids="new", confirm=True)
    model.forget("c10", "c11")
    model.correct("c12", {"year": 2021}, confirm=True)
    return model


@pytest.mark.parametrize(("where", "predicate"), FILTERS_AND_PREDICATES)
def test_filter_retrieves_nearest_matching_cases(edited_model, where, predicate):
    predictor = edited_model.predictor
    query_point = predictor.schema.encode(predictor.query_parser.parse_records([QUERY]).parsed)[0].astype(float)
    rows = [case["features"] | {"id": case["id"], "price": case["value"]} for case in edited_model.cases()]
    matching_ids = [row["id"] for row in rows if predicate(row)]

    def compute_squared_distance(case_id):
        case_point = predictor.schema.encode(predictor.cases.parsed[[predictor.cases.find_position(case_id)]])
        return ((case_point - query_point) ** 2).sum()

    (prediction,) = edited_model.explain(QUERY, where=where, nte=8)

    assert [source["id"] for source in prediction["sources"]] == sorted(matching_ids, key=compute_squared_distance)[:8]
    assert [case["id"] for case in edited_model.cases(where=where)] == matching_ids
    assert prediction["interval"] is None
    assert ("fewer_sources" in prediction["warning_codes"]) == (len(matching_ids) < 8)


def test_id_column_filter_matches_case_retained_without_id_cell(tmp_path):
    cars = make_synthetic_cars(60).assign(plate=[f"P{index}" for index in range(60)])
    model = train_small_model(Home(tmp_path / "home"), cars, target="price", id=("plate",))
    model.retain(EXAMPLE_CAR, 17_000, ids="P60", confirm=True)

    assert sorted(get_source_ids(model, EXAMPLE_CAR, where={"plate": ["P1", "P60"]})) == ["P1", "P60"]
    assert "P60" not in get_source_ids(model, EXAMPLE_CAR, where={"plate": {"not": ["P60"]}})


def test_filtered_query_excludes_case_with_same_id(edited_model):
    queries = [QUERY | {"id": "c5"}, QUERY]

    with_id, without_id = edited_model.explain(queries, where={"$id": ["c5", "c6"]}, explain="features")

    assert [(source["id"], source["weight"]) for source in with_id["sources"]] == [("c6", 1)]
    assert with_id["value"] == with_id["sources"][0]["adapted_value"]
    assert len(without_id["sources"]) == 2


@pytest.mark.parametrize(
    ("where", "expected_code", "expected_names"),
    [
        ({"year": 1800}, "no_matching_cases", []),
        ({"yaer": 2020}, "unknown_column", ["yaer", "year"]),
        ({"year": {"from": 2020}}, "invalid_filter", ["year", "min", "max"]),
        ({"year": "soon"}, "invalid_filter", ["year", "soon"]),
        ({"year": [[2020]]}, "invalid_filter", ["year"]),
        ({"fuel": {"min": "A"}}, "invalid_filter", ["fuel"]),
        ({"$id": {"min": "a"}}, "invalid_filter", ["$id"]),
    ],
)
def test_invalid_filter_is_rejected(edited_model, where, expected_code, expected_names):
    with raises_code(expected_code, InputError) as raised:
        edited_model.predict(QUERY, where=where)

    for name in expected_names:
        assert f'"{name}"' in str(raised.value)


@pytest.mark.parametrize("name", ["secret", "secrett"])
def test_filter_error_does_not_reveal_hidden_column(edited_model, name):
    with raises_code("unknown_column", InputError) as raised:
        edited_model.predict(QUERY, where={name: {"min": 3}})
    with raises_code("unknown_column", InputError) as raised_for_absent:
        edited_model.predict(QUERY, where={"zzz": {"min": 3}})

    assert str(raised.value) == str(raised_for_absent.value).replace("zzz", name)


def test_base_method_rejects_filter(model):
    with raises_code("filter_not_supported", InputError):
        model.predict(EXAMPLE_CAR, method="base", where={"year": 2020})


def test_case_lookups_reject_lone_surrogates(model):
    with raises_code("invalid_unicode", InputError):
        model.predict(EXAMPLE_CAR, where={"$id": ["\ud800"]})
    with raises_code("invalid_unicode", InputError):
        model.predict(EXAMPLE_CAR | {"id": "\ud800"})
    with pytest.raises(InputError):
        list(model.cases("\ud800"))


def test_pages_list_each_case_once_in_id_order(edited_model):
    ids, page = [], None
    while page is None or page.next:
        page = get_case_page(edited_model.snapshot, BrowseOptions(limit=133, after=page and page.next))
        ids += [case.id for case in page.cases]

    assert ids == sorted({f"c{index}" for index in range(400)} - {"c10", "c11"} | {"new"})
    assert page.total == 399
    assert "secret" not in page.model_dump_json() + str(edited_model.case("new")) + str(edited_model.log())


def test_search_matches_cells_and_ids_but_not_column_names(model):
    model.retain(EXAMPLE_CAR | {"body": 'Coupé "GT" (2+2)'}, 17_531, ids="Lot/7")

    def search_ids(search):
        return [case["id"] for case in model.cases(search)]

    for search in ("COUPÉ 38000", '"gt"', "(2+2)", "lot/", "17531"):
        assert search_ids(search) == ["Lot/7"]
    assert search_ids("gearbox") == search_ids(".*") == []
    assert len(search_ids("diesel")) == (make_synthetic_cars(600).fuel == "Diesel").sum()
