"""PyTorch modules, as specs. One table of ATen ops serves `convgen.compile` and the torch.compile backend."""

# Importing a file of ops registers their converters.
from convgen.frontends.torch import (  # noqa: F401
    attention,
    counting,
    elementwise,
    indexing,
    layers,
    rearranging,
    reductions,
    resampling,
    sliding,
)
from convgen.frontends.torch.module import read_module

__all__ = ["read_module"]
