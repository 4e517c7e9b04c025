"""Parsing and planning of factorial specs, and the conversion of a cell to training options."""

import subprocess
import sys
from pathlib import Path

import pytest

from deltamodels.errors import InputError, LimitError
from deltamodels.studies.kinds import get_study_kind, load_study_data, parse_spec, read_spec
from tests.support.errors import raises_code

PAPER_SPEC_DIRECTORY = Path(__file__).parents[3] / "scripts" / "paper"


def test_range_is_inclusive_and_has_no_rounding_error(make_spec):
    spec = make_spec(test_size={"min": 0.05, "max": 0.95, "step": 0.05}, epochs={"min": 2, "max": 25, "step": 10})
    assert spec.test_size == tuple(percent / 100 for percent in range(5, 100, 5))
    assert spec.epochs == (2, 12, 22)


def test_factor_accepts_single_level(make_spec):
    assert make_spec(ntr=3, hidden=[20, 10], loss="mae") == make_spec(ntr=[3], hidden=[[20, 10]], loss=["mae"])


@pytest.mark.parametrize("split", ["random", "group:district", {"table": "test.csv"}])
def test_spec_round_trips_through_json(make_spec, split):
    spec = make_spec(split=split, scaling={"area": "none"})
    assert parse_spec(spec.model_dump(mode="json")) == spec


def test_paper_specs_have_published_cell_count():
    specs = [read_spec(path) for path in PAPER_SPEC_DIRECTORY.glob("*.toml")]
    control_count = sum(len(spec.test_size) * len(spec.nte) for spec in specs)
    assert sum(spec.size()[1] for spec in specs) - control_count == 255_607


@pytest.mark.parametrize(
    ("fields", "code", "expected_names"),
    [
        ({"kind": "grid"}, "unknown_study_kind", ["kind", "grid", "factorial", "learning_curve"]),
        ({"epoch": [1]}, "unknown_field", ["epochs"]),
        ({"methods": ["diff"]}, "unknown_method", ['"diff"']),
        ({"methods": []}, "invalid_field", ["methods", "min", "max", "step"]),
        ({"epochs": True}, "invalid_field", ["epochs", "min", "max", "step"]),
        ({"test_size": [20]}, "invalid_field", ["test_size", "20", "1"]),
        ({"test_size": [float("nan")]}, "invalid_field", ["test_size"]),
        ({"ntr": [7, 2, 7]}, "invalid_field", ["ntr", "7"]),
        ({"nte": {"min": 5, "max": 1}}, "invalid_field", ["nte", "min=5", "max=1"]),
        ({"nte": {"min": 1, "max": 5, "step": 0}}, "invalid_field", ["nte.step"]),
        ({"epochs": {"min": 1, "max": 2, "step": 0.5}}, "invalid_field", ["epochs", "1.5"]),
        ({"epochs": {"min": 1, "max": 1e300}}, "invalid_field", ["epochs", "1,000"]),
        ({"sheet": "\ud800"}, "invalid_unicode", []),
        ({"scaling": {"\ud800": "none"}}, "invalid_unicode", []),
        ({"activation": ["gelu"]}, "invalid_field", ["activation", "relu"]),
        ({"split": "table:test.csv", "test_size": [0.5]}, "invalid_field", ["split", "test_size"]),
    ],
)
def test_parse_spec_rejects_invalid_field(make_spec, fields, code, expected_names):
    with raises_code(code, InputError) as raised:
        make_spec(**fields)
    assert [name for name in expected_names if name not in str(raised.value)] == []


@pytest.mark.parametrize(
    ("fields", "code", "expected_names"),
    [
        ({"target": "rant"}, "unknown_column", ["rant", "rent"]),
        ({"target": "district"}, "target_not_numeric", ["district"]),
        ({"nte": [3, 201]}, "invalid_field", ["nte", "201", "200"]),
        ({"scaling": {"aria": "none"}}, "unknown_column", ["aria", "area"]),
        ({"split": "time:district"}, "invalid_split", ["district"]),
        ({"split": "group:street"}, "unknown_column", ["street"]),
    ],
)
def test_plan_rejects_spec_that_is_invalid_for_table(make_spec, fields, code, expected_names):
    spec = make_spec(**fields)
    with raises_code(code, InputError) as raised:
        get_study_kind(spec).plan(spec, load_study_data(spec, spec.tables()))
    assert [name for name in expected_names if name not in str(raised.value)] == []


def test_plan_rejects_constant_target(rents, make_spec, run_study, tmp_path):
    rents.assign(rent=500).to_csv(tmp_path / "constant.csv", index=False)
    with raises_code("constant_target", InputError):
        run_study(make_spec(table=str(tmp_path / "constant.csv")))


def test_parse_spec_rejects_too_many_units(make_spec):
    with raises_code("study_too_large", LimitError) as raised:
        make_spec(seeds={"min": 1, "max": 1000}, restarts=1000)
    assert "3,001,000" in str(raised.value)
    assert "100,000" in str(raised.value)


def test_sample_matches_pandas_sample(rents, make_spec):
    spec = make_spec(sample=50)
    sampled_values = load_study_data(spec, spec.tables()).table.parse_column("rent").values
    assert sampled_values.tolist() == rents.sample(50, random_state=1)["rent"].tolist()


def test_train_options_combine_cell_and_spec(make_spec):
    spec = make_spec(epochs=[2, 9], hidden=[[8, 4], [5]], ignore=["floor"])
    cell = {"method": "difference", "epochs": "9", "hidden": "8,4", "nte": 3}
    options = get_study_kind(spec).train_options(spec, cell)
    expected = {"methods": ["difference"], "epochs": 9, "hidden": [8, 4], "ntr": 2, "nte": 3, "ignore": ["floor"]}
    assert options.items() >= (expected | {"target": "rent", "seed": 1}).items()
    assert "refuse_beyond" not in options


@pytest.mark.parametrize(
    ("cell", "code", "expected_names"),
    [
        ({"method": "knn"}, "cell_not_trainable", ["knn"]),
        ({"method": "base", "epoch": 2}, "unknown_factor", ['"epoch"']),
        ({"method": "base", "epochs": 3}, "unknown_level", ["epochs", '"3"']),
        ({"method": "difference"}, "unknown_level", ["sources", "nearest", "random"]),
        ({"method": "difference", "nte": 1, "sources": "random"}, "cell_not_trainable", ["sources", "random"]),
    ],
)
def test_train_options_reject_invalid_cell(make_spec, cell, code, expected_names):
    spec = make_spec(sources=["nearest", "random"])
    with raises_code(code, InputError) as raised:
        get_study_kind(spec).train_options(spec, cell)
    assert [name for name in expected_names if name not in str(raised.value)] == []


def test_plan_and_summary_do_not_import_tensorflow_or_matplotlib(make_spec):
    program = """
import json, sys
from deltamodels.studies import kinds, outputs
spec = kinds.parse_spec(json.loads(sys.argv[1]))
kind, data = kinds.get_study_kind(spec), kinds.load_study_data(spec, spec.tables())
outputs.build_summary(spec, kind.run_unit(spec, data, kind.plan(spec, data)[-1]), {})
print(sorted({"tensorflow", "matplotlib"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", program, make_spec().model_dump_json()], text=True) == "[]\n"
