"""Server settings. Each field is read from the environment variable DELTAMODELS_<FIELD>."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, PositiveFloat, PositiveInt

from deltamodels.errors import InputError, quote_value
from deltamodels.jobs.settings import JobSettings
from deltamodels.registry.model_cache import MAX_LOADED_MODELS

ORIGIN_PATTERN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[a-z0-9_.:\[\]-]+")


def _normalize_origins(text: str) -> str:
    """Return the origins in `text` as a browser sends them, separated by spaces."""
    origins = [origin.removesuffix("/") for origin in text.lower().replace(",", " ").split()]
    for origin in origins:
        if not ORIGIN_PATTERN.fullmatch(origin):
            message = f"--cors-origin {quote_value(origin)} is not an origin such as https://shop.example."
            raise InputError(message, code="invalid_setting")
    return " ".join(re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin) for origin in origins)


class Settings(JobSettings):
    """Limits and logging options. Every limit applies per worker process."""

    max_body_bytes: PositiveInt = 32 << 20
    max_requests: PositiveInt = 1024
    max_held_bytes: PositiveInt = 128 << 20
    """The byte budget shared by all large request bodies, large responses and uploads in progress."""
    max_uploads: PositiveInt = 16
    """An upload reserves `max_held_bytes / max_uploads` bytes of the budget."""
    max_waiting: PositiveInt = 64
    """The maximum number of prediction requests that wait for one thread limiter."""
    max_loaded_models: PositiveInt = MAX_LOADED_MODELS
    stall_seconds: PositiveFloat = 60
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    log_format: Literal["json", "text"] | None = None
    cors_origin: Annotated[str, AfterValidator(_normalize_origins)] = ""
    default_model: str | None = None
