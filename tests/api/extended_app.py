"""The app as a user might extend it: with middleware, routes without an access scope, and routes that fail."""

import errno
from threading import Barrier, Event

from anyio import to_thread
from fastapi import APIRouter
from fastapi.responses import PlainTextResponse

from deltamodels_api.app import BULK_THREADS, create_app
from deltamodels_api.auth import requires
from deltamodels_api.dependencies import ServiceDep

app = create_app()
plain_router = APIRouter()
bulk_threads_started = Barrier(BULK_THREADS + 1, timeout=60)
bulk_threads_released = Event()


@app.middleware("http")
async def add_path_header(request, call_next):
    response = await call_next(request)
    response.headers["X-Middleware-Path"] = request.url.path
    return response


@app.get("/unscoped/app")
@plain_router.get("/unscoped/router")
def get_unscoped_text(request=None):
    return PlainTextResponse("reached")


app.include_router(plain_router)
app.add_route("/unscoped/starlette", get_unscoped_text)
app.mount("/unscoped/mount", PlainTextResponse("reached"))


@app.get("/value-error")
@requires("read")
def parse_number(value: str):
    return float(value)


@app.get("/disk-full")
@requires("read")
def raise_disk_full():
    raise OSError(errno.ENOSPC, "No space left on device")


@app.post("/bulk/block")
@requires("change")
async def block_bulk_thread(service: ServiceDep):
    def wait_for_release():
        bulk_threads_released.clear()  # An earlier test has set it.
        bulk_threads_started.wait()
        bulk_threads_released.wait(60)

    await to_thread.run_sync(wait_for_release, limiter=service.bulk_limiter)


@app.post("/bulk/wait")
@requires("change")
def wait_for_bulk_threads():
    bulk_threads_started.wait()


@app.post("/bulk/release")
@requires("change")
def release_bulk_threads():
    bulk_threads_released.set()
