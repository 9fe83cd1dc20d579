"""ONNX's ops that come to a few others, though ONNX gives no definition of them."""

import numpy as np

from convgen.errors import SpecError
from convgen.frontends.importing import einsum, windows
from convgen.frontends.importing.elementwise import formula
from convgen.frontends.importing.values import Value
from convgen.frontends.onnx.node import Node, converts
from convgen.frontends.onnx.windows import AUTO_PADS, POOL_ATTRIBUTES, ceil_mode_of, padded_for, window_of
from convgen.ir.shapes import is_open
from convgen.ir.window import Window


@converts("Trilu", "upper")
def _triangle(node: Node) -> Value:
    writer, (rows, columns) = node.writer, map(node.writer.symbols.unbatched, node.x.shape[-2:])
    row, column = (
        writer.counting(0, n) if is_open(n) else np.arange(n, dtype=np.int32) for n in (rows, columns)
    )
    kept = f"{{column}} - {{row}} {'>=' if node.get('upper') else '<='} {int(node.number('k') or 0)}"
    return formula(writer, f"where({kept}, {{x}}, 0)", x=node.x, row=row.reshape((-1, 1)), column=column)


@converts("Einsum", "equation")
def _einsum(node: Node) -> Value:
    return einsum.einsum(node.writer, node.get("equation"), node.values)


@converts("LpPool", f"{POOL_ATTRIBUTES} p", auto_pad=AUTO_PADS)
def _lp_pool(node: Node) -> Value:
    writer, p, window = node.writer, node.get("p"), window_of(node, node.get("kernel_shape"))
    if p < 1:
        raise SpecError("p must be at least 1")
    with writer.giving(writer.wide, pinned=True):
        powers = formula(writer, f"abs({{x}}) ** {p}", x=node.x)
        whole = padded_for(window, ceil_mode_of(node), node.x.shape)
        mean = windows.avg_pool(writer, powers, whole, ceil_mode_of(node), count_include_pad=True)
    return formula(writer, f"({{x}} * {window.taps}) ** {1 / p}", x=mean)


@converts("LRN", "alpha beta bias size")
def _local_response_norm(node: Node) -> Value:
    writer, x, size = node.writer, node.x, node.get("size")
    window = Window((size, 1), (1, 1), (1, 1), (((size - 1) // 2, size // 2), (0, 0)))
    with writer.giving(writer.wide, pinned=True):
        squares = formula(writer, "{x} * {x}", x=x).reshape((x.shape[0], 1, x.shape[1], -1))
        mean = windows.avg_pool(writer, squares, window, False, count_include_pad=True).reshape(x.shape)
    numbers = {name: node.get(name) for name in ("alpha", "beta", "bias")}
    return formula(writer, "{x} / ({bias} + {alpha} * {mean}) ** {beta}", x=x, mean=mean, **numbers)
