"""A FastAPI route that reads no body and returns `{}`: the lower bound on the cost of a request."""

from fastapi import FastAPI

app = FastAPI()


@app.post("/v1/models/model/predict")
async def _return_empty_reply() -> dict[str, str]:
    return {}
