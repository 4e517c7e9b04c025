"""Training options, declared once for Python, the CLI and HTTP."""

from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator

from deltamodels.methods import METHODS, get_method
from deltamodels.prediction.predictor import MAX_NTE, RefuseBeyond
from deltamodels.preprocessing.encoders import Scaling
from deltamodels.tables.options import ReadOptions
from deltamodels.training.splits import Split

Activation = Literal["relu", "tanh", "sigmoid", "elu", "silu"]
Loss = Literal["mse", "mae", "huber"]
Epochs = Annotated[int, Field(ge=1, le=100_000)]
Ntr = Annotated[int, Field(ge=1, le=100)]
Nte = Annotated[int, Field(ge=1, le=MAX_NTE)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
HiddenSizes = Annotated[
    tuple[Annotated[int, Field(ge=1, le=2048)], ...],
    Field(min_length=1, max_length=10),
    BeforeValidator(lambda sizes: sizes.split(",") if isinstance(sizes, str) else sizes),
]


class FitOptions(BaseModel):
    """Options for fitting one method. Unset `ntr`, `nte` and `epochs` are selected on held-out rows."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    ntr: Ntr | None = Field(None, description="Sources per case in training. Default: chosen on held-out rows.")
    nte: Nte | None = Field(None, description="Sources per query. Default: chosen on held-out rows.")
    epochs: Epochs | None = Field(None, description="Passes over the training rows. Default: chosen on held-out rows.")
    effort: float = Field(1, ge=0.01, le=16, description="Multiplier of twin's training time. Higher is more accurate.")
    hidden: HiddenSizes = Field((50, 30), description="Sizes of the hidden layers of the paper's networks.")
    activation: Activation = Field("relu", description="Activation function of the paper's networks.")
    loss: Loss = Field("mse", description="Loss function of the paper's networks.")
    scaling: dict[str, Scaling] = Field(
        {}, description="A column's scaling. Default: standard for numbers, none for one-hot categories."
    )
    seed: Seed = Field(0, description="Random seed for the held-out rows, the initial weights and the batch order.")


class TrainOptions(ReadOptions, FitOptions):
    """Options for reading a table and training a version on it."""

    target: str = Field(description="The column to predict.")
    methods: tuple[str, ...] = Field((), description="A method to fit. Default: every method.")
    split: Split = Field(Split(), description="The test split: random, group:COLUMN, time:COLUMN or table:TABLE.")
    refuse_beyond: RefuseBeyond = Field(
        20, description="Reject a number outside its column's range by over this multiple of it. 0 disables."
    )

    @field_validator("methods")
    @classmethod
    def _normalize_methods(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        requested = {get_method(name).name for name in names}
        return tuple(name for name in METHODS if name in requested)


class VersionOptions(TrainOptions):
    """Training options for a model that may already exist. Unset options are inherited from its live version."""

    target: str | None = Field(None, description="The column to predict. Default: the live version's.")  # type: ignore[assignment]
