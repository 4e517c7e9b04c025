"""Compare `twin` with CatBoost and the other methods on RMSE, fit time, interval coverage and source ablations.

Each measurement is appended to --out, and a later run skips those that the file already contains.
"""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click
import numpy as np
import pandas as pd
from catboost import CatBoostRegressor
from lightgbm import LGBMRegressor
from scipy.stats import gmean
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.metrics import root_mean_squared_error
from sklearn.model_selection import train_test_split
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

from deltamodels import BaseNetworkRegressor, DifferenceRegressor, TwinRegressor, read_table
from deltamodels.methods.twin import Twin
from deltamodels.prediction.frames import parse_rows
from deltamodels.prediction.predictor import Predictor
from deltamodels.storage.filesystem import Home
from deltamodels.training.options import TrainOptions
from deltamodels.training.pipeline import train_version
from scripts.benchmarks.timing import format_table, time_call
from scripts.public_data import REGRESSION_TABLES, data_option, load_dataset

COVERAGE = 0.9
PARTS = ("accuracy", "paper", "intervals", "cases")
KEY_FIELDS = ("part", "table", "seed", "variant")
DEFAULT_TABLES = [name for name in REGRESSION_TABLES if name != "flights"]
"""The flights table takes as long as the other 16 together."""
LOW_NOISE_TABLES = ["airfoil", "kin8nm"]
"""Smooth, nearly noiseless tables, on which any neural network is far better than trees."""

type Metrics = dict[str, float]


def _get_categorical_columns(X: pd.DataFrame) -> list[str]:
    return list(X.select_dtypes(exclude="number").columns)


def _build_catboost(X: pd.DataFrame) -> CatBoostRegressor:
    return CatBoostRegressor(cat_features=_get_categorical_columns(X), verbose=False, allow_writing_files=False)


def _build_lightgbm(X: pd.DataFrame) -> Pipeline:
    dtypes = {name: pd.CategoricalDtype(X[name].unique()) for name in _get_categorical_columns(X)}

    def cast_categories(frame: pd.DataFrame) -> pd.DataFrame:
        known = {name: frame[name].where(frame[name].isin(dtype.categories)) for name, dtype in dtypes.items()}
        return frame.assign(**known).astype(dtypes).set_axis(list(map(str, range(frame.shape[1]))), axis=1)

    return make_pipeline(FunctionTransformer(cast_categories), LGBMRegressor(verbose=-1))


def _build_knn(X: pd.DataFrame) -> Pipeline:
    numeric = (make_pipeline(SimpleImputer(), StandardScaler()), make_column_selector(dtype_include="number"))
    categorical = (OneHotEncoder(handle_unknown="ignore", sparse_output=False), _get_categorical_columns(X))
    return make_pipeline(make_column_transformer(numeric, categorical), KNeighborsRegressor())


LEARNER_FACTORIES: dict[str, Callable[[pd.DataFrame], Any]] = {
    "twin": lambda X: TwinRegressor(),
    "catboost": _build_catboost,
    "lightgbm": _build_lightgbm,
    "knn": _build_knn,
    "base": lambda X: BaseNetworkRegressor(),
    "difference": lambda X: DifferenceRegressor(context=False),
    "difference_context": lambda X: DifferenceRegressor(),
}
PAPER_LEARNERS = ("base", "difference", "difference_context")


@dataclass(frozen=True)
class Trial:
    """One train/test split of one public table."""

    data_directory: Path
    table_name: str
    seed: int

    def measure_accuracy(self, learner_name: str) -> Metrics:
        """Fit `learner_name` with its defaults, and return its test RMSE and fit time."""
        X_train, X_test, y_train, y_test = self._split_rows()
        learner, cpu_start = LEARNER_FACTORIES[learner_name](X_train), time.process_time()
        seconds = time_call(lambda: learner.fit(X_train, y_train))
        metrics = {"seconds": seconds, "cpu_seconds": time.process_time() - cpu_start}
        metrics["rmse"] = root_mean_squared_error(y_test, learner.predict(X_test))
        if isinstance(learner, TwinRegressor):
            metrics |= self._measure_ablations(learner.predictor_, X_test, y_test)
        return metrics

    def measure_twin_intervals(self) -> Metrics:
        """Return the coverage and width of `twin`'s intervals."""
        X_train, X_test, y_train, y_test = self._split_rows()
        return _score_intervals(y_test, *_predict_intervals(X_train, y_train, X_test))

    def measure_catboost_intervals(self) -> Metrics:
        """Score split-conformal intervals, with the same calibration fraction and floor at zero as `twin`."""
        X_train, X_test, y_train, y_test = self._split_rows()
        floor = 0 if y_train.min() >= 0 else -np.inf
        X_fit, X_calibration, y_fit, y_calibration = train_test_split(X_train, y_train, test_size=0.2, random_state=0)
        learner = _build_catboost(X_fit).fit(X_fit, y_fit)
        errors = np.sort(np.abs(learner.predict(X_calibration) - y_calibration))
        half_width, values = errors[int(np.ceil(COVERAGE * (len(errors) + 1))) - 1], learner.predict(X_test)
        return _score_intervals(y_test, values, *np.maximum([values - half_width, values + half_width], floor))

    def _split_rows(self) -> list[Any]:
        X, y = load_dataset(self.data_directory, self.table_name)
        return train_test_split(X, y, test_size=0.2, random_state=self.seed)

    def _measure_ablations(self, predictor: Predictor, X: pd.DataFrame, y: np.ndarray) -> Metrics:
        """Return the RMSE of the network g without sources, and with nte equally weighted random sources."""
        twin, target, adapter = Twin(), predictor.schema.target, predictor.get_adapter("twin")
        network, nte = adapter.fitted_method.network, adapter.fitted_method.nte
        states = twin.compute_representation(network, predictor.schema, parse_rows(predictor, X).parsed).states
        sources = np.random.default_rng(self.seed).integers(len(predictor.cases), size=(len(y), nte))
        values = predictor.cases.values[sources]
        predictions = {
            "g_alone": twin.estimate_values(network, states) * target.scale + target.center,
            "random_sources": (values + adapter.compute_adjustments(states, sources, values)).mean(1),
        }
        return {"nte": nte} | {name: root_mean_squared_error(y, predicted) for name, predicted in predictions.items()}


def _predict_intervals(X_train: pd.DataFrame, y_train: np.ndarray, X_test: pd.DataFrame) -> np.ndarray:
    """Fit `twin` and return its values, lower and upper bounds, shape (3, query_count). Missing bounds are NaN."""
    model, rows = TwinRegressor(calibrate=True).fit(X_train, y_train), []
    for prediction in model.explain(X_test, explain="none", coverage=COVERAGE):
        interval = prediction["interval"] or {"lower": np.nan, "upper": np.nan}
        rows.append([prediction["value"], interval["lower"], interval["upper"]])
    return np.array(rows).T


def _score_intervals(y: np.ndarray, values: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> Metrics:
    """Compute coverage overall and in the extreme quintiles of `values`. NaN bounds count as not covering."""
    covered, quintile_size = ((lower <= y) & (y <= upper))[np.argsort(values)], len(y) // 5
    coverage = {
        "all": covered.mean(),
        "lowest": covered[:quintile_size].mean(),
        "highest": covered[-quintile_size:].mean(),
    }
    return {"rows": len(y), "width": np.nanmean(upper - lower), "no_interval": np.isnan(lower).mean(), **coverage}


def _measure_unseen_category(data_directory: Path, seed: int) -> Metrics:
    """Train toyota without Land Cruisers, and score half of them before and after retaining the other half."""
    X, y = load_dataset(data_directory, "toyota")
    is_unseen = X["model"] == "Land Cruiser"
    X_retained, X_test, y_retained, y_test = train_test_split(
        X[is_unseen], y[is_unseen], test_size=0.5, random_state=seed
    )
    with TemporaryDirectory() as directory:
        table_path = Path(directory, "toyota.csv")
        X.assign(price=y)[~is_unseen].to_csv(table_path, index=False)
        options = TrainOptions(target="price", methods=("twin",), seed=seed)
        model = train_version(Home(Path(directory, "home")), "toyota", table_path, options)
        rmse_before = root_mean_squared_error(y_test, model.predict(X_test))
        model.retain(X_retained, y_retained, confirm=True)
        return {"before": rmse_before, "after": root_mean_squared_error(y_test, model.predict(X_test))}


def _measure_temporal_split(data_directory: Path) -> Metrics:
    """Train bike-hourly up to August 2012 and score September."""
    path, target, ignored_columns = REGRESSION_TABLES["bike-hourly"]
    X = read_table(data_directory / path).drop(columns=list(ignored_columns))
    y = X.pop(target).to_numpy(float)
    is_train, is_test = X["dteday"] < "2012-09", X["dteday"].between("2012-09-01", "2012-09-30")
    values, lower, upper = _predict_intervals(X[is_train], y[is_train], X[is_test])
    return {"rmse": root_mean_squared_error(y[is_test], values), **_score_intervals(y[is_test], values, lower, upper)}


def _iter_measurements(
    data_directory: Path, table_names: Sequence[str], seed: int, parts: Sequence[str]
) -> Iterator[tuple[tuple[str, str, int, str], Callable[[], Metrics]]]:
    """Yield each measurement's values of KEY_FIELDS, and the function that performs it."""
    for table_name in table_names:
        trial = Trial(data_directory, table_name, seed)
        for learner_name in LEARNER_FACTORIES:
            if ("paper" if learner_name in PAPER_LEARNERS else "accuracy") in parts:
                yield ("accuracy", table_name, seed, learner_name), partial(trial.measure_accuracy, learner_name)
        if "intervals" in parts:
            yield ("intervals", table_name, seed, "twin"), trial.measure_twin_intervals
            yield ("intervals", table_name, seed, "catboost"), trial.measure_catboost_intervals
    if "cases" in parts:
        yield ("cases", "toyota", seed, "Land Cruisers"), partial(_measure_unseen_category, data_directory, seed)
        if seed == 1:
            yield ("cases", "bike-hourly", 1, "September"), partial(_measure_temporal_split, data_directory)


def _format_frame(frame: pd.DataFrame) -> str:
    def format_cell(value: float) -> str:
        if pd.isna(value):
            return ""
        return f"{value:,.0f}" if abs(value) >= 100 or value == round(value) else f"{value:#.3g}"

    return format_table(["", *frame.columns], ([name, *map(format_cell, row)] for name, row in frame.iterrows()))


def _average_over_seeds(results: pd.DataFrame, metric: str) -> pd.DataFrame:
    return results.pivot_table(metric, "table", "variant", sort=False)


def _format_accuracy(results: pd.DataFrame) -> str:
    rmse, seconds, cpu_seconds = (_average_over_seeds(results, name) for name in ("rmse", "seconds", "cpu_seconds"))
    if not {"catboost", "twin"} <= set(rmse):
        return _format_frame(rmse)
    twin = results[results["variant"] == "twin"].groupby("table")
    errors = rmse.assign(**{"g alone": twin["g_alone"].mean(), "random sources": twin["random_sources"].mean()})
    ratios = errors.drop(columns="catboost").div(rmse["catboost"], axis=0)
    summary = {
        "geometric mean": ratios.apply(gmean),
        "the same without airfoil and kin8nm": ratios.drop(LOW_NOISE_TABLES, errors="ignore").apply(gmean),
        "median": ratios.median(),
        "worst": ratios.max(),
        "tables below 1": (ratios < 1).sum(),
    }
    table = pd.concat([ratios, pd.DataFrame(summary).T])
    table.insert(0, "CatBoost's RMSE", rmse["catboost"])
    totals = {"all tables": seconds.sum(), "all tables, CPU": cpu_seconds.sum()}
    totals["relative to CatBoost"] = seconds.sum() / seconds["catboost"].sum()
    times = pd.concat([seconds, pd.DataFrame(totals).T]).assign(**{"twin's nte": twin["nte"].median()})
    return f"RMSE relative to CatBoost\n\n{_format_frame(table)}\n\nSeconds per fit\n\n{_format_frame(times)}"


def _format_intervals(results: pd.DataFrame) -> str:
    metrics = ["all", "lowest", "highest", "no_interval"]
    percentages = {
        variant: 100 * np.average(group[metrics], axis=0, weights=group["rows"])
        for variant, group in results.groupby("variant", sort=False)
    }
    widths = _average_over_seeds(results, "width")
    widths = widths.div(widths.get("catboost", 1), axis=0)
    table = pd.DataFrame(percentages, metrics).T
    table = table.assign(geometric_mean_width=widths.apply(gmean), max_width=widths.max())
    return f"90% intervals: coverage in percent, and width relative to CatBoost's\n\n{_format_frame(table)}"


def _format_cases(results: pd.DataFrame) -> str:
    return _format_frame(results.drop(columns=["part", "table", "seed"]).groupby("variant", sort=False).mean())


@click.command(help=__doc__)
@data_option
@click.option("--out", "output_path", type=Path, default="accuracy.jsonl", show_default=True)
@click.option(
    "--table", "tables", type=click.Choice(REGRESSION_TABLES), multiple=True, help="Default: all but flights."
)
@click.option("--part", "parts", type=click.Choice(PARTS), multiple=True, default=PARTS, help="Default: all.")
@click.option(
    "--seeds", type=click.IntRange(0), default=3, help="Splits per table. 0 only prints the content of --out."
)
def main(data_directory: Path, output_path: Path, tables: Sequence[str], parts: Sequence[str], seeds: int) -> None:
    records = [json.loads(line) for line in output_path.read_text().splitlines()] if output_path.exists() else []
    completed_keys = {tuple(record[name] for name in KEY_FIELDS) for record in records}
    for seed in range(1, seeds + 1):
        for key, measure in _iter_measurements(data_directory, tables or DEFAULT_TABLES, seed, parts):
            if key not in completed_keys:
                records.append(dict(zip(KEY_FIELDS, key, strict=True)) | measure())
                line = json.dumps(records[-1], default=float)
                click.echo(line, err=True)
                with output_path.open("a") as file:
                    print(line, file=file)
    for part, formatter in {
        "accuracy": _format_accuracy,
        "intervals": _format_intervals,
        "cases": _format_cases,
    }.items():
        if part_records := [record for record in records if record["part"] == part]:
            click.echo(formatter(pd.DataFrame(part_records)) + "\n")
