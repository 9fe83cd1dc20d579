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
