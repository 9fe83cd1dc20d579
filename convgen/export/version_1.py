"""Manifests of version 1, which 0.1.0 wrote. They gave each size as a table, not as text."""

from typing import Any

from convgen.ir.size import BATCH
from convgen.program.records import persistent_grid


def migrated(content: dict[str, Any]) -> dict[str, Any]:
    """The same content as version 2. It is changed in place."""
    program = content["program"]
    program["spreads_nans"] = True
    for buffer in program["buffers"].values():
        buffer.update(size=_size(**buffer["size"]), offset=_size(**buffer["offset"]))
    for group in program["groups"]:
        for launch in group["launches"]:
            launch.update(grid=_size(**launch["grid"]), arguments=list(map(_argument, launch["arguments"])))
    return content


def _argument(argument: dict[str, Any]) -> object:
    if "base" in argument:
        return argument | {"sizes": [_size(**size) for size in argument["sizes"]]}
    return argument if "buffer" in argument else _size(**argument)


def _size(per_sample: int = 0, constant: int = 0, divisor: int = 1, times: int = 1, per_sm: int = 0) -> str:
    size = (BATCH * per_sample + constant).tiles(divisor) * times
    return str(persistent_grid(size, per_sm) if per_sm else size)
