"""Storage of uploaded tables and model archives. A subprocess reads those that could exhaust a worker's memory."""

import errno
import json
import os
from pathlib import Path
from typing import Any

from deltamodels import errors
from deltamodels.jobs.executors.base import FINAL_STEP, Failed, Finished, ProgressCallback, Task
from deltamodels.jobs.executors.local import SingleWorkerExecutor
from deltamodels.registry.archive import import_model
from deltamodels.storage.filesystem import Home
from deltamodels.storage.table_store import StoredTable, store_table
from deltamodels.tables.options import ReadOptions

MAX_IN_PROCESS_BYTES = 2 << 20
PACKED_SIGNATURES = (b"\x1f\x8b", b"PK\x03\x04", b"PAR1", b"\xd0\xcf\x11\xe0")
"""Of gzip, zip, Parquet and xls files, whose size does not bound that of their table."""

_executor = SingleWorkerExecutor(f"{__name__}:run_upload_task")


def store_uploaded_table(home: Home, name: str, path: Path, options: ReadOptions) -> StoredTable:
    """Call `store_table` with these arguments, in a subprocess unless `path` is a small text file."""
    with path.open("rb") as file:
        is_packed = file.read(4).startswith(PACKED_SIGNATURES)
    if not is_packed and path.stat().st_size <= MAX_IN_PROCESS_BYTES:
        return store_table(home, name, path, options)
    return StoredTable.model_validate_json(_run_in_subprocess("table", home, name, path, options.model_dump_json()))


def import_uploaded_model(home: Home, name: str, path: Path, key_name: str | None) -> None:
    """Call `import_model` with these arguments in a subprocess."""
    _run_in_subprocess("import", home, name, path, key_name)


def _run_in_subprocess(kind: str, home: Home, name: str, path: Path, payload: str | None) -> Any:
    """Return the result of the task of `kind`, or raise the DeltaModelsError or OSError that it raised."""
    request = {"name": name, "path": str(path.absolute())}
    outcome = _executor.run_task(Task("upload", FINAL_STEP, 0, kind, str(home.root.absolute()), request, payload))
    _executor.close()  # Returns the memory to the operating system.
    if isinstance(outcome, Failed):
        raise RuntimeError(f"The upload subprocess failed with {outcome.code}.")
    if not isinstance(outcome, Finished):
        message = f"The subprocess that read the upload terminated ({outcome.reason})."
        raise errors.UnavailableError(message, code="resources_exhausted")
    reply = json.loads(outcome.data)
    if "os_error" in reply:
        raise OSError(*reply["os_error"])
    if "error_type" in reply:
        raise getattr(errors, reply["error_type"])(reply["message"], code=reply["code"])
    return reply["result"]


def run_upload_task(task: Task, report_progress: ProgressCallback) -> bytes:
    """Run `task` and return its result or error as JSON. This is the subprocess side of `_run_in_subprocess`."""
    arguments = Home(Path(task.directory)), task.request["name"], Path(task.request["path"])
    reply: dict[str, Any] = {"result": None}
    try:
        if task.kind == "import":
            import_model(*arguments, task.payload)
        else:
            reply["result"] = store_table(*arguments, ReadOptions.model_validate_json(task.payload)).model_dump_json()
    except errors.DeltaModelsError as error:
        error_type = next(base for base in type(error).__mro__ if base.__module__ == errors.__name__)
        reply = {"error_type": error_type.__name__, "message": str(error), "code": error.code}
    except OSError as error:
        reply = {"os_error": [error.errno, error.strerror, error.filename and str(error.filename)]}
    except MemoryError:
        reply = {"os_error": [errno.ENOMEM, os.strerror(errno.ENOMEM)]}
    return json.dumps(reply).encode()
