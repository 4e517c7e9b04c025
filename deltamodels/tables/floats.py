"""Conversion of float16 and float32 values to the float64 of their shortest decimal, which is what a user typed.

A plain cast would turn the float32 1.8 into 1.7999999523, which equals no number in a query, filter or CSV file.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_BLOCK_SIZE = 1 << 15  # Temporary arrays of this length stay in the CPU cache.
_POWERS_OF_TEN = np.array([float(10**exponent) for exponent in range(23)])  # Those that float64 holds exactly.


def is_narrow_float(values: Any) -> bool:
    """Return whether `values` has the NumPy dtype float16 or float32."""
    dtype = getattr(values, "dtype", None)
    return isinstance(dtype, np.dtype) and dtype.kind == "f" and dtype.itemsize < 8


def widen_floats(values: Any) -> Any:
    """Widen the narrow floats in `values`: a scalar, an array, a Series or nested lists. Other values are unchanged."""
    if isinstance(values, list | tuple):
        return list(map(widen_floats, values))
    if not hasattr(values, "__array__"):
        return values
    array = np.asarray(values)
    if array.dtype == object and any(issubclass(cls, np.floating) for cls in set(map(type, array.flat))):
        with np.errstate(invalid="ignore"):  # Formatting a NaN sets this flag.
            return np.frompyfunc(widen_floats, 1, 1)(array)
    if not is_narrow_float(array):
        return values
    if not array.ndim:
        return float(str(array))
    narrow, wide = array.ravel(), np.empty(array.size)
    for start in range(0, array.size, _BLOCK_SIZE):
        wide[start : start + _BLOCK_SIZE] = _widen_block(narrow[start : start + _BLOCK_SIZE])
    return wide.reshape(array.shape)


@np.errstate(all="ignore")
def _widen_block(narrow: NDArray[Any]) -> NDArray[np.float64]:
    """Return `narrow.astype(str).astype(float)`, by rounding to more digits until each value survives a round trip."""
    wide, info = narrow.astype(np.float64), np.finfo(narrow.dtype)
    indices = np.flatnonzero(np.isfinite(wide) & ((wide != np.rint(wide)) | (np.abs(wide) > 2 ** (info.nmant + 1))))
    magnitudes = np.abs(wide[indices])
    # Rounding needs an exact power of ten and a symmetric rounding interval, which a power of two does not have.
    is_asymmetric = (np.frexp(magnitudes)[0] == 0.5) & ((magnitudes < 2**-4) | (magnitudes > 1))
    needs_text = (magnitudes < max(1e-13, float(info.smallest_normal))) | (magnitudes > 1e22) | is_asymmetric
    distinct, inverse = np.unique(narrow[indices[needs_text]], return_inverse=True)
    wide[indices[needs_text]] = distinct.astype(str).astype(np.float64)[inverse]
    indices = indices[~needs_text]
    decimals = info.precision - 1 - np.floor(np.log10(magnitudes[~needs_text])).astype(np.intp)
    while len(indices):
        multipliers, divisors = _POWERS_OF_TEN[np.maximum(decimals, 0)], _POWERS_OF_TEN[np.maximum(-decimals, 0)]
        rounded = np.rint(wide[indices] * multipliers / divisors) * divisors / multipliers
        is_exact = rounded.astype(narrow.dtype) == narrow[indices]
        wide[indices[is_exact]] = rounded[is_exact]
        indices, decimals = indices[~is_exact], decimals[~is_exact] + 1
    return wide
