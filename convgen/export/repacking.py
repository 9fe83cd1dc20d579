"""Packed weights, laid out again for other kernels without the checkpoint that they came from.

Most of a recipe only moves elements, and that can be undone. NaN stands for an element that is not known.
"""

import numpy as np

from convgen.ir.dtypes import Array, DType
from convgen.ir.weight import STEPS, Weight
from convgen.program.records import Program

_MOVES = ("reshape", "transpose", "pad", "take", "concatenate")
# What lies beneath the moves, as each type rounded it.
Known = dict[tuple[Weight, DType], Array]


def repacked(packed: Array, old: Program, new: Program) -> Array | None:
    """The very bytes that the checkpoint would give, or None where they cannot be had."""
    if _packing(old) == _packing(new):
        return packed
    known: Known = {}
    for name, array in old.weights.items():
        values = _place(packed, old, name).astype(np.float32)
        _learn(array.recipe, array.dtype, values, known)
    result = np.zeros(new.weights_bytes, np.uint8)
    for name, array in new.weights.items():
        values = _recall(array.recipe, array.dtype, known)
        if np.isnan(values).any():
            return None
        _place(result, new, name)[...] = array.dtype.operand(values)
    return result


def _packing(program: Program) -> object:
    return [(program.buffers[name].offset, array) for name, array in program.weights.items()]


def _place(packed: Array, program: Program, name: str) -> Array:
    array, start = program.weights[name], int(program.buffers[name].offset)
    return np.ndarray(array.recipe.shape, array.dtype.numpy, packed.data, start)


def _learn(recipe: Weight, dtype: DType, values: Array, known: Known) -> None:
    if recipe.step in _MOVES:
        for operand, part in zip(recipe.operands, _undone(recipe, values), strict=True):
            _learn(operand, dtype, part, known)
    elif _is_masked(recipe):
        operand, mask = recipe.operands
        spread = tuple(axis for axis, size in enumerate(operand.shape) if size < recipe.shape[axis])
        kept = np.where(mask.evaluate({}), values, np.nan)
        _learn(operand, dtype, np.fmax.reduce(kept, spread, keepdims=True), known)
    else:
        known[recipe, dtype] = np.fmax(known.get((recipe, dtype), values), values)


def _is_masked(recipe: Weight) -> bool:
    """A product with zeros and ones, which is how groups are laid along a diagonal."""
    if recipe.step != "multiply" or len(recipe.operands[0].shape) != len(recipe.shape):
        return False
    mask = recipe.operands[1]
    return not any(mask.sources()) and bool(np.isin(mask.evaluate({}), (0, 1)).all())


def _undone(move: Weight, values: Array) -> list[Array]:
    """The values of its operands."""
    shape, numbers = move.operands[0].shape, [int(number) for number in move.numbers]
    match move.step, numbers:
        case "transpose", axes:
            return [values.transpose(np.argsort(axes))]
        case "pad", [axis, before, _]:
            return [values.take(before + np.arange(shape[axis]), axis)]
        case "take", [axis, *indices]:
            source = np.full(shape, np.nan, np.float32)
            np.fmax.at(np.moveaxis(source, axis, 0), indices, np.moveaxis(values, axis, 0))
            return [source]
        case "concatenate", [axis]:
            return np.split(values, np.cumsum([part.shape[axis] for part in move.operands[:-1]]), axis)
    return [values.reshape(shape)]


def _recall(recipe: Weight, dtype: DType, known: Known) -> Array:
    if not any(recipe.sources()):
        return recipe.evaluate({})
    if recipe.step in _MOVES or _is_masked(recipe):
        return np.asarray(
            STEPS[recipe.step](recipe, *(_recall(part, dtype, known) for part in recipe.operands))
        )
    return known.get((recipe, dtype), np.broadcast_to(np.nan, recipe.shape))
