"""Networks that give an answer for each pixel."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.zoo.entry import Call, Entry, from_torchvision


class UNet(nn.Module):
    def __init__(
        self,
        width: int = 32,
        depth: int = 4,
        classes: int = 2,
        rank: int = 2,
        norm: Callable[[int], nn.Module] = nn.BatchNorm2d,
        activation: Callable[[], nn.Module] = nn.ReLU,
    ) -> None:
        super().__init__()
        conv, grow, pool = (getattr(nn, f"{kind}{rank}d") for kind in ("Conv", "ConvTranspose", "MaxPool"))

        def pair(inputs: int, outputs: int) -> nn.Module:
            steps = ((conv(n, outputs, 3, padding=1), norm(outputs), activation()) for n in (inputs, outputs))
            return nn.Sequential(*(layer for step in steps for layer in step))

        widths = [width * 2**level for level in range(depth + 1)]
        self.down = nn.ModuleList(map(pair, [3, *widths], widths))
        self.grow = nn.ModuleList(grow(2 * w, w, 2, 2) for w in widths[-2::-1])
        self.up = nn.ModuleList(pair(2 * w, w) for w in widths[-2::-1])
        self.pool, self.head = pool(2), conv(width, classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = [self.down[0](x)]
        for pair in self.down[1:]:
            skips.append(pair(self.pool(skips[-1])))
        x = skips.pop()
        for grow, pair in zip(self.grow, self.up, strict=True):
            x, skip = grow(x), skips.pop()
            lacking = [skip.shape[axis] - x.shape[axis] for axis in reversed(range(2, x.ndim))]
            x = F.pad(x, [cells for after in lacking for cells in (0, after)])
            x = pair(torch.cat([skip, x], 1))
        return self.head(x)


def segformer() -> nn.Module:
    from transformers import SegformerConfig, SegformerForSemanticSegmentation

    return Call(SegformerForSemanticSegmentation(SegformerConfig(depths=[1] * 4)), lambda m, x: m(x).logits)


def upernet() -> nn.Module:
    from transformers import ConvNextConfig, UperNetConfig, UperNetForSemanticSegmentation

    stages = [f"stage{number}" for number in (1, 2, 3, 4)]
    backbone = ConvNextConfig(depths=[1] * 4, hidden_sizes=[16, 32, 64, 128], out_features=stages)
    config = UperNetConfig(backbone_config=backbone, hidden_size=32, use_auxiliary_head=False)
    return Call(UperNetForSemanticSegmentation(config), lambda m, x: m(x).logits)


class OpticalFlow(nn.Module):
    def __init__(self) -> None:
        from torchvision.models.optical_flow import raft_small

        super().__init__()
        self.raft = raft_small()

    def forward(self, before: Tensor, after: Tensor) -> Tensor:
        return self.raft(before, after, num_flow_updates=1)[-1]


_small_unet = partial(UNet, width=16, depth=2, classes=4, activation=nn.LeakyReLU)

ENTRIES = {
    "unet2d": Entry(_small_unet, (1, 3, 32, 32)),
    "nnunet3d": Entry(
        partial(_small_unet, rank=3, norm=partial(nn.InstanceNorm3d, affine=True)), (1, 3, 16, 16, 16)
    ),
    "deeplabv3_mbv3": from_torchvision("deeplabv3_mobilenet_v3_large", weights_backbone=None),
    "lraspp": from_torchvision("lraspp_mobilenet_v3_large", weights_backbone=None),
    "fcn_resnet50": from_torchvision("fcn_resnet50", weights_backbone=None),
    "segformer_b0": Entry(segformer),
    "upernet_convnext": Entry(upernet, (1, 3, 128, 128)),
    "raft_small": Entry(OpticalFlow, {"before": (1, 3, 128, 128), "after": (1, 3, 128, 128)}),
}
