"""ONNX models, as specs."""

# Importing a file of ops registers their converters.
from convgen.frontends.onnx import (  # noqa: F401
    attention,
    composites,
    counting,
    elementwise,
    indexing,
    norms,
    products,
    quantization,
    rearranging,
    resampling,
    windows,
)
from convgen.frontends.onnx.model import read_onnx

__all__ = ["read_onnx"]
