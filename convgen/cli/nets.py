"""A command's source as a net."""

import os
from pathlib import Path

from convgen import api
from convgen.cli import options
from convgen.errors import SpecError
from convgen.export.manifest import read_manifest
from convgen.net.net import Net
from convgen.program.target import PORTABLE, Target, target_named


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


def target_of(source: str, arch: str | None) -> Target:
    """For a command that needs no GPU. A generated folder keeps the arch that it was built for."""
    if not arch and os.path.isdir(source):
        arch = read_manifest(Path(source)).program.arch
    return target_named(arch) if arch else PORTABLE
