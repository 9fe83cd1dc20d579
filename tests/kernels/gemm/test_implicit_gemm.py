import random

import numpy as np
import pytest

from convgen.compiler.lowering.choice import candidates
from convgen.errors import SpecError
from convgen.kernels.gemm.implicit_gemm.tiling import FMA_TILES, TENSOR_CORE_TILES, GemmSchedule
from convgen.program.target import TARGETS
from tests.kernels.support import seeds
from tests.support import DTYPES, conv, in_a_concat, layer, lowered, spec_of, verify


def gemm(*sizes, **keys):
    return conv(*sizes, **{"algorithm": "implicit_gemm", **keys})


def transposed(*sizes, **keys):
    return gemm(*sizes, op="conv_transpose", **keys)


def tilings(spec, arch="sm_80"):
    (task,) = (task for task in lowered(spec, arch).tasks if task.op.mixes_channels)
    return [choice.schedule for choice in candidates(task)]


def random_spec(draw, algorithm):
    rank, groups = draw.randint(1, 3), draw.choice([1, 1, 1, 2, 3])

    def per_axis(*choices):
        return [draw.choice(choices) for _ in range(rank)]

    channels = [1, 3, 4, 6, 8, 12, 16, 20, 24, 32, 35, 64]
    keys = {
        "stride": per_axis(1, 1, 2, 3),
        "dilation": per_axis(1, 1, 2, 3),
        "padding": list(map(list, zip(per_axis(0, 1, 2), per_axis(0, 1, 2), strict=True))),
        "groups": groups,
        "bias": draw.random() < 0.8,
    }
    if draw.random() < 0.4:
        keys |= {"op": "conv_transpose", "output_padding": [draw.randrange(s) for s in keys["stride"]]}
    else:
        keys["padding_mode"] = draw.choice(["zeros", "zeros", "reflect", "replicate", "circular"])
    sizes = per_axis(*range(1, (70, 13, 6)[rank - 1]))
    return spec_of(
        [draw.randint(1, 3), groups * draw.choice(channels), *sizes],
        conv(groups * draw.choice(channels), per_axis(1, 2, 3, 4), algorithm=algorithm, **keys),
        dtype=draw.choice(DTYPES),
        layout=draw.choice(["channels_last", "channels_last", "channels_first"]),
    )


@seeds(15, 300)
def test_random_geometry(seed):
    """Any geometry, on any architecture, with any of its schedules, at a batch other than the spec's."""
    draw = random.Random(seed)
    arch = draw.choice(["sm_75", "sm_80", "sm_80", "sm_90"])
    algorithm = draw.choice(["implicit_gemm"] * 4 + ["im2col", "direct"])
    while True:
        spec = random_spec(draw, algorithm)
        try:
            offered = tilings(spec, arch)
        except SpecError:  # the window does not fit the input
            continue
        schedule = None if algorithm == "direct" else draw.choice(offered)
        assert algorithm in verify(spec, arch, schedule=schedule, batch=draw.randint(1, 4)).families
        return


@pytest.mark.parametrize(
    ("dtype", "rows", "columns"),
    [("float16", *tile) for tile in TENSOR_CORE_TILES] + [("float32", *tile) for tile in FMA_TILES],
)
def test_each_tile_at_its_edges(dtype, rows, columns):
    """One row, one run of columns and one chunk of depth past whole tiles, over two laps of the stages."""
    depth = (128 if rows < 32 else 64) // np.dtype(dtype).itemsize
    spec = spec_of(
        [1, 2 * depth + 8, rows + 1], gemm(columns + 8, 3, padding=1, activation="relu"), dtype=dtype
    )
    result = verify(spec, schedule=GemmSchedule(rows, columns, depth, stages=3))
    assert result.counters[0].main_loop_bank_conflicts == 0
    assert result.binary.usage(next(result.lowered.program.launches).kernel).spill_bytes == 0


@pytest.mark.parametrize("arch", TARGETS)
def test_every_architecture(arch):
    """With the schedule that a large layer gets there."""
    layers = [gemm(256, 3, padding=1, activation="relu")]
    schedule = tilings(spec_of([4096, 64, 9, 9], *layers), arch)[0]
    result = verify(spec_of([2, 64, 9, 9], *layers), arch, schedule=schedule)
    assert result.counters[0].count("mma")
    assert result.counters[0].main_loop_bank_conflicts == 0
    assert bool(result.counters[0].count("cp.async")) == (arch != "sm_75")


@pytest.mark.parametrize("arch", ["sm_75", "sm_80"])
@pytest.mark.parametrize("dtype", ["float32", "tfloat32", "bfloat16"])
def test_tensor_cores_only_where_the_dtype_has_them(dtype, arch):
    result = verify(spec_of([2, 32, 6, 6], gemm(32, 3), dtype=dtype), arch)
    assert bool(result.counters[0].count("mma")) == (arch == "sm_80" and dtype != "float32")


@pytest.mark.parametrize("arch", ["sm_75", "sm_80"])
def test_the_gap_after_a_pixel_is_never_read(arch):
    verify(spec_of([2, 8, 7, 7], gemm(21, 1), gemm(20, 3, padding=1), gemm(8, 2)), arch)


@pytest.mark.parametrize(
    "tested", [gemm(24, 3, padding=1), transposed(24, 3, stride=2)], ids=["conv", "phases"]
)
def test_inside_concats_with_a_residual(tested):
    assert "implicit_gemm" in verify(in_a_concat([2, 16, 6, 5], tested)).families


def test_a_filter_too_long_for_one_mask():
    verify(spec_of([2, 8, 50], gemm(16, 41, padding=20)))


@pytest.mark.parametrize(("input", "features"), [([1, 512], 1000), ([3, 37], 10), ([2, 5, 3, 48], 40)])
def test_linear(input, features):
    spec = spec_of(
        input, layer("linear", out_features=features, algorithm="implicit_gemm"), layout="channels_first"
    )
    assert verify(spec).families == ["implicit_gemm"]


def test_few_tiles_split_the_depth_in_one_launch():
    program = lowered(spec_of([1, 512, 7, 7], gemm(512, 3, padding=1))).program
    assert program.groups[0].schedule["splits"] > 1
    assert len(list(program.launches)) == 1
    assert lowered(spec_of([256, 512, 7, 7], gemm(512, 3, padding=1))).program.workspace_bytes(256) == 0


@pytest.mark.parametrize(
    ("dtype", "arch", "tested"),
    [
        ("float16", "sm_80", gemm(40, 3, padding=1, activation="relu")),
        ("float32", "sm_75", gemm(40, 3, padding=1, groups=2)),
        ("bfloat16", "sm_90", transposed(40, 3, stride=2)),  # some splits of the short phases get no step
    ],
)
def test_split_sums_in_a_poisoned_workspace(dtype, arch, tested):
    spec = spec_of([1, 96, 5, 5], tested, dtype=dtype)
    result = verify(spec, arch, schedule=GemmSchedule(64, 32, 32, stages=2, splits=5), batch=3)
    np.testing.assert_equal(result.outputs(), result.outputs())


@pytest.mark.parametrize(
    "tested",
    [
        transposed(24, 1, stride=3, output_padding=2, activation="relu"),
        transposed(24, 2, stride=4, dilation=2),
        transposed(24, 1, stride=9, padding=[[1, 1], [0, 0]]),
    ],
    ids=["short filter", "dilated", "every tap cropped"],
)
def test_phases_with_no_taps_write_the_bias(tested):
    verify(spec_of([2, 16, 2, 3], tested))


def test_phases_multiply_no_inserted_zeros():
    spec = spec_of([1, 64, 8, 8], transposed(64, 3, stride=2, padding=1, output_padding=1))
    multiplied = (
        verify(spec, schedule=GemmSchedule(64, 64, 32, stages=2)).counters[0].count("mma") * 16 * 8 * 16
    )
    assert multiplied == 8 * 8 * 9 * 64 * 64


@pytest.mark.parametrize(
    "tested", [transposed(64, 2, stride=2), transposed(3, 4, stride=2, padding=1), transposed(3, 3, stride=2)]
)
def test_phases_merge_when_the_filter_is_the_stride_or_channels_are_few(tested):
    schedule = tilings(spec_of([512, 64, 9, 9], tested))[0]
    assert schedule.merged
    verify(spec_of([2, 64, 9, 9], tested), schedule=schedule)


def test_auto_leaves_only_pointless_products_to_direct():
    def family(channels, groups):
        tested = conv(2 * channels, 3, groups=groups)
        return lowered(spec_of([8, channels, 32, 32], tested, dtype="float32")).program.groups[0].family

    assert (family(64, groups=64), family(64, groups=1)) == ("direct", "implicit_gemm")


def test_padding_may_crop_away_every_tap_of_one_axis():
    cropped = conv(
        5, (5, 1), op="conv_transpose", stride=(3, 4), padding=[[0, 0], [3, 0]], algorithm="implicit_gemm"
    )
    verify(spec_of([1, 24, 3, 1], cropped | {"output_padding": [0, 3]}))
