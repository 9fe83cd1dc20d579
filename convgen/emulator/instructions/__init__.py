"""A module for each group of instructions. Importing one registers its handlers."""

from convgen.emulator.instructions import (
    atomic,
    bitwise,
    bulk,
    compare,
    control,
    convert,
    floating,
    integer,
    matrix,
    mbarrier,
    memory,
    move,
    synchronise,
    warp,
    wgmma,
)

__all__ = [
    "atomic",
    "bitwise",
    "bulk",
    "compare",
    "control",
    "convert",
    "floating",
    "integer",
    "matrix",
    "mbarrier",
    "memory",
    "move",
    "synchronise",
    "warp",
    "wgmma",
]
