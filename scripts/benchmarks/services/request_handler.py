"""The prediction code of the BentoML and MLServer services: one call of the public Python API per batch."""

from itertools import groupby, islice

from deltamodels import load_model


class RequestHandler:
    """Implements the predict route for the model named "model" in $DELTAMODELS_HOME."""

    def __init__(self) -> None:
        self._model = model = load_model("model")
        self._reply_header = {"model": model.name, "version": model.version, "revision": model.revision}

    def handle_batch(self, requests: list[dict]) -> list[dict]:
        """Return one reply for each of `requests`."""
        replies = []
        for (method, nte), group in groupby(requests, lambda request: (request["method"], request["nte"])):
            query_lists = [request["queries"] for request in group]
            all_queries = [query for queries in query_lists for query in queries]
            predictions = iter(self._model.explain(all_queries, method=method, nte=nte))
            replies += [
                {**self._reply_header, "method": method, "predictions": list(islice(predictions, len(queries)))}
                for queries in query_lists
            ]
        return replies
