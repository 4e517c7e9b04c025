"""Inference on an exported network with ONNX Runtime."""

import os
from math import ceil

import numpy as np

from deltamodels._typing import Float32Array

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime

# These sizes keep the working memory of a run in the CPU cache, which is many times faster on a wide table.
INPUTS_PER_RUN, MIN_BLOCK_ROWS, MAX_BLOCK_ROWS = 8192, 32, 128


class OnnxNetwork:
    """A thread-safe `Network` that runs the serialized model `onnx`."""

    def __init__(self, onnx: bytes) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1  # More would oversubscribe the workers' cores.
        # An ONNX file can load weights from other files. Ours never do, and an imported one must not read any.
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", os.devnull)
        self.onnx = onnx
        self._session = onnxruntime.InferenceSession(onnx, options, providers=["CPUExecutionProvider"])
        self._input_name = self._session.get_inputs()[0].name
        self._output_names = [self._session.get_outputs()[0].name]

    def __call__(self, inputs: Float32Array) -> Float32Array:
        row_count, width = inputs.shape
        if row_count == 1:  # ONNX Runtime has a separate kernel for one row, which rounds differently from a batch.
            return self._run_session(inputs.repeat(2, 0))[:1]
        if row_count <= MIN_BLOCK_ROWS:
            return self._run_session(inputs)
        block_size = min(MAX_BLOCK_ROWS, max(MIN_BLOCK_ROWS, INPUTS_PER_RUN // width))
        if row_count <= block_size:
            return self._run_session(inputs)
        blocks = np.array_split(inputs, ceil(row_count / block_size))
        return np.concatenate([self._run_session(block) for block in blocks])

    def _run_session(self, inputs: Float32Array) -> Float32Array:
        outputs: Float32Array = self._session.run(self._output_names, {self._input_name: inputs})[0]
        return outputs

    def __reduce__(self) -> tuple[type, tuple[bytes]]:
        # scikit-learn pickles fitted estimators between processes, and a session is not picklable.
        return OnnxNetwork, (self.onnx,)
