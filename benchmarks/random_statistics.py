"""Statistics for the soak: norms between convolutions, squeeze-and-excite, and pools before linear layers."""

from random import Random
from typing import Any

from convgen.ir.graph import Graph, Node

Table = dict[str, Any]


def _filter(random: Random, channels: int, **keys: Any) -> Table:
    """It keeps the channels, and is depthwise or dense."""
    return {
        "op": "conv",
        "out_channels": channels,
        "groups": random.choice([channels, channels, 1]),
        "kernel_size": random.choice([1, 3, 3, 5, 7]),
        "padding": "same",
        **random.choice([{}, {}, {"stride": 2}, {"dilation": 2}, {"padding_mode": "replicate"}]),
        **keys,
    }


def normalised(random: Random, x: Node, graph: Graph) -> list[Table]:
    if len(x.shape) < 3:
        return []
    channels = x.shape[1]
    groups = random.choice([count for count in range(1, channels + 1) if channels % count == 0])
    norms: list[Table] = [
        {"op": "group_norm", "num_groups": groups, "affine": random.random() < 0.7, "activation": "silu"},
        {"op": "instance_norm"},
        {"op": "layer_norm", "axis": 1},
    ]
    return [
        _filter(random, channels),
        random.choice(norms),
        *random.choice([[], [_filter(random, channels)]]),
    ]


def excited(random: Random, x: Node, graph: Graph) -> list[Table]:
    if len(x.shape) < 3:
        return []
    channels, hidden, name = x.shape[1], random.choice([1, 4, 6, 24, 70]), f"excited{len(graph.nodes)}"
    source = _filter(random, channels, name=name, activation="silu")
    if random.random() < 0.3:
        pool = {"op": "mean", "axis": list(range(2, len(x.shape)))}
        return [source, pool, *({"op": "linear", "out_features": hidden} for _ in range(random.randrange(3)))]
    return [
        source,
        {"op": "global_avg_pool"},
        {"op": "conv", "out_channels": hidden, "kernel_size": 1, "activation": "relu"},
        {
            "op": "conv",
            "out_channels": channels,
            "kernel_size": 1,
            "activation": "sigmoid",
            "name": f"{name}:gate",
        },
        {"op": "mul", "from": [name, f"{name}:gate"]},
    ]


MAKERS = [normalised, excited]
