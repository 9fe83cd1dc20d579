import random

import numpy as np
import pytest

import convgen
from convgen.errors import SpecError
from convgen.kernels.conv.grouped.family import Grouped
from convgen.kernels.conv.grouped.tile import GroupedSchedule
from tests.kernels.support import seeds
from tests.support import conv, layer, lowered, spec_of, verify


def grouped(groups, width, kernel_size=3, **keys):
    return conv(groups * width, kernel_size, groups=groups, algorithm="grouped", **{"padding": 1, **keys})


@pytest.mark.parametrize(("width", "stride"), [(2, 1), (4, 2), (8, 1), (16, 2), (24, 1)])
def test_well_known_widths(width, stride):
    first = conv(8 * width, 3, groups=8, stride=stride, padding=1, activation="relu")
    run = verify(spec_of([2, 8 * width, 7, 19], first), batch=3)
    assert run.families == ["grouped"]
    assert run.counters[0].count("mma")
    assert run.counters[0].main_loop_bank_conflicts == 0


@pytest.mark.parametrize(
    ("arch", "dtype"),
    [("sm_75", "float16"), ("sm_86", "tfloat32"), ("sm_90", "bfloat16"), ("sm_120", "float16")],
)
def test_architectures_and_dtypes(arch, dtype):
    verify(spec_of([2, 40, 5, 9], grouped(5, 8), dtype=dtype), arch)


@pytest.mark.parametrize(
    ("shape", "first"),
    [
        ([2, 15, 6, 9], grouped(5, 3)),
        ([2, 30, 6, 9], grouped(3, 22, stride=[2, 1], padding=[[0, 2], [1, 0]])),
        ([2, 16, 7, 9], grouped(4, 4, dilation=2, padding=2, padding_mode="reflect")),
        ([3, 24, 50], grouped(3, 4, 5, stride=2)),
    ],
)
def test_odd_widths_dilation_padding_modes_and_1d(shape, first):
    verify(spec_of(shape, first))


@pytest.mark.parametrize("schedule", [GroupedSchedule(1, 1, 1, 2), GroupedSchedule(11, 2, 2, 4)], ids=str)
def test_runs_that_cross_samples_with_a_residual_and_a_concat(schedule):
    net = [
        grouped(5, 8, name="first"),
        layer("add", "first", "input", activation="relu", name="sum"),
        layer("concat", "input", "sum"),
    ]
    verify(spec_of([1, 40, 4, 17], *net), schedule=schedule, batch=4)


@pytest.mark.parametrize(
    ("shape", "first", "dtype", "reason"),
    [
        ([1, 64, 8, 8], grouped(2, 32), "float16", "at most 24 channels"),
        ([1, 16, 8, 8], grouped(2, 8), "float32", "no tensor cores"),
        ([1, 16, 4, 4, 4], grouped(2, 8), "float16", "one or two spatial axes"),
        ([1, 16, 8, 8], grouped(2, 8, stride=3), "float16", "strides 1 and 2"),
        ([1, 48, 8, 8], grouped(2, 24, 5), "float16", "too large"),
    ],
)
def test_it_says_why_it_declines(shape, first, dtype, reason):
    with pytest.raises(SpecError, match=reason):
        lowered(spec_of(shape, first, dtype=dtype))


@seeds(4, 80)
def test_random_layers_on_random_schedules(seed):
    draw = random.Random(seed)
    arch = draw.choice(["sm_75", "sm_80", "sm_80", "sm_90"])
    dtype = "float16" if arch == "sm_75" else draw.choice(["float16", "bfloat16", "tfloat32"])
    groups, inputs = draw.randint(2, 11), draw.randint(2, 16 if dtype == "tfloat32" else 24)
    outputs = draw.choice([inputs, draw.randint(1, 16)])
    kernel = [draw.randint(1, 3 if max(inputs, outputs) > 8 else 5) for _ in range(draw.choice([1, 2, 2, 2]))]
    first = grouped(
        groups,
        outputs,
        kernel,
        stride=[draw.randint(1, 2) for _ in kernel],
        dilation=[draw.choice([1, 1, 2]) for _ in kernel],
        padding=[[draw.randint(0, k), draw.randint(0, k)] for k in kernel],
        padding_mode=draw.choice(["zeros"] * 6 + ["reflect", "replicate", "circular"]),
    )
    sizes = [2 * k + draw.randint(0, 3) for k in kernel[:-1]] + [draw.randint(9, 36)]
    spec = spec_of([draw.choice([2, 400]), groups * inputs, *sizes], first, dtype=dtype)
    schedule = draw.choice(Grouped().schedules(lowered(spec, arch).tasks[0]))
    verify(spec, arch, schedule=schedule, batch=draw.randint(1, 3))


@pytest.mark.parametrize(
    ("shape", "width", "keys", "schedule"),
    [
        ([3, 96, 2, 29], 1, {"padding": [3, 3]}, GroupedSchedule(40, 12, 2, 4, fold=2)),
        ([3, 22, 9, 13], 1, {"padding": 3}, GroupedSchedule(40, 2, 2, 2, fold=2, abreast=2)),
        ([3, 12, 8, 9], 2, {"padding": 2, "padding_mode": "reflect"}, GroupedSchedule(5, 1, 2, 2, fold=2)),
        ([3, 16, 19, 14], 4, {"padding": 3, "stride": [2, 1]}, GroupedSchedule(11, 2, 2, 8, 2, 2)),
    ],
)
def test_folded_pixels_and_samples_abreast(shape, width, keys, schedule):
    net = [grouped(shape[1] // width, width, 7, **keys)]
    if keys == {"padding": 3}:
        net.append(layer("add", "0", "input", activation="relu"))
    verify(spec_of(shape, *net), schedule=schedule, batch=3)


def test_a_nan_stays_under_its_windows_in_a_fold():
    x = np.ones((3, 8, 12, 13), np.float32)
    x[1, 3, 6, 6] = x[2, 5, 0, 12] = np.nan
    weights = {"0.weight": np.ones((8, 1, 7, 7)), "0.bias": np.zeros(8)}
    spec = spec_of([400, 8, 12, 13], grouped(8, 1, 7, padding=3))
    assert {"fold": 2, "abreast": 2}.items() <= lowered(spec).program.groups[0].schedule.items()
    y = convgen.compile(spec, weights, device="emulator")(x)
    assert np.isnan(y[1, 3, 3:10, 3:10]).all() and np.isnan(y[2, 5, :4, 9:]).all()
    assert np.isnan(y).sum() == 7 * 7 + 4 * 4
