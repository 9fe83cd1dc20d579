"""The soak's draws of a convolution whose store pools."""

from random import Random
from typing import Any

from convgen.ir.graph import Graph, Node

Table = dict[str, Any]


def pooled(random: Random, x: Node, graph: Graph) -> list[Table]:
    """Some narrow their input to a picture's channels first, and some read the unpooled result again."""
    name, size = f"unpooled{len(graph.nodes)}", random.choice([2, 2, 3])
    picture: list[Table] = [
        {"op": "conv", "out_channels": random.randint(1, 4), "kernel_size": 1, "activation": "tanh"}
    ]
    norm: list[Table] = [{"op": "batch_norm", "activation": "sigmoid"}]
    conv = {
        "op": "conv",
        "name": name,
        "out_channels": random.choice([6, 16, 40]),
        "kernel_size": 3,
        "padding": 1,
    }
    pool = {
        "op": random.choice(["max_pool", "avg_pool"]),
        "kernel_size": size,
        "stride": 2,
        "padding": size - 2,
    }
    skip: list[Table] = [
        {**pool, "from": name, "op": "avg_pool", "name": f"{name}.again"},
        {"op": "add", "from": [f"{name}.pool", f"{name}.again"]},
    ]
    before = random.choice([[], norm, picture, picture + norm])
    return [*before, conv, {**pool, "name": f"{name}.pool"}, *random.choice([[], skip])]


MAKERS = [pooled]
