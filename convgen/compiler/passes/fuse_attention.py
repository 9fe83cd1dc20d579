"""Join a product, its softmax and the product that reads that into attention, which stores no scores.

Whatever has fused into the first product, such as a scale, masks and biases, is applied to the scores.
After the softmax, shares may be set to zero.
"""

from dataclasses import dataclass, replace
from math import inf, prod

from convgen.compiler.passes.zeroed_shares import Zeroing, zeroing_of
from convgen.ir.dtypes import DType
from convgen.ir.expr import Call, Expr, Number, Operand, X, call
from convgen.ir.graph import Graph, Node, fresh_name
from convgen.ir.matmul import Attention, Matmul
from convgen.ir.op import Constant, Elementwise, Op
from convgen.ir.open_extents import typical
from convgen.ir.reductions import AllTrue, Softmax
from convgen.ir.views import Transpose
from convgen.ir.weight import Weight
from convgen.kernels.gemm.attention.tiling import WIDEST


@dataclass(frozen=True)
class _Chain:
    """What leads to attention's second product."""

    scoring: Node  # its epilogue is all that happens to the scores
    by_rows: bool  # else the softmax runs down the columns
    zeroing: Zeroing
    nodes: list[Node]  # that attention replaces, in their order


def fuse_attention(graph: Graph) -> Graph:
    nodes: dict[str, Node] = {}
    for node in graph:
        chains = (_chain(graph, nodes, node, side) for side in (0, 1) if isinstance(node.op, Matmul))
        if chain := next(filter(None, chains), None):
            node = _Fusion(graph, nodes).of(chain, node)
        nodes[node.name] = node
    return graph.with_nodes(nodes.values())


def _chain(graph: Graph, nodes: dict[str, Node], mixing: Node, side: int) -> _Chain | None:
    """None if that operand does not make it attention."""
    last = nodes[mixing.inputs[side]]
    turn = [last] if last.op == _turning(mixing) else []
    softmax, sharing = _as_one(graph, nodes, last.inputs[0] if turn else last.name, Softmax)
    if not isinstance(softmax.op, Softmax):
        return None
    scoring, scored = _as_one(graph, nodes, softmax.inputs[0], Matmul)
    if not (isinstance(scoring.op, Matmul) and isinstance(mixing.op, Matmul)):
        return None
    guard = _masked_rows(nodes, softmax)
    if not (zeroing := zeroing_of(softmax.epilogue, Operand(guard[-1].name) if guard else None)):
        return None

    replaced = {node.name: node for node in (*scored, *guard, *sharing, *turn)}
    readers = {reader for name in replaced for reader in graph.flow.successors(name)}
    operands = (*scoring.epilogue.leaves(Operand), *zeroing.gate.leaves(Operand))
    still_read = (*mixing.operands, mixing.inputs[1 - side], *(each.source for each in operands))
    dtype, key_axis = mixing.op.dtype, len(mixing.shape) - 1 - (side != bool(turn))
    multiplied = {nodes[name].dtype.numpy for name in (*scoring.inputs, *mixing.inputs)}
    heads = nodes[scoring.inputs[0]].shape[-1], mixing.shape[-1 - side]
    is_attention = (
        softmax.op == Softmax((key_axis,))
        and readers <= {*replaced, mixing.name}
        and replaced.keys().isdisjoint((*still_read, *graph.outputs.values()))
        and multiplied == {dtype.numpy}
        and (scoring.op.dtype is dtype or (scoring.op.dtype is DType.FLOAT32 and dtype.is_half))
        and max(typical(heads)) <= WIDEST
    )
    by_rows = key_axis == len(mixing.shape) - 1
    return _Chain(scoring, by_rows, zeroing, list(replaced.values())) if is_attention else None


def _as_one(graph: Graph, nodes: dict[str, Node], name: str, kind: type[Op]) -> tuple[Node, list[Node]]:
    """A node of that kind with an elementwise one as its epilogue, and the two. Else the node alone.

    They are still apart if, say, the second widens the stack.
    """
    node = nodes[name]
    if isinstance(node.op, Elementwise) and not node.dtype.saturates:
        for source in map(nodes.__getitem__, node.reads):
            has_its_matrices = (len(source.shape), source.shape[-2:]) == (len(node.shape), node.shape[-2:])
            is_alone = graph.uses[source.name] == node.reads.count(source.name)
            if (
                isinstance(source.op, kind)
                and has_its_matrices
                and is_alone
                and not _casts(nodes, source, node)
            ):
                by_name = Operand(node.inputs[0]).then(node.epilogue)
                epilogue = by_name.substitute({Operand(source.name): source.epilogue})
                return replace(source, epilogue=epilogue), [source, node]
    return node, [node]


def _casts(nodes: dict[str, Node], source: Node, reader: Node) -> bool:
    """Whether it rounds to a type of its own, which joining the two would undo."""
    return source.dtype.numpy not in (nodes[source.inputs[0]].dtype.numpy, reader.dtype.numpy)


def _masked_rows(nodes: dict[str, Node], softmax: Node) -> list[Node]:
    """Any two nodes that tell its epilogue where all of a row's scores are minus infinity."""
    assert isinstance(softmax.op, Softmax)
    for rows in map(nodes.__getitem__, softmax.operands):
        if isinstance(rows.op, AllTrue) and rows.op.axes == softmax.op.axes and not rows.epilogue:
            cells = nodes[rows.inputs[0]]
            is_test = isinstance(cells.op, Elementwise) and cells.epilogue == call("eq", X, -inf)
            if is_test and cells.inputs == softmax.inputs:
                return [cells, rows]
    return []


def _turning(node: Node) -> Transpose:
    *stack, rows, columns = range(len(node.shape))
    return Transpose((*stack, columns, rows))


class _Fusion:
    """Takes a chain out of `nodes`, and adds the views and constants that its attention reads."""

    def __init__(self, graph: Graph, nodes: dict[str, Node]) -> None:
        self.graph, self.nodes = graph, nodes

    def of(self, chain: _Chain, mixing: Node) -> Node:
        assert isinstance(mixing.op, Matmul)
        scoring, zeroing = chain.scoring, chain.zeroing
        scalings = {name: factor for name in scoring.inputs if (factor := self._factor_of(name))}
        left, right = (self.nodes[self.nodes[n].inputs[0] if n in scalings else n] for n in scoring.inputs)
        replaced = [*map(self.nodes.__getitem__, scalings), *chain.nodes]
        operands = dict.fromkeys([*scoring.epilogue.leaves(Operand), *zeroing.gate.leaves(Operand)])
        masks = [self._node_of(each.source, scoring) for each in operands]
        if chain.by_rows:
            queries, keys = left, self._turned(right)
        else:
            queries, keys, masks = self._turned(right), left, list(map(self._turned, masks))

        transposed = mixing.inputs[1] == replaced[-1].name
        values = self._turned(self.nodes[mixing.inputs[0]]) if transposed else self.nodes[mixing.inputs[1]]
        places: dict[Expr, Expr] = {each: Attention.at(place) for place, each in enumerate(operands, start=3)}
        scores = scoring.epilogue.substitute(places)
        if scalings:
            scores = call("mul", X, prod(scalings.values())).then(scores)
        for node in replaced:
            del self.nodes[node.name]
        return replace(
            mixing,
            op=Attention(
                mixing.op.dtype,
                scores,
                zeroed_rows="all" if zeroing.nans else "masked" if zeroing.masked_rows else "none",
                transposed=transposed,
                gate=zeroing.gate.substitute(places),
            ),
            inputs=tuple(node.name for node in (queries, keys, values, *masks)),
            layers=tuple(layer for node in (*replaced, mixing) for layer in node.layers),
        )

    def _factor_of(self, name: str) -> float | None:
        """If the node only shrinks queries or keys. On the scores, that needs no kernel."""
        match node := self.nodes[name]:
            case Node(op=Elementwise(), epilogue=Call("mul", (x, Number(factor)))) if (
                x == X and 2**-8 <= factor <= 1
            ):
                source = self.nodes[node.inputs[0]]
                if self.graph.uses[name] == 1 and (source.shape, source.dtype) == (node.shape, node.dtype):
                    return factor
        return None

    def _node_of(self, source: str | Weight, scoring: Node) -> Node:
        if isinstance(source, str):
            return self.nodes[source]
        batch = self.graph.batch if self.graph.follows_batch(scoring.name) else 1
        return self._add(
            f"{scoring.name}:mask", Constant(batch, source.reshape(*source.shape[1:])), DType.FLOAT32
        )

    def _turned(self, node: Node) -> Node:
        return self._add(f"{node.name}:turned", _turning(node), node.dtype, node)

    def _add(self, name: str, op: Op, dtype: DType, *inputs: Node) -> Node:
        name = fresh_name(name, self.nodes, self.graph.nodes)
        shape = op.output_shape(*(node.shape for node in inputs))
        self.nodes[name] = Node(name, op, tuple(node.name for node in inputs), shape, dtype)
        return self.nodes[name]
