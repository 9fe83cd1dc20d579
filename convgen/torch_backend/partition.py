"""Putting a segment in the place of each run of ops that convgen takes."""

import operator
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch

from convgen.errors import SpecError
from convgen.frontends.importing.symbols import Symbols
from convgen.frontends.importing.writer import SpecWriter
from convgen.frontends.torch.importer import (
    DTYPES,
    ROUNDS,
    AtenImporter,
    constant_nodes,
    is_static,
    op_name,
    results_of,
    type_of,
)
from convgen.ir.dtypes import DType
from convgen.torch_backend.placements import record
from convgen.torch_backend.precision import Rounding
from convgen.torch_backend.segment import Options, Segment


def partition(module: Any, weights: Sequence[Any], options: Options, rounds: Rounding) -> None:
    """Rewrites a traced module in place. `weights` are some of its placeholders."""
    nodes = list(module.graph.nodes)
    for node in nodes:
        # A kernel of PyTorch's may give other strides than its trace did, which a view would refuse.
        if node.target is torch.ops.aten.view.default:
            node.target = torch.ops.aten.reshape.default
    constants = constant_nodes(nodes, weights)
    calls = [node for node in nodes if node.op == "call_function" and node not in constants]
    reasons = {
        node: _reason_to_stay(node, constants) for node in calls if node.target is not operator.getitem
    }
    staying = defaultdict(list)
    for node, reason in reasons.items():
        if reason and not _is_view(node):
            staying[reason].append(op_name(node))
    for reason, ops in staying.items():
        record(ops, reason)

    def device(node: Any) -> object:
        """Equal for ops that can share a net, and None for an op that stays."""
        if reasons.get(_maker(node), True):
            return None
        return _computed_inputs(_maker(node), constants)[0].meta["val"].device

    runs = [list(run) for key, run in groupby(calls, device) if key]
    # From the last, so that the nodes that a run reads are still the ones that were traced.
    for number, run in reversed(list(enumerate(runs))):
        for node in run:
            node.meta[ROUNDS] = rounds.of(node)
        _replace(module, f"segment{number}", run, constants, options)
    module.graph.eliminate_dead_code()
    module.recompile()


def is_one_net(module: Any) -> bool:
    """Whether a partitioned module does nothing else, views aside."""
    calls = (node for node in module.graph.nodes if node.op.startswith("call"))
    return sum(node.target is not operator.getitem and not _is_view(node) for node in calls) <= 1


def _reason_to_stay(node: Any, constants: set[Any]) -> str:
    """Found by writing the op alone as a spec."""
    inputs = [source.meta.get("val") for source in _computed_inputs(node, constants)]
    outputs = [result for result in results_of(node) if torch.is_tensor(result) and result.numel()]
    if not inputs or not all(is_static(value) for value in (*inputs, *outputs)):
        return "this op is not supported"
    if not all(value.numel() for value in inputs):
        return "one of its inputs is empty"
    if len({value.device for value in (*inputs, *outputs)}) > 1 or inputs[0].device.type not in (
        "cpu",
        "cuda",
    ):
        return "its tensors must all be on the CPU or on one CUDA device"
    importer = AtenImporter(SpecWriter(Symbols()))
    try:
        for source in node.all_input_nodes:
            if is_static(value := source.meta.get("val")):
                known = np.broadcast_to(DTYPES.get(value.dtype, DType.FLOAT32).store(1), value.shape)
                importer.values[source] = (
                    known
                    if source in constants
                    else importer.writer.input(source.name, known.shape, type_of(value))
                )
        for part in (node, *(user for user in node.users if user.target is operator.getitem)):
            importer.convert(part)
    except SpecError as error:
        return str(error)
    return ""


def _replace(module: Any, name: str, run: list[Any], constants: set[Any], options: Options) -> None:
    # A view that is read outside the run is made there, so it shares memory as PyTorch promises.
    members, escaping = set(run), set()
    for node in reversed(run):
        if any(user not in members or (user in escaping and _is_view(user)) for user in node.users):
            escaping.add(node)
    outputs = [node for node in run if node in escaping and not _is_view(node)]
    if not outputs:
        return

    needed = set(outputs)
    inputs: list[Any] = []
    for node in reversed(module.graph.nodes):
        if node in needed and (node in members or (node in constants and node.op != "placeholder")):
            needed.update(node.all_input_nodes)
        elif node in needed:
            inputs.insert(0, node)
    graph = torch.fx.Graph()
    copies = {node: graph.placeholder(node.name) for node in inputs}
    for node, copy in copies.items():
        copy.meta["val"] = node.meta.get("val")
    for node in module.graph.nodes:
        if node in needed and node not in copies:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[node] for node in outputs])
    is_weight = [node in constants for node in inputs]
    module.add_module(name, Segment(torch.fx.GraphModule({}, graph), is_weight, options))

    with module.graph.inserting_before(run[0]):
        results = module.graph.call_module(name, tuple(inputs))
        for position, node in enumerate(outputs):
            node.replace_all_uses_with(module.graph.call_function(operator.getitem, (results, position)))


def owner_of(node: Any) -> Any:
    """The node whose memory this one's result has."""
    return owner_of(_maker(node).args[0]) if _is_view(node) else node


def _computed_inputs(node: Any, constants: set[Any]) -> list[Any]:
    return [source for source in node.all_input_nodes if source not in constants]


def _maker(node: Any) -> Any:
    """The op itself, for a node that picks one of its results."""
    return _maker(node.args[0]) if node.target is operator.getitem else node


def _is_view(node: Any) -> bool:
    return getattr(_maker(node).target, "is_view", False)
