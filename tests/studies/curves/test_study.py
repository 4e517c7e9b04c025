"""A complete study through the CLI and the HTTP API, and summaries of partial results."""

import io
import json
import re

import orjson
import pandas as pd
import pyarrow as pa
import pytest

from deltamodels import learning_curves
from deltamodels.studies.curves.study import KIND
from deltamodels.studies.kinds import load_study_data, parse_spec
from tests.support.processes import run_cli
from tests.support.waiting import wait_until

OPTIONS = {"ignore": ["y"], "folds": 3, "components": [1, 3]}
SPEC = {"kind": "learning_curve", "target": "grade", "learners": ["linear_svm"], **OPTIONS}


@pytest.fixture
def table_path(frame, tmp_path):
    """A CSV file of `frame`, with one rare class whose label contains markup."""
    frame.loc[3, "grade"] = "<b>$rare$"
    frame.to_csv(tmp_path / "grades.csv", index=False)
    return tmp_path / "grades.csv"


def test_cli_matches_learning_curves_and_writes_report(table_path, tmp_path):
    (tmp_path / "spec.json").write_text(json.dumps({**SPEC, "table": str(table_path)}))
    output_directory = tmp_path / "out"
    run_cli("study", "run", tmp_path / "spec.json", "--out", output_directory)
    cells = pd.read_csv(output_directory / "results.csv")
    expected = learning_curves(table_path, "grade", **OPTIONS).cells
    columns = ["learner", "binned_features", "components", "seed", "fold", "anchor", "train_error", "test_error"]
    pd.testing.assert_frame_equal(cells[columns], expected[columns])
    html = (output_directory / "report.html").read_text(encoding="utf-8")
    titles = set(re.findall(r"<h2.*?>(.*)</h2>", html))
    assert titles >= {"Would more rows help?", "Shapes", "Where curves cross", "The best number of components"}
    assert "linear_svm, no noise" in html
    assert "&lt;b&gt;$rare$" in html
    assert html.count("data:image/png") == 2


def test_server_runs_study_on_uploaded_table(server, table_path):
    client, spec = server.client, {**SPEC, "table": "curve-grades"}
    client.put("/v1/tables/curve-grades", content=table_path.read_bytes()).raise_for_status()
    response = client.post("/v1/studies", json={**spec, "learners": ["sklearn.svm.SVC"]})
    assert (response.status_code, response.json()["code"]) == (422, "invalid_field")
    job_id = client.post("/v1/studies", json=spec).raise_for_status().json()["id"]
    wait_until(lambda: client.get(f"/v1/jobs/{job_id}").json()["state"] not in ("queued", "running"), 300)
    job = client.get(f"/v1/jobs/{job_id}").json()
    assert job["state"] == "succeeded", job
    assert len(pd.read_csv(io.StringIO(client.get(f"/v1/studies/{job_id}/results").text))) == 2 * 3 * 8
    one_component, three_components = client.get(f"/v1/studies/{job_id}/summary").json()["curves"]
    assert three_components["test_error"][-1] < one_component["test_error"][-1]


def test_summary_accepts_partial_results(table_path):
    spec = parse_spec({**SPEC, "table": "grades"})
    data = load_study_data(spec, {"table": table_path})
    units = KIND.plan(spec, data)
    unit_cells = [KIND.run_unit(spec, data, unit) for unit in units]
    unit_cells[1] = KIND.failed_cells(spec, units[1], "The worker process exited.")
    fold_counts = []
    for finished_count in range(len(units) + 1):
        summary = KIND.summarise(spec, pa.concat_tables([KIND.columns.empty_table(), *unit_cells[:finished_count]]))
        assert orjson.loads(orjson.dumps(summary)) == summary
        fold_counts.append([curve["folds"] for curve in summary["curves"]])
    assert fold_counts == [[], [1], [1], [2], [2, 1], [2, 2], [2, 3]]
