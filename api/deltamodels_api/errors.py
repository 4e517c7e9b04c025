"""Error responses: RFC 9457 problem details, or the Open Inference Protocol's format under /v2."""

import errno
import json
from collections.abc import Mapping
from dataclasses import asdict
from http import HTTPStatus

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Scope

from deltamodels import errors
from deltamodels.errors import RowError
from deltamodels.options import convert_validation_error
from deltamodels.storage.access import convert_access_error

PROBLEM_MEDIA_TYPE = "application/problem+json"
MAX_ROW_ERRORS = 100
RETRY_HEADERS = {"Retry-After": "1"}
STATUS_BY_EXCEPTION: dict[type[errors.DeltaModelsError], int] = {
    errors.LimitError: 413,
    errors.GoneError: 410,
    errors.NotFoundError: 404,
    errors.ConflictError: 409,
    errors.BusyError: 429,
    errors.NotInstalledError: 501,
    errors.CorruptDataError: 503,
    errors.UnavailableError: 503,
    errors.StorageError: 507,
    errors.DeltaModelsError: 422,
}
"""The first matching class applies."""
EXPECTED_EXCEPTIONS = (errors.DeltaModelsError, RequestValidationError, HTTPException, ClientDisconnect)
"""Any other exception is logged with its traceback."""


class HTTPError(HTTPException):
    """An HTTP error with a stable `code`."""

    def __init__(self, status: int, detail: str, headers: Mapping[str, str] | None = None, *, code: str) -> None:
        super().__init__(status, detail, headers)
        self.code = code


class Problem(BaseModel):
    """RFC 9457 problem details."""

    type: str = "about:blank"
    title: str
    status: int
    detail: str
    code: str
    errors: list[RowError] = Field([], description=f"The first {MAX_ROW_ERRORS} errors of individual queries.")


class InferenceError(BaseModel):
    """An error in the Open Inference Protocol."""

    error: str
    code: str


def create_overload_error(setting: str) -> HTTPError:
    """Return the 503 error for a request that would exceed the limit named by `setting`."""
    detail = f"The server has reached its limit DELTAMODELS_{setting.upper()}; retry later."
    return HTTPError(503, detail, RETRY_HEADERS, code="overloaded")


async def create_error_response(request: Request, error: Exception) -> Response:
    """Return the response for `error`, in the error format of the protocol that `request` uses."""
    http_error = _convert_to_http_error(error)
    status, detail, code = http_error.status_code, http_error.detail, http_error.code
    if is_open_inference_path(get_route_path(request.scope)):
        status = 400 if status == 422 else status
        return Response(json.dumps({"error": detail, "code": code}), status, http_error.headers, "application/json")
    title = HTTPStatus(status).phrase
    content = {"type": "about:blank", "title": title, "status": status, "detail": detail, "code": code}
    if isinstance(error, errors.QueryError):
        content["errors"] = [asdict(row_error) for row_error in error.row_errors[:MAX_ROW_ERRORS]]
    return Response(json.dumps(content), status, http_error.headers, PROBLEM_MEDIA_TYPE)


def get_route_path(scope: Scope) -> str:
    """Return the request path of the ASGI `scope` without its root path."""
    path: str = scope["path"]
    return path.removeprefix(scope.get("root_path", ""))


def is_open_inference_path(path: str) -> bool:
    """Return whether `path` belongs to the Open Inference Protocol."""
    return f"{path}/".startswith("/v2/")


def _convert_to_http_error(error: Exception) -> HTTPError:
    if isinstance(error, RequestValidationError):
        first_error = error.errors()[0]
        if isinstance(first_error.get("input"), bytes):  # FastAPI does not parse a body of another content type.
            detail = "Send the body as JSON, with the header `Content-Type: application/json`."
            return HTTPError(422, detail, code="unsupported_media_type")
        error = convert_validation_error({**first_error, "loc": first_error["loc"][1:] or first_error["loc"]})
    if isinstance(error, HTTPError):
        return error
    if isinstance(error, HTTPException):  # Raised by FastAPI's body parser, or by StaticFiles.
        code = "file_not_found" if error.status_code == 404 else "invalid_body"
        return HTTPError(error.status_code, error.detail, error.headers, code=code)
    if isinstance(error, ClientDisconnect):
        return HTTPError(400, "The client disconnected before the body was complete.", code="client_disconnected")
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return HTTPError(507, "The server's disk is full; free some space and retry.", code="disk_full")
    if isinstance(error, OSError) and error.errno == errno.EROFS:
        return HTTPError(403, "The server's home directory is on a read-only file system.", code="read_only_storage")
    error = convert_access_error(error) or error
    for exception_type, status in STATUS_BY_EXCEPTION.items():
        if isinstance(error, exception_type):
            return HTTPError(status, str(error), RETRY_HEADERS if status in (429, 503) else None, code=error.code)
    return HTTPError(500, "Internal error; search the log for this response's X-Request-ID.", code="internal_error")
