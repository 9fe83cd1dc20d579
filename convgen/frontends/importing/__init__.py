"""Writing a spec for another framework's graph: what the ONNX and PyTorch frontends share."""
