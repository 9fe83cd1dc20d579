"""From a model's tensors, as they are at a call, to the weights of its net.

Most weights are such a tensor itself. What the importer worked out from them, as under `weight_norm`,
PyTorch works out again at each call, on the tensors' own device.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter, getitem
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from convgen.frontends.importing.finish import Written
from convgen.frontends.importing.opaque import Opaque, ValuesNeeded
from convgen.frontends.model import Outdated
from convgen.frontends.torch.autocast import OFF, present_autocast, under
from convgen.ir.shapes import Shape
from convgen.runtime.host_arrays import in_library_of, to_numpy


@dataclass(frozen=True, eq=False)
class _Step:
    """A tensor of the model, or a function's result. Its arguments may hold earlier steps."""

    place: Hashable = None
    function: Callable[..., Any] | None = None
    arguments: tuple[Any, ...] = ()
    keywords: tuple[tuple[str, Any], ...] = ()
    shape: Shape | None = None  # if values may decide it
    number: int = field(default_factory=count().__next__)


class _Op:
    """An ATen op that pickles."""

    def __init__(self, name: str) -> None:
        self._name, self._op = name, attrgetter(name)(torch.ops)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._op(*arguments, **keywords)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Op, (self._name,)


class Live(Opaque):
    """A tensor that follows from the model's, with the value that it has now."""

    def __init__(self, step: _Step, now: Any) -> None:
        self.step, self.now, self.shape = step, now, tuple(now.shape)

    @property
    def dtype(self) -> np.dtype[Any]:  # type: ignore[override]
        return to_numpy("a weight", torch.empty(0, dtype=self.now.dtype, device="cpu")).dtype

    def reshape(self, shape: Sequence[int] | int) -> "Live":
        wanted = np.broadcast_to(False, self.shape).reshape(shape).shape
        return self if wanted == self.shape else self._moved(torch.reshape, wanted)

    def transpose(self, axes: Sequence[int]) -> "Live":
        return self._moved(torch.permute, tuple(axes))

    def broadcast_to(self, shape: Sequence[int]) -> "Live":
        wanted = np.broadcast_to(np.broadcast_to(False, self.shape), shape).shape
        return self if wanted == self.shape else self._moved(torch.broadcast_to, wanted)

    def __getitem__(self, row: object) -> "Live":
        if not isinstance(row, int):
            raise ValuesNeeded
        return self._moved(torch.select, 0, row)

    def _moved(self, function: Callable[..., Any], *arguments: object) -> "Live":
        return Live(_Step(None, function, (self.step, *arguments)), function(self.now, *arguments))


class Following:
    """What one reading of a model learns of its tensors."""

    def __init__(self) -> None:
        self._device = None
        self._settled: dict[_Step, object] = {}

    def tensor(self, place: Hashable, tensor: Any, device: Any) -> Any:
        """One that is not on the model's device, such as a number on the CPU, settles."""
        live, self._device = Live(_Step(place), tensor.detach()), device
        return live if tensor.device == device else self.settled(live)

    def settled(self, live: Live) -> Any:
        """Its present value. The net then holds only for as long as that stays, so each call compares it."""
        self._settled[live.step] = _contents(live.now)
        return live.now

    def folded(self, function: Callable[..., Any], arguments: Any, keywords: Mapping[str, Any]) -> Any:
        """The result of an op on constants. It is live if one of those is."""
        given = (tuple(arguments), dict(keywords))
        now = pytree.tree_map_only(Live, lambda live: live.now, given)
        result = function(*now[0], **now[1])
        if not any(isinstance(leaf, Live) for leaf in pytree.tree_leaves(given)):
            return result
        steps, named = pytree.tree_map_only(Live, lambda live: live.step, given)
        if isinstance(function, torch._ops.OpOverload):  # a view would refuse a weight whose strides change
            function = _Op(str(function).replace("aten.view.default", "aten.reshape.default"))
        return self._wrapped(result, function, steps, tuple(named.items()))

    def finish(self, written: Written) -> tuple[Written, "Feed | None"]:
        """With the weights as they are now, and what gives them later, if anything in it can change."""
        weights: dict[str, Any] = written.weights
        live = {key: each.step for key, each in weights.items() if isinstance(each, Live)}
        if not live and not self._settled:
            return written, None
        like = torch.empty(0, device=self._device)
        kept = {key: in_library_of(like, np.array(each)) for key, each in weights.items() if key not in live}
        now = {key: to_numpy(key, each.now) if key in live else each for key, each in weights.items()}
        return Written(written.tables, now), Feed(live | kept, self._settled)

    def _wrapped(self, result: Any, function: Callable[..., Any], arguments: Any, keywords: Any = ()) -> Any:
        step = _Step(None, function, arguments, keywords, result.shape if torch.is_tensor(result) else None)
        if torch.is_tensor(result):
            return Live(step, result)
        if isinstance(result, list | tuple):
            return [self._wrapped(part, getitem, (step, position)) for position, part in enumerate(result)]
        self._settled[step] = _contents(result)  # a number, as from `item`
        return result


class Feed:
    """Gives a net's weights from the model's present tensors. It holds none of those."""

    def __init__(self, weights: Mapping[str, Any], settled: Mapping[_Step, object]) -> None:
        self._weights, self._settled = weights, settled
        steps = _in_order([*(each for each in weights.values() if isinstance(each, _Step)), *settled])
        self._sources = [step for step in steps if not step.function]
        self._derived = [step for step in steps if step.function]

    def __call__(self, tensor_at: Callable[[Any], Any]) -> dict[str, Any]:
        """Raises `Outdated` if a value that shaped the net has changed."""
        values = {step: tensor_at(step.place) for step in self._sources}

        def value(each: Any) -> Any:
            if isinstance(each, list | tuple):
                return list(map(value, each))
            return values[each] if isinstance(each, _Step) else each

        if self._derived:
            with torch.no_grad(), under(OFF) if present_autocast() else nullcontext():
                for step in self._derived:
                    assert step.function
                    keywords = {name: value(each) for name, each in step.keywords}
                    values[step] = result = step.function(*value(step.arguments), **keywords)
                    if step.shape is not None and result.shape != step.shape:
                        raise Outdated
        if any(_contents(values[step]) != before for step, before in self._settled.items()):
            raise Outdated
        return {key: value(each).resolve_neg() for key, each in self._weights.items()}


def _contents(value: Any) -> object:
    return to_numpy("a weight", value).tobytes() if torch.is_tensor(value) else repr(value)


def _in_order(last: Sequence[_Step]) -> list[_Step]:
    """These steps and all that they read, each after its arguments."""
    found, pending = set(last), list(last)
    while pending:
        read = {each for each in _read_by(pending.pop()) if each not in found}
        found |= read
        pending += read
    return sorted(found, key=lambda step: step.number)


def _read_by(step: _Step) -> Iterator[_Step]:
    return (leaf for leaf in pytree.tree_leaves((step.arguments, step.keywords)) if isinstance(leaf, _Step))
