"""A graph that needs gradients, with the parts that need none cut out: a frozen backbone under a head.

The cuts are made in Dynamo's own graph, and nothing is reordered. So the rest runs exactly as it was written.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from operator import getitem
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

Run = Callable[..., Any]
Compile = Callable[[Any, Sequence[bool]], Run]  # takes a GraphModule, and which of its arguments are weights


def with_frozen_parts(module: Any, is_weight: Sequence[bool], compile: Compile) -> Run | None:
    """None if it has no such part. Dynamo guards which tensors need gradients, so this holds at each call."""
    graph = torch.fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    whole = torch.fx.GraphModule(module, graph)
    placeholders = graph.find_nodes(op="placeholder")
    weights = {node for node, marked in zip(placeholders, is_weight, strict=True) if marked}
    frozen = set(_frozen_nodes(graph))
    runs = [list(run) for is_frozen, run in groupby(graph.nodes, frozen.__contains__) if is_frozen]
    backbones = [run for run in runs if _is_worth_a_net(run, weights)]
    for number, run in enumerate(backbones):
        _cut_out(whole, f"frozen{number}", run, weights, compile)
    whole.recompile()
    return whole.forward if backbones else None


def _frozen_nodes(graph: Any) -> Iterator[Any]:
    """A node with no value, such as a switch of autocast or a write to a slice, stays where it is."""
    tracks = torch.is_grad_enabled()
    for node in graph.nodes:
        if node.target is torch._C._set_grad_enabled:
            (tracks,) = node.args
        elif node.op in ("call_function", "call_method") and _has_value(node):
            watched = [node, *node.all_input_nodes] if tracks else [node]
            needs_gradient = any(tensor.requires_grad for each in watched for tensor in _tensors(each))
            if not needs_gradient and all(map(_has_value, node.all_input_nodes)):
                yield node


def _is_worth_a_net(run: Sequence[Any], weights: set[Any]) -> bool:
    """Whether it applies a filter or a matrix to some data. Scaling an input, say, is left to PyTorch."""
    sources = {source for node in run for source in node.all_input_nodes}.difference(run)
    has_filter = any(tensor.ndim > 1 for source in sources & weights for tensor in _tensors(source))
    return has_filter and any(map(_tensors, sources - weights))


def _cut_out(whole: Any, name: str, run: list[Any], weights: set[Any], compile: Compile) -> None:
    members, part, graph = set(run), torch.fx.Graph(), whole.graph
    inputs = list(dict.fromkeys(each for node in run for each in node.all_input_nodes if each not in members))
    outputs = [node for node in run if not members.issuperset(node.users)]
    copies = {node: part.placeholder(node.name) for node in inputs}
    for node, copy in copies.items():
        copy.meta["example_value"] = node.meta["example_value"]
    for node in run:
        copies[node] = part.node_copy(node, copies.__getitem__)
    part.output(tuple(copies[node] for node in outputs))
    setattr(whole, name, compile(torch.fx.GraphModule({}, part), [node in weights for node in inputs]))

    with graph.inserting_before(run[0]):
        results = graph.create_node("call_module", name, tuple(inputs))
        for position, node in enumerate(outputs):
            node.replace_all_uses_with(graph.call_function(getitem, (results, position)), propagate_meta=True)
    for node in reversed(run):
        graph.erase_node(node)


def _has_value(node: Any) -> bool:
    leaves = tree_leaves(node.meta.get("example_value"))
    return all(isinstance(leaf, torch.Tensor | torch.SymInt | int) for leaf in leaves)


def _tensors(node: Any) -> list[Any]:
    return list(filter(torch.is_tensor, tree_leaves(node.meta.get("example_value"))))
