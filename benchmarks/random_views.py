"""The soak's draws of concats that share memory, of rearranged channels and of reshapes in any layout."""

from math import prod
from random import Random
from typing import Any

from convgen.ir.graph import Graph, Node

Table = dict[str, Any]


def _step(random: Random, x: Node, name: str, source: str, channels: int | None = None) -> Table:
    """A layer that keeps the pixels. Most widths keep a concat's parts aligned."""
    if len(x.shape) < 3 or (channels is None and random.random() < 0.3):
        return {"op": "tanh", "name": name, "from": source}
    kernel, width = random.choice([1, 3]), channels or random.choice([8, 8, 8, 16, 16, 12, 3])
    keys = {"out_channels": width, "kernel_size": kernel, "padding": "same"}
    return {"op": "conv", "name": name, "from": source, **keys}


def growing(random: Random, x: Node, graph: Graph) -> list[Table]:
    """Each step reads all the values before it, or the last few, joined at either end."""
    prefix, window = f"grown{len(graph.nodes)}.", random.choice([9, 9, 2])
    direction, nests = random.choice([1, 1, -1]), random.random() < 0.3
    values, source, layers = [x.name], x.name, []
    for number in range(random.randint(2, 4)):
        layers.append(_step(random, x, f"{prefix}{number}", source))
        values = [*([source] if nests else values), f"{prefix}{number}"][-window:]
        source = f"{prefix}all{number}"
        layers.append({"op": "concat", "name": source, "from": values[::direction]})
    return layers


def rejoined(random: Random, x: Node, graph: Graph) -> list[Table]:
    """The parts of a value and what is made of them, in several concats, on any axis."""
    name, axis = f"parted{len(graph.nodes)}", random.choice([1, 1, random.randrange(1, max(len(x.shape), 2))])
    layers = [
        _step(random, x, name, x.name, 16),
        {"op": "slice", "name": f"{name}a", "axis": axis, "stop": (cut := random.choice([8, 8, 1, 2]))},
        {"op": "slice", "name": f"{name}b", "axis": axis, "start": cut, "from": name},
        {"op": "relu", "name": f"{name}c"},
        {"op": "tanh", "name": f"{name}d"},
    ]
    letters = ["abc", "bcd", "dab", "bc", "cd", "ac", "ba", "abab"]
    joins = [f"{name}.{number}" for number in range(random.randint(1, 3))]
    for join in joins:
        parts = [name + letter for letter in random.choice(letters)]
        layers.append({"op": "concat", "name": join, "from": parts, "axis": axis})
    ends = [{"op": "sigmoid", "name": f"{join}end", "from": join} for join in joins]
    last = [random.choice([join, f"{join}end"]) for join in joins]
    return [*layers, *ends, {"op": "concat", "from": last, "axis": random.choice([axis, axis, -1])}]


def permuted(random: Random, x: Node, graph: Graph) -> list[Table]:
    """A shuffle, a flip or a rotation of channels, mostly with a product on one side or both."""
    name, channels = f"mixed{len(graph.nodes)}", random.choice([6, 16, 24])
    first = [_step(random, x, f"{name}in", x.name, channels), {"op": "prelu", "num_parameters": channels}]
    groups, sizes = random.choice([2, 2, 3, 4]), list(x.shape[2:])
    if random.random() < 0.4:
        first, channels = [{"op": "tanh"}], prod(x.shape[1:2])
    elif random.random() < 0.4:
        parts = [f"{name}in{number}" for number in range(groups)]
        first = [_step(random, x, part, x.name, channels // groups) for part in parts]
        first.append({"op": "concat", "from": parts})
    shuffle = [
        {"op": "reshape", "shape": [groups, -1, *random.choice([sizes, [prod(sizes)]])]},
        {"op": "transpose", "dim0": 1, "dim1": 2},
        {"op": "reshape", "shape": [channels, *sizes]},
    ]
    rotation = [
        {"op": "split", "name": f"{name}part", "split_size_or_sections": [1, channels - 1]},
        {"op": "concat", "from": [f"{name}part.1", f"{name}part.0"]},
    ]
    moves = random.choice([shuffle, shuffle, rotation, [{"op": "slice", "step": random.choice([-1, 2])}]])
    moves[-1]["name"] = name
    return [*first, *moves, *[_step(random, x, f"{name}out", name)] * (random.random() < 0.7)]


def regrouped(random: Random, x: Node, graph: Graph) -> list[Table]:
    """Axes that are joined, split and swapped, of a value that may be padded or in a concat as well."""
    shape, layers = list(x.shape[1:]), []
    for _ in range(random.randint(1, 3) if shape else 0):
        axis = random.randrange(len(shape))
        factor = random.choice([n for n in (1, 2, 3, 4) if shape[axis] % n == 0])
        if random.random() < 0.5:
            shape[axis : axis + 2] = [prod(shape[axis : axis + 2])]
        else:
            shape[axis : axis + 1] = random.sample([factor, shape[axis] // factor], 2)
        layers.append({"op": "reshape", "shape": list(shape)})
        if random.random() < 0.5:
            dims = random.sample(range(len(shape)), len(shape))
            shape = [shape[dim] for dim in dims]
            layers.append({"op": "transpose", "dims": [0, *(dim + 1 for dim in dims)]})
    name, axis = f"regrouped{len(graph.nodes)}", random.randint(1, max(len(shape), 1))
    layers.append({"op": "identity", "name": name})
    layers[:0] = [{"op": "sigmoid"}] * random.randint(0, 1)
    sides = [{"op": "tanh", "name": f"{name}a"}, {"op": "concat", "from": [name, f"{name}a"], "axis": axis}]
    back = [
        {"op": "tanh"},
        {"op": "reshape", "name": f"{name}b", "shape": list(x.shape[1:])},
        {"op": "concat", "from": [x.name, f"{name}b"]},
    ]
    return layers + random.choice([[], sides, back])


MAKERS = [growing, rejoined, permuted, regrouped]
