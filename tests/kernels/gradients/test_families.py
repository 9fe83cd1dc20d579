"""Each fast kernel for a weight's gradient, against the oracle."""

from math import prod

import pytest

import convgen
from benchmarks import layers
from convgen import oracle
from convgen.base import limits
from convgen.check import seeded_inputs
from convgen.compiler.lowering.choice import choose
from convgen.compiler.lowering.lower import pieces_of
from convgen.frontends.spec.build import build_spec
from convgen.program.target import target_named
from tests.kernels.gradients.support import gradient_spec, named, sizes_of
from tests.support import verify

WIDE = {"result": "float32"}  # which hides no error of the sum
QUICK = {
    "gemm": ("sm_80", [3, 24, 9, 7], 40, 3, {"padding": 1, "stride": [2, 1]}),
    "wgmma": ("sm_90", [5, 72, 9, 7], 40, [2, 3], {"padding": 1}),
    "patch": ("sm_80", [3, 32, 9, 7], 32, 3, {"padding": 1, "groups": 8}),
    "patch stem": ("sm_90", [2, 3, 19, 17], 24, 5, {"padding": 2, "stride": 2}),
    "depthwise": ("sm_80", [3, 24, 9, 7], 24, 3, {"padding": 1, "groups": 24}),
}
FIRST = {"layout": "channels_first"}
SLOW = {
    "depthwise_1d": ("sm_90", [3, 6, 1600], 6, 4, {"padding": "causal", "groups": 6, **FIRST}),
    "depthwise_1d dilated": (
        "sm_80",
        [2, 6, 96],
        6,
        3,
        {"padding": 5, "dilation": 5, "stride": 2, "groups": 6, **FIRST},
    ),
    "depthwise_1d long": (
        "sm_75",
        [2, 5, 77],
        5,
        35,
        {"padding": 17, "padding_mode": "reflect", "groups": 5, **FIRST},
    ),
    "depthwise_1d wide": (
        "sm_80",
        [2, 5, 80],
        5,
        41,
        {"padding": 20, "groups": 5, "dtype": "float32", **FIRST},
    ),
    "gemm 1x1": ("sm_80", [3, 72, 9, 7], 136, 1, {"dtype": "bfloat16"}),
    "gemm tfloat32": ("sm_80", [2, 20, 50], 12, 4, {"dtype": "tfloat32", "padding": "causal", "dilation": 3}),
    "gemm float32": ("sm_90", [2, 12, 4, 5, 6], 18, 2, {"dtype": "float32", "groups": 6, "padding": 1}),
    "gemm odd": ("sm_75", [2, 7, 9, 7], 3, 3, {"padding": 2, "padding_mode": "reflect"}),
    "wgmma 1x1": ("sm_90", [5, 24, 9, 7], 144, 1, {"dtype": "bfloat16"}),
    "wgmma 1d": ("sm_90", [3, 96, 200], 96, 3, {"stride": 2, "dilation": 5, "padding": "causal"}),
    "wgmma 27 taps": ("sm_90", [1, 96, 3, 5, 6], 96, 3, {"padding": 1}),
    "wgmma 3d": ("sm_90", [2, 64, 4, 5, 6], 80, 2, {"groups": 2, "padding": 1}),
    "patch 24": ("sm_80", [2, 96, 14, 14], 96, 3, {"padding": 1, "groups": 4, "stride": 2}),
    "patch dense": ("sm_90", [2, 32, 300], 20, 5, {"padding": 9, "dilation": 4, "padding_mode": "circular"}),
    "patch 3d": ("sm_75", [2, 6, 4, 5, 6], 12, 3, {"groups": 3, "padding": 1, "layout": "channels_first"}),
    "patch patchify": ("sm_80", [2, 3, 32, 32], 96, 4, {"stride": 4, "layout": "channels_first"}),
    "patch grey": ("sm_80", [2, 1, 300], 16, 10, {"stride": 5, "dtype": "bfloat16"}),
    "depthwise 7x7": ("sm_90", [2, 40, 14, 15], 40, 7, {"padding": 3, "groups": 40, "stride": 2}),
    "depthwise large": ("sm_80", [1, 16, 12, 14], 16, [13, 15], {"padding": "same", "groups": 16}),
    "depthwise 1d": ("sm_80", [2, 70, 150], 70, 4, {"padding": "causal", "groups": 70, "dtype": "float32"}),
    "depthwise dilated": ("sm_80", [2, 8, 30, 9], 8, 3, {"padding": 24, "dilation": 24, "groups": 8}),
    "depthwise 3d": (
        "sm_75",
        [2, 5, 4, 5, 6],
        5,
        3,
        {"groups": 5, "padding": 1, "padding_mode": "replicate"},
    ),
}


def case(name):
    arch, x, outputs, kernel, keys = (QUICK | SLOW)[name]
    return gradient_spec(x, outputs, kernel, algorithm=f"wgrad_{name.split()[0]}", **WIDE, **keys), arch


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)])
def test_against_the_oracle(name):
    spec, arch = case(name)
    verify(spec, arch, batch=spec["inputs"]["x"][0] + 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", QUICK)
def test_named_sizes(name):
    spec, arch = case(name)
    verify(named(spec), arch, batch=1, sizes=[sizes_of(spec, 1, 1), sizes_of(spec, 21, 34)])


@pytest.mark.slow
@pytest.mark.parametrize("name", QUICK)
def test_chunks(name, monkeypatch):
    spec, arch = case(name)
    graph = build_spec(spec).graph
    monkeypatch.setattr(limits, "LAUNCH_ELEMENTS", 6 * max(prod(node.shape[1:]) for node in graph.inputs))
    net, inputs = convgen.compile(spec, arch=arch, device="emulator"), seeded_inputs(graph, 13)
    assert net.program.max_batch == 6
    assert oracle.compare(
        net(**inputs), oracle.expect(graph, "dw", {n: x.astype("f2") for n, x in inputs.items()}, {})
    ).ok


@pytest.mark.slow
@pytest.mark.parametrize("name", QUICK)
def test_probing_inputs(name):
    spec, arch = case(name)
    assert (report := convgen.compile(spec, arch=arch, device="emulator").check()).ok, str(report)


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_every_row_of_the_suite_has_a_fast_kernel(arch):
    for row in layers.rows():
        (piece,) = pieces_of(build_spec(layers.weight_gradient_of(row)).graph, target_named(arch))
        family = choose(piece.task).family.name
        is_depthwise = row["groups"] == row["in_channels"]
        assert family != "wgrad_plain" and (is_depthwise or family != "wgrad_depthwise"), row["name"]
