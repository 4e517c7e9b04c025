"""Validation of option models, from mappings, JSON, command-line flags and query parameters."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, get_origin

from pydantic import BaseModel, ValidationError

from deltamodels.errors import DeltaModelsError, InputError, format_suggestion, quote_value

FLAG_NAMES = {"methods": "method", "column_kind": "kind"}
"""The flag of each field whose flag differs from its name."""


def validate_options[Options: BaseModel](model: type[Options], values: Mapping[str, Any] | bytes) -> Options:
    """Validate `values`, a mapping or its JSON, against `model`. Raise InputError for the first invalid field."""
    try:
        return model.model_validate_json(values) if isinstance(values, bytes) else model.model_validate(values)
    except ValidationError as error:
        raise convert_validation_error(error.errors()[0], model.model_fields) from None


def convert_validation_error(details: Mapping[str, Any], field_names: Collection[str] = ()) -> DeltaModelsError:
    """Convert pydantic's error `details` to an exception. `field_names` are suggested for an unknown field."""
    if isinstance(cause := details.get("ctx", {}).get("error"), DeltaModelsError):
        return cause
    field = ".".join(map(str, details["loc"]))
    if details["type"] == "extra_forbidden":
        suggestion = format_suggestion(field, field_names if len(details["loc"]) == 1 else ())
        return InputError(f"Unknown field {quote_value(field)}{suggestion}", code="unknown_field")
    if details["type"] == "missing":
        return InputError(f"{quote_value(field)} is required.", code="missing_field")
    message = details["msg"].removeprefix("Value error, ").rstrip(".")
    if details["type"] != "value_error":  # Use JSON's type names instead of Python's.
        message = re.sub(r"dictionary( or instance of \w+)?", "object", re.sub("[Tt]uple", "list", message))
    if field:
        value = f" is {quote_value(details['input'])}" if isinstance(details["input"], str | int | float) else ""
        message = f"{quote_value(field)}{value}: {message[:1].lower()}{message[1:]}"
    return InputError(f"{message}.", code="invalid_field")


def parse_flag_values[Options: BaseModel](model: type[Options], flags: Mapping[str, Any]) -> Options:
    """Build `model` from the `flags` that are set and are its fields. A dict field takes `COLUMN=VALUE` strings."""
    values = {name: flags[name] for name in model.model_fields if flags.get(name) not in (None, ())}
    for name in values:
        if get_origin(model.model_fields[name].annotation) is dict:
            values[name] = dict(split_assignment(text, str.rpartition) for text in values[name])
    return validate_options(model, values)


def split_assignment(text: str, split: Callable[[str, str], tuple[str, str, str]] = str.partition) -> tuple[str, str]:
    """Split `NAME=VALUE`. `split` selects the first or last equals sign, since either side may contain one."""
    name, separator, value = split(text, "=")
    if not separator:
        raise InputError(f"{quote_value(text)} must have the form NAME=VALUE.", code="invalid_option")
    return name, value
