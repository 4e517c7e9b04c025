"""Fixtures for learning-curve studies."""

import numpy as np
import pandas as pd
import pytest
from threadpoolctl import threadpool_limits


@pytest.fixture(autouse=True)
def single_thread():
    with threadpool_limits(1):
        yield


@pytest.fixture
def frame():
    """200 rows: features `p`, `q` and `r` on different scales, a linear target `y`, and its tercile as `grade`."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((200, 3))
    y = X @ [1.0, -0.7, 0.3] + 0.4 * rng.standard_normal(200)
    grade = np.array(["a", "b", "c"])[np.digitize(y, np.quantile(y, [1 / 3, 2 / 3]))]
    return pd.DataFrame(X * [1, 10, 100], columns=["p", "q", "r"]).assign(y=y, grade=grade)
