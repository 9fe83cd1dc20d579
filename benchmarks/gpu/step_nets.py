"""ResNet-50 and ConvNeXt-T, since a GPU machine may have nothing but PyTorch."""

from typing import Any

import torch
from torch import nn

CLASSES = 1000


class Sum(nn.Module):
    def __init__(self, branch: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.branch, self.shortcut = branch, shortcut

    def forward(self, x: Any) -> Any:
        return self.branch(x) + self.shortcut(x)


class PerPixel(nn.Sequential):
    """Its layers see the channels as the last axis."""

    def forward(self, x: Any) -> Any:
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


class Scale(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.factors = nn.Parameter(torch.full((width,), 1e-6))

    def forward(self, x: Any) -> Any:
        return x * self.factors


def resnet50() -> nn.Module:
    def normed(inputs: int, outputs: int, kernel: int = 1, stride: int = 1) -> nn.Module:
        return nn.Sequential(
            nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs)
        )

    relu, inputs = nn.ReLU(inplace=True), 64
    layers = [normed(3, inputs, 7, 2), relu, nn.MaxPool2d(3, 2, 1)]
    for stage, blocks in enumerate((3, 4, 6, 3)):
        for block in range(blocks):
            width, outputs, stride = 64 << stage, 256 << stage, 2 if stage and not block else 1
            branch = [
                normed(inputs, width),
                relu,
                normed(width, width, 3, stride),
                relu,
                normed(width, outputs),
            ]
            shortcut = nn.Identity() if block else normed(inputs, outputs, 1, stride)
            layers += [Sum(nn.Sequential(*branch), shortcut), relu]
            inputs = outputs
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, CLASSES))


def convnext_tiny() -> nn.Module:
    layers = [nn.Conv2d(3, 96, 4, 4), PerPixel(nn.LayerNorm(96))]
    for stage, blocks in enumerate((3, 3, 9, 3)):
        width = 96 << stage
        if stage:
            layers += [PerPixel(nn.LayerNorm(width // 2)), nn.Conv2d(width // 2, width, 2, 2)]
        for _ in range(blocks):
            mixer = [nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)]
            branch = nn.Sequential(
                nn.Conv2d(width, width, 7, padding=3, groups=width), PerPixel(*mixer, Scale(width))
            )
            layers.append(Sum(branch, nn.Identity()))
    return nn.Sequential(
        *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.LayerNorm(width), nn.Linear(width, CLASSES)
    )


NETS = {"resnet50": resnet50, "convnext_tiny": convnext_tiny}
