"""A module for each group of instructions. Importing one registers its handlers."""

from convgen.emulator.instructions import (
    atomic,
    bitwise,
    compare,
    control,
    convert,
    floating,
    integer,
    matrix,
    memory,
    move,
    synchronise,
    warp,
)

__all__ = [
    "atomic",
    "bitwise",
    "compare",
    "control",
    "convert",
    "floating",
    "integer",
    "matrix",
    "memory",
    "move",
    "synchronise",
    "warp",
]
