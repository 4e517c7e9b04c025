"""Case edits and version changes, over HTTP and from the CLI."""

import csv
import gc
import io
import json
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from urllib.parse import quote

import psutil
import pytest
from click.testing import CliRunner

from deltamodels.cli import main
from deltamodels.datasets import EXAMPLE_CAR, make_synthetic_cars
from deltamodels.storage.filesystem import Home
from tests.api.http_helpers import get_status_and_code
from tests.support.models import train_small_model
from tests.support.waiting import wait_until

CASE = {"id": "lot/7 é", "features": EXAMPLE_CAR, "value": 17_500}


@pytest.fixture
def model_url(server, request):
    """The URL of a copy of the model `cars` that only the current test uses."""
    url = f"/v1/models/{request.node.originalname[5:40]}"
    response = server.client.put(f"{url}/import", content=server.client.get("/v1/models/cars/export").content)
    assert response.status_code == 201, response.text
    yield url
    assert server.client.delete(url).status_code == 204
    assert server.client.get(url).status_code == 404


def test_retain_correct_and_forget_case(server, model_url):
    client, cases_url = server.client, f"{model_url}/cases"
    case_url = f"{cases_url}/{quote(CASE['id'], safe='')}"

    def predict_example(**options):
        return client.post(f"{model_url}/predict", json={"queries": [EXAMPLE_CAR], **options}).json()

    initial_reply = predict_example()
    for _ in range(2):
        response = client.post(cases_url, json={"cases": [CASE]})
        assert (response.status_code, response.json()["ids"], response.json()["revision"]) == (201, [CASE["id"]], 1)
    conflict = client.post(cases_url, json={"cases": [CASE | {"value": 17_501}]})
    assert get_status_and_code(conflict) == (409, "case_id_conflict")
    assert get_status_and_code(client.patch(case_url, json={"value": 176_000})) == (422, "target_outlier")
    assert client.patch(case_url, json={"value": 17_600}).json()["revision"] == 2
    assert predict_example()["predictions"][0]["sources"][0]["value"] == client.get(case_url).json()["value"] == 17_600
    filtered_reply = predict_example(where={"$id": {"not": [CASE["id"]]}})
    assert filtered_reply["predictions"][0]["value"] == initial_reply["predictions"][0]["value"]
    assert predict_example(version=1, revision=0) == initial_reply
    assert client.get(cases_url, params={"search": "lot/", "where": '{"year": 2021}'}).json()["total"] == 1
    assert [client.delete(case_url).status_code, client.get(case_url).status_code] == [200, 404]
    assert predict_example() == initial_reply | {"revision": 3}
    entries = client.get(f"{model_url}/log", params={"limit": 3}).json()["entries"]
    expected_entries = [(action, CASE["id"]) for action in ("forget", "correct", "retain")]
    assert [(entry["action"], entry["case"]) for entry in entries] == expected_entries


def test_invalid_edits_change_nothing(server, model_url):
    client, cases_url = server.client, f"{model_url}/cases"
    for changes, code, name in [
        ({"value": None}, "invalid_field", "value"),
        ({"value": True}, "invalid_field", "value"),
        ({"value": "expensive"}, "invalid_cell", '"expensive"'),
        ({"value": 1e308}, "invalid_cell", '"price"'),
        ({"id": ""}, "invalid_field", "cases.1.id"),
        ({"id": "a\nb"}, "invalid_field", "cases.1.id"),
        ({"features": {"year": 2020}}, "missing_column", '"body"'),
        ({"features": EXAMPLE_CAR | {"year": [1]}}, "invalid_cell", '"year"'),
    ]:
        response = client.post(cases_url, json={"cases": [CASE | {"id": "valid"}, CASE | changes]})
        assert get_status_and_code(response) == (422, code), response.text
        assert name in response.json()["detail"]
    assert get_status_and_code(client.post(cases_url, data={"cases": "form data"})) == (422, "unsupported_media_type")
    response = client.post(cases_url, json={"cases": [{}] * 10_001})
    assert get_status_and_code(response) == (422, "invalid_field")
    assert "10000" in response.json()["detail"]
    for parameters in ({"where": "{"}, {"where": "[]"}, {"limit": 0}, {"serch": "x"}):
        assert client.get(cases_url, params=parameters).status_code == 422
    assert client.put("/v1/models/other/import", content=b"not a zip file").status_code == 422
    assert client.get(model_url).json()["revision"] == 0


def test_promotion_and_rollback_fail_no_request(server, model_url):
    client, responses, stop_event = server.client, [], Event()
    client.post(f"{model_url}/cases", json={"cases": [CASE]})

    def send_predictions():
        while not stop_event.is_set():
            responses.append(client.post(f"{model_url}/predict", json={"queries": [EXAMPLE_CAR]}))

    job_response = client.post(f"{model_url}/versions", json={"methods": ["difference"], "epochs": 10})
    assert job_response.status_code == 202, job_response.text
    result = wait_until(lambda: client.get(job_response.headers["Location"]).json()["result"])
    with ThreadPoolExecutor() as pool:
        futures = [pool.submit(send_predictions) for _ in range(2)]
        try:
            for _ in range(8):
                assert client.post(f"{model_url}/rollback").json()["version"] == 1
                assert client.post(f"{model_url}/versions/2/promote").json()["version"] == 2
        finally:
            stop_event.set()

    assert [future.result() for future in futures] == [None, None]
    assert (result["version"], result["live"]) == (2, True)
    assert {response.status_code for response in responses} == {200}
    assert {response.json()["predictions"][0]["sources"][0]["id"] for response in responses} == {CASE["id"]}
    assert [client.delete(f"{model_url}/versions/{version}").status_code for version in (2, 1, 1)] == [409, 204, 404]
    assert client.post(f"{model_url}/predict", json={"queries": [EXAMPLE_CAR], "version": 1}).status_code == 410


def test_cli_edits_retrains_and_reports_scoring_version(home, tmp_path, request):
    request.addfinalizer(gc.unfreeze)  # The CLI calls gc.freeze, after which Hypothesis fails its own checks.

    def invoke_cli(*arguments):
        result = CliRunner().invoke(main, [*map(str, arguments), "--home", home.root], catch_exceptions=False)
        assert result.exit_code == 0, result.stderr
        return result

    sales_path = tmp_path / "sales.csv"
    make_synthetic_cars(2, seed=9).assign(id=["s1", "s2"]).to_csv(sales_path, index=False)

    assert invoke_cli("cases", "retain", "cars", sales_path).stdout.split() == ["s1", "s2"]
    invoke_cli("cases", "correct", "cars", "s1", "--set", "fuel=LPG")
    invoke_cli("cases", "forget", "cars", "s2")
    assert json.loads(invoke_cli("cases", "list", "cars", "--where", '{"fuel": "lpg"}').stdout)["id"] == "s1"
    training_result = invoke_cli("train", "--name", "cars", "--method", "difference", "--ignore", "engine")
    assert "models promote cars 2" in training_result.stderr
    assert '"engine"' in invoke_cli("models", "list").stdout
    invoke_cli("models", "promote", "cars", 2)
    invoke_cli("models", "export", "cars", tmp_path / "copy.zip")
    invoke_cli("models", "import", tmp_path / "copy.zip")
    for options, expected_version in [((), ["2", "3"]), (("--version", 1, "--revision", 1), ["1", "1"])]:
        header, row, _ = csv.reader(io.StringIO(invoke_cli("predict", "copy", sales_path, *options).stdout))
        assert header[8:15] == ["prediction", "lower", "upper", "warnings", "error", "model_version", "model_revision"]
        assert row[13:15] == expected_version


def test_worker_unmaps_files_of_deleted_model(server):
    client, url = server.client, "/v1/models/temporary"
    client.put(f"{url}/import", content=client.get("/v1/models/cars/export").content).raise_for_status()
    client.post(f"{url}/cases", json={"cases": [CASE]}).raise_for_status()
    client.post(f"{url}/predict", json={"queries": [EXAMPLE_CAR], "revision": 0}).raise_for_status()

    def list_mapped_paths():
        return [region.path for region in psutil.Process(server.process.pid).memory_maps()]

    assert any("/temporary/" in path for path in list_mapped_paths())
    client.delete(url).raise_for_status()

    wait_until(lambda: not any(f"{server.home}/models/." in path for path in list_mapped_paths()), 30)


def test_pinned_version_cannot_expose_hidden_column(server):
    home, client, url = Home(server.home), server.client, "/v1/models/hidden"
    train_small_model(home, make_synthetic_cars(60), "hidden", target="price")
    train_small_model(home, None, "hidden", hide=("fuel",)).promote()

    responses = [
        client.post(f"{url}/predict", json={"queries": [EXAMPLE_CAR], "version": 1}),
        client.post(f"{url}/predict?version=1", content="year\n2020", headers={"Content-Type": "text/csv"}),
        client.get("/v2/models/hidden/versions/1"),
    ]
    client.post(f"{url}/rollback", json={"confirm": True}).raise_for_status()
    allowed_response = client.post(f"{url}/predict", json={"queries": [EXAMPLE_CAR], "version": 2})
    client.delete(url)

    assert set(map(get_status_and_code, responses)) == {(409, "version_exposes_hidden_column")}
    assert allowed_response.status_code == 200
    assert not any("fuel" in response.text for response in [*responses, allowed_response])
