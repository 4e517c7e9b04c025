"""Retrieval, adaptation, aggregation and explanation, with NumPy and ONNX Runtime."""
