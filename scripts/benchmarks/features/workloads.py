"""The workloads of the feature benchmark. The "Speed" section of docs/benchmarks.md describes each one.

A builder reads the lazy attributes of its fixture before it returns, so that their construction is not timed.
"""

import json
import sqlite3
import sys
import time
import warnings
import zipfile
from collections.abc import Callable
from contextlib import AbstractContextManager, closing
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from catboost import CatBoostRegressor, Pool
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score
from sklearn.model_selection import KFold, learning_curve, train_test_split
from sklearn.neighbors import NearestNeighbors
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from threadpoolctl import ThreadpoolController

import deltamodels
from deltamodels.jobs.offline import run_studies
from deltamodels.studies.kinds import parse_spec
from scripts.benchmarks.features.harness import (
    EFFORT,
    TARGET,
    Cost,
    Harness,
    Operation,
    TableFixture,
    Workload,
    build_encoder,
    run_process,
)
from scripts.benchmarks.load_generator import PREDICT_PATH, JsonObject, start_noop_server, to_json_records
from tests.support.processes import COMMAND, Server, start_server

METHOD, NTR, NTE, EPOCHS = "difference_context", 2, 5, 5
BATCH_SIZE, PAGE_SIZE = 1000, 50
MLP_IMPORTS = "pandas, sklearn.compose, sklearn.neighbors, sklearn.neural_network"
KNN_IMPORTS = "catboost, sklearn.neighbors"


class Feature(NamedTuple):
    """The workload builder of a feature, and the label of its peer in the report."""

    build_workload: Callable[[Harness, TableFixture], Workload]
    peer_label: str


def _build_start(harness: Harness, table: TableFixture) -> Workload:
    return Workload(
        lambda: run_process(sys.executable, "-c", "pass"),
        None,
        cli=lambda: run_process(*COMMAND, "--help"),
        python=lambda: run_process(sys.executable, "-c", "import deltamodels"),
    )


def _build_read(harness: Harness, table: TableFixture) -> Workload:
    return Workload(lambda: pd.read_csv(table.path), "pandas", python=partial(deltamodels.read_table, table.path))


def _build_inspect(harness: Harness, table: TableFixture) -> Workload:
    content = table.path.read_bytes()
    return Workload(
        lambda: pd.read_csv(table.path).agg(["count", "nunique", "min", "max"]),
        "pandas",
        http=lambda: harness.send_request("PUT", f"/v1/tables/{harness.make_name()}", content, "text/csv"),
        cli=lambda: run_process(*COMMAND, "inspect", table.path),
    )


def _build_pair_inputs(queries: np.ndarray, cases: np.ndarray, sources: np.ndarray) -> np.ndarray:
    context = np.repeat(queries, sources.shape[1], 0)
    return np.hstack([context, context - cases[sources.ravel()]]).astype(np.float32)


def _fit_mlp_peer(X: pd.DataFrame, y: pd.Series, epoch_counts: list[int], queries: pd.DataFrame) -> list[np.ndarray]:
    """Fit `difference_context` in scikit-learn per epoch count. Return adapted values, shape (query_count, NTE)."""
    encoder, values = build_encoder().fit(X), y.to_numpy() / y.std()
    cases, encoded_queries = encoder.transform(X), encoder.transform(queries)
    index = NearestNeighbors().fit(cases)
    neighbors, sources = index.kneighbors(None, NTR, False), index.kneighbors(encoded_queries, NTE, False)
    inputs, targets = _build_pair_inputs(cases, cases, neighbors), (values[:, None] - values[neighbors]).ravel()
    adapted_values = []
    for epochs in epoch_counts:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            model = MLPRegressor(hidden_layer_sizes=(50, 30), batch_size=128, max_iter=epochs).fit(inputs, targets)
        adjustments = model.predict(_build_pair_inputs(encoded_queries, cases, sources)).reshape(sources.shape)
        adapted_values.append((values[sources] + adjustments) * y.std())
    return adapted_values


def _run_training_job(harness: Harness, table: TableFixture, **options: object) -> None:
    body = {"table": table.uploaded_table, "target": TARGET, **options}
    harness.run_job(f"/v1/models/{harness.make_name()}/versions", body)


def _build_train(harness: Harness, table: TableFixture) -> Workload:
    flags = ["--target", TARGET, "--method", METHOD, "--ntr", NTR, "--nte", NTE, "--epochs", EPOCHS]
    return Workload(
        lambda: _fit_mlp_peer(table.X, table.y, [EPOCHS], table.X[:1]),
        MLP_IMPORTS,
        http=lambda: _run_training_job(harness, table, methods=[METHOD], ntr=NTR, nte=NTE, epochs=EPOCHS),
        cli=lambda: harness.run_cli("train", table.path, "--name", harness.make_name(), *flags),
        python=lambda: deltamodels.DifferenceRegressor(ntr=NTR, nte=NTE, epochs=EPOCHS).fit(table.X, table.y),
        warmup_interfaces=("http", "python"),
    )


def _build_train_twin(harness: Harness, table: TableFixture) -> Workload:
    return Workload(
        table.fit_catboost,
        "catboost",
        http=lambda: _run_training_job(harness, table, methods=["twin"], effort=EFFORT),
        cli=table.train_twin,
        python=lambda: deltamodels.TwinRegressor(effort=EFFORT).fit(table.X, table.y),
        warmup_interfaces=("http", "python"),
    )


def _build_study(table: TableFixture, spec: JsonObject, peer: Operation, imports: str, python: Operation) -> Workload:
    harness, spec_path = table.harness, table.harness.make_path(".json")
    spec_path.write_text(json.dumps(spec))
    return Workload(
        peer,
        imports,
        http=lambda: harness.run_job("/v1/studies", spec | {"table": table.uploaded_table}),
        cli=lambda: run_process(*COMMAND, "study", "run", spec_path, "--out", harness.make_path()),
        python=python,
        warmup_interfaces=("http",),
    )


def _build_factorial(harness: Harness, table: TableFixture) -> Workload:
    epoch_counts, nte_values = list(range(1, EPOCHS + 1)), list(range(1, NTE + 1))
    spec: JsonObject = {"kind": "factorial", "table": str(table.path), "target": TARGET, "methods": [METHOD]}
    spec |= {"ntr": [NTR], "nte": nte_values, "epochs": epoch_counts}

    def run_peer() -> list[float]:
        X_train, X_test, y_train, y_test = train_test_split(table.X, table.y, test_size=0.2, random_state=1)
        adapted_values = _fit_mlp_peer(X_train, y_train, epoch_counts, X_test)
        return [r2_score(y_test, values[:, :nte].mean(1)) for values in adapted_values for nte in nte_values]

    def run_study() -> None:
        [job] = run_studies([(parse_spec(spec), harness.make_path())])
        assert job.state == "succeeded", job.error

    return _build_study(table, spec, run_peer, MLP_IMPORTS, run_study)


def _build_curves(harness: Harness, table: TableFixture) -> Workload:
    anchors = [table.row_count // 20 * multiple for multiple in (1, 2, 4, 8, 16)]
    options: JsonObject = {"learners": ["linear"], "tune": False, "anchors": anchors}
    pipeline, folds = make_pipeline(build_encoder(), Ridge()), KFold(5, shuffle=True, random_state=1)
    return _build_study(
        table,
        {"kind": "learning_curve", "table": str(table.path), "target": TARGET, **options},
        lambda: learning_curve(pipeline, table.X, table.y, train_sizes=anchors, cv=folds),
        "pandas, sklearn.compose, sklearn.linear_model, sklearn.model_selection",
        partial(deltamodels.learning_curves, table.frame, TARGET, **options),
    )


def _build_serve(harness: Harness, table: TableFixture) -> Workload:
    def time_first_response(launch_server: Callable[[], AbstractContextManager[Server]], path: str) -> Cost:
        start_time = time.perf_counter()
        with launch_server() as server:
            server.client.post(path, json={"queries": [table.query]}).raise_for_status()
            return Cost(time.perf_counter() - start_time)

    path, launch_server = f"/v1/models/{table.model.name}/predict", partial(start_server, table.cache_home.root)
    return Workload(
        lambda: time_first_response(start_noop_server, PREDICT_PATH),
        None,
        cli=lambda: time_first_response(launch_server, path),
    )


def _build_load(harness: Harness, table: TableFixture) -> Workload:
    name, catboost_path = table.model.name, table.catboost_path
    return Workload(
        lambda: CatBoostRegressor().load_model(catboost_path).predict(list(table.query.values())),
        "catboost",
        cli=lambda: harness.run_cli("models", "show", name),
        python=lambda: deltamodels.load_model(name, harness.home).predict(table.query),
    )


def _prepare_request(table: TableFixture, queries: list[JsonObject], **options: Any) -> Operation:
    body, path = json.dumps({"queries": queries, **options}).encode(), f"/v1/models/{table.model.name}/predict"
    return partial(table.harness.send_request, "POST", path, body)


def _prepare_command(table: TableFixture, *flags: str) -> Operation:
    query_path = table.harness.write_csv(table.make_queries(1))
    return partial(table.harness.run_cli, "predict", table.model.name, query_path, *flags)


def _limit_to_one_thread(operation: Operation) -> Operation:
    """Wrap `operation`, because scikit-learn's threads slow down a single query."""
    return ThreadpoolController().wrap(limits=1)(operation)


def _build_predict(harness: Harness, table: TableFixture) -> Workload:
    return Workload(
        partial(table.catboost.predict, list(table.query.values())),
        "catboost",
        http=_prepare_request(table, [table.query], explain="none"),
        cli=_prepare_command(table),
        python=partial(table.model.predict, table.query),
    )


def _build_predict_many(harness: Harness, table: TableFixture) -> Workload:
    queries = table.make_queries(BATCH_SIZE)
    return Workload(
        partial(table.catboost.predict, queries),
        "catboost",
        http=_prepare_request(table, to_json_records(queries), explain="none"),
        python=partial(table.model.predict, queries),
    )


def _build_score_file(harness: Harness, table: TableFixture) -> Workload:
    catboost, name, path = table.catboost, table.model.name, harness.write_csv(table.make_queries(table.row_count))

    def run_peer() -> str:
        frame = pd.read_csv(path)
        return pd.concat([frame, pd.Series(catboost.predict(frame), name="prediction")], axis=1).to_csv(index=False)

    return Workload(
        run_peer,
        "catboost",
        http=partial(harness.send_request, "POST", f"/v1/models/{name}/predict", path.read_bytes(), "text/csv"),
        cli=lambda: harness.run_cli("predict", name, path),
    )


def _build_explain(harness: Harness, table: TableFixture) -> Workload:
    catboost, row = table.catboost, list(table.query.values())
    index, point = table.neighbor_index, table.encoded_rows[:1]
    return Workload(
        _limit_to_one_thread(lambda: (catboost.predict(row), table.frame.iloc[index.kneighbors(point)[1][0]])),
        KNN_IMPORTS,
        http=_prepare_request(table, [table.query], nte=5),
        python=partial(table.model.explain, table.query, nte=5),
    )


def _build_explain_features(harness: Harness, table: TableFixture) -> Workload:
    catboost, row = table.catboost, table.make_queries(1)
    return Workload(
        lambda: catboost.get_feature_importance(
            Pool(row, cat_features=catboost.get_cat_feature_indices()), "ShapValues"
        ),
        "catboost",
        http=_prepare_request(table, [table.query], nte=5, explain="features"),
        python=partial(table.model.explain, table.query, nte=5, explain="features"),
    )


def _build_filter(harness: Harness, table: TableFixture) -> Workload:
    catboost, row, points, where = table.catboost, list(table.query.values()), table.encoded_rows, {"fuel": "Petrol"}

    def run_peer() -> object:
        index = NearestNeighbors(algorithm="brute").fit(points[(table.X["fuel"] == "Petrol").to_numpy()])
        return catboost.predict(row), index.kneighbors(points[:1], 5)

    return Workload(
        _limit_to_one_thread(run_peer),
        KNN_IMPORTS,
        http=_prepare_request(table, [table.query], nte=5, where=where),
        cli=_prepare_command(table, "--where", json.dumps(where)),
        python=partial(table.model.explain, table.query, nte=5, where=where),
    )


def _build_browse(harness: Harness, table: TableFixture) -> Workload:
    database, model = table.database, table.model
    return Workload(
        lambda: database.execute(f"SELECT * FROM cases ORDER BY rowid LIMIT {PAGE_SIZE}").fetchall(),
        "sqlite3",
        http=lambda: harness.send_request("GET", f"/v1/models/{model.name}/cases?limit={PAGE_SIZE}"),
        cli=lambda: harness.run_cli("cases", "list", model.name, "--limit", PAGE_SIZE),
        python=lambda: list(islice(model.cases(), PAGE_SIZE)),
    )


def _build_search(harness: Harness, table: TableFixture) -> Workload:
    database, model = table.database, table.model
    clauses = "FROM cases WHERE " + " OR ".join(f"{column} LIKE '%coupe%'" for column in table.X)
    return Workload(
        lambda: database.execute(f"SELECT *, (SELECT count(*) {clauses}) {clauses} LIMIT {PAGE_SIZE}").fetchall(),
        "sqlite3",
        http=lambda: harness.send_request("GET", f"/v1/models/{model.name}/cases?search=coupe&limit={PAGE_SIZE}"),
        cli=lambda: harness.run_cli("cases", "list", model.name, "--search", "coupe", "--limit", PAGE_SIZE),
        python=lambda: list(islice(model.cases("coupe"), PAGE_SIZE)),
    )


def _write_peer_archive(path: Path, database_path: Path, catboost_path: Path) -> None:
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(database_path, "cases")
        archive.write(catboost_path, "model")


def _build_export(harness: Harness, table: TableFixture) -> Workload:
    model, database_path, catboost_path = table.model, table.database_path, table.catboost_path
    return Workload(
        lambda: _write_peer_archive(harness.make_path(".zip"), database_path, catboost_path),
        "zipfile",
        http=lambda: harness.send_request("GET", f"/v1/models/{model.name}/export"),
        cli=lambda: harness.run_cli("models", "export", model.name, harness.make_path(".zip")),
        python=lambda: model.export(harness.make_path(".zip")),
    )


def _build_import(harness: Harness, table: TableFixture) -> Workload:
    archive_path, peer_archive_path = harness.make_path(".zip"), harness.make_path(".zip")
    table.model.export(archive_path)
    _write_peer_archive(peer_archive_path, table.database_path, table.catboost_path)
    content, index = archive_path.read_bytes(), table.neighbor_index

    def run_peer() -> None:
        directory = harness.make_path()
        with zipfile.ZipFile(peer_archive_path) as archive:
            archive.extractall(directory)
        with closing(sqlite3.connect(directory / "cases")) as database:
            table.catboost.copy().load_model(directory / "model").predict(pd.read_sql("SELECT * FROM cases", database))
        index.fit(table.encoded_rows)

    return Workload(
        run_peer,
        KNN_IMPORTS,
        http=lambda: harness.send_request(
            "PUT", f"/v1/models/{harness.make_name()}/import", content, "application/zip"
        ),
        cli=lambda: harness.run_cli("models", "import", archive_path, "--name", harness.make_name()),
        python=lambda: deltamodels.import_model(archive_path, harness.make_name(), harness.home),
    )


def _build_retain(harness: Harness, table: TableFixture) -> Workload:
    database, model, query, path = table.database, table.model, table.query, f"/v1/models/{table.name}/cases"
    values = count(round(model.predict(query)[0]))
    statement = f"INSERT INTO cases VALUES ({', '.join('?' * table.frame.shape[1])})"

    def run_command() -> Cost:
        cases_path = harness.write_csv(pd.DataFrame([query | {TARGET: next(values)}]))
        return harness.run_cli("cases", "retain", model.name, cases_path)

    return Workload(
        lambda: database.execute(statement, [*query.values(), next(values)]),
        "sqlite3",
        http=lambda: harness.send_request("POST", path, {"cases": [{"features": query, "value": next(values)}]}),
        cli=run_command,
        python=lambda: model.retain(query, next(values)),
    )


def _build_correct(harness: Harness, table: TableFixture) -> Workload:
    database, ids, row_ids, path = table.database, table.unedited_ids, count(1), f"/v1/models/{table.name}/cases"
    return Workload(
        lambda: database.execute(f"UPDATE cases SET {TARGET} = 9001 WHERE rowid = ?", [next(row_ids)]),
        "sqlite3",
        http=lambda: harness.send_request("PATCH", f"{path}/{next(ids)}", {"value": 9001, "confirm": True}),
        cli=lambda: harness.run_cli("cases", "correct", table.name, next(ids), "--value", 9001, "--confirm"),
        python=lambda: table.model.correct(next(ids), value=9001, confirm=True),
    )


def _build_forget(harness: Harness, table: TableFixture) -> Workload:
    database, ids, row_ids = table.database, table.unedited_ids, count(1)
    return Workload(
        lambda: database.execute("DELETE FROM cases WHERE rowid = ?", [next(row_ids)]),
        "sqlite3",
        http=lambda: harness.send_request("DELETE", f"/v1/models/{table.name}/cases/{next(ids)}"),
        cli=lambda: harness.run_cli("cases", "forget", table.name, next(ids)),
        python=lambda: table.model.forget(next(ids)),
    )


# In execution order. Edits are last, so that the other features use the unedited model.
FEATURES = {
    "start": Feature(_build_start, "a bare interpreter"),
    "read": Feature(_build_read, "`read_csv`"),
    "inspect": Feature(_build_inspect, "`read_csv`, `agg`"),
    "train": Feature(_build_train, "`MLPRegressor`"),
    "train-twin": Feature(_build_train_twin, "CatBoost"),
    "factorial": Feature(_build_factorial, "`MLPRegressor` refits"),
    "curves": Feature(_build_curves, "`learning_curve`"),
    "serve": Feature(_build_serve, "bare FastAPI"),
    "load": Feature(_build_load, "CatBoost"),
    "predict": Feature(_build_predict, "CatBoost"),
    "predict-many": Feature(_build_predict_many, "CatBoost"),
    "score-file": Feature(_build_score_file, "pandas, CatBoost"),
    "explain": Feature(_build_explain, "CatBoost, k-NN"),
    "explain-features": Feature(_build_explain_features, "CatBoost's SHAP"),
    "filter": Feature(_build_filter, "CatBoost, k-NN"),
    "browse": Feature(_build_browse, "SQLite"),
    "search": Feature(_build_search, "SQLite"),
    "export": Feature(_build_export, "`zipfile`"),
    "import": Feature(_build_import, "`zipfile`, CatBoost, k-NN"),
    "retain": Feature(_build_retain, "SQLite"),
    "correct": Feature(_build_correct, "SQLite"),
    "forget": Feature(_build_forget, "SQLite"),
}
