"""What the wgmma family fuses, against the oracle."""

import pytest

from convgen.kernels.gemm.wgmma.family import Wgmma
from convgen.kernels.gemm.wgmma.tiling import WgmmaSchedule
from tests.kernels.gemm.test_wgmma import assert_clean_build, shape_of, transposed, wgmma
from tests.support import conv, layer, lowered, spec_of, verify

NORM = layer("batch_norm", activation="relu")
GATE = layer("mul", "x", "gate")
HALVES, TURNS = WgmmaSchedule(128, 64, 64, 3, 0), WgmmaSchedule(128, 32, 16, 3, 1)


def with_inputs(inputs, *layers, **header):
    spec = spec_of([], *layers, inputs=inputs, **header)
    del spec["input"]
    return spec


def gated(shape, *layers, **header):
    return with_inputs({"x": shape, "gate": [*shape[:2], 1, 1]}, GATE, *layers, **header)


def fused(spec, **keys):
    """The kinds of each group."""
    result = verify(spec, "sm_90", fusing="most", sm_count=2, **keys)
    assert not any(counted.main_loop_bank_conflicts for counted in result.counters)
    return [task.kinds for task in result.lowered.tasks]


@pytest.mark.parametrize(
    ("spec", "tiling"),
    [
        (spec_of([3, 136, 9, 11], NORM, wgmma(72, 1)), HALVES),
        (spec_of([3, 40, 9, 11], NORM, wgmma(40, 1, stride=2), dtype="bfloat16"), TURNS),
        (spec_of([3, 44, 30], NORM, wgmma(36, 2, stride=2), dtype="tfloat32"), None),
        (spec_of([3, 72], layer("elementwise", expr="1 / x"), layer("linear", out_features=16)), HALVES),
        (spec_of([2, 40, 5, 6], NORM, transposed(16, 2, stride=2)), None),
        (gated([7, 72, 5, 6], NORM, wgmma(40, 1)), HALVES),
        (spec_of([1, 512, 4, 4], NORM, wgmma(32, 1)), WgmmaSchedule(64, 32, 64, 3, 1, 3)),
    ],
)
def test_prologues(spec, tiling):
    """One over the zeros past the last channel would spoil every sum."""
    (kinds,) = fused(spec, schedule=tiling)
    assert kinds.startswith("elementwise conv")


def test_a_prologue_with_named_sizes():
    spec = gated([3, 24, "height", "width"], wgmma(16, 1, stride=2), sizes={"height": 9, "width": 8})
    assert fused(spec, sizes=[{"height": 1, "width": 1}, {"height": 13, "width": 6}]) == ["elementwise conv"]


@pytest.mark.parametrize(
    "spec",
    [
        spec_of([2, 16, 9, 9], NORM, wgmma(16, 3, padding=1)),
        with_inputs({"x": [2, 16, 9, 9], "gate": [2, 16, 9, 9]}, GATE, wgmma(16, 1)),
    ],
)
def test_prologues_that_stay_apart(spec):
    assert not any(task.is_fused for task in lowered(spec, "sm_90", fusing="most").tasks)


def block(*ending, shortcut=None, last=None, **header):
    """The shortcut comes first, and so has to move."""
    return spec_of(
        header.pop("input", [3, 24, 11, 13]),
        wgmma(40, 1, stride=2, name="shortcut") | (shortcut or {}),
        wgmma(72, 3, stride=2, padding=1, activation="relu", **{"from": ["input"]}),
        wgmma(40, 1, name="last") | (last or {}),
        *(ending or [layer("add", "last", "shortcut", activation="relu")]),
        **header,
    )


@pytest.mark.parametrize(
    ("spec", "keys"),
    [
        (block(), {}),
        (
            block(layer("add", "shortcut", "last"), last={"kernel_size": 3, "padding": 1}, dtype="tfloat32"),
            {},
        ),
        (
            block(input=[2, 24, "height", "width"], sizes={"height": 9, "width": 8}),
            {"sizes": [{"height": 1, "width": 1}, {"height": 14, "width": 7}]},
        ),
    ],
)
def test_a_projected_shortcut_is_more_steps(spec, keys):
    assert fused(spec, **keys) == ["conv", "conv conv"]


def test_two_branches_and_a_residual():
    branches = wgmma(32, 3, padding=1), wgmma(32, 1, bias=False, **{"from": ["input"]})
    spec = spec_of([2, 32, 9, 9], *branches, layer("add", "0", "1"), layer("add", "2", "input"))
    assert fused(spec) == ["conv conv"]


@pytest.mark.parametrize(
    "spec",
    [
        block(shortcut={"activation": "relu"}),
        block(last={"activation": "relu"}),
        block(layer("mul", "last", "shortcut")),
        block(layer("add", "last", "shortcut", name="sum"), layer("mul", "sum", "shortcut")),
        block(layer("add", "last", "shortcut", name="sum"), outputs=["sum", "shortcut"]),
    ],
)
def test_results_that_are_not_just_added_stay_apart(spec):
    assert not any(task.is_fused for task in lowered(spec, "sm_90", fusing="most").tasks)


GROUP_NORM, POOL = layer("group_norm", num_groups=4), layer("global_avg_pool")
UP = transposed(40, 3, stride=2, padding=1, output_padding=1)


@pytest.mark.parametrize(
    ("spec", "tiling", "kinds"),
    [
        (spec_of([3, 32, 7, 9], wgmma(72, 3, padding=1), GROUP_NORM), HALVES, "conv moments"),
        (spec_of([3, 16, 5, 6], UP, GROUP_NORM, dtype="bfloat16"), TURNS, "conv_transpose moments"),
        (
            spec_of([2, 16, 8, 8], UP, POOL, dtype="tfloat32"),
            WgmmaSchedule(64, 32, 16, 3, 1),
            "conv_transpose mean",
        ),
        (
            spec_of([5, 64, 7, 9], NORM, wgmma(64, 1, name="last"), layer("add", "last", "input"), POOL),
            WgmmaSchedule(128, 64, 16, 3, 0, 2),
            "elementwise conv mean",
        ),
        (
            spec_of([3, 128, 5, 6], UP | {"algorithm": "auto"}, POOL, conv(8, 1)),
            TURNS,
            "conv_transpose mean conv",
        ),
        (block(layer("add", "last", "shortcut"), GROUP_NORM), None, "conv conv moments"),
    ],
)
def test_statistics(spec, tiling, kinds):
    assert kinds in fused(spec, schedule=tiling)


def test_statistics_of_phases_with_named_sizes():
    spec = spec_of([2, 16, "height", "width"], UP, GROUP_NORM, sizes={"height": 8, "width": 8})
    assert "conv_transpose moments" in fused(
        spec, sizes=[{"height": 1, "width": 1}, {"height": 9, "width": 8}]
    )


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_largest_tiles_do_not_spill_with_statistics(dtype):
    spec = spec_of(
        [16, 264, 28, 28],
        wgmma(264, 3, padding=1, name="last"),
        layer("add", "last", "input"),
        GROUP_NORM,
        dtype=dtype,
    )
    result = lowered(spec, "sm_90", fusing="most")
    for tiling in {shape_of(tiling): tiling for tiling in Wgmma().schedules(result.tasks[0])}.values():
        if shape_of(tiling) in ((256, 160, 0), (128, 160, 1), (256, 64, 1)):
            assert_clean_build(spec, tiling)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float16", "tfloat32"])
@pytest.mark.parametrize("gate", [False, True])
def test_no_tile_shape_spills_with_a_prologue(dtype, gate):
    layers = layer("batch_norm", activation="silu"), wgmma(264, 1, activation="relu")
    spec = (
        gated([64, 248, 28, 28], *layers, dtype=dtype)
        if gate
        else spec_of([64, 248, 28, 28], *layers, dtype=dtype)
    )
    (task,) = lowered(spec, "sm_90", fusing="most").tasks
    for tiling in {shape_of(tiling): tiling for tiling in Wgmma().schedules(task)}.values():
        assert_clean_build(spec, tiling)
