"""One name for each open extent, so that a kernel reads `INPUT_WIDTH` and not the sum that gives it."""

from typing import Any

from convgen.ir.graph import Graph
from convgen.ir.open_extents import with_extents
from convgen.ir.shapes import extent, is_open
from convgen.ir.size import Size
from convgen.kernels.core.task import Task

_AXES = {3: ["length"], 4: ["height", "width"], 5: ["depth", "height", "width"]}


def with_aliases(graph: Graph) -> Graph:
    """Strides are then plain products. This comes before placement, since a product cannot be taken apart."""
    if not graph.sizes:
        return graph
    in_shapes = {size for node in graph for size in node.shape if is_open(size)}
    aliases: dict[Size, Size] = {}

    def alias(size: Size) -> Size:
        if size not in aliases:
            # A rule keeps every tensor from being empty.
            aliases[size] = size.alias(f"size{len(aliases)}", 1 if size in in_shapes else size.least)
        return aliases[size]

    return graph.with_nodes(with_extents(node, alias) for node in graph)


def with_local_names(task: Task[Any]) -> Task[Any]:
    """Each alias is called after the first of the task's axes that has it."""
    tensors = {f"input{i + 1 if i else ''}": tensor for i, tensor in enumerate(task.inputs)}
    names: dict[str, str] = {}
    for role, tensor in {**tensors, "output": task.output}.items():
        rank = len(tensor.shape)
        axes = ["channels", *_AXES.get(rank, [f"axis{axis}" for axis in range(2, rank)])]
        for axis, size in zip(axes, tensor.shape[1:], strict=False):
            names.setdefault(str(size), f"{role}_{axis}".upper())
    others = [old for old in task.open_sizes if old not in names]
    names |= {old: f"SIZE_{number}" for number, old in enumerate(others, 1)}
    renamed = {old: size.alias(names[old]) for old, size in task.open_sizes.items()}
    return with_extents(task, lambda size: extent(size.given(**renamed)))
