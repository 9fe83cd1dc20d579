"""The named sizes at which a net is checked, when no input gives them."""

from convgen.ir.named_sizes import NamedSizes, Values
from convgen.program.records import Program


def sizes_to_try(program: Program) -> list[Values]:
    """The least, the typical and an awkward one, each once. A net of fixed sizes has only the empty one."""
    sizes = program.sizes
    tried: list[Values] = []
    for values in (sizes.nearest({each.name: each.least for each in sizes}), sizes.typical, _awkward(sizes)):
        tried += [values] * (values not in tried)
    return tried


def _awkward(sizes: NamedSizes) -> Values:
    """One past a power of two, so odd and one past the edge of every smaller tile. No two names are equal.

    Where the promises and rules forbid that, it is the nearest size that they allow.
    """
    wanted: dict[str, int] = {}
    for each in sizes:
        edge = 1 << max((each.typical - 1).bit_length() - 1, 1)
        value = edge + each.multiple_of
        while value in wanted.values() or value == each.typical:
            value += 2 * each.multiple_of
        wanted[each.name] = value
    return sizes.nearest(wanted)
