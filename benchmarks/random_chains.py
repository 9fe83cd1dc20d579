"""Chains of products for the soak: inverted bottlenecks, and pairs of 1x1 or linear layers."""

from random import Random
from typing import Any

from convgen.ir.graph import Graph, Node

Table = dict[str, Any]

WIDTHS = [8, 16, 24, 32, 40, 64, 72, 96, 128]


def _pointwise(random: Random, channels: int, **keys: Any) -> Table:
    return {"op": "conv", "out_channels": channels, "kernel_size": 1, "bias": random.random() < 0.8, **keys}


def bottleneck(random: Random, x: Node, graph: Graph) -> list[Table]:
    if len(x.shape) != 4:
        return []
    hidden, name = random.choice([*WIDTHS, 10, 36]), f"bottleneck{len(graph.nodes)}"
    activation = random.choice(["relu6", "silu", "hardswish"])
    depthwise = {
        "op": "conv",
        "out_channels": hidden,
        "groups": hidden,
        "kernel_size": random.choice([3, 3, 5, 7, [1, 4]]),
        "stride": (stride := random.choice([1, 1, 2])),
        "padding": "same",
        "activation": activation,
    }
    layers = [_pointwise(random, hidden, activation=activation), depthwise]
    if random.random() < 0.25:
        pool = {"op": "global_avg_pool", "name": f"{name}_mean"}
        return [layers[0], depthwise | {"name": name}, pool, {"op": "mul", "from": [name, pool["name"]]}]
    if stride == 1 and random.random() < 0.4:
        return [*layers, _pointwise(random, x.shape[1], name=name), {"op": "add", "from": [name, x.name]}]
    return layers + random.choice([[], [_pointwise(random, random.choice(WIDTHS))]])


def pair(random: Random, x: Node, graph: Graph) -> list[Table]:
    """An MLP, or a block's end and the next one's start. A residual may follow either product."""
    if len(x.shape) < 3 or random.random() < 0.2:
        return [
            {"op": "linear", "out_features": random.choice(WIDTHS), "activation": "gelu"} for _ in range(2)
        ]
    name = f"pair{len(graph.nodes)}"
    back = [_pointwise(random, x.shape[1], name=name), {"op": "add", "from": [name, x.name]}]
    other = _pointwise(random, random.choice(WIDTHS), activation=random.choice(["relu", "gelu"]))
    before = [{"op": "batch_norm", "activation": "relu"}] * (random.random() < 0.3)
    return before + random.choice([[other, *back], [*back, other]])


def channels_last_mlp(random: Random, x: Node, graph: Graph) -> list[Table]:
    """Linear layers over the channels, between two transposes."""
    name, last = f"mlp{len(graph.nodes)}", len(x.shape) - 1
    if last < 2:
        return []
    return [
        {"op": "transpose", "dims": [0, *range(2, last + 1), 1]},
        {"op": "linear", "out_features": random.choice(WIDTHS), "activation": "gelu"},
        {"op": "linear", "out_features": x.shape[1]},
        {"op": "transpose", "dims": [0, last, *range(1, last)], "name": name},
        {"op": "add", "from": [name, x.name]},
    ]


MAKERS = [bottleneck, pair, channels_last_mlp]
