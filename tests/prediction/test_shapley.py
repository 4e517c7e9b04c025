"""Per-feature contributions, compared with the definition of Shapley values."""

from itertools import permutations

import numpy as np
import pandas as pd
import pytest

from deltamodels.prediction.frames import explain_rows
from tests.support.training_sets import build_predictor, build_training_set


def test_contributions_equal_mean_marginal_gain_over_all_permutations(tmp_path):
    def run_network(inputs):
        return 1 + np.prod(1 + np.tanh(inputs), 1, keepdims=True)

    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(1, 5)).round(2), columns=[*"abcd", "y"])
    training_set = build_training_set(tmp_path, pd.concat([frame, frame - 6]))
    predictor = build_predictor(training_set, "difference_context", run_network, nte=1)
    case = frame.drop(columns="y").iloc[0].to_dict()
    query = case | {"a": 1.0, "b": -1.0, "d": 2.0}

    def compute_payoff(coalition):
        (prediction,) = explain_rows(predictor, case | {name: query[name] for name in coalition}, {})
        return prediction["sources"][0]["adjustment"]

    def compute_shapley_value(name):
        predecessors = [order[: order.index(name)] for order in permutations("abd")]
        return np.mean([compute_payoff([*coalition, name]) - compute_payoff(coalition) for coalition in predecessors])

    (source,) = explain_rows(predictor, query, {"explain": "features"})[0]["sources"]

    assert source["contributions"] == pytest.approx({name: compute_shapley_value(name) for name in "abd"}, abs=1e-5)
    assert source["offset"] == pytest.approx(compute_payoff([]))
    assert all(source["contributions"].values())


def test_sampled_contributions_are_exact_for_pairwise_interactions(tmp_path):
    def run_network(inputs):
        return (inputs.sum(1) + 4 * inputs[:, 0] * inputs[:, 1])[:, None]

    names = [f"x{index:02}" for index in range(14)]
    training_set = build_training_set(tmp_path, {name: [0, -2] for name in [*names, "y"]})
    predictor = build_predictor(training_set, "difference", run_network, nte=1)

    (source,) = explain_rows(predictor, dict.fromkeys(names, 1), {"explain": "features"})[0]["sources"]

    assert source["contributions"] == pytest.approx(dict.fromkeys(names, 1) | {"x00": 3, "x01": 3})
