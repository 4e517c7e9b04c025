"""Predict a number from a table by adjusting similar known cases, and return those cases as the explanation."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from deltamodels.errors import DeltaModelsError, DeltaModelsWarning

if TYPE_CHECKING:
    from deltamodels.estimators import BaseNetworkRegressor, DifferenceRegressor, TwinRegressor
    from deltamodels.model import Model, delete_model, import_model, load_model
    from deltamodels.studies.curves.api import learning_curves
    from deltamodels.tables.loading import read_table

__all__ = [
    "BaseNetworkRegressor",
    "DeltaModelsError",
    "DeltaModelsWarning",
    "DifferenceRegressor",
    "Model",
    "TwinRegressor",
    "delete_model",
    "import_model",
    "learning_curves",
    "load_model",
    "read_table",
]

# Names load on first use, so that a server or `--help` pays for none that it does not need.
_MODULES = {
    "BaseNetworkRegressor": "estimators",
    "DifferenceRegressor": "estimators",
    "Model": "model",
    "TwinRegressor": "estimators",
    "delete_model": "model",
    "import_model": "model",
    "learning_curves": "studies.curves.api",
    "load_model": "model",
    "read_table": "tables.loading",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'deltamodels' has no attribute {name!r}")
    return getattr(import_module(f"deltamodels.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
