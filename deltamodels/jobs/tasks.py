"""Studies and trainings as jobs: how their requests are built, and how a worker process runs their tasks.

Each job has private copies of its tables, so that changes to the originals do not affect it.
"""

import json
import os
import shutil
from collections.abc import Callable, Mapping
from functools import lru_cache
from io import BytesIO
from pathlib import Path
from typing import Any, Literal

import orjson
import pyarrow as pa

from deltamodels._runtime import require_tensorflow
from deltamodels.errors import ConflictError, CorruptDataError, quote_value
from deltamodels.jobs.executors.base import FINAL_STEP, Finished, ProgressCallback, Task
from deltamodels.jobs.executors.local import SingleWorkerExecutor
from deltamodels.jobs.queue import JobQueue, TaskQueue
from deltamodels.jobs.schemas import Job, JobRequest, JobUnit
from deltamodels.options import validate_options
from deltamodels.preprocessing.schema import fit_schema
from deltamodels.storage.filesystem import Home, compute_checksum, move_atomically
from deltamodels.studies import outputs
from deltamodels.studies.kinds import StudyData, StudyUnit, get_study_kind, load_study_data, parse_spec
from deltamodels.studies.spec import StudySpec
from deltamodels.training.inheritance import find_live_bundle, load_version_cases, load_version_table
from deltamodels.training.options import TrainOptions, VersionOptions

OUTPUTS_DIRECTORY = "outputs"

PreviewName = Literal["results.csv", "summary.json"]
StoreInput = Callable[[str, Path], Path]  # Copies the named table into a directory and returns the copy's path.

# By study kind, the versions that were installed when this worker process first imported the libraries.
_imported_numerics: dict[str, dict[str, str]] = {}
# In a server thread, rendering a preview would hold the GIL and delay predictions.
_preview_executor = SingleWorkerExecutor(f"{__name__}:run_preview_task", niceness=5)


def copy_input(source_path: Path, directory: Path) -> Path:
    """Copy `source_path`, a file that the user may edit in place, into `directory` and return the new path."""
    directory.mkdir(exist_ok=True)
    return shutil.copyfile(source_path, directory / source_path.name)


def link_input(source_path: Path, directory: Path) -> Path:
    """Hard-link the immutable `source_path` into `directory`, or copy it if that fails, and return the new path."""
    directory.mkdir(exist_ok=True)
    try:
        os.link(source_path, directory / source_path.name)
    except OSError:
        return copy_input(source_path, directory)
    return directory / source_path.name


def describe_inputs(paths: Mapping[str, Path]) -> dict[str, dict[str, str]]:
    """Return the `tables` entry of a job's request: the file name and checksum of each of `paths`."""
    return {field: {"file": path.name, "sha256": compute_checksum(path)} for field, path in paths.items()}


def verify_inputs(job_directory: Path, request: Mapping[str, Any]) -> dict[str, Path]:
    """Check the tables in `job_directory` against the checksums in `request`, and return their paths by field."""
    paths = {field: job_directory / field / table["file"] for field, table in request["tables"].items()}
    for field, path in paths.items():
        if not path.is_file() or compute_checksum(path) != request["tables"][field]["sha256"]:
            message = f"The job's copy of {quote_value(field)} is missing or changed; submit the job again."
            raise CorruptDataError(message, code="corrupt_file")
    return paths


def plan_study(spec: StudySpec, paths: Mapping[str, Path]) -> list[StudyUnit]:
    """Validate `spec` against the tables at `paths` and return its units."""
    return get_study_kind(spec).plan(spec, load_study_data(spec, paths))


def build_study_request(spec: StudySpec, store_input: StoreInput, job_directory: Path) -> JobRequest:
    """Store the tables of `spec` in `job_directory` with `store_input`, plan the study, and record its numerics."""
    kind = get_study_kind(spec)
    if kind.needs_tensorflow(spec):
        require_tensorflow()
    paths = {field: store_input(name, job_directory / field) for field, name in spec.tables().items()}
    data = load_study_data(spec, paths)
    units = [JobUnit(unit._asdict(), unit.cells, unit.cost, unit.affinity) for unit in kind.plan(spec, data)]
    request = {
        "spec": spec.model_dump(mode="json"),
        "tables": describe_inputs(paths),
        "readings": data.describe_tables(),
        "numerics": outputs.get_numerics_versions(spec),
    }
    return JobRequest("study", spec.table, request, units)


def build_training_request(
    model_name: str,
    table_name: str | None,
    options: TrainOptions,
    store_input: StoreInput,
    job_directory: Path,
    key: str | None = None,
) -> JobRequest:
    """Store `table_name` in `job_directory` with `store_input`, and check that `options` can read and encode it.

    Without `table_name`, the job trains on the cases that `model_name` has when it starts. `key` names the API key.
    """
    live_bundle = find_live_bundle(Home(job_directory.parents[1]), model_name)
    require_tensorflow()
    names = {"table": table_name, "test_table": options.split.table}
    paths = {field: store_input(name, job_directory / field) for field, name in names.items() if name is not None}
    if table_name is None:
        table, _, resolved_options = load_version_cases(model_name, live_bundle, options)
    else:
        table, resolved_options = load_version_table(live_bundle, paths["table"], options)
    fit_schema(table, resolved_options.scaling)
    request = {"model": model_name, "table": table_name, "options": options.model_dump(mode="json", exclude_unset=True)}
    return JobRequest("training", model_name, request | {"tables": describe_inputs(paths), "key": key})


def get_cell_options(study: Job, job_directory: Path, cell: Mapping[str, Any] | None) -> TrainOptions:
    """Return the options that train `cell` of `study`. None selects the best cell of the summary in `job_directory`."""
    spec = parse_spec(study.request["spec"])
    if cell is None:
        if study.state != "succeeded":
            raise ConflictError(f"A {study.state} study has no best cell; specify a cell.", code="job_not_finished")
        cell = orjson.loads((job_directory / OUTPUTS_DIRECTORY / "summary.json").read_bytes()).get("best_cell") or {}
    return validate_options(TrainOptions, get_study_kind(spec).train_options(spec, cell))


def read_finished_cells(queue: JobQueue, study: Job) -> pa.Table:
    """Return the cells of the finished units of `study` from `queue`, in plan order."""
    spec = parse_spec(study.request["spec"])
    kind = get_study_kind(spec)
    tables = [
        pa.ipc.open_stream(data).read_all() if error is None else kind.failed_cells(spec, StudyUnit(**payload), error)
        for payload, data, error in queue.iter_finished_units(study.id)
    ]
    return pa.concat_tables(tables or [kind.columns.empty_table()]).combine_chunks()


def render_preview(queue_directory: Path, job_id: str, name: PreviewName) -> bytes:
    """Render the file `name` from the finished cells of the study `job_id` in `queue_directory`, in a subprocess."""
    task = Task(job_id, FINAL_STEP, 0, "study", str(queue_directory.absolute() / job_id), request={}, payload=name)
    outcome = _preview_executor.run_task(task)
    if isinstance(outcome, Finished):
        return outcome.data
    with JobQueue(queue_directory) as queue:
        queue.get(job_id)  # Raises NotFoundError if the cause is that the job was deleted.
    raise CorruptDataError(f"Rendering the partial {name} failed ({outcome.reason}); try again.", code="preview_failed")


def run_preview_task(task: Task, report_progress: ProgressCallback) -> bytes:
    """Return the contents of the file that `task.payload` names. This is the worker side of `render_preview`."""
    spec, cells, provenance = _load_study_results(task)
    if task.payload == "results.csv":
        buffer = BytesIO()
        outputs.write_results(cells, buffer)
        return buffer.getvalue()
    summary = {"partial": True, **outputs.build_summary(spec, cells, provenance)}
    return orjson.dumps(summary, option=orjson.OPT_SERIALIZE_NUMPY)


def run_task(task: Task, report_progress: ProgressCallback) -> bytes:
    """Run `task` and return a unit's cells as an Arrow stream, or a final step's result as JSON."""
    if task.is_final:
        run_final_step = _train_model if task.kind == "training" else _write_report
        return json.dumps(run_final_step(task, report_progress)).encode()
    spec, data = _load_study_inputs(task.directory, json.dumps(task.request))
    cells = get_study_kind(spec).run_unit(spec, data, StudyUnit(**task.payload))
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, cells.schema) as writer:
        writer.write_table(cells)
    return bytes(sink.getvalue())


@lru_cache(maxsize=2)
def _load_study_inputs(job_directory: str, request_json: str) -> tuple[StudySpec, StudyData]:
    request = json.loads(request_json)
    spec = parse_spec(request["spec"])
    # Libraries can be upgraded while a server runs, so the worker checks the versions that it imported.
    numerics = _imported_numerics.setdefault(spec.kind, outputs.get_numerics_versions(spec))
    if differences := outputs.diff_library_versions(request["numerics"], numerics):
        changes = ", ".join(f"{name} from {old} to {new}" for name, old, new in differences)
        raise CorruptDataError(
            f"Library versions changed after the study was submitted ({changes}), and their results cannot be mixed. "
            "The finished cells are kept; submit the study again for complete results.",
            code="library_version_changed",
        )
    return spec, load_study_data(spec, verify_inputs(Path(job_directory), request))


def _load_study_results(task: Task) -> tuple[StudySpec, pa.Table, dict[str, Any]]:
    """Return the spec, finished cells and provenance. The provenance has the numerics that computed the cells."""
    with JobQueue(Path(task.directory).parent) as queue:
        study = queue.get(task.job_id)
        cells = read_finished_cells(queue, study)
    spec = parse_spec(study.request["spec"])
    checksums = {field: table["sha256"] for field, table in study.request["tables"].items()}
    provenance = outputs.build_provenance(spec, checksums, study.request["readings"])
    return spec, cells, provenance | {"versions": provenance["versions"] | study.request["numerics"]}


def _write_report(task: Task, report_progress: ProgressCallback) -> dict[str, Any]:
    report_progress(0, "writing the report")
    spec, cells, provenance = _load_study_results(task)
    for stale_directory in Path(task.directory).glob(f"{OUTPUTS_DIRECTORY}*"):
        shutil.rmtree(stale_directory)
    staging_directory = Path(task.directory, f"{OUTPUTS_DIRECTORY}-{task.attempt}")
    paths = outputs.write_outputs(spec, cells, provenance, staging_directory)
    move_atomically(staging_directory, Path(task.directory, OUTPUTS_DIRECTORY))
    return {"files": [path.name for path in paths], "failed_cells": len(cells) - cells["error"].null_count}


def _train_model(task: Task, report_progress: ProgressCallback) -> dict[str, Any]:
    """Publish one version. It records the job id, so a retry after publication returns it and adds no other."""
    report_progress(0, "starting")
    from deltamodels.training.pipeline import train_version

    job_directory = Path(task.directory)
    paths = verify_inputs(job_directory, task.request)

    def disable_cancellation() -> None:
        with TaskQueue(job_directory.parent) as queue:
            queue.disable_cancellation(task)

    model = train_version(
        Home(job_directory.parents[1]),
        task.request["model"],
        paths.get("table"),
        VersionOptions.model_validate(task.request["options"]),
        report_progress,
        job_id=task.job_id,
        key_name=task.request["key"],
        before_publish=disable_cancellation,
        test_path=paths.get("test_table"),
    )
    manifest = model.manifest
    return {
        "model": model.name,
        "version": model.version,
        "live": not manifest.waiting,
        "unfit_edits": manifest.unfit,
        **manifest.model_dump(include={"waiting", "waiting_codes", "notes", "note_codes", "warnings", "warning_codes"}),
    }
