"""Write each group norm as its moments and an elementwise node, which its two neighbours may take in.

Where neither gains by that, grouping joins the two again.
"""

from collections.abc import Iterator
from dataclasses import replace

from convgen.ir.dtypes import DType
from convgen.ir.expr import Expr, Operand, X, call
from convgen.ir.graph import Graph, Node, fresh_name
from convgen.ir.op import Elementwise
from convgen.ir.reductions import GroupNorm, Moments
from convgen.ir.views import Slice


def split_norms(graph: Graph) -> Graph:
    return graph.with_nodes(part for node in graph for part in _parts(graph, node))


def joined(moments: Node, applied: Node) -> Node:
    """The norm that these two were made from."""
    assert isinstance(moments.op, Moments)
    epilogue = _with_head(applied.epilogue, _scaled(applied.epilogue), moments.op.affine)
    return replace(applied, op=moments.op.norm, epilogue=epilogue)


def _parts(graph: Graph, node: Node) -> Iterator[Node]:
    if not isinstance(node.op, GroupNorm) or len(node.shape) < 3 or X not in node.epilogue.uses:
        yield node
        return
    op, channels = node.op.moments(node.epilogue), node.shape[1]
    name, scale, shift = (
        fresh_name(f"{node.name}:{part}", graph.nodes) for part in ("moments", "scale", "shift")
    )
    moments = Node(name, op, node.inputs, op.output_shape(node.shape), DType.FLOAT32, order=node.order)
    yield moments
    for half, start in ((scale, 0), (shift, channels)):
        view = Slice(1, start, start + channels)
        yield replace(moments, name=half, op=view, inputs=(name,), shape=view.output_shape(moments.shape))
    head = call("add", call("mul", X, Operand(scale)), Operand(shift))
    yield replace(node, op=Elementwise(node.shape), epilogue=_with_head(node.epilogue, op.affine, head))


def _scaled(epilogue: Expr) -> Expr:
    """The product and the sum with which it starts."""
    return epilogue.trunk[2]


def _with_head(epilogue: Expr, old: Expr, new: Expr) -> Expr:
    """`old` is on its trunk."""
    if not old:
        return new.then(epilogue)
    return epilogue.fold(
        lambda leaf: leaf, lambda part, parts: new if part is old else call(part.function, *parts)
    )
