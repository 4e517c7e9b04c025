"""A home that one release stored opens in every later release. Never change or remove a recording."""

import json
import shutil
from copy import deepcopy
from functools import reduce
from operator import getitem
from pathlib import Path

import pytest

from deltamodels import import_model, load_model
from deltamodels.datasets import EXAMPLE_CAR
from tests.formats.record import fetch_reply
from tests.support.models import RETRIEVAL_KINDS, get_source_ids
from tests.support.processes import start_server

RECORDING_FILES = ["format-1.zip", "format-2.zip"]
RELATIVE_TOLERANCE = 1e-5  # About 80 float32 ulps: another processor may sum a network's products in another order.
PRICE_SCALE = 6_000  # The approximate standard deviation of the recorded models' target.
# The scale of each number that is computed at request time. Other numbers, such as R², are stored and must be equal.
COMPUTED_FIELD_SCALES = {
    "predictions.value": PRICE_SCALE,
    "predictions.interval.lower": PRICE_SCALE,
    "predictions.interval.upper": PRICE_SCALE,
    "predictions.sources.adjustment": PRICE_SCALE,
    "predictions.sources.adapted_value": PRICE_SCALE,
    "predictions.sources.weight": 1,
    "predictions.sources.distance": 1,
}
GENERATED_TEXT_FIELDS = {"predictions.warnings"}  # Worded at request time, so only their count must be equal.


@pytest.fixture(params=RECORDING_FILES)
def recording_directory(request, tmp_path):
    shutil.unpack_archive(Path(__file__).with_name(request.param), tmp_path)
    return tmp_path


def read_replies(recording_directory):
    """Return the recorded API key secret, and the [path, body, reply] of each recorded request."""
    recording = json.loads((recording_directory / "replies.json").read_text())
    for _, _, reply in recording["replies"]:
        for column in reply.get("columns", ()) if "versions" in reply else ():
            if column["name"] == "mileage":  # Format 1 reported the training's range, without the correction of P1.
                column["min"] = 1234
    return recording["key"], recording["replies"]


def assert_reply_matches(actual, expected, path, keys=()):
    """Compare the value at `keys` in the reply for `path`. A later release may add fields to an object."""
    field = ".".join(keys)
    location = f"{path}: {field}"
    if isinstance(expected, dict):
        for key, expected_value in expected.items():
            assert_reply_matches(actual[key], expected_value, path, (*keys, key))
    elif isinstance(expected, list):
        assert len(actual) == len(expected), location
        if field not in GENERATED_TEXT_FIELDS:
            for actual_item, expected_item in zip(actual, expected, strict=True):
                assert_reply_matches(actual_item, expected_item, path, keys)
    elif field in COMPUTED_FIELD_SCALES:
        assert actual == pytest.approx(expected, abs=RELATIVE_TOLERANCE * COMPUTED_FIELD_SCALES[field]), location
    else:
        assert actual == expected, location


def test_stored_home_returns_recorded_replies(recording_directory):
    secret, replies = read_replies(recording_directory)

    with start_server(recording_directory / "home") as server:
        server.client.headers["Authorization"] = f"Bearer {secret}"
        for path, body, expected_reply in replies:
            assert_reply_matches(fetch_reply(server.client, path, body), expected_reply, path)


@pytest.mark.parametrize(
    ("path", "keys", "increment"),
    [
        ("/v1/models/exact/predict", ("predictions", 0, "sources", 1, "weight"), 0.01),
        ("/v1/models/exact/predict", ("predictions", 0, "sources", 1, "weight"), 1e-4),
        ("/v1/models/exact/predict", ("predictions", 0, "sources", 1, "distance"), 1e-4),
        ("/v1/models/exact/predict", ("predictions", 0, "sources", 1, "adjustment"), 0.1),
        ("/v1/models/exact/predict", ("predictions", 0, "value"), 0.1),
        ("/v1/models/exact/predict", ("predictions", 0, "warnings"), ["An additional warning."]),
        ("/v1/models/exact", ("evaluation", "scores", "twin", "r2"), 1e-9),
    ],
)
def test_reply_comparison_detects_small_change(recording_directory, path, keys, increment):
    _, replies = read_replies(recording_directory)
    recorded_reply = next(reply for reply_path, _, reply in replies if reply_path == path)
    changed_reply = deepcopy(recorded_reply)
    assert_reply_matches(changed_reply, recorded_reply, path)

    reduce(getitem, keys[:-1], changed_reply)[keys[-1]] += increment

    with pytest.raises(AssertionError, match=keys[-1]):
        assert_reply_matches(changed_reply, recorded_reply, path)


def test_reply_comparison_allows_rewording_only_of_generated_text():
    assert_reply_matches({"predictions": [{"warnings": ["New."]}]}, {"predictions": [{"warnings": ["Old."]}]}, "/")

    with pytest.raises(AssertionError):
        assert_reply_matches({"warnings": ["New."]}, {"warnings": ["Old."]}, "/")


@pytest.mark.parametrize("name", RETRIEVAL_KINDS)
def test_stored_model_forgets_cases(recording_directory, name):
    model = load_model(name, recording_directory / "home")
    source_ids = get_source_ids(model, EXAMPLE_CAR, nte=4)

    model.forget(*source_ids[:2])

    assert get_source_ids(load_model(name, recording_directory / "home"), EXAMPLE_CAR, nte=2) == source_ids[2:]


def test_stored_export_imports_with_same_cases(recording_directory):
    imported_model = import_model(recording_directory / "export.zip", "copy", recording_directory / "home")

    assert list(imported_model.cases()) == list(load_model("approximate", recording_directory / "home").cases())
