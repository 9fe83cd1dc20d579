"""Under dynamic shapes, Dynamo passes even a norm's `eps` as a tensor, which the graph reads with `item`."""

import threading
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import torch

Run = Callable[..., Any]
Compile = Callable[[Any, Sequence[Any]], Run]  # takes a GraphModule, and examples of its arguments


def with_first_floats(module: Any, examples: Sequence[Any], compile: Compile) -> Run:
    """The first call's floats become constants. A call with others gets the graph as it came."""
    nodes = module.graph.find_nodes(op="placeholder")
    is_float, general = list(map(_is_float, nodes, examples)), compile(module, examples)
    if not any(is_float):
        return general
    is_kept = [not marked for marked in is_float]
    first: dict[str, Run] = {}
    lock = threading.Lock()

    def run(*arguments: Any) -> Any:
        floats, kept = [x.item() for x in compress(arguments, is_float)], list(compress(arguments, is_kept))
        with lock:
            if not first:
                constants = dict(zip(compress(nodes, is_float), floats, strict=True))
                first[repr(floats)] = compile(_with_constants(module, constants), kept)
        return special(*kept) if (special := first.get(repr(floats))) else general(*arguments)

    return run


def _is_float(node: Any, example: Any) -> bool:
    is_number = (
        torch.is_tensor(example) and example.is_cpu and example.dtype is torch.float64 and not example.ndim
    )
    return is_number and all((user.op, user.target) == ("call_method", "item") for user in node.users)


def _with_constants(module: Any, constants: dict[Any, float]) -> Any:
    graph = torch.fx.Graph()
    copies = {user: value for node, value in constants.items() for user in (node, *node.users)}
    graph.output(graph.graph_copy(module.graph, copies))
    return torch.fx.GraphModule(module, graph)
