"""A unit shares one fit between many cells. Each cell must equal an independent fit with the same settings."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.model_selection import train_test_split
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from deltamodels.errors import TableError, TrainingError
from deltamodels.estimators import BaseNetworkRegressor, DifferenceRegressor, TwinRegressor
from deltamodels.jobs.offline import run_studies
from deltamodels.studies.factorial import runner
from deltamodels.training.difference import mlp
from tests.support.errors import raises_code

SCORERS = {
    "r2": metrics.r2_score,
    "explained_variance": metrics.explained_variance_score,
    "mae": metrics.mean_absolute_error,
    "mse": metrics.mean_squared_error,
}
TIMING_COLUMNS = ["fit_seconds", "retrieval_seconds"]


def assert_scores_match(cell, estimator, train, test, **predict_options):
    """Assert that `cell` has the scores of `estimator`, fitted on the frame `train` and evaluated on `test`."""
    estimator.fit(train.drop(columns="rent"), train["rent"])
    predictions = estimator.predict(test.drop(columns="rent"), **predict_options)
    expected = {name: scorer(test["rent"], predictions) for name, scorer in SCORERS.items()}
    assert {name: cell[name] for name in SCORERS} == pytest.approx(expected, rel=1e-4, abs=1e-6)


def write_csv(frame, path):
    """Write `frame` to `path`, and return the path as a string for use in a spec."""
    frame.to_csv(path, index=False)
    return str(path)


@pytest.mark.parametrize(
    ("method", "network_options"),
    [("base", {}), ("difference", {}), ("difference_context", {"activation": "tanh", "loss": "huber"})],
)
def test_paper_method_cell_matches_estimator(rents, make_spec, run_study, method, network_options):
    factors = {"epochs": [30, 1, 9], "ntr": [2, 4], "nte": [7, 1, 3], "seeds": [4, 5], "test_size": [0.3, 0.6]}
    options = {"scaling": {"district": "standard"}, **network_options}
    cells = run_study(make_spec(methods=[method], restarts=2, **factors, **options)).to_pandas()
    selected = cells.query("method == @method and epochs == 9 and seed == 5 and restart == 1 and test_size == 0.3")
    options |= {"hidden": (8, 4), "epochs": 9}
    if method == "base":
        estimator, expected_steps = BaseNetworkRegressor(**options), 9 * 2
    else:
        selected = selected.query("ntr == 2 and nte == 3")
        estimator, expected_steps = DifferenceRegressor(context=method != "difference", ntr=2, nte=3, **options), 9 * 4
    (cell,) = selected.to_dict("records")
    estimator.set_params(random_state=int(cell["random_state"]))
    assert_scores_match(cell, estimator, *train_test_split(rents, test_size=0.3, random_state=5))
    assert cell["steps"] == expected_steps
    assert cells.query("method == @method")["r2"].is_unique


def test_twin_cell_matches_estimator(rents, make_spec, run_study):
    cell = run_study(make_spec(methods=["twin"], effort=[0.02], nte=[2, 8])).to_pylist()[0]
    assert (cell["method"], cell["nte"], cell["epochs"], cell["ntr"]) == ("twin", 2, None, None)
    estimator = TwinRegressor(effort=0.02, random_state=1)
    assert_scores_match(cell, estimator, *train_test_split(rents, test_size=0.2, random_state=1), nte=2)


def test_control_matches_k_neighbors_regressor(make_spec, run_study, tmp_path):
    frame = pd.DataFrame(np.random.default_rng(1).normal(size=(200, 4)), columns=["a", "b", "c", "rent"])
    cells = run_study(make_spec(table=write_csv(frame, tmp_path / "table.csv"), methods=["knn"], nte=[1, 6]))
    for cell in cells.to_pylist():
        reference = make_pipeline(StandardScaler(), KNeighborsRegressor(cell["nte"]))
        assert_scores_match(cell, reference, *train_test_split(frame, test_size=0.2, random_state=1))


def test_test_table_is_parsed_with_training_columns(rents, make_spec, run_study, tmp_path):
    """The test table has only numeric-looking districts, reverses the column order, and lacks an ignored column."""
    frame = rents.replace({"north": "1", "center": "2"})
    train, test = frame[:200], frame[200:].query("district != 'south'").iloc[:, ::-1]
    train_path = write_csv(train.assign(row=1), tmp_path / "train.csv")
    split = {"table": write_csv(test, tmp_path / "test.csv")}
    cell = run_study(make_spec(methods=["base"], ignore=["row"], table=train_path, split=split)).to_pylist()[0]
    assert_scores_match(cell, BaseNetworkRegressor(hidden=(8, 4), epochs=2, random_state=1), train, test)


def test_test_table_with_missing_feature_is_rejected(rents, make_spec, run_study, tmp_path):
    spec = make_spec(split={"table": write_csv(rents.drop(columns="floor"), tmp_path / "test.csv")})
    with raises_code("unknown_column", TableError) as raised:
        run_study(spec)
    assert "floor" in str(raised.value)


def test_cell_is_independent_of_grid_and_batch_sizes(make_spec, run_study, monkeypatch):
    fields = {"methods": ["difference"], "sources": ["nearest", "random"]}
    small_grid = run_study(make_spec(epochs=[5], ntr=[2], nte=[2], **fields)).to_pandas()
    monkeypatch.setattr(runner, "PAIRS_PER_BLOCK", 50)
    monkeypatch.setattr(runner, "WEIGHTS_PER_BATCH", 150)
    large_grid = run_study(make_spec(epochs=[1, 2, 5], ntr=[2, 6], nte=[2, 9], **fields)).to_pandas()
    merged = small_grid.merge(large_grid, on=["method", "sources", "epochs", "ntr", "nte"])
    assert len(merged) == 4
    assert merged["r2_x"].tolist() == pytest.approx(merged["r2_y"].tolist(), abs=1e-6)


def test_random_sources_score_well_only_with_adaptation(make_spec, run_study):
    cells = run_study(make_spec(methods=["difference"], sources=["random"], epochs=[300], nte=[5])).to_pandas()
    r2 = cells.set_index("method")["r2"]
    assert r2["knn"] < 0.1 < 0.9 < r2["difference"]


def test_infeasible_cells_name_the_factor_and_others_are_scored(make_spec, run_study):
    spec = make_spec(methods=["difference"], sample=20, test_size=[0.8, 0.99], ntr=[3, 4], nte=[4, 5])
    cells = run_study(spec).to_pandas()
    assert (cells["r2"].isna() == cells["error"].notna()).all()
    # Four training rows allow ntr <= 3 and nte <= 4. The last two cells are the control's.
    mentions = cells.query("test_size == 0.8")["error"].fillna("").str.findall(r"\b(?:ntr|nte|\d+)\b")
    assert mentions.tolist() == [[], ["nte", "4"], ["ntr", "3"], ["ntr", "3"], [], ["nte", "4"]]
    assert cells.query("test_size == 0.99")["error"].str.contains("0.99", regex=False).all()


def test_source_counts_above_training_limits_give_infeasible_cells(make_spec, run_study):
    cells = run_study(make_spec(methods=["difference"], ntr=[2, 5000], nte=[3, 100_000])).to_pandas()
    assert cells["r2"].notna().tolist() == [True, False, False, False, True, False]
    assert cells["error"].dropna().str.findall(r"\b(?:ntr|nte)\b").tolist() == [["nte"], ["ntr"], ["ntr"], ["nte"]]


def test_diverged_fit_records_training_error_and_control_is_scored(rents, make_spec, run_study, monkeypatch):
    # Adam's steps are bounded, so real data almost never diverges. Huge initial weights force it.
    init_weights = mlp.init_glorot_weights
    monkeypatch.setattr(mlp, "init_glorot_weights", lambda *args: [array * 1e15 for array in init_weights(*args)])
    with raises_code("training_diverged", TrainingError) as raised:
        BaseNetworkRegressor(hidden=(8, 4), epochs=1).fit(rents.drop(columns="rent"), rents["rent"])
    *base_cells, control_cell = run_study(make_spec(methods=["base"], nte=[1], epochs=[1, 2])).to_pylist()
    assert [(cell["r2"], cell["error"]) for cell in base_cells] == [(None, str(raised.value))] * 2
    assert control_cell["r2"] > 0


def test_single_test_row_has_errors_but_no_r2(make_spec, run_study):
    (cell,) = run_study(make_spec(methods=["knn"], sample=20, test_size=[0.05], nte=[1])).to_pylist()
    assert (cell["r2"], cell["mse"]) == (None, cell["mae"] ** 2)
    assert "r2" in cell["error"]


def test_count_recurring_rows_matches_pairwise_comparison():
    train_rows, test_rows = np.random.default_rng(2).choice([0, 1, 2, -1, np.nan], (2, 150, 5))
    min_mismatches = (~np.isclose(test_rows[:, None], train_rows, equal_nan=True)).sum(axis=2).min(axis=1)
    expected = (min_mismatches == 0).sum(), (min_mismatches <= 1).sum()
    assert runner.count_recurring_rows(train_rows, test_rows) == expected


def test_group_split_has_no_recurring_rows(make_spec, run_study):
    random_count, group_count = (
        run_study(make_spec(methods=["knn"], split=split))["recurring_rows"][0].as_py()
        for split in ("random", "group:area")
    )
    assert random_count > group_count == 0


def test_results_are_independent_of_worker_count(make_spec, tmp_path):
    spec = make_spec(methods=["difference"], test_size=[0.2, 0.5], seeds=[1, 2], ntr=[1, 3], epochs=[1, 20])
    results = []
    for worker_count in (1, 2):
        output_directory = tmp_path / str(worker_count)
        (job,) = run_studies([(spec, output_directory)], worker_count)
        assert job.state == "succeeded"
        results.append(pd.read_csv(output_directory / "results.csv").drop(columns=TIMING_COLUMNS))
    assert results[0]["r2"].notna().sum() == 4 * (2 * 2 * 3 + 3)
    pd.testing.assert_frame_equal(*results, check_exact=True)
