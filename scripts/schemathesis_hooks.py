"""Hooks that put valid column and table names into every second generated body, so that it passes name validation.

Runs in the environment of Schemathesis, without deltamodels.
"""

import itertools
import json
import os
from typing import Any

import schemathesis

QUERY = json.loads(os.environ["EXAMPLE_QUERY"])
INPUT_TENSORS = [
    {"name": name, "shape": [1], "datatype": "BYTES" if isinstance(value, str) else "FP64", "data": [value]}
    for name, value in QUERY.items()
]
_body_counter = itertools.count()


def _build_query(generated: object) -> dict[str, Any]:
    """Return the example query with the values of `generated` in its first columns."""
    values = generated.values() if isinstance(generated, dict) else ()
    return QUERY | dict(zip(QUERY, values, strict=False))


@schemathesis.hook
def before_call(context: Any, case: Any, kwargs: dict[str, Any]) -> None:
    """Rewrite the body of `case` according to its fields and route."""
    body, route = case.body, case.path.rpartition("/")[2]
    if not isinstance(body, dict) or next(_body_counter) % 2:
        return
    if isinstance(body.get("queries"), list):
        case.body = body | {"queries": [*map(_build_query, body["queries"]), QUERY], "method": None}
    elif isinstance(body.get("cases"), list):
        records = [record for record in body["cases"] if isinstance(record, dict)]
        case.body = body | {
            "cases": [record | {"features": _build_query(record.get("features"))} for record in records]
        }
    elif route == "infer":
        case.body = body | {"inputs": INPUT_TENSORS, "outputs": None}
    elif route == "invocations":
        case.body = {"instances": [_build_query(body.get("inputs"))], "params": body.get("params")}
    elif route in ("studies", "plan"):
        case.body = {"kind": "factorial", "table": "cars", "target": "price", "sample": 100, "epochs": [1]} | body
    elif route == "versions":
        case.body = body | {"table": "cars", "target": "price"}
