"""A batched solver for the linear SVM at every C of a grid.

Tuning solves one small problem per class and C. As a batch, these problems share a few matrix products. The objective
is that of `LinearSVC`: |w|² / 2 + C Σ max(0, 1 − y w·x)², one-vs-rest, with the intercept in w.
"""

from collections.abc import Sequence

import numpy as np

from deltamodels._typing import Float64Array

MAX_WIDTH = 100
MAX_ARRAY_SIZE = 10_000_000
MAX_NEWTON_STEPS = 200
MAX_BACKTRACKING_STEPS = 40

# The weights, shape (problem_count, width), and their slacks 1 − y w·x, shape (problem_count, row_count).
Iterate = tuple[Float64Array, Float64Array]


def is_small_enough(X: Float64Array, problem_count: int) -> bool:
    """Return whether to batch `problem_count` problems on `X`. For larger sizes, liblinear needs far less memory."""
    row_count, width = len(X), int(X.shape[1])
    array_size = max(row_count * width**2, row_count * problem_count, problem_count * width**2)
    return width <= MAX_WIDTH and array_size <= MAX_ARRAY_SIZE


def predict_grid(X: Float64Array, y: Float64Array, grid: Sequence[float], queries: Float64Array) -> Float64Array:
    """Fit `X` and `y` at each C in `grid`, and return the classes of `queries`, shape (len(grid), query_count)."""
    classes = np.unique(y)
    signs = np.where(y == (classes[1:] if len(classes) == 2 else classes)[:, None], 1.0, -1.0)
    penalties = np.repeat(0.5 / np.array(grid), len(signs))
    weights = _solve_problems(_add_intercept(X), np.tile(signs, (len(grid), 1)), penalties)
    scores = (weights @ _add_intercept(queries).T).reshape(len(grid), len(signs), -1)
    return np.asarray(classes[(scores[:, 0] > 0).astype(np.intp) if len(classes) == 2 else scores.argmax(1)])


def _solve_problems(X: Float64Array, signs: Float64Array, penalties: Float64Array) -> Float64Array:
    """Return the w that minimizes penalty × |w|² + Σ max(0, 1 − sign × w·x)², shape (problem_count, width).

    This is Newton's method. For a fixed active set (the rows inside the margin) the problem is a ridge regression,
    whose solution is exact if it has the same active set.
    """
    width = X.shape[1]
    outer_products = (X[:, :, None] * X[:, None]).reshape(len(X), -1)
    solutions, unsolved_indices = np.zeros((len(signs), width)), np.arange(len(signs))
    weights, slacks = solutions.copy(), np.ones_like(signs)
    for _ in range(MAX_NEWTON_STEPS):
        is_active = slacks > 0
        hessians = (is_active @ outer_products).reshape(-1, width, width) + penalties[:, None, None] * np.eye(width)
        ridge_weights = np.linalg.solve(hessians, ((is_active * signs) @ X)[:, :, None])[:, :, 0]
        ridge_slacks = 1 - signs * (ridge_weights @ X.T)
        solutions[unsolved_indices] = ridge_weights
        is_unsolved = ((ridge_slacks > 0) != is_active).any(1)
        if not is_unsolved.any():
            break
        unsolved_indices, signs, penalties = unsolved_indices[is_unsolved], signs[is_unsolved], penalties[is_unsolved]
        start = weights[is_unsolved], slacks[is_unsolved]
        weights, slacks = _backtrack_steps(penalties, start, (ridge_weights[is_unsolved], ridge_slacks[is_unsolved]))
    return solutions


def _backtrack_steps(penalties: Float64Array, start: Iterate, end: Iterate) -> Iterate:
    """Halve each step from `start` to `end` until it does not increase the objective. Full steps can cycle."""
    (start_weights, start_slacks), (weights, slacks) = start, end
    start_objectives, indices = _compute_objectives(penalties, *start), np.arange(len(penalties))
    for _ in range(MAX_BACKTRACKING_STEPS):
        objectives = _compute_objectives(penalties[indices], weights[indices], slacks[indices])
        indices = indices[objectives > start_objectives[indices]]
        if not len(indices):
            break
        weights[indices] = (weights[indices] + start_weights[indices]) / 2
        slacks[indices] = (slacks[indices] + start_slacks[indices]) / 2
    return weights, slacks


def _compute_objectives(penalties: Float64Array, weights: Float64Array, slacks: Float64Array) -> Float64Array:
    return np.asarray(penalties * np.vecdot(weights, weights) + np.vecdot(np.maximum(slacks, 0), slacks))


def _add_intercept(X: Float64Array) -> Float64Array:
    return np.column_stack([X, np.ones(len(X))])
