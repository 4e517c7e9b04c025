"""A robust additive regression, which gives the order of magnitude that a row's features imply without any network."""

from collections.abc import Iterator, Sequence
from math import ceil
from typing import NamedTuple

import numpy as np

from deltamodels._typing import Float64Array, IndexArray

SWEEP_COUNT = 6
MAX_BINS, ROWS_PER_BIN = 16, 20
MIN_COLUMNS, MAX_COLUMNS, ROWS_PER_COLUMN = 3, 40, 10
SHRINKAGE_ROWS = 4  # Each update is shrunk toward 0 with the weight of this many rows, so one row cannot fit itself.
HUBER_THRESHOLD = 0.7
TAIL_FRACTION = 0.01
MAX_LOGARITHM = 700  # exp() of a fitted value must fit float64.


class AdditiveFit(NamedTuple):
    """Fitted values, shape (row_count,). They differ only for rows in the outer TAIL_FRACTION of a numeric column."""

    extrapolated: Float64Array
    clipped: Float64Array  # With every trend constant in the tails.


def fit_additive_model(parsed: Float64Array, is_label: Sequence[bool], targets: Float64Array) -> AdditiveFit:
    """Backfit `targets` (row_count,) by reweighted least squares: steps and trends in each column of `parsed`."""
    columns = _select_columns(parsed, is_label, targets)
    trends = [trend for column in columns if not is_label[column] for trend in _iter_trends(parsed[:, column])]
    bins_by_column = [assign_bins(parsed[:, column], is_label[column]) for column in columns]
    slopes = np.zeros(len(trends))
    residuals = targets - np.median(targets)

    def compute_weights() -> Float64Array:
        return HUBER_THRESHOLD / np.maximum(abs(residuals), HUBER_THRESHOLD)

    for sweep in range(2 * SWEEP_COUNT):
        for index, trend in enumerate(trends):
            weighted_trend = compute_weights() * trend
            step = (weighted_trend @ residuals) / (weighted_trend @ trend + SHRINKAGE_ROWS)
            slopes[index] += step
            residuals -= step * trend
        if sweep < SWEEP_COUNT:  # The trends are fitted first, since only they extrapolate.
            residuals -= np.median(residuals)
            continue
        for bins in bins_by_column:
            weights = compute_weights() ** 2  # The influence of a residual falls to 0, since a bin may have few rows.
            residuals -= (np.bincount(bins, weights * residuals) / (np.bincount(bins, weights) + SHRINKAGE_ROWS))[bins]
    extrapolated, clipped = targets - residuals, targets - residuals
    tail_count = ceil(TAIL_FRACTION * len(targets))
    for slope, trend in zip(slopes, trends, strict=True):
        low, high = np.sort(trend)[[tail_count, -1 - tail_count]]
        clipped += slope * (trend.clip(low, high) - trend)
    return AdditiveFit(extrapolated.clip(-MAX_LOGARITHM, MAX_LOGARITHM), clipped.clip(-MAX_LOGARITHM, MAX_LOGARITHM))


def _select_columns(parsed: Float64Array, is_label: Sequence[bool], targets: Float64Array) -> list[int]:
    """Return the columns whose bins best separate the ranks of `targets`. With too many, the model fits any row."""
    max_count = min(MAX_COLUMNS, max(MIN_COLUMNS, len(targets) // ROWS_PER_COLUMN))
    if parsed.shape[1] <= max_count:
        return list(range(parsed.shape[1]))
    ranks, scores = np.sort(targets).searchsorted(targets).astype(float), []
    ranks = (ranks - ranks.mean()) / (ranks.std() or 1)
    for bins in map(assign_bins, parsed.T, is_label, strict=True):
        counts = np.bincount(bins)
        statistic, bin_count = np.sum(np.bincount(bins, ranks) ** 2 / np.maximum(counts, 1)), np.count_nonzero(counts)
        scores.append((statistic - bin_count + 1) / bin_count**0.5)  # A standardized chi-squared statistic.
    return sorted(np.argsort(scores, kind="stable")[-max_count:].tolist())


def assign_bins(cells: Float64Array, is_label: bool) -> IndexArray:
    """Return the bin of each of `cells`: its category, or else its quantile interval, quantile or missingness."""
    if is_label:
        return np.unique(cells, return_inverse=True)[1]
    bin_count = min(MAX_BINS, 2 + len(cells) // ROWS_PER_BIN)
    edges = np.sort(cells)[np.arange(1, bin_count) * len(cells) // bin_count]
    return np.where(np.isnan(cells), 2 * bin_count, edges.searchsorted(cells) + edges.searchsorted(cells, "right"))


def _iter_trends(cells: Float64Array) -> Iterator[Float64Array]:
    """Yield the standardized logarithm of the magnitudes of `cells`, and `cells` themselves if one is negative."""
    magnitudes = abs(cells)
    if not len(positive := magnitudes[magnitudes > 0]):
        return
    logarithms = np.log(np.maximum(magnitudes, np.quantile(positive, TAIL_FRACTION, method="lower")))
    for trend in (logarithms, cells / positive.max()) if (cells < 0).any() else (logarithms,):
        if (std := np.nanstd(trend)) > 1e-12:
            yield np.nan_to_num((trend - np.nanmean(trend)) / std)
