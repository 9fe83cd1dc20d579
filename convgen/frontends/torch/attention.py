"""PyTorch's attention, and the kernels behind it. Of those, only the first result is given."""

from collections.abc import Sequence
from typing import Any

from convgen.errors import SpecError
from convgen.frontends.importing import products
from convgen.frontends.importing.values import Value
from convgen.frontends.torch.call import TRAINING, Call, converts


@converts("scaled_dot_product_attention")
def _attention(
    call: Call,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    dropout: float,
    causal: bool,
    scale: float | None,
    *gqa: bool,
) -> Value:
    if dropout:
        raise SpecError(TRAINING)
    return products.attention(call.writer, q, k, v, mask, causal, scale)


@converts("_scaled_dot_product_flash_attention_for_cpu")
def _on_cpu(
    call: Call,
    q: Value,
    k: Value,
    v: Value,
    dropout: float,
    causal: bool,
    mask: Value | None,
    scale: float | None,
) -> Sequence[Value]:
    return [_attention(call, q, k, v, mask, dropout, causal, scale)]


@converts("_scaled_dot_product_flash_attention")
def _flash(
    call: Call, q: Value, k: Value, v: Value, dropout: float, causal: bool, debug: bool, scale: float | None
) -> Sequence[Value]:
    if causal and q.shape[-2] != k.shape[-2]:
        raise SpecError("is_causal is supported only with as many queries as keys")  # it aligns their ends
    return [_attention(call, q, k, v, None, dropout, causal, scale)]


@converts("_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention")
def _with_bias(
    call: Call,
    q: Value,
    k: Value,
    v: Value,
    bias: Value | None,
    logs: bool,
    dropout: float,
    causal: bool,
    *rest: Any,
) -> Sequence[Value]:
    return [_attention(call, q, k, v, bias, dropout, causal, rest[-1])]
