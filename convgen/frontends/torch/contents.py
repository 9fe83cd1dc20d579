"""Whether weights have changed. A write through .data leaves no mark, so only their bytes can tell."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch

_kept: weakref.WeakValueDictionary[int, "Contents"] = weakref.WeakValueDictionary()


class Contents:
    """A copy of some tensors' bytes, in one piece for each device."""

    def __init__(self, tensors: Iterable[Any]) -> None:
        flat = list(map(_bytes_of, tensors))
        devices = dict.fromkeys(part.device for part in flat)
        self._pieces = {on: torch.cat([part for part in flat if part.device == on]) for on in devices}

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Contents)
            and self._pieces.keys() == other._pieces.keys()
            and all(torch.equal(piece, other._pieces[on]) for on, piece in self._pieces.items())
        )

    def shared(self) -> "Contents":
        """An equal copy that is being kept already, or else this one."""
        others = (reference() for reference in _kept.valuerefs())
        return next((other for other in others if other == self), None) or _kept.setdefault(id(self), self)


def _bytes_of(tensor: Any) -> Any:
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    # Not reshape, which leaves a lone element any stride.
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
