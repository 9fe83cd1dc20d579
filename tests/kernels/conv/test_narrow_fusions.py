"""The narrow family's prologues and chains of two layers, against the oracle."""

import numpy as np
import pytest

from convgen.kernels.conv.narrow.patching import Patching
from tests.support import conv, layer, lowered, spec_of, verify

both_kernels = pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
slow = pytest.mark.slow


def narrow(*sizes, **keys):
    return conv(*sizes, algorithm="narrow", **keys)


def formula(expr, **sources):
    return {"op": "elementwise", "from": {"x": "input", **sources}, "expr": expr, "name": "prepared"}


def fused(spec, arch, width, rows, *streaming, **options):
    """One SM takes all the tiles of the last group, which must be one conflict-free kernel."""
    schedule = Patching(width, rows, 2 if arch == "sm_90" else 1, *streaming)
    result = verify(spec, arch, schedule=schedule, fusing="most", sm_count=1, **options)
    assert result.families[-1] == "narrow" and not result.counters[-1].bank_conflicts
    return result


@pytest.mark.parametrize(
    ("arch", "channels", "streaming"),
    [("sm_80", 40, ()), pytest.param("sm_90", 32, (), marks=slow), ("sm_90", 104, (32, 64))],
)
def test_padding_is_zero_after_a_prologue_with_every_kind_of_operand(arch, channels, streaming):
    shape = [2, channels, 11, 9]
    spec = spec_of(
        shape,
        layer("constant", shape=[channels, 1, 1], name="shift"),
        formula("silu(x * g + b) + s + 1", g="gate", b="shift", s="skip"),
        narrow(24, 3, padding=1),
        inputs={"input": shape, "gate": [2, channels, 1, 1], "skip": shape},
    )
    del spec["input"]
    assert fused(spec, arch, 8, 1, *streaming, batch=3).lowered.tasks[-1].kinds == "elementwise conv"


@slow
def test_a_prologue_on_the_planes_of_a_streamed_volume():
    spec = spec_of([1, 40, 3, 5, 9], formula("x + 1"), narrow(16, [2, 3, 1], padding=1, dilation=[2, 1, 1]))
    assert fused(spec, "sm_90", 16, 1, 16, 32).lowered.tasks[-1].prologue


@pytest.mark.parametrize("arch", [pytest.param("sm_80", marks=slow), "sm_90"])
def test_a_vocoder_pair_is_one_kernel_at_any_length(arch):
    spec = spec_of(
        [2, 24, "length"],
        formula("leaky_relu(x, 0.1)"),
        narrow(24, 3, padding=5, dilation=5, activation="sigmoid"),
        narrow(24, 5, padding=2, name="second"),
        layer("add", "second", "input"),
        sizes={"length": 200},
    )
    result = fused(spec, arch, 64, 2, sizes=[{"length": n} for n in (1, 124, 249)])
    assert [task.kinds for task in result.lowered.tasks] == ["elementwise conv conv"]


@slow
@both_kernels
@pytest.mark.parametrize(
    ("input", "first", "second", "tile"),
    [
        ([2, 16, 9, 10], narrow(32, 3, padding=1, activation="relu"), narrow(136, 1), (8, 2)),
        (
            [1, 8, 13, 17],
            narrow(10, [2, 3], activation="sigmoid"),
            narrow(5, 3, padding=[[2, 0], [1, 3]]),
            (16, 2),
        ),
        ([1, 16, 3, 5, 9], narrow(16, 2), narrow(16, [1, 2, 2], padding=1), (8, 1)),
    ],
)
def test_the_second_layer_pads_with_zeros(arch, input, first, second, tile):
    (task,) = fused(spec_of(input, first, second, dtype="bfloat16"), arch, *tile).lowered.tasks
    assert task.kinds == "conv conv"


@pytest.mark.parametrize("arch", ["sm_80", pytest.param("sm_90", marks=slow)])
def test_a_nan_reaches_only_the_outputs_that_see_it_through_both_layers(arch):
    x = np.random.default_rng(0).standard_normal((1, 8, 150), np.float32)
    x[0, 7, 61] = np.nan
    spec = spec_of(x.shape, narrow(10, 3, padding=1), narrow(8, 3, padding=1))
    (y,) = fused(spec, arch, 64, 1, inputs={"input": x}).outputs().values()
    assert np.isnan(y[0, :, 59:64]).all() and np.isnan(y).sum() == 8 * 5


@pytest.mark.parametrize(
    ("second", "header"),
    [
        (conv(16, 3, stride=2), {}),
        (conv(16, 3, padding=1, padding_mode="reflect"), {}),
        (conv(16, 3), {"outputs": ["first", "second"]}),
        (conv(16, 3) | {"from": "input"}, {"outputs": ["first", "second"]}),
    ],
)
def test_other_pairs_stay_apart(second, header):
    spec = spec_of([1, 16, 9, 9], conv(16, 3, name="first"), second | {"name": "second"}, **header)
    result = lowered(spec, "sm_90", fusing="most")
    groups = zip(result.program.groups, result.tasks, strict=True)
    assert not [task for group, task in groups if group.family == "narrow" and task.later]


NORM = layer("group_norm", num_groups=2)


@pytest.mark.parametrize(
    ("arch", "input", "layers", "schedule", "dtype"),
    [
        ("sm_80", [2, 16, 9, 10], [narrow(32, 3), NORM], (8, 2), "float16"),
        pytest.param("sm_90", [2, 8, 3, 9, 10], [narrow(6, 2), NORM], (8, 1), "bfloat16", marks=slow),
        ("sm_90", [2, 32, 19, 10], [narrow(72, 3), NORM], (8, 1, 48, 32), "float16"),
        pytest.param(
            "sm_90",
            [2, 16, 150],
            [narrow(16, 3), narrow(80, 3), layer("mean", axis=[2])],
            (64, 2),
            "float16",
            marks=slow,
        ),
    ],
)
def test_it_gathers_the_statistics_of_its_output(arch, input, layers, schedule, dtype):
    schedule = Patching(*schedule[:2], 2 if arch == "sm_90" else 1, *schedule[2:])
    spec = spec_of(input, *layers, dtype=dtype)
    result = verify(spec, arch, schedule=schedule, fusing="most", sm_count=1, batch=3)
    assert result.families[0] == "narrow" and result.lowered.tasks[0].kinds.endswith(("moments", "mean"))
