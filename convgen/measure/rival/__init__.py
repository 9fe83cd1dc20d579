"""The same net in PyTorch, whose convolutions are cuDNN's, written as a careful user would write it.

Batch norm is folded, elementwise steps work in place, and a 1D layer runs as a 2D one so that it can be
channels-last too. Importing this package imports PyTorch.
"""

# Importing them registers their ops.
from convgen.measure.rival import indexing, resampling, sliding  # noqa: F401
from convgen.measure.rival.network import Folded, Rival, Variant
from convgen.measure.rival.ops import NoRival

__all__ = ["Folded", "NoRival", "Rival", "Variant"]
