"""The bounds of the held-out histogram. They are round numbers, so that they do not reveal the value of a case."""

from collections import Counter
from math import ceil, floor, log10

from deltamodels.storage.manifest import Scatter

MARGIN = 0.04  # Added at both ends, as a fraction of the range.


def compute_scatter_bounds(low: float, high: float) -> tuple[float, float]:
    """Return the bounds of a histogram of values from `low` to `high`."""
    margin = MARGIN * max(high - low, 1e-9 * abs(low)) if low < high else MARGIN * (abs(low) or 1)
    return _round_outward(low - margin, high + margin)


def _round_outward(low: float, high: float) -> tuple[float, float]:
    """Round to two significant digits of the range. Rounding the result again does not change it."""
    while True:
        exponent = floor(log10(high - low) + 1e-3) - 1
        first, last = floor(low / 10.0**exponent + 1e-3), ceil(high / 10.0**exponent - 1e-3)
        bounds = float(f"{first}e{exponent}"), float(f"{last}e{exponent}")
        if last - first < 100 or bounds == (low, high):
            return bounds
        low, high = bounds


def clip_scatter(scatter: Scatter | None, low: float, high: float) -> Scatter | None:
    """Return `scatter` without the rows whose value is outside `low` to `high`, or None if no row remains."""
    if scatter is None or low > high:
        return None
    lower_limit, upper_limit = compute_scatter_bounds(low, high)
    if max(scatter.low, lower_limit) >= min(scatter.high, upper_limit):
        return None
    new_low, new_high = _round_outward(max(scatter.low, lower_limit), min(scatter.high, upper_limit))
    if (new_low, new_high) == (scatter.low, scatter.high):
        return scatter
    width, new_width = (scatter.high - scatter.low) / scatter.bins, (new_high - new_low) / scatter.bins
    centers = [scatter.low + (index + 0.5) * width for index in range(scatter.bins)]
    new_bins = [min(max(int((center - new_low) / new_width), 0), scatter.bins - 1) for center in centers]
    counts = {}
    for method, cells in scatter.counts.items():
        row_counts = Counter[tuple[int, int]]()
        for actual, predicted, row_count in cells:
            if low - width / 2 <= centers[actual] <= high + width / 2:
                row_counts[new_bins[actual], new_bins[predicted]] += row_count
        counts[method] = [(*cell, row_count) for cell, row_count in sorted(row_counts.items())]
    return Scatter(low=new_low, high=new_high, bins=scatter.bins, counts=counts) if any(counts.values()) else None
