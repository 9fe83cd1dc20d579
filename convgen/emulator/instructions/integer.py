"""Integer arithmetic. It wraps round, as NumPy's does."""

from collections.abc import Callable

import numpy as np

from convgen.emulator.cohort import Cohort
from convgen.emulator.decoder import Decoder, Registers, Run, handles
from convgen.emulator.lanes import Fault, Lanes
from convgen.emulator.scalars import INTEGERS, TYPES, Array, bits_of, split
from convgen.emulator.syntax import Register

CARRY = Register("the carry flag", 1)


def _high(a: Array, b: Array) -> Array:
    if a.itemsize < 8:
        wide = np.multiply(a, b, dtype=f"{a.dtype.kind}{2 * a.itemsize}")
        shifted: Array = (wide >> 8 * a.itemsize).astype(a.dtype)
        return shifted
    x, y = bits_of(a), bits_of(b)
    x0, x1, y0, y1 = x & 0xFFFFFFFF, x >> 32, y & 0xFFFFFFFF, y >> 32
    middle = x1 * y0 + (x0 * y0 >> 32)
    high: Array = x1 * y1 + (middle >> 32) + ((middle & 0xFFFFFFFF) + x0 * y1 >> 32)
    signed: Array = (high - y * (a < 0) - x * (b < 0)).view(a.dtype)
    return signed


def _quotient(a: Array, b: Array) -> Array:
    """Rounded toward zero. What division by zero gives is the machine's choice: here, all ones."""
    if b.size == 1 and (divisor := b.item()) > 0 and a.min() >= 0:
        quotient: Array = a // a.dtype.type(divisor)  # NumPy divides much faster by a scalar
        return quotient
    return np.where(b == 0, ~np.zeros_like(b), (a - np.fmod(a, b)) // b)


FUNCTIONS: dict[str, tuple[int, Callable[..., Array]]] = {
    "abs": (1, np.abs),
    "neg": (1, np.negative),
    "div": (2, _quotient),
    "rem": (2, lambda a, b: a - _quotient(a, b) * b),
    "sad": (3, lambda a, b, c: np.maximum(a, b) - np.minimum(a, b) + c),
}


@handles(*FUNCTIONS, types=INTEGERS)
def plain(d: Decoder) -> Run:
    name = d.need(*INTEGERS)
    count, function = FUNCTIONS[d.name]
    return d.compute(function, name, *[name] * count)


@handles("min", "max", types=INTEGERS)
def extreme(d: Decoder) -> Run:
    name = d.need(*INTEGERS)
    function = np.minimum if d.name == "min" else np.maximum
    return d.compute(
        (lambda a, b: np.maximum(function(a, b), 0)) if d.take("relu") else function, name, name, name
    )


@handles("add", "sub", "addc", "subc", types=INTEGERS)
def add(d: Decoder) -> Run:
    name = d.need(*INTEGERS)
    function = np.add if d.name.startswith("add") else np.subtract
    if d.name.endswith("c") or "cc" in d.modifiers:
        return _with_carry(d, name, function)
    if name == "s32" and d.take("sat"):
        return d.compute(
            lambda a, b: function(a, b, dtype=np.int64).clip(-(2**31), 2**31 - 1).astype(np.int32),
            name,
            name,
            name,
        )
    return d.compute(function, name, name, name)


def _with_carry(d: Decoder, name: str, function: np.ufunc) -> Run:
    unsigned = "u" + name[1:]
    target, *operands = d.operands(3)
    left, right = (d.source(operand, unsigned) for operand in operands)
    carry_in = d.source(CARRY, "pred") if d.name.endswith("c") else None
    carry_out = d.target(CARRY, "pred") if d.take("cc") else None
    write = d.target(target, unsigned)

    def run(cohort: Cohort, registers: Registers, lanes: Lanes) -> None:
        a = left(registers)
        partial = function(a, right(registers))
        result = function(partial, carry_in(registers)) if carry_in else partial
        write(registers, result)
        if carry_out:
            wrapped = np.less if function is np.add else np.greater
            carry_out(registers, wrapped(partial, a) | wrapped(result, partial))

    return run


@handles("mul", "mad", types=INTEGERS)
def multiply(d: Decoder) -> Run:
    part, name = d.need("lo", "hi", "wide"), d.need(*INTEGERS)
    result = f"{name[0]}{2 * int(name[1:])}" if part == "wide" else name
    if result not in TYPES:
        raise Fault("a wide product of 64-bit numbers does not exist")
    dtype = TYPES[result]
    product: Callable[[Array, Array], Array] = (
        _high if part == "hi" else lambda a, b: np.multiply(a, b, dtype=dtype)
    )
    if d.name == "mul":
        return d.compute(product, result, name, name)
    return d.compute(lambda a, b, c: product(a, b) + c, result, name, name, result)


@handles("mul24", "mad24")
def multiply_24_bits(d: Decoder) -> Run:
    shift, name = 16 * (d.need("lo", "hi") == "hi"), d.need("u32", "s32")

    def product(a: Array, b: Array, c: Array | int = 0) -> Array:
        result: Array = (np.multiply(a << 8 >> 8, b << 8 >> 8, dtype=np.int64) >> shift).astype(a.dtype) + c
        return result

    return d.compute(product, name, *[name] * (2 if d.name == "mul24" else 3))


@handles("dp4a", "dp2a")
def dot_product(d: Decoder) -> Run:
    """Four bytes by four, or two halfwords by two of the four bytes. Compilers use it for indices."""
    used = slice(4) if d.name == "dp4a" else slice(2) if d.need("lo", "hi") == "lo" else slice(2, 4)
    left = TYPES[d.need("u32", "s32")[0] + ("8" if d.name == "dp4a" else "16")]
    right = TYPES[d.need("u32", "s32")[0] + "8"]

    def function(a: Array, b: Array, c: Array) -> Array:
        products = split(a, left).astype(np.uint32) * split(b, right)[..., used].astype(np.uint32)
        total: Array = products.sum(axis=2, dtype=np.uint32) + c
        return total

    return d.compute(function, "u32", "u32", "u32", "u32")


@handles("add", "min", "max", types=("u16x2", "s16x2"))
def in_pairs(d: Decoder) -> Run:
    half = TYPES[d.need("u16x2", "s16x2").removesuffix("x2")]
    function = {"add": np.add, "min": np.minimum, "max": np.maximum}[d.name]
    return d.compute(
        lambda a, b: function(split(a, half), split(b, half)).view(np.uint32)[..., 0], "u32", "u32", "u32"
    )
