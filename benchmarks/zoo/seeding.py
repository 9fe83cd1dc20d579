"""Weights with which a net's result depends on all of it.

With a library's own initial weights a deep net can ignore its input, and then agrees with any kernel.
"""

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from benchmarks.zoo.entry import Entry

# The least share of its spread by which a result must move when the input is drawn again.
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
    noises = [torch.randn(batch * samples, *rest, generator=random) for batch, *rest in shapes]
    # Each channel has a level of its own, since a global pool makes all plain noise alike.
    return [x + torch.randn(*x.shape[:2], *[1] * (x.ndim - 2), generator=random) for x in noises]


@torch.no_grad()
def responsive(entry: Entry) -> nn.Module:
    """In eval mode, with scales that matter and batch norms fitted to data. Its input is seen to matter."""
    torch.manual_seed(0)
    module = entry.build().eval()
    _open_branches(module, entry.least_gain)
    if norms := [each for each in module.modules() if isinstance(each, nn.modules.batchnorm._BatchNorm)]:
        for norm in norms:
            norm.train().momentum = 1.0
            # Centred on a ReLU's kink, a deep net turns float16's rounding alone into errors of 3%.
            if norm.affine:
                norm.bias.uniform_(0.5, 1.5)
                if norm.weight.min() < 0:  # scales that were drawn around 0 would drown in that bias
                    norm.weight.uniform_(0.5, 1.5)
        module(*example(entry, seed=1, samples=_FITTING_SAMPLES))
        module.eval()
    first, second = (flattened(module(*example(entry, seed))) for seed in (0, 2))
    if not (response := (first - second).norm() / (first - first.mean()).norm()) >= LEAST_RESPONSE:
        raise ValueError(f"another input moves the result by only {response:.1e} of its spread")
    return module


def _open_branches(module: nn.Module, least_gain: float) -> None:
    """Libraries start biases at 0, some scales at or near 0, and filters too small to rival a shortcut."""
    for key, tensor in module.named_parameters():
        if tensor.min() != tensor.max():
            continue
        if key.endswith("bias"):
            tensor.uniform_(-0.1, 0.1)
        elif tensor.max() >= 1 or key.endswith("gain"):
            tensor.uniform_(0.5, 1.5)
        else:
            tensor.uniform_(0.1, 0.4)
    for layer in module.modules():
        if isinstance(layer, nn.Linear | nn.modules.conv._ConvNd):
            gain = layer.weight.flatten(1).norm(dim=1).mean()
            layer.weight *= (least_gain / gain).clamp(min=1)


def influences(module: nn.Module, inputs: list[Tensor]) -> dict[str, float]:
    """For each filter in use, the share by which the result would move if its cells took random signs.

    That is to first order, and from one random projection of the result.
    """
    filters = {key: each for key, each in module.named_parameters() if each.squeeze().ndim > 1}
    result = flattened(module.requires_grad_()(*inputs))
    signs = torch.randn(result.shape, generator=torch.Generator().manual_seed(0)).sign()
    slopes = torch.autograd.grad(result @ signs, list(filters.values()), allow_unused=True)
    return {
        key: float(((slope * weight).norm() / result.norm()).detach())
        for (key, weight), slope in zip(filters.items(), slopes, strict=True)
        if slope is not None
    }


def flattened(results: object) -> Tensor:
    return torch.cat([torch.as_tensor(each).flatten().float() for each in pytree.tree_leaves(results)])
