"""The examples of the README and the docs run, and their links resolve."""

import re
import shutil
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest

from deltamodels import TwinRegressor, import_model, load_model
from deltamodels.datasets import make_synthetic_cars
from tests.docs.pages import PAGES, ROOT, get_anchors, get_links, iter_examples
from tests.docs.runner import ExampleRunner

parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


@pytest.fixture(scope="module")
def example_directory(trained, tmp_path_factory):
    """A directory with the files that the pages assume: cars.csv, new.csv, toyota.csv and the demo's model."""
    directory, cars = tmp_path_factory.mktemp("examples"), make_synthetic_cars(100)
    cars.to_csv(directory / "cars.csv", index=False)
    make_synthetic_cars(5, seed=1).drop(columns="price").to_csv(directory / "new.csv", index=False)
    column_names = {"body": "model", "fuel": "fuelType", "gearbox": "transmission", "engine": "engineSize"}
    toyota = cars.rename(columns=column_names).replace({"City": "Aygo", "Hatchback": "Yaris", "Estate": "Corolla"})
    toyota.assign(tax=np.resize([0, 20, 145], 100), mpg=np.linspace(30, 90, 100).round(1)).to_csv(
        directory / "toyota.csv", index=False
    )
    load_model("cars", trained / "home").export(archive := tmp_path_factory.mktemp("archive") / "cars.zip")
    import_model(archive, "synthetic-cars", directory / "deltamodels-data")
    return directory


@pytest.mark.parametrize("page", [page for page in PAGES if any(iter_examples(page))], ids=lambda page: page.stem)
def test_examples_run(page, example_directory, tmp_path, monkeypatch):
    blocks = list(iter_examples(page))
    monkeypatch.chdir(shutil.copytree(example_directory, tmp_path / "examples"))
    monkeypatch.setitem(TwinRegressor.__init__.__kwdefaults__, "effort", 0.01)  # As shell.sh does for the command.
    text = "".join(block.text for block in blocks)
    with closing(ExampleRunner()) as runner:
        if ":8000" in text and not re.search("deltamodels (serve|demo)", text):
            runner.run_shell("deltamodels serve")
        for block in blocks:
            runner.run_block(block)


@parametrize_pages
def test_links_resolve(page):
    def is_resolvable(link):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        return target.exists() and (not anchor or anchor in get_anchors(target))

    assert [link for link in get_links(page) if "://" not in link and not is_resolvable(link)] == []


@parametrize_pages
def test_referenced_scripts_exist(page):
    text = page.read_text(encoding="utf-8")
    script_names = [
        *re.findall(r"scripts/[\w/]+", text),
        *(module.replace(".", "/") for module in re.findall(r"-m (scripts[\w.]+)", text)),
        *(f"scripts/benchmarks/{name}" for name in re.findall(r"scripts/benchmark ([a-z_]+)", text)),
    ]
    assert [name for name in script_names if not (ROOT / name).exists() and not (ROOT / f"{name}.py").exists()] == []


def test_reference_is_current():
    """Also detects a renamed or removed code. Regenerate with `python -m scripts.generate_reference`."""
    # In a subprocess, because loading the CLI's commands freezes the garbage collector.
    program = "from scripts.generate_reference import format_reference; print(format_reference(), end='')"
    generated = subprocess.check_output([sys.executable, "-X", "utf8", "-c", program], cwd=ROOT, encoding="utf-8")
    assert (ROOT / "docs" / "reference.md").read_text(encoding="utf-8") == generated
