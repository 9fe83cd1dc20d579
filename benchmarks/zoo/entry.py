"""An architecture with its input shapes, and the ways to get one from a library."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from convgen.ir.shapes import Shape


@dataclass(frozen=True)
class Entry:
    build: Callable[[], nn.Module]
    input: Shape | dict[str, Shape] = (1, 3, 64, 64)  # several go under the names of `forward`'s parameters
    least_gain: float = 1.0  # `responsive` scales weaker filters up to this
    dtype: str = "float16"  # in which it is compared with PyTorch

    def at(self, *shape: int) -> "Entry":
        return replace(self, input=shape)


class Call(nn.Module):
    """A module that is called through a function, to pick its method or a part of its result."""

    def __init__(self, module: nn.Module, function: Callable[[Any, Tensor], Any]) -> None:
        super().__init__()
        self.module, self.function = module, function

    def forward(self, x: Tensor) -> Any:
        return self.function(self.module, x)


def from_torchvision(name: str, pick: Callable[[Any], nn.Module] = lambda m: m, **options: object) -> Entry:
    def build() -> nn.Module:
        import torchvision

        return pick(torchvision.models.get_model(name, weights=None, **options))

    return Entry(build)


def from_timm(name: str) -> Entry:
    def build() -> nn.Module:
        import timm

        return timm.create_model(name, pretrained=False)

    return Entry(build)
