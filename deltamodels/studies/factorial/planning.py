"""The units of a factorial study, and the result rows of each unit."""

from itertools import pairwise, product
from math import prod
from typing import Any

import numpy as np
import pyarrow as pa

from deltamodels.methods import KNN, METHODS
from deltamodels.options import validate_options
from deltamodels.preprocessing.schema import fit_schema
from deltamodels.studies.factorial.spec import WITHIN_UNIT_FACTORS, FactorialSpec
from deltamodels.studies.kinds import StudyData, StudyUnit, check_target_varies
from deltamodels.training.options import FitOptions
from deltamodels.training.splits import split_rows

CONTROL = KNN.name
RESTART_SEED_STRIDE = 1_000_003
PAPER_HYPERPARAMETERS = ["epochs", "ntr", "nte"]  # In the order in which the paper's Table 3 minimizes them.
EXTRA_HYPERPARAMETERS = ["hidden", "activation", "loss", "sources", "effort"]
HYPERPARAMETERS = [*PAPER_HYPERPARAMETERS, *EXTRA_HYPERPARAMETERS]
FACTORS = ["method", "test_size", *HYPERPARAMETERS, "seed", "restart"]
METRICS = ["r2", "explained_variance", "mae", "mse"]
RESULT_SCHEMA = pa.schema(
    dict.fromkeys(["method", "hidden", "activation", "loss", "sources"], pa.string())
    | dict.fromkeys(["effort", "test_size"], pa.float64())
    | dict.fromkeys(["ntr", "epochs", "nte", "seed", "restart"], pa.int64())
    | dict.fromkeys(METRICS, pa.float64())
    | {"steps": pa.int64(), "fit_seconds": pa.float64(), "retrieval_seconds": pa.float64()}
    | dict.fromkeys(["train_rows", "test_rows", "recurring_rows", "nearly_recurring_rows", "random_state"], pa.int64())
    | {"error": pa.string()}
)


class CellGrid:
    """The cells of one unit while it runs. Each array has shape (epochs levels, nte levels), both ascending."""

    def __init__(self, spec: FactorialSpec, unit: StudyUnit) -> None:
        factors = spec.get_factors(unit.settings["method"])
        self.epochs, self.nte = (sorted(factors.get(name, ())) for name in WITHIN_UNIT_FACTORS)
        self.constants: dict[str, Any] = dict(unit.settings)  # The columns that are equal in all cells.
        shape = (len(self.epochs) or 1, len(self.nte) or 1)
        self.measurements = {name: np.full(shape, np.nan) for name in (*METRICS, "steps", "fit_seconds")}
        self._reasons = np.full(shape, None)

    def mark_failed(self, reason: str, selection: Any = ...) -> None:
        """Set `reason` as the error of the cells at the NumPy index `selection` that have no score or error yet."""
        is_selected = np.zeros(self._reasons.shape, bool)
        is_selected[selection] = True
        self._reasons[is_selected & np.isnan(self.measurements["r2"]) & ~self._reasons.astype(bool)] = reason

    def to_table(self) -> pa.Table:
        """Return the cells in row-major order with the schema `RESULT_SCHEMA`. NaN becomes null."""
        epochs, nte = np.meshgrid(self.epochs or np.nan, self.nte or np.nan, indexing="ij")
        arrays: dict[str, Any] = {**self.measurements, "epochs": epochs, "nte": nte, "error": self._reasons}
        # `x != x` detects NaN and, unlike `np.isnan`, accepts the object array of errors.
        columns = [
            pa.array(arrays[field.name].ravel(), field.type, mask=(arrays[field.name] != arrays[field.name]).ravel())
            if field.name in arrays
            else pa.repeat(pa.array([self.constants.get(field.name)], field.type)[0], self._reasons.size)
            for field in RESULT_SCHEMA
        ]
        return pa.table(columns, schema=RESULT_SCHEMA)


def plan_units(spec: FactorialSpec, data: StudyData) -> list[StudyUnit]:
    """Validate `spec` against `data`, and return one unit per fit, grouped by train/test split."""
    input_width = fit_schema(data.table, spec.scaling).width
    check_target_varies(data.table)
    row_count = sum(map(len, data.tables.values()))
    if "test_table" in data.tables:
        test_sizes: tuple[float, ...] = (float(f"{len(data.tables['test_table']) / row_count:.4g}"),)
        max_cases = len(data.table)
    else:
        # Only the smallest test size must be valid. A larger one that leaves no training rows fails only its cells.
        max_cases = len(split_rows(data.table, spec.split, min(spec.test_size), spec.seeds[0])[0])
        test_sizes = spec.test_size
    for factor, levels in (("ntr", spec.ntr), ("nte", spec.nte)):
        validate_options(FitOptions, {factor: max((level for level in levels if level <= max_cases), default=None)})

    units = []
    for seed, test_size, method in product(spec.seeds, test_sizes, [*spec.network_methods, CONTROL]):
        factors = spec.get_factors(method)
        cell_count = prod(len(factors.pop(name)) for name in WITHIN_UNIT_FACTORS if name in factors)
        for combination in product(*factors.values()):
            settings: dict[str, Any] = {"method": method, "test_size": test_size, "seed": seed}
            settings |= dict(zip(factors, combination, strict=True))
            if "restart" in settings:
                settings["random_state"] = derive_random_state(seed, settings["restart"])
            cost = _estimate_seconds(spec, settings, row_count, input_width)
            units.append(StudyUnit(settings, cell_count, cost, affinity=f"{seed}:{test_size}"))
    return units


def derive_random_state(seed: int, restart: int) -> int:
    """Return the estimator's `random_state` that reproduces the fit with `seed` and the zero-based `restart`."""
    return (seed + restart * RESTART_SEED_STRIDE) % 2**32


def parse_layer_sizes(hidden: str) -> tuple[int, ...]:
    """Parse a value of the `hidden` column, such as "50,30"."""
    return tuple(map(int, hidden.split(",")))


def _estimate_seconds(spec: FactorialSpec, settings: dict[str, Any], row_count: int, input_width: int) -> float:
    """Estimate a unit's CPU time as a fixed cost plus a cost per weight for each row that the network evaluates."""
    method, test_count = settings["method"], row_count * settings["test_size"]
    case_count, ntr = row_count - test_count, settings.get("ntr", 1)
    if method == CONTROL:
        return 0.005
    if "effort" in settings:
        return float(1 + settings["effort"] * (5 + min(case_count, 20_000) / 1000))
    weight_count = sum(map(prod, pairwise([input_width, *parse_layer_sizes(settings["hidden"]), 1])))
    nte = max((level for level in spec.nte if level <= case_count), default=0)
    training_examples = case_count * ntr * max(spec.epochs) if ntr < case_count else 0
    test_examples = test_count * len(spec.epochs) * (nte if METHODS[method].uses_cases else 1)
    return float(0.01 + (training_examples + test_examples / 4) * (1.5e-7 + 1.5e-10 * weight_count))
