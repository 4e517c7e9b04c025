"""Shapley values that split each adjustment over the columns in which the query and the source differ.

The payoff of a coalition of columns is the adjustment for a row that takes those columns from the query and all others
from the source. All hidden columns form a single player.
"""

from functools import lru_cache
from math import comb
from typing import NamedTuple

import numpy as np

from deltamodels._typing import BoolArray, Float64Array, IndexArray
from deltamodels.errors import LimitError
from deltamodels.prediction.adaptation import ROWS_PER_BLOCK, CaseAdapter, PredictionBatch
from deltamodels.preprocessing.schema import Schema

HIDDEN_PLAYER_NAME = "(hidden)"
MAX_EXACT_PLAYERS = 8  # Larger games use seeded permutations and their reverses instead of all coalitions.
MAX_PERMUTATIONS = 16
MAX_PERMUTATION_STEPS = 512  # Bounds permutations × players, so that larger games use fewer permutations.
MAX_CACHED_PLAYERS = 128  # A game of 2,000 players takes 72 MB.
CELLS_PER_BLOCK = 1 << 20
MAX_EVALUATED_CELLS = 32_000_000  # Bounds coalitions × features in one request.


class ShapleyGame(NamedTuple):
    """The coalitions to evaluate for a number of players. Both arrays have shape (coalition_count, player_count)."""

    coalitions: BoolArray  # The first coalition is empty and the last is full.
    coefficients: Float64Array  # `payoffs @ coefficients` gives the Shapley values.


class Contributions(NamedTuple):
    """The decomposition of the adjustment of each (query, source) pair, in row-major order."""

    names: list[str]  # The name of each player.
    offsets: Float64Array  # The payoff of the empty coalition, shape (pair_count,).
    values: Float64Array  # Shape (pair_count, player_count).
    differs: BoolArray  # Whether the query and the source differ, shape (pair_count, player_count).


def compute_contributions(adapter: CaseAdapter, parsed: Float64Array, batch: PredictionBatch) -> Contributions:
    """Decompose the adjustments in `batch`, which `adapter` predicted for the `parsed` queries."""
    names, feature_players = _assign_players(adapter.schema)
    positions, adjustments = batch.positions.ravel(), batch.adjustments.ravel()
    queries, sources = parsed.repeat(batch.positions.shape[1], 0), adapter.cases.parsed[positions]
    differs = (queries.view(np.int64) != sources.view(np.int64)) @ (feature_players[:, None] == np.arange(len(names)))
    player_counts = differs.sum(1)
    game_sizes = np.array([count_coalitions(player_count) for player_count in player_counts.tolist()], np.intp)
    check_evaluation_count(adapter.schema, int(game_sizes.sum()))
    contributions = Contributions(names, np.empty(len(positions)), np.zeros(differs.shape), differs)

    # Pairs with the same player count form a group with one game, and all groups of a block share one network call.
    order = np.argsort(player_counts, kind="stable")
    for block in np.split(order, np.flatnonzero(np.diff(game_sizes[order].cumsum() // ROWS_PER_BLOCK)) + 1):
        groups = [block[player_counts[block] == player_count] for player_count in np.unique(player_counts[block])]
        if not groups:
            continue
        pairs, full_coalitions = block.repeat(game_sizes[block]), game_sizes[block].cumsum() - 1
        # Known payoffs of the empty and full coalitions are assigned, so that rounding cannot change their difference.
        payoffs, is_unknown = np.zeros(len(pairs)), np.ones(len(pairs), bool)
        is_unknown[full_coalitions - game_sizes[block] + 1] = not adapter.fitted_method.method.exact_on_cases
        is_unknown[full_coalitions], payoffs[full_coalitions] = False, adjustments[block]
        coalitions = np.concatenate([_expand_coalitions(differs[group]) for group in groups])[is_unknown]
        pairs = pairs[is_unknown]
        unknown_indices, row_count = np.flatnonzero(is_unknown), max(1, CELLS_PER_BLOCK // parsed.shape[1])
        for start in range(0, len(pairs), row_count):
            rows = slice(start, start + row_count)
            mixed_rows = np.where(coalitions[rows].take(feature_players, 1), queries[pairs[rows]], sources[pairs[rows]])
            payoffs[unknown_indices[rows]] = _compute_payoffs(adapter, mixed_rows, positions[pairs[rows]])
        group_ends = np.cumsum([game_sizes[group].sum() for group in groups])
        for group, flat_payoffs in zip(groups, np.split(payoffs, group_ends[:-1]), strict=True):
            group_payoffs, game = flat_payoffs.reshape(len(group), -1), _get_game(int(player_counts[group[0]]))
            row_indices, players = differs[group].nonzero()
            contributions.offsets[group] = group_payoffs[:, 0]
            contributions.values[group[row_indices], players] = (group_payoffs @ game.coefficients).ravel()
    return contributions


def check_evaluation_count(schema: Schema, evaluation_count: int) -> None:
    """Raise LimitError if one request may not evaluate `evaluation_count` coalitions of the features of `schema`."""
    max_count = MAX_EVALUATED_CELLS // max(16, len(schema.features))
    if evaluation_count > max_count:
        cause = f'explain="features" needs at least {evaluation_count:,} evaluations; the limit is {max_count:,}'
        raise LimitError(f"{cause}. Send fewer queries or decrease nte.", code="explanation_too_large")


def _assign_players(schema: Schema) -> tuple[list[str], IndexArray]:
    """Return the player names, and the player index of each feature of `schema`."""
    columns = [feature.column for feature in schema.features]
    feature_names = [HIDDEN_PLAYER_NAME if column.role == "hidden" else column.name for column in columns]
    # The hidden player is last, so that its index reveals nothing about the names of the hidden columns.
    names = sorted(dict.fromkeys(feature_names), key=lambda name: name == HIDDEN_PLAYER_NAME)
    indices_by_name = {name: index for index, name in enumerate(names)}
    return names, np.array([indices_by_name[name] for name in feature_names])


def _expand_coalitions(differs: BoolArray) -> BoolArray:
    """Return the players in each coalition of each pair, shape (pair_count × coalition_count, player_count)."""
    coalitions = _get_game(int(differs[0].sum())).coalitions
    mask = np.zeros((*differs.shape, len(coalitions)), bool)
    mask[differs] = np.tile(coalitions.T, (len(differs), 1))
    return mask.transpose(0, 2, 1).reshape(-1, differs.shape[1])


def _compute_payoffs(adapter: CaseAdapter, mixed_rows: Float64Array, positions: IndexArray) -> Float64Array:
    states = adapter.fitted_method.method.compute_representation(
        adapter.fitted_method.network, adapter.schema, mixed_rows
    ).states
    return adapter.compute_adjustments(states, positions[:, None], adapter.cases.values[positions[:, None]])[:, 0]


def count_coalitions(player_count: int) -> int:
    """Return the number of evaluations for a query and a source that differ in `player_count` players."""
    if player_count <= MAX_EXACT_PLAYERS:
        return int(2**player_count)
    return 2 + 2 * _count_permutations(player_count) * (player_count - 1)


def _count_permutations(player_count: int) -> int:
    return max(1, min(MAX_PERMUTATIONS, MAX_PERMUTATION_STEPS // player_count))


def _get_game(player_count: int) -> ShapleyGame:
    return _build_cached_game(player_count) if player_count <= MAX_CACHED_PLAYERS else _build_game(player_count)


@lru_cache(maxsize=64)
def _build_cached_game(player_count: int) -> ShapleyGame:
    return _build_game(player_count)


def _build_game(player_count: int) -> ShapleyGame:
    if player_count <= MAX_EXACT_PLAYERS:
        coalitions = (np.arange(2**player_count)[:, None] >> np.arange(player_count)) % 2 == 1
        weights = np.array([1 / (player_count * comb(player_count - 1, size)) for size in range(player_count)] + [0])
        other_counts = coalitions.sum(1, keepdims=True) - coalitions
        return ShapleyGame(coalitions, np.where(coalitions, weights[other_counts], -weights[other_counts]))

    rng = np.random.default_rng(player_count)
    ranks = np.array([rng.permutation(player_count) for _ in range(_count_permutations(player_count))])
    ranks = np.concatenate([ranks, player_count - 1 - ranks])[:, None]  # (permutation_count, 1, player_count)
    sizes = np.arange(player_count + 1)[:, None]  # The coalition size at each step, shape (step_count, 1).
    signs = (ranks == sizes - 1).astype(np.int8) - (ranks == sizes)  # (permutations, steps, players)
    coefficients = np.vstack([signs[0, 0], signs[:, 1:-1].reshape(-1, player_count), signs[0, -1]]) / len(ranks)
    coefficients[[0, -1]] = (signs[:, [0, -1]] / len(ranks)).sum(0)  # All permutations share these two coalitions.
    partial_coalitions = (ranks < sizes)[:, 1:-1].reshape(-1, player_count)
    return ShapleyGame(
        np.vstack([np.zeros(player_count, bool), partial_coalitions, np.ones(player_count, bool)]),
        coefficients,
    )
