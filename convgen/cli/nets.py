"""A command's source as a net."""

import os

from convgen import api
from convgen.cli import options
from convgen.errors import SpecError
from convgen.net import Net


def open_net(
    source: str,
    weights: str | None,
    device: str,
    arch: str | None = None,
    dtype: str | None = None,
    input_shape: list[str] | None = None,
) -> Net:
    """A generated folder gives the kernels that lie in it; anything else is compiled."""
    if not os.path.isdir(source):
        shapes = options.input_shapes(input_shape)
        return api.compile(source, weights, input=shapes, dtype=dtype, arch=arch, device=device)
    if arch or dtype or input_shape:
        raise SpecError(f"{source} has its arch, dtype and shapes built in; pass them to `convgen build`")
    return api.load(source, weights, device=device)
