"""Compare throughput and latency with BentoML and MLServer, each serving the same model in its best configuration."""

import json
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import version
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import click

from scripts.benchmarks.load_generator import (
    PREDICT_PATH,
    JsonObject,
    LoadResult,
    RequestsFailedError,
    add_load_options,
    compute_median_result,
    generate_load,
    prepare_model,
)
from tests.support.processes import Server, find_free_port, start_listener, start_server

PROJECT_ROOT = Path(__file__).parents[2]
PEER_REQUIREMENTS = {"BentoML": ["bentoml~=1.4.0", "uvloop"], "MLServer": ["mlserver~=1.7.0", "uvloop<0.22"]}
MODEL_PACKAGES = ["filelock", "numpy", "onnxruntime", "orjson", "pyarrow", "pydantic", "threadpoolctl"]
METHODS = ("difference_context", "twin")
VERIFIED_REPLY_COUNT = 50
"""The number of replies per method that must equal those of deltamodels."""


class Codec(NamedTuple):
    """Converts a predict request to a server's format, and extracts the reply from its response."""

    encode_request: Callable[[JsonObject], JsonObject] = dict
    decode_response: Callable[[Any], JsonObject] = dict


LIST_CODEC = Codec(lambda body: {"requests": [body]}, lambda response: response[0])
TENSOR_CODEC = Codec(
    lambda body: {"inputs": [{"name": "requests", "shape": [1, 1], "datatype": "BYTES", "data": [json.dumps(body)]}]},
    lambda response: json.loads(response["outputs"][0]["data"][0]),
)


class ServerConfig(NamedTuple):
    """One configuration of one serving framework."""

    framework: str
    description: str
    start_server: Callable[[], AbstractContextManager[Server]]
    path: str = PREDICT_PATH
    codec: Codec = Codec()

    def __str__(self) -> str:
        return f"{self.framework}, {self.description}"


type Results = dict[ServerConfig, dict[tuple[str, int], LoadResult]]
"""The inner key is (method, connection count)."""


def _install_peer(environments: Path, framework: str) -> Path:
    """Return the executable of `framework`, installing it if needed with this environment's MODEL_PACKAGES."""
    environment = environments.resolve() / framework.lower()
    executable = environment / "bin" / framework.lower()
    if not executable.exists():
        requirements = [*PEER_REQUIREMENTS[framework], *(f"{name}=={version(name)}" for name in MODEL_PACKAGES)]
        subprocess.check_call([sys.executable, "-m", "venv", environment])
        subprocess.check_call([environment / "bin/pip", "install", "--quiet", "httptools", *requirements])
    return executable


def _build_variables(home: Path) -> dict[str, str]:
    return {"PYTHONPATH": str(PROJECT_ROOT), "DELTAMODELS_HOME": str(home.resolve()), "OPENBLAS_NUM_THREADS": "1"}


@contextmanager
def _start_bentoml(environments: Path, home: Path, **config: int) -> Iterator[Server]:
    executable, port = _install_peer(environments, "BentoML"), find_free_port()
    service = "scripts.benchmarks.services.bentoml_service:Service"
    with TemporaryDirectory() as directory:
        variables = {"SERVICE_CONFIG": json.dumps(config), "BENTOML_HOME": directory, "BENTOML_DO_NOT_TRACK": "true"}
        command = [executable, "serve", service, "--working-dir", directory, "--host", "127.0.0.1", "--port", port]
        with start_listener(command, port, env=_build_variables(home) | variables) as server:
            yield server


@contextmanager
def _start_mlserver(environments: Path, home: Path, workers: int, batch_size: int) -> Iterator[Server]:
    executable, port = _install_peer(environments, "MLServer"), find_free_port()
    with TemporaryDirectory() as directory:
        settings = {"host": "127.0.0.1", "http_port": port, "grpc_port": find_free_port()}
        settings |= {"parallel_workers": workers, "debug": False, "gzip_enabled": False, "metrics_endpoint": None}
        settings |= {"metrics_dir": directory, "environments_dir": directory}
        model: JsonObject = {"name": "model", "implementation": "scripts.benchmarks.services.mlserver_runtime.Runtime"}
        if batch_size:
            model |= {"max_batch_size": batch_size, "max_batch_time": 0.001}
        Path(directory, "settings.json").write_text(json.dumps(settings))
        Path(directory, "model-settings.json").write_text(json.dumps(model))
        with start_listener([executable, "start", directory], port, env=_build_variables(home)) as server:
            yield server


def _iter_configs(home: Path, environments: Path, connections: int) -> Iterator[ServerConfig]:
    """Yield the configurations. deltamodels is first, because its replies are the reference."""
    for workers in (1, 2):
        yield ServerConfig("deltamodels", f"workers {workers}", partial(start_server, home, "--workers", workers))

    start_bentoml = partial(_start_bentoml, environments, home)
    yield ServerConfig("BentoML", "def, workers 2", partial(start_bentoml, workers=2), "/predict_sync", LIST_CODEC)
    for workers in (1, 2):
        start, label = partial(start_bentoml, workers=workers), f"workers {workers}"
        start_batched = partial(start, batch_size=connections)
        yield ServerConfig("BentoML", f"async def, {label}", start, "/predict_async", LIST_CODEC)
        yield ServerConfig("BentoML", f"mounted Starlette route, {label}", start, "/mounted/predict")
        yield ServerConfig("BentoML", f"batching, {label}", start_batched, "/predict_async", LIST_CODEC)

    start_mlserver, infer_path = partial(_start_mlserver, environments, home), "/v2/models/model/infer"
    yield ServerConfig("MLServer", "custom route, parallel_workers 0", partial(start_mlserver, 0, 0), "/custom")
    for workers, batch_size in ((0, 0), (2, 0), (0, connections // 4), (0, connections), (1, connections // 4)):
        label = f"infer, parallel_workers {workers}" + (f", batches of {batch_size}" if batch_size else "")
        yield ServerConfig("MLServer", label, partial(start_mlserver, workers, batch_size), infer_path, TENSOR_CODEC)


def _fetch_reply(config: ServerConfig, server: Server, body: JsonObject) -> JsonObject:
    """POST `body`, retrying for a minute because a peer opens its port before it has loaded the model."""
    deadline = time.monotonic() + 60
    while (response := server.client.post(config.path, json=config.codec.encode_request(body))).is_error:
        if time.monotonic() > deadline:
            raise click.ClickException(f"{config} responded with {response.text}\n{server.log.read_text()}")
        time.sleep(0.2)
    return config.codec.decode_response(response.json())


@dataclass
class _LoadTest:
    bodies_by_method: dict[str, list[JsonObject]]
    connections: int
    seconds: int
    expected_replies: dict[str, list[JsonObject]] = field(default_factory=dict)

    def measure_configs(self, configs: list[ServerConfig], rounds: int) -> Results:
        """Measure and print `configs`, interleaved so that changes in machine load affect all of them equally."""
        loads, samples = [(method, count) for count in (self.connections, 1) for method in METHODS], defaultdict(list)
        with ExitStack() as stack:
            servers = {}
            for config in configs:
                servers[config] = stack.enter_context(config.start_server())
                self._verify_replies(config, servers[config])
                # Warm up until every worker has started and adaptive batching has converged.
                self._run_load(config, servers[config], METHODS[0], self.connections, seconds=2)
            for _, (method, count), config in product(range(rounds), loads, configs):
                result = self._run_load(config, servers[config], method, count, self.seconds)
                samples[config, (method, count)].append(result)
        results = {config: {load: compute_median_result(samples[config, load]) for load in loads} for config in configs}
        for config, medians in results.items():
            cells = [(*medians[method, self.connections], medians[method, 1].latency_ms) for method in METHODS]
            click.echo(f"{config!s:54}" + "".join("{:9,.0f}{:8.2f}{:7.2f}".format(*cell) for cell in cells))
        return results

    def _verify_replies(self, config: ServerConfig, server: Server) -> None:
        for method, bodies in self.bodies_by_method.items():
            replies = [_fetch_reply(config, server, body) for body in bodies[:VERIFIED_REPLY_COUNT]]
            if replies != self.expected_replies.setdefault(method, replies):
                raise click.ClickException(f"The replies of {config} for method {method} differ from the reference.")

    def _run_load(
        self, config: ServerConfig, server: Server, method: str, connections: int, seconds: int
    ) -> LoadResult:
        bodies = map(config.codec.encode_request, self.bodies_by_method[method])
        return generate_load(server.url + config.path, bodies, connections, seconds)


def _find_best(results: Results, framework: str, connections: int) -> dict[str, tuple[ServerConfig, float]]:
    """Return the best configuration of `framework` and its value, for each method and metric."""
    configs, best = [config for config in results if config.framework == framework], {}
    metrics = (
        ("requests per second", max, connections, "requests_per_second"),
        ("latency under load", min, connections, "latency_ms"),
        ("latency at one connection", min, 1, "latency_ms"),
    )
    for method, (metric, select_best, connection_count, attribute) in product(METHODS, metrics):
        if values := [(config, getattr(results[config][method, connection_count], attribute)) for config in configs]:
            best[f"{method}, {metric}"] = select_best(values, key=lambda pair: pair[1])
    return best


@click.command(help=__doc__)
@add_load_options
@click.option("--nte", default=5, show_default=True)
@click.option("--environments", type=Path, help="A directory that caches the peers' virtual environments.")
@click.option("--only", default="", help="Skip peer configurations whose name does not contain this text.")
def main(
    table: Path,
    target: str,
    home: Path | None,
    connections: int,
    seconds: int,
    rounds: int,
    nte: int,
    environments: Path | None,
    only: str,
) -> None:
    with prepare_model(table, target, home) as (home, queries), TemporaryDirectory() as directory:
        bodies = {
            method: [{"queries": [query], "method": method, "nte": nte} for query in queries] for method in METHODS
        }
        load_test, screening = _LoadTest(bodies, connections, seconds), {}
        click.echo(f"{' | '.join(METHODS)}: requests/s and median ms at {connections} connections, then ms at one")
        for config in _iter_configs(home, environments or Path(directory), connections):
            if config.framework == "deltamodels" or only in str(config):
                try:
                    screening.update(load_test.measure_configs([config], rounds=2))
                except (RequestsFailedError, subprocess.CalledProcessError) as error:  # The latter if pip fails.
                    click.echo(f"{config}: {error}")
        click.echo("\nThe configurations that were best on some metric, interleaved")
        best_configs = set()
        for framework in ("deltamodels", *PEER_REQUIREMENTS):
            best_configs |= {config for config, _ in _find_best(screening, framework, connections).values()}
        results = load_test.measure_configs([config for config in screening if config in best_configs], rounds)
    reference = _find_best(results, "deltamodels", connections)
    for framework in PEER_REQUIREMENTS:
        for metric, (_, peer_value) in _find_best(results, framework, connections).items():
            click.echo(f"deltamodels to {framework}, {metric}: {reference[metric][1] / peer_value:.2f}")
