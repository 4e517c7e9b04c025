"""Start uvicorn. This module does not import the app, so a supervisor process loads no numerical library."""

import uvicorn

from deltamodels_api.logging_config import configure_logging
from deltamodels_api.metrics_directory import create_configured_directory
from deltamodels_api.settings import Settings

MAX_CONNECTION_AGE_SECONDS = 2
"""With several workers, one accepts most of a burst of connections. A reconnection goes to the least busy one."""


def run_uvicorn(
    host: str, port: int, workers: int, root_path: str, keep_alive_seconds: int, linger_seconds: int, grace_seconds: int
) -> None:
    """Serve on `host` and `port` with `workers` processes. Each parameter is a flag of `deltamodels serve`."""
    # Workers do this too. Here it reports an invalid setting once, and formats the supervisor's log like theirs.
    configure_logging(Settings.from_environment())
    create_configured_directory()
    uvicorn.run(
        "deltamodels_api.app:create_app",
        factory=True,
        host=host,
        port=port,
        workers=workers,
        root_path=root_path,
        http="deltamodels_api.connections:HttpConnection",
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        limit_connection_max_age=MAX_CONNECTION_AGE_SECONDS if workers > 1 else None,
        timeout_keep_alive=keep_alive_seconds,
        timeout_worker_healthcheck=60,  # A worker on a loaded machine can be slow to respond.
        timeout_lame_duck=linger_seconds,
        timeout_graceful_shutdown=grace_seconds,
    )
