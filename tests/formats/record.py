"""Records a small home with every kind of stored file, and the server's replies. Run it once for each new format:

python -m tests.formats.record tests/formats/format-N.zip
"""

import json
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from deltamodels import load_model
from deltamodels.datasets import EXAMPLE_CAR, make_synthetic_cars
from deltamodels.storage.api_keys import PERMISSIONS, create_key
from deltamodels.storage.filesystem import Home
from tests.support.models import RETRIEVAL_KINDS, force_retrieval_kind, train_small_model
from tests.support.processes import start_server
from tests.support.waiting import wait_until

QUERIES = [EXAMPLE_CAR, EXAMPLE_CAR | {"year": 2015}]
STUDY_SPECS = [
    {"kind": "factorial", "methods": ["knn"], "nte": [1, 3]},
    {"kind": "learning_curve", "learners": ["decision_tree"], "folds": 3},
]


def store_models(home, cars):
    """Train and edit one model per retrieval kind in `home`, and return the (path, body) requests that read them."""
    requests = []
    for kind in RETRIEVAL_KINDS:
        methods = ("difference_context", "twin") if kind == "exact" else ("difference_context",)
        with force_retrieval_kind(kind):
            model = train_small_model(
                home, cars, kind, target="price", id=("plate",), methods=methods, hidden=(4, 4), effort=0.05
            )
        model.retain(EXAMPLE_CAR, 17_000, ids=["new"], confirm=True)
        model.correct("P1", {"mileage": 1234}, confirm=True)
        model.forget("P2")
        requests += [(f"/v1/models/{kind}{suffix}", None) for suffix in ("", "/log", "/cases?limit=3", "/cases/P1")]
        requests += [(f"/v1/models/{kind}/predict", {"queries": QUERIES, "method": method}) for method in methods]
    return requests


def store_studies(client, cars):
    """Upload `cars` and run each study through `client`, and return the (path, body) requests that read them."""
    client.put("/v1/tables/cars", content=cars.drop(columns="plate").to_csv(index=False)).raise_for_status()
    paths = ["/v1/tables/cars"]
    for spec in STUDY_SPECS:
        response = client.post("/v1/studies", json=spec | {"table": "cars", "target": "price"}).raise_for_status()
        job_id = response.json()["id"]
        wait_until(lambda job_id=job_id: client.get(f"/v1/jobs/{job_id}").json()["state"] == "succeeded")
        paths += [f"/v1/jobs/{job_id}", f"/v1/studies/{job_id}/results", f"/v1/studies/{job_id}/summary"]
    return [(path, None) for path in paths]


def fetch_reply(client, path, body):
    """POST `body` to `path`, or GET it if `body` is None, and return the parsed JSON or the text."""
    response = client.request("POST" if body else "GET", path, json=body).raise_for_status()
    return response.json() if "json" in response.headers["Content-Type"] else response.text


def record_home(archive_path):
    """Write a new home, an export of one of its models and the server's replies to the zip file `archive_path`."""
    with TemporaryDirectory() as temporary_directory:
        home = Home(Path(temporary_directory, "recording", "home"))
        home.root.mkdir(parents=True)
        cars = make_synthetic_cars(120).assign(plate=[f"P{index}" for index in range(120)])
        requests = store_models(home, cars)
        load_model("approximate", home.root).export(home.root.with_name("export.zip"))
        secret = create_key(home, "tests", PERMISSIONS)
        with start_server(home.root) as server:
            server.client.headers["Authorization"] = f"Bearer {secret}"
            requests += store_studies(server.client, cars)
            replies = [[path, body, fetch_reply(server.client, path, body)] for path, body in requests]
        home.root.with_name("replies.json").write_text(json.dumps({"key": secret, "replies": replies}))
        shutil.make_archive(archive_path.removesuffix(".zip"), "zip", home.root.parent)


if __name__ == "__main__":
    record_home(sys.argv[1])
