"""Block splitting in the ONNX Runtime wrapper."""

import numpy as np
import pytest
from onnx import parser

from deltamodels.methods.onnx_network import OnnxNetwork

DOUBLING_MODEL = '<ir_version: 8, opset_import: ["": 18]> doubling (float[N, W] x) => (float[N, W] y) { y = Add(x, x) }'


@pytest.mark.parametrize("shape", [(0, 3), (1, 3), (128, 3), (129, 3), (1000, 3), (33, 500), (65, 10_000)])
def test_network_preserves_row_order_across_blocks(shape):
    network = OnnxNetwork(parser.parse_model(DOUBLING_MODEL).SerializeToString())
    inputs = np.random.default_rng(0).random(shape, np.float32)

    assert np.array_equal(network(inputs), 2 * inputs)
