"""Runs the real nginx on loopback."""

import grp
import os
import pwd
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

from tests.support.prerequisites import find_program
from tests.support.processes import find_free_port
from tests.support.waiting import wait_until

SHIPPED_CONFIGURATION = Path(__file__).parents[2] / "deploy/nginx.conf"


@contextmanager
def start_nginx(directory, port, configuration):
    """Run nginx in `directory` until exit. `configuration` is the content of its `http` block, and opens `port`."""
    user = f"user {pwd.getpwuid(0).pw_name} {grp.getgrgid(0).gr_name};" if os.geteuid() == 0 else ""
    paths = "".join(f"{name}_temp_path temp;" for name in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    path = directory / "nginx.conf"
    path.write_text(f"daemon off; pid pid; {user} events {{}} http {{ access_log off; {paths}\n{configuration}\n}}")

    def is_listening():
        assert process.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([find_program("nginx"), "-p", directory, "-e", "stderr", "-c", path]) as process:
        try:
            wait_until(is_listening)
            yield
        finally:
            process.terminate()


@contextmanager
def start_shipped_proxy(directory, server):
    """Run deploy/nginx.conf in front of `server`, with a self-signed certificate. Yield the public URL."""
    port = find_free_port()
    options = "-x509 -newkey rsa:2048 -nodes -subj /CN=localhost -keyout privkey.pem -out fullchain.pem"
    subprocess.run([find_program("openssl"), "req", *options.split()], cwd=directory, check=True, capture_output=True)
    configuration = (
        SHIPPED_CONFIGURATION.read_text()
        .replace("127.0.0.1:8000", server.url.removeprefix("http://"))
        .replace("listen 443", f"listen 127.0.0.1:{port}")
        .replace("/etc/ssl/deltamodels", str(directory))
    )
    with start_nginx(directory, port, configuration):
        yield f"https://127.0.0.1:{port}/deltamodels"
