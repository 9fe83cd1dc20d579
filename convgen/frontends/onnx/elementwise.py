"""ONNX's arithmetic and activations."""

from functools import reduce

from convgen.errors import SpecError
from convgen.frontends.importing import elementwise
from convgen.frontends.importing.elementwise import activation, binary, clip, scaled
from convgen.frontends.importing.writer import Tensor, Value
from convgen.frontends.onnx.dtypes import cast_type
from convgen.frontends.onnx.node import Node, converts


@converts("Add Sub Mul Div")
def _binary(node: Node) -> Value:
    return binary(node.writer, node.op.lower(), node.x, node.value(1))


@converts("Sum Mean")
def _sum(node: Node) -> Value:
    total = reduce(lambda left, right: binary(node.writer, "add", left, right), node.values)
    return total if node.op == "Sum" else scaled(node.writer, total, 1 / len(node.values))


@converts("Max Min")
def _bound(node: Node) -> Value:
    x, *limits = sorted(node.values, key=lambda value: not isinstance(value, Tensor))
    for limit in limits:
        if isinstance(limit, Tensor) or limit.size != 1 or limit.ndim > x.ndim:
            raise SpecError("only a tensor and a number are supported")
        bound = limit.item()
        x = clip(node.writer, x, *((bound, None) if node.op == "Max" else (None, bound)))
    return x


@converts("Neg")
def _neg(node: Node) -> Value:
    return scaled(node.writer, node.x, -1)


@converts("Reciprocal")
def _reciprocal(node: Node) -> Value:
    return binary(node.writer, "div", 1.0, node.x)


@converts("Pow")
def _pow(node: Node) -> Value:
    exponent = node.weight("Y")
    if exponent.size != 1 or exponent.ndim > node.x.ndim:
        raise SpecError("only one exponent for all elements is supported")
    return elementwise.power(node.writer, node.x, float(exponent.item()))


@converts("Relu Sigmoid Tanh HardSwish Erf Sqrt Exp Softplus Mish")
def _plain(node: Node) -> Value:
    return activation(node.writer, node.op.lower(), node.x)


@converts("Abs")
def _abs(node: Node) -> Value:
    return activation(node.writer, "elementwise", node.x, expr="abs(x)")


@converts("LeakyRelu", "alpha")
def _leaky_relu(node: Node) -> Value:
    return activation(node.writer, "leaky_relu", node.x, negative_slope=node.get("alpha"))


@converts("Elu", "alpha")
def _elu(node: Node) -> Value:
    return activation(node.writer, "elu", node.x, alpha=node.get("alpha"))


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
    return clip(node.writer, node.x, node.number("min"), node.number("max"))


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


# The two attributes concern 8-bit floats alone.
@converts("Cast CastLike", "to saturate round_mode")
def _cast(node: Node) -> Value:
    writer, source = node.writer, node.writer.type_of(node.x)
    writer.dtype = cast_type(node.get("to"), source) if node.op == "Cast" else writer.type_of(node.value(1))
    return writer.cast(node.x)
