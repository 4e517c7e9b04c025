"""The model as an MLServer runtime."""

import orjson
from fastapi import Request, Response
from mlserver import MLModel
from mlserver.handlers import custom_handler
from mlserver.types import InferenceRequest, InferenceResponse, ResponseOutput

from scripts.benchmarks.services.request_handler import RequestHandler


class Runtime(MLModel):
    async def load(self) -> bool:
        self._handler = RequestHandler()
        return True

    async def predict(self, payload: InferenceRequest) -> InferenceResponse:
        """Handle the JSON requests in the first input tensor of `payload`."""
        replies = self._handler.handle_batch([orjson.loads(document) for document in payload.inputs[0].data])
        documents = [orjson.dumps(reply).decode() for reply in replies]
        output = ResponseOutput(name="replies", shape=[len(documents), 1], datatype="BYTES", data=documents)
        return InferenceResponse(model_name=self.name, outputs=[output])

    @custom_handler(rest_path="/custom")
    async def predict_json(self, request: Request) -> Response:
        """Handle the body of `request` without the tensor protocol."""
        (reply,) = self._handler.handle_batch([orjson.loads(await request.body())])
        return Response(orjson.dumps(reply), media_type="application/json")
