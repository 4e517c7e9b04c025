"""Settings for job execution, and validation of the Dask scheduler's address and TLS files."""

import os
import re
import ssl
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, PositiveInt, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from deltamodels.errors import InputError, quote_value
from deltamodels.options import convert_validation_error
from deltamodels.storage.api_keys import is_loopback

_TLS_PREFIX = "DASK_DISTRIBUTED__COMM__TLS__"
_TLS_VARIABLES = {
    "ca_file": f"{_TLS_PREFIX}CA_FILE",
    "cert": f"{_TLS_PREFIX}CLIENT__CERT",
    "key": f"{_TLS_PREFIX}CLIENT__KEY",
}


def is_secure_address(address: str) -> bool:
    """Return whether `address` uses TLS or the loopback interface."""
    url = urlsplit(address)
    return url.scheme == "tls" or is_loopback(url.hostname or "")


def validate_scheduler_address(address: str) -> str:
    """Return `address` if it is valid and secure. Dask unpickles its messages, so any peer can execute code."""
    subject = f"The scheduler address {quote_value(address)}"
    try:
        url = urlsplit(address)
        is_valid = url.hostname and url.port and re.fullmatch(r"(tcp|tls)://[\w.:\[\]-]+", address)
    except ValueError:
        is_valid = None
    if not is_valid:
        raise InputError(f"{subject} must have the form tls://10.0.0.5:8786.", code="invalid_url")
    if not is_secure_address(address):
        raise InputError(
            f"{subject} is not a loopback address, so tcp:// would expose the tables and allow remote code execution. "
            "Start the cluster with mutual TLS and use a tls:// address.",
            code="tls_required",
        )
    if url.scheme == "tls":
        _check_tls_files()
    return address


def _check_tls_files() -> None:
    from distributed import Security

    security = Security()
    tls_config = security.get_tls_config_for_role("client")
    for field, variable in _TLS_VARIABLES.items():
        # Dask accepts PEM text as well as a path, so the value must never appear in a message.
        value = tls_config[field]
        if value and "\n" not in value and not os.access(value, os.R_OK):
            raise InputError(f"{variable} names a file that is missing or unreadable.", code="tls_file_unreadable")
    remedy = f"Set {', '.join(_TLS_VARIABLES.values())}, or their equivalents in Dask's configuration file."
    try:
        ssl_context = security.get_connection_args("client")["ssl_context"]
    except OSError as error:
        cause = "expected PEM files and a matching key" if isinstance(error, ssl.SSLError) else error.strerror
        raise InputError(f"The TLS files are invalid: {cause}. {remedy}", code="invalid_tls_configuration") from None
    if ssl_context is None:
        raise InputError(f"A tls:// scheduler requires a client certificate. {remedy}", code="tls_certificate_required")


class JobSettings(BaseSettings):
    """Job settings of a server. Each field's environment variable is DELTAMODELS_ plus its name in uppercase."""

    model_config = SettingsConfigDict(
        frozen=True,
        alias_generator=lambda name: f"DELTAMODELS_{name.upper()}",
        case_sensitive=True,
        env_ignore_empty=True,
    )

    job_workers: PositiveInt | None = None
    job_priority: Literal["low", "normal"] = "low"
    scheduler: Annotated[str, AfterValidator(validate_scheduler_address)] | None = None

    @classmethod
    def from_environment(cls) -> Self:
        """Read the settings from the environment. Raise InputError for an invalid variable."""
        try:
            return cls()
        except ValidationError as error:
            raise convert_validation_error(error.errors()[0]) from None
