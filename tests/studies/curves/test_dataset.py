"""Noise, binning, target classes, small anchors, and invalid options."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsRegressor

from deltamodels import learning_curves
from deltamodels.errors import DeltaModelsWarning, InputError
from deltamodels.studies.curves.dataset import Features, add_noise, fit_bins, make_dataset
from deltamodels.studies.curves.spec import BUILTIN_LEARNERS
from deltamodels.studies.kinds import parse_spec
from deltamodels.tables.loading import convert_frame_to_table
from tests.support.errors import raises_code


def build_features(**columns):
    """Return `Features` with the values in `columns`."""
    return Features.from_table(convert_frame_to_table(pd.DataFrame(columns)))


@pytest.mark.parametrize(("distribution", "max_z_bounds"), [("normal", (3, 6)), ("uniform", (1.7, 3**0.5))])
def test_add_noise_scales_shared_sample_by_level_and_std(distribution, max_z_bounds):
    x = np.random.default_rng(0).normal(5, 20, 10_000)
    features = build_features(x=x, color=["red", "blue"] * 5000, incomplete=[np.nan, 1.5, 2.5, 3.5] * 2500)
    low_noise, high_noise = (add_noise(features, distribution, level, 1).values - features.values for level in (0.5, 2))
    z = low_noise[:, 0] / (0.5 * x.std())
    assert (z.mean(), z.std()) == pytest.approx((0, 1), abs=0.03)
    assert max_z_bounds[0] < np.abs(z).max() <= max_z_bounds[1]
    np.testing.assert_allclose(high_noise, 4 * low_noise, atol=1e-9)
    assert not low_noise[:, 1].any()
    assert np.isnan(low_noise[:, 2]).sum() == 2500


@pytest.mark.parametrize("test_rows", [True, False])
def test_make_dataset_adds_test_noise_only_if_enabled(frame, test_rows):
    result = learning_curves(frame, "y", "constant", noise={"levels": 1, "test_rows": test_rows}, anchors=16)
    dataset = make_dataset(result.spec, result.table, 1, "normal", 1)
    assert (dataset.train_features.values[:, 0] != frame["p"]).all()
    assert (dataset.test_features.values[:, 0] != frame["p"]).any() == test_rows


def test_fit_bins_has_equal_widths_and_clamps_out_of_range_values():
    apply_bins = fit_bins(build_features(a=[0.0, 1.5, 10.0], b=[0.5, 1.5, 9.5]), feature_count=1, bin_count=5)
    values = apply_bins(build_features(a=[-7.0, 1.9, 2.0, 9.9, 44.0, np.nan], b=[0.25] * 5 + [0.5])).values
    np.testing.assert_array_equal(values.T, [[0, 0, 1, 4, 4, np.nan], [0.25] * 5 + [0.5]])


def test_factors_are_crossed_and_zero_noise_occurs_once(frame):
    noise = {"distribution": ["normal", "uniform"], "levels": [0, 1]}
    result = learning_curves(
        frame, "y", Ridge(), noise=noise, binning={"features": [0, 3]}, components=[1, None], anchors=[50], folds=2
    )
    assert len(result.cells) == 3 * 2 * 2 * 2
    assert result.cells["test_error"].is_unique
    assert result.summary["curves"][-1]["name"] == "uniform noise 1, 3 binned, no PCA"
    assert len(result.summary["comparisons"]) == 3 * 4 + 6 + 6


@pytest.mark.parametrize(("threshold", "fraction_above"), [("median", 0.5), ("mean", 0.25), (0.5, 0.75)])
def test_two_classes_splits_numeric_target(threshold, fraction_above):
    frame = pd.DataFrame({"x": np.linspace(0, 1, 40), "y": [0, 1, 2, 50] * 10})
    result = learning_curves(frame, "y", "constant", two_classes=threshold, folds=2)
    assert result.summary["curves"][0]["test_error"][-1] == pytest.approx(min(fraction_above, 1 - fraction_above))


def test_rare_class_is_scored_and_reported(frame):
    frame.loc[7, "grade"] = "rare"
    result = learning_curves(frame, "grade", anchors=[2, 5, 160])
    assert result.summary["failed_cells"] == 0
    assert result.cells.groupby("anchor")["test_rows"].sum().tolist() == [200] * 3
    assert result.summary["missing_classes"][-1] == {
        "anchor": 160,
        "folds": 5,
        "folds_lacking_a_class": 1,
        "share_of_test_rows": 1 / 200,
        "folds_lacking": {"rare": 1},
    }
    assert "rare" in json.loads(result.cells["missing_class_names"][0])


def test_small_anchors_are_not_tuned_and_have_notes(frame):
    result = learning_curves(frame, "grade", anchors=[2, 5])
    has_one_class = result.cells["missing_classes"] == 2
    (one_class_note,) = result.cells["note"][has_one_class].unique()
    (tuning_note,) = result.cells["note"][~has_one_class].unique()
    assert "tuning_folds=3" in tuning_note
    assert "tuning_folds" not in one_class_note
    assert result.cells["tuned"].isna().all()
    note_counts = {entry["note"]: entry["cells"] for entry in result.summary["notes"]}
    assert note_counts == {one_class_note: has_one_class.sum(), tuning_note: (~has_one_class).sum()}


@pytest.mark.parametrize("target", ["y", "grade"])
def test_builtin_learners_accept_categories_and_missing_values(frame, target):
    frame.loc[::9, "q"] = np.nan
    frame["shop"] = ["n", "s", None, "e"] * 50
    result = learning_curves(frame, target, list(BUILTIN_LEARNERS), anchors=[100], folds=2)
    errors = {curve["learner"]: curve["test_error"][0] for curve in result.summary["curves"]}
    assert errors.keys() == BUILTIN_LEARNERS.keys()
    assert errors.pop("constant") * 0.7 > max(errors.values())


def test_failed_anchor_is_recorded_and_excluded_from_curve(frame):
    result = learning_curves(frame, "y", KNeighborsRegressor(20), anchors=[16, 30], folds=2)
    assert result.summary["failed_cells"] == 2
    assert "n_neighbors" in result.summary["failures"][0]["reason"]
    assert result.summary["curves"][0]["anchors_left_out"] == [16]


def test_rows_without_target_are_excluded_with_note(frame):
    frame.loc[:9, "y"] = np.nan
    with pytest.warns(DeltaModelsWarning):
        result = learning_curves(frame, "y", "constant", anchors=16)
    assert len(result.table) == 190
    assert result.table.notes[-1].code == "rows_without_target"


@pytest.mark.parametrize(
    ("target", "options", "code", "expected_names"),
    [
        ("grade", {"learners": "difference"}, "target_not_numeric", ["difference", "grade"]),
        ("grade", {"two_classes": "mean"}, "target_not_numeric", ["two_classes", "grade"]),
        ("y", {"two_classes": 99}, "empty_class", ["two_classes=99"]),
        ("y", {"two_classes": True}, "invalid_field", ["two_classes", "mean", "median"]),
        ("y", {"two_classes": "middle"}, "invalid_field", ["two_classes", "mean", "median"]),
        ("y", {"binning": {"features": [4]}}, "too_few_features", ["binning.features=4", "3"]),
        ("y", {"components": [7]}, "too_few_features", ["components=7", "6"]),
        ("y", {"anchors": [161]}, "too_few_rows", ["161", "160"]),
        ("y", {"folds": 201}, "too_few_rows", ["folds=201"]),
        ("y", {"learners": "svm"}, "invalid_field", ["learners", '"svm"']),
        ("y", {"learners": Ridge}, "invalid_learner", ["Ridge"]),
        ("y", {"learners": {"\ud800": Ridge()}}, "invalid_unicode", []),
        ("y", {"learners": [Ridge(1), Ridge(2)]}, "duplicate_learner", []),
        ("y", {"learners": [Ridge(), LogisticRegression()]}, "mixed_learner_tasks", []),
        ("y", {"learners": Ridge(-1), "anchors": 16}, "learner_failed", ["Ridge", "alpha"]),
        ("y", {"fold": 3}, "unknown_field", ["folds"]),
        ("y", {"noise": {"levels": {"min": 0, "max": 300}}}, "study_too_large", ["301"]),
        ("grades", {}, "unknown_column", ['"grade"']),
    ],
)
def test_learning_curves_rejects_invalid_options(frame, target, options, code, expected_names):
    with raises_code(code, InputError) as raised:
        learning_curves(frame, target, **options)
    assert [name for name in expected_names if name not in str(raised.value)] == []


def test_parse_spec_rejects_import_path_as_learner():
    with raises_code("invalid_field", InputError) as raised:
        parse_spec({"kind": "learning_curve", "table": "table.csv", "target": "y", "learners": ["sklearn.svm.SVC"]})
    assert "sklearn.svm.SVC" in str(raised.value)
