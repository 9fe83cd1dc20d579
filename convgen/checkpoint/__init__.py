"""A net's weights: loaded from a file or a hub, or seeded, and packed for its kernels."""

from convgen.checkpoint.loading import (
    Checkpoint,
    UnstatedWeightType,
    WeightSource,
    coding_fault,
    load_checkpoint,
    read_tensors,
    spare_shapes,
)
from convgen.checkpoint.packing import WeightOverflow, join_buffers, pack_buffers, pack_weights
from convgen.checkpoint.seeding import seeded_checkpoint

__all__ = [
    "Checkpoint",
    "UnstatedWeightType",
    "WeightOverflow",
    "WeightSource",
    "coding_fault",
    "join_buffers",
    "load_checkpoint",
    "pack_buffers",
    "pack_weights",
    "read_tensors",
    "seeded_checkpoint",
    "spare_shapes",
]
