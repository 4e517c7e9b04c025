"""Parsing of queries, and the warnings and errors for queries, new cases, scored files and training columns."""

import csv
import io

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import train_test_split

from deltamodels.datasets import EXAMPLE_CAR
from deltamodels.errors import QueryError, get_codes
from deltamodels.prediction.adaptation import build_knn_baseline
from deltamodels.prediction.file_scoring import FileScorer, ScoreOptions
from deltamodels.prediction.frames import explain_rows, parse_rows
from deltamodels.prediction.queries import Queries, RangeChecker
from deltamodels.tables.loading import load_table
from deltamodels.tables.options import ReadOptions
from deltamodels.training.data_checks import check_data_quality
from deltamodels.training.dataset import TrainingSet
from deltamodels.training.options import TrainOptions
from tests.support.errors import raises_code
from tests.support.training_sets import build_training_set


def test_records_and_tables_parse_to_identical_bits(tmp_path):
    columns = {"color": ["red", "red", "blue"], "secret": [1, 2, 4], "size": [1.5, 2, 3], "y": [1, 2, 3]}
    training_set = build_training_set(tmp_path, columns, hide=("secret",))
    predictor = training_set.build_predictor({"knn": build_knn_baseline(1)})
    records = [{"Size": "-0.0", "color": "BLUE"}, {"Size": "large", "color": None}]
    expected = np.array([[1, np.nan, 0.0], [np.nan, np.nan, np.nan]])

    for rows in (records, pd.DataFrame(records)):
        queries = parse_rows(predictor, rows)

        assert queries.parsed.tobytes() == expected.tobytes()
        assert [(error.query, error.column, error.code) for error in queries.row_errors] == [
            (1, "size", "invalid_cell")
        ]


def test_scored_file_ends_with_warning_and_error_codes(model, tmp_path):
    path = tmp_path / "queries.csv"
    changes = [{}, {"fuel": "Steam"}, {"mileage": "unreadable", "year": 20170}]
    pd.DataFrame([EXAMPLE_CAR | change for change in changes]).to_csv(path, index=False)
    path.write_text(path.read_text() + "1,2,3,4,5,6,7,8,9\n")
    scorer = FileScorer(model.predictor, ScoreOptions(), {"version": 1, "revision": 0})

    header, *rows = csv.reader(io.StringIO(b"".join(scorer.stream_csv(path)).decode()))

    assert header[-4:] == ["model_version", "model_revision", "warning_codes", "error_codes"]
    assert [row[-2:] for row in rows] == [
        ["", ""],
        ["unseen_category no_interval", ""],
        ["", "invalid_cell far_out_of_range"],
        ["", "malformed_row"],
    ]
    assert (scorer.row_count, scorer.failed_count) == (4, 2)


def test_out_of_range_case_gets_different_remedy_than_query(model):
    """A query can pass refuse_beyond, but an edit is checked with the value from training."""
    row = EXAMPLE_CAR | {"year": 20170}

    with raises_code("far_out_of_range", QueryError) as query_error:
        model.predict(row)
    with raises_code("far_out_of_range", QueryError) as case_error:
        model.retain(row, 17_000)

    query_cause, case_cause = query_error.value.row_errors[0].cause, case_error.value.row_errors[0].cause
    assert query_cause != case_cause
    assert "refuse_beyond" in query_cause
    assert "refuse_beyond" in case_cause
    assert case_cause in str(case_error.value)
    assert model.revision == 0


@pytest.mark.parametrize(
    ("path", "target", "ignored_columns"),
    [
        ("paper/vauxhall.csv", "price", ()),
        ("tables/abalone.csv", "Class_number_of_rings", ()),
        ("tables/california.csv", "median_house_value", ()),
        ("tables/king-county.csv", "price", ("id",)),
    ],
)
def test_default_range_check_accepts_held_out_rows_of_long_tailed_tables(data, path, target, ignored_columns):
    table = load_table(data / path, ReadOptions(ignore=ignored_columns), target)
    for seed in (1, 2):
        train_indices, test_indices = train_test_split(np.arange(len(table)), test_size=0.8, random_state=seed)
        schema = TrainingSet(table.take(train_indices)).schema
        queries = Queries(schema.parse(table.take(test_indices)))

        RangeChecker(schema).check_queries(queries, TrainOptions(target=target).refuse_beyond)

        assert queries.warnings
        assert queries.row_errors == []


def test_date_shortly_after_last_case_gets_no_range_or_novelty_warning(tmp_path):
    training_set = build_training_set(tmp_path, {"day": pd.date_range("2025-01-01", periods=400), "y": range(400)})
    future_rows = pd.DataFrame({"day": pd.date_range("2026-02-05", periods=95)})

    predictions = explain_rows(training_set.build_predictor({"knn": build_knn_baseline(3)}), future_rows, {})

    assert {code for prediction in predictions for code in prediction["warning_codes"]} == {"no_interval"}


@pytest.mark.parametrize(
    ("build_extra_columns", "expected_codes", "expected_names"),
    [
        (lambda frame: {}, [], set()),
        (lambda frame: {"rest": frame.y - frame.a}, ["target_leakage"], {"a", "rest"}),
        (lambda frame: {"rest": (frame.y - frame.a)[9:], "rare": frame.c[:5]}, ["target_leakage"], {"a", "rest"}),
        # The search for a sum runs before the search for a product, and also includes "a".
        (lambda frame: {"y_per_b": frame.y / frame.b}, ["target_leakage"], {"a", "b", "y_per_b"}),
        (lambda frame: {"cube": frame.y**3 - 50}, ["target_leakage"], {"cube"}),
        (lambda frame: {"row": frame.index + 1}, ["id_like_feature"], {"row"}),
    ],
)
def test_data_quality_check_names_leaking_and_id_like_columns(
    tmp_path, build_extra_columns, expected_codes, expected_names
):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.uniform(1, 9, (200, 3)), columns=list("abc"))
    frame["y"] = frame.a + frame.b + rng.uniform(0, 2, 200)
    extra_columns = build_extra_columns(frame)
    training_set = build_training_set(tmp_path, frame.assign(**extra_columns), feature=tuple(extra_columns))

    warnings = list(check_data_quality(training_set))

    assert get_codes(warnings) == expected_codes
    assert {name for name in [*"abc", *extra_columns] if f'"{name}"' in " ".join(warnings)} == expected_names
