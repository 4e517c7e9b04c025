"""Helpers that train small models and search their stored files."""

import struct
from contextlib import contextmanager

import pytest

from deltamodels.retrieval import factory, ivf_builder
from deltamodels.storage import bundle
from deltamodels.training.options import VersionOptions
from deltamodels.training.pipeline import train_version

FAST_TRAIN_OPTIONS = {"methods": ("difference_context",), "epochs": 3, "ntr": 2, "nte": 3}
RETRIEVAL_KINDS = ["exact", "approximate", "rough"]


@contextmanager
def force_retrieval_kind(kind):
    """Lower the size thresholds so that small models use the index `kind`. "rough" is the 4-bit index."""
    with pytest.MonkeyPatch.context() as patch:
        if kind != "exact":
            patch.setattr(factory, "MAX_EXACT_POINTS", 100)
            patch.setattr(bundle, "MAX_MAPPED_TEXT_BYTES", 100)
        if kind == "rough":
            patch.setattr(ivf_builder, "MAX_SCANNED_POINTS", 0)
        yield


def train_small_model(home, frame, name="made", **options):
    """Train a version of `name` on `frame`, or on the model's current cases if `frame` is None."""
    path = None if frame is None else home.root.with_name("table.csv")
    if path:
        frame.to_csv(path, index=False)
    return train_version(home, name, path, VersionOptions(**FAST_TRAIN_OPTIONS | options))


def get_source_ids(model, query, **options):
    """Return the ids of the sources of `query`, nearest first."""
    return [source["id"] for source in model.explain(query, **options)[0]["sources"]]


def find_files_containing(directory, *values):
    """Return the names of the files in `directory` that contain any of `values`, as text or as a float64."""
    patterns = [str(value).encode() for value in values]
    patterns += [struct.pack("<d", value) for value in values if not isinstance(value, str)]
    contents = {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
    return sorted({path.name for path, content in contents.items() if any(pattern in content for pattern in patterns)})
