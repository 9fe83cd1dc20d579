"""Quantized specs: their arithmetic, how they fuse, and what they refuse."""

import ml_dtypes
import numpy as np
import pytest

import convgen
from benchmarks.packing import compare_packing
from convgen.checkpoint import seeded_checkpoint
from convgen.errors import SpecError
from convgen.runtime.emulated import EmulatedDevice
from tests.quantized import EIGHT_BITS, dequantize, quantize, quantized
from tests.support import conv, layer, lowered, spec_of, verify

FLOAT8 = "float8_e4m3fn"


def direct(*arguments, **keys):
    return conv(*arguments, algorithm="direct", **keys)


def run(spec, weights, x, arch="sm_80"):
    return convgen.compile(spec, weights, device="emulator", arch=arch)(x)


@pytest.mark.parametrize(("dtype", "zero_point"), [("int8", -3), ("uint8", 131)])
def test_quantize_rounds_to_even_before_the_zero_point_and_saturates(dtype, zero_point):
    x = np.array([[2.5, 7.5, 12.5, -2.5, -7.5, 1e9, -np.inf, 3]], np.float32)
    weights = {"q.scale": np.float32(5), "q.zero_point": np.array(zero_point, dtype)}
    y = run(spec_of(x.shape, quantize("q", dtype=dtype), dtype="float32"), weights, x)
    ends = np.iinfo(dtype)
    assert y.dtype == dtype
    assert y[0].tolist() == [*(zero_point + n for n in (0, 2, 2, 0, -2)), ends.max, ends.min, zero_point + 1]


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_every_float8_and_every_tie_between_two_is_cast_as_ml_dtypes_does(arch):
    codes = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn)[None]
    widened = run(spec_of(codes.shape, layer("cast"), dtype="float32", input_dtype=FLOAT8), {}, codes, arch)
    np.testing.assert_array_equal(widened, codes.astype(np.float32))
    ties = (widened[:, 1:] + widened[:, :-1]) / 2
    x = np.hstack(
        [widened, ties, np.nextafter(ties, 0), np.nextafter(ties, 2 * ties), [[465, -np.inf, 1e-9]]]
    )
    x = x.astype(np.float32)
    y = run(spec_of(x.shape, layer("cast", dtype=FLOAT8), dtype="float32"), {}, x, arch)
    np.testing.assert_array_equal(y.astype(np.float32), x.clip(-448, 448).astype(y.dtype).astype(np.float32))


def test_padding_is_the_zero_point():
    table = direct(1, 3, padding=1, bias=False, weight_zero_point=True, weight_dtype="uint8", name="y")
    spec = spec_of((1, 1, 2, 2), dequantize("input"), table, dtype="float32", input_dtype="uint8")
    weights = {
        **{"input.scale": 0.5, "input.zero_point": np.uint8(100)},
        **{
            "y.weight": np.full((1, 1, 3, 3), 9, np.uint8),
            "y.weight_scale": 2,
            "y.weight_zero_point": np.uint8(7),
        },
    }
    y = run(spec, weights, np.array([[[[101, 102], [103, 104]]]], np.uint8))
    assert y.ravel().tolist() == [(1 + 2 + 3 + 4) * 2] * 4


@pytest.mark.parametrize(
    ("product", "source", "keys"),
    [
        (direct(6, 3, padding=1, activation="relu"), "int8", {}),
        (
            direct(6, 3, padding=2, groups=2, stride=2),
            "uint8",
            {"weight_zero_point": True, "result": "uint8"},
        ),
        (
            direct(6, 3, op="conv_transpose", stride=2, groups=2),
            "int8",
            {"weight_dtype": "uint8", "weight_zero_point": True},
        ),
        (layer("linear", out_features=6, algorithm="direct"), "int8", {"zero_point": False, "result": None}),
        (direct(6, 3, padding=1), FLOAT8, {"weight_dtype": FLOAT8, "result": FLOAT8}),
    ],
)
def test_a_product_between_pairs_is_one_launch_in_eight_bits(product, source, keys):
    shape = (2, 7) if product["op"] == "linear" else (2, 4, 5, 7)
    (task,) = verify(spec_of(shape, *quantized(product, **keys), input_dtype=source)).lowered.tasks
    assert task.in_eight_bits
    assert task.dtype == source


@pytest.mark.parametrize("dtype", EIGHT_BITS)
def test_a_residual_block_keeps_eight_bits(dtype):
    keys = {"result": dtype, "weight_dtype": FLOAT8 if dtype == FLOAT8 else "int8"}
    layers = [
        quantize("x", dtype=dtype),
        *quantized(direct(4, 3, padding=1), "x", "main", **keys),
        *quantized(direct(4, 1), "x", "shortcut", **keys),
        dequantize("main"),
        dequantize("shortcut"),
        layer("add", "main_real", "shortcut_real", activation="relu"),
        quantize("sum", dtype=dtype),
        dequantize("sum"),
        layer("global_avg_pool"),
        quantize("pooled", dtype=dtype),
    ]
    tasks = verify(spec_of((2, 3, 5, 5), *layers)).lowered.tasks
    assert [task.op.kind for task in tasks] == ["elementwise", "conv", "conv", "mean"]
    assert {task.output.dtype for task in tasks} == {dtype}
    assert not any(call.function == "div" for task in tasks[1:] for call in task.epilogue.calls)


@pytest.mark.parametrize("dtype", ["int8", FLOAT8])
def test_a_kernel_packs_eight_bit_weights_as_the_host_does(dtype):
    made = lowered(spec_of((1, 4, 3, 3), *quantized(direct(4, 1), weight_dtype=dtype), input_dtype=dtype))
    graph = made.spec.graph
    compare_packing(made.program, seeded_checkpoint(graph.stored_weights, graph.dtype), EmulatedDevice())


def test_a_quantize_can_be_a_prologue():
    spec = spec_of((2, 3, 5, 5), quantize("x"), *quantized(direct(4, 3, padding=1), "x"), dtype="float32")
    (task,) = verify(spec, fusing="most").lowered.tasks
    assert task.prologue.dtype == "int8"


def test_a_pair_on_floats_keeps_its_rounding_and_has_no_nan():
    spec = spec_of((1, 4), quantize("q"), dequantize("q"), dtype="float32")
    weights = {"q.scale": 0.5, "q.zero_point": np.int8(-100)}
    y = run(spec, weights, np.array([[0.3, -99, 999, np.nan]], np.float32))
    assert y.tolist() == [[0.5, -14, 113.5, 50]]
    assert len(lowered(spec).tasks) == 1


@pytest.mark.parametrize(
    ("layers", "source", "why"),
    [
        (quantized(conv(8, 3, padding=1), weight_dtype=FLOAT8), FLOAT8, "no kernel for sm_80"),
        (
            [dequantize("input", axis=1), conv(8, 3, weight_dtype="int8")],
            "int8",
            "no dequantize with one scale",
        ),
        ([dequantize("input"), layer("matmul", "input_real", "input_real")], "int8", "are computed"),
        ([conv(8, 3, weight_dtype="uint8")], "float16", "no dequantize with one scale"),
    ],
)
def test_floats_stand_in_and_the_reason_says_so(layers, source, why):
    groups = verify(spec_of((1, 8, 5, 5), *layers, input_dtype=source)).lowered.program.groups
    assert any("multiplies in floats" in group.reason and why in group.reason for group in groups)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        *(("q.scale", np.float32(bad), "positive and finite") for bad in (0, -1, np.inf, np.nan)),
        ("q.zero_point", np.uint8(0), "is uint8, but must be int8"),
    ],
)
def test_a_bad_scale_or_zero_point_is_named(key, value, message):
    weights = {"q.scale": 1.0, "q.zero_point": np.int8(0), key: value}
    with pytest.raises(SpecError, match=f"'{key}' .*{message}"):
        convgen.compile(spec_of((1, 4), quantize("q")), weights, device="emulator")


PLAIN = spec_of(
    (1, 2),
    dequantize("input"),
    layer("linear", name="y", out_features=1),
    dtype="float32",
    input_dtype="int8",
)
STORED = {
    **{"input.scale": np.float32(0.5), "input.zero_point": np.int8(1), "y.bias": np.float32([100])},
    **{"y.weight": np.int8([[3, 5]]), "y.weight_scale": np.float32([4])},
}


@pytest.mark.parametrize("zero_point", [None, 0, 2])
def test_stored_weights_show_their_type_and_their_zero_point(zero_point):
    weights = STORED if zero_point is None else STORED | {"y.weight_zero_point": np.int8([zero_point])}
    net = convgen.compile(PLAIN, weights, device="emulator")
    assert net(np.int8([[2, 11]])).item() == 100 + 2 * (53 - 11 * (zero_point or 0))
    assert ("y.weight_zero_point" in net.spec.graph.stored_weights) == bool(zero_point)
    with pytest.raises(SpecError, match=r"'input\.scale' .*positive and finite"):
        net.run({"input": np.int8([[2, 11]])}, weights=weights | {"input.scale": np.float32(0)})


@pytest.mark.parametrize(
    ("keys", "stored", "message"),
    [
        ({}, {"y.weight": np.float32([[3, 5]])}, "has a scale beside it"),
        ({}, {"y.weight_zero_point": np.uint8(0)}, "is uint8, but must be int8"),
        ({}, {"y.bias": np.int32([50])}, "is int32, but must be floats"),
        (
            {"weight_dtype": "int8", "weight_zero_point": False},
            {"y.weight_zero_point": np.int8(2)},
            "not zero",
        ),
    ],
)
def test_quantized_numbers_are_never_taken_for_others(keys, stored, message):
    first, last = PLAIN["layers"]
    with pytest.raises(SpecError, match=message):
        convgen.compile(PLAIN | {"layers": [first, last | keys]}, STORED | stored, device="emulator")


def test_a_lost_scale_is_missed():
    weights = {key: array for key, array in STORED.items() if key != "y.weight_scale"}
    with pytest.raises(SpecError, match=r"'y\.weight_scale' is missing"):
        convgen.compile(PLAIN, weights, device="emulator")


def test_layers_that_share_a_weight_agree_on_its_type():
    layers = conv(4, 1, name="first", weight_dtype="int8"), conv(4, 1, weights="first")
    with pytest.raises(SpecError, match="holds int8 in another layer, but floats here"):
        lowered(spec_of((1, 4, 2, 2), *layers))
