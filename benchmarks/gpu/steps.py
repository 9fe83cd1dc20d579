"""A training step, converted and plain: bfloat16 autocast, channels-last, and SGD with momentum."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.gpu.step_nets import CLASSES, NETS
from convgen.ir.dtypes import DType
from convgen.measure.bench import WrongResult
from convgen.measure.cudnn import working_on
from convgen.runtime.gpu.timing import Contender, race
from convgen.runtime.selection import gpu_named
from convgen.torch_backend import convert, placements

SHAPE = (128, 3, 224, 224)
MOST_ERROR = 2**-5  # of a tensor's largest value; both sides round to eight bits


def check_layers(name: str, device: str, share: int = 0, shares: int = 1) -> None:
    """One share of the net's distinct convolutions. Each is compiled at the size at which it first comes."""
    for layer, shape in _layers(name)[share::shares]:
        plain = layer.to(device, memory_format=torch.channels_last)
        x = _pictures(shape, device).requires_grad_()
        results, dy = [], None
        for each in (plain, convert(copy.deepcopy(plain))):
            with torch.autocast(x.device.type, torch.bfloat16):
                y = each(x)
            dy = torch.randn_like(y) if dy is None else dy
            results.append([y.detach(), *torch.autograd.grad(y, [x, *each.parameters()], dy)])
        roles = ("result", "input's gradient", "weight's gradient", "bias's gradient")
        for role, wanted, found in zip(roles, *results, strict=False):
            if not (found - wanted).abs().max() <= MOST_ERROR * wanted.abs().max():
                raise WrongResult(f"the {role} of {layer} at {shape} differs from PyTorch's")
    _require_convgen()


def race_steps(name: str, device: str) -> dict[str, float]:
    """Each whole step is one CUDA graph."""
    with working_on(gpu := gpu_named(device), DType.BFLOAT16), torch.enable_grad():
        contenders = {side: _captured(step) for side, step in steps_of(name, device).items()}
        _require_convgen()
        return race(gpu, contenders)


def steps_of(name: str, device: str) -> dict[str, Callable[[], Any]]:
    """Each gives its loss."""
    plain = NETS[name]().to(device, memory_format=torch.channels_last)
    x, labels = _pictures(SHAPE, device), torch.randint(CLASSES, SHAPE[:1], device=device)

    def step_of(model: nn.Module) -> Callable[[], Any]:
        optimiser = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)

        def step() -> Any:
            optimiser.zero_grad()
            with torch.autocast(x.device.type, torch.bfloat16, cache_enabled=False):
                loss = F.cross_entropy(model(x), labels)
            loss.backward()
            optimiser.step()
            return loss.detach()

        return step

    return {"convgen": step_of(convert(copy.deepcopy(plain))), "cudnn": step_of(plain)}


def _captured(step: Callable[[], Any]) -> Contender:
    for _ in range(3):  # compiling, cuDNN's search and the optimiser's state cannot be captured
        step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        step()

    def replay(step: object = step) -> None:  # the graph reads its model's memory
        graph.replay()

    return Contender(replay)


def _layers(name: str) -> list[tuple[nn.Module, tuple[int, ...]]]:
    model, found = NETS[name](), {}

    def see(layer: nn.Module, inputs: tuple[Any, ...]) -> None:
        found.setdefault(repr(layer), (layer, (SHAPE[0], *inputs[0].shape[1:])))

    hooks = [each.register_forward_pre_hook(see) for each in model.modules() if isinstance(each, nn.Conv2d)]
    with torch.no_grad():
        model.eval()(torch.zeros(1, *SHAPE[1:]))
    for hook in hooks:
        hook.remove()
    return list(found.values())


def _pictures(shape: tuple[int, ...], device: str) -> Any:
    return torch.randn(shape, device=device).contiguous(memory_format=torch.channels_last)


def _require_convgen() -> None:
    if stayed := [str(placement) for placement in placements() if placement.where == "pytorch"]:
        raise WrongResult("; ".join(stayed))
