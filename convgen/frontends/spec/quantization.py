"""To eight bits and back, and products of weights that are stored in eight."""

from dataclasses import replace

from convgen.frontends.spec.layer import Layer, Scope
from convgen.frontends.spec.tables import BadKey, Flag
from convgen.ir.conv import ConvTranspose, Product
from convgen.ir.dtypes import EIGHT_BITS, DType
from convgen.ir.expr import Operand, X, call
from convgen.ir.graph import Node
from convgen.ir.op import Elementwise
from convgen.ir.quantization import Coding, decoded_by
from convgen.ir.shapes import Shape
from convgen.ir.weight import SCALE, Weight

CHOICES = ", ".join(EIGHT_BITS)
# Seeded numbers lie up to this far from the middle of their type, and seeded zero points up to that.
_REACH, _OFF_CENTER = 127, 24


class _Conversion(Layer):
    axis: int | None = None  # that has a scale for each cell
    zero_point: Flag | None = None

    def _coding(self, scope: Scope, dtype: DType) -> Coding:
        spread, shape = [1] * len(scope.shape), tuple[int, ...]()
        if self.axis is not None:
            axis = scope.axis("axis", self.axis)
            spread[axis], shape = scope.shape[axis], (scope.shape[axis],)
        scale = scope.weight("scale", shape, 3 / _REACH, 5 / _REACH, SCALE)
        zero_point = _zero_point(scope, "zero_point", self.zero_point, shape, dtype)
        return Coding(dtype, scale.reshape(*spread), zero_point and zero_point.reshape(*spread))


class QuantizeLayer(_Conversion):
    @property
    def result_types(self) -> tuple[DType, ...]:
        return EIGHT_BITS

    def build(self, scope: Scope) -> Node:
        if self.dtype is None:
            raise BadKey("dtype", f"missing; choose from {CHOICES}")
        if self.activation is not None:
            raise BadKey("activation", "it would act on the stored numbers; move it to the layer before")
        epilogue = self._coding(scope, self.dtype).quantizing
        return scope.add(Elementwise(scope.shape), scope.input, epilogue=epilogue)


class DequantizeLayer(_Conversion):
    def build(self, scope: Scope) -> Node:
        source = scope.input
        if source.dtype not in EIGHT_BITS:
            raise BadKey("from", f"{source.name!r} is {source.dtype}; this op reads {CHOICES}")
        epilogue = self._coding(scope, source.dtype).dequantizing
        return scope.add(Elementwise(scope.shape), source, epilogue=epilogue)


def add_quantized_product(scope: Scope, op: Product, dtype: DType, has_zero_point: bool | None) -> Node:
    """`op`'s weight has the range of real ones, and a weight with that of `dtype` takes its place.

    If its input is dequantized with one scale, the sum is of the stored numbers less their zero points, and
    the scales come after it. tfloat32 holds those exactly, so floats can stand in for eight bits.
    """
    if dtype not in EIGHT_BITS:
        raise BadKey("weight_dtype", f"choose from {CHOICES}, or leave it out")
    channels, step = (op.out_channels,), op.weight.numbers[1] / _REACH
    weight = scope.weight("weight", op.weight.shape, *_around_middle(dtype, _REACH), dtype)
    scale = scope.weight("weight_scale", channels, step / 2, 3 * step / 2, SCALE)
    # Seeded weights that were far off centre would drown the signal.
    zero_point = _zero_point(scope, "weight_zero_point", has_zero_point, channels, dtype, off_center=3)
    if zero_point:
        weight = (_by_channel(op, weight) - _for_each_channel(op, zero_point)).reshape(*weight.shape)

    source = scope.draft.nodes[scope.input.inputs[0]] if scope.input.inputs else scope.input
    coding = decoded_by(scope.input, source)
    if not coding or coding.scale.size > 1 or coding.dtype.is_integer != dtype.is_integer:
        real = (_by_channel(op, weight) * _for_each_channel(op, scale)).reshape(*weight.shape)
        return scope.add(replace(op, weight=real), scope.cast(scope.input))

    exact = replace(scope, dtype=DType.TFLOAT32)
    centered = exact.add(
        Elementwise(scope.shape), source, epilogue=coding.centering, name=scope.helper_name("centered")
    )
    total = exact.add(replace(op, weight=weight, bias=None), centered, name=scope.helper_name("sum"))
    rank = len(total.shape)
    epilogue = call("mul", X, Operand(op.along_channels(scale * coding.scale.reshape(1), rank)))
    if bias := op.output_bias(rank):
        epilogue = call("add", epilogue, Operand(bias))
    result = replace(scope, dtype=DType.FLOAT32) if scope.name in scope.draft.wide else scope
    return result.add(Elementwise(total.shape), total, epilogue=epilogue)


def _zero_point(
    scope: Scope, key: str, is_asked: bool | None, shape: Shape, dtype: DType, off_center: int = _OFF_CENTER
) -> Weight | None:
    if is_asked and not dtype.is_integer:
        raise BadKey(key, f"{dtype} has none; leave it out")
    if is_asked is False or not dtype.is_integer:
        return None
    return scope.weight(key, shape, *_around_middle(dtype, off_center), dtype)


def _around_middle(dtype: DType, reach: int) -> tuple[int, int]:
    middle = 128 if dtype is DType.UINT8 else 0
    return middle - reach, middle + reach + 1


def _by_channel(op: Product, weight: Weight) -> Weight:
    """[group, earlier axes, output channel of the group, later axes]"""
    if isinstance(op, ConvTranspose):
        return weight.reshape(op.groups, -1, weight.shape[1], op.window.taps)
    return weight.reshape(1, 1, op.out_channels, -1)


def _for_each_channel(op: Product, numbers: Weight) -> Weight:
    return numbers.reshape(op.groups if isinstance(op, ConvTranspose) else 1, 1, -1, 1)
