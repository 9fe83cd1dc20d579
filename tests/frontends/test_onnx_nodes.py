"""ONNX's own node tests, through the kernels. benchmarks/onnx_nodes.py runs them all."""

from dataclasses import replace

import pytest

pytest.importorskip("onnx")

from onnx.reference import ReferenceEvaluator

from benchmarks.onnx_nodes import cases_by_op, run_case

QUICK = """conv_with_strides_and_asymmetric_padding convtranspose_output_shape convtranspose_3d
    maxpool_2d_same_lower averagepool_2d_ceil gemm_all_attributes matmul_bcast softmax_axis_0
    resize_upsample_scales_linear reduce_mean_default_axes_keepdims_random constant_pad slice_neg_steps
    split_equal_parts_1d_opset13 prelu_broadcast instancenorm_epsilon argmax_default_axis_random
    depthtospace_example elu softplus erf exp sqrt_example attention_3d_gqa_causal"""


# ONNX worked these out in float16, and so is itself more than a step from the exact result.
ROUNDED_AT_EVERY_STEP = ("test_attention_4d_fp16", "test_attention_4d_causal_fp16")


def with_exact_results(case):
    ((inputs, _),) = case.data_sets
    feeds = {info.name: x.astype("float64") for info, x in zip(case.model.graph.input, inputs, strict=True)}
    results = ReferenceEvaluator(case.model).run(None, feeds)
    return replace(case, data_sets=[(inputs, [y.astype("float16") for y in results])])


@pytest.fixture(scope="module")
def cases():
    return cases_by_op()


def test_a_slice_of_the_node_tests(cases):
    by_name = {case.name: case for group in cases.values() for case in group}
    for name in QUICK.split():
        outcome = run_case(by_name[f"test_{name}"])
        assert outcome.kind == "passed", f"{name}: {outcome.detail}"


@pytest.mark.slow
def test_every_node_test(cases):
    for op, group in cases.items():
        for case in group:
            case = with_exact_results(case) if case.name in ROUNDED_AT_EVERY_STEP else case
            outcome = run_case(case)
            is_window = op in ("Conv", "ConvTranspose", "AveragePool", "MaxPool")
            may_be_refused = not is_window or "uint8" in case.name or "argmax" in case.name
            assert outcome.kind in ("passed", "refused" if may_be_refused else "passed"), (case.name, outcome)
