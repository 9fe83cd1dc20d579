"""What a caller gives a net: checked, and put in the form that a run takes."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from numbers import Integral
from typing import Any

import numpy as np

from convgen.checkpoint import coding_fault
from convgen.emit.recipes import CUDA_TYPES
from convgen.errors import SpecError
from convgen.ir.dtypes import EIGHT_BITS, Array
from convgen.ir.graph import Graph
from convgen.ir.shapes import Shape, show
from convgen.program.records import Program, Strided
from convgen.runtime.host_arrays import as_input, to_numpy, writable


def bind(program: Program, arrays: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
    bound = dict(zip(program.inputs, arrays), **named)  # noqa: B905 (the keyword slows every call)
    if len(bound) != len(arrays) + len(named):
        raise SpecError(f"{program.name} takes the inputs {list(program.inputs)}, each once")
    return bound


def check_names(program: Program, inputs: Mapping[str, object]) -> None:
    if inputs.keys() != program.inputs.keys():
        raise SpecError(f"{program.name} takes the inputs {list(program.inputs)}, not {list(inputs)}")


def on_host(program: Program, inputs: Mapping[str, Any]) -> dict[str, Array]:
    check_names(program, inputs)
    regions = program.inputs.items()
    return {name: as_input(f"the input {name!r}", inputs[name], region.dtype) for name, region in regions}


def shapes_of(arrays: Mapping[str, Array]) -> dict[str, Shape]:
    return {name: array.shape for name, array in arrays.items()}


def outs_by_name(program: Program, out: Any) -> dict[str, Any]:
    if out is None:
        return {}
    names = list(program.outputs)
    if isinstance(out, Mapping) and out.keys() <= set(names):
        return dict(out)
    if isinstance(out, Mapping) or len(names) > 1:
        raise SpecError(f"give out as a dict with keys from {names}")
    return {names[0]: out}


def writable_outs(program: Program, outs: Mapping[str, Any], shapes: Sequence[Shape]) -> dict[str, Array]:
    """`shapes` are those of all the program's outputs in this call."""
    forms = {
        name: (shape, region.dtype.numpy)
        for (name, region), shape in zip(program.outputs.items(), shapes, strict=True)
    }
    targets = {name: writable(f"out for {name!r}", array, *forms[name]) for name, array in outs.items()}
    if any(np.shares_memory(*pair) for pair in combinations(targets.values(), 2)):
        raise SpecError("two arrays of out share memory; give each result an array of its own")
    return targets


def weight_on_host(graph: Graph, key: str, weight: Any) -> Array:
    array, wanted = to_numpy(f"the weight {key!r}", weight), graph.stored_weights.get(key)
    if wanted and wanted.holds and (fault := coding_fault(array, wanted.holds)):
        raise SpecError(f"weights: {key!r} {fault}")
    return array


def check_weights(graph: Graph, tensors: Mapping[str, Strided]) -> None:
    wanted = graph.stored_weights
    if odd := sorted(tensors.keys() ^ wanted.keys(), key=str):
        raise SpecError(f"weights: {odd[0]!r} is {'missing' if odd[0] in wanted else 'not one of its own'}")
    for key, (dtype, shape, _) in tensors.items():
        if shape != wanted[key].shape:
            raise SpecError(
                f"weights: {key!r} is {show(shape)}, but its layer needs {show(wanted[key].shape)}"
            )
        if (holds := wanted[key].holds) in EIGHT_BITS and dtype != holds:
            raise SpecError(f"weights: {key!r} is {dtype}, but must be {holds}")
        if dtype not in CUDA_TYPES:
            raise SpecError(f"weights: {key!r} holds {dtype}; give one of {', '.join(CUDA_TYPES)}")


def check_progress(progress: object) -> None:
    if progress is not None and not callable(progress):
        raise SpecError(f"progress: give a function, not {type(progress).__name__}")


def whole_number(name: str, value: object) -> int:
    if not isinstance(value, Integral) or value < 0:
        raise SpecError(f"{name}: give a whole number from 0, not {value!r:.80}")
    return int(value)
