"""Request and response bodies of the predict route."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from deltamodels.prediction.predictor import ExplainOptions, VersionPin

MAX_QUERIES = 50_000

EXAMPLE_QUERY: dict[str, Any] = {"model": "Yaris", "year": 2017, "mileage": 30000, "fuelType": "Hybrid"}


class PredictRequest(VersionPin, ExplainOptions):
    """Queries, and the options that apply to all of them."""

    model_config = ConfigDict(strict=True, json_schema_extra={"examples": [{"queries": [EXAMPLE_QUERY], "nte": 5}]})

    queries: list[dict[str, Any]] = Field(
        max_length=MAX_QUERIES,
        description="Each query has a value or null for every feature. If it has the id of a case, that case is "
        "excluded from its sources.",
    )


class Source(BaseModel):
    """A retrieved case, and its value adapted to the query."""

    id: str = Field(examples=["9f2c41d07ab3"])
    features: dict[str, bool | int | float | str | None] = Field(examples=[EXAMPLE_QUERY | {"mileage": 24000}])
    value: float = Field(description="The case's known value.", examples=[9795.0])
    distance: float = Field(examples=[0.31])
    weight: float = Field(description="The weights of a prediction sum to 1.", examples=[1.0])
    adjustment: float = Field(description="The network's estimate of the difference in value.", examples=[-310.0])
    adapted_value: float = Field(description="value + adjustment", examples=[9485.0])
    identical: bool = Field(description="Whether the case equals the query in every feature.", examples=[False])
    offset: float = Field(0, description="With `explain: features`: the network's output at zero difference.")
    contributions: dict[str, float] = Field(
        {},
        description="With `explain: features`: the contribution of each column that differs. With `offset` they sum to "
        "`adjustment`.",
        examples=[{"mileage": -310.0}],
    )


class Interval(BaseModel):
    """A prediction interval that contains the true value with probability `coverage`."""

    lower: float = Field(examples=[8300.0])
    upper: float = Field(examples=[10660.0])
    coverage: float = Field(examples=[0.9])


class Prediction(BaseModel):
    """The predicted value of one query, with its explanation."""

    value: float = Field(description="The sum of weight × adapted_value over the sources.", examples=[9485.0])
    interval: Interval | None = Field(description="Null if none can be calibrated; a warning gives the reason.")
    warnings: list[str] = Field(examples=[[]])
    warning_codes: list[str] = Field(description="The code of each warning.", examples=[[]])
    sources: list[Source] = Field(description="Nearest first. Empty for `base`, and if `explain` is `none`.")


class PredictReply(BaseModel):
    """One prediction per query, and the model version that computed them."""

    model: str = Field(examples=["toyota"])
    version: int = Field(examples=[1])
    revision: int = Field(examples=[0])
    method: str = Field(examples=["difference_context"])
    predictions: list[Prediction]
