"""Routes that list, retain, correct and forget the cases of a model."""

from collections.abc import Sequence
from typing import Annotated, Any

import orjson
from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, ConfigDict, Field, StrictBool, ValidationError

from deltamodels.errors import InputError, LimitError
from deltamodels.options import convert_validation_error
from deltamodels.prediction.case_validation import NewCase, TargetValue
from deltamodels.registry.case_editor import CaseEditor, EditResult
from deltamodels.registry.descriptions import BrowseOptions, Case, CasePage, LogPage, get_case, open_case_page, read_log
from deltamodels.storage.manifest import VersionInfo
from deltamodels_api.auth import ScopedRoute, requires
from deltamodels_api.dependencies import (
    KeyNameDep,
    LiveModelDep,
    ModelDirectoryDep,
    ServiceDep,
    describe_query_options,
    parse_query_options,
)
from deltamodels_api.json_bodies import check_json_media_type, parse_body
from deltamodels_api.responses import ReplySpool

MAX_RETAINED_CASES = 10_000
MAX_RETAINED_CELLS = 1_000_000
RETAIN_CONTENT = {"application/json": {"schema": {"$ref": "#/components/schemas/RetainRequest"}}}

router = APIRouter(prefix="/v1/models/{name}", tags=["cases"], route_class=ScopedRoute)


class _EditRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    confirm: StrictBool = Field(False, description="Accept a value far from its prediction, or a forgotten case.")


class RetainRequest(_EditRequest):
    """Cases to add to a model."""

    cases: list[NewCase] = Field(max_length=MAX_RETAINED_CASES, json_schema_extra={"minItems": 1})


class CorrectionRequest(_EditRequest):
    """Changes to one case."""

    features: dict[str, Any] = Field({}, description="Only the features that change.")
    value: TargetValue | None = None


class CaseReply(Case, VersionInfo):
    """A case, and the model version that it was read from."""


async def _create_editor(name: str, service: ServiceDep, key_name: KeyNameDep) -> CaseEditor:
    return CaseEditor(service.model_cache, name, key_name)


EditorDep = Annotated[CaseEditor, Depends(_create_editor)]


@router.get("/cases", response_model=CasePage, openapi_extra={"parameters": describe_query_options(BrowseOptions)})
@requires("read")
def list_cases(model: LiveModelDep, request: Request, service: ServiceDep) -> Response:
    """List one page of the cases that match the query parameters."""
    page, cases = open_case_page(model, parse_query_options(BrowseOptions, request))
    spool = ReplySpool(service.home.root)
    with spool.resources:
        spool.append_json("cases", [])
        for case in cases:
            spool.append_json("cases", [orjson.Fragment(case.model_dump_json())])
        return spool.create_response(page.model_dump() | {"cases": spool.embed_json("cases")})


@router.post("/cases", status_code=201, openapi_extra={"requestBody": {"required": True, "content": RETAIN_CONTENT}})
@requires("change")
async def retain_cases(request: Request, editor: EditorDep, model: LiveModelDep) -> EditResult:
    """Add `cases` atomically. Repeating a request changes nothing; an existing id with other content gets 409."""
    check_json_media_type(request.headers.get("content-type", ""))
    return await run_in_threadpool(_retain_body, editor, await request.body(), len(model.predictor.schema.columns))


def _retain_body(editor: CaseEditor, body: bytes, column_count: int) -> EditResult:
    request, arrays = parse_body(RetainRequest, body, [("cases",)])
    items = arrays.get(("cases",))
    case_count = len(items or request.cases)
    if not 1 <= case_count <= MAX_RETAINED_CASES:
        raise InputError(f'"cases" must have 1 to {MAX_RETAINED_CASES:,} items.', code="invalid_field")
    if case_count * column_count > MAX_RETAINED_CELLS:
        raise LimitError(
            f"The request exceeds the limit of {MAX_RETAINED_CELLS:,} cells; "
            f"send at most {MAX_RETAINED_CELLS // column_count:,} cases of this model per request.",
            code="too_many_cells",
        )
    if items is None:
        return editor.retain(request.cases, confirm=request.confirm)

    def read_cases(start: int, max_count: int) -> Sequence[NewCase]:
        return [_validate_case(item, index) for index, item in enumerate(items.read_block(start, max_count), start)]

    return editor.retain_blocks(read_cases, len(items), confirm=request.confirm)


def _validate_case(item: object, index: int) -> NewCase:
    try:
        return NewCase.model_validate(item)
    except ValidationError as error:
        details = error.errors()[0]
        raise convert_validation_error({**details, "loc": ("cases", index, *details["loc"])}) from None


@router.get("/cases/{case_id:path}")
@requires("read")
def read_case(case_id: str, model: LiveModelDep) -> CaseReply:
    """Return the case `case_id`."""
    return CaseReply(**model.reply_header, **vars(get_case(model, case_id)))


@router.patch("/cases/{case_id:path}")
@requires("change")
def correct_case(case_id: str, body: CorrectionRequest, editor: EditorDep) -> EditResult:
    """Change the `value` or `features` of the case `case_id`, which keeps its id."""
    return editor.correct(case_id, body.features, body.value, confirm=body.confirm)


@router.delete("/cases/{case_id:path}")
@requires("change")
def forget_case(case_id: str, editor: EditorDep) -> EditResult:
    """Remove the case `case_id` from every version and erase its content. This cannot be undone."""
    return editor.forget([case_id])


@router.get("/log")
@requires("read")
def read_model_log(
    directory: ModelDirectoryDep,
    before: Annotated[int | None, Query(ge=1, le=2**53, description="The `next` of the previous page.")] = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
) -> LogPage:
    """List up to `limit` edits, promotions, rollbacks and deletions, with their time, key name and case id."""
    return read_log(directory, before, limit)
