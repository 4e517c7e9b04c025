"""Request predictions with the client that the first argument names: tritonclient, kserve or mlflow.

Runs in that client's environment, without deltamodels. Reads {"url", "headers", "queries"} from standard input.
"""

import asyncio
import json
import sys
from typing import Any
from unittest.mock import patch

import numpy as np


def _build_tensors(queries: list[dict[str, Any]]) -> list[tuple[str, str, np.ndarray]]:
    """Return each column's name, datatype and values. Numbers are FP32, the usual type with these clients."""
    tensors = []
    for name, first_value in queries[0].items():
        datatype, dtype = ("BYTES", object) if isinstance(first_value, str) else ("FP32", np.float32)
        tensors.append((name, datatype, np.array([query[name] for query in queries], dtype)))
    return tensors


def _predict_with_tritonclient(url: str, headers: dict[str, str], queries: list[dict[str, Any]]) -> list[float]:
    from tritonclient.http import InferenceServerClient, InferInput

    with InferenceServerClient(url.removeprefix("http://")) as client:
        assert client.is_server_live()
        assert client.is_server_ready()
        assert client.is_model_ready("cars", headers=headers)
        assert client.get_server_metadata(headers=headers)["name"] == "deltamodels"
        metadata = client.get_model_metadata("cars", headers=headers)
        assert {tensor["name"] for tensor in metadata["inputs"]} == set(queries[0])
        inputs = [
            InferInput(name, [len(values)], datatype).set_data_from_numpy(values)
            for name, datatype, values in _build_tensors(queries)
        ]
        result = client.infer("cars", inputs, headers=headers)
    assert all(json.loads(sources) for sources in result.as_numpy("sources"))
    return result.as_numpy("prediction").tolist()


async def _predict_with_kserve(url: str, headers: dict[str, str], queries: list[dict[str, Any]]) -> list[float]:
    from kserve import InferenceRESTClient, InferInput, InferRequest, RESTConfig

    client = InferenceRESTClient(RESTConfig(protocol="v2"))
    assert await client.is_server_live(url)
    assert await client.is_server_ready(url)
    assert await client.is_model_ready(url, "cars", headers=headers)
    tensors = _build_tensors(queries)
    inputs = [InferInput(name, [len(values)], datatype, values.tolist()) for name, datatype, values in tensors]
    result = await client.infer(url, InferRequest("cars", inputs), model_name="cars", headers=headers)
    await client.close()
    return result.get_output_by_name("prediction").as_numpy().tolist()


def _predict_with_mlflow(url: str, headers: dict[str, str], queries: list[dict[str, Any]]) -> list[float]:
    import pandas as pd
    import requests
    from mlflow.pyfunc.scoring_server import CONTENT_TYPE_CSV, CONTENT_TYPE_PARQUET
    from mlflow.pyfunc.scoring_server.client import ScoringServerClient

    client, frame = ScoringServerClient(*url.removeprefix("http://").split(":")), pd.DataFrame(queries)
    client.wait_server_ready()
    assert client.get_version()
    requests.get(f"{url}/health").raise_for_status()
    columns, array = {name: frame[name].to_numpy() for name in frame}, frame.to_numpy()
    extra_keys = json.dumps({"dataframe_records": queries, "client_request_id": "1"})
    with patch("requests.sessions.default_headers", return_value=headers):  # The client has no option for headers.
        results = [
            client.invoke(data)["predictions"]
            for data in (frame, queries, columns, array, pd.DataFrame(array), extra_keys)
        ]
    for media_type, body in {
        CONTENT_TYPE_CSV: frame.to_csv(index=False),
        CONTENT_TYPE_PARQUET: frame.to_parquet(),
    }.items():
        response = requests.post(f"{url}/invocations", body, headers=headers | {"Content-Type": media_type})
        results.append(response.json()["predictions"])
    assert all(values == results[0] for values in results)
    return results[0]


if __name__ == "__main__":
    if sys.argv[1] == "kserve":
        print(json.dumps(asyncio.run(_predict_with_kserve(**json.load(sys.stdin)))))
    elif sys.argv[1] == "mlflow":
        print(json.dumps(_predict_with_mlflow(**json.load(sys.stdin))))
    else:
        print(json.dumps(_predict_with_tritonclient(**json.load(sys.stdin))))
