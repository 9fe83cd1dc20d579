"""ONNX's own node tests, through the kernels. benchmarks/onnx_nodes.py runs them all."""

import pytest

pytest.importorskip("onnx")

from benchmarks.onnx_nodes import cases_by_op, run_case

QUICK = """conv_with_strides_and_asymmetric_padding convtranspose_output_shape convtranspose_3d
    maxpool_2d_same_lower averagepool_2d_ceil gemm_all_attributes matmul_bcast softmax_axis_0
    resize_upsample_scales_linear reduce_mean_default_axes_keepdims_random constant_pad slice_neg_steps
    split_equal_parts_1d_opset13 prelu_broadcast instancenorm_epsilon argmax_default_axis_random
    depthtospace_example elu softplus erf exp sqrt_example attention_3d_gqa_causal
    triu_neg lppool_2d_pads lrn rotary_embedding bitwise_not_3d"""

WHOLE = ("Conv", "ConvTranspose", "AveragePool", "MaxPool", "Resize", "GridSample")  # none is refused
DISPUTED = ("test_attention_4d_fp16", "test_attention_4d_causal_fp16")  # docs/onnx.md says why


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
            outcome = run_case(case)
            allowed = ["disputed"] if case.name in DISPUTED else ["passed", *["refused"] * (op not in WHOLE)]
            assert outcome.kind in allowed, (case.name, outcome)
