"""Train/test splits: random, by group, or by time."""

from math import ceil
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, model_validator

from deltamodels._typing import Float64Array, IndexArray
from deltamodels.errors import InputError, quote_value
from deltamodels.preprocessing.case_ids import convert_table_to_numbers

if TYPE_CHECKING:  # The server imports `Split`, and must not load pyarrow for it.
    from deltamodels.tables.table import Table


class Split(BaseModel):
    """Random, unless one field is set. `"random"` and `"group:COLUMN"` are short for `{}` and `{"group": "COLUMN"}`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    group: str | None = Field(None, description="Rows with the same value in this column stay on the same side.")
    time: str | None = Field(None, description="The rows that are latest in this column are held out.")
    table: str | None = Field(None, description="This table's rows are the test rows.")

    @model_validator(mode="before")
    @classmethod
    def _parse_shorthand(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        strategy, _, name = value.partition(":")
        if value != "random" and not (name and strategy in cls.model_fields):
            raise ValueError("use random, group:COLUMN, time:COLUMN or table:TABLE")
        return {strategy: name} if name else {}

    @model_validator(mode="after")
    def _check_single_strategy(self) -> Self:
        if [self.group, self.time, self.table].count(None) < 2:
            raise ValueError("set at most one of group, time and table")
        return self

    def __str__(self) -> str:
        return "".join(f"{strategy}:{name}" for strategy, name in self if name is not None) or "random"


def split_rows(table: Table, split: Split, test_size: float, seed: int) -> tuple[IndexArray, IndexArray]:
    """Return the train and test row indices of `table`, for any `split` other than a separate test table."""
    if split.group is not None:
        train, test = split_groups(
            convert_table_to_numbers(table, [table.get_column(split.group)])[:, 0], test_size, seed
        )
    elif split.time is not None:
        if table.get_column(split.time).is_label:
            raise InputError(f"Time column {quote_value(split.time)} must hold dates or numbers.", code="invalid_split")
        train, test = split_by_time(table.parse_column(split.time).values, test_size)
    else:
        train, test = split_groups(np.arange(float(len(table))), test_size, seed)
    if not len(train) or not len(test):
        message = f"Split {quote_value(split)} with test size {test_size:g} leaves no training rows or no test rows."
        raise InputError(message, code="invalid_split")
    return train, test


def split_groups(groups: Float64Array, test_size: float, seed: int) -> tuple[IndexArray, IndexArray]:
    """Hold out the fraction `test_size` of `groups`. With one row per group, this equals `train_test_split`."""
    distinct_groups, group_indices = np.unique(groups, return_inverse=True)
    ranks = np.argsort(np.random.RandomState(seed).permutation(len(distinct_groups)))[group_indices]
    order = np.argsort(ranks, kind="stable")
    test_count = int((ranks < ceil(test_size * len(distinct_groups))).sum())
    return order[test_count:], order[:test_count]


def split_by_time(times: Float64Array, test_size: float) -> tuple[IndexArray, IndexArray]:
    """Hold out about the latest `test_size` of the rows. Equal `times` stay together, and NaN rows are for training."""
    sorted_times = np.sort(times[~np.isnan(times)])
    candidates = sorted_times[sorted_times > sorted_times.min(initial=np.inf)]
    cutoff = candidates[-min(len(candidates), ceil(test_size * len(sorted_times)))] if len(candidates) else np.inf
    return np.flatnonzero(~(times >= cutoff)), np.flatnonzero(times >= cutoff)


def sample_evenly(row_count: int, max_count: int) -> IndexArray:
    """Return up to `max_count` evenly spaced indices below `row_count`."""
    count = min(row_count, max_count)
    return np.arange(count) * row_count // max(1, count)
