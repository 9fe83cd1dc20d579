"""A user's weights: read, and checked against what a graph needs."""

import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from itertools import product
from typing import Any

import numpy as np

from convgen.checkpoint.formats import opened
from convgen.errors import SpecError
from convgen.ir.dtypes import Array, DType
from convgen.ir.shapes import Shape, show
from convgen.ir.weight import SCALE, Weight
from convgen.runtime.host_arrays import to_numpy

Checkpoint = Mapping[str, Array]
WeightSource = Mapping[str, Any] | str | os.PathLike[str]

# What DataParallel, torch.compile and a trainer's attribute put before every key. The shortest come first.
_WRAPPER = ("module.", "_orig_mod.", "model.", "net.")
_WRAPPERS = tuple("".join(parts) for count in range(4) for parts in product(_WRAPPER, repeat=count))
_DEEPEST_NESTING = 3
_ZERO_POINTS = ("zero_point", "weight_zero_point")


def load_checkpoint(source: WeightSource, wanted: Mapping[str, Weight]) -> dict[str, Array]:
    """Copies of the wanted tensors, so that the caller may go on changing theirs."""
    with _found(source, wanted) as (origin, state, wrapper):
        if missing := [key for key in wanted if wrapper + key not in state]:
            spare = sorted(map(str, set(state) - {wrapper + key for key in wanted}))
            last = missing[0].rpartition(".")[2]
            raise SpecError(
                f"{origin}: missing {some_of(missing)}"
                + (f"; unused there: {some_of(spare)}" if spare else "")
                + (f"; a layer with none needs {last} = false" if last in _ZERO_POINTS else "")
                + ("; a layer with no bias needs bias = false" if last == "bias" else "")
            )
        for key, weight in wanted.items():
            if key.endswith(".weight") and not weight.holds and f"{wrapper}{key}_scale" in state:
                raise SpecError(f"{origin}: {key!r} has a scale beside it; give its layer a weight_dtype")
        return {key: _checked(origin, key, state[wrapper + key], weight) for key, weight in wanted.items()}


def read_tensors(source: WeightSource, wanted: Collection[str]) -> dict[str, Array]:
    """Those of the named tensors that the source holds."""
    with _found(source, wanted) as (origin, state, wrapper):
        found = (name for name in wanted if wrapper + name in state)
        return {name: to_numpy(f"{origin}: {name!r}", state[wrapper + name]) for name in found}


def spare_shapes(source: WeightSource, wanted: Collection[str]) -> dict[str, Shape]:
    """Of the tensors that `read_tensors` leaves behind."""
    with _found(source, wanted) as (_, state, wrapper):
        spare = sorted(set(state) - {wrapper + name for name in wanted}, key=str)
        return {key: tuple(getattr(state[key], "shape", ())) for key in spare}


@contextmanager
def _found(source: WeightSource, wanted: Collection[str]) -> Iterator[tuple[str, Mapping[Any, Any], str]]:
    """A name for errors, the state dict that has the most of the wanted keys, and the prefix of those."""
    if not isinstance(source, Mapping | str | os.PathLike):
        raise SpecError(f"weights: give a mapping or a file's path, not {type(source).__name__}")
    with (
        nullcontext(("weights", source)) if isinstance(source, Mapping) else opened(source) as (origin, whole)
    ):
        states: dict[tuple[str, ...], Mapping[Any, Any]] = {(): whole}
        if not _matches(whole, wanted)[0]:
            states |= _nested(whole)
        matches = {place: _matches(state, wanted) for place, state in states.items()}
        most = max(count for count, _ in matches.values())
        best, *others = (place for place, (count, _) in matches.items() if count == most)
        if not most:  # the largest has the keys that an error should show
            best = max(states, key=lambda place: len(states[place]))
        elif others:
            places = some_of(["#".join(place) for place in (best, *others)])
            example = "" if whole is source else f", as in {source}#{'#'.join(best)}"
            raise SpecError(f"{origin} has weights for this net under each of {places}; choose one{example}")
        yield origin, states[best], matches[best][1]


def _matches(state: Mapping[Any, Any], wanted: Collection[str]) -> tuple[int, str]:
    """How many of the wanted keys it has under its best prefix, and that prefix."""
    keys = [key for key in state if isinstance(key, str)]
    present = (prefix for prefix in _WRAPPERS if not prefix or any(key.startswith(prefix) for key in keys))
    counts = ((sum(prefix + key in state for key in wanted), prefix) for prefix in present)
    return max(counts, key=lambda each: each[0])


def _nested(whole: Mapping[Any, Any]) -> dict[tuple[str, ...], Mapping[Any, Any]]:
    """The dicts inside a dict, each once, by the keys that lead to them."""
    found: list[tuple[tuple[str, ...], Mapping[Any, Any]]] = [((), whole)]
    seen = {id(whole)}
    for place, outer in found:
        if isinstance(outer, dict) and len(place) < _DEEPEST_NESTING:
            for key, inner in outer.items():
                if isinstance(key, str) and isinstance(inner, Mapping) and id(inner) not in seen:
                    seen.add(id(inner))
                    found.append(((*place, key), inner))
    return dict(found)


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
