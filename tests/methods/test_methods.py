"""The paper's steps, compared with hand calculations and a naive reference implementation."""

import numpy as np
import pandas as pd
import pytest

from deltamodels.datasets import make_synthetic_cars
from deltamodels.methods import METHODS
from deltamodels.prediction.frames import explain_rows, predict_rows
from deltamodels.training.dataset import build_pairs
from tests.support.training_sets import build_predictor, build_training_set


@pytest.fixture
def four_cases(tmp_path):
    """Return a training set in which x has mean 2.75, and y has mean 20 and standard deviation 10."""
    columns = {"name": list("abcd"), "x": [0, 1, 3, 7], "y": [10, 10, 30, 30]}
    return build_training_set(tmp_path, columns, id=("name",), scaling={"x": "none"})


def test_training_pairs_match_hand_calculation(four_cases):
    method = METHODS["difference_context"]
    states, targets = four_cases.space.states, four_cases.schema.standardize_target(four_cases.values)

    pairs = build_pairs(four_cases.find_nearest_others(2))
    query_indices, source_indices = pairs.T
    context, difference = method.build_inputs(states[query_indices], states[source_indices])

    pair_ids = [four_cases.ids[query_index] + four_cases.ids[source_index] for query_index, source_index in pairs]
    assert pair_ids == ["ab", "ac", "ba", "bc", "cb", "ca", "dc", "db"]
    assert (context[:, 0] + 2.75).tolist() == [0, 0, 1, 1, 3, 3, 7, 7]
    assert difference[:, 0].tolist() == [-1, -3, 1, -2, 2, 3, 4, 6]
    assert method.build_target(targets[query_indices], targets[source_indices]).tolist() == [0, -2, 0, -2, 2, 2, 0, 2]


@pytest.mark.parametrize(
    ("method", "expected_adjustments", "expected_value"),
    [
        ("base", [], 20 + 10 * 1.25),
        ("difference", [10, 30], ((30 + 10) + (10 + 30)) / 2),
        ("difference_context", [22.5, 42.5], ((30 + 22.5) + (10 + 42.5)) / 2),
    ],
)
def test_prediction_matches_hand_calculation(four_cases, method, expected_adjustments, expected_value):
    """The network sums its inputs. The query x=4 is 1.25 above the mean, 1 above case c and 3 above case b."""
    predictor = build_predictor(four_cases, method, lambda inputs: inputs.sum(1, keepdims=True), nte=2)

    (prediction,) = explain_rows(predictor, {"x": 4}, {})

    assert prediction["value"] == pytest.approx(expected_value)
    assert [source["adjustment"] for source in prediction["sources"]] == pytest.approx(expected_adjustments)
    assert [source["id"] for source in prediction["sources"]] == ["c", "b"][: len(expected_adjustments)]


def test_duplicate_row_is_paired_with_its_duplicates_but_not_itself(tmp_path):
    training_set = build_training_set(tmp_path, {"x": [1, 1, 1, 5], "y": [2, 2, 2, 9]})
    first_position = training_set.values.tolist().index(2)
    positions = [first_position, first_position + 1, first_position + 2]

    neighbors = training_set.find_nearest_others(2)

    base_id = training_set.ids[first_position]
    assert [training_set.ids[position] for position in positions] == [base_id, f"{base_id}~2", f"{base_id}~3"]
    for position in positions:
        assert neighbors[position].tolist() == sorted(set(positions) - {position})


def test_predictions_match_naive_reference(tmp_path):
    cars = make_synthetic_cars(340).astype({"mileage": float})
    cars.loc[::9, "mileage"] = np.nan
    cars["engine"] += np.random.default_rng(0).normal(0, 0.01, 340)
    cases, queries = cars[:300], cars[300:].drop(columns="price")

    def run_network(inputs):
        """Return an output that is invariant to the column order, which differs in the reference encoding."""
        context, difference = np.split(inputs, 2, axis=1)
        return (np.tanh(difference).sum(1) * np.square(context).mean(1))[:, None]

    numeric_names = ["year", "mileage", "engine"]
    means, stds = cases[numeric_names].mean(), cases[numeric_names].std(ddof=0)
    encoded = pd.get_dummies(cars.drop(columns="price"), dtype=float).assign(mileage_missing=cars.mileage.isna() * 1.0)
    encoded[numeric_names] = ((encoded[numeric_names] - means) / stds).fillna(0)
    points, expected = encoded.to_numpy(), []
    for query in points[300:]:
        positions = sorted(range(300), key=lambda position: np.linalg.norm(query - points[position]))[:4]
        outputs = [run_network(np.r_[query, query - points[position]][None]).item() for position in positions]
        expected.append(np.mean(cases.price[positions] + cases.price.std(ddof=0) * np.array(outputs)))
    predictor = build_predictor(build_training_set(tmp_path, cases, "price"), "difference_context", run_network, nte=4)

    np.testing.assert_allclose(predict_rows(predictor, queries, {}), expected, atol=0.05)


def test_retrieval_is_invariant_to_row_and_column_order(tmp_path):
    rows = [(a, b, c) for a in range(6) for b in range(6) for c in "pq"]
    grid = pd.DataFrame(rows * 2, columns=["a", "b", "c"])
    grid["y"] = np.random.default_rng(0).integers(5, size=len(grid))

    def explain_grid(cases):
        predictor = build_predictor(build_training_set(tmp_path, cases), "difference", lambda inputs: inputs[:, :1], 7)
        return explain_rows(predictor, grid, {})

    predictions = explain_grid(grid)

    assert explain_grid(grid.sample(frac=1, random_state=1)[["c", "y", "b", "a"]]) == predictions
    for prediction in predictions:
        sort_keys = [(source["distance"], source["id"]) for source in prediction["sources"]]
        assert sort_keys == sorted(sort_keys)
