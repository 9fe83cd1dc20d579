"""A command's source as a net."""

import os
from pathlib import Path

from convgen import api
from convgen.cli.options import Overrides
from convgen.errors import SpecError
from convgen.export.manifest import read_manifest
from convgen.net.net import Net
from convgen.program.target import PORTABLE, target_named
from convgen.runtime.selection import EMULATOR


def open_net(source: str, weights: str | None, device: str, overrides: Overrides) -> Net:
    """A generated folder gives the kernels that lie in it; anything else is compiled."""
    if not os.path.isdir(source):
        arch, dtype, layout, *_ = overrides
        shapes, sizes = overrides.shapes, overrides.sizes
        return api.compile(
            source, weights, input=shapes, sizes=sizes, dtype=dtype, layout=layout, arch=arch, device=device
        )
    if any(overrides):
        raise SpecError(
            f"{source} has its arch, dtype, layout and shapes built in; pass them to `convgen build`"
            + ". A named size takes its value from --input" * bool(overrides.size)
        )
    return api.load(source, weights, device=device)


def plan_net(source: str, weights: str | None, overrides: Overrides) -> Net:
    """For a command that needs no GPU. A generated folder stands for its spec, and keeps its arch."""
    model = api.read_model(source, overrides.shapes, weights, overrides.sizes)
    arch = overrides.arch or (_arch_of(source) if model.is_generated else PORTABLE.name)
    return api.compile_model(model, overrides.dtype, overrides.layout, target_named(arch), EMULATOR)


def is_folder_as_built(source: str, overrides: Overrides) -> bool:
    """Whether the source is a generated folder, and the options ask for no other kernels than it has."""
    if not os.path.isdir(source) or any(overrides._replace(arch=None)):
        return False
    return not overrides.arch or target_named(overrides.arch).name == _arch_of(source)


def _arch_of(folder: str) -> str:
    return read_manifest(Path(folder)).program.arch
