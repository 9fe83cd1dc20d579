"""ONNX's Attention. What this refuses is imported through the op's definition."""

from collections.abc import Sequence

import numpy as np

from convgen.errors import SpecError
from convgen.frontends.importing import products
from convgen.frontends.importing.elementwise import function
from convgen.frontends.importing.rearranging import concat, swap_axes
from convgen.frontends.importing.values import Value
from convgen.frontends.importing.writer import SpecWriter
from convgen.frontends.onnx.node import Node, converts
from convgen.ir.dtypes import DType


@converts(
    "Attention",
    "scale softcap is_causal q_num_heads kv_num_heads softmax_precision qk_matmul_output_mode",
    left_window_size=(-1,),
    right_window_size=(-1,),
)
def _attention(node: Node) -> Sequence[Value]:
    writer, (mask, past_k, past_v, lengths) = node.writer, [*node.inputs[3:], None, None, None, None][:4]
    if lengths is not None or node.output_count > 3:
        raise SpecError("nonpad_kv_seqlen and qk_matmul_output are not supported")
    q, k, v = (_in_heads(node, place, f"{role}_num_heads") for place, role in enumerate(("q", "kv", "kv")))
    past = 0 if past_k is None else past_k.shape[2]
    if past_k is not None and past_v is not None:
        k, v = concat(writer, [past_k, k], 2), concat(writer, [past_v, v], 2)
    if mask is not None:
        if mask.shape[-1:] != k.shape[2:3]:
            raise SpecError("a mask that is shorter than the keys is not supported")
        if (dtype := writer.type_of(mask)).is_integer and dtype is not DType.BOOL:
            mask = writer.cast(mask)
    causal = bool(node.get("is_causal"))
    if causal and past != 0:  # each query sees all of the past
        mask, causal = _hiding(writer, mask, np.tri(q.shape[2], k.shape[2], past, bool)), False
    y = products.attention(writer, q, k, v, mask, causal, node.get("scale"), node.get("softcap") or None)
    if node.x.ndim == 3:
        y = swap_axes(writer, y, 1, 2).reshape((*node.x.shape[:2], -1))
    return y, k, v


def _in_heads(node: Node, place: int, attribute: str) -> Value:
    x = node.value(place)
    if x.ndim != 3:
        return x
    if not (heads := node.get(attribute)):
        raise SpecError(f"{attribute} is missing")
    return swap_axes(node.writer, x.reshape((*x.shape[:2], heads, -1)), 1, 2)


def _hiding(writer: SpecWriter, mask: Value | None, seen: Value) -> Value:
    if mask is None:
        return seen
    with writer.giving(dtype := writer.type_of(mask)):
        hidden = False if dtype is DType.BOOL else -np.inf
        if isinstance(mask, np.ndarray):
            return np.where(np.asarray(seen), mask, dtype.store(hidden))
        return function(writer, "where", seen, mask, hidden)
