"""The training pipeline, from a table to a published version.

Each method is fitted without the test rows, which give its scores and calibrate its intervals. With a date feature, a
second fit holds out the latest rows. The stored fit repeats the first on all rows, with the options selected there.
All methods finish a stage before the next starts, so only one stage's training set is in memory.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import numpy as np

from deltamodels._runtime import require_tensorflow
from deltamodels.errors import Diagnostic, InputError, TrainingError, get_codes, quote_value
from deltamodels.methods import METHODS
from deltamodels.model import Model, load_model
from deltamodels.prediction.intervals import TemporalCalibration
from deltamodels.prediction.predictor import PredictOptions, Predictor
from deltamodels.prediction.queries import Queries
from deltamodels.registry.edit_replay import ReplayResult, replay_edits
from deltamodels.registry.model_cache import load_snapshot
from deltamodels.registry.outliers import list_unconfirmed_outliers
from deltamodels.registry.promotion import publish_version
from deltamodels.storage.bundle import read_bundle, write_bundle
from deltamodels.storage.filesystem import Home, check_name, create_staging_directory
from deltamodels.storage.manifest import Evaluation, Manifest, MethodRecord, Scatter
from deltamodels.storage.repository import ModelDirectory, translate_disk_full
from deltamodels.tables.loading import load_test_table
from deltamodels.tables.table import Table
from deltamodels.training.data_checks import check_data_quality
from deltamodels.training.dataset import HeldOut, TrainingSet
from deltamodels.training.evaluation import MIN_ROWS_TO_HOLD_OUT, evaluate_methods
from deltamodels.training.file_options import find_reading_blockers
from deltamodels.training.inheritance import find_live_bundle, load_version_cases, load_version_table
from deltamodels.training.options import FitOptions, TrainOptions
from deltamodels.training.outlier_exclusion import (
    build_stored_predictor,
    describe_outliers,
    exclude_cases,
    exclude_test_outliers,
    find_outliers,
)
from deltamodels.training.splits import Split, split_by_time, split_rows
from deltamodels.training.trainer import FitResult, StageCallback, check_case_count, fit_method, run_per_method

TEST_SIZE = 0.2
TEST_STAGE, TEMPORAL_STAGE, REFIT_STAGE = "testing", "testing on the latest rows", "fitting all rows"


class TrainingResult(NamedTuple):
    """The final fit of each method, and the test results if there were enough rows to hold out."""

    fits: dict[str, FitResult]
    evaluation: Evaluation | None = None
    latest_evaluation: Evaluation | None = None
    scatter: Scatter | None = None


def train_version(
    home: Home,
    name: str,
    table_path: Path | None,
    options: TrainOptions,
    progress: StageCallback = lambda fraction, stage: None,
    *,
    test_path: Path | None = None,
    job_id: str | None = None,
    key_name: str | None = None,
    before_publish: Callable[[], None] = lambda: None,
) -> Model:
    """Train a version of model `name` on `table_path` with its case edits replayed, or on its cases if that is None.

    Unset `options` are inherited from the live version. The new version goes live unless `manifest.waiting` lists a
    blocker. `test_path` is the file that `options.split.table` names. A `job` that runs again adds no second version.
    """
    directory = ModelDirectory(name, home.models / check_name(name))
    require_tensorflow()
    version = directory.find_job_version(job_id) if job_id else None
    if version is None:
        progress(0, "reading the table")
        replay, options = _load_training_rows(home, directory, table_path, options)
        test_table = None if test_path is None else load_test_table(test_path, options, replay.table)
        with translate_disk_full(), create_staging_directory(home.staging) as bundle_path:
            _train_bundle(directory, bundle_path, replay, test_table, options, progress, job_id)
            version = publish_version(
                directory,
                bundle_path,
                origin=replay.origin,
                aliases=replay.aliases,
                key_name=key_name,
                before_commit=before_publish,
            )
    return load_model(name, home.root, version)


def fit_and_evaluate(
    methods: Sequence[str],
    dataset: TrainingSet,
    options: FitOptions,
    split: Split,
    test_table: Table | None = None,
    report: StageCallback = lambda fraction, stage: None,
) -> TrainingResult:
    """Score, calibrate and refit `methods` on `dataset`. `test_table` is the table that `split` names, if any."""
    date_index = None if split.time else _find_date_feature(dataset)
    is_tested = split != Split() or len(dataset) >= MIN_ROWS_TO_HOLD_OUT
    is_enabled = {TEST_STAGE: is_tested, TEMPORAL_STAGE: date_index is not None, REFIT_STAGE: split.table is None}
    stages = [stage for stage in is_enabled if is_enabled[stage]]

    def build_callback(stage: str) -> StageCallback:
        return lambda fraction, method: report((stages.index(stage) + fraction) / len(stages), f"{method}: {stage}")

    def fit_all_rows(options_by_method: dict[str, FitOptions]) -> dict[str, FitResult]:
        return run_per_method(
            lambda method, progress: fit_method(method, dataset, options_by_method[method], progress),
            methods,
            build_callback(REFIT_STAGE),
        )

    if not is_tested:
        return TrainingResult(fit_all_rows(dict.fromkeys(methods, options)))
    held_out = hold_out_rows(dataset, split, options.seed, test_table)
    test = evaluate_methods(methods, held_out, split, options, build_callback(TEST_STAGE))
    del held_out  # Frees this stage's training set.
    latest, temporal = None, {}
    if date_index is not None:
        time_split = Split(time=dataset.schema.features[date_index].column.name)
        held_out = dataset.hold_out(*split_by_time(dataset.parsed[:, date_index], TEST_SIZE))
        latest = evaluate_methods(methods, held_out, time_split, options, build_callback(TEMPORAL_STAGE))
        del held_out
        temporal = {method: TemporalCalibration(date_index, latest.calibrations[method]) for method in methods}
    fits = test.fits if split.table else fit_all_rows({method: fit.options for method, fit in test.fits.items()})
    for method, fit in fits.items():
        fitted = replace(fit.fitted, calibration=test.calibrations[method], temporal_calibration=temporal.get(method))
        fits[method] = replace(fit, fitted=replace(fitted, masked_calibration=test.masked_calibrations.get(method)))
    return TrainingResult(fits, test.evaluation, latest.evaluation if latest else None, test.scatter)


def hold_out_rows(dataset: TrainingSet, split: Split, seed: int, test_table: Table | None = None) -> HeldOut:
    """Return the test rows that `split` selects from `dataset` or `test_table`, with their training set."""
    if split.table is not None:
        if test_table is None:
            raise InputError(f"Test table {quote_value(split.table)} was not provided.", code="table_required")
        return dataset.build_held_out(test_table)
    if split == Split():
        return dataset.hold_out(*dataset.split_randomly(TEST_SIZE, seed))
    train_rows, test_rows = split_rows(dataset.table, split, TEST_SIZE, seed)
    if len(train_rows) < 2:
        message = f"Split {quote_value(split)} leaves only 1 training row. Use another split."
        raise InputError(message, code="too_few_training_rows")
    return dataset.hold_out(train_rows, test_rows)


def _find_date_feature(dataset: TrainingSet) -> int | None:
    """Return the index of the visible date with the latest maximum: a sale date follows a birth or build date."""
    candidates = []
    for index, (feature, times) in enumerate(zip(dataset.schema.features, dataset.parsed.T, strict=True)):
        if feature.column.kind == "date" and feature.column.role == "feature":
            train_rows, test_rows = split_by_time(times, TEST_SIZE)
            if len(train_rows) >= MIN_ROWS_TO_HOLD_OUT and len(test_rows):
                candidates.append((np.isnan(times).mean() > 0.5, -feature.high, index))  # Sparse columns rank last.
    return min(candidates)[-1] if candidates else None


def _load_training_rows(
    home: Home, directory: ModelDirectory, table_path: Path | None, overrides: TrainOptions
) -> tuple[ReplayResult, TrainOptions]:
    live = find_live_bundle(home, directory.name)
    with directory.add_error_context() if live else nullcontext():  # The model can be deleted while it is read.
        if table_path is None:
            table, ids, options = load_version_cases(directory.name, live, overrides)
            assert live is not None
            load_snapshot(directory, int(live.directory.name))  # Verifies the files that the cases were read from.
            return replay_edits(directory, table, (ids, live.manifest.revision)), options
        table, options = load_version_table(live, table_path, overrides)
        replay = replay_edits(directory, table) if directory.exists() else ReplayResult(table)
        if live is not None:
            replay.promotion_blockers += find_reading_blockers(live, table, overrides, options)
        return replay, options


def _train_bundle(
    directory: ModelDirectory,
    bundle_path: Path,
    replay: ReplayResult,
    test_table: Table | None,
    options: TrainOptions,
    progress: StageCallback,
    job: str | None,
) -> None:
    if not len(replay.table):
        raise InputError("No training rows remain after removing the forgotten cases.", code="too_few_rows")
    dataset = TrainingSet(replay.table, options.scaling, replay.ids)
    table, ids = dataset.table, dataset.ids
    outlier_ids = list_unconfirmed_outliers(directory, table.target, find_outliers(dataset), replay.revision)
    dataset = exclude_cases(dataset, outlier_ids)
    outlier_warnings = [describe_outliers(outlier_ids)] if outlier_ids else []
    if test_table is not None:
        test_table, test_warnings = exclude_test_outliers(dataset, test_table)
        outlier_warnings += test_warnings
    methods = options.methods or tuple(METHODS)
    for method in methods:
        check_case_count(method, len(dataset), options)
    result = fit_and_evaluate(methods, dataset, options, options.split, test_table, progress)
    progress(1, "writing the bundle")
    fitted_methods = {name: fit.fitted for name, fit in result.fits.items()}
    predictor = build_stored_predictor(dataset, table, ids, fitted_methods, options.refuse_beyond)
    notes, warnings = (*replay.table.notes, *replay.notes), (*outlier_warnings, *check_data_quality(dataset))
    if test_table is not None:
        notes += tuple(Diagnostic(f"In the test table: {note}", code=note.code) for note in test_table.notes)
    manifest = Manifest(
        created=datetime.now(UTC),
        table_hash=replay.table.digest,
        sheets=replay.table.sheets,
        options=options.model_dump(mode="json"),
        libraries={name: metadata.version(name) for name in ("deltamodels", "numpy", "onnxruntime", "tf2onnx")},
        methods={
            method: MethodRecord(nte=fit.fitted.nte, ntr=fit.options.ntr, epochs=fit.options.epochs)
            for method, fit in result.fits.items()
        },
        evaluation=result.evaluation,
        latest_evaluation=result.latest_evaluation,
        scatter=result.scatter,
        unlike_beyond=predictor.novelty_threshold,
        notes=notes,
        note_codes=get_codes(notes),
        warnings=warnings,
        warning_codes=get_codes(warnings),
        outliers=tuple(outlier_ids),
        job=job,
        revision=replay.revision,
        unfit=replay.incompatible_edits,
        waiting=tuple(replay.promotion_blockers),
        waiting_codes=get_codes(replay.promotion_blockers),
    )
    write_bundle(bundle_path, predictor, table, manifest)
    _verify_predictions(read_bundle(bundle_path)[0], predictor)


def _verify_predictions(stored: Predictor, trained: Predictor) -> None:
    sample = trained.cases.parsed[:: max(1, len(trained.cases) // 200)]
    for method in trained.fitted_methods:
        actual = stored.predict_batch(Queries(sample), PredictOptions(method=method)).values
        expected = trained.predict_batch(Queries(sample), PredictOptions(method=method)).values
        if not np.allclose(actual, expected, rtol=0, atol=1e-4 * trained.schema.target.scale):
            message = f"The stored method {method} predicts differently from the trained one. Nothing was published."
            raise TrainingError(message, code="export_mismatch")
