"""Evaluate the learning-curve studies: shape tests, forecasts and speed."""

import time
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.model_selection import GridSearchCV, learning_curve
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import KBinsDiscretizer, StandardScaler
from threadpoolctl import threadpool_limits

from deltamodels import learning_curves
from deltamodels.jobs.offline import run_studies
from deltamodels.studies.curves import shape_tests
from deltamodels.studies.curves.dataset import compute_anchors, make_dataset
from deltamodels.studies.curves.extrapolation import MIN_FORECAST_ANCHORS, Forecast
from deltamodels.studies.curves.spec import BUILTIN_LEARNERS, CurveSpec
from deltamodels.studies.kinds import load_study_data
from scripts.public_data import REGRESSION_TABLES, PublicTable, data_option
from scripts.reproduce_poster import FRIEDMAN, YEAST, build_poster_specs
from tests.studies.curves import simulation
from tests.studies.curves.simulation import ANCHORS, TEST_ROWS, simulate_fold_errors

CURVE_COUNT = 1000
EFFECT_SIZES = (0.01, 0.02, 0.04, 0.08, 0.16)
RESOLUTION = 1 / TEST_ROWS
TABLES = [
    *REGRESSION_TABLES.values(),
    *(PublicTable(fields["table"], fields["target"]) for fields in (YEAST, FRIEDMAN)),
    PublicTable("tables/credit-g.csv", "class"),
    PublicTable("tables/phoneme.csv", "Class"),
    PublicTable("tables/vehicle.csv", "Class"),
]

type PValues = dict[str, np.ndarray]
"""By test name, shape (curve_count,)."""


@click.group(help=__doc__)
def main() -> None:
    pass


def _test_null_curves(replicates: list[np.ndarray], resolution: float) -> PValues:
    """Test one or three `replicates` of the same true curves, each of shape (curve_count, fold_count, anchor_count)."""
    errors = replicates[0]
    p_values = {name: test(ANCHORS, errors, resolution).p_value for name, (test, _) in shape_tests.VIOLATIONS.items()}
    if len(replicates) > 1:
        p_values["crossing"] = shape_tests.detect_crossing(errors, replicates[1], resolution)
        p_values["best level"] = shape_tests.compare_with_best(np.stack(replicates, 1), resolution)[1][:, :, 6].min(1)
    decay = shape_tests.compare_decay_models(ANCHORS, errors)
    return p_values | {"exponential": decay.p_exponential, "power law": decay.p_power_law}


def _test_injected_effects(rng: np.random.Generator, effect_size: float, fold_count: int) -> PValues:
    """Inject each violation, with height `effect_size`, into power laws and run the test for it."""

    def sample_errors(true_errors: np.ndarray) -> np.ndarray:
        return simulate_fold_errors(rng, true_errors, fold_count)

    curves = simulation.sample_power_laws(rng, CURVE_COUNT)
    peaking, dipping, concave = curves.copy(), curves.copy(), curves.copy()
    peaking[:, 7] = curves[:, 6] + effect_size
    dipping[:, -4:] = curves[:, -5:-4] + effect_size * np.linspace(0.25, 1, 4)
    chord = curves[:, 6] + (curves[:, 8] - curves[:, 6]) * (ANCHORS[7] - ANCHORS[6]) / (ANCHORS[8] - ANCHORS[6])
    concave[:, 7] = chord + effect_size
    violating = {"not_monotone": peaking, "not_convex": concave, "peaking": peaking, "dipping": dipping}
    p_values = {
        name: test(ANCHORS, sample_errors(violating[name]), RESOLUTION).p_value
        for name, (test, _) in shape_tests.VIOLATIONS.items()
    }
    baseline, tilted = sample_errors(curves), sample_errors(curves + effect_size * np.linspace(1, -1, len(ANCHORS)))
    levels = np.stack([baseline, sample_errors(curves), sample_errors(curves + effect_size)], 1)
    exponentials = 0.2 + effect_size * np.exp((ANCHORS[0] - ANCHORS) / rng.uniform(30, 300, (CURVE_COUNT, 1)))
    return p_values | {
        "crossing": shape_tests.detect_crossing(baseline, tilted, RESOLUTION),
        "best level": shape_tests.compare_with_best(levels, RESOLUTION)[1][:, 2, 6],
        "exponential": shape_tests.compare_decay_models(ANCHORS, sample_errors(exponentials)).p_exponential,
    }


def _format_rejection_rates(results: dict[tuple, PValues]) -> str:
    rates = {
        key: {name: 100 * np.mean(p_values < shape_tests.ALPHA) for name, p_values in tests.items()}
        for key, tests in results.items()
    }
    return pd.DataFrame(rates).T.round(1).to_string()


@main.command("shapes")
def evaluate_shape_tests() -> None:
    """Print the false positive rate and the power of each shape test, in percent of 1,000 simulated curves."""
    rng, null_results, effect_results = np.random.default_rng(0), {}, {}
    families = {
        "power law": simulation.sample_power_laws,
        "exponential": simulation.sample_exponentials,
        "flat": simulation.sample_constant_curves,
    }
    for fold_count in (5, 25):
        for family, generate_curves in families.items():
            curves = generate_curves(rng, CURVE_COUNT)
            replicates = [simulate_fold_errors(rng, curves, fold_count) for _ in range(3)]
            null_results[fold_count, family] = _test_null_curves(replicates, RESOLUTION)
        errors = simulation.simulate_least_squares_errors(rng, CURVE_COUNT, fold_count // 5)
        null_results[fold_count, "least squares"] = _test_null_curves([errors], 0)
        for effect_size in EFFECT_SIZES:
            effect_results[fold_count, effect_size] = _test_injected_effects(rng, effect_size, fold_count)
    click.echo(f"False positives\n{_format_rejection_rates(null_results)}")
    click.echo(f"\nPower\n{_format_rejection_rates(effect_results)}")


def _backtest_long_range(errors: pd.DataFrame) -> dict[str, int]:
    """Forecast the last anchor of `errors` (folds by anchors) from the anchors up to a half and a tenth of it."""
    results, mean_errors, anchors = {}, errors.mean().to_numpy(), errors.columns.to_numpy(float)
    for factor in (2, 10):
        is_known = anchors <= anchors[-1] / factor
        if is_known.sum() >= MIN_FORECAST_ANCHORS:
            band = Forecast.from_errors(anchors[is_known], errors.to_numpy()[:, is_known]).predict_band(anchors[-1:])
            lower, forecast_error, upper = np.ravel(band) - mean_errors[-1]
            results[f"{factor}x in band"] = int(lower <= 0 <= upper)
            results[f"{factor}x beats"] = int(abs(forecast_error) < abs(mean_errors[is_known][-1] - mean_errors[-1]))
    return results


@main.command("extrapolation")
@data_option
@click.option("--learner", "learners", multiple=True, default=["linear_svm", "decision_tree"], show_default=True)
@click.option("--sample", default=5000, show_default=True, help="The maximum number of rows per table.")
def evaluate_forecasts(data_directory: Path, learners: tuple[str, ...], sample: int) -> None:
    """Forecast each table's last two anchors from the earlier ones."""
    rows = []
    for path, target, ignored_columns in TABLES:
        with threadpool_limits(1):
            study = learning_curves(
                data_directory / path, target, list(learners), ignore=ignored_columns, sample=sample
            )
        for curve in study.summary["curves"]:
            cells = study.cells[study.cells["learner"] == curve["name"]]
            long_range = _backtest_long_range(cells.pivot(index="fold", columns="anchor", values="test_error"))
            rows.append({"learner": curve["name"], "table": path, **curve["extrapolation"]["backtest"], **long_range})
    for learner, group in pd.DataFrame(rows).groupby("learner"):
        ratios = group["forecast_miss"] / group["last_value_miss"]
        click.echo(f"\n{group.assign(ratio=ratios).round(4).to_string(index=False)}")
        click.echo(f"{learner} beats the last value on {(ratios < 1).sum()} of {len(group)} tables.")
        click.echo(f"Median ratio: {ratios.median():.2f}\n{group.filter(regex='band|beats').agg(['sum', 'count'])}")


def _run_scikit_learn(spec: CurveSpec, data_directory: Path, workers: int) -> np.ndarray:
    """Return the flattened test errors (curve, fold, anchor) for the rows, folds, anchors and grid of `spec`."""
    table = load_study_data(spec, {"table": data_directory / spec.table}).table
    svm, errors = BUILTIN_LEARNERS["linear_svm"]["classification"], []
    for _, distribution, level, binned_count, component_count in spec.list_conditions():
        dataset, steps = make_dataset(spec, table, spec.seeds[0], distribution, level), [StandardScaler()]
        if spec.binning and binned_count:
            discretizer = KBinsDiscretizer(spec.binning.bins, encode="ordinal", strategy="uniform")
            steps.insert(0, make_column_transformer((discretizer, slice(binned_count)), remainder="passthrough"))
        if component_count:
            steps.append(PCA(component_count))
        steps.append(svm.build_estimator())
        search = GridSearchCV(make_pipeline(*steps), {"linearsvc__C": svm.grid}, cv=spec.tuning_folds)
        X, y, anchors = dataset.train_features.values, dataset.target.values, compute_anchors(spec, len(table))
        with warnings.catch_warnings(action="ignore"):
            scores = learning_curve(search, X, y, train_sizes=anchors, cv=dataset.folds, n_jobs=workers)[2]
        errors.append(1 - scores.T)
    return np.ravel(errors)


@main.command("speed")
@data_option
@click.option("--workers", default=2, show_default=True)
def compare_speed(data_directory: Path, workers: int) -> None:
    """Time the poster's 17 curves at five folds, with reports, against `learning_curve` around `GridSearchCV`."""
    specs = build_poster_specs(seed_count=1)
    with TemporaryDirectory() as directory:
        start_time = time.perf_counter()
        run_studies([(spec, Path(directory, name)) for name, spec in specs.items()], workers, data_directory)
        seconds = time.perf_counter() - start_time
        errors = np.concatenate([pd.read_csv(Path(directory, name, "results.csv"))["test_error"] for name in specs])
    start_time = time.perf_counter()
    expected_errors = np.concatenate([_run_scikit_learn(spec, data_directory, workers) for spec in specs.values()])
    peer_seconds, deviations = time.perf_counter() - start_time, np.abs(errors - expected_errors)
    click.echo(f"deltamodels {seconds:.1f} s, scikit-learn {peer_seconds:.1f} s: {peer_seconds / seconds:.1f}× speedup")
    click.echo(f"{(deviations < 1e-9).sum():,} of {len(deviations):,} test errors are equal.")
    click.echo(f"Mean absolute difference: {np.nanmean(deviations):.5f}")
