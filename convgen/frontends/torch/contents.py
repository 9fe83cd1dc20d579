"""Whether weights have changed. A write through .data leaves no mark, so only their bytes can tell."""

from collections.abc import Iterable
from typing import Any

import torch


class Contents:
    """A copy of some tensors' bytes, in one piece for each device."""

    def __init__(self, tensors: Iterable[Any]) -> None:
        flat = [tensor.detach().contiguous().reshape(-1).view(torch.uint8) for tensor in tensors]
        devices = dict.fromkeys(part.device for part in flat)
        self._pieces = {on: torch.cat([part for part in flat if part.device == on]) for on in devices}

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Contents)
            and self._pieces.keys() == other._pieces.keys()
            and all(torch.equal(piece, other._pieces[on]) for on, piece in self._pieces.items())
        )


def contents_of(module: Any) -> Contents:
    return Contents([*module.parameters(), *module.buffers()])
