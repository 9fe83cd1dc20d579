"""The soak's draws of what a dense product takes in: a prologue, and a second convolution's sum."""

from random import Random
from typing import Any

from convgen.ir.graph import Graph, Node

Table = dict[str, Any]
WIDTHS = [8, 16, 24, 40, 64, 72, 136]


def preactivated(random: Random, x: Node, graph: Graph) -> list[Table]:
    """A norm or a gate, and then a layer that reads no padding."""
    gate = f"gate{len(graph.nodes)}"
    norm: list[Table] = [{"op": "batch_norm", "activation": random.choice(["relu", "sigmoid"])}]
    gated: list[Table] = [{"op": "global_avg_pool", "name": gate}, {"op": "mul", "from": [x.name, gate]}]
    size = random.choice([1, 1, 2])
    keys = {"out_channels": random.choice(WIDTHS), "kernel_size": size, "stride": random.choice([size, 2])}
    op = random.choice(["conv", "conv", "conv_transpose"])
    return [*random.choice([norm, gated, gated + norm]), {"op": op, **keys}]


def projected(random: Random, x: Node, graph: Graph) -> list[Table]:
    """A residual block whose shortcut is a convolution, before or after its branch."""
    prefix, width, stride = f"projected{len(graph.nodes)}.", random.choice(WIDTHS), random.choice([1, 2])

    def conv(name: str, source: str, **keys: Any) -> Table:
        size = random.choice([1, 1, 3])
        window = {"kernel_size": size, "padding": size // 2, "bias": random.random() < 0.7}
        return {"op": "conv", "name": prefix + name, "from": source, "out_channels": width, **window, **keys}

    hidden = conv("hidden", x.name, stride=stride, out_channels=random.choice(WIDTHS), activation="relu")
    layers = [hidden, conv("last", hidden["name"])]
    layers.insert(random.choice([0, 2]), conv("shortcut", x.name, stride=stride))
    return [*layers, {"op": "add", "from": random.sample([f"{prefix}last", f"{prefix}shortcut"], 2)}]


MAKERS = [preactivated, projected]
