"""A Dask scheduler and workers as real processes on the loopback interface."""

import os
import re
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

from tests.support.processes import find_free_port
from tests.support.waiting import wait_until

NO_DASHBOARD_OPTIONS = ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
PROJECT_ROOT = Path(__file__).parents[2]


class Cluster(ExitStack):
    """Processes that each run in a subdirectory of `directory`. With `keys_directory`, they use mutual TLS."""

    def __init__(self, directory, keys_directory=None):
        super().__init__()
        self.directory = directory
        self.port = find_free_port()
        self._keys_directory = keys_directory
        self._protocol = "tls" if keys_directory else "tcp"
        self._process_count = 0
        self.address = f"{self._protocol}://127.0.0.1:{self.port}"

    def start_scheduler(self, python_path=None):
        """Start a scheduler with `python_path` first on its import path, and return the process."""
        return self._start_process("scheduler", ["--protocol", self._protocol, "--port", self.port], python_path)

    def start_worker(self, python_path=None, threads=1, options=()):
        """Start a worker with `threads`, extra `options` and `python_path`, and return the process."""
        options = [self.address, "--nthreads", threads, "--no-nanny", "--local-directory", ".", *options]
        return self._start_process("worker", options, python_path)

    def wait_for_workers(self, count):
        """Wait until `count` workers have registered with the scheduler."""
        wait_until(lambda: sum("Registered to" in log for log in self.read_logs()) == count)

    def find_files(self, name):
        """Return the files called `name` in the directories of all processes."""
        return [Path(parent, name) for parent, _, names in os.walk(self.directory) if name in names]

    def read_logs(self):
        """Return the output of each process."""
        return [path.read_text() for path in self.find_files("log")]

    def _start_process(self, role, options, python_path):
        self._process_count += 1
        working_directory = self.directory / f"{role}-{self._process_count}"
        working_directory.mkdir(parents=True)
        if self._keys_directory:
            files = {"--tls-ca-file": "ca.pem", "--tls-cert": f"{role}.pem", "--tls-key": f"{role}.key"}
            options += [f"{flag}={self._keys_directory / name}" for flag, name in files.items()]
        command = [sys.executable, "-m", "dask", role, "--host", "127.0.0.1", *NO_DASHBOARD_OPTIONS, *map(str, options)]
        import_paths = [str(path) for path in (python_path, PROJECT_ROOT) if path]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(import_paths)}
        with (working_directory / "log").open("wb") as log:
            process = subprocess.Popen(command, stdout=log, stderr=log, cwd=working_directory, env=environment)
        self.callback(stop_process, process)
        return process


def create_tls_keys(directory):
    """Create TLS keys under `directory` with the commands in docs/jobs.md, and return their directory."""
    manual = (PROJECT_ROOT / "docs" / "jobs.md").read_text()
    [commands] = re.findall(r"```sh\n(mkdir -m 700 keys.*?)```", manual, re.DOTALL)
    directory.mkdir()
    subprocess.run(["bash", "-ec", commands], cwd=directory, check=True, capture_output=True)
    return directory / "keys"


def stop_process(process):
    """Terminate `process`, and kill it if it has not exited after a second."""
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(1)
    process.kill()
    process.wait()
