"""The wgmma family against the oracle, and its machine code."""

import random

import pytest

from benchmarks import layers, sass
from convgen.errors import CompileError, SpecError
from convgen.kernels.gemm.wgmma.family import Wgmma
from convgen.kernels.gemm.wgmma.tiling import WgmmaSchedule
from convgen.nvrtc import compile_cuda
from tests.kernels.support import seeds
from tests.support import conv, in_a_concat, layer, lowered, spec_of, verify

SHAPES = [
    (rows, channels, ping_pong)
    for rows, ping_pong, widest in [(64, 1, 256), (128, 1, 160), (256, 1, 64), (128, 0, 256), (256, 0, 160)]
    for channels in (32, 64, 96, 128, 160, 192, 256)
    if channels <= widest
]
USUAL = [shape for shape in SHAPES if shape[0] * shape[1] >= 128 * 128 or shape == (64, 32, 1)]
ROWS = {row["name"]: row for row in layers.rows()}
HEADLINE = [name for name, row in ROWS.items() if row["family"] in ("dense", "conv3d")]
OTHERS = [
    name
    for name, row in ROWS.items()
    if row["family"] in ("pointwise", "dilated", "conv1d", "batch1", "transposed")
    and row["groups"] == "1"
    and row["out_channels"] != "3"
]


def wgmma(*sizes, **keys):
    return conv(*sizes, algorithm="wgmma", **keys)


def transposed(*sizes, **keys):
    return wgmma(*sizes, op="conv_transpose", **keys)


def offered(spec):
    (task,) = (task for task in lowered(spec, "sm_90").tasks if isinstance(task.op, Wgmma.ops))
    return Wgmma().schedules(task)


def shape_of(tiling):
    return tiling.tile_rows, tiling.tile_channels, tiling.ping_pong


def assert_clean_build(spec, schedule=None):
    result = lowered(spec, "sm_90", schedule, fusing="most")
    binary = compile_cuda(result.device_code, "sm_90")
    launch = next(group for group in result.program.groups if group.family in ("wgmma", "narrow")).launches[0]
    usage = binary.usage(launch.kernel)
    # With fewer registers at the start, the consumers would wait for ever for their 232.
    assert (usage.registers, usage.spill_bytes, usage.stack_bytes) == (168, 0, 0), schedule
    assert "(C75" not in binary.log, "ptxas had to add a fence or a wait"
    return binary, launch.kernel


def test_the_shapes_under_test_are_all_those_on_offer():
    assert {shape_of(tiling) for tiling in offered(layers.spec_of(ROWS["vgg16_conv3_2"]))} == set(SHAPES)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        pytest.param(shape, dtype, marks=() if dtype == "float16" and shape in USUAL else pytest.mark.slow)
        for shape in SHAPES
        for dtype in ("float16", "bfloat16", "tfloat32")
    ],
    ids=str,
)
def test_each_tile_shape_inside_a_concat(shape, dtype):
    """Ragged on every side, with four or more tiles and several laps for each block, at another batch."""
    rows, channels, _ = shape
    layer = wgmma(channels + 8, [2, 3], padding="same")
    spec = in_a_concat([1, 56, rows // 16 + 1, 17], layer, dtype=dtype)
    tiling = next(tiling for tiling in offered(spec) if shape_of(tiling) == shape and tiling.splits == 1)
    result = verify(spec, "sm_90", schedule=tiling, batch=3, sm_count=2)
    task = result.lowered.tasks[result.families.index("wgmma")]
    assert all(t.pitch > t.channels for t in (task.input, task.output, task.operands["residual"]))


@pytest.mark.parametrize(
    ("input", "layer", "dtype"),
    [
        (
            [3, 72, 13, 17],
            wgmma(72, [3, 2], padding=[[1, 0], [2, 1]], stride=[1, 2], dilation=[2, 1]),
            "float16",
        ),
        (
            [2, 16, 5, 6, 7],
            wgmma(32, [3, 2, 1], padding=[[2, 0], [0, 1], [1, 1]], stride=[1, 2, 3]),
            "bfloat16",
        ),
        ([3, 40, 700], wgmma(36, 2, padding="causal", dilation=512), "tfloat32"),
        ([3, 24, 9, 11], wgmma(144, 1, activation="gelu"), "float16"),
        ([3, 64, 9, 11], wgmma(64, 1, stride=2, bias=False), "float16"),
        ([3, 64, 1, 1], wgmma(64, 3, padding=1), "float16"),
        ([3, 32, 7, 9], transposed(32, 3, stride=2, padding=1, output_padding=1), "float16"),
        ([3, 32, 7, 9], transposed(40, 2, stride=2), "tfloat32"),
        ([2, 32, 50], transposed(32, 16, stride=8, padding=4), "bfloat16"),
        ([2, 16, 3, 4, 5], transposed(16, [2, 4, 3], stride=[2, 2, 1], padding=[0, 1, 1]), "float16"),
        ([2, 16, 6, 7], transposed(16, 3, dilation=2), "float16"),
        ([70, 200], layer("linear", out_features=40, algorithm="wgmma"), "tfloat32"),
    ],
)
def test_windows(input, layer, dtype):
    assert verify(spec_of(input, layer, dtype=dtype), "sm_90", sm_count=2).families == ["wgmma"]


def test_a_linear_layer_over_tokens():
    spec = spec_of([3, 50, 72], layer("linear", out_features=40, activation="gelu"), layout="channels_first")
    assert verify(spec, "sm_90").families == ["wgmma"]


def test_channels_that_end_inside_16_bytes_are_read_as_zeros():
    spec = spec_of([2, 8, 9, 9], conv(21, 1, algorithm="implicit_gemm"), wgmma(16, 3))
    assert verify(spec, "sm_90").families == ["implicit_gemm", "wgmma"]


@pytest.mark.parametrize(
    "tiling", [WgmmaSchedule(64, 32, 32, 3, 1), WgmmaSchedule(128, 64, 32, 3, 0)], ids=str
)
def test_phases_of_unequal_length_with_a_residual(tiling):
    layer = transposed(40, 3, stride=2, padding=1, output_padding=1)
    verify(in_a_concat([2, 32, 7, 9], layer), "sm_90", schedule=tiling, batch=3)


def test_a_residual_whose_pixels_are_not_evenly_spaced():
    cropped = layer("slice", "input", name="cropped", axis=3, start=1, stop=8)
    spec = spec_of([3, 32, 7, 9], wgmma(32, [1, 3]), cropped, layer("add", "0", "cropped"))
    result = verify(spec, "sm_90")
    assert "store_pixels(map" in result.lowered.device_code


def test_an_epilogue_with_several_tensors():
    spec = {
        **spec_of([], wgmma(40, 3, padding=1, **{"from": ["x"]}), layer("mul", "0", "gate")),
        "inputs": {"x": [3, 40, 7, 9], "gate": [3, 40, 1, 1], "other": [3, 40, 7, 9]},
    }
    del spec["input"]
    spec["layers"] += [layer("add", "1", "x", activation="silu"), layer("add", "2", "other")]
    assert verify(spec, "sm_90").families == ["wgmma"]


@pytest.mark.parametrize(
    ("dtype", "tiling", "batch"),
    [
        ("float16", WgmmaSchedule(64, 64, 64, 3, 1, 4), 1),
        ("float16", WgmmaSchedule(128, 32, 64, 3, 1, 5), 7),
        ("tfloat32", WgmmaSchedule(64, 96, 32, 4, 1, 3), 3),
    ],
)
def test_split_sums(dtype, tiling, batch):
    spec = in_a_concat([1, 128, 7, 7], wgmma(72, 3, padding=1), dtype=dtype)
    verify(spec, "sm_90", schedule=tiling, batch=batch, sm_count=3)


def test_the_model_splits_few_tiles_and_overlaps_a_costly_epilogue():
    def chosen(spec):
        return lowered(spec, "sm_90").program.groups[0].schedule

    assert chosen(layers.spec_of(ROWS["sd_unet_mid_b1"], algorithm="wgmma"))["splits"] > 1
    assert chosen(spec_of([128, 384, 14, 14], wgmma(1536, 1, activation="gelu")))["ping_pong"]


@pytest.mark.parametrize(
    ("input", "keys", "header", "reason"),
    [
        ([1, 16, 9, 9], {}, {"dtype": "float32"}, "round float32"),
        ([1, 16, 9, 9], {"groups": 2}, {}, "one group"),
        ([1, 16, 9, 9], {"padding": 1, "padding_mode": "reflect"}, {}, "only with zeros"),
        ([1, 12, 9, 9], {}, {}, "the input does not have"),
        ([1, 16, 9, 9], {"out_channels": 12}, {}, "the output does not have"),
        ([1, 16, 30, 30], {"stride": 9}, {}, "strides up to 8"),
        ([1, 16, 300, 300], {"dilation": 128}, {}, "span up to 255"),
        ([1, 16, 9, 9], {"padding": 129}, {}, "128 cells or more"),
        ([1, 16, 4, 4, 4], {"padding": 17}, {}, "16 cells or more"),
        ([1, 16, 9, 9], {"op": "conv_transpose", "stride": 2}, {}, "phases must be of one size"),
        ([1, 16, 9, 9], {"op": "conv_transpose", "stride": 4}, {}, "up to 14 phases"),
        ([1, 16, 9], {"op": "conv_transpose", "stride": 4, "output_padding": 1}, {}, "no tap"),
    ],
)
def test_it_says_why_it_declines(input, keys, header, reason):
    with pytest.raises(SpecError, match=reason):
        lowered(spec_of(input, wgmma(16, 3) | keys, **header), "sm_90")


def test_a_declined_layer_goes_to_implicit_gemm_with_the_reason():
    (group,) = lowered(spec_of([1, 128, 30, 30], conv(128, 3, stride=9)), "sm_90").program.groups
    assert group.family == "implicit_gemm"
    assert "not wgmma: TMA takes strides up to 8" in group.reason


def test_a_small_residual_net():
    spec = spec_of(
        [2, 3, 32, 32],
        conv(64, 7, stride=2, padding=3, bias=False),
        layer("batch_norm", activation="relu"),
        layer("max_pool", name="pooled", kernel_size=3, stride=2, padding=1),
        conv(64, 3, padding=1, activation="relu"),
        conv(64, 3, padding=1, name="first", algorithm="narrow"),
        layer("add", "first", "pooled", name="block", activation="relu"),
        conv(128, 3, stride=2, padding=1, activation="relu"),
        conv(128, 3, padding=1, bias=False),
        layer("batch_norm", name="second"),
        conv(128, 1, stride=2, name="shortcut", **{"from": ["block"]}),
        layer("add", "second", "shortcut", activation="relu"),
        layer("global_avg_pool"),
        layer("flatten"),
        layer("linear", out_features=40),
        layout="channels_first",
    )
    families = verify(spec, "sm_90").families
    assert {"wgmma", "narrow"} <= set(families)


@pytest.mark.parametrize(
    "name",
    HEADLINE[::3]
    + [pytest.param(name, marks=pytest.mark.slow) for name in HEADLINE[1::3] + HEADLINE[2::3] + OTHERS],
)
def test_suite_rows_compile_to_hopper_instructions(name):
    binary, kernel = assert_clean_build(layers.spec_of(ROWS[name]))
    assert {"HGMMA", "UTMALDG", "USETMAXREG"} <= set(sass.opcodes(sass.disassemble(binary.cubin, kernel)))


@pytest.mark.parametrize(
    ("old", "new", "code"),
    [
        ("__launch_bounds__(THREADS, 1)", "", "C7508"),
        ("commit_products();", 'printf("!"); commit_products();', "serialized"),
    ],
)
def test_a_remark_that_ruins_the_kernel_fails_the_build(old, new, code):
    source = lowered(spec_of([1, 64, 9, 9], wgmma(64, 3)), "sm_90").device_code
    with pytest.raises(CompileError, match=code):
        compile_cuda(source.replace(old, new), "sm_90")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float16", "tfloat32"])
def test_no_tile_shape_spills_with_a_heavy_epilogue(dtype):
    layers = wgmma(264, 3, padding=1), layer("add", "0", "input", activation="gelu")
    spec = spec_of([64, 264, 28, 28], *layers, dtype=dtype)
    for tiling in {shape_of(tiling): tiling for tiling in reversed(offered(spec))}.values():
        assert_clean_build(spec, tiling)


@seeds(2, 60)
def test_random_layers_on_random_schedules(seed):
    draw = random.Random(seed)
    rank = draw.randint(1, 3)

    def each(low, high):
        return [draw.randint(low, high) for _ in range(rank)]

    keys = {
        "stride": each(1, 3),
        "dilation": each(1, 2),
        "padding": list(zip(each(0, 3), each(0, 3), strict=True)),
    }
    layer = wgmma(8 * draw.randint(1, 35), each(1, 3), **keys)
    if draw.random() < 0.3:
        stride = each(1, 2)
        layer = transposed(
            layer["out_channels"], [s + draw.randint(0, 2) for s in stride], stride=stride, padding="same"
        )
    input = [draw.randint(1, 3), 8 * draw.randint(1, 12), *each(5, (200, 20, 8)[rank - 1])]
    spec = in_a_concat(input, layer, dtype=draw.choice(["float16", "bfloat16", "tfloat32"]))
    tiling = draw.choice(offered(spec))
    verify(spec, "sm_90", schedule=tiling, batch=draw.randint(1, 3), sm_count=draw.randint(1, 5))


def test_a_tfloat32_result_may_lie_in_a_float32_concat():
    layers = (
        conv(8, 1, name="product", algorithm="wgmma"),
        {"op": "concat", "from": ["input", "product"], "dtype": "float32"},
    )
    assert "wgmma" in verify(spec_of([1, 8, 2, 2], *layers, dtype="tfloat32"), "sm_90").families


def test_layers_of_two_ranks_in_one_net():
    layers = wgmma(16, 3, padding=1), layer("mean", axis=[2]), wgmma(16, 3, padding=1)
    assert verify(spec_of([1, 16, 4, 6], *layers), "sm_90").families.count("wgmma") == 2
