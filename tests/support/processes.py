"""Runs the CLI and the server as real processes."""

import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx

COMMAND = [sys.executable, "-m", "deltamodels"]


def run_cli(*arguments, check=True, **process_options):
    result = subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, check=False, **process_options
    )
    assert not check or result.returncode == 0, result.stderr
    return result


@dataclass
class Server:
    process: subprocess.Popen
    url: str
    client: httpx.Client
    home: Path
    log: Path


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def start_listener(command, port, home=None, env=None):
    """Run `command`, wait until it responds on `port`, and terminate it on exit."""
    url = f"http://127.0.0.1:{port}"
    with (
        TemporaryDirectory() as directory,
        (log := Path(directory, "server.log")).open("wb") as output,
        subprocess.Popen(
            list(map(str, command)), stdout=output, stderr=output, env=os.environ | (env or {})
        ) as process,
        httpx.Client(base_url=url, timeout=120, trust_env=False) as client,
    ):
        try:
            _wait_until_ready(client, process, log)
            yield Server(process, url, client, home, log)
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(30)
            process.kill()


def start_server(home, *arguments, env=None):
    """Run `deltamodels serve` for `home` on a free port."""
    port = find_free_port()
    return start_listener([*COMMAND, "serve", "--home", home, "--port", port, *arguments], port, Path(home), env)


def _wait_until_ready(client, process, log):
    deadline = time.monotonic() + 120
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            client.get("/health/ready")
            return
        time.sleep(0.05)
    raise AssertionError(f"The server did not start:\n{log.read_text()}")
