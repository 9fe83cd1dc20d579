"""The workspace of a product whose sums are split between blocks. See templates/device/split_sums.cuh.j2."""

from dataclasses import replace

from convgen.ir.dtypes import DType
from convgen.kernels.core.cost import Usage, Work
from convgen.kernels.core.sizes import WARP
from convgen.kernels.core.tensor import Scratch
from convgen.kernels.core.work import BYTES_PER_TRIP
from convgen.program.target import Target

MOST_SPLITS = 32
FEWEST_STEPS = 2  # for one split


def useful_splits(target: Target, tiles: int, steps: int) -> list[int]:
    """The numbers of blocks worth sharing each tile's sum between: only 1 once tiles fill the GPU."""
    if tiles >= target.sm_count:
        return [1]
    most = min(steps // FEWEST_STEPS, MOST_SPLITS)
    filling = {min(blocks * target.sm_count // tiles, most) for blocks in (1, 2)}
    return sorted({1, *filling, *(splits // 2 for splits in filling)} - {0})


def with_join(work: Work, splits: int, sums: float) -> Work:
    """Each split stores a tile's sums and counts itself in. The last reads them all back."""
    if splits == 1:
        return work
    parts = Usage(instructions=2 * sums / WARP, l2_bytes=2 * sums * 4)
    return replace(
        work, stretches=(*work.stretches, parts), last_trips=3 + splits * sums * 4 / BYTES_PER_TRIP
    )


def split_scratch(splits: int, sums: int, tiles: int) -> dict[str, Scratch]:
    """A kernel's `parts` and `arrivals`, from the sums and the tiles of one sample. None without a split."""
    if splits == 1:
        return {}
    return {
        "parts": Scratch("parts", DType.FLOAT32, splits * sums),
        "arrivals": Scratch("arrivals", DType.INT32, tiles, zeroed=True),
    }
