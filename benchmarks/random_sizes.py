"""Names for the sizes of a random spec, arithmetic on them, and other sizes to run it at."""

from random import Random
from typing import Any

from convgen.errors import SpecError
from convgen.frontends.spec.build import Spec, build_spec
from convgen.ir.graph import Node

Table = dict[str, Any]
NAMES = ("depth", "height", "width")


def with_named_sizes(random: Random, spec: Table) -> Table:
    """As many of its spatial axes as it allows are named, and a last layer may work out a size."""
    for axis, name in zip(range(len(spec["input"]) - 1, 1, -1), reversed(NAMES), strict=False):
        size = spec["input"][axis]
        promises = {"typical": size, "multiple_of": random.choice([1, 1, 1, size & -size])}
        shape = [*spec["input"][:axis], name, *spec["input"][axis + 1 :]]
        if random.random() < 0.85:
            spec = (
                _if_valid({**spec, "input": shape, "sizes": {**spec.get("sizes", {}), name: promises}})
                or spec
            )
    if "sizes" in spec and "outputs" not in spec and random.random() < 0.3:
        graph = build_spec(spec).graph
        x, name = graph[next(iter(graph.outputs.values()))], random.choice(list(spec["sizes"]))
        last = _with_positions(random, x, name) if random.random() < 0.2 else [_sized_layer(random, x, name)]
        spec = _if_valid({**spec, "layers": [*spec["layers"], *last]}) or spec
    return spec


def random_values(random: Random, spec: Spec) -> dict[str, int]:
    """Often the least, and never so large that the emulator would be slow."""
    sizes = spec.graph.sizes
    draws = {
        n.name: [1, 2, n.typical + 1, *(random.randint(1, n.typical * 3 // 2 + 2) for _ in "abc")]
        for n in sizes
    }
    return sizes.nearest({name: random.choice(values) for name, values in draws.items()})


def _sized_layer(random: Random, x: Node, name: str) -> Table:
    length, last = f"({x.shape[-1]})", len(x.shape) - 1
    mode = random.choice(["nearest", "linear"])
    how = {"positions": random.choice(["exact", "pytorch", "onnxruntime"])} if mode == "nearest" else {}
    layers: list[Table] = [
        {"op": "pad", "pad": [0, f"-{length} % 4"], "mode": random.choice(["constant", "replicate"])},
        {"op": "pad", "pad": [f"({name} - {length}) // 2", f"ceil_div({name} - {length}, 2)"]},
        {"op": "slice", "axis": last, "start": f"{length} // 3", "stop": random.choice([name, -1])},
        {"op": "slice", "axis": last, "start": f"-ceil_div({name}, 2)", "step": random.choice([2, -1])},
        {"op": "reshape", "shape": [length, -1]},
        {"op": "upsample", "mode": mode, "size": name, **how},
        {"op": "upsample", "mode": "linear", "size": f"{name} + 2", "align_corners": True},
    ]
    return random.choice(layers)


def _with_positions(random: Random, x: Node, name: str) -> list[Table]:
    """Each cell gains its place along the last axis, counted from a number or from a size."""
    start, dtype = random.choice(["0", "-3", name, f"-{name} // 2"]), random.choice(["int32", "float32"])
    return [
        {"op": "arange", "start": start, "stop": f"{start} + ({x.shape[-1]})", "dtype": dtype},
        {"op": "reshape", "name": "places", "shape": [*[1] * (len(x.shape) - 2), -1]},
        {"op": "add", "from": [x.name, "places"]},
    ]


def _if_valid(spec: Table) -> Table | None:
    try:
        graph = build_spec(spec).graph
    except SpecError:
        return None
    return spec if graph.sizes else None
