"""The soak's draws of rolls, repeats, sliding windows, and the convolutions that are made of them."""

from math import prod
from random import Random
from typing import Any

from convgen.ir.graph import Graph, Node
from convgen.ir.open_extents import typical

Table = dict[str, Any]


def rolled(random: Random, x: Node, graph: Graph) -> list[Table]:
    axes = sorted({random.randrange(1, max(len(x.shape), 2)) for _ in range(2)})
    roll = {"op": "roll", "shifts": [random.randint(-9, 9) for _ in axes]}
    repeat = {"op": random.choice(["repeat", "repeat_interleave"]), "repeats": random.randint(1, 3)}
    return [random.choice([roll, repeat]) | {"axis": axes}]


def slid(random: Random, x: Node, graph: Graph) -> list[Table]:
    if len(x.shape) < 3:
        return []
    name, rank, channels = f"moves{len(graph.nodes)}", len(x.shape) - 2, typical(x.shape[1])
    kernel = [random.randint(1, 3 if rank < 3 else 2) for _ in range(rank)]
    steps = {key: [random.randint(1, 2) for _ in kernel] for key in ("stride", "dilation")}
    steps |= {"padding": [[random.randint(0, 2), random.randint(0, 2)] for _ in kernel]}
    window = {"kernel_size": kernel, **steps}
    groups = random.choice([n for n in (1, 1, 2, channels) if channels % n == 0])
    outputs = groups * random.choice([1, 3, 8])

    def moves(suffix: str, count: int) -> Table:
        return {"op": "conv", "from": x.name, "name": name + suffix, "out_channels": count, **window}

    taps = random.randint(1, 2 - channels % 2) * prod(kernel)
    sources = [x.name, name, f"{name}_mask"][: random.randint(2, 3)]
    deform = {"op": "deform_conv", "from": sources, "out_channels": outputs, "groups": groups, **window}

    def dynamic(op: str, *shape: int) -> list[Table]:
        return [
            {"op": "mean", "axis": list(range(2, 2 + rank))},
            {"op": "linear", "out_features": prod((*shape, *kernel))},
            {"op": "reshape", "shape": [*shape, *kernel], "name": name},
            {"op": op, "from": [x.name, name], "groups": groups, **steps},
        ]

    return random.choice(
        [
            [{"op": "unfold", **window}],
            [
                {"op": "unfold", **window},
                {"op": "fold", "output_size": list(map(str, x.shape[2:])), **window},
            ],
            [moves("", taps * rank), moves("_mask", taps), deform],
            dynamic("dynamic_conv", outputs, channels // groups),
            dynamic("dynamic_conv_transpose", channels, outputs // groups),
        ]
    )


MAKERS = [rolled, slid]
