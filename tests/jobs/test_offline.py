"""`deltamodels study run`, and the checks that tie a study to its table and library versions."""

import json
import re
import subprocess
from functools import partial

import psutil
import pytest
from sklearn.metrics import r2_score

from deltamodels import load_model
from deltamodels.datasets import EXAMPLE_CAR, make_synthetic_cars
from deltamodels.errors import ConflictError, CorruptDataError
from deltamodels.jobs.coordinator import create_coordinator_lock
from deltamodels.jobs.executors.base import Failed
from deltamodels.jobs.executors.worker import convert_error
from deltamodels.jobs.offline import METADATA_PATH, STATE_DIRECTORY, find_study, run_studies
from deltamodels.jobs.tasks import build_study_request, copy_input, read_finished_cells, run_task
from deltamodels.studies.kinds import parse_spec, read_spec
from tests.jobs.studies import KNN_SPEC, LONG_SPEC, NETWORK_SPEC, make_cars_csv, read_cells
from tests.support.errors import raises_code
from tests.support.processes import COMMAND, run_cli
from tests.support.waiting import is_process_alive, wait_until


@pytest.fixture
def table_path(tmp_path):
    """Return the path of a cars.csv in `tmp_path`."""
    (tmp_path / "cars.csv").write_bytes(make_cars_csv())
    return tmp_path / "cars.csv"


@pytest.fixture
def study_run(task_queue, table_path):
    """Return the JobRun of a queued study with two units."""
    spec = parse_spec(KNN_SPEC | {"table": "cars.csv"})
    task_queue.submit(partial(build_study_request, spec, lambda _, directory: copy_input(table_path, directory)))
    return task_queue.list_runs()[0]


def write_spec(table_path, spec):
    spec_path = table_path.with_name("spec.json")
    spec_path.write_text(json.dumps({"table": table_path.name} | spec))
    return spec_path


def test_study_run_resumes_after_kill_with_identical_cells(table_path, tmp_path):
    output_directory = tmp_path / "resumed"
    command = ["study", "run", write_spec(table_path, LONG_SPEC)]
    with subprocess.Popen([*COMMAND, *command, "--out", output_directory, "--workers", "2"]) as process:
        wait_until((output_directory / METADATA_PATH).exists)
        wait_until(lambda: find_study(output_directory)[1].progress.done >= 5)
        workers = psutil.Process(process.pid).children()
        process.kill()
    wait_until(lambda: not any(is_process_alive(worker.pid) for worker in workers))
    done_count = find_study(output_directory)[1].progress.done
    assert 0 < done_count < 300

    result = run_cli(*command, "--out", output_directory, "--workers", 2)
    run_cli(*command, "--out", tmp_path / "uninterrupted", "--workers", 1)

    assert re.findall(r"\d+", result.stderr)[:2] == [str(done_count), "300"]
    assert result.stdout == ""
    assert len(read_cells(output_directory)) == 150 * 2 * 2
    assert read_cells(output_directory) == read_cells(tmp_path / "uninterrupted")


def test_run_studies_restarts_for_changed_table_and_restores_earlier_results(table_path, tmp_path):
    studies = [(parse_spec(KNN_SPEC | {"table": "cars.csv"}), tmp_path / "out")]
    jobs, cells = [], []
    for seed in (0, 1, 0):
        table_path.write_bytes(make_cars_csv(seed))
        jobs += run_studies(studies, 1, tmp_path)
        cells.append(read_cells(tmp_path / "out"))

    assert (jobs[0], cells[0]) == (jobs[2], cells[2])
    assert all(old_cell["mae"] != new_cell["mae"] for old_cell, new_cell in zip(cells[0], cells[1], strict=True))
    with (
        create_coordinator_lock(tmp_path / "out" / STATE_DIRECTORY),
        raises_code("output_directory_locked", ConflictError),
    ):
        run_studies(studies, 1, tmp_path)


def test_study_run_writes_outputs_and_study_train_uses_selected_cell(table_path, tmp_path):
    lines = [f"{name} = {json.dumps(value)}" for name, value in (NETWORK_SPEC | {"table": "cars.csv"}).items()]
    (tmp_path / "grid.toml").write_text("\n".join(lines))
    # Each of the two splits has base at two epoch counts, difference at two epoch counts by two nte, knn at two nte.
    assert re.findall(r"\d+", run_cli("study", "plan", tmp_path / "grid.toml").stdout) == ["6", "16"]

    run_cli("study", "run", "grid.toml", "--workers", 1, cwd=tmp_path)
    output_directory = tmp_path / "grid-results"
    assert [cell["error"] for cell in read_cells(output_directory)] == [""] * 16
    assert json.loads((output_directory / "summary.json").read_text())["cells"] == 16
    assert (output_directory / "report.html").read_text().lower().startswith("<!doctype html>")

    cell_options = ["--cell", "method=difference", "--cell", "epochs=3", "--cell", "nte=1"]
    run_cli("study", "train", output_directory, *cell_options, "--home", tmp_path / "home")
    [(method, record)] = load_model("cars", tmp_path / "home").manifest.methods.items()
    assert (method, record.epochs, record.ntr, record.nte) == ("difference", 3, 2, 1)

    table_path.write_bytes(make_cars_csv(1))
    assert run_cli("study", "train", output_directory, check=False).stderr.endswith("[table_changed]\n")
    assert run_cli("study", "train", "results", cwd=tmp_path, check=False).stderr.endswith("[study_not_found]\n")


def test_study_train_defaults_to_best_cell(table_path, tmp_path):
    factors = {"methods": ["difference"], "test_size": [0.2], "epochs": [1, 40], "ntr": [2, 3], "nte": [1, 4]}
    run_cli("study", "run", write_spec(table_path, NETWORK_SPEC | factors), "--out", tmp_path / "out", "--workers", 1)
    network_cells = [cell for cell in read_cells(tmp_path / "out") if cell["method"] == "difference"]
    best_cell = max(network_cells, key=lambda cell: float(cell["r2"]))
    assert len(network_cells) == 8
    assert best_cell != network_cells[0]

    run_cli("study", "train", tmp_path / "out", "--home", tmp_path / "home")

    model = load_model("cars", tmp_path / "home")
    [(method, record)] = model.manifest.methods.items()
    assert (method, model.manifest.options["hidden"]) == ("difference", [8])
    assert [record.epochs, record.ntr, record.nte] == [int(best_cell[name]) for name in ("epochs", "ntr", "nte")]
    assert len(model.explain(EXAMPLE_CAR)[0]["sources"]) == record.nte
    unseen_cars = make_synthetic_cars(100, seed=1)
    assert r2_score(unseen_cars["price"], model.predict(unseen_cars.drop(columns="price"))) > 0.5


def test_interrupted_study_resumes_without_leaving_table_copy(table_path, tmp_path):
    spec_path = write_spec(table_path, KNN_SPEC | {"nte": [1, 150]})
    output_directory = tmp_path / "out"
    first_row = make_cars_csv().splitlines()[1]

    def raise_interrupt(jobs):
        raise KeyboardInterrupt

    def find_table_copies():
        return [path for path in output_directory.rglob("*") if path.is_file() and first_row in path.read_bytes()]

    with pytest.raises(KeyboardInterrupt):
        run_studies([(read_spec(spec_path), output_directory)], 1, tmp_path, raise_interrupt)
    assert find_table_copies() == []

    result = run_cli("study", "run", spec_path, "--out", output_directory, "--workers", 1)

    # One of the four cells fails, because nte=150 exceeds its 100 training rows. The command prints both counts.
    assert find_study(output_directory)[1].result["failed_cells"] == 1
    assert ["1", "4"] in [re.findall(r"\d+", line) for line in result.stderr.splitlines()]
    assert find_table_copies() == []


@pytest.mark.parametrize(
    ("overrides", "expected_code", "expected_name"),
    [({"table": "vans.csv"}, "file_not_found", "vans.csv"), ({"target": "prise"}, "unknown_column", '"price"')],
)
def test_study_run_reports_invalid_spec_in_one_line(table_path, tmp_path, overrides, expected_code, expected_name):
    result = run_cli(
        "study", "run", write_spec(table_path, KNN_SPEC | overrides), "--out", tmp_path / "out", check=False
    )

    [line] = result.stderr.splitlines()
    assert result.returncode == 1
    assert expected_name in line
    assert line.endswith(f"[{expected_code}]")


def test_run_task_fails_job_when_library_version_changed(task_queue, study_run):
    task = task_queue.claim_unit(study_run, 0)
    task.request["numerics"]["numpy"] = "0.0.7"

    with raises_code("library_version_changed", CorruptDataError) as raised:
        run_task(task, print)

    failure = convert_error(task, raised.value)
    assert (failure.code, failure.fails_job) == ("library_version_changed", True)
    assert "numpy" in failure.reason
    assert "0.0.7" in failure.reason


def test_run_task_fails_job_when_table_copy_changed(task_queue, study_run):
    task = task_queue.claim_unit(study_run, 0)
    (task_queue.directory / task.job_id / "table" / "cars.csv").write_bytes(make_cars_csv(1))

    with raises_code("corrupt_file", CorruptDataError) as raised:
        run_task(task, print)

    assert convert_error(task, raised.value).fails_job
    assert '"table"' in str(raised.value)


def test_read_finished_cells_includes_failed_units_in_plan_order(task_queue, study_run):
    second_task = task_queue.claim_unit(study_run, 1)
    task_queue.complete_task(second_task, run_task(second_task, print))
    task_queue.fail_task(task_queue.claim_unit(study_run, 0), Failed("Lost.", code="worker_lost"))

    cells = read_finished_cells(task_queue, task_queue.get(study_run.job_id)).to_pylist()

    expected = [(0.2, "Lost.", True)] * 2 + [(0.5, None, False)] * 2
    assert [(cell["test_size"], cell["error"], cell["r2"] is None) for cell in cells] == expected
