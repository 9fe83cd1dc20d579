import random

import numpy as np
import pytest

from convgen.kernels.gemm.pointwise_pair import PairSchedule
from convgen.program.target import TARGETS
from tests.kernels.support import seeds, verify_a_drawn_schedule
from tests.support import conv, layer, lowered, spec_of, verify


def mlp(hidden, outputs, activation="gelu"):
    return conv(hidden, 1, activation=activation), conv(outputs, 1)


def fused(spec, *arguments, **keys):
    run = verify(spec, *arguments, fusing="most", **keys)
    assert run.families == ["pointwise_pair"]
    return run


@seeds(2, 50)
def test_random_pairs(seed):
    draw = random.Random(seed)
    inputs, outputs = (draw.choice([8, 24, 32, 64, 72, 96]) for _ in range(2))
    layers = mlp(draw.choice([8, 40, 64, 144, 256]), outputs, draw.choice(["relu", "gelu", "sigmoid"]))
    layers = [each | {"algorithm": "pointwise_pair"} for each in layers]  # `narrow` bids for some too
    arch = draw.choice(list(TARGETS))
    dtype = "float16" if arch == "sm_75" else draw.choice(["float16", "bfloat16"])
    sizes = [draw.randint(1, 12) for _ in range(draw.choice([1, 2]))]
    spec = spec_of([1, inputs, *sizes], *layers, dtype=dtype)
    verify_a_drawn_schedule(draw, spec, arch, "pointwise_pair", batch=3, fusing="most")


@pytest.mark.parametrize("stages", [2, 3], ids=["streamed", "resident"])
def test_a_block_takes_tile_after_tile_and_stores_the_value_between(stages):
    layers = conv(72, 1), layer("add", "0", "input", activation="relu"), conv(16, 1)
    spec = spec_of([3, 72, 13, 11], *layers, outputs=["1", "2"])
    run = fused(spec, "sm_90", schedule=PairSchedule(warps=4, rows=16, chunk=32, stages=stages), sm_count=1)
    (counters,) = run.counters
    assert len(counters.traffic) < 3 * 13 * 11 / 64
    assert counters.main_loop_bank_conflicts == 0


def test_linear_layers_with_a_residual_take_every_length():
    first, second = layer("linear", out_features=64, activation="gelu"), layer("linear", out_features=32)
    header = {"layout": "channels_first", "sizes": {"length": 20}}
    spec = spec_of([2, "length", 32], first, second, layer("add", "1", "input"), **header)
    fused(spec, sizes=[{"length": 1}, {"length": 70}])


def test_a_prologue():
    fused(spec_of([2, 24, 5, 7], layer("batch_norm", activation="sigmoid"), *mlp(32, 8)))


def test_an_elementwise_layer_that_is_read_again_is_no_prologue():
    spec = spec_of([1, 16, 4, 4], layer("sigmoid"), *mlp(32, 16), layer("add", "2", "0"))
    groups = lowered(spec, fusing="most").program.groups
    assert [group.family for group in groups] == ["elementwise", "pointwise_pair"]


def test_an_infinity_meets_no_added_channel():
    x = np.ones((1, 8, 3, 3), np.float32)
    x[0, 7, 1, 1] = np.inf
    fused(spec_of(x.shape, *mlp(8, 8, "relu6")), inputs={"input": x})


@pytest.mark.parametrize(
    "spec",
    [
        spec_of([1, 16, 8, 8], *mlp(32, 16), dtype="float32"),
        spec_of([1, 16, 8, 8], *mlp(36, 16)),
        spec_of([1, 16, 8, 8], conv(32, 1, stride=2), conv(16, 1)),
        spec_of([1, 16, 8, 8], *mlp(32, 32), layer("add", "1", "0")),
        spec_of(
            [1, 16, 8, 8],
            conv(32, 1),
            layer("conv", "input", out_channels=8, kernel_size=1),
            outputs=["0", "1"],
        ),
        spec_of([1, 512, 8, 8], *mlp(32, 512)),
    ],
    ids=["float32", "ragged", "strided", "read twice", "side by side", "too wide"],
)
def test_left_apart(spec):
    assert "pointwise_pair" not in [group.family for group in lowered(spec, fusing="most").program.groups]
