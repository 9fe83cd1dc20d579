"""The fast families on eight-bit operands. The oracle is exact for their sums."""

import pytest

from benchmarks.layers import with_open_axes
from tests.quantized import dequantize, quantize, quantized
from tests.support import conv, layer, lowered, spec_of, verify

FLOAT8 = "float8_e4m3fn"
SLOW = pytest.mark.slow


def cases(named, *quick):
    return pytest.mark.parametrize("name", [n if n in quick else pytest.param(n, marks=SLOW) for n in named])


def one_product(shape, product, dtype="int8", layout="channels_last", **keys):
    keys = {"weight_dtype": FLOAT8 if dtype == FLOAT8 else "int8", "result": dtype, **keys}
    return spec_of(shape, *quantized(product, **keys), dtype="float32", input_dtype=dtype, layout=layout)


def runs_on(family, spec, arch, **keys):
    run = verify(spec, arch, fusing="most", **keys)
    assert [each for each in run.families if each != "transpose"] == [family]
    assert run.lowered.tasks[0].in_eight_bits
    assert not any(run.binary.usage(each.kernel).spill_bytes for each in run.lowered.program.launches)
    return run


DENSE = {
    "padded": ([2, 32, 7, 6], conv(48, 3, padding=1, activation="relu"), {}),
    "unsigned": ([2, 64, 9, 8], conv(32, [2, 3], stride=2, padding=[[1, 0], [2, 3]]), {"dtype": "uint8"}),
    "longer than its input": ([3, 16, 4], conv(16, 5, dilation=2, padding=7), {"result": None}),
    "3D": ([1, 16, 3, 4, 5], conv(16, 3, padding=1), {"zero_point": False, "weight_dtype": "uint8"}),
    "split": ([1, 1024, 3, 3], conv(32, 3, padding=1), {}),
    "transposed": (
        [2, 32, 4, 5],
        conv(16, [3, 4], "conv_transpose", stride=2, padding=1, output_padding=[1, 0]),
        {},
    ),
    "linear": ([5, 96], layer("linear", out_features=48), {"result": None}),
    "float8": ([2, 160, 5, 6], conv(48, 3, padding=1), {"dtype": FLOAT8}),
}


@cases(DENSE, "transposed", "float8")
@pytest.mark.parametrize(("family", "arch"), [("implicit_gemm", "sm_89"), ("wgmma", "sm_90")])
def test_dense_layers(family, arch, name):
    shape, product, keys = DENSE[name]
    runs_on(family, one_product(shape, {**product, "algorithm": family}, **keys), arch)


UNSIGNED = {"dtype": "uint8", "weight_dtype": "uint8", "weight_zero_point": True}
GENERAL = {
    "weight zero points": ([2, 24, 6, 5], conv(20, 3, padding=1, groups=2), UNSIGNED),
    "merged phases": ([2, 16, 4, 5], conv(8, 2, "conv_transpose", stride=2), UNSIGNED),
    "phases with no tap": ([2, 16, 7], conv(6, 2, "conv_transpose", stride=3, groups=2), {}),
    "odd channels": ([2, 7, 6, 5], conv(5, 3, padding=1, padding_mode="reflect"), {}),
}


@cases(GENERAL, "weight zero points")
def test_what_only_the_general_family_takes(name):
    shape, product, keys = GENERAL[name]
    runs_on("implicit_gemm", one_product(shape, {**product, "algorithm": "implicit_gemm"}, **keys), "sm_80")


@pytest.mark.parametrize(
    ("family", "arch", "channels"),
    [
        ("implicit_gemm", "sm_80", 16),
        pytest.param("wgmma", "sm_90", 16, marks=SLOW),
        pytest.param("stem", "sm_80", 3, marks=SLOW),
    ],
)
def test_borders_at_any_size(family, arch, channels):
    spec = with_open_axes(one_product([2, channels, 9, 8], conv(16, 5, padding=2, algorithm=family)))
    names = list(lowered(spec, arch).spec.graph.sizes.typical)
    runs_on(
        family, spec, arch, sizes=[dict(zip(names, each, strict=True)) for each in ((1, 2), (3, 7), (12, 5))]
    )


def with_shortcut(shape, channels, family, dtype="int8", stride=2):
    keys = {"weight_dtype": FLOAT8 if dtype == FLOAT8 else "int8", "result": dtype}
    layers = [
        *quantized(conv(channels, 1, stride=stride, algorithm=family), name="a", **keys),
        *quantized(conv(channels, 3, stride=stride, padding=1, algorithm=family), name="b", **keys),
        dequantize("a"),
        dequantize("b"),
        layer("add", "a_real", "b_real", activation="relu"),
        quantize("y", dtype=dtype),
    ]
    return spec_of(shape, *layers, dtype="float32", input_dtype=dtype)


@pytest.mark.parametrize("dtype", ["int8", pytest.param(FLOAT8, marks=SLOW)])
@pytest.mark.parametrize(("family", "arch"), [("implicit_gemm", "sm_89"), ("wgmma", "sm_90")])
def test_a_projected_shortcut_waits_in_registers(family, arch, dtype):
    runs_on(family, with_shortcut([3, 32, 9, 12], 48, family, dtype), arch)


def with_residual(shape, product, *rest, dtype="int8"):
    layers = [
        *quantized(product, name="a", weight_dtype=FLOAT8 if dtype == FLOAT8 else "int8", result=dtype),
        dequantize("a"),
        dequantize("input"),
        layer("add", "a_real", "input_real", activation="relu"),
        quantize("sum", dtype=dtype),
    ]
    return spec_of(shape, *layers, *rest, dtype="float32", input_dtype=dtype)


@SLOW
def test_a_residual_comes_by_tma():
    run = runs_on("wgmma", with_residual([3, 64, 13, 12], conv(64, 3, padding=1, algorithm="wgmma")), "sm_90")
    assert run.lowered.device_code.count("const __grid_constant__ TensorMap") == 4


@pytest.mark.parametrize("dtype", ["uint8", pytest.param(FLOAT8, marks=SLOW)])
def test_two_pointwise_layers(dtype):
    second = quantized(conv(24, 1), "sum", weight_dtype=FLOAT8 if dtype == FLOAT8 else "int8", result=dtype)
    runs_on("pointwise_pair", with_residual([2, 72, 5, 7], conv(72, 1), *second, dtype=dtype), "sm_89")


@pytest.mark.parametrize(
    ("product", "keys"),
    [
        (conv(32, 3, padding=1), {"layout": "channels_first"}),
        (conv(20, 5, stride=2, padding=2), {"dtype": "uint8", "result": None}),
        (conv(16, 3, stride=2, padding=1), {"dtype": FLOAT8}),
    ],
)
@SLOW
def test_stems(product, keys):
    runs_on("stem", one_product([2, 3, 9, 20], {**product, "algorithm": "stem"}, **keys), "sm_89")


@pytest.mark.parametrize("layout", ["channels_first", pytest.param("channels_last", marks=SLOW)])
def test_a_stem_quantizes_its_image_and_pools(layout):
    layers = [
        quantize("image"),
        *quantized(conv(32, 7, stride=2, padding=3, algorithm="stem", activation="relu"), "image"),
        dequantize("y"),
        layer("max_pool", kernel_size=3, stride=2, padding=1),
        quantize("pooled", weights="y"),
    ]
    runs_on("stem", spec_of([2, 3, 20, 24], *layers, dtype="float32", layout=layout), "sm_80")


@pytest.mark.parametrize(
    ("hidden", "dtype"),
    [(48, "int8"), pytest.param(96, "uint8", marks=SLOW), pytest.param(32, FLOAT8, marks=SLOW)],
)
def test_a_pointwise_layer_takes_its_input_from_registers(hidden, dtype):
    keys = {"weight_dtype": FLOAT8 if dtype == FLOAT8 else "int8", "result": dtype}
    layers = [
        *quantized(conv(hidden, 3, padding=1, algorithm="wgmma", activation="relu"), name="a", **keys),
        *quantized(conv(208, 1, algorithm="wgmma"), "a", name="b", **keys),
        dequantize("b"),
        dequantize("input"),
        layer("add", "b_real", "input_real"),
        quantize("y", dtype=dtype),
    ]
    runs_on(
        "wgmma", spec_of([3, 208, 13, 9], *layers, dtype="float32", input_dtype=dtype), "sm_90", sm_count=2
    )


DEPTHWISE = {
    "3x3": ([2, 32, 9, 7], conv(32, 3, groups=32, padding=1, activation="relu6"), {}),
    "strided": ([2, 6, 9, 12], conv(6, 5, groups=6, stride=2, dilation=[1, 2], padding=4), UNSIGNED),
    "reflected": ([1, 5, 6, 7], conv(5, 3, groups=5, padding=1, padding_mode="reflect"), {"result": None}),
    "float8": ([2, 16, 6, 7], conv(16, 3, groups=16, padding=1), {"dtype": FLOAT8}),
    "1D": ([2, 16, 21], conv(16, 4, groups=16, padding="causal"), UNSIGNED),
    "1D planar": ([2, 5, 24], conv(5, 3, groups=5, padding=1), {"layout": "channels_first"}),
}


@cases(DEPTHWISE, "strided", "1D")
def test_depthwise_layers(name):
    shape, product, keys = DEPTHWISE[name]
    family = "depthwise" if len(shape) == 4 else "depthwise_1d"
    runs_on(family, one_product(shape, {**product, "algorithm": family}, **keys), "sm_80")


@pytest.mark.parametrize(
    ("family", "groups", "pool"),
    [
        ("implicit_gemm", 1, layer("max_pool", kernel_size=2)),
        ("wgmma", 1, layer("global_avg_pool")),
        ("depthwise", 32, layer("global_avg_pool")),
    ],
)
@SLOW
def test_pools_of_stored_bytes(family, groups, pool):
    product = quantized(conv(32, 3, padding=1, groups=groups, algorithm=family))
    layers = [*product, dequantize("y"), pool, quantize("pooled")]
    runs_on(family, spec_of([3, 32, 6, 8], *layers, dtype="float32", input_dtype="int8"), "sm_90")
