"""Compare serving a million cases with 10,000 on latency, recall, startup time and memory. Requires wrk.

The cases are synthetic cars unless TABLE or --normal is specified. The networks are trained on the 10,000 cases.
"""

import time
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import numpy as np
import pandas as pd
import psutil

from deltamodels import Model, load_model, read_table
from deltamodels.datasets import make_synthetic_cars
from deltamodels.prediction.adaptation import compute_representation
from deltamodels.registry.promotion import publish_version
from deltamodels.retrieval.exact import build_exact_index
from deltamodels.storage.bundle import write_bundle
from deltamodels.storage.filesystem import Home, create_staging_directory
from deltamodels.storage.repository import ModelDirectory
from deltamodels.tables.loading import load_table
from deltamodels.training.dataset import TrainingSet
from scripts.benchmarks.load_generator import PREDICT_PATH, JsonObject, generate_load, to_json_records
from scripts.benchmarks.timing import format_table
from tests.support.processes import Server, run_cli, start_server

SMALL_CASE_COUNT, QUERY_COUNT, RECALL_QUERY_COUNT = 10_000, 10_000, 500
METHOD_OPTIONS: dict[str, JsonObject] = {"difference_context": {"nte": 5}, "twin": {}}


def publish_with_cases(model: Model, cases: pd.DataFrame, home: Home) -> Model:
    """Publish the networks of `model` with `cases` as "model" in `home`, which avoids training on a large table."""
    schema = model.predictor.schema
    with TemporaryDirectory() as directory:
        cases.to_csv(Path(directory, "cases.csv"), index=False)
        training_set = TrainingSet(load_table(Path(directory, "cases.csv"), target=schema.target.column.name))
    training_set.schema, training_set.parsed = schema, schema.parse(training_set.table)
    with create_staging_directory(home.staging) as bundle_directory:
        predictor = training_set.build_predictor(model.predictor.fitted_methods)
        write_bundle(bundle_directory, predictor, training_set.table, model.manifest)
        publish_version(ModelDirectory("model", home.models / "model"), bundle_directory)
    return load_model("model", home.root)


def _make_table(table: Path | None, normal_column_count: int | None, row_count: int) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    if table:
        # Resample, and add noise to high-cardinality numeric columns so that few rows are duplicates.
        original = read_table(table)
        resampled = original.sample(row_count, replace=True, random_state=0)
        for name, column in original.select_dtypes("number").items():
            if column.nunique() > 40:
                resampled[name] = (resampled[name] * rng.lognormal(0, 0.05, row_count)).round(2)
        return resampled
    if normal_column_count:
        # Independent columns that all affect the target are the worst case for an index.
        features = rng.normal(size=(row_count, normal_column_count)).round(4)
        return pd.DataFrame(features).add_prefix("x").assign(price=np.sin(2 * features).sum(1).round(4))
    return make_synthetic_cars(row_count)


def _measure_recall(model: Model, server: Server, body: JsonObject, case_mask: np.ndarray) -> float:
    """Return the fraction of served sources no farther than the last source of an exact search within `case_mask`."""
    predictor, reply = model.predictor, server.client.post(PREDICT_PATH, json=body).raise_for_status().json()
    source_lists = [prediction["sources"] for prediction in reply["predictions"]]
    positions = np.array([[predictor.cases.find_position(source["id"]) for source in row] for row in source_lists])
    case_points, query_points = (
        compute_representation(predictor.get_fitted_method(body["method"]), predictor.schema, parsed).points
        for parsed in (predictor.cases.parsed, predictor.query_parser.parse_records(body["queries"]).parsed)
    )
    exact = build_exact_index(case_points[case_mask]).search(query_points, positions.shape[1])
    distances = np.linalg.norm(case_points[positions].astype(float) - query_points[:, None], axis=2)
    return float(np.mean(distances <= exact.distances[:, -1:] * (1 + 1e-6)))


def _measure_megabytes(server: Server, metric: str) -> float:
    """Sum the memory `metric` ("rss" or "pss") over the processes of `server`."""
    parent = psutil.Process(server.process.pid)
    processes = [parent, *parent.children(recursive=True)]
    return sum(getattr(process.memory_full_info(), metric) for process in processes) / 1e6


def _measure_method(
    small_home: Home, large_home: Home, method: str, queries: list[JsonObject], baseline_mb: dict[str, float]
) -> dict[str, str]:
    model, options = load_model("model", large_home.root), {"method": method, **METHOD_OPTIONS[method]}
    cases, bodies = model.predictor.cases, [{"queries": [query], **options} for query in queries]
    raw_mb, start_time = (cases.parsed.nbytes + cases.values.nbytes) / 1e6, time.perf_counter()
    with start_server(large_home.root) as server:
        server.client.post(PREDICT_PATH, json=bodies[0]).raise_for_status()
        startup_seconds, url = time.perf_counter() - start_time, server.url + PREDICT_PATH
        with start_server(small_home.root) as small_server:
            urls = (small_server.url + PREDICT_PATH, url)
            latencies = [[generate_load(endpoint, bodies, 1, 1).latency_ms for endpoint in urls] for _ in range(3)]
        small_ms, large_ms = np.median(latencies, axis=0)
        generate_load(url, bodies, connections=8, seconds=3)
        rss_mb = _measure_megabytes(server, "rss") - baseline_mb["rss"]
        recall_body = {"queries": queries[:RECALL_QUERY_COUNT], **options}
        recall = _measure_recall(model, server, recall_body, cases.live_mask)
        threshold = float(np.quantile(cases.values, 0.9))
        where = {"where": {model.predictor.schema.target.column.name: {"min": threshold}}}
        filtered_recall = _measure_recall(model, server, recall_body | where, cases.values >= threshold)
        filtered_ms = generate_load(url, [body | where for body in bodies], 1, 1).latency_ms
    with start_server(large_home.root, "--workers", 2) as server:
        generate_load(server.url + PREDICT_PATH, bodies, connections=16, seconds=3)
        pss_mb = _measure_megabytes(server, "pss") - baseline_mb["pss"]
    return {
        f"median latency at {SMALL_CASE_COUNT:,} cases": f"{small_ms:.2f} ms",
        f"at {len(cases):,}": f"{large_ms:.2f} ms ({large_ms / small_ms:.1f}×)",
        "recall": f"{recall:.4f}",
        "filtered to the top decile of values": f"{filtered_ms:.1f} ms, recall {filtered_recall:.4f}",
        "time to first response": f"{startup_seconds:.1f} s",
        f"RSS above an empty server (raw arrays: {raw_mb:.0f} MB)": f"{rss_mb:.0f} MB ({rss_mb / raw_mb:.1f}×)",
        "PSS of two workers above an empty server": f"{pss_mb:.0f} MB",
    }


@click.command(help=__doc__)
@click.argument("table", type=click.Path(exists=True, path_type=Path), required=False)
@click.option("--target", default="price", show_default=True)
@click.option("--normal", type=int, help="Generate this many independent normal columns.")
@click.option("--cases", "case_count", default=1_000_000, show_default=True)
@click.option("--keep", "cache_directory", type=Path, help="A directory that caches the models between runs.")
def main(table: Path | None, target: str, normal: int | None, case_count: int, cache_directory: Path | None) -> None:
    frame = _make_table(table, normal, case_count + QUERY_COUNT)
    queries = to_json_records(frame[case_count:].drop(columns=target))
    with TemporaryDirectory() as directory:
        small_home, large_home = (Home((cache_directory or Path(directory)) / name) for name in ("small", "large"))
        if not (small_home.models / "model").exists():
            frame[:SMALL_CASE_COUNT].to_csv(Path(directory, "model.csv"), index=False)
            flags = [f"--method={method}" for method in METHOD_OPTIONS]
            run_cli("train", Path(directory, "model.csv"), "--target", target, "--home", small_home.root, *flags)
        if not (large_home.models / "model").exists():
            publish_with_cases(load_model("model", small_home.root), frame[:case_count], large_home)
        baseline_mb = {}
        for workers, metric in ((1, "rss"), (2, "pss")):
            with start_server(Path(directory, "empty"), "--workers", workers) as server:
                time.sleep(2)  # Wait until every worker has started.
                baseline_mb[metric] = _measure_megabytes(server, metric)
        columns = [_measure_method(small_home, large_home, method, queries, baseline_mb) for method in METHOD_OPTIONS]
        disk_mb = sum(path.stat().st_size for path in large_home.models.rglob("*.*")) / 1e6
    rows = [[label, *(column[label] for column in columns)] for label in columns[0]]
    click.echo(format_table(["", *METHOD_OPTIONS], rows))
    click.echo(f"RSS of an empty server: {baseline_mb['rss']:.0f} MB. Large model on disk: {disk_mb:.0f} MB.")
