"""ATen's reductions."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from convgen.frontends.importing import norms, rearranging
from convgen.frontends.importing.elementwise import formula, function
from convgen.frontends.importing.extents import broadcast
from convgen.frontends.importing.values import Value
from convgen.frontends.torch.call import Call, converts
from convgen.ir.dtypes import DType

Dims = Sequence[int] | int | None


def _axes(x: Value, dims: Dims) -> Sequence[int]:
    """None, and no dims at all, mean every axis."""
    listed = [dims] if isinstance(dims, int) else dims
    return listed if listed and x.ndim else range(x.ndim)


def _summand(call: Call, x: Value) -> Value:
    """A `dtype` of integers applies to the cells, before they are summed."""
    is_cut = call.writer.dtype.is_integer and not call.writer.type_of(x).is_integer
    return call.writer.cast(x) if is_cut else x


@converts("softmax.int log_softmax.int _softmax _log_softmax cumsum")
def _along(call: Call, x: Value, dim: int, dtype: Any) -> Value:
    return norms.along(call.writer, call.op.lstrip("_"), _summand(call, x), dim)


@converts("_safe_softmax")
def _safe_softmax(call: Call, x: Value, dim: int, dtype: Any) -> Value:
    """A row of nothing but minus infinity gives zeros."""
    writer = call.writer
    with writer.giving(DType.BOOL):
        masked = norms.reduced(writer, "all", function(writer, "==", x, -np.inf), _axes(x, dim), True)
    return function(writer, "where", masked, 0, norms.along(writer, "softmax", x, dim))


@converts("argmax argmin")
def _arg_extreme(call: Call, x: Value, dim: int | None, keepdim: bool) -> Value:
    cells = x.reshape((-1,)) if dim is None else x
    return norms.index_of(call.writer, call.op, cells, dim or 0, keepdim).reshape(call.shape)


@converts("mean.dim sum.dim_IntList prod.dim_int amax amin logsumexp")
def _reduce(call: Call, x: Value, dims: Dims, keepdim: bool, dtype: Any = None) -> Value:
    if call.op == "mean":
        return norms.mean(call.writer, x, _axes(x, dims), keepdim)
    return norms.reduced(call.writer, call.op.removeprefix("a"), _summand(call, x), _axes(x, dims), keepdim)


@converts("mean sum prod max min")
def _reduce_all(call: Call, x: Value, dtype: Any = None) -> Value:
    return _reduce(call, x, None, False)


@converts("max.dim min.dim")
def _extreme(call: Call, x: Value, dim: int, keepdim: bool) -> Sequence[Value]:
    return [_reduce(call, x, dim, keepdim), norms.index_of(call.writer, f"arg{call.op}", x, dim, keepdim)]


@converts("any any.dim any.dims all all.dim all.dims")
def _truth(call: Call, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    return norms.reduced(call.writer, call.op, x, [] if dims == [] else _axes(x, dims), keepdim)


@converts("var.correction std.correction var_mean.correction std_mean.correction")
@converts("var.dim std.dim var_mean.dim std_mean.dim")
def _variance(
    call: Call, x: Value, dims: Dims, correction: float | None, keepdim: bool
) -> Value | Sequence[Value]:
    """`unbiased` is a correction of 1 or 0."""
    axes, lost = _axes(x, dims), 1.0 if correction is None else float(correction)
    spread = norms.reduced(call.writer, call.op[:3], x, axes, keepdim, correction=lost)
    return [spread, norms.mean(call.writer, x, axes, keepdim)] if call.op.endswith("mean") else spread


@converts("var std var_mean std_mean")
def _variance_of_all(call: Call, x: Value, unbiased: bool) -> Value | Sequence[Value]:
    return _variance(call, x, None, unbiased, False)


@converts("linalg_vector_norm norm.ScalarOpt_dim")
def _vector_norm(
    call: Call, x: Value, order: float | None, dims: Dims, keepdim: bool, dtype: Any = None
) -> Value:
    return norms.vector_norm(call.writer, x, 2 if order is None else order, _axes(x, dims), keepdim)


@converts("cosine_similarity")
def _cosine_similarity(call: Call, x: Value, y: Value, dim: int, eps: float) -> Value:
    """PyTorch's definition holds only for fixed sizes."""
    writer, shape = call.writer, broadcast(x.shape, y.shape)
    x, y = (rearranging.expand(writer, each, shape) for each in (x, y))
    m, n = (norms.vector_norm(writer, each, 2, [dim], keepdim=True) for each in (x, y))
    text = "{x} / maximum({m}, {eps}) * ({y} / maximum({n}, {eps}))"
    return norms.reduced(writer, "sum", formula(writer, text, x=x, y=y, m=m, n=n, eps=eps), [dim], False)


@converts("rms_norm", symbolic=True)
def _rms_norm(call: Call, x: Value, shape: Sequence[int], w: Value | None, eps: float | None) -> Value:
    """PyTorch computes it in float32, and by default takes that type's epsilon."""
    return norms.rms_norm(
        call.writer, x, -len(shape), w, float(np.finfo(np.float32).eps) if eps is None else eps
    )
