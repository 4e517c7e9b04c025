"""Runs a page's examples in order, in one directory."""

import json
import os
import re
import signal
import subprocess
import sys
import tomllib
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile

import pytest

from deltamodels.jobs.tasks import plan_study
from deltamodels.studies.kinds import parse_spec
from tests.support.processes import find_free_port

PORT_PATTERN = re.compile(r"(127\.0\.0\.1:|localhost:|--port )([1-9]\d*)")
TIMEOUT_SECONDS = 300


class ExampleRunner:
    """Runs examples in the current directory. Each port in an example is mapped to a free loopback port."""

    def __init__(self):
        self.ports = defaultdict(find_free_port)
        self.variables = os.environ | {
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            "BASH_ENV": str(Path(__file__).with_name("shell.sh")),
            "EXAMPLE_VARIABLES": str(Path(".variables").absolute()),
            "DELTAMODELS_PORT": str(self.ports["8000"]),
            "DELTAMODELS_SERVER": f"http://127.0.0.1:{self.ports['8000']}",
            "DELTAMODELS_JOB_WORKERS": "1",
        }
        self.namespace = {"__name__": "__main__"}
        self.shells = []

    def close(self):
        for shell in self.shells:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
            shell.wait()

    def run_block(self, block):
        handlers = {
            "sh": self.run_shell,
            "console": self.run_console,
            "python": self.run_python,
            "json": self.check_json,
            "toml": self.check_toml,
        }
        if block.language not in handlers:
            pytest.fail(f"{block}: label the block as text or as one of {', '.join(handlers)}.", pytrace=False)
        text = PORT_PATTERN.sub(lambda match: f"{match[1]}{self.ports[match[2]]}", block.text)
        try:
            handlers[block.language](text.replace("0.0.0.0", "127.0.0.1").replace("/srv/", f"{Path.cwd()}/"))
        except Exception as error:
            error.add_note(f"In the example at {block}")
            raise

    def run_shell(self, text):
        # Capture to a file, because a background server would keep a pipe open.
        with TemporaryFile() as output:
            shell = subprocess.Popen(
                ["bash", "-c", text],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=self.variables,
                start_new_session=True,
            )
            self.shells.append(shell)
            status = shell.wait(TIMEOUT_SECONDS)
            captured_output = os.pread(output.fileno(), 10**7, 0).decode(errors="replace")
        assert status == 0, captured_output[-2000:]
        exported = Path(self.variables["EXAMPLE_VARIABLES"]).read_text()
        self.variables = dict(pair.split("=", 1) for pair in exported.split("\0") if pair)
        return captured_output

    def run_console(self, text):
        """Each command must print what follows it. `cat FILE` creates the file if it is absent."""
        for exchange in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]:
            command, _, expected_output = exchange.partition("\n")
            if command.startswith("cat ") and not (file := Path(command.removeprefix("cat "))).exists():
                file.write_text(expected_output)
            assert self.run_shell(command) == expected_output

    def run_python(self, text):
        exec(compile(text, "<example>", "exec"), self.namespace)

    def check_json(self, text):
        self._check_spec(json.loads(text), "spec.json", text)

    def check_toml(self, text):
        filename_comment = re.match(r"# (\S+\.toml)\n", text)
        self._check_spec(tomllib.loads(text), filename_comment[1] if filename_comment else "spec.toml", text)

    def _check_spec(self, content, name, text):
        """Check a study spec against its table, and save it for the following commands."""
        if "kind" in content and "table" in content:
            spec = parse_spec(content)
            assert plan_study(spec, {field: Path(table) for field, table in spec.tables().items()})
            Path(name).write_text(text)
