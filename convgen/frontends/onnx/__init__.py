"""ONNX models, as specs."""

# Importing a file of ops registers their converters.
from convgen.frontends.onnx import attention, counting, elementwise, norms, products, rearranging, windows  # noqa: F401
from convgen.frontends.onnx.model import read_onnx

__all__ = ["read_onnx"]
