"""The ways in. An ONNX model or a torch module becomes a spec, and a spec becomes a graph."""
