"""The output files of a factorial study."""

import json
import re
from html import escape, unescape
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pyarrow as pa
import pytest

from deltamodels.estimators import BaseNetworkRegressor, DifferenceRegressor
from deltamodels.storage.filesystem import Home
from deltamodels.studies.kinds import get_study_kind, load_study_data
from deltamodels.studies.outputs import build_provenance, build_summary, write_outputs
from deltamodels.studies.plotting import create_panels, render_png, use_figure_style
from deltamodels.training.options import TrainOptions
from deltamodels.training.pipeline import train_version

MARKUP = r"<b>rent</b> $\frac{$ 家賃"
CHECKSUM = "ab" * 32


def write_and_read_outputs(spec, cells, output_directory):
    """Write the outputs for the `cells` of `spec` to `output_directory`, and return the HTML and the summary."""
    provenance = build_provenance(spec, {"table": CHECKSUM}, load_study_data(spec, spec.tables()).describe_tables())
    paths = write_outputs(spec, cells, provenance, output_directory)
    assert sorted(paths) == sorted(output_directory.iterdir())
    html = (output_directory / "report.html").read_text(encoding="utf-8")
    return html, json.loads((output_directory / "summary.json").read_bytes())


@pytest.fixture(scope="module")
def study(rents, make_spec, run_study, tmp_path_factory):
    """A finished study with markup in its target's name, one missing target value, and infeasible cells."""
    path = tmp_path_factory.mktemp("markup") / "rents.csv"
    rents.assign(rent=rents["rent"].mask(rents.index == 3)).rename(columns={"rent": MARKUP}).to_csv(path, index=False)
    factors = {"test_size": [0.2, 0.8], "epochs": [1, 40], "nte": [2, 100], "seeds": [1, 2], "restarts": 2}
    spec = make_spec(table=str(path), target=MARKUP, **factors)
    cells, directory = run_study(spec), tmp_path_factory.mktemp("outputs")
    html, summary = write_and_read_outputs(spec, cells, directory)
    return SimpleNamespace(spec=spec, cells=cells, directory=directory, html=html, summary=summary)


def test_report_is_self_contained_and_escapes_names(study):
    assert study.html.count('src="data:image/png') == len(list(study.directory.glob("*.png"))) == 6
    assert not re.search(r'(src|href)="(?!data:|#)|<script|<b>', study.html)
    assert escape(MARKUP) in study.html


def test_report_lists_failed_cells(study):
    (failure,) = study.summary["failures"]
    assert failure["cells"] == 2 * (1 + 2 * 2 * 2)
    assert re.findall(r"\b(?:ntr|nte|\d+)\b", failure["reason"]) == ["nte", "59"]
    assert f"<td>{failure['reason']}</td>" in study.html


def test_report_lists_excluded_rows(study):
    table = study.summary["provenance"]["tables"]["table"]
    assert (table["rows"], table["note_codes"]) == (299, ["rows_without_target"])
    assert "300" in table["notes"][0]
    assert table["notes"][0] in unescape(study.html)


def test_outputs_record_spec_checksum_and_versions(study):
    assert study.summary["spec"] == study.spec.model_dump(mode="json")
    assert CHECKSUM in study.html
    assert {"numpy", "deltamodels", "numerics"} <= study.summary["provenance"]["versions"].keys()


def test_results_csv_has_scores_and_empty_inapplicable_factors(study):
    results = pd.read_csv(study.directory / "results.csv")
    pd.testing.assert_series_equal(results["r2"], study.cells.to_pandas()["r2"], rtol=1e-12)
    assert results.query("method == 'base'")[["ntr", "nte"]].isna().all(axis=None)


def test_report_json_has_same_sections_and_figures_as_html(study):
    sections = json.loads((study.directory / "report.json").read_bytes())["sections"]
    assert [section["title"] for section in sections] == re.findall(r"<h2.*?>(.*)</h2>", study.html)
    images = {part["image"] for section in sections for part in section["parts"] if "image" in part}
    assert images == {path.name for path in study.directory.glob("*.png")}


def test_best_cell_trains_model_that_matches_estimator(study, tmp_path):
    cell = study.summary["best_cell"]
    options = TrainOptions(**get_study_kind(study.spec).train_options(study.spec, cell))
    model = train_version(Home(tmp_path), "best", Path(study.spec.table), options)
    assert cell["epochs"] == 40
    parameters = {"hidden": (8, 4), "epochs": 40, "random_state": 1}
    if cell["method"] == "base":
        estimator = BaseNetworkRegressor(**parameters)
    else:
        estimator = DifferenceRegressor(context=cell["method"] != "difference", ntr=2, nte=cell["nte"], **parameters)
    frame = pd.read_csv(study.spec.table).dropna(subset=MARKUP)
    X, y = frame.drop(columns=MARKUP), frame[MARKUP]
    assert model.predict(X) == pytest.approx(estimator.fit(X, y).predict(X), rel=1e-4)


@pytest.mark.parametrize("cell_count", [0, 1, 5, 23, 60])
def test_build_summary_accepts_partial_results(study, cell_count):
    assert build_summary(study.spec, study.cells[:cell_count], {})["cells"] == cell_count


@pytest.mark.parametrize("method", ["knn", "base"])
def test_report_is_written_for_single_cell(make_spec, run_study, tmp_path, method):
    spec = make_spec(methods=[method], nte=[1])
    html, summary = write_and_read_outputs(spec, run_study(spec), tmp_path)
    assert {peak["method"] for peak in summary["peaks"]} == {method, "knn"}
    assert f"<td>{100 * summary['peaks'][0]['r2']:.1f}</td>" in html


def test_report_shows_reason_when_all_units_failed(make_spec, tmp_path):
    spec = make_spec()
    kind = get_study_kind(spec)
    units = kind.plan(spec, load_study_data(spec, spec.tables()))
    cells = pa.concat_tables(kind.failed_cells(spec, unit, MARKUP) for unit in units)
    html, summary = write_and_read_outputs(spec, cells, tmp_path)
    assert summary["failed_cells"] == summary["cells"] == spec.size()[1]
    assert f"<td>{escape(MARKUP)}</td>" in html


def test_figure_style_disables_mathtext():
    with use_figure_style():
        figure, (axes,) = create_panels(1)
        axes.set_title(MARKUP)
        assert render_png(figure).startswith(b"\x89PNG")
