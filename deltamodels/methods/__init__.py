"""The inputs, training target and source weights of each method. `deltamodels.training` builds the networks."""

from deltamodels.errors import InputError, quote_value
from deltamodels.methods.base import Method
from deltamodels.methods.difference import Base, Difference, DifferenceContext
from deltamodels.methods.twin import Twin

# The default method of a version is the last of these that it contains.
METHODS: dict[str, Method] = {method.name: method for method in (Base(), Difference(), DifferenceContext(), Twin())}
KNN = Method()  # The baseline that every method is compared with.


def get_method(name: str) -> Method:
    """Return the method called `name`, or raise InputError."""
    if name in METHODS:
        return METHODS[name]
    raise InputError(f"Unknown method {quote_value(name)}; choose from {', '.join(METHODS)}.", code="unknown_method")
