"""The soak's draws of the gradients of a convolution's parameters."""

from random import Random
from typing import Any

from convgen.ir.graph import Graph, Node

Table = dict[str, Any]


def gradient(random: Random, x: Node, graph: Graph) -> list[Table]:
    """A convolution's own output stands for its `dy`."""
    prefix, rank = f"gradient{len(graph.nodes)}.", max(len(x.shape) - 2, 1)
    groups, inputs, outputs = random.choice(
        [
            (1, random.choice([1, 3, 4]), random.choice([5, 16, 24, 72])),
            (1, random.choice([7, 8, 24, 64, 72]), random.choice([3, 8, 40, 64, 136])),
            (random.choice([6, 8, 24, 72]), 1, random.choice([1, 1, 2])),
            (random.choice([2, 4, 8, 12]), *[random.choice([2, 3, 4, 8, 16, 24])] * 2),
        ]
    )
    kernel = [random.choice([1, 2, 3, 3, 3, 5, 7][: 7 - 2 * (rank == 3)]) for _ in range(rank)]
    window = {
        "kernel_size": kernel,
        "stride": random.choice([1, 1, 2, [random.randint(1, 3) for _ in kernel]]),
        "dilation": random.choice([1, 1, 1, 2]),
        "padding": random.choice([0, "same", "same", "causal", [[size // 2, size - 1] for size in kernel]]),
        "padding_mode": random.choice([*["zeros"] * 6, "reflect", "replicate", "circular"]),
        "groups": groups,
    }
    ending = random.choice([{}, {}, {"dtype": "float32"}, {"activation": "tanh"}])
    weight = {"op": "conv_weight_grad", "from": [f"{prefix}x", f"{prefix}dy"], **window}
    return [
        {"op": "conv", "name": f"{prefix}x", "out_channels": groups * inputs, "kernel_size": 1},
        {"op": "conv", "name": f"{prefix}dy", "out_channels": groups * outputs, **window},
        {**random.choice([*[weight] * 5, {"op": "conv_bias_grad"}]), **ending},
    ]


MAKERS = [gradient] * 2
