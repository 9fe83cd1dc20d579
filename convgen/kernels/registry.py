"""Every family, in the order in which `auto` asks them."""

from typing import Any

from convgen.kernels.direct import Direct
from convgen.kernels.elementwise import Map
from convgen.kernels.family import Family

FAMILIES: tuple[Family[Any, Any], ...] = (
    # Convolutions, from the most special to the most general.
    Direct(),
    # Everything else.
    Map(),
)
