import runpy
import tomllib
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[2] / "scripts"


def test_content_security_policy_allows_only_own_scripts(server):
    reply = server.client.get("/")
    assert reply.headers["content-type"].startswith("text/html")
    assert "default-src 'none'; script-src 'self';" in reply.headers["content-security-policy"]
    assert server.client.get("/", headers={"If-None-Match": reply.headers["etag"]}).status_code == 304


@pytest.mark.parametrize("path", ["absent.js", "shell", "%2e%2e/app.py", "%00"])
def test_static_route_serves_only_web_files(server, path):
    assert server.client.get(f"/web/{path}").status_code == 404


def test_presets_equal_reproduction_specs(server):
    paper = {f"Paper: {path.stem}": tomllib.loads(path.read_text()) for path in SCRIPTS.glob("paper/*.toml")}
    shared = {"kind": "learning_curve", "learners": ["linear_svm"], "folds": 5}
    figures = runpy.run_path(SCRIPTS / "reproduce_poster.py")["FIGURES"]
    specs = paper | {f"Poster: {name}": shared | figure for name, figure in figures.items()}
    for spec in specs.values():
        del spec["table"]
    assert server.client.get("/web/studies/presets.json").json() == specs


def test_scatter_counts_agree_with_scores(server):
    evaluation = server.client.get("/v1/models/cars").json()["evaluation"]
    scatter = server.client.get("/v1/models/cars/held-out").json()
    width = (scatter["high"] - scatter["low"]) / scatter["bins"]
    assert set(scatter["counts"]) == set(evaluation["scores"]) - {"knn"}
    for method, cells in scatter["counts"].items():
        assert sum(rows for *_, rows in cells) == evaluation["test_rows"]
        errors = sum(abs(actual - predicted) * width * rows for actual, predicted, rows in cells)
        assert errors / evaluation["test_rows"] == pytest.approx(evaluation["scores"][method]["mae"], abs=width / 3)
    assert server.client.get("/v1/models/cars/held-out?version=9").status_code == 404
