"""A module's state: its weights, and whatever else its `forward` may read from it.

That is the attributes of the module, of the modules under it, and of the plain records that they hold, such
as a configuration. Any other object is known by its identity alone.

Parameters, buffers and all tensors off the CPU are weights, whose values a net reads at each call. The code
that is traced can turn any other tensor into numbers unseen, so a look takes in its values.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum
from functools import reduce
from operator import getitem
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch._subclasses import FakeTensor

from convgen.frontends.torch.eager import TRACING

_SCALARS = frozenset((type(None), bool, int, float, str, bytes))
_MAPPINGS, _COLLECTIONS = (dict, OrderedDict), (list, tuple, set)
_DATA = (torch.Tensor, torch.Size, torch.dtype, torch.device, np.ndarray, np.generic, Enum, PurePath)
_DEPTH = 8  # of containers and records, which may hold themselves

# An object with attributes, its class, and a copy of those attributes.
Part = tuple[Any, type, dict[str, Any]]
# Such an object, and then the keys that lead from its attributes to a weight.
Place = tuple[Any, ...]


class Snapshot:
    """The state as it is now, with its tensors on the CPU."""

    def __init__(self, module: Any, replacements: Mapping[int, Any]) -> None:
        """`replacements` are values for some of the tensors, by their ids."""

        def saved(value: Any) -> Any:
            if is_dense(value):
                given = replacements.get(id(value))
                copy = value.detach().to("cpu", copy=True) if given is None else given
                return _Saved(copy, value.device, isinstance(value, torch.nn.Parameter))
            return value.copy() if isinstance(value, np.ndarray) else value

        with TRACING:
            self.module, self._parts = module, _parts(module, _once(saved))

    @contextmanager
    def restored(self) -> Iterator[Any]:
        """The module itself, put back for a while: hooks and closures would look past a copy."""
        restore = _once(lambda value: value.tensor() if isinstance(value, _Saved) else value)
        with TRACING:
            present = [(part, type(part), dict(vars(part))) for part, _, _ in self._parts]
            try:
                for part, kind, attributes in self._parts:
                    _become(part, kind, _mapped(attributes, restore))
                yield self.module
            finally:
                for part, kind, attributes in present:
                    _become(part, kind, attributes)


def look_at(module: Any) -> object:
    """Equal to an earlier look for as long as the state is the same."""
    buffers, numbers = _buffers_of(module), dict[int, int]()

    def seen(value: Any) -> object:
        if is_dense(value):
            form = value.shape, value.dtype, value.device, numbers.setdefault(id(value), len(numbers))
            return form, None if _is_weight(value, buffers) else _bytes_of(value)
        return (value.shape, value.dtype, value.tobytes()) if isinstance(value, np.ndarray) else _Same(value)

    with TRACING:
        parts = _parts(module, seen)
        return [(kind, held | {"training": _Mode(held.get("training"))}) for _, kind, held in parts]


def weights_of(module: Any) -> list[tuple[Place, Any]]:
    """Each with a place that holds for as long as the state is the same."""
    buffers = _buffers_of(module)

    def within(value: Any, place: Place) -> Iterator[tuple[Place, Any]]:
        if is_dense(value) and _is_weight(value, buffers):
            yield place, value
        elif isinstance(value, dict | list | tuple) and len(place) <= _DEPTH:
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                yield from within(item, (*place, key))

    with TRACING:
        parts = _parts(module, lambda value: value)
        return [found for part, _, _ in parts for found in within(vars(part), (part,))]


def weight_at(place: Place) -> Any:
    return reduce(getitem, place[1:], vars(place[0]))


def _buffers_of(module: Any) -> set[int]:
    return set(map(id, module.buffers()))


def _is_weight(tensor: Any, buffers: set[int]) -> bool:
    return isinstance(tensor, torch.nn.Parameter) or id(tensor) in buffers or not tensor.is_cpu


def _bytes_of(tensor: Any) -> bytes:
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    # Not reshape, which leaves a lone element any stride.
    return bytes(dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy())


@dataclass(frozen=True, eq=False)
class _Saved:
    values: Any
    device: Any
    is_parameter: bool

    def tensor(self) -> Any:
        moved = self.values.to(self.device)
        return torch.nn.Parameter(moved, requires_grad=False) if self.is_parameter else moved


@dataclass(frozen=True, eq=False)
class _Mode:
    """A net is for inference: it follows a module out of training, but not back into it."""

    training: object

    def __eq__(self, earlier: object) -> bool:
        return isinstance(earlier, _Mode) and self.training in (True, earlier.training)


class _Same:
    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self.value is other.value


def _parts(module: Any, change: Callable[[Any], Any]) -> list[Part]:
    """`change` gives what stands for each value that is neither a scalar nor a container."""
    found, known = [module], {id(module)}

    def visit(value: Any) -> Any:
        if id(value) not in known and (isinstance(value, torch.nn.Module) or _is_record(value)):
            known.add(id(value))
            found.append(value)
        return change(value)

    return [(part, type(part), _mapped(vars(part), visit)) for part in found]  # which grows meanwhile


def _mapped(value: Any, change: Callable[[Any], Any], depth: int = _DEPTH) -> Any:
    kind = type(value)
    if kind in _SCALARS:
        return value
    if kind in _MAPPINGS and depth:
        return (
            kind({key: _mapped(item, change, depth - 1) for key, item in value.items()}) if value else kind()
        )
    if kind in _COLLECTIONS and depth and (kind is not set or _SCALARS.issuperset(map(type, value))):
        return kind([_mapped(item, change, depth - 1) for item in value])
    if isinstance(value, tuple) and hasattr(kind, "_make") and depth:  # a named tuple
        return kind._make(_mapped(item, change, depth - 1) for item in value)
    return change(value)


def _is_record(value: Any, depth: int = _DEPTH) -> bool:
    """Whether it holds data alone. What holds a lock, a file or a trainer is not ours to put back."""
    if callable(value) or torch.is_tensor(value) or not isinstance(getattr(value, "__dict__", None), dict):
        return False
    leaves: list[Any] = []
    _mapped(vars(value), leaves.append)
    return all(isinstance(leaf, _DATA) or (depth and _is_record(leaf, depth - 1)) for leaf in leaves)


def is_dense(value: Any) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and not (isinstance(value, FakeTensor) or torch.nn.parameter.is_lazy(value))
        and value.layout is torch.strided
        and not (value.is_meta or value.is_quantized or value.is_nested)
    )


def _once(change: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """So that what is held in two places stays one thing."""
    results: dict[int, Any] = {}

    def changed(value: Any) -> Any:
        if id(value) not in results:
            results[id(value)] = change(value)
        return results[id(value)]

    return changed


def _become(part: Any, kind: type, attributes: Mapping[str, Any]) -> None:
    if type(part) is not kind:  # a parametrization gives a module a class of its own
        part.__class__ = kind
    for name in vars(part).keys() - attributes.keys():
        del vars(part)[name]
    vars(part).update(attributes)
