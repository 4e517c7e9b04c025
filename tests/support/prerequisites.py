"""Handling of test prerequisites that the repository does not contain, such as public data and a browser."""

import os
import shutil

import pytest


def report_missing_prerequisite(reason):
    """Fail the current test if the CI variable is set, and skip it otherwise."""
    if os.environ.get("CI"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def find_program(name):
    """Return the path of the program `name`, or report it as a missing prerequisite."""
    return shutil.which(name) or report_missing_prerequisite(f"{name} was not found. Add it to PATH.")
