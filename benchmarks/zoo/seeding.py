"""Weights with which a net's result depends on all of it.

With a library's own initial weights a deep net can ignore its input, and then agrees with any kernel.
"""

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from benchmarks.zoo.entry import Entry

# The least share of its size by which a result must move when the input is drawn again.
LEAST_RESPONSE = 0.1
_FITTING_SAMPLES = 8


def seeded(module: nn.Module, seed: int = 0) -> nn.Module:
    """In eval mode, with weights that keep the variance and norms that are not the identity."""
    random = torch.Generator().manual_seed(seed)
    for key, tensor in module.state_dict().items():
        if tensor.ndim > 1:
            tensor.normal_(0, (1.5 / tensor[0].numel()) ** 0.5, generator=random)
        elif tensor.is_floating_point():
            low, high = (0.5, 1.5) if key.endswith(("weight", "running_var")) else (-0.3, 0.3)
            tensor.uniform_(low, high, generator=random)
    return module.eval()


def example(entry: Entry, seed: int = 0, samples: int = 1) -> list[Tensor]:
    """An input for each of `forward`'s parameters, at `samples` times the entry's batch."""
    random = torch.Generator().manual_seed(seed)
    shapes = entry.input.values() if isinstance(entry.input, dict) else [entry.input]
    return [torch.randn(batch * samples, *rest, generator=random) for batch, *rest in shapes]


@torch.no_grad()
def responsive(entry: Entry) -> nn.Module:
    """In eval mode, with scales that matter and batch norms fitted to data. Its input is seen to matter."""
    torch.manual_seed(0)
    module = entry.build().eval()
    for key, tensor in module.named_parameters():
        is_scale = key.endswith(("weight", "gamma", "layer_scale")) and tensor.squeeze().ndim == 1
        if is_scale and tensor.min() == tensor.max():  # some start at or near 0, which shuts their branch
            tensor.uniform_(0.5, 1.5) if tensor.max() >= 1 else tensor.uniform_(0.1, 0.4)
    if norms := [each for each in module.modules() if isinstance(each, nn.modules.batchnorm._BatchNorm)]:
        for norm in norms:
            norm.train().momentum = 1.0
            # Centred on a ReLU's kink, a deep net turns float16's rounding alone into errors of 3%.
            if norm.affine:
                norm.bias.uniform_(0.5, 1.5)
        module(*example(entry, seed=1, samples=_FITTING_SAMPLES))
        module.eval()
    first, second = (flattened(module(*example(entry, seed))) for seed in (0, 2))
    if not (response := (first - second).norm() / first.norm()) >= LEAST_RESPONSE:
        raise ValueError(f"another input moves the result by only {response:.1e} of its size")
    return module


def flattened(results: object) -> Tensor:
    return torch.cat([torch.as_tensor(each).flatten().float() for each in pytree.tree_leaves(results)])
