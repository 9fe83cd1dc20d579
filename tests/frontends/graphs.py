"""Short ways to write an ONNX model, and to compare what convgen makes of it with ONNX Runtime."""

import numpy as np
import pytest

from convgen import oracle
from convgen.compiler.driver import spec_of
from convgen.frontends.source import read_source

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")


def random(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def model_of(signature, body, opset=17, functions="", **initializers):
    """From ONNX's own text format. A Python float is a float32 scalar, and a list of ints is int64."""
    header = f'<ir_version: 9, opset_import: ["" : {opset}, "local" : 1]>'
    model = onnx.parser.parse_model(f"{header} graph {signature} {{ {body} }} {functions}")
    for name, value in initializers.items():
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def run_onnxruntime(model, inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(source, options)
    return session.run(None, {info.name: x for info, x in zip(session.get_inputs(), inputs, strict=True)})


def evaluate(imported, *inputs):
    """What the imported spec means. The kernels are held to the same oracle elsewhere."""
    graph = spec_of(imported).graph
    named = {node.name: x for node, x in zip(graph.inputs, inputs, strict=True)}
    return list(oracle.evaluate(graph, named, imported.weights).values())


def assert_close(actual, expected, tolerance=2e-5):
    for found, wanted in zip(actual, map(np.atleast_1d, expected), strict=True):
        assert found.shape == wanted.shape
        np.testing.assert_allclose(found, wanted, 0, tolerance * np.abs(wanted).max(), equal_nan=False)


def agrees(model, *shapes, input=None):
    """Import a model, compare it at these input shapes, and give its tables."""
    imported = read_source(model, input)
    inputs = [random(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    assert_close(evaluate(imported, *inputs), run_onnxruntime(model, inputs))
    return imported.tables


def ops_of(tables):
    """Each layer's op, with its activation after a plus."""

    def name(activation):
        return activation if isinstance(activation, str) else activation["op"]

    return [
        layer["op"] + (f"+{name(layer['activation'])}" if "activation" in layer else "")
        for layer in tables["layers"]
    ]
