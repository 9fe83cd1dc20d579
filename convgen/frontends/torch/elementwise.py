"""ATen's arithmetic and activations."""

from typing import Any

from convgen.errors import SpecError
from convgen.frontends.importing import elementwise
from convgen.frontends.importing.elementwise import activation, binary, clip, scaled
from convgen.frontends.importing.writer import Value
from convgen.frontends.torch.call import Call, converts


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


@converts("pow.Tensor_Scalar")
def _pow(call: Call, x: Value, exponent: float) -> Value:
    return elementwise.power(call.writer, x, exponent)


@converts("square reciprocal rsqrt")
def _fixed_power(call: Call, x: Value) -> Value:
    return elementwise.power(call.writer, x, {"square": 2, "reciprocal": -1, "rsqrt": -0.5}[call.op])


@converts("relu relu6 sigmoid tanh silu hardswish hardsigmoid mish erf exp sqrt")
def _plain(call: Call, x: Value) -> Value:
    return activation(call.writer, call.op, x)


@converts("abs")
def _abs(call: Call, x: Value) -> Value:
    return activation(call.writer, "elementwise", x, expr="abs(x)")


@converts("leaky_relu")
def _leaky_relu(call: Call, x: Value, negative_slope: float) -> Value:
    return activation(call.writer, "leaky_relu", x, negative_slope=negative_slope)


@converts("gelu")
def _gelu(call: Call, x: Value, approximate: str) -> Value:
    return activation(call.writer, "gelu", x, approximate=approximate)


@converts("elu")
def _elu(call: Call, x: Value, alpha: float, scale: float, input_scale: float) -> Value:
    if input_scale != 1:
        raise SpecError("input_scale is not supported")
    return scaled(call.writer, activation(call.writer, "elu", x, alpha=alpha), scale)


@converts("softplus")
def _softplus(call: Call, x: Value, beta: float, threshold: float) -> Value:
    # From 20 up, the curve and the line that PyTorch puts in its place are the same in float32.
    if threshold < 20:
        raise SpecError("a threshold below 20 is not supported")
    return scaled(call.writer, activation(call.writer, "softplus", scaled(call.writer, x, beta)), 1 / beta)


@converts("clamp clip hardtanh clamp_min")
def _clamp(call: Call, x: Value, low: float | None, high: float | None = None) -> Value:
    return clip(call.writer, x, low, high)


@converts("clamp_max")
def _clamp_max(call: Call, x: Value, high: float) -> Value:
    return clip(call.writer, x, None, high)


@converts("prelu")
def _prelu(call: Call, x: Value, slope: Value) -> Value:
    return elementwise.prelu(call.writer, x, slope.reshape((-1, *[1] * (x.ndim - 2))))


@converts("clone alias detach _to_copy type_as")
def _same(call: Call, x: Value, *storage: Any) -> Value:
    """The net chooses how its values are stored. The walk casts a result to the type that was traced."""
    return x
