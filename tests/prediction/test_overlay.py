"""The overlay gives the same results for any batching of edits, and an edit does not copy the earlier ones."""

import numpy as np
import pytest

from deltamodels.datasets import EXAMPLE_CAR
from deltamodels.prediction.explanation import explain_queries
from deltamodels.prediction.overlay import CaseEdit
from deltamodels.prediction.predictor import ExplainOptions


def make_edits(stored_ids, edit_count):
    """Return random edits of few ids and few distinct rows, so that ties, replacements and compactions are frequent."""
    rng, edits = np.random.default_rng(0), []
    ids = [*stored_ids, *(f"{index:x}" for index in range(150))]
    for index in range(edit_count):
        cells = EXAMPLE_CAR | {"mileage": int(rng.choice([38_000, 38_000, 38_000, 10**6 + index])), "price": index}
        cells["body"] = str(rng.choice(["Estate", f"New {index}"], p=[0.9, 0.1]))
        edits.append(CaseEdit((str(rng.choice(ids)),), None if rng.random() < 0.2 else cells))
    return edits


def summarize_overlay(overlay):
    predictor = overlay.build_predictor()
    records = [EXAMPLE_CAR, EXAMPLE_CAR | {"id": "1"}, EXAMPLE_CAR | {"mileage": 1_000_700, "body": "New 5"}]
    predictions = [
        explain_queries(predictor, predictor.query_parser.parse_records(records), ExplainOptions(**options), bytes)
        for method in ("difference", "twin")
        for options in ({"method": method, "nte": 3}, {"method": method, "where": {"price": {"max": 450}}})
    ]
    cases = [predictor.cases.to_record(position) for position in predictor.cases.sorted_positions.tolist()]
    codes = [np.concatenate(arrays).tolist() for arrays in predictor.ranges.codes.values()]
    numeric_indices = [index for index in range(len(predictor.ranges.lows)) if index not in predictor.ranges.codes]
    bounds = [bound[numeric_indices].tolist() for bound in (predictor.ranges.lows, predictor.ranges.highs)]
    return predictions, cases, codes, bounds


@pytest.mark.parametrize("batch_size", [1, 7, 250])
def test_answers_do_not_depend_on_batching(model, batch_size):
    overlay = empty_overlay = model.snapshot.overlay
    edits = make_edits([case["id"] for case in model.cases()][:20], 500)

    for start in range(0, len(edits), batch_size):
        overlay = overlay.apply_edits(edits[start : start + batch_size])

    predictions, cases, *ranges = summarize_overlay(overlay)
    assert (predictions, cases, *ranges) == summarize_overlay(empty_overlay.apply_edits(edits))
    assert [case["id"] for case in cases] == sorted(case["id"] for case in cases)
    equal_ids = [case["id"] for case in cases if case["features"] == EXAMPLE_CAR]
    assert [source["id"] for source in predictions[0][0]["sources"]] == equal_ids[:3]


def test_successors_of_one_overlay_are_independent(model):
    edits = make_edits([], 120)
    common = model.snapshot.overlay.apply_edits(edits[:100])
    expected_common = summarize_overlay(common)

    first, second = common.apply_edits(edits[100:110]), common.apply_edits(edits[110:])

    assert summarize_overlay(common) == expected_common
    for overlay, own_edits in (first, edits[100:110]), (second, edits[110:]):
        expected_overlay = model.snapshot.overlay.apply_edits(edits[:100] + own_edits)
        assert summarize_overlay(overlay) == summarize_overlay(expected_overlay)


def test_retain_shares_rows_of_earlier_edits(model):
    overlay = model.snapshot.overlay.apply_edits(make_edits([], 100))

    successor = overlay.apply_edits([CaseEdit(("new",), EXAMPLE_CAR | {"price": 1})])

    assert all(array.base is successor.added.rows[name].base for name, array in overlay.added.rows.items())
