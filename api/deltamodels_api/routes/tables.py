"""Routes for uploaded tables, which trainings and studies refer to by name."""

from contextlib import suppress
from datetime import datetime

from anyio import to_thread
from fastapi import APIRouter, Request
from pydantic import BaseModel

from deltamodels.errors import CorruptDataError, NotFoundError, UnavailableError
from deltamodels.storage import table_store
from deltamodels.storage.filesystem import check_name
from deltamodels.storage.table_store import StoredTable
from deltamodels.tables.options import ReadOptions
from deltamodels_api.auth import ScopedRoute, requires
from deltamodels_api.dependencies import (
    FILE_REQUEST_BODY,
    HomeDep,
    ServiceDep,
    describe_query_options,
    parse_query_options,
    stage_upload,
)
from deltamodels_api.uploads import store_uploaded_table

UPLOAD_SPEC = {"parameters": describe_query_options(ReadOptions), "requestBody": FILE_REQUEST_BODY}

router = APIRouter(prefix="/v1/tables", tags=["tables"], route_class=ScopedRoute)


class TableSummary(BaseModel):
    """The name, digest, size and upload time of a table."""

    name: str
    sha256: str
    bytes: int
    rows: int
    uploaded: datetime


class TableList(BaseModel):
    """All uploaded tables."""

    tables: list[TableSummary]
    damaged: list[str]


@router.put("/{name}", openapi_extra=UPLOAD_SPEC)
@requires("change")
async def upload_table(name: str, request: Request, service: ServiceDep) -> StoredTable:
    """Store the body, a file in any supported format, as the table `name`, and return its inferred columns."""
    check_name(name)
    options = parse_query_options(ReadOptions, request)
    async with stage_upload(request, service.home) as path:
        return await to_thread.run_sync(
            store_uploaded_table, service.home, name, path, options, limiter=service.bulk_limiter
        )


@router.get("")
@requires("read")
def list_tables(home: HomeDep) -> TableList:
    """List the uploaded tables, and the names of those that are corrupt."""
    table_list = TableList(tables=[], damaged=[])
    for name in table_store.list_table_names(home):
        try:
            with suppress(NotFoundError):  # The table was deleted after it was listed.
                table_list.tables.append(TableSummary(**dict(table_store.get_stored_table(home, name))))
        except (CorruptDataError, UnavailableError) as error:
            if error.code == "resources_exhausted":
                raise
            table_list.damaged.append(name)
    return table_list


@router.get("/{name}")
@requires("read")
def read_table(name: str, home: HomeDep) -> StoredTable:
    """Return the description of the table `name`, as its upload did."""
    return table_store.get_stored_table(home, name)


@router.delete("/{name}", status_code=204)
@requires("change")
def delete_table(name: str, home: HomeDep) -> None:
    """Delete the table `name`. Models and jobs that were created from it are not affected."""
    table_store.delete_table(home, name)
