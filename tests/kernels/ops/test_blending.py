"""Cubic and antialiased resizing, crops, adaptive pools and grids, against the oracle."""

import numpy as np
import pytest

from convgen.frontends.spec.build import build_spec
from tests.kernels.ops.support import run, side_by_side
from tests.support import layer, spec_of, verify

formats = pytest.mark.parametrize(
    ("dtype", "layout", "arch"),
    [
        ("float16", "channels_last", "sm_90"),
        pytest.param("float32", "channels_first", "sm_80", marks=pytest.mark.slow),
    ],
)
CROP = {"coordinates": "tf_crop_and_resize", "region": [[0.4, 1.2], [0.9, -0.1]], "fill": 7}


def resize(mode, **keys):
    return layer("upsample", mode=mode, **keys)


@formats
def test_resizing_and_adaptive_pools(dtype, layout, arch):
    spec = side_by_side(
        ((2, 8, 5, 6), resize("bicubic", size=[7, 8], activation="relu")),
        ((2, 3, 9), resize("cubic", scale_factor=1.7, exclude_outside=True, coordinates="asymmetric")),
        ((2, 8, 13, 4), resize("bicubic", size=[4, 6], antialias=True)),
        ((2, 2, 7, 3, 9), resize("linear", size=[2, 3, 4], antialias=True, coordinates="align_corners")),
        ((2, 8, 5, 6), resize("linear", size=[4, 8], **CROP)),
        ((2, 8, 5, 6), resize("nearest", size=[4, 8], **CROP)),
        ((2, 8, 7, 5), layer("adaptive_avg_pool", output_size=[3, 8])),
        ((2, 3, 7, 5), layer("adaptive_max_pool", output_size=[4, 2])),
        dtype=dtype,
        layout=layout,
    )
    verify(spec, arch, batch=3)


def sampling(source, grid, *ways, **header):
    layers = [layer("grid_sample", "x", "grid", name=f"y{i}", **way) for i, way in enumerate(ways)]
    spec = spec_of(source, *layers, inputs={"x": source, "grid": grid}, **header)
    del spec["input"]
    return spec | {"outputs": [each["name"] for each in layers]}


@formats
def test_no_coordinate_leaves_the_input(dtype, layout, arch):
    ways = [
        {"mode": mode, "padding_mode": outside, "align_corners": (i + j + (arch == "sm_80")) % 2 == 0}
        for i, mode in enumerate(("nearest", "linear", "cubic"))
        for j, outside in enumerate(("zeros", "border", "reflection"))
    ]
    spec = sampling(
        [1, 8, 1, 5], [1, 6, 6, 2], *ways, dtype=dtype, layout=layout, input_dtype={"grid": "float32"}
    )
    random = np.random.default_rng(0)
    grid = random.uniform(-3, 3, (1, 6, 6, 2)).astype(np.float32)
    grid.reshape(-1)[:33:3] = [np.nan, np.inf, -np.inf, 3e38, -3e38, 1e10, -1e10, 2**31, -1, 1, 0]
    verify(spec, arch, inputs={"x": random.standard_normal((1, 8, 1, 5)).astype(dtype), "grid": grid})


def test_a_point_that_is_no_number_lies_before_the_first_cell():
    ways = ({"padding_mode": outside} for outside in ("zeros", "border"))
    spec = sampling([1, 1, 3], [1, 3, 1], *ways, dtype="float32")
    zeros, border = run(spec, x=np.float32([[[1, 2, 3]]]), grid=np.float32([[[np.nan], [np.inf], [0]]]))
    assert (zeros.ravel().tolist(), border.ravel().tolist()) == ([0, 0, 2], [1, 3, 2])


def test_a_cubic_filter_at_no_number_gives_none():
    ways = ({"mode": "cubic", "padding_mode": outside} for outside in ("zeros", "border", "reflection"))
    spec = sampling([1, 1, 3], [1, 3, 1], *ways, dtype="float32")
    for y in run(spec, x=np.float32([[[1, 2, 3]]]), grid=np.float32([[[np.nan], [np.inf], [0]]])):
        np.testing.assert_array_equal(y.ravel(), [np.nan, np.nan, 2])


@pytest.mark.slow
def test_at_any_size():
    layers = [
        resize("bicubic", size=["width", 4], name="a"),
        resize("bilinear", size=[3, "height"], antialias=True, name="b"),
        resize("cubic", size=["width", 3], antialias=True, align_corners=True, name="c"),
        resize("linear", size=["height", 5], name="d", **CROP),
        layer("adaptive_avg_pool", output_size=[3, "height"], name="e"),
        layer("conv", out_channels=2, kernel_size=1, name="flow"),
    ]
    warp = [
        layer("transpose", dims=[0, 2, 3, 1], name="grid"),
        layer("grid_sample", "input", "grid", name="f"),
    ]
    spec = spec_of(
        [1, 8, "height", "width"],
        *({**each, "from": "input"} for each in layers),
        *warp,
        sizes={"height": 6, "width": 5},
        outputs=list("abcdef"),
    )
    verify(spec, sizes=[{"height": h, "width": w} for h, w in ((1, 1), (4, 4), (11, 3))])


def test_the_steps_to_a_grid_keep_float32():
    spec = spec_of(
        [1, 8, 4, 4],
        layer("conv", out_channels=2, kernel_size=1, name="flow"),
        layer("constant", shape=[2, 4, 4], name="base"),
        layer("add", "flow", "base", name="sum"),
        layer("transpose", dims=[0, 2, 3, 1], name="grid"),
        layer("grid_sample", "input", "grid", name="y"),
    )
    graph = build_spec(spec).graph
    assert [graph[name].dtype for name in ("flow", "grid", "y")] == ["float16", "float32", "float16"]
    verify(spec)
