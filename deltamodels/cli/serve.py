"""The `deltamodels serve` command."""

import os
import re
from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

import click

from deltamodels.cli.options import home_option
from deltamodels.errors import InputError, quote_value
from deltamodels.storage.api_keys import ADMIN_KEY_VARIABLE, Keyring, is_loopback
from deltamodels.storage.filesystem import HOME_VARIABLE, Home

DEFAULT_GRACE_SECONDS = 20
DEFAULT_KEEP_ALIVE_SECONDS = 75  # Longer than a proxy's idle timeout, so that it never reuses a closing connection.
CORS_ORIGIN_VARIABLE = "DELTAMODELS_CORS_ORIGIN"
ROOT_PATH_PATTERN = re.compile(r"(/(?!\.+(/|$))[\w.~@:-]+)*", re.ASCII)


def _create_option(
    name: str, default: object, help_text: str, value_type: Any = None, *, multiple: bool = False
) -> Callable[[Any], Any]:
    """Return the option `--name`, which can also be set by the environment variable DELTAMODELS_<NAME>."""
    envvar = f"DELTAMODELS_{name.upper().replace('-', '_')}"
    return click.option(
        f"--{name}",
        default=default,
        help=help_text,
        type=value_type,
        multiple=multiple,
        envvar=envvar,
        show_default=True,
        show_envvar=True,
    )


port_option = _create_option("port", 8000, "The port to listen on.", click.IntRange(0, 65535))
scheduler_option = _create_option("scheduler", None, "A Dask scheduler for studies, such as tls://10.0.0.5:8786.")


@click.command()
@_create_option("host", "127.0.0.1", "The address to listen on. A non-loopback address requires an API key.")
@port_option
@_create_option("workers", 1, "The number of server processes.", click.IntRange(1, 256))
@_create_option("root-path", "", "The path prefix that a proxy removes, such as /prices. Requires an API key.")
@_create_option("cors-origin", (), "An origin whose pages may call the API. Requires an API key.", multiple=True)
@_create_option(
    "keep-alive-seconds", DEFAULT_KEEP_ALIVE_SECONDS, "How long an idle connection stays open.", click.IntRange(1)
)
@_create_option("linger-seconds", 0, "How long new requests are accepted after SIGTERM.", click.IntRange(0))
@_create_option("grace-seconds", DEFAULT_GRACE_SECONDS, "How long active requests may then take.", click.IntRange(0))
@scheduler_option
@home_option
def serve(home: Home, scheduler: str | None, cors_origin: tuple[str, ...], **options: Any) -> None:
    """Serve the stored models over HTTP."""
    os.environ["DELTAMODELS_SCHEDULER"] = scheduler or ""
    os.environ[CORS_ORIGIN_VARIABLE] = " ".join(cors_origin)
    run_server(home, **options)


def run_server(
    home: Home,
    host: str,
    port: int,
    workers: int,
    *,
    root_path: str = "",
    keep_alive_seconds: int = DEFAULT_KEEP_ALIVE_SECONDS,
    linger_seconds: int = 0,
    grace_seconds: int = DEFAULT_GRACE_SECONDS,
) -> None:
    """Serve `home` on `host` and `port` with `workers` processes. Each parameter is a flag of the command."""
    if not ROOT_PATH_PATTERN.fullmatch(root_path.removesuffix("/")):
        raise InputError(f"--root-path {quote_value(root_path)} is not a path such as /prices.", code="invalid_setting")
    exposing_flags = {
        f"--host {quote_value(host)}": not is_loopback(host),
        "--root-path": root_path,
        "--cors-origin": os.environ.get(CORS_ORIGIN_VARIABLE),
    }
    active_keys = Keyring(home).get_active_keys()
    for flag, is_set in exposing_flags.items():
        if is_set and not active_keys:
            raise InputError(
                f"{flag} admits callers from other machines or sites, so it requires an API key. "
                f"Run `deltamodels keys create NAME`, or set {ADMIN_KEY_VARIABLE}.",
                code="api_key_required",
            )
    os.environ[HOME_VARIABLE] = str(home.root)
    # Resolved by name, because the CLI layer must not import the HTTP layer.
    run_uvicorn = resolve_name("deltamodels_api.server:run_uvicorn")
    run_uvicorn(host, port, workers, root_path.removesuffix("/"), keep_alive_seconds, linger_seconds, grace_seconds)
