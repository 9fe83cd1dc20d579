"""Rolls, repeats, sliding windows, and the convolutions that are made of them."""

from math import prod

import numpy as np
import pytest

from convgen import SpecError
from convgen.frontends.spec.build import build_spec
from tests.kernels.ops.support import run, side_by_side
from tests.support import layer, lowered, spec_of, verify

UNEVEN = {"stride": [2, 1], "dilation": [1, 2], "padding": [[1, 0], [2, 3]]}
every_format = pytest.mark.parametrize(
    ("dtype", "layout", "arch"),
    [
        ("float16", "channels_last", "sm_90"),
        pytest.param("float32", "channels_first", "sm_80", marks=pytest.mark.slow),
        pytest.param("bfloat16", "channels_first", "sm_75", marks=pytest.mark.slow),
        pytest.param("tfloat32", "channels_last", "sm_80", marks=pytest.mark.slow),
    ],
)


def reading(shapes, *layers, **header):
    return {"inputs": shapes, "layers": list(layers), **header}


@every_format
def test_rearranging(dtype, layout, arch):
    unfold, fold = layer("unfold", kernel_size=[3, 2], **UNEVEN), layer("fold", kernel_size=[3, 2], **UNEVEN)
    spec = side_by_side(
        ([2, 8, 5, 6], layer("roll", shifts=[-7, 2], axis=[2, 3], activation="tanh")),
        ([2, 8, 5], layer("repeat", repeats=[2, 3], axis=[1, 2])),
        ([2, 8, 3, 4], layer("repeat_interleave", repeats=2, axis=[2, 3], activation="relu")),
        (
            [2, 4, 7, 6],
            unfold,
            layer("flatten", axis=2),
            {**fold, "output_size": [7, 6], "activation": "tanh"},
        ),
        ([2, 3, 3, 4, 5], layer("unfold", kernel_size=2, padding="same")),
        dtype=dtype,
        layout=layout,
    )
    assert verify(spec, arch, batch=3).families == ["pad", "repeat", "repeat", *["columns"] * 3]


def test_integers_are_moved_whole():
    x = np.arange(8).reshape(1, 2, 4) + 2**40 + 1
    layers = [
        layer("roll", shifts=1, axis=2),
        layer("repeat", repeats=2, axis=1),
        layer("unfold", kernel_size=4),
    ]
    got = run(reading({"x": x.shape}, *layers, input_dtype="int64"), x=x)
    assert got.ravel().tolist() == np.tile(np.roll(x, 1, 2), (1, 2, 1)).ravel().tolist()


@every_format
@pytest.mark.parametrize("op", ["dynamic_conv", "dynamic_conv_transpose"])
def test_computed_filters(op, dtype, layout, arch):
    shapes, layers = {"x": [2, 16, 5, 6]}, []
    for name, groups, outputs in (("dense", 2, 16), ("depthwise", 16, 16), ("narrow", 4, 12)):
        channels = [outputs, 16 // groups] if op == "dynamic_conv" else [16, outputs // groups]
        shapes[f"{name}_filters"] = [2, *channels, 3, 2]
        layers.append(
            layer(op, "x", f"{name}_filters", name=name, groups=groups, activation="relu", **UNEVEN)
        )
    spec = reading(shapes, *layers, outputs=[each["name"] for each in layers], dtype=dtype, layout=layout)
    families = verify(spec, arch, batch=3).families
    assert families.count("correlation") == 2
    assert ("plain_matmul" if dtype == "float32" or arch == "sm_75" else "matmul") in families


@every_format
def test_deformed_windows(dtype, layout, arch):
    shapes = {"x": [2, 16, 5, 6], "offsets": [2, 24, 2, 9], "mask": [2, 12, 2, 9]}
    deform = layer("deform_conv", *shapes, out_channels=8, kernel_size=[3, 2], groups=2, **UNEVEN)
    verify(reading(shapes, deform, dtype=dtype, layout=layout), arch, batch=3)


def test_no_offset_leaves_the_input():
    offsets = [0.25, -1.5, np.nan, np.inf, -np.inf, 2.0**31, -(2.0**31), 2.0**32, -1e30, 0.5]
    given = {"x": np.arange(1.0, 11), "offsets": np.array(offsets)}
    given = {name: array.astype(np.float32).reshape(1, 1, -1) for name, array in given.items()}
    spec = reading(dict.fromkeys(given, (1, 1, 10)), layer("unfold", *given, kernel_size=1), dtype="float32")
    verify(spec, inputs=given)
    np.testing.assert_equal(run(spec, **given).ravel(), [1.25, 0.5, np.nan, 0, 0, 0, 0, 0, 0, 5])


@pytest.mark.slow
def test_named_sizes():
    window = {"kernel_size": 3, "padding": 1, "stride": 2}
    layers = [
        layer("roll", "x", shifts=[-3, "width // 2"], axis=[2, 3]),
        layer("unfold", **window),
        layer("fold", output_size=["height", "width"], **window, name="folded"),
        layer("conv", out_channels=18, **window, name="offsets"),
        layer("deform_conv", "folded", "offsets", out_channels=8, **window, name="deformed"),
        layer("dynamic_conv", "deformed", "dense", padding="same", stride=2, name="small"),
        layer("dynamic_conv_transpose", "small", "dense", stride=2, name="large"),
        layer("dynamic_conv", "large", "depthwise", groups=8, padding=1),
        layer("repeat", repeats=2, axis=2),
        layer("repeat_interleave", repeats="width", axis=3),
    ]
    shapes = {"x": [2, 8, "height", "width"], "dense": [2, 8, 8, 3, 3], "depthwise": [2, 8, 1, 3, 3]}
    sizes = [{"height": 1, "width": 1}, {"height": 2, "width": 7}, {"height": 9, "width": 4}]
    verify(reading(shapes, *layers, sizes={"height": 8, "width": 8}, dtype="float16"), sizes=sizes)


@pytest.mark.parametrize(
    "table", [layer("repeat", repeats=2, axis=[2, 3]), layer("roll", shifts=5, axis=[2, 3])]
)
def test_copies_move_little_more_than_their_least_bytes(table):
    result = verify(spec_of([1, 64, 12, 12], table))
    cells = sum(prod(node.shape) for node in result.lowered.spec.graph)
    assert sum(32 * (each.sectors_read + each.sectors_written) for each in result.counters) <= 1.2 * 2 * cells


def test_a_deformable_convolution_keeps_its_neighbours_in_its_product():
    shapes = {"x": [1, 32, 8, 8], "offsets": [1, 18, 8, 8]}
    deform = layer("deform_conv", *shapes, out_channels=32, kernel_size=3, padding=1)
    spec = reading(shapes, deform, layer("batch_norm", activation="relu"), layout="channels_last")
    assert len(lowered(spec).program.groups) == 2


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (layer("roll", "x", shifts=[1, 2, 3], axis=[2, 3]), "one for each of the 2 axes"),
        (layer("repeat", "x", repeats=0, axis=1), "from 1 up"),
        (layer("unfold", "x", kernel_size=7), "spans 7x7"),
        (layer("fold", "x", kernel_size=2, output_size=[5, 5]), "it has 4x4 windows"),
        (layer("fold", "x", kernel_size=3, output_size=[7, 7]), "do not divide"),
        (layer("dynamic_conv", "x", "x"), "do not suit"),
        (layer("dynamic_conv", "x", "filters", groups=2), "do not suit"),
        (layer("deform_conv", "x", "x", out_channels=4, kernel_size=3), "its windows need 1x18x3x3"),
    ],
)
def test_errors(table, message):
    with pytest.raises(SpecError, match=message):
        build_spec(reading({"x": [1, 4, 5, 5], "filters": [1, 4, 4, 3, 3]}, table))
