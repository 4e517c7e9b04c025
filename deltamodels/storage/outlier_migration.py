"""The in-memory migration of a format-1 bundle, which lists no outliers and whose `twin` may isolate them itself."""

from dataclasses import dataclass, replace

import numpy as np

from deltamodels._typing import Float32Array
from deltamodels.cases.outlier_detection import detect_outliers
from deltamodels.methods.base import Network
from deltamodels.methods.onnx_network import OnnxNetwork
from deltamodels.prediction.predictor import Predictor
from deltamodels.storage.bundle import Bundle
from deltamodels.storage.hidden_migration import build_in_memory_space

# The serialized `op_type` of the node that matches a row to the hashes of the outliers. No other network has one.
OUTLIER_AXIS_OPERATOR = b'"\tReduceMin'


def list_outlier_ids(bundle: Bundle) -> tuple[str, ...]:
    """Return the ids of the outliers of `bundle`, and detect them if its manifest has no list.

    Detection depends on all cases, so an erasure first stores the result in the manifest.
    """
    if bundle.manifest.outliers is not None:
        return bundle.manifest.outliers
    cases, positions = bundle.cases, bundle.cases.sorted_positions
    if len(positions):
        positions = positions[detect_outliers(bundle.schema, cases.parsed[positions], cases.values[positions])]
    return tuple(case_id.decode() for case_id in cases.ids.take(positions.tolist()))


@dataclass(frozen=True)
class _NetworkWithoutLastOutput:
    network: Network

    def __call__(self, inputs: Float32Array) -> Float32Array:
        outputs = np.array(self.network(inputs))
        outputs[:, -1] = 0
        return outputs


def remove_outlier_axis(predictor: Predictor) -> Predictor:
    """Disable the last output of a format-1 `twin`, which moves every row with an outlier's features far away."""
    twin = predictor.fitted_methods.get("twin")
    if not twin or not isinstance(twin.network, OnnxNetwork) or OUTLIER_AXIS_OPERATOR not in twin.network.onnx:
        return predictor
    twin = replace(twin, network=_NetworkWithoutLastOutput(twin.network))
    spaces = {**predictor.spaces, twin.method.space: build_in_memory_space(twin, predictor.schema, predictor.cases)}
    return replace(predictor, fitted_methods={**predictor.fitted_methods, "twin": twin}, spaces=spaces)
