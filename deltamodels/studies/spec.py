"""The base class of study specs, and the `Factor` type of their fields."""

import hashlib
import json
from collections.abc import Hashable, Iterable
from decimal import Decimal
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from deltamodels.errors import LimitError, check_unicode
from deltamodels.tables.options import ReadOptions
from deltamodels.training.options import Seed

MAX_LEVELS = 1_000
MAX_UNITS = 100_000
MAX_CELLS = 5_000_000


class Range(BaseModel):
    """The levels from `min` to `max` inclusive, `step` apart."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    min: float
    max: float
    step: float = Field(1, gt=0)


def _expand_range(level_range: Range) -> list[float]:
    # Decimal arithmetic makes 3 × 0.05 exactly 0.15, and lets the last step reach `max`.
    first, last, step = (Decimal(repr(number)) for number in (level_range.min, level_range.max, level_range.step))
    if last < first:
        raise ValueError(f"max={level_range.max:g} is less than min={level_range.min:g}")
    step_count = (last - first) / step
    if step_count >= MAX_LEVELS:
        raise ValueError(f"the range has more than {MAX_LEVELS:,} levels; increase step")
    return [float(first + step * index) for index in range(int(step_count) + 1)]


def _parse_levels(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return _expand_range(Range.model_validate(value))
    levels = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not levels or any(isinstance(level, bool) for level in levels):
        raise ValueError('expected one level, a non-empty list of levels, or {"min", "max", "step"}')
    return levels


def _check_distinct_levels[Level: Hashable](levels: tuple[Level, ...]) -> tuple[Level, ...]:
    for index, level in enumerate(levels):
        if level in levels[:index]:
            raise ValueError(f"the level {level!r} occurs more than once")
    return levels


# Accepts one level, a list of distinct levels, or a `Range`, and is always parsed to a tuple.
type Factor[Level: Hashable] = Annotated[
    tuple[Level, ...],
    Field(min_length=1, max_length=MAX_LEVELS),
    AfterValidator(_check_distinct_levels),
    BeforeValidator(_parse_levels, json_schema_input_type=list[Any] | Range),
]


class StudySpec(ReadOptions):
    """The fields that every kind of study has. A subclass adds its factors and implements `size`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    kind: str = Field(description="The kind of study.")
    table: str = Field(min_length=1, description="An uploaded table's name over HTTP, a path for `study run`.")
    target: str = Field(description="The column to predict.")
    sample: int | None = Field(None, ge=2, description="The size of a random sample of the rows. Default: all rows.")
    sample_seed: Seed = Field(1, description="The seed of the sample, as in pandas' `sample(random_state=...)`.")
    seeds: Factor[Seed] = Field((1,), description="Each seed gives a different split of the rows.")

    def tables(self) -> dict[str, str]:
        """Return the name or path of each input table, keyed by "table" or "test_table"."""
        return {"table": self.table}

    def size(self) -> tuple[int, int]:
        """Return (unit count, cell count), or lower bounds if they depend on the table."""
        raise NotImplementedError

    def compute_digest(self) -> str:
        """Return the SHA-256 of all fields except `table`, so that moving the file does not change it."""
        return hashlib.sha256(self.model_dump_json(exclude={"table"}).encode()).hexdigest()

    @model_validator(mode="after")
    def _check_text_and_size(self) -> Self:
        check_unicode(json.dumps(self.model_dump(), ensure_ascii=False))  # The spec is stored as UTF-8.
        unit_count, cell_count = self.size()
        check_study_limit(unit_count, MAX_UNITS, "units")
        check_study_limit(cell_count, MAX_CELLS, "cells")
        return self


def check_study_limit(count: int, limit: int, item_name: str) -> None:
    """Raise LimitError if `count` exceeds `limit`. `item_name` is the plural noun for what was counted."""
    if count > limit:
        message = f"The study has {count:,} {item_name} and the limit is {limit:,}; split it into several studies."
        raise LimitError(message, code="study_too_large")
