"""The spec of a factorial study."""

from collections.abc import Sequence
from math import prod
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from deltamodels.methods import KNN, METHODS, get_method
from deltamodels.methods.difference import PaperMethod
from deltamodels.preprocessing.encoders import Scaling
from deltamodels.studies.spec import Factor, StudySpec
from deltamodels.training.options import Activation, Epochs, FitOptions, HiddenSizes, Loss
from deltamodels.training.splits import Split

# One fit is scored at every level of these factors. Each combination of the other factors is a separate unit.
WITHIN_UNIT_FACTORS = ("epochs", "nte")
PAPER_METHODS = tuple(name for name, method in METHODS.items() if isinstance(method, PaperMethod))
DEFAULT_TEST_SIZES = (0.2,)

TestSize = Annotated[float, Field(gt=0, lt=1)]
Effort = Annotated[float, *FitOptions.model_fields["effort"].metadata]
# A count above the training rows gives infeasible cells. `plan_units` applies the limits of training to other counts.
SourceCount = Annotated[int, Field(ge=1, le=10**9)]
SourceSelection = Literal["nearest", "random"]


class FactorialSpec(StudySpec):
    """A factorial study, in which each method is crossed with every factor that applies to it."""

    kind: Literal["factorial"] = "factorial"
    methods: Factor[str] = Field(PAPER_METHODS, description="The methods to score. The control, knn, is always added.")
    test_size: Factor[TestSize] = Field(DEFAULT_TEST_SIZES, description="The fraction of rows or groups held out.")
    epochs: Factor[Epochs] = Field((1, 2, 5, 10, 20, 50, 100), description="Passes over the training rows.")
    ntr: Factor[SourceCount] = Field((3,), description="Sources per case in training.")
    nte: Factor[SourceCount] = Field((1, 3, 5), description="Sources per query.")
    hidden: Factor[HiddenSizes] = Field(((50, 30),), description="Each level lists the sizes of the hidden layers.")
    activation: Factor[Activation] = Field(("relu",), description="The activation function of the hidden layers.")
    loss: Factor[Loss] = Field(("mse",), description="The training loss.")
    sources: Factor[SourceSelection] = Field(("nearest",), description="How sources are selected, in training too.")
    effort: Factor[Effort] = Field((1.0,), description="Trades time for accuracy in twin.")
    restarts: int = Field(1, ge=1, le=1000, description="The number of weight initializations per split.")
    split: Split = Field(Split(), description="random, group:COLUMN, time:COLUMN or table:TABLE.")
    scaling: dict[str, Scaling] = Field({}, description="The scaling of each column, as in training.")

    @field_validator("methods")
    @classmethod
    def _resolve_method_names(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(name if name == KNN.name else get_method(name).name for name in names)

    @field_validator("hidden", mode="before")
    @classmethod
    def _wrap_single_network(cls, value: Any) -> Any:
        """Treat a flat list such as [20, 10] as one level with two layers, as training does."""
        is_flat = isinstance(value, list | tuple) and value and all(isinstance(size, int) for size in value)
        return [value] if is_flat else value

    @model_validator(mode="after")
    def _check_test_size(self) -> Self:
        if self.split.table is not None and self.test_size != DEFAULT_TEST_SIZES:
            raise ValueError('"test_size" must be omitted if "split" names a test table')
        return self

    def tables(self) -> dict[str, str]:
        """Return the main table, and the test table if `split` names one."""
        return super().tables() | ({} if self.split.table is None else {"test_table": self.split.table})

    @property
    def network_methods(self) -> list[str]:
        """The `methods` other than the control."""
        return [name for name in self.methods if name != KNN.name]

    def get_factors(self, method_name: str) -> dict[str, Sequence[Any]]:
        """Return the levels of each factor that applies to the method `method_name` within one split."""
        if method_name == KNN.name:
            return {"sources": self.sources, "nte": self.nte}
        method = METHODS[method_name]
        factors: dict[str, Sequence[Any]] = {"effort": self.effort}
        if isinstance(method, PaperMethod):
            hidden = [",".join(map(str, sizes)) for sizes in self.hidden]
            factors = {"hidden": hidden, "activation": self.activation, "loss": self.loss, "epochs": self.epochs}
            if method.uses_cases:
                factors |= {"sources": self.sources, "ntr": self.ntr}
        return factors | {"restart": range(self.restarts)} | ({"nte": self.nte} if method.uses_cases else {})

    def size(self) -> tuple[int, int]:
        """Return the exact (unit count, cell count), including the control's."""
        split_count = len(self.seeds) * len(self.test_size)
        grids = [self.get_factors(name) for name in [*self.network_methods, KNN.name]]
        unit_count = sum(prod(len(grid[name]) for name in grid if name not in WITHIN_UNIT_FACTORS) for grid in grids)
        return split_count * unit_count, split_count * sum(prod(map(len, grid.values())) for grid in grids)
