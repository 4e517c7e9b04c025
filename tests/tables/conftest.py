"""Fixtures that write a table to a temporary file and load it."""

import pytest

from deltamodels.tables.loading import load_table
from deltamodels.tables.options import ReadOptions


@pytest.fixture
def write_file(tmp_path):
    """A function that writes text or bytes to a file, by default without a suffix, and returns its path."""

    def write_content(content, name="table"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_content


@pytest.fixture
def load_content(write_file):
    """A function that loads text or bytes as a `Table`, with `ReadOptions` fields as keywords."""
    return lambda content, target=None, **options: load_table(write_file(content), ReadOptions(**options), target)


@pytest.fixture
def load_column(load_content):
    """A function that loads a `Table` whose first column has the given cells, and whose second is a counter."""

    def load_cells(cells, name="x", separator=";", **options):
        lines = [f'"{cell}"{separator}{index}' for index, cell in enumerate(cells)]
        return load_content("\n".join([f"{name}{separator}n", *lines]), **options)

    return load_cells
