"""Seeded random specs over every op, dtype, layout and kernel family. Each emulates quickly."""

from collections.abc import Callable
from math import inf, nan, prod
from random import Random
from typing import Any

from benchmarks import (
    random_chains,
    random_gradients,
    random_indices,
    random_patches,
    random_pools,
    random_resampling,
    random_statistics,
    random_sums,
    random_views,
    random_windows,
)
from convgen.errors import SpecError
from convgen.frontends.spec.activations import ACTIVATIONS
from convgen.frontends.spec.build import build_spec
from convgen.ir.dtypes import FLOATS, Array, DType
from convgen.ir.formulas import FUNCTIONS, parameters_of
from convgen.ir.graph import Graph, Node

Table = dict[str, Any]
# Given the layer before and the graph so far, the next few layers. They need not be valid: those are redrawn.
Maker = Callable[[Random, Node, Graph], list[Table]]

CHANNELS = [1, 2, 3, 4, 5, 7, 8, 8, 12, 16, 16, 24, 32, 32, 40, 48, 64, 64, 72, 96, 128, 136]
TYPES = [str(dtype) for dtype in (*FLOATS, *DType)]
INTEGERS = [str(dtype) for dtype in DType if dtype.is_integer]
MOST_ELEMENTS = 60_000
MOST_MULTIPLY_ADDS = 6_000_000


def random_spec(seed: int, steps: int | None = None, makers: list[Maker] | None = None) -> Table:
    random = Random(seed)
    rank = random.choice([1, 2, 2, 2, 3])
    sizes = [random.randint(1, {1: 150, 2: 20, 3: 7}[rank]) for _ in range(rank)]
    spec: Table = {
        "name": "soak",
        "input": [random.randint(1, 3), random.choice(CHANNELS), *sizes],
        "dtype": random.choice(["float16", "float16", "bfloat16", "tfloat32", "float32"]),
        "layout": random.choice(["channels_first", "channels_last", "channels_last"]),
        "layers": [],
    }
    # The types have their own generator, so a seed's layers do not depend on how they are drawn.
    types = Random(f"types {seed}") if makers is None and seed % 3 == 2 else None
    if types and types.random() < 0.6:
        spec["input_dtype"] = types.choice(TYPES)
    graph = build_spec({**spec, "layers": [{"op": "identity"}]}).graph
    graph, previous = graph.with_nodes(graph.inputs), graph["input"]
    remaining = steps or random.choice([1, 1, 2, 2, 3, 4])
    for _ in range(300):
        layers = random.choice(makers or ALL)(random, previous, graph)
        if layers and random.random() < 0.3 and layers[-1]["op"] not in ACTIVATIONS:
            layers[-1]["activation"] = random.choice(
                [*ACTIVATIONS, *({"expr": random_formula(random, ["x"])} for _ in range(6))]
            )
        if types:
            is_whole = previous.dtype.is_integer and types.random() < 0.4
            layers = _on_integers(types, previous) if is_whole else _retyped(types, layers)
            layers = _on_doubles(types, previous) if types.random() < 0.15 else layers
        try:
            grown = build_spec({**spec, "layers": spec["layers"] + layers}).graph
        except SpecError:
            continue
        if layers and _is_small(grown):
            spec["layers"] += layers
            graph, previous = grown, grown[next(iter(grown.outputs))]
            if (remaining := remaining - 1) == 0:
                break
    spec["layers"] = spec["layers"] or [{"op": "relu"}]
    if len(named := _named(graph)) > 2 and random.random() < 0.3:
        spec["outputs"] = list(dict.fromkeys([previous.name, random.choice(named).name]))
    if seed % 25 == 0 and "outputs" not in spec and _can_multiply(previous):
        spec["layers"] += [
            {"op": "transpose", "name": "turned", "dim0": -1, "dim1": -2},
            {"op": "matmul", "from": [previous.name, "turned"]},
        ]
    return spec


def add_specials(random: Random, x: Array) -> None:
    """Puts NaNs and infinities into an input: a few lone cells, or a stretch of them."""
    if x.dtype.kind != "f":
        return
    kinds = random.choice([[nan], [inf], [inf, -inf], [nan, inf, -inf]])
    for _ in range(random.choice([1, 2, 5])):
        start = random.choice([0, x.size - 1, *random.choices(range(x.size), k=4)])
        x.flat[start : start + random.choice([1, 1, 1, 1, 7, x.size // 3 + 1])] = random.choice(kinds)


def _retyped(random: Random, layers: list[Table]) -> list[Table]:
    layers = [layer | {"dtype": random.choice(TYPES)} if random.random() < 0.4 else layer for layer in layers]
    return layers + [{"op": "cast", "dtype": random.choice(TYPES)}] * random.choice([0, 0, 0, 1, 1, 2])


def _on_integers(random: Random, x: Node) -> list[Table]:
    expr = random.choice(
        [
            "3 * x - y",
            "x / y",
            "where(x > y, abs(x), -y)",
            "clip(x, -3, 200) * sign(y)",
            "(x - y) / 3 + (x == 2)",
        ]
    )
    first = {"op": "cast", "name": f"{x.name} whole", "from": x.name, "dtype": random.choice(INTEGERS)}
    keys = {
        "expr": expr,
        "dtype": random.choice([*INTEGERS, "float16", "bfloat16"]),
        "wrap": random.random() < 0.3,
    }
    return [first, {"op": "elementwise", "from": {"x": first["name"], "y": x.name}, **keys}]


def _on_doubles(random: Random, x: Node) -> list[Table]:
    first = {"op": "cast", "name": f"{x.name} double", "from": x.name, "dtype": "float64"}
    axis = random.randrange(len(x.shape))
    between: list[Table] = [
        {"op": random.choice(["cumsum", "sum", "mean"]), "axis": axis, "dtype": "float64"},
        {"op": "elementwise", "expr": random_formula(random, ["x"]), "dtype": "float64"},
        {"op": "transpose", "dim0": axis, "dim1": -1},
        {"op": "concat", "from": [first["name"], x.name], "axis": axis},
    ]
    last = {"op": "elementwise", "expr": "(x + 1e8) - 1e8", "dtype": random.choice(TYPES)}
    return [first, random.choice(between), last]


def _can_multiply(x: Node) -> bool:
    """By its own transpose."""
    return len(x.shape) > 2 and prod(x.shape[:-1]) * x.shape[-2] <= MOST_ELEMENTS


def _is_small(graph: Graph) -> bool:
    work = sum(map(graph.multiply_adds, graph))
    weights = sum(weight.size for weight in graph.stored_weights.values())
    computed = [node for node in graph if node.inputs]
    return max(work, 10 * weights) <= MOST_MULTIPLY_ADDS and all(
        prod(n.shape) <= MOST_ELEMENTS for n in computed
    )


def _named(graph: Graph) -> list[Node]:
    return [node for node in graph if ":" not in node.name]


def _each_axis(random: Random, x: Node, choices: list[int]) -> list[int]:
    if random.random() < 0.6:
        return [random.choice(choices)]
    return [random.choice(choices) for _ in x.shape[2:]]


def _padding(random: Random, x: Node) -> object:
    pairs = [[random.randint(0, 3), random.randint(0, 3)] for _ in x.shape[2:]]
    return random.choice([0, 1, "same", "same", "causal", pairs])


def _channels(x: Node) -> int:
    return x.shape[1] if len(x.shape) > 1 else 1


def _axis(random: Random, x: Node) -> int:
    return random.randint(1, max(len(x.shape) - 1, 1))


def conv(random: Random, x: Node, graph: Graph) -> list[Table]:
    layer = {
        "op": "conv",
        "out_channels": random.choice(CHANNELS),
        "kernel_size": _each_axis(random, x, [1, 1, 2, 3, 3, 3, 4, 5, 7]),
        "stride": _each_axis(random, x, [1, 1, 1, 2, 2, 3, 4]),
        "dilation": _each_axis(random, x, [1, 1, 1, 1, 2, 3]),
        "padding": _padding(random, x),
        "padding_mode": random.choice(["zeros"] * 9 + ["reflect", "replicate", "circular"]),
        "groups": random.choice([1, 1, 1, 1, 1, 2, 4]),
        "bias": random.random() < 0.8,
        "algorithm": random.choice(["auto"] * 10 + ["direct", "im2col"]),
    }
    return [layer] + [{"op": "batch_norm"}] * (random.random() < 0.2)


def grouped(random: Random, x: Node, graph: Graph) -> list[Table]:
    """Depthwise too, and sometimes with the 1x1 that follows it."""
    width = random.choice([1, 1, 1, 1, 1, 2, 4, 8, 12, 16, 24])
    layer = {
        "op": "conv",
        "out_channels": _channels(x),
        "groups": _channels(x) // width,
        "kernel_size": _each_axis(random, x, [3, 3, 3, 4, 5, 7] + [9, 13] * (width == 1)),
        "stride": random.choice([1, 1, 2]),
        "padding": _padding(random, x),
    }
    pointwise = {"op": "conv", "out_channels": random.choice(CHANNELS), "kernel_size": 1}
    return [layer | {"activation": "relu6"}, pointwise] if random.random() < 0.3 else [layer]


def transposed(random: Random, x: Node, graph: Graph) -> list[Table]:
    layer = random.choice([conv, conv, grouped])(random, x, graph)[0]
    layer.pop("padding_mode", None)
    extra = {"op": "conv_transpose", "output_padding": random.choice([0, 0, 1])}
    return [layer | extra] + [{"op": "batch_norm"}] * (random.random() < 0.2)


def residual(random: Random, x: Node, graph: Graph) -> list[Table]:
    name = f"branch{len(graph.nodes)}"
    layer = random.choice([conv, grouped])(random, x, graph)[0]
    same = {"name": name, "out_channels": _channels(x), "stride": 1, "padding": "same"}
    return [layer | same, {"op": "add", "from": random.sample([name, x.name], 2)}]


def pool(random: Random, x: Node, graph: Graph) -> list[Table]:
    name = f"pool{len(graph.nodes)}"
    layer = {
        "name": name,
        "kernel_size": _each_axis(random, x, [2, 2, 3, 3, 5]),
        "stride": _each_axis(random, x, [1, 2, 2, 3]),
        "padding": random.choice([0, 1, "same"]),
        "ceil_mode": random.random() < 0.3,
    }
    return random.choice(
        [
            [layer | {"op": "max_pool", "dilation": random.choice([1, 1, 2])}],
            [layer | {"op": "avg_pool", "count_include_pad": random.random() < 0.5}],
            [layer | {"op": "max_pool"}, {"op": "tanh"}, {"op": "max_unpool", "indices": name}],
            [{"op": "global_avg_pool"}],
            [
                {"op": "global_avg_pool", "name": name, "activation": "sigmoid"},
                {"op": "mul", "from": [x.name, name]},
            ],
        ]
    )


def resample(random: Random, x: Node, graph: Graph) -> list[Table]:
    how = random.choice(
        [{"scale_factor": random.choice([2, 3, 1.5, 0.7])}, {"size": _each_axis(random, x, [1, 5, 12])}]
    )
    pairs = [[random.randint(0, 2), random.randint(0, 2)] for _ in x.shape[2:]]
    follower = {"op": "conv", "out_channels": random.choice(CHANNELS), "kernel_size": 3, "padding": 1}
    return random.choice(
        [
            [{"op": "upsample", "mode": "nearest", **how}],
            [{"op": "upsample", "mode": "nearest", "scale_factor": 2}, follower],
            [{"op": "upsample", "mode": "linear", "align_corners": random.random() < 0.5, **how}],
            [
                {
                    "op": "pad",
                    "padding": pairs,
                    "mode": random.choice(["constant", "reflect", "replicate", "circular"]),
                }
            ],
            [{"op": "pixel_shuffle", "upscale_factor": 2}],
        ]
    )


def reduce(random: Random, x: Node, graph: Graph) -> list[Table]:
    axis = _axis(random, x)
    layers: list[Table] = [
        {"op": "softmax", "axis": axis},
        {"op": "argmax", "axis": axis},
        {"op": "mean", "axis": sorted({axis, _axis(random, x)}), "keepdim": random.random() < 0.5},
        {"op": "layer_norm", "normalized_shape": list(x.shape[axis:])},
        {"op": "layer_norm", "axis": 1},
        {"op": "group_norm", "num_groups": random.choice([1, 2, 4, 8])},
        {"op": "instance_norm"},
    ]
    return [random.choice(layers)]


def arithmetic(random: Random, x: Node, graph: Graph) -> list[Table]:
    name, other = f"constant{len(graph.nodes)}", random.choice(_named(graph)).name
    constant = {"op": "constant", "name": name, "shape": [random.choice([1, size]) for size in x.shape[1:]]}
    return random.choice(
        [
            [{"op": random.choice(["add", "sub", "mul"]), "from": random.sample([x.name, other], 2)}],
            [
                constant,
                {"op": random.choice(["add", "sub", "mul"]), "from": random.sample([x.name, name], 2)},
            ],
            [constant, {"op": "div", "from": [x.name, name]}],
            [{"op": "div", "from": random.sample([x.name, other], 2)}],
            [{"op": random.choice(list(ACTIVATIONS))}],
            [{"op": "prelu", "num_parameters": random.choice([1, _channels(x)])}],
            [{"op": "batch_norm"}],
        ]
    )


def formula(random: Random, x: Node, graph: Graph) -> list[Table]:
    """Of the layer before, an earlier one and a constant. It may feed a mean, or meet its source again."""
    name, other = f"formula{len(graph.nodes)}", random.choice(_named(graph)).name
    variables = {"x": x.name, "a": random.choice([other, x.name]), "b": f"{name}b"}
    shape = [random.choice([1, size]) for size in x.shape[1:]]
    followers: list[list[Table]] = [
        [],
        [{"op": "mean", "axis": _axis(random, x), "keepdim": True}],
        [{"op": random.choice(["mul", "sub"]), "from": [x.name, name]}],
    ]
    return [
        {"op": "constant", "name": variables["b"], "shape": shape},
        {"op": "elementwise", "name": name, "from": variables, "expr": random_formula(random, [*variables])},
        *random.choice(followers),
    ]


def random_formula(random: Random, variables: list[str]) -> str:
    """Each part may read any earlier one, so that some are shared."""
    parts = variables * 2
    for _ in range(random.randint(1, 5)):
        number = random.choice(["0", "1", "2", "3", "-1", "0.5", "0.1", "-2.5", "100"])
        a, b = random.sample([parts[-1], random.choice([*parts, number, number])], 2)
        c, test = random.choice([*parts, number]), random.choice(["<", "<=", ">", ">=", "==", "!="])
        function = random.choice(FUNCTIONS)
        arguments = [parts[-1], b, c][: len(parameters_of(function))]
        forms = [
            *(f"({a} {operator} {b})" for operator in "+-*/"),
            f"({a} ** {random.choice([b, number, number])})",
            f"where(({a} {test} {b}) {random.choice('&|')} ~({c} < -{a}), {c}, {b})",
            f"({a} {test} {b})",
            *[f"{function}({', '.join(arguments)})"] * 6,
        ]
        parts.append(random.choice(forms))
    return parts[-1]


def rearrange(random: Random, x: Node, graph: Graph) -> list[Table]:
    axis, others = (
        _axis(random, x),
        [node.name for node in random.choices(_named(graph), k=random.randint(1, 2))],
    )
    return random.choice(
        [
            [{"op": "concat", "from": [*others, x.name]}],
            [{"op": "concat", "from": [x.name, *others], "axis": axis}],
            [
                {
                    "op": "slice",
                    "axis": axis,
                    "start": random.choice([0, 1, 8, -2]),
                    "step": random.choice([1, 1, 2, -1]),
                }
            ],
            [{"op": "split", "axis": axis, "split_size_or_sections": random.choice([3, 8, 16])}],
            [{"op": "transpose", "dim0": axis, "dim1": _axis(random, x)}],
            [{"op": "reshape", "shape": [random.choice([2, 3, 8]), -1]}],
            [{"op": "flatten"}, {"op": "linear", "out_features": random.choice(CHANNELS)}],
            [{"op": "linear", "out_features": random.choice(CHANNELS)}],
        ]
    )


def detect(random: Random, x: Node, graph: Graph) -> list[Table]:
    boxes = random.randint(1, 2)
    decode = {"op": "yolo_decode", "boxes_per_cell": boxes, "classes": _channels(x) - 5 * boxes}
    suppress = {"op": "nms", "score_threshold": 0.1, "iou_threshold": 0.3, "max_boxes": random.randint(1, 30)}
    return [decode, suppress] if random.random() < 0.5 else []


ALL: list[Maker] = [conv] * 5 + [grouped] * 4 + [transposed, residual] * 2
ALL += [pool, resample, reduce, arithmetic, formula, rearrange] * 2 + [detect]
ALL += random_chains.MAKERS
ALL += random_statistics.MAKERS
ALL += random_views.MAKERS
ALL += random_sums.MAKERS
ALL += random_pools.MAKERS
ALL += random_resampling.MAKERS
ALL += [random_patches.patched] * 2
ALL += random_indices.MAKERS
ALL += random_windows.MAKERS
ALL += random_gradients.MAKERS
