"""ATen's arithmetic and activations."""

from typing import Any

import numpy as np
import torch

from convgen.errors import SpecError
from convgen.frontends.importing import elementwise
from convgen.frontends.importing.elementwise import activation, binary, clip, formula, function, scaled
from convgen.frontends.importing.values import Tensor, Value
from convgen.frontends.torch.call import TRAINING, Call, converts
from convgen.ir.dtypes import DType
from convgen.ir.formulas import parameters_of

_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_FORMULAS = {
    "sign": "({a} > 0) - ({a} < 0)",  # of a NaN, it is 0
    "signbit": "copysign(1, {a}) < 0",
    "exp2": "2 ** {a}",
    "fmax": "where(({a} < {b}) | isnan({a}), {b}, {a})",
    "fmin": "where(({a} > {b}) | isnan({a}), {b}, {a})",
}


def _overloads(ops: str, overloads: str) -> str:
    return " ".join(f"{op}.{overload}" for op in ops.split() for overload in overloads.split())


@converts("add.Tensor add.Scalar sub.Tensor sub.Scalar rsub.Tensor rsub.Scalar")
def _add(call: Call, left: Any, right: Any, alpha: float) -> Value:
    if call.op == "rsub":
        left, right = right, left
    right = right * alpha if isinstance(right, int | float) else scaled(call.writer, right, alpha)
    return binary(call.writer, call.op.removeprefix("r"), left, right)


@converts("mul.Tensor mul.Scalar div.Tensor div.Scalar")
def _multiply(call: Call, left: Value, right: Value | float) -> Value:
    return binary(call.writer, call.op, left, right)


@converts("neg")
def _neg(call: Call, x: Value) -> Value:
    return scaled(call.writer, x, -1)


@converts("div.Tensor_mode div.Scalar_mode floor_divide floor_divide.Scalar")
def _divide(call: Call, left: Value, right: Value | float, rounding: str | None = "floor") -> Value:
    if rounding == "floor":
        return function(call.writer, "//", left, right)
    if rounding is None or call.writer.dtype.is_integer:
        return binary(call.writer, "div", left, right)
    return formula(call.writer, "trunc({a} / {b})", a=left, b=right)


@converts("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar")
def _pow(call: Call, x: Value | float, exponent: Value | float) -> Value:
    return elementwise.power(call.writer, x, exponent)


@converts("square reciprocal")
def _fixed_power(call: Call, x: Value) -> Value:
    return elementwise.power(call.writer, x, 2 if call.op == "square" else -1)


@converts("relu relu6 sigmoid tanh silu hardswish hardsigmoid mish selu erf exp sqrt")
def _plain(call: Call, x: Value) -> Value:
    return activation(call.writer, call.op, x)


@converts("log_sigmoid")
def _log_sigmoid(call: Call, x: Value) -> Value:
    return activation(call.writer, "logsigmoid", x)


@converts("abs floor ceil round trunc rsqrt log log2 log10 log1p expm1 erfc isnan isinf isfinite")
@converts("sin cos tan asin acos atan sinh cosh asinh acosh atanh atan2 hypot minimum maximum")
@converts(_overloads("copysign", "Tensor Scalar"))
def _function(call: Call, *arguments: Value | float) -> Value:
    return function(call.writer, call.op, *arguments)


@converts(" ".join(_FORMULAS))
def _formula(call: Call, *arguments: Value) -> Value:
    return formula(call.writer, _FORMULAS[call.op], **dict(zip("ab", arguments, strict=False)))


@converts(_overloads("fmod remainder", "Tensor Scalar") + " remainder.Scalar_Tensor")
def _remainder(call: Call, left: Value | float, right: Value | float) -> Value:
    return function(call.writer, call.op, left, right)


@converts(_overloads(" ".join(_COMPARISONS), "Tensor Scalar"))
def _compare(call: Call, left: Value, right: Value | float) -> Value:
    """Both sides first take one type, so a float16 0.1 equals the number 0.1."""
    other = right if isinstance(right, int | float) else call.traced[-1]
    common = torch.result_type(call.traced[0], other)
    with call.writer.giving(DType(str(common).removeprefix("torch."))):
        sides = [_promoted(call, side, common) for side in (left, right)]
    return function(call.writer, _COMPARISONS[call.op], *sides)


def _promoted(call: Call, x: Value | float, common: Any) -> Value | float:
    if isinstance(x, int | float):
        number: float = (
            torch.tensor(x, dtype=torch.float64 if isinstance(x, float) else None).to(common).item()
        )
        return number
    return x if call.writer.dtype.holds(call.writer.type_of(x)) else call.writer.cast(x)


@converts("logical_and logical_or logical_xor logical_not")
def _logical(call: Call, *arguments: Value) -> Value:
    return elementwise.logical(call.writer, call.op.removeprefix("logical_"), *arguments)


@converts(_overloads("bitwise_and bitwise_or bitwise_xor", "Tensor Scalar Scalar_Tensor") + " bitwise_not")
@converts(_overloads("bitwise_left_shift bitwise_right_shift", "Tensor Tensor_Scalar Scalar_Tensor"))
def _bitwise(call: Call, *arguments: Value | float) -> Value:
    return elementwise.bitwise(call.writer, call.op.removeprefix("bitwise_"), *arguments)


@converts(_overloads("__lshift__ __rshift__", "Tensor Scalar"))
def _shift(call: Call, x: Value, count: Value | float) -> Value:
    return elementwise.bitwise(
        call.writer, "left_shift" if call.op == "__lshift__" else "right_shift", x, count
    )


@converts(_overloads("where", "self Scalar ScalarSelf ScalarOther"))
def _where(call: Call, condition: Value, a: Value | float, b: Value | float) -> Value:
    return function(call.writer, "where", condition, a, b)


@converts(_overloads("masked_fill", "Tensor Scalar"))
def _masked_fill(call: Call, x: Value, mask: Value, value: Value | float) -> Value:
    filling = value if isinstance(value, Tensor) else call.writer.cast(np.asarray(value))
    return function(call.writer, "where", mask, filling, x)


@converts("full_like")
def _full_like(call: Call, x: Value, value: float, *storage: Any) -> Value:
    return call.writer.repeated(call.writer.dtype.store(value), call.shape)


@converts("hardshrink softshrink celu threshold")
def _with_keys(call: Call, x: Value, *values: float) -> Value:
    return activation(call.writer, call.op, x, **dict(zip(parameters_of(call.op)[1:], values, strict=True)))


@converts("leaky_relu")
def _leaky_relu(call: Call, x: Value, negative_slope: float) -> Value:
    return activation(call.writer, "leaky_relu", x, negative_slope=negative_slope)


@converts("rrelu")
def _rrelu(call: Call, x: Value, lower: float, upper: float, training: bool, generator: Any) -> Value:
    if training:
        raise SpecError(TRAINING)
    return _leaky_relu(call, x, (lower + upper) / 2)


@converts("gelu")
def _gelu(call: Call, x: Value, approximate: str) -> Value:
    return activation(call.writer, "gelu", x, approximate=approximate)


@converts("elu")
def _elu(call: Call, x: Value, alpha: float, scale: float, input_scale: float) -> Value:
    if input_scale != 1:
        text = "{scale} * where({x} < 0, {alpha} * expm1({x} * {rate}), {x})"
        return formula(call.writer, text, x=x, scale=scale, alpha=alpha, rate=input_scale)
    return scaled(call.writer, activation(call.writer, "elu", x, alpha=alpha), scale)


@converts("softplus")
def _softplus(call: Call, x: Value, beta: float, threshold: float) -> Value:
    # From 20 up, the curve and the line that PyTorch puts in its place are the same in float32.
    if threshold < 20:
        text = "where({x} * {beta} > {threshold}, {x}, softplus({x} * {beta}) / {beta})"
        return formula(call.writer, text, x=x, beta=beta, threshold=threshold)
    return scaled(call.writer, activation(call.writer, "softplus", scaled(call.writer, x, beta)), 1 / beta)


@converts("clamp clip hardtanh clamp_min")
def _clamp(call: Call, x: Value, low: float | None, high: float | None = None) -> Value:
    return clip(call.writer, x, low, high)


@converts("clamp_max")
def _clamp_max(call: Call, x: Value, high: float) -> Value:
    return clip(call.writer, x, None, high)


@converts("clamp.Tensor clamp_min.Tensor clamp_max.Tensor")
def _clamp_by(call: Call, x: Value, *limits: Value | None) -> Value:
    return elementwise.clip_by(call.writer, x, *((None, *limits) if call.op == "clamp_max" else limits))


@converts("prelu")
def _prelu(call: Call, x: Value, slope: Value) -> Value:
    return elementwise.prelu(call.writer, x, slope.reshape((-1, *[1] * (x.ndim - 2))))


@converts("clone alias detach _to_copy type_as")
def _same(call: Call, x: Value, *storage: Any) -> Value:
    """The net chooses how its values are stored. The walk casts a result to the type that was traced."""
    return x
