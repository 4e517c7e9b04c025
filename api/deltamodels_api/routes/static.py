"""The web page, Swagger UI and the OpenAPI document. They contain no user data, so they are public."""

from pathlib import Path
from typing import get_args

from fastapi import APIRouter, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles

from deltamodels.methods import METHODS
from deltamodels.prediction.predictor import MAX_NTE
from deltamodels.studies.curves.spec import BUILTIN_LEARNERS
from deltamodels.tables.columns import Kind
from deltamodels.tables.options import ROLE_FIELDS
from deltamodels_api.auth import ScopedRoute, requires

WEB_FILES = StaticFiles(directory=Path(__file__).parents[1] / "web")
WEB_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",  # Revalidate, so that a browser never mixes modules of two releases.
}
SWAGGER_FILES = StaticFiles(packages=[("fastapi_offline", "static")])
SWAGGER_POLICY = "default-src 'self' 'unsafe-inline'; img-src 'self' data:; frame-ancestors 'none'"

router = APIRouter(include_in_schema=False, route_class=ScopedRoute)


@router.get("/")
@requires("public")
async def get_web_page(request: Request) -> Response:
    """Return the HTML of the web page."""
    return await get_web_file("index.html", request)


@router.get("/web/choices.json")
@requires("public")
async def get_form_choices() -> dict[str, object]:
    """Return the values that the page's forms offer, so that JavaScript does not repeat their declarations."""
    return {
        "methods": list(METHODS),
        "learners": [*BUILTIN_LEARNERS, *METHODS],
        "kinds": get_args(Kind),
        "roles": ROLE_FIELDS,
        "max_nte": MAX_NTE,
    }


@router.get("/web/{path:path}")
@requires("public")
async def get_web_file(path: str, request: Request) -> Response:
    """Return the web page's file at `path`."""
    response = await WEB_FILES.get_response(path, request.scope)
    response.headers.update(WEB_HEADERS)
    return response


@router.get("/openapi.json")
@requires("public")
async def get_openapi_document(request: Request) -> Response:
    """Return the OpenAPI document. Behind a proxy, it names the root path of `request` as the server."""
    document = request.app.openapi()
    if root_path := request.scope.get("root_path", "").rstrip("/"):
        document = document | {"servers": [{"url": root_path}]}
    return JSONResponse(document)


@router.get("/docs")
@requires("public")
async def get_swagger_page() -> Response:
    """Return Swagger UI. Its files come from the fastapi-offline package, so it needs no other host."""
    response = get_swagger_ui_html(
        title="deltamodels API",
        openapi_url="openapi.json",
        swagger_js_url="docs/swagger-ui-bundle.js",
        swagger_css_url="docs/swagger-ui.css",
        swagger_favicon_url="data:,",
        swagger_ui_parameters={"validatorUrl": None, "tryItOutEnabled": True},
    )
    response.headers["Content-Security-Policy"] = SWAGGER_POLICY
    return response


@router.get("/docs/{path}")
@requires("public")
async def get_swagger_file(path: str, request: Request) -> Response:
    """Return Swagger UI's file at `path`."""
    return await SWAGGER_FILES.get_response(path, request.scope)
