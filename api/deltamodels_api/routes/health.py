"""Routes for health probes, metrics, and the caller's API key."""

from typing import Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import generate_latest
from pydantic import BaseModel, Field

from deltamodels.storage.api_keys import Permission
from deltamodels_api.auth import ScopedRoute, requires
from deltamodels_api.dependencies import ServiceDep

METRICS_MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"

router = APIRouter(tags=["service"], route_class=ScopedRoute)


class Health(BaseModel):
    """The response of a successful probe."""

    status: Literal["ok"] = "ok"


class Caller(BaseModel):
    """The name and scopes of an API key."""

    name: str | None = Field(description="Null on a server that has no keys.")
    rights: list[Permission]


@router.get("/health/live", name="live")
@requires("public")
async def check_liveness() -> Health:
    """Report that the process responds."""
    return Health()


@router.get("/health/ready", name="ready")
@requires("public")
async def check_readiness() -> Health:
    """Report that the models are loaded, which happens before the port opens. A corrupt model does not fail this."""
    return Health()


@router.get("/metrics", name="metrics", response_class=PlainTextResponse)
@requires("any_key")
def read_metrics(service: ServiceDep) -> Response:
    """Return the metrics in the Prometheus text format, summed over all workers."""
    return Response(generate_latest(service.metrics), media_type=METRICS_MEDIA_TYPE)


@router.get("/v1/key")
@requires("any_key")
async def read_key(request: Request) -> Caller:
    """Return the name and scopes of the request's API key."""
    return Caller(name=request.scope["key_name"], rights=request.scope["permissions"])
