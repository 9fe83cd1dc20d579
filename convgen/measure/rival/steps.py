"""Expressions and types in PyTorch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from convgen.ir.dtypes import LARGEST_FLOAT8, DType
from convgen.ir.expr import ARITHMETIC, BITWISE, PRIMITIVES, Call, Expr, Number, Operand, Variable, X, call
from convgen.ir.formulas import in_primitives
from convgen.ir.weight import Weight

Tensor = Any
Function = Callable[..., Tensor]
Values = dict[str, Tensor]
# Finds an argument among an expression's results so far, or the values that it names.
Read = Callable[[list[Tensor], Values], Tensor]

# Those that PyTorch has in one call, with a number for each parameter.
_ACTIVATIONS: dict[str, Function] = {
    "relu": F.relu,
    "clip": F.hardtanh,
    "leaky_relu": F.leaky_relu,
    "silu": F.silu,
    "hardswish": F.hardswish,
    "hardsigmoid": lambda x, alpha, beta, inplace: (
        F.hardsigmoid(x, inplace)
        if abs(alpha - 1 / 6) < 1e-7 and beta == 0.5
        else (x * alpha + beta).clamp(0, 1)
    ),
    "elu": F.elu,
    "celu": F.celu,
    "selu": F.selu,
    "threshold": F.threshold,
    "mish": F.mish,
    "sigmoid": lambda x, inplace: x.sigmoid_() if inplace else x.sigmoid(),
    "tanh": lambda x, inplace: x.tanh_() if inplace else x.tanh(),
    "gelu": lambda x, inplace: F.gelu(x),
    "gelu_tanh": lambda x, inplace: F.gelu(x, approximate="tanh"),
    "softplus": lambda x, inplace: F.softplus(x),
}
# Every other primitive is PyTorch's function of its name.
_PRIMITIVES: dict[str, Function] = {
    **{name: getattr(torch, f"logical_{name}") for name in ("and", "or", "not")},
    **{name: partial(lambda f, a, b: f(a.long(), b.long()), getattr(torch, name)) for name in BITWISE},
    "where": lambda condition, a, b: torch.where(condition.bool(), a, b),
    "prelu": lambda x, slope: torch.where(x < 0, x * slope, x),
}


def torch_type(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.numpy.name)


def storing(dtype: DType) -> Function:
    """A cast that truncates and saturates, as convgen's do."""
    wanted = torch_type(dtype)
    if dtype is DType.FLOAT8_E4M3FN:
        return lambda x: (
            x if x.dtype == wanted else x.float().clamp(-LARGEST_FLOAT8, LARGEST_FLOAT8).to(wanted)
        )
    if not dtype.is_integer or dtype is DType.BOOL:
        return lambda x: x.to(wanted)
    least, most = dtype.limits
    wide = torch.float64 if dtype.bytes > 1 else torch.float32

    def store(x: Tensor) -> Tensor:
        if x.dtype == wanted:
            return x
        x = x.to(wide).nan_to_num() if x.is_floating_point() else x.long()
        return x.clamp(least, most).to(wanted)

    return store


def evaluator(
    expr: Expr, dtype: torch.dtype, hold: Callable[[Weight], Tensor], in_place: bool = False
) -> Callable[[Tensor, Values], Tensor]:
    """It works in `dtype`. Each call becomes a function, so that a timed run walks no expression."""
    expr = expr.fold(lambda leaf: leaf, _as_pytorch_has_it)
    overwritten = set(expr.trunk[not in_place :]) - {part for part, uses in expr.uses.items() if uses > 1}
    steps: list[tuple[Function, list[Read]]] = []

    def of_leaf(leaf: Number | Operand | Variable) -> Read:
        if leaf == X:
            return lambda results, _: results[0]
        source = (
            leaf.name
            if isinstance(leaf, Variable)
            else leaf.value
            if isinstance(leaf, Number)
            else leaf.source
        )
        if isinstance(name := source, str):
            return lambda _, values: values[name].to(dtype)
        # A tensor of no axes on the host is passed to a kernel as a number is.
        wide = dtype if dtype is torch.float64 else None
        held = hold(source) if isinstance(source, Weight) else torch.tensor(source, dtype=wide)
        return lambda *_: held

    def of_call(part: Call, reads: list[Read]) -> Read:
        if part.function in ("add", "mul") and part.arguments[1] in overwritten:
            part, reads = call(part.function, *part.arguments[::-1]), reads[::-1]
        steps.append((_function(part, dtype, part.arguments[0] in overwritten), reads))
        place = len(steps)
        return lambda results, _: results[place]

    last = expr.fold(of_leaf, of_call)

    def evaluate(x: Tensor, values: Values) -> Tensor:
        results = [x]
        for function, reads in steps:
            results.append(function(*[read(results, values) for read in reads]))
        return last(results, values)

    return evaluate


def _is_one_call(part: Call) -> bool:
    return part.function in _ACTIVATIONS and all(isinstance(each, Number) for each in part.arguments[1:])


def _as_pytorch_has_it(part: Call, arguments: list[Expr]) -> Expr:
    """Any other activation is spelled out."""
    if part.function in PRIMITIVES or _is_one_call(part):
        return call(part.function, *arguments)
    places = {Variable(str(place)): argument for place, argument in enumerate(arguments)}
    return in_primitives(call(part.function, *places)).substitute(places)


def _function(part: Call, dtype: torch.dtype, in_place: bool) -> Function:
    name = part.function
    if _is_one_call(part):
        numbers = [each.value for each in part.arguments[1:] if isinstance(each, Number)]
        return lambda x, *_: _ACTIVATIONS[name](x, *numbers, inplace=in_place)
    if name == "div" and not dtype.is_floating_point:
        return partial(torch.div, rounding_mode="trunc")
    if name in ARITHMETIC:
        method = name + "_" * in_place
        return lambda a, b: getattr(a, method)(b)
    function = _PRIMITIVES.get(name) or getattr(torch, name)
    return lambda *arguments: function(*arguments).to(dtype)
