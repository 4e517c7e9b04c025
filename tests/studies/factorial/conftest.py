"""Fixtures for factorial studies on a small synthetic table."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from deltamodels.studies.kinds import get_study_kind, load_study_data, parse_spec


@pytest.fixture(scope="session")
def rents():
    """300 synthetic rents, with a categorical feature, a missing value and 20 duplicate rows."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "area": rng.integers(20, 120, 280).astype(float),
            "floor": rng.integers(0, 9, 280),
            "district": rng.choice(["north", "south", "center"], 280),
        }
    )
    frame["rent"] = (9 * frame["area"] + 300 * (frame["district"] == "center") + rng.normal(0, 30, 280)).round()
    frame.loc[7, "area"] = np.nan
    return pd.concat([frame, frame[:20]], ignore_index=True)


@pytest.fixture(scope="session")
def make_spec(rents, tmp_path_factory):
    """A function that returns a small spec for `rents`. Its keyword arguments override the spec's fields."""
    path = tmp_path_factory.mktemp("rents") / "rents.csv"
    rents.to_csv(path, index=False)
    fields = {"kind": "factorial", "table": str(path), "target": "rent", "hidden": [[8, 4]], "epochs": [2], "ntr": [2]}
    return lambda **overrides: parse_spec(fields | overrides)


@pytest.fixture(scope="session")
def run_study():
    """A function that runs all units of a spec in this process, and returns their cells."""

    def run_units(spec):
        kind, data = get_study_kind(spec), load_study_data(spec, spec.tables())
        units = kind.plan(spec, data)
        unit_cells = [kind.run_unit(spec, data, unit) for unit in units]
        assert [len(cells) for cells in unit_cells] == [unit.cells for unit in units]
        assert (len(units), sum(map(len, unit_cells))) == spec.size()
        return pa.concat_tables(unit_cells)

    return run_units
