"""The matrix products, compiled once with named sizes, and run at several."""

from contextlib import nullcontext

import numpy as np
import pytest

from benchmarks.layers import with_open_axes
from convgen.errors import SpecError
from convgen.kernels.gemm.implicit_gemm.tiling import GemmSchedule
from tests.support import conv, layer, lowered, spec_of, verify

FAMILIES = [("implicit_gemm", "sm_80"), ("im2col", "sm_80"), ("wgmma", "sm_90")]
NARROW = [("narrow", "sm_80"), ("narrow", "sm_90")]


def transposed(*arguments, **keys):
    return conv(*arguments, op="conv_transpose", **keys)


def verify_open(spec, arch, **keys):
    """At the least sizes, at odd and even ones, and past one tile."""
    named = spec if "sizes" in spec else with_open_axes(spec)
    names = list(named["sizes"])
    wanted = {1: [(1,), (6,), (141,)], 2: [(1, 1), (2, 7), (13, 12)], 3: [(1, 1, 1), (3, 2, 9)]}[len(names)]
    rules = lowered(named, arch).program.sizes
    sizes = [rules.nearest(dict(zip(names, each, strict=True))) for each in wanted]
    return verify(named, arch, sizes=sizes, **keys)


@pytest.mark.parametrize(("family", "arch"), FAMILIES)
@pytest.mark.parametrize(
    ("sizes", "tested"),
    [
        ([8, 8], conv(16, 3, stride=2, padding="same")),
        ([8, 8], transposed(16, 4, stride=2, padding=1)),
        pytest.param([9], conv(16, 3, stride=3, dilation=2), marks=pytest.mark.slow),
        pytest.param([4, 4, 4], conv(16, [2, 1, 3], padding="same"), marks=pytest.mark.slow),
        pytest.param([8, 8], transposed(16, 2, stride=2), marks=pytest.mark.slow),
    ],
)
def test_one_kernel_serves_every_size(family, arch, sizes, tested):
    spec = spec_of([2, 16, *sizes], {**tested, "algorithm": family})
    (named,), (fixed,) = verify_open(spec, arch).lowered.program.groups, lowered(spec, arch).program.groups
    assert named.schedule == fixed.schedule


@pytest.mark.parametrize(("family", "arch"), NARROW)
@pytest.mark.parametrize(
    "sizes", [[9, 9], *(pytest.param(s, marks=pytest.mark.slow) for s in ([70], [3, 4, 5]))]
)
def test_narrow_serves_every_size(family, arch, sizes):
    verify_open(spec_of([2, 8, *sizes], conv(16, 3, padding=1, algorithm=family)), arch)


@pytest.mark.parametrize(("outputs", "typical"), [(3, 6), (16, 1)])
def test_phases_that_have_no_pixel_at_a_small_size(outputs, typical):
    tested = transposed(outputs, 5, stride=4, padding=2, algorithm="implicit_gemm")
    verify_open(spec_of([2, 8, typical], tested), "sm_80")


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_padding_modes(mode):
    tested = conv(8, 3, stride=2, padding="same", padding_mode=mode, algorithm="implicit_gemm")
    verify_open(spec_of([1, 8, 8, 8], tested), "sm_80")


@pytest.mark.slow
@pytest.mark.parametrize(("family", "arch"), FAMILIES)
def test_split_sums_and_rows_of_a_linear_layer(family, arch):
    tested = layer("linear", out_features=16, algorithm=family)
    spec = spec_of([1, "rows", 2048], tested, layout="channels_first", sizes={"rows": 4})
    (group,) = verify_open(spec, arch).lowered.program.groups
    assert group.schedule["splits"] > 1


@pytest.mark.slow
@pytest.mark.parametrize(("family", "arch"), FAMILIES + NARROW)
def test_views_with_open_strides_and_offsets(family, arch):
    layers = [
        layer("slice", axis=2, start="height // 2"),
        layer("slice", axis=3, start=1, name="crop"),
        conv(8, 3, padding=1, algorithm=family, name="tested"),
        layer("add", "tested", "crop", name="sum"),
        layer("concat", "crop", "sum", axis=3),
    ]
    verify_open(spec_of([2, 8, 8, 8], *layers) | with_open_axes({"input": [2, 8, 8, 8]}), arch)


@pytest.mark.parametrize(
    ("crop", "taken"), [({"stop": 5}, True), ({"start": -4}, True), ({"step": 2}, False)], ids=str
)
def test_tma_takes_a_crop_whose_rows_nest_at_every_size(crop, taken):
    layers = layer("slice", axis=3, **crop), conv(8, 3, padding=1, algorithm="wgmma")
    with nullcontext() if taken else pytest.raises(SpecError, match="TMA cannot walk"):
        lowered(with_open_axes(spec_of([1, 8, 8, 8], *layers)), "sm_90")


@pytest.mark.slow
def test_merged_phases_mend_at_any_size():
    spec = with_open_axes(spec_of([1, 8, 6], transposed(2, 3, stride=2, algorithm="implicit_gemm")))
    cells = np.ones((1, 8, 11), np.float32)
    cells[0, 3, 7] = np.inf
    merged = GemmSchedule(128, 16, 32, stages=1, merged=1)
    verified = verify(spec, schedule=merged, sizes=[{"width": 11}], inputs={"input": cells})
    assert "Mending" in verified.lowered.device_code
