"""The workspace of a product whose sums are split between blocks. See templates/device/split_sums.cuh.j2."""

from convgen.ir.dtypes import DType
from convgen.kernels.core.tensor import Scratch


def split_scratch(splits: int, sums: int, tiles: int) -> dict[str, Scratch]:
    """A kernel's `parts` and `arrivals`, from the sums and the tiles of one sample. None without a split."""
    if splits == 1:
        return {}
    return {
        "parts": Scratch("parts", DType.FLOAT32, splits * sums),
        "arrivals": Scratch("arrivals", DType.INT32, tiles, zeroed=True),
    }
