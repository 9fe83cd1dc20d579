"""ONNX's arithmetic and activations."""

from functools import reduce

from convgen.errors import SpecError
from convgen.frontends.importing import elementwise
from convgen.frontends.importing.elementwise import (
    activation,
    binary,
    bitwise,
    clip,
    formula,
    function,
    scaled,
)
from convgen.frontends.importing.values import Tensor, Value
from convgen.frontends.onnx.dtypes import cast_type
from convgen.frontends.onnx.node import Node, converts
from convgen.ir.dtypes import DType

_OPERATORS = {"Equal": "==", "Less": "<", "LessOrEqual": "<=", "Greater": ">", "GreaterOrEqual": ">="}
# By whether the negative one counts, and the positive one.
_INFINITIES = {
    (True, True): "isinf({x})",
    (True, False): "{x} == -1e999",
    (False, True): "{x} == 1e999",
    (False, False): "{x} > 1e999",
}


@converts("Add Sub Mul Div")
def _binary(node: Node) -> Value:
    return binary(node.writer, node.op.lower(), node.x, node.value(1))


@converts("Sum Mean")
def _sum(node: Node) -> Value:
    total = reduce(lambda left, right: binary(node.writer, "add", left, right), node.values)
    return total if node.op == "Sum" else scaled(node.writer, total, 1 / len(node.values))


@converts("Max Min")
def _extreme(node: Node) -> Value:
    x, *others = sorted(node.values, key=lambda value: not isinstance(value, Tensor))
    for other in others:
        if (
            isinstance(other, Tensor)
            or other.size != 1
            or other.ndim > x.ndim
            or node.writer.dtype.is_integer
        ):
            x = function(node.writer, f"{node.op.lower()}imum", x, other)
        else:
            x = clip(node.writer, x, *((other.item(), None) if node.op == "Max" else (None, other.item())))
    return x


@converts(" ".join(_OPERATORS))
@converts("Abs Sign Floor Ceil Round Log Log1p Expm1 IsNaN Where")
@converts("Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh")
def _function(node: Node) -> Value:
    return function(node.writer, _OPERATORS.get(node.op, node.op.lower()), *node.values)


@converts("IsInf", "detect_negative detect_positive")
def _is_infinite(node: Node) -> Value:
    return formula(
        node.writer, _INFINITIES[node.get("detect_negative") != 0, node.get("detect_positive") != 0], x=node.x
    )


@converts("And Or Xor Not BitwiseAnd BitwiseOr BitwiseXor BitwiseNot")
def _bitwise(node: Node) -> Value:
    return bitwise(node.writer, node.op.lower().removeprefix("bitwise"), *node.values)


@converts("BitShift", direction=("LEFT", "RIGHT"))
def _shift(node: Node) -> Value:
    return bitwise(node.writer, f"{node.get('direction').lower()}_shift", *node.values)


@converts("Mod", fmod=(0, 1))
def _remainder(node: Node) -> Value:
    return function(node.writer, "fmod" if node.get("fmod") else "%", *node.values)


@converts("Neg")
def _neg(node: Node) -> Value:
    return scaled(node.writer, node.x, -1)


@converts("Reciprocal")
def _reciprocal(node: Node) -> Value:
    return binary(node.writer, "div", 1.0, node.x)


@converts("Pow")
def _pow(node: Node) -> Value:
    return elementwise.power(node.writer, node.x, node.value(1))


@converts("Relu Sigmoid Tanh HardSwish Erf Sqrt Exp Softplus Softsign Mish")
def _plain(node: Node) -> Value:
    return activation(node.writer, node.op.lower(), node.x)


@converts("LeakyRelu", "alpha")
def _leaky_relu(node: Node) -> Value:
    return activation(node.writer, "leaky_relu", node.x, negative_slope=node.get("alpha"))


@converts("Elu Celu", "alpha")
def _elu(node: Node) -> Value:
    return activation(node.writer, node.op.lower(), node.x, alpha=node.get("alpha"))


@converts("Selu", "alpha gamma")
def _selu(node: Node) -> Value:
    return scaled(
        node.writer, activation(node.writer, "elu", node.x, alpha=node.get("alpha")), node.get("gamma")
    )


@converts("HardSigmoid", "alpha beta")
def _hardsigmoid(node: Node) -> Value:
    return activation(node.writer, "hardsigmoid", node.x, alpha=node.get("alpha"), beta=node.get("beta"))


@converts("Gelu", approximate=("none", "tanh"))
def _gelu(node: Node) -> Value:
    return activation(node.writer, "gelu", node.x, approximate=node.get("approximate"))


@converts("Swish", "alpha")
def _swish(node: Node) -> Value:
    gate = activation(node.writer, "sigmoid", scaled(node.writer, node.x, node.get("alpha")))
    return binary(node.writer, "mul", node.x, gate)


@converts("Clip", "min max")
def _clip(node: Node) -> Value:
    if not any(isinstance(limit, Tensor) for limit in node.inputs[1:]):
        return clip(node.writer, node.x, node.number("min"), node.number("max"))
    return elementwise.clip_by(node.writer, node.x, *node.inputs[1:])


@converts("PRelu")
def _prelu(node: Node) -> Value:
    return elementwise.prelu(node.writer, node.x, node.value(1))


@converts("Identity")
def _identity(node: Node) -> Value:
    return node.x


@converts("Dropout", "ratio seed")
def _dropout(node: Node) -> Value:
    if node.get("training_mode") and node.get("ratio", 0.5):
        raise SpecError("training mode is not supported; export the model in eval mode")
    return node.x


# The last attribute concerns a type that no tensor can have.
@converts("Cast CastLike", "to saturate round_mode")
def _cast(node: Node) -> Value:
    writer = node.writer
    writer.dtype = cast_type(node.get("to")) if node.op == "Cast" else writer.stated_type(node.value(1))
    if writer.dtype is DType.FLOAT8_E4M3FN and not node.get("saturate", 1):
        raise SpecError("saturate = 0 is not supported")
    return writer.cast(node.x)
