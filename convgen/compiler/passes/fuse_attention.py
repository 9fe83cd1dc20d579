"""Join a product, its softmax and the product that reads that into attention, which stores no scores.

Whatever has fused into the first product, such as a scale, masks and biases, is applied to the scores.
"""

from dataclasses import replace
from math import prod

from convgen.ir.dtypes import DType
from convgen.ir.expr import Call, Expr, Number, Operand, X, call
from convgen.ir.graph import Graph, Node, fresh_name
from convgen.ir.matmul import Attention, Matmul
from convgen.ir.op import Constant, Elementwise, Op
from convgen.ir.open_extents import typical
from convgen.ir.reductions import Softmax
from convgen.ir.views import Transpose
from convgen.ir.weight import Weight
from convgen.kernels.gemm.attention.tiling import WIDEST

# As PyTorch exports a mask to ONNX.
_WITHOUT_NANS = tuple(call("where", test, 0, X) for test in (call("isnan", X), call("ne", X, X)))


def fuse_attention(graph: Graph) -> Graph:
    nodes: dict[str, Node] = {}
    for node in graph:
        chains = (_chain(graph, nodes, node, side) for side in (0, 1) if isinstance(node.op, Matmul))
        if chain := next(filter(None, chains), None):
            node = _Fusion(graph, nodes).of(chain, node)
        nodes[node.name] = node
    return graph.with_nodes(nodes.values())


def _chain(graph: Graph, nodes: dict[str, Node], mixing: Node, side: int) -> list[Node]:
    """The first product, the softmax and a transpose if there is one. Empty if this is not attention."""
    chain = [nodes[mixing.inputs[side]]]
    is_turned = chain[0].op == _turning(mixing)
    for kind in (Transpose, Softmax) if is_turned else (Softmax,):
        if not isinstance(chain[0].op, kind) or chain[0].epilogue not in (X, *_WITHOUT_NANS):
            return []
        chain.insert(0, nodes[chain[0].inputs[0]])
    scoring, softmax = chain[:2]
    if not (isinstance(scoring.op, Matmul) and isinstance(mixing.op, Matmul)):
        return []

    dtype, key_axis = mixing.op.dtype, len(mixing.shape) - 1 - (side != is_turned)
    multiplied = {nodes[name].dtype.numpy for name in (*scoring.inputs, *mixing.inputs)}
    heads = nodes[scoring.inputs[0]].shape[-1], mixing.shape[-1 - side]
    is_attention = (
        softmax.op == Softmax((key_axis,))
        and all(graph.uses[node.name] == 1 for node in chain)
        and scoring.shape[:-2] == mixing.shape[:-2]
        and multiplied == {dtype.numpy}
        and (scoring.op.dtype is dtype or (scoring.op.dtype is DType.FLOAT32 and dtype.is_half))
    )
    return chain if is_attention and max(typical(heads)) <= WIDEST else []


def _turning(node: Node) -> Transpose:
    *stack, rows, columns = range(len(node.shape))
    return Transpose((*stack, columns, rows))


class _Fusion:
    """Takes a chain out of `nodes`, and adds the views and constants that its attention reads."""

    def __init__(self, graph: Graph, nodes: dict[str, Node]) -> None:
        self.graph, self.nodes = graph, nodes

    def of(self, chain: list[Node], mixing: Node) -> Node:
        assert isinstance(mixing.op, Matmul)
        scoring, softmax = chain[:2]
        scalings = {name: factor for name in scoring.inputs if (factor := self._factor_of(name))}
        left, right = (self.nodes[self.nodes[n].inputs[0] if n in scalings else n] for n in scoring.inputs)
        chain = [*map(self.nodes.__getitem__, scalings), *chain]
        operands = scoring.epilogue.leaves(Operand)
        masks = [self._node_of(each.source, scoring) for each in operands]
        if softmax.op == Softmax((len(softmax.shape) - 1,)):
            queries, keys = left, self._turned(right)
        else:
            queries, keys, masks = self._turned(right), left, list(map(self._turned, masks))

        transposed = mixing.inputs[1] == chain[-1].name
        values = self._turned(self.nodes[mixing.inputs[0]]) if transposed else self.nodes[mixing.inputs[1]]
        places: dict[Expr, Expr] = {each: Attention.at(place) for place, each in enumerate(operands, start=3)}
        scores = scoring.epilogue.substitute(places)
        if scalings:
            scores = call("mul", X, prod(scalings.values())).then(scores)
        for node in chain:
            del self.nodes[node.name]
        return replace(
            mixing,
            op=Attention(
                mixing.op.dtype,
                scores,
                zeroed_rows="all" if softmax.epilogue else "none",
                transposed=transposed,
            ),
            inputs=tuple(node.name for node in (queries, keys, values, *masks)),
            layers=tuple(layer for node in (*chain, mixing) for layer in node.layers),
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
