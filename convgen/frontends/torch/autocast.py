"""Autocast. A trace under it holds every cast, so the traced ops are read and run with it off."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

# Each kind of device for which autocast is on, with its narrow type.
Autocast = tuple[tuple[str, Any], ...]
OFF: Autocast = ()
_DEVICES = ("cpu", "cuda")


def present_autocast() -> Autocast:
    if not torch._C._is_any_autocast_enabled():
        return OFF
    return tuple(
        (kind, torch.get_autocast_dtype(kind)) for kind in _DEVICES if torch.is_autocast_enabled(kind)
    )


@contextmanager
def under(autocast: Autocast) -> Iterator[None]:
    """With no cache of cast weights, which would carry a stand-in from one trace into the next."""
    before = [(kind, torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in _DEVICES]
    caches, types = torch.is_autocast_cache_enabled(), dict(autocast)
    try:
        _switch([(kind, kind in types, types.get(kind, dtype)) for kind, _, dtype in before], caches=False)
        yield
    finally:
        _switch(before, caches)


def _switch(settings: list[tuple[str, bool, Any]], caches: bool) -> None:
    torch.set_autocast_cache_enabled(caches)
    for kind, is_on, dtype in settings:
        torch.set_autocast_enabled(kind, is_on)
        torch.set_autocast_dtype(kind, dtype)
