"""TensorFlow, imported without startup logging and configured for small networks, and verified export to ONNX."""

import os
from collections.abc import Callable
from threading import Lock
from typing import Any

import numpy as np

from deltamodels._runtime import pause_garbage_collection, require_tensorflow
from deltamodels._typing import Float32Array
from deltamodels.errors import TrainingError
from deltamodels.methods.onnx_network import OnnxNetwork

require_tensorflow()
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
# The matrix products are too small to parallelize: a step takes 50% longer with two threads.
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")

with pause_garbage_collection():
    import tensorflow as tf

__all__ = ["TensorFunction", "export_network", "tf"]

ONNX_OPSET = 18
EXPORT_TOLERANCE = 1e-4  # In standard deviations of the target, the unit of a network's output.
_CONVERSION_LOCK = Lock()  # tf2onnx resets TensorFlow's default graph, which threads share.

TensorFunction = Callable[[Any], Any]  # Maps a float32 tensor (rows, inputs) to one of shape (rows, outputs).


def export_network(function: TensorFunction, sample: Float32Array) -> OnnxNetwork:
    """Convert `function` to ONNX, and verify the result on `sample`, real inputs of shape (rows, inputs)."""
    signature = [tf.TensorSpec([None, sample.shape[1]], tf.float32, name="inputs")]
    with _CONVERSION_LOCK:
        import tf2onnx

        graph, _ = tf2onnx.convert.from_function(tf.function(function, autograph=False), signature, opset=ONNX_OPSET)
    network = OnnxNetwork(graph.SerializeToString())
    expected = np.asarray(function(tf.constant(sample)))
    if not np.allclose(network(sample), expected, rtol=EXPORT_TOLERANCE, atol=EXPORT_TOLERANCE):
        message = "The exported network differs from the trained one. Check for unscaled columns."
        raise TrainingError(message, code="export_mismatch")
    return network
