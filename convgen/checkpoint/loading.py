"""A user's weights: read, and checked against what a graph needs."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from itertools import product
from typing import Any

import numpy as np

from convgen.checkpoint.formats import opened, part_of
from convgen.errors import SpecError
from convgen.ir.dtypes import Array, DType
from convgen.ir.shapes import Shape, show
from convgen.ir.weight import SCALE, Weight
from convgen.runtime.host_arrays import to_numpy

Checkpoint = Mapping[str, Array]
WeightSource = Mapping[str, Any] | str | os.PathLike[str]
_State = Mapping[Any, Any]
_States = dict[tuple[str, ...], _State]  # by the keys that lead to them

# What DataParallel, torch.compile and a trainer's attribute put before every key. The shortest come first.
_WRAPPER = ("module.", "_orig_mod.", "model.", "net.")
_WRAPPERS = tuple("".join(parts) for count in range(4) for parts in product(_WRAPPER, repeat=count))
_INNER_WRAPPER = re.compile(r"(?<![^.])(?:module|_orig_mod)\.")  # the first two may wrap any submodule
_DEEPEST_NESTING = 3
_ZERO_POINTS = ("zero_point", "weight_zero_point")


class UnstatedWeightType(SpecError):
    """A weight is quantized, and its layer does not say so."""


def load_checkpoint(source: WeightSource, wanted: Mapping[str, Weight]) -> dict[str, Array]:
    """Copies of the wanted tensors, so that the caller may go on changing theirs."""
    with _found(source, wanted) as (origin, state, names):
        if missing := [key for key in wanted if key not in names]:
            spare = sorted(map(str, set(state) - set(names.values())))
            last = missing[0].rpartition(".")[2]
            raise SpecError(
                f"{origin}: missing {some_of(missing)}"
                + (f"; unused there: {some_of(spare)}" if spare else "")
                + (f"; a layer with none needs {last} = false" if last in _ZERO_POINTS else "")
                + ("; a layer with no bias needs bias = false" if last == "bias" else "")
            )
        _refuse_unread_codings(origin, state, names, wanted)
        return {key: _checked(origin, key, state[names[key]], weight) for key, weight in wanted.items()}


def read_tensors(source: WeightSource, wanted: Collection[str]) -> dict[str, Array]:
    """Those of the named tensors that the source holds."""
    with _found(source, wanted) as (origin, state, names):
        return {key: to_numpy(f"{origin}: {key!r}", state[name]) for key, name in names.items()}


def spare_shapes(source: WeightSource, wanted: Collection[str]) -> dict[str, Shape]:
    """Of the tensors that `read_tensors` leaves behind."""
    with _found(source, wanted) as (_, state, names):
        spare = sorted(set(state) - set(names.values()), key=str)
        return {key: tuple(getattr(state[key], "shape", ())) for key in spare}


@contextmanager
def _found(source: WeightSource, wanted: Collection[str]) -> Iterator[tuple[str, _State, dict[str, str]]]:
    """A name for errors, the state dict that has the most of the wanted keys, and its own names for those."""
    if not isinstance(source, Mapping | str | os.PathLike):
        raise SpecError(f"weights: give a mapping or a file's path, not {type(source).__name__}")
    with (
        nullcontext(("weights", source)) if isinstance(source, Mapping) else opened(source) as (origin, whole)
    ):
        states: _States = {(): whole} if _matches(whole, wanted) else _nested(whole)
        if not any(_matches(state, wanted) for state in states.values()):
            states |= _submodules(states, wanted)
        matches = {place: _matches(state, wanted) for place, state in states.items()}
        most = max(map(len, matches.values()))
        best, *others = (place for place, names in matches.items() if len(names) == most)
        if not most:  # the largest has the keys that an error should show
            best = max(states, key=lambda place: len(states[place]))
        elif others:
            places = some_of(["#".join(place) for place in (best, *others)])
            example = "" if whole is source else f", as in {source}#{'#'.join(best)}"
            raise SpecError(f"{origin} has weights for this net under each of {places}; choose one{example}")
        yield origin, states[best], matches[best]


def _matches(state: _State, wanted: Collection[str]) -> dict[str, str]:
    """Its names for the wanted keys, under the wrappers that give the most of those."""
    keys = [key for key in state if isinstance(key, str)]
    prefixes = [prefix for prefix in _WRAPPERS if not prefix or any(key.startswith(prefix) for key in keys)]
    tries = [{key: prefix + key for key in wanted if prefix + key in state} for prefix in prefixes]
    stored, asked = ({_INNER_WRAPPER.sub("", key): key for key in each} for each in (keys, wanted))
    if (len(stored), len(asked)) == (len(keys), len(wanted)):  # or else those words tell tensors apart
        tries += [
            {key: stored[prefix + bare] for bare, key in asked.items() if prefix + bare in stored}
            for prefix in prefixes
        ]
    return max(tries, key=len)


def _submodules(states: _States, wanted: Collection[str]) -> _States:
    """Those that have every wanted key, as a trainer's `generator` has."""
    ending = f".{next(iter(wanted), '')}"
    return {
        (*place, name): part_of(state, name)
        for place, state in states.items()
        for name in (key.removesuffix(ending) for key in map(str, state) if key.endswith(ending))
        if all(f"{name}.{key}" in state for key in wanted)
    }


def _nested(whole: _State) -> _States:
    """A dict and the dicts inside it, each once."""
    found: list[tuple[tuple[str, ...], _State]] = [((), whole)]
    seen = {id(whole)}
    for place, outer in found:
        if isinstance(outer, dict) and len(place) < _DEEPEST_NESTING:
            for key, inner in outer.items():
                if isinstance(key, str) and isinstance(inner, Mapping) and id(inner) not in seen:
                    seen.add(id(inner))
                    found.append(((*place, key), inner))
    return dict(found)


def _refuse_unread_codings(
    origin: str, state: _State, names: Mapping[str, str], wanted: Mapping[str, Weight]
) -> None:
    """Quantized numbers mean something else without their scale or their zero point."""

    def read(name: str) -> Array:
        return to_numpy(f"{origin}: {name!r}", state[name])

    for key, weight in wanted.items():
        if key.endswith(".weight") and not weight.holds and f"{names[key]}_scale" in state:
            raise UnstatedWeightType(
                f"{origin}: {key!r} has a scale beside it; give its layer a weight_dtype"
            )
        if weight.holds != SCALE:
            continue
        zero_point = names[key].removesuffix("scale") + "zero_point"
        if zero_point in state and zero_point not in names.values() and read(zero_point).any():
            raise SpecError(f"{origin}: {zero_point!r} is not zero, but its layer has no zero point")
        if (bias := names.get(key.removesuffix("weight_scale") + "bias")) and read(bias).dtype == np.int32:
            raise SpecError(
                f"{origin}: {bias!r} is int32, but must be floats; multiply it by both operands' scales"
            )


def _checked(origin: str, key: str, tensor: Any, wanted: Weight) -> Array:
    array = to_numpy(f"{origin}: {key!r}", tensor)
    if array.dtype == DType.FLOAT8_E4M3FN.numpy and not wanted.holds and not key.endswith(".value"):
        raise SpecError(f"{origin}: {key!r} is quantised, as {array.dtype}; give its layer a weight_dtype")
    if wanted.holds and len(wanted.shape) < 2 and array.size == 1:  # one number serves every channel
        array = np.broadcast_to(array.reshape(()), wanted.shape)
    if wanted.holds and (fault := coding_fault(array, wanted.holds)):
        raise SpecError(f"{origin}: {key!r} {fault}")
    if array.shape != wanted.shape:
        found, needed = (show(shape) or "a scalar" for shape in (array.shape, wanted.shape))
        raise SpecError(f"{origin}: {key!r} is {found}, but its layer needs {needed}")
    if array.dtype.kind in "iu" and (np.abs(array) > 2**53).any():
        raise SpecError(f"{origin}: {key!r} has an integer past 2**53, which a weight cannot hold")
    return array.copy()


def coding_fault(array: Array, holds: str) -> str | None:
    """What keeps an array from being a scale, or the numbers of an eight-bit type."""
    if holds != SCALE:
        return None if array.dtype == DType(holds).numpy else f"is {array.dtype}, but must be {holds}"
    scales = DType.FLOAT32.store(array)
    bad = scales[~(np.isfinite(scales) & (scales > 0))]
    return f"holds {bad[0]}, but a scale must be positive and finite" if bad.size else None


def some_of(keys: list[str]) -> str:
    return ", ".join(map(repr, keys[:4])) + (f" and {len(keys) - 4} more" if len(keys) > 4 else "")
