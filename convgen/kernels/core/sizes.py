"""The sizes that the hardware fixes, and the arithmetic that families do with them."""

from convgen.ir.shapes import Shape, ceil_div

WARP = 32
MOST_REGISTERS = 255  # of one thread
CHUNK_BYTES = 16  # the most that a thread moves at once
SECTOR = 32  # bytes: the least that moves between an SM and L2
LINE = 128  # bytes: the most that L1 serves in one turn


def power_of_two_above(count: int) -> int:
    return 1 << (count - 1).bit_length()


def even_share(count: int, most: int) -> int:
    """The size of the fewest equal parts, of at most `most` each, that cover `count`."""
    return ceil_div(count, ceil_div(count, most))


def in_2d(sizes: Shape, fill: int = 1) -> Shape:
    return (fill,) * (2 - len(sizes)) + sizes


def in_3d(sizes: Shape, fill: int = 1) -> Shape:
    return (fill,) * (3 - len(sizes)) + sizes
