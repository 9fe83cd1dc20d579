"""Whether a module can tell a view from a copy.

`reshape` and its like copy only where they must, and at a batch of 1 they often need not. A symbolic trace
makes one choice for all batches.
"""

import operator
from typing import Any

import torch

_MAY_COPY = ("contiguous", "flatten", "ravel", "reshape", "reshape_as")


def tells_view_from_copy(graph: Any) -> bool:
    """It can if it writes to such a result or to its source, and reads the other afterwards."""
    owners: dict[Any, Any] = {}  # for each node, the first one that surely has the same memory
    kin: dict[Any, set[Any]] = {}  # for each owner, all that may have it
    doubtful: set[Any] = set()
    for node in graph.nodes:
        sources = [owners[source] for source in node.all_input_nodes]
        if not doubtful.isdisjoint(sources):
            return True
        owners[node], kin[node] = node, {node}
        is_op = bool(sources) and isinstance(node.target, torch._ops.OpOverload)
        if is_op and _may_copy(node):
            kin[node] = kin[sources[0]]
            kin[node].add(node)
        elif is_op and node.target._schema.is_mutable:
            owners[node] = sources[0]
            doubtful |= kin[sources[0]] - {sources[0]}
        elif node.target is operator.getitem or (is_op and node.target.is_view):
            owners[node] = sources[0]
    return False


def _may_copy(node: Any) -> bool:
    name = node.target.overloadpacket.__name__
    return name in _MAY_COPY or (name == "to" and "memory_format" in node.kwargs)
