"""Buffers that hold one number, such as a stride or a flag, on which a module's Python code decides."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from convgen.errors import SpecError
from convgen.frontends.torch.state import is_dense


def lacked_a_value(error: SpecError) -> bool:
    return isinstance(error.__cause__, GuardOnDataDependentSymNode)


def lone_numbers(module: Any) -> dict[str, Any]:
    """By their keys. A batch norm's counter decides nothing in eval mode."""
    return {
        key: buffer
        for key, buffer in module.named_buffers(remove_duplicate=False)
        if is_dense(buffer) and buffer.numel() == 1 and not key.endswith("num_batches_tracked")
    }


@contextmanager
def known_to_trace(module: Any, numbers: dict[str, Any]) -> Iterator[None]:
    """A trace knows no buffer's value, but does know that of a tensor which the call itself makes."""
    owners = {key: module.get_submodule(key.rpartition(".")[0])._buffers for key in numbers}
    names = {key: key.rpartition(".")[2] for key in numbers}
    values = {key: buffer.tolist() for key, buffer in numbers.items()}
    swapped: dict[str, tuple[Any, Any]] = {}

    def swap(*_: object) -> None:
        for key, buffer in numbers.items():
            made = torch.tensor(values[key], dtype=buffer.dtype, device=buffer.device)
            swapped[key], owners[key][names[key]] = (owners[key][names[key]], made), made

    def swap_back(*_: object) -> None:
        for key, (own, made) in reversed(swapped.items()):
            if owners[key][names[key]] is not made or made._version:
                raise SpecError(f"it changes {key!r} when it runs, and a net has no state")
            owners[key][names[key]] = own

    with module.register_forward_pre_hook(swap, prepend=True), module.register_forward_hook(swap_back):
        yield
