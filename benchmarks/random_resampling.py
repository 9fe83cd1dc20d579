"""The soak's draws of cubic, antialiased and cropped resizing, adaptive pools and grids."""

from random import Random
from typing import Any, get_args

from convgen.frontends.spec.positions import Coordinates
from convgen.ir.graph import Graph, Node
from convgen.ir.resampling import Interpolation, Outside

Table = dict[str, Any]


def _sizes(random: Random, x: Node) -> list[int]:
    return [random.choice([1, 3, 5, 12]) for _ in x.shape[2:]]


def resized(random: Random, x: Node, graph: Graph) -> list[Table]:
    keys = random.choice([{"scale_factor": random.choice([2, 1.5, 0.7, 0.3])}, {"size": _sizes(random, x)}])
    layer: Table = {"op": "upsample", "mode": random.choice(get_args(Interpolation)), **keys}
    layer["coordinates"] = random.choice(get_args(Coordinates))
    if layer["coordinates"] == "tf_crop_and_resize":
        layer["region"] = [[random.choice([-0.2, 0, 0.3, 0.9, 1.4]) for _ in "ab"] for _ in x.shape[2:]]
        layer["fill"] = 3
    if layer["mode"] != "nearest":
        layer |= {"antialias": random.random() < 0.5, "exclude_outside": random.random() < 0.5}
    return [layer]


def adapted(random: Random, x: Node, graph: Graph) -> list[Table]:
    return [{"op": f"adaptive_{random.choice(['avg', 'max'])}_pool", "output_size": _sizes(random, x)}]


def warped(random: Random, x: Node, graph: Graph) -> list[Table]:
    """By a field of points that a convolution gives."""
    name, rank = f"points{len(graph.nodes)}", len(x.shape) - 2
    how = {"mode": random.choice(get_args(Interpolation)), "padding_mode": random.choice(get_args(Outside))}
    return [
        {"op": "conv", "out_channels": rank, "kernel_size": 1, "stride": random.randint(1, 2)},
        {"op": "transpose", "name": name, "dims": [0, *range(2, 2 + rank), 1]},
        {"op": "grid_sample", "from": [x.name, name], "align_corners": random.random() < 0.5, **how},
    ]


MAKERS = [resized, adapted, warped]
