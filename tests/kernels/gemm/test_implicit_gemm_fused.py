"""What the implicit_gemm family fuses, and the steps that it skips, against the oracle."""

import random

import pytest

from convgen.kernels.gemm.implicit_gemm.family import ImplicitGemm
from convgen.kernels.gemm.implicit_gemm.tiling import GemmSchedule
from tests.kernels.gemm.test_wgmma_fused import gated
from tests.kernels.support import seeds
from tests.support import DTYPES, conv, layer, lowered, spec_of, verify

NORM = layer("batch_norm", activation="sigmoid")  # of zero, it is not zero
NAMED = {"sizes": {"height": 9, "width": 8}}
SIZES = [{"height": 2, "width": 3}, {"height": 13, "width": 6}]


def gemm(out_channels, kernel_size, **keys):
    return conv(out_channels, kernel_size, algorithm="implicit_gemm", **keys)


def fused(spec, arch="sm_80", **keys):
    """The kinds of the first group."""
    result = verify(spec, arch, fusing="most", **keys)
    assert result.families[0] == "implicit_gemm"
    assert not result.counters[0].main_loop_bank_conflicts
    return result.lowered.tasks[0].kinds


def test_a_prologue_leaves_padding_zero_and_a_pool_drops_the_odd_row():
    layers = gemm(24, 3, padding=1, name="skip"), layer("max_pool", kernel_size=2, name="pool")
    spec = gated([3, 24, "height", "width"], NORM, *layers, outputs=["skip", "pool"], **NAMED)
    assert fused(spec, sizes=SIZES) == "elementwise conv max_pool"


def test_a_projected_shortcut_and_its_moments():
    branches = gemm(24, 3, stride=2, padding=1), gemm(24, 1, stride=2, **{"from": ["input"]})
    ending = layer("add", "0", "1", activation="relu"), layer("group_norm", num_groups=3)
    spec = spec_of([3, 16, "height", "width"], *branches, *ending, **NAMED)
    assert fused(spec, "sm_90", sizes=SIZES) == "conv conv moments"


@pytest.mark.parametrize("splits", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_steps_that_read_only_padding_are_skipped(splits):
    def products(mode):
        spec = spec_of([2, 24, 12, 16], gemm(16, 3, padding=8, dilation=8, padding_mode=mode))
        return verify(spec, schedule=GemmSchedule(16, 64, 64, 2, splits)).counters[0].count("mma")

    assert products("zeros") < 0.8 * products("replicate")


@seeds(2, 60)
def test_random_fusions_on_random_schedules(seed):
    draw = random.Random(seed)
    rank, width, groups = draw.choice([1, 2, 2, 3]), draw.choice([6, 24, 72]), draw.choice([1, 1, 1, 2])
    size, dilation = draw.choice([1, 3]), draw.choice([1, 1, 3])
    window = {"padding": size // 2 * dilation, "dilation": dilation, "stride": draw.randint(1, 2)}
    first = gemm(width, size, groups=groups, name="first", **window)
    shortcut = gemm(width, 1, stride=window["stride"], name="shortcut", **{"from": ["x"]})
    last = layer(draw.choice(["max_pool", "avg_pool"]), kernel_size=2, name="last")
    if draw.random() < 0.5:
        last = (
            layer("global_avg_pool", name="last")
            if seed % 2
            else layer("group_norm", num_groups=2, name="last")
        )
    layers = draw.choice(
        [
            [first, last],
            [NORM, first, last],
            [layer("mul", "x", "gate"), first, last],
            [NORM, {**first, "op": "conv_transpose"}, last],
            [first, shortcut, layer("add", "first", "shortcut"), last],
        ]
    )
    shape = [draw.randint(1, 3), draw.choice([16, 48, 80]), *[(70,), (9, 14), (4, 5, 6)][rank - 1]]
    layers[0] = {"from": ["x"], **layers[0]}
    outputs = ["last"] + ["first"] * (draw.random() < 0.3)
    inputs = {"x": shape} | ({"gate": shape[:2] + [1] * rank} if layers[0]["op"] == "mul" else {})
    spec = spec_of([], *layers, inputs=inputs, outputs=outputs, dtype=draw.choice(DTYPES))
    del spec["input"]
    arch = draw.choice(["sm_75", "sm_80", "sm_80", "sm_90"])
    tasks = lowered(spec, arch, fusing="most").tasks
    products = [task for task in tasks if task.op.kind.startswith("conv")]
    schedule = draw.choice(ImplicitGemm().schedules(products[0])) if len(products) == 1 else None
    verify(spec, arch, schedule=schedule, fusing="most")
