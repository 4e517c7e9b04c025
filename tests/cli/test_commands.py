import csv
import io
import re
import subprocess
import sys

import pandas as pd
import pytest

from deltamodels import load_model
from deltamodels.datasets import make_synthetic_cars
from tests.support.processes import run_cli


def test_train_prints_scores_beside_knn(trained):
    lines = {line.split()[0]: line.split()[1:] for line in (trained / "train.out").read_text().splitlines()}

    assert lines["method"][:3] == ["R²", "RMSE", "MAE"]
    assert float(lines["difference_context"][0]) > float(lines["knn"][0]) > 0.5
    assert {"base", "difference", "twin"} < set(lines)


def test_predict_preserves_input_and_counts_known_rows(home, tmp_path):
    cars = pd.concat([make_synthetic_cars(600)[:3], make_synthetic_cars(5, seed=9)], ignore_index=True)
    cars.to_csv(tmp_path / "new.csv", index=False)

    result = run_cli("predict", "cars", tmp_path / "new.csv", "--nte", 3, "--method", "difference", "--home", home.root)

    scored = pd.read_csv(io.StringIO(result.stdout))
    assert list(scored)[:12] == [*cars, "prediction", "lower", "upper", "warnings", "error"]
    pd.testing.assert_frame_equal(scored[list(cars)], cars)
    expected = load_model("cars", home.root).predict(cars, nte=3, method="difference")
    assert scored.prediction.tolist() == pytest.approx(expected.tolist())
    assert re.findall(r"\d+", result.stderr) == ["8", "8", "1", "0", "3"]  # Scored, total, version, revision, known.


def test_predict_can_overwrite_its_input_repeatedly(home, tmp_path):
    make_synthetic_cars(5).to_csv(path := tmp_path / "new.csv", index=False)

    for _ in range(2):
        run_cli("predict", "cars", path, "--out", path, "--home", home.root)

    rows = list(csv.DictReader(io.StringIO(path.read_text())))
    assert len(rows) == 5
    assert all(row["prediction"] == row["prediction (input)"] != "" for row in rows)


@pytest.mark.parametrize(
    ("command_line", "code", "expected_name"),
    [
        ("train cars.csv --target prize --name new", "unknown_column", '"price"'),
        ("train cars.csv --target fuel --name new", "target_not_numeric", '"fuel"'),
        ("train cars.csv --target price --hidden 5,x", "invalid_field", "hidden"),
        ("train cars.csv --target price --method magic", "unknown_method", "difference_context"),
        ("train cars.csv --target price --name ../up", "invalid_name", "../up"),
        ("train absent.csv --target price", "invalid_usage", "absent.csv"),
        ("predict boats cars.csv", "model_not_found", '"boats"'),
    ],
)
def test_user_error_prints_one_line_with_code(trained, home, command_line, code, expected_name):
    result = run_cli(*command_line.split(), "--home", home.root, check=False, cwd=trained)

    assert result.returncode != 0
    (line,) = result.stderr.splitlines()
    assert line.endswith(f"[{code}]")
    assert expected_name in line


def test_stored_model_predicts_without_tensorflow(home):
    program = (
        "import sys, deltamodels; from deltamodels.datasets import EXAMPLE_CAR;"
        f"print(*deltamodels.load_model('cars', {str(home.root)!r}).predict(EXAMPLE_CAR), 'tensorflow' in sys.modules)"
    )

    value, is_imported = subprocess.check_output([sys.executable, "-c", program], text=True).split()

    assert 10_000 < float(value) < 30_000
    assert is_imported == "False"
