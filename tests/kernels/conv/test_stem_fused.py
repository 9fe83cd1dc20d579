"""What the stem family fuses, against the oracle."""

import random

import numpy as np
import pytest

from convgen.kernels.conv.stem.family import Stem
from tests.kernels.conv.test_stem import LAYOUTS, stem
from tests.kernels.support import seeds
from tests.support import layer, lowered, spec_of, verify

NORM = layer("batch_norm", activation="sigmoid")  # of zero, it is not zero
OVERLAPPING = layer("max_pool", kernel_size=3, stride=2, padding=1)
FIRST = stem(32, 3, padding=1, name="first")


def fused(spec, arch="sm_80", **keys):
    """The kinds of the first group."""
    result = verify(spec, arch, fusing="most", **keys)
    assert result.families[0] == "stem"
    assert not any(site.opcode.startswith("ld.") for site in result.counters[0].conflicts)
    return result.lowered.tasks[0].kinds


@pytest.mark.parametrize(("layout", "dtype"), [("channels_last", "uint8"), ("channels_first", "float32")])
def test_a_picture_is_normalised_convolved_and_pooled_at_once(layout, dtype):
    first = stem(64, 7, stride=2, padding=3, activation="relu")
    spec = spec_of([2, 3, 20, 40], NORM, first, OVERLAPPING, layout=layout, input_dtype=dtype)
    assert fused(spec) == "elementwise conv max_pool"


def test_a_skip_connection_keeps_the_cells_that_no_window_reads():
    pool = layer("avg_pool", kernel_size=2, name="pool")
    spec = spec_of(
        [2, 3, "height", "width"], FIRST, pool, outputs=["first", "pool"], sizes={"height": 8, "width": 16}
    )
    assert fused(spec, sizes=[{"height": 2, "width": 2}, {"height": 9, "width": 33}]) == "conv avg_pool"


def test_moments():
    assert (
        fused(spec_of([2, 1, 3, 5, 18], FIRST, layer("group_norm", num_groups=8)), "sm_90") == "conv moments"
    )


@pytest.mark.parametrize("later", [OVERLAPPING, layer("global_avg_pool")])
def test_results_are_mended_before_they_are_read(later):
    image = np.ones((1, 3, 8, 16), np.float16)
    image[0, 1, 3, 6] = np.inf
    spec = spec_of(image.shape, {**FIRST, "activation": "tanh"}, later)
    assert fused(spec, inputs={"input": image}) != "conv"


@seeds(2, 40)
def test_random_fusions_on_random_schedules(seed):
    draw = random.Random(seed)
    rank, size = draw.choice([1, 2, 2, 3]), draw.choice([2, 3])
    flat = [1] * (rank == 3)
    pool = layer(
        draw.choice(["max_pool", "avg_pool"]),
        kernel_size=flat + [size] * min(rank, 2),
        stride=flat + [draw.randint(1, size) for _ in range(min(rank, 2))],
        padding=[0] * len(flat) + [draw.randint(0, size - 2)] * min(rank, 2),
        ceil_mode=draw.random() < 0.3,
    )
    if pool["op"] == "avg_pool":
        pool["count_include_pad"] = draw.random() < 0.5
    first = stem(
        draw.choice([6, 20, 32, 72]),
        3,
        stride=draw.randint(1, 2),
        padding=1,
        padding_mode=draw.choice(["zeros", "zeros", "reflect"]),
        name="first",
    )
    later = {**draw.choice([pool, pool, pool, layer("global_avg_pool")]), "name": "later"}
    arch = draw.choice(["sm_75", "sm_80", "sm_90"])
    spec = spec_of(
        [2, draw.randint(1, 4), *[2, draw.randint(5, 12), draw.choice([24, 37])][-rank:]],
        *[NORM] * draw.randint(0, 1),
        first,
        later,
        dtype="float16" if arch == "sm_75" else draw.choice(["float16", "bfloat16", "tfloat32"]),
        layout=draw.choice(LAYOUTS),
        outputs=draw.choice([["later"], ["first", "later"]]),
    )
    schedule = draw.choice(Stem().schedules(lowered(spec, arch, fusing="most").tasks[0]))
    verify(spec, arch, schedule=schedule, fusing="most")
