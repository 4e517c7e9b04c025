"""No command imports a slow library that it does not use."""

import os
import re

import pytest

from deltamodels.cli import COMMANDS
from tests.support.processes import run_cli

SLOW_IMPORTS = {"tensorflow", "matplotlib", "sklearn", "scipy", "pandas", "distributed", "fastapi"}


def get_imported_packages(*arguments, **process_options):
    """Run the CLI with `arguments`, and return the packages of which it imported a submodule."""
    report = run_cli(*arguments, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}, **process_options).stderr
    return set(re.findall(r"^import time:.*\| +(\w+)\.", report, re.MULTILINE))


def test_help_imports_only_click():
    packages = get_imported_packages("--help")
    assert "click" in packages
    assert not packages & {*SLOW_IMPORTS, "numpy", "pydantic"}


@pytest.mark.parametrize("command", COMMANDS)
def test_command_help_imports_no_slow_library(command):
    assert not get_imported_packages(command, "--help") & SLOW_IMPORTS


@pytest.mark.parametrize(
    "command_line",
    [
        "inspect cars.csv",
        "predict cars cars.csv",
        "models show cars",
        "models export cars cars.zip",
        "cases list cars --search coupe",
    ],
)
def test_command_imports_no_slow_library(trained, home, tmp_path, command_line):
    (tmp_path / "cars.csv").write_bytes((trained / "cars.csv").read_bytes())
    home_flag = [] if command_line.startswith("inspect") else ["--home", home.root]
    packages = get_imported_packages(*command_line.split(), *home_flag, cwd=tmp_path)
    assert not packages & (SLOW_IMPORTS - {"pandas"})  # Arrow imports pandas when it creates an array.
