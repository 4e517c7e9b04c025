"""Routes that describe, train, promote, delete, export and import models."""

from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryFile

from anyio import to_thread
from fastapi import APIRouter, Request
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, ConfigDict, Field, StrictBool

from deltamodels.jobs.schemas import Job, JobRequest
from deltamodels.jobs.tasks import build_training_request
from deltamodels.registry import archive, promotion
from deltamodels.registry.descriptions import ModelDescription, describe_model, read_scatter
from deltamodels.registry.hidden_columns import find_exposure
from deltamodels.storage.filesystem import check_name
from deltamodels.storage.manifest import Scatter, VersionInfo
from deltamodels.storage.table_store import merge_upload_options
from deltamodels.training.options import VersionOptions
from deltamodels_api.auth import requires
from deltamodels_api.dependencies import (
    BINARY_CONTENT,
    FILE_REQUEST_BODY,
    HomeDep,
    KeyNameDep,
    LiveModelDep,
    ModelDirectoryDep,
    ServiceDep,
    stage_upload,
)
from deltamodels_api.responses import ClosingStreamingResponse, iter_file_chunks
from deltamodels_api.routes.jobs import JobSubmissionRoute, SubmitterDep
from deltamodels_api.uploads import import_uploaded_model

router = APIRouter(prefix="/v1/models", tags=["models"], route_class=JobSubmissionRoute)


class DamagedModel(BaseModel):
    """A model that cannot be loaded, with the message and code of the error."""

    name: str
    error: str
    code: str


class ModelList(BaseModel):
    """All stored models."""

    models: list[ModelDescription]
    damaged: list[DamagedModel]


class PromotionRequest(BaseModel):
    """The optional body of a promotion or a rollback."""

    model_config = ConfigDict(extra="forbid")

    confirm: StrictBool = Field(False, description="Accept a version that shows a column which is now hidden.")


class TrainingRequest(VersionOptions):
    """The table and options of a new version."""

    table: str | None = Field(None, description="The name of an uploaded table. Default: the model's current cases.")


@router.get("")
@requires("any_key")
def list_models(service: ServiceDep) -> ModelList:
    """Describe every model, and list those that cannot be loaded."""
    descriptions, errors = service.model_catalog.describe_models()
    damaged = [DamagedModel(name=name, error=str(error), code=error.code) for name, error in errors.items()]
    return ModelList(models=descriptions, damaged=damaged)


@router.get("/{name}")
@requires("any_key")
def read_model(model: LiveModelDep) -> ModelDescription:
    """Return the versions, methods, columns and held-out scores of the model `name`."""
    return describe_model(model)


@router.delete("/{name}", status_code=204)
@requires("change")
def delete_model(directory: ModelDirectoryDep) -> None:
    """Delete the model `name` with all its versions, its edits and its log."""
    promotion.delete_model(directory)


@router.post("/{name}/versions", status_code=202)
@requires("change")
def train_version(
    name: str, body: TrainingRequest, home: HomeDep, submitter: SubmitterDep, key_name: KeyNameDep
) -> Job:
    """Queue the training of a new version of the model `name`. Omitted options default to the live version's.

    The job's `result` has the version number, and either `live` or the reasons why it is `waiting` for promotion.
    """
    options = VersionOptions.model_validate(body.model_dump(exclude={"table"}, exclude_unset=True))

    def build_request(job_directory: Path) -> JobRequest:
        merged_options = options if body.table is None else merge_upload_options(home, body.table, options)
        return build_training_request(name, body.table, merged_options, submitter.link_table, job_directory, key_name)

    return submitter.submit_job(body, build_request)


@router.post("/{name}/versions/{version}/promote")
@requires("change")
def promote_version(
    version: int, directory: ModelDirectoryDep, key_name: KeyNameDep, body: PromotionRequest | None = None
) -> VersionInfo:
    """Make `version` live. Every worker uses it from its next request."""
    return promotion.promote_version(directory, version, key_name, confirm=bool(body and body.confirm))


@router.post("/{name}/rollback")
@requires("change")
def roll_back(directory: ModelDirectoryDep, key_name: KeyNameDep, body: PromotionRequest | None = None) -> VersionInfo:
    """Restore the previous live version of the model `name`. Case edits are kept."""
    return promotion.roll_back(directory, key_name, confirm=bool(body and body.confirm))


@router.delete("/{name}/versions/{version}", status_code=204)
@requires("change")
def delete_version(version: int, directory: ModelDirectoryDep, key_name: KeyNameDep) -> None:
    """Delete `version`, which must not be live."""
    promotion.delete_version(directory, version, key_name)


@router.get("/{name}/held-out")
@requires("read")
def read_held_out(name: str, service: ServiceDep, version: int | None = None) -> Scatter | None:
    """Return the held-out predictions and actual values of `version` (default: live), or null if it has none."""
    model = service.model_cache.get_pinned(name, version, None)
    if find_exposure(model.directory, model.directory.read_state(), [model.predictor.schema.target.column]):
        return None  # This version's target is now a hidden column.
    return read_scatter(model)


@router.get(
    "/{name}/export",
    response_class=StreamingResponse,
    responses={200: {"content": {"application/zip": BINARY_CONTENT}}},
)
@requires("read")
def export_model(directory: ModelDirectoryDep, home: HomeDep) -> StreamingResponse:
    """Return the model `name` as a zip archive of its versions, edits and log. It includes hidden columns."""
    with ExitStack() as resources:
        file = resources.enter_context(TemporaryFile(dir=home.root))
        archive.export_model(home, directory.name, file)
        disposition = f'attachment; filename="{directory.name}.zip"'
        headers = {"Content-Disposition": disposition, "Content-Length": str(file.tell())}
        return ClosingStreamingResponse(iter_file_chunks(file), resources, headers, "application/zip")


@router.put("/{name}/import", status_code=201, openapi_extra={"requestBody": FILE_REQUEST_BODY})
@requires("change")
async def import_model(name: str, request: Request, service: ServiceDep, key_name: KeyNameDep) -> ModelDescription:
    """Store an exported archive as the model `name`, which must not exist."""
    check_name(name)
    async with stage_upload(request, service.home) as path:
        await to_thread.run_sync(
            import_uploaded_model, service.home, name, path, key_name, limiter=service.bulk_limiter
        )
    return await to_thread.run_sync(lambda: describe_model(service.model_cache.get(name)))
