"""Constants that are repeated for every sample, such as a mask of ones and the positions that follow from it.

They are folded like other constants, but for one sample, as long as the batch stays alone on axis 0.
"""

from typing import Any

import torch

from convgen.frontends.torch.sizes import SYMBOLIC, TracedSizes

# These take a shape, which may hold the batch.
_SHAPED = "expand full new_full new_ones new_zeros ones repeat reshape view _unsafe_view zeros"
# If one of these leaves the batch where it was, it has kept the samples apart.
_OTHERS = "_to_copy cat embedding ones_like permute select slice stack transpose unsqueeze zeros_like"


def folds_for_one_sample(node: Any, traced: TracedSizes) -> bool:
    """For an op that reads only constants, sizes and repeated constants."""
    name, result = node.target.overloadpacket.__name__, node.meta.get("val")
    if not torch.is_tensor(result) or not result.ndim or not traced.is_batch(result.shape[0]):
        return False
    if any(isinstance(size, torch.SymInt) for size in result.shape[1:]):
        return False
    sizes = [each for each in node.all_input_nodes if isinstance(each.meta.get("val"), SYMBOLIC)]
    if name in _SHAPED.split():
        is_filled_with_size = any(argument in sizes for argument in node.args)
        return not is_filled_with_size and all(traced.is_batch(size.meta["val"]) for size in sizes)
    is_along_sample = name == "cumsum" and node.args[1] % result.ndim > 0
    is_known = is_along_sample or name in _OTHERS.split() or torch.Tag.pointwise in node.target.tags
    return is_known and not sizes
