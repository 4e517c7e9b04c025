"""Assertions on error codes."""

import pytest

from deltamodels.errors import DeltaModelsError


def raises_code(code, exception_type=DeltaModelsError):
    """Return a `pytest.raises` context that also requires the exception's `code` to equal `code`."""
    return pytest.raises(exception_type, check=lambda error: error.code == code)
