from dataclasses import replace

import pytest

from convgen.kernels.core.cost import estimate_us, floor_us, occupancy
from convgen.kernels.core.split_sums import useful_splits
from convgen.kernels.gemm.implicit_gemm.family import ImplicitGemm
from convgen.kernels.gemm.implicit_gemm.tiling import GemmSchedule
from convgen.program.target import KB, PORTABLE
from tests.support import conv, lowered, spec_of


def task_of(input, tested):
    return lowered(spec_of(input, tested)).tasks[0]


def test_the_floor_is_the_slower_of_multiplying_and_moving():
    assert floor_us(task_of([256, 256, 14, 14], conv(256, 3, padding=1))) == pytest.approx(
        2 * 256 * 196 * 256 * 2304 / 312e6
    )
    moved = 2 * (128 * 3136 * (64 + 256) + 64 * 256)
    assert floor_us(task_of([128, 64, 56, 56], conv(256, 1, bias=False))) == pytest.approx(moved / 2039e3)


def test_one_tile_past_a_wave_costs_a_wave():
    task = task_of([54, 256, 16, 16], conv(128, 3, padding=1))
    (work,) = ImplicitGemm().work(task, GemmSchedule(128, 128, 32, stages=4))
    full, ragged = (
        estimate_us(PORTABLE, [replace(work, tiles=tiles, tiles_per_sm=1)]) for tiles in (108, 109)
    )
    assert floor_us(task) < full < ragged / 1.8


def test_occupancy_is_the_tightest_limit():
    assert occupancy(PORTABLE, 128, 64 * KB, 64) == 2
    assert occupancy(PORTABLE, 128, 8 * KB, 168) == 3
    assert occupancy(PORTABLE, 1024, 0, 16) == 2


def test_splits_never_outnumber_steps():
    assert useful_splits(PORTABLE, tiles=108, steps=100) == [1]
    assert useful_splits(PORTABLE, tiles=1, steps=0) == [1]
    assert max(useful_splits(PORTABLE, tiles=2, steps=10)) == 5
