"""Stride-1 layers for the soak, with any of a prologue, a second layer and statistics."""

from random import Random
from typing import Any

from convgen.ir.graph import Graph, Node

Table = dict[str, Any]


def patched(random: Random, x: Node, graph: Graph) -> list[Table]:
    rank = len(x.shape) - 2
    if not 1 <= rank <= 3:
        return []

    def conv(channels: list[int]) -> Table:
        return {
            "op": "conv",
            "out_channels": random.choice(channels),
            "kernel_size": [random.randint(1, (7, 3, 3)[rank - 1]) for _ in range(rank)],
            "dilation": [random.choice([1, 1, 2, 3]) for _ in range(rank)],
            "padding": random.choice(["same", "same", 0, 2]),
            "activation": random.choice(["leaky_relu", "sigmoid"]),
        }

    norm = {"op": "group_norm", "num_groups": 1, "activation": "silu"}
    before: list[list[Table]] = [[], [{"op": "sigmoid"}], [{"op": "batch_norm"}], [norm]]
    after: list[list[Table]] = [[], [], [norm], [{"op": "global_avg_pool"}]]
    second = [conv([3, 16, 24, 136])] if random.random() < 0.5 else []
    return [*random.choice(before), conv([8, 10, 16, 32, 48, 104]), *second, *random.choice(after)]


def deep_patches(seed: int) -> Table:
    """A spec for `narrow` on sm_90, whose tiles have several patches for blocks to share, but few pixels."""
    random = Random(f"patches {seed}")
    rank = random.choice([1, 2, 2, 2, 2, 3])
    sizes = [random.randint(1, most) for most in ((300,), (13, 19), (3, 5, 9))[rank - 1]]
    channels = random.choice([72, 80, 104])
    tested = {
        "op": "conv",
        "algorithm": "narrow",
        "out_channels": random.choice([8, 10, 24, channels]),
        "kernel_size": [random.randint(2, 3), *(random.randint(1, 3) for _ in sizes[1:])],
        "dilation": [random.choice([1, 1, 2, 3]) for _ in sizes],
        "padding": "same",
        "name": "tested",
    }
    norm = {"op": "group_norm", "num_groups": 2, "activation": "silu"}
    skip = {"op": "slice", "from": "input", "axis": 1, "start": 0, "stop": tested["out_channels"]}
    residual = [skip | {"name": "skip"}, {"op": "add", "from": ["tested", "skip"], "activation": "relu"}]
    before: list[list[Table]] = [[], [], [], [{"op": "sigmoid"}], [norm]]
    after: list[list[Table]] = [[], residual, residual, [norm], [{"op": "global_avg_pool"}]]
    return {
        "name": "soak",
        "input": [random.randint(1, 3), channels, *sizes],
        "dtype": random.choice(["float16", "bfloat16"]),
        "layout": "channels_last",
        "layers": [*random.choice(before), tested, *random.choice(after)],
    }
