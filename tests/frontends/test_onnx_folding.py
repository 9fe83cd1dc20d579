"""Every op that is folded, against ONNX Runtime, at each opset where the op changed."""

import itertools

import numpy as np
import pytest

from convgen.frontends.onnx.folding import FOLDABLE, Folding
from tests.frontends.graphs import agrees, model_of, onnx, ops_of, random, run_onnxruntime

NEWEST = 23
CONSTANTS = {
    "x": random(2, 3, 4, 5) * 3,
    "row": random(5),
    "thin": random(1, 3, 1, 5),
    "square": random(3, 4),
    "positive": abs(random(3, 5)) + 0.1,
    "tall": 1 + random(999, 2) / 99,
    "halves": [-2.5, -1.5, -0.5, 0.0, 0.5, 1.5, 2.5, 300.7],
    "odd": [np.inf, -np.inf, np.nan, 0.0, -100.0, 100.0],
    "ties": [[1.0, 3.0, 3.0], [1.0, 0.0, 0.0]],
    "whole": [[7, -7, 7, -7, 0], [8, -9, 1, 2, 2**40 + 1]],
    "small": np.int32([[7, -7, 4], [-8, 2, 1]]),
    "divisors": [2, 2, -2, -2, 3],
    "mask": np.array([[True], [False], [True], [False]]),
    "flags": np.array([True, False, False, True, True]),
    "bytes": np.uint8([[0, 3, 128], [255, 7, 9]]),
    "signed": np.int8([[0, 3, -128], [127, -7, 9]]),
    "cells": [[0, -1, 2, 1], [-2, 0, 0, 2]],
    "pairs": [[0, -1], [1, 2], [0, 0]],
    "twice": [[1, 1, 1, 1], [1, 1, 1, 1]],
    "updates": random(2, 4),
    "scales": [0.5, 0.25, 2.0],
    "zeros": np.uint8([1, 128, 3]),
    "zero": np.uint8(128),
    "none": np.zeros(0, np.int64),
    "empty": np.zeros((2, 0), np.float32),
}
REDUCTIONS = "ReduceL1 ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum"
# Ops, and then ways to call them. Each is tried wherever ONNX Runtime takes it. Literals are inputs too.
CALLS = {
    "Abs Neg Sign Identity Relu": ["(x)", "(whole)", "(small)"],
    "Ceil Floor Round Sin Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh Cos Erf Exp Tanh": [
        "(x)",
        "(halves)",
    ],
    "Sigmoid": ["(x)", "(odd)", "(0.5)"],
    "Log Sqrt Reciprocal": ["(positive)", "(2.0)"],
    "IsNaN": ["(odd)"],
    "IsInf": ["(odd)", "<detect_negative=0>(odd)", "<detect_positive=0>(odd)"],
    "Add Sub Mul Div": ["(x, row)", "(2.0, x)", "(whole, divisors)", "(-7, 2)", "(small, small)"],
    "Equal Greater GreaterOrEqual Less LessOrEqual": ["(x, row)", "(divisors, 2)", "(small, small)"],
    "Mod": ["(whole, divisors)", "<fmod=1>(whole, divisors)", "<fmod=1>(x, row)"],
    "Pow": ["(positive, row)", "(x, 2)", "(divisors, 3)", "(3, 0.5)"],
    "Max Min Sum Mean": ["(x)", "(x, x)", "(row, thin, x)", "(whole, divisors)", "(odd, 1.0)"],
    "And Or Xor": ["(mask, flags)"],
    "Not": ["(mask)"],
    "Where": ["(mask, x, row)", "(flags, whole, 1)"],
    "Cast": ["<to=7>(halves)", "<to=9>(halves)", "<to=1>(whole)", "<to=10>(x)", "<to=6>(flags)"],
    "CastLike": ["(halves, whole)", "(whole, x)"],
    "Clip": [
        *("(x)", "<min=-1.0>(x)", "<min=-1.0, max=0.5>(x)", "(x, -1.0, 0.5)", '(x, "", 0.5)'),
        *("(x, 2.0, 1.0)", "(whole, 0)"),
    ],
    "Softmax": [
        "<axis=0>(tall)",
        "(x)",
        "<axis=0>(x)",
        "<axis=1>(x)",
        "<axis=2>(x)",
        "<axis=-1>(x)",
        "<axis=-3>(x)",
    ],
    "ArgMax ArgMin": [
        "(x)",
        "<axis=-2, keepdims=0>(x)",
        "<axis=1>(ties)",
        "<axis=1, select_last_index=1>(ties)",
    ],
    REDUCTIONS: [
        *("(x)", "<keepdims=0>(x)", "<axes=[1, -1]>(x)", "<axes=[2], keepdims=0>(x)", "(x, [1, -1])"),
        *("(x, none)", "<noop_with_empty_axes=1>(x)", "<noop_with_empty_axes=1>(x, none)", "(2.0)"),
        *("<axes=[0]>(small)", "(small, [1])", "<keepdims=0>(divisors)", "<axes=[0]>(tall)"),
    ],
    "CumSum": [
        "(tall, 0)",
        "(x, 1)",
        "<exclusive=1>(x, -1)",
        "<reverse=1>(small, 1)",
        "<exclusive=1, reverse=1>(x, 2)",
    ],
    "Concat": ["<axis=1>(x, x)", "<axis=-1>(thin, thin, thin)", "<axis=0>(none, divisors)"],
    "ConstantOfShape": ["([2, 3])", "<value=int64[1] {7}>([2])", "(none)", "([0])"],
    "Expand": ["(thin, [2, 1, 4, 1])", "(x, [5])", "(flags, [2, 1])", "(2, none)"],
    "EyeLike": ["(square)", "<k=1, dtype=7>(square)", "<k=-2>(whole)"],
    "Trilu": ["(x)", "<upper=0>(x, -1)", "(whole, 2)"],
    "Flatten": ["(x)", "<axis=0>(x)", "<axis=-1>(x)", "<axis=4>(x)", "<axis=2>(empty)"],
    "Reshape": ["(x, [0, -1, 0])", "([3], none)", "<allowzero=1>(empty, [0, 7])", "(2, [1])"],
    "Squeeze": ["(thin)", "<axes=[0, 2]>(thin)", "<axes=[-2, -4]>(thin)", "(thin, [-2, 0])", "(thin, [2])"],
    "Unsqueeze": [
        *("<axes=[-2, -1]>(row)", "<axes=[3, 0]>(square)", "<axes=[0]>(2)", "(row, [-2, -1])"),
        *("(square, [3, -4])", "(row, 0)"),
    ],
    "Transpose": ["(x)", "<perm=[2, 0, 3, 1]>(x)"],
    "Tile": ["(thin, [2, 1, 3, 2])", "(divisors, [0])"],
    "Shape": [
        "(x)",
        "(2)",
        "<start=1, end=-1>(x)",
        "<start=-9>(x)",
        "<end=0>(x)",
        "<start=-1, end=9>(x)",
        "<end=-9>(x)",
    ],
    "Size": ["(x)", "(2)"],
    "Range": [
        "(1, 10, 3)",
        "(10, 1, -4)",
        "(0.0, 1.0, 0.1)",
        "(0.5, 2.0, 0.3)",
        "(3, 3, 1)",
        "(0.0, 0.3, 0.1)",
    ],
    "Slice": [
        *("<starts=[1, -2], ends=[9, -1]>(x)", "<starts=[1], ends=[3], axes=[3]>(x)", "(x, [1, 0], [2, -1])"),
        *("(x, [-1], [-99], [-1], [-2])", "(x, [-99], [-99], [2], [-1])", '(x, [1], [0], "", [-1])'),
        *("(x, [3], [1], [2])", "(x, [99], [0], [3], [-1])"),
    ],
    "Split": [
        *("<axis=2>(x)", "<axis=-1, split=[1, 4]>(x)", "<axis=1>(x, [2, 1])", "<axis=3, num_outputs=2>(x)"),
        "(divisors, [0, 5])",
    ],
    "Pad": [
        *("<pads=[0, 1, 2, 0], value=1.5>(square)", '<pads=[1, 2, 0, 1], mode="reflect">(square)'),
        *("<pads=[0, -1, 1, -1]>(square)", "(square, [0, -1, 1, -1])", "(whole, [1, 0, 0, 2], 7)"),
        *('<mode="edge">(square, [1, -1, 0, 2])', '<mode="wrap">(square, [1, 2, 0, 1])'),
        *('(x, [1, 2], "", [-2])', '<mode="reflect">(square, [0, 2, 0, -1])'),
    ],
    "Gather": ["(divisors, -1)", "<axis=1>(x, cells)", "<axis=-1>(x, 2)", "<axis=1>(x, none)"],
    "GatherElements": [
        "(square, cells)",
        "<axis=1>(square, cells)",
        "<axis=-1>(square, pairs)",
        "(square, pairs)",
    ],
    "GatherND": ["(x, pairs)", "<batch_dims=1>(x, [[1], [-1]])", "<batch_dims=1>(square, [[1], [0], [3]])"],
    "ScatterElements": [
        *("(square, cells, updates)", "<axis=-1>(square, [[0, -1]], [[5.0, 6.0]])"),
        *(f'<reduction="{how}">(square, twice, updates)' for how in ("add", "mul", "max", "min")),
        "<axis=2>(x, [[[[1]]]], [[[[5.0]]]])",
    ],
    "ScatterND": [
        "(square, pairs, scales)",
        *(f'<reduction="{how}">(square, [[1], [-2]], updates)' for how in ("add", "mul", "max", "min")),
    ],
    "QuantizeLinear": [
        "(halves, 1.0)",
        "(x, 0.02, zero)",
        "(x, scales, zeros)",
        "<axis=-3>(x, scales, zeros)",
        "<output_dtype=3>(x, 0.02)",
    ],
    "DequantizeLinear": [
        *("(bytes, 0.5)", "(bytes, 0.5, zero)", "(signed, 0.1)", "(small, 0.5)", "(bytes, scales, zeros)"),
        *("<axis=0>(signed, [0.5, 2.0])", "<axis=1, block_size=2>(signed, [[0.5, 2.0], [1.0, 3.0]])"),
    ],
}
WAYS = {op: ways for ops, ways in CALLS.items() for op in ops.split()}


def opsets_of(op):
    versions = {
        s.since_version for s in onnx.defs.get_all_schemas_with_history() if (s.name, s.domain) == (op, "")
    }
    return sorted({max(version, 7) for version in versions if version <= NEWEST})


def model_calling(op, way, opset, dtype):
    attributes, _, arguments = way.rpartition("(")
    values = map(np.asarray, eval(f"[{arguments[:-1]}]", dict(CONSTANTS)))
    operands = {f"c{n}": x.astype(dtype) if x.dtype.kind == "f" else x for n, x in enumerate(values)}
    inputs = {name: x for name, x in operands.items() if x.dtype.kind != "U"}
    names = ", ".join(name if name in inputs else '""' for name in operands)
    results = "y, z" if op == "Split" else "y"
    return model_of(f"() => ({results})", f"{results} = {op}{attributes}({names})", opset, **inputs), inputs


@pytest.mark.parametrize("op", sorted(FOLDABLE))
def test_a_folded_op_gives_what_onnx_runtime_gives(op):
    tried = set()
    for opset, way, dtype in itertools.product(opsets_of(op), WAYS[op], (np.float32, np.float16)):
        model, inputs = model_calling(op, way, opset, dtype)
        try:
            expected = run_onnxruntime(model, [])
        except Exception:  # this way belongs to another opset, or to another op of its row
            continue
        tolerance = 2e-6 if dtype is np.float32 else 2**-10
        for found, wanted in zip(Folding(opset).fold(model.graph.node[0], inputs), expected, strict=True):
            place = f"{way} at opset {opset} in {dtype.__name__}"
            np.testing.assert_allclose(found, wanted, tolerance, 1e-6, strict=True, err_msg=place)
        tried.add(opset)
    assert sorted(tried) == opsets_of(op)


@pytest.mark.parametrize("fold", ["Softmax<axis=1>(stored)", "Unsqueeze<axes=[-2, -1]>(row)"])
def test_a_folded_constant_reaches_the_net(fold):
    body = f"c = {fold} y = Add(x, c)"
    model = model_of(
        "(float[N, 3, 3, 3] x) => (float[] y)", body, 11, stored=random(1, 3, 3, 3), row=random(3)
    )
    agrees(model, (2, 3, 3, 3))


def test_filters_that_a_batch_norm_standardises_are_folded():
    body = """s, m, v = BatchNormalization<training_mode=1, epsilon=0.1>(rows, gain, shift, mean, var)
              w = Reshape(s, shape) y = Conv(x, w)"""
    constants = {"rows": random(1, 3, 8), "gain": random(3) ** 2, "shift": random(3), "shape": [3, 2, 2, 2]}
    constants |= {"mean": [1.0] * 3, "var": [2.0] * 3}
    model = model_of("(float[N, 2, 4, 4] x) => (float[] y)", body, **constants)
    assert ops_of(agrees(model, (2, 2, 4, 4))) == ["conv"]
