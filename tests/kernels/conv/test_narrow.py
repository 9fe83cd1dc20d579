"""The narrow family against the oracle, with wgmma and with mma.sync."""

import random

import numpy as np
import pytest

from benchmarks import layers, sass
from convgen.errors import SpecError
from convgen.explain.report import group_figures
from convgen.kernels.conv.narrow.family import Narrow
from convgen.kernels.conv.narrow.patching import Patching
from convgen.nvrtc import compile_cuda
from tests.kernels.support import seeds
from tests.support import conv, in_a_concat, layer, lowered, spec_of, verify

ROWS = {row["name"]: row for row in layers.rows()}
both_kernels = pytest.mark.parametrize("arch", ["sm_80", "sm_90"])


def narrow(*sizes, **keys):
    return conv(*sizes, algorithm="narrow", **keys)


def patching(arch, width, rows):
    return Patching(width, rows, stages=2 if arch == "sm_90" else 1)


def offered(spec, arch):
    (task,) = (task for task in lowered(spec, arch).tasks if isinstance(task.op, Narrow.ops))
    return Narrow().schedules(task)


@both_kernels
@pytest.mark.parametrize(
    ("input", "layer", "tile"),
    [
        ([1, 32, 17, 9], narrow(64, 3, padding=1), (8, 2)),
        ([1, 24, 11, 17], narrow(24, [3, 2], padding=[[1, 0], [2, 1]], dilation=[3, 2]), (16, 2)),
        ([1, 16, 7, 31], narrow(48, [2, 3], padding="same", dilation=[2, 1]), (32, 3)),
        ([1, 32, 385], narrow(32, 5, padding=10, dilation=5), (64, 6)),
        ([1, 16, 3, 5, 17], narrow(16, [3, 2, 3], padding=1, dilation=[2, 1, 1]), (16, 1)),
    ],
)
def test_tile_edges_inside_a_concat(arch, input, layer, tile):
    """One SM takes all the tiles, at another batch than the spec's."""
    result = verify(in_a_concat(input, layer), arch, schedule=patching(arch, *tile), batch=3, sm_count=1)
    counters = result.counters[result.families.index("narrow")]
    assert not [site for site in counters.conflicts if site.opcode.startswith(("ldmatrix", "cp.async"))]


@pytest.mark.parametrize(
    ("input", "layer", "schedule"),
    [
        pytest.param(
            [1, 136, 17, 9], narrow(136, 3, padding=1), Patching(8, 1, 2, 80, 64), marks=pytest.mark.slow
        ),
        pytest.param(
            [1, 40, 300],
            narrow(24, 5, padding=10, dilation=5),
            Patching(64, 2, 2, 32, 32),
            marks=pytest.mark.slow,
        ),
        ([1, 24, 3, 5, 17], narrow(16, [3, 2, 3], padding=1, dilation=[2, 1, 1]), Patching(16, 1, 2, 16, 16)),
        pytest.param(
            [1, 32, 9, 9],
            narrow(128, [7, 1], padding="same"),
            Patching(16, 2, 2, 128, 32),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_streamed_weights_at_tile_edges_inside_a_concat(input, layer, schedule):
    result = verify(in_a_concat(input, layer), "sm_90", schedule=schedule, batch=2, sm_count=1)
    assert not result.counters[result.families.index("narrow")].bank_conflicts


@both_kernels
def test_odd_channels_and_a_planar_output(arch):
    spec = spec_of([2, 8, 9, 11], conv(21, 1), narrow(3, 3, activation="tanh"), layout="channels_first")
    assert "narrow" in verify(spec | {"dtype": "bfloat16"}, arch).families


@both_kernels
def test_a_nan_reaches_only_the_outputs_that_see_it(arch):
    x = np.random.default_rng(0).standard_normal((2, 24, 9, 9), np.float32)
    x[0, 23, 8, 8] = np.nan
    (y,) = verify(spec_of(x.shape, narrow(16, 3, padding=1)), arch, inputs={"input": x}).outputs().values()
    assert np.isnan(y[0, :, 7:, 7:]).all() and np.isnan(y).sum() == 16 * 4


def test_mma_sync_follows_the_kernel_before_on_later_gpus():
    assert (
        verify(spec_of([2, 16, 9, 9], narrow(16, 3), narrow(16, 3)), "sm_120", fusing="none").families
        == ["narrow"] * 2
    )


@both_kernels
@seeds(2, 30)
def test_random_layers_on_random_schedules(seed, arch):
    draw = random.Random(seed)
    rank = draw.randint(1, 3)

    def each(low, high):
        return [draw.randint(low, high) for _ in range(rank)]

    padding = list(zip(each(0, 3), each(0, 3), strict=True))
    layer = narrow(
        draw.randint(1, 96 // rank), each(1, (7, 3, 2)[rank - 1]), dilation=each(1, 3), padding=padding
    )
    input = [1, 8 * draw.randint(1, 6), *each((19, 7, 4)[rank - 1], (600, 40, 10)[rank - 1])]
    spec = spec_of(input, layer | {"activation": "relu"}, dtype=draw.choice(["float16", "bfloat16"]))
    verify(spec, arch, schedule=draw.choice(offered(spec, arch)), batch=draw.randint(1, 3), sm_count=2)


@pytest.mark.parametrize(
    ("input", "keys", "arch", "reason"),
    [
        ([1, 104, 9, 9], {}, "sm_80", "up to 96 channels"),
        ([1, 104, 9, 9], {"kernel_size": 1}, "sm_90", "with several taps"),
        ([1, 16, 9, 9], {"stride": 2}, "sm_90", "stride 1"),
        ([1, 16, 9, 9], {}, "sm_75", "sm_80 or later"),
        ([1, 16, 9, 9], {"padding": 1, "padding_mode": "circular"}, "sm_80", "only with zeros"),
        ([1, 16, 9, 9], {"kernel_size": 8}, "sm_80", "up to 49 taps"),
        ([1, 12, 9, 9], {}, "sm_80", "start on 16 bytes"),
        ([1, 96, 9, 9], {"out_channels": 96}, "sm_80", "do not fit"),
        ([1, 16, 9, 400], {"dilation": [1, 150]}, "sm_90", "do not fit"),
    ],
)
def test_it_says_why_it_declines(input, keys, arch, reason):
    with pytest.raises(SpecError, match=reason):
        lowered(spec_of(input, narrow(16, 3) | keys), arch)


@pytest.mark.parametrize(
    ("name", "arch", "family"),
    [
        ("resnet50_s1_3x3", "sm_90", "narrow"),
        ("yolov8m_p3_3x3", "sm_90", "narrow"),
        ("unet3d_enc1_conv2", "sm_90", "narrow"),
        ("hifigan_v1_mrf_k11_d5", "sm_90", "narrow"),
        ("sd_vae_dec_512", "sm_90", "narrow"),
        ("resnet50_s4_3x3", "sm_90", "narrow"),
        ("resnet50_s4_3x3_b1", "sm_90", "wgmma"),
        ("hifigan_v1_mrf_k11_d5", "sm_80", "narrow"),
        # Its weights leave room for one small block on each SM.
        ("resnet50_s1_3x3", "sm_80", "implicit_gemm"),
    ],
)
def test_auto_follows_the_cost_model(name, arch, family):
    assert lowered(layers.spec_of(ROWS[name]), arch).program.groups[0].family == family


@pytest.mark.parametrize(("name", "megabytes"), [("sd_vae_dec_512", 1900), ("wan21_vae_dec_96", 4700)])
def test_wide_layers_ask_little_of_l2(name, megabytes):
    result = lowered(layers.spec_of(ROWS[name]), "sm_90")
    _, l2_bytes, _ = group_figures(result.tasks[0], result.program.groups[0])
    assert l2_bytes <= min(megabytes * 1e6, 2 * result.tasks[0].multiply_adds / 130)


@pytest.mark.slow
@both_kernels
@pytest.mark.parametrize(
    ("channels", "sizes", "kernel"), [(64, [56, 56], 3), (32, [4000], 11), (16, [80, 80], 7)]
)
def test_no_schedule_spills_with_a_residual(arch, channels, sizes, kernel):
    steps = narrow(channels, kernel, padding="same"), layer("add", "0", "input", activation="silu")
    spec = spec_of([32, channels, *sizes], *steps)
    for schedule in {(s.strip_rows, s.tile_channels): s for s in reversed(offered(spec, arch))}.values():
        result = lowered(spec, arch, schedule)
        binary, (launch,) = compile_cuda(result.device_code, arch), result.program.launches
        assert binary.usage(launch.kernel).stack_bytes == 0, schedule
        opcodes = sass.opcodes(sass.disassemble(binary.cubin, launch.kernel))
        assert opcodes["HGMMA" if arch == "sm_90" else "HMMA"]
