"""The model as a BentoML service. $SERVICE_CONFIG is JSON with `workers` and, for adaptive batching, `batch_size`."""

import json
import os

import bentoml
import orjson
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from scripts.benchmarks.services.request_handler import RequestHandler

CONFIG = json.loads(os.environ["SERVICE_CONFIG"])
BATCHING_OPTIONS = {"batchable": True, "max_batch_size": CONFIG["batch_size"]} if "batch_size" in CONFIG else {}


async def _predict_mounted(request: Request) -> Response:
    (reply,) = bentoml.get_current_service().handler.handle_batch([orjson.loads(await request.body())])
    return Response(orjson.dumps(reply), media_type="application/json")


@bentoml.asgi_app(Starlette(routes=[Route("/predict", _predict_mounted, methods=["POST"])]), path="/mounted")
@bentoml.service(
    workers=CONFIG["workers"],
    metrics={"enabled": False},
    logging={"access": {"enabled": False}},
    tracing={"sample_rate": 0.0, "excluded_urls": ".*"},
)
class Service:
    def __init__(self) -> None:
        self.handler = RequestHandler()

    @bentoml.api(**BATCHING_OPTIONS)
    async def predict_async(self, requests: list[dict]) -> list[dict]:
        """Handle `requests` on the event loop."""
        return self.handler.handle_batch(requests)

    @bentoml.api
    def predict_sync(self, requests: list[dict]) -> list[dict]:
        """Handle `requests` in a worker thread."""
        return self.handler.handle_batch(requests)
