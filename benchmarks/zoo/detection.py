"""Networks that find boxes."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.zoo.entry import Call, Entry, from_torchvision


def conv_block(inputs: int, outputs: int, kernel: int = 1, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs, eps=1e-3), nn.SiLU(inplace=True))


class SplitStage(nn.Module):
    """Half of the channels go through residual blocks, and every step's result is joined."""

    def __init__(self, inputs: int, outputs: int, blocks: int = 1) -> None:
        super().__init__()
        half = outputs // 2
        self.enter, self.leave = conv_block(inputs, outputs), conv_block((2 + blocks) * half, outputs)
        pairs = (nn.Sequential(conv_block(half, half, 3), conv_block(half, half, 3)) for _ in range(blocks))
        self.blocks = nn.ModuleList(pairs)

    def forward(self, x: Tensor) -> Tensor:
        parts = list(self.enter(x).chunk(2, 1))
        for block in self.blocks:
            parts.append(parts[-1] + block(parts[-1]))
        return self.leave(torch.cat(parts, 1))


class Detector(nn.Module):
    """In the style of YOLOv8: three scales, and boxes as distributions over distances from each cell."""

    BINS = 16

    def __init__(self, width: int = 16, classes: int = 80) -> None:
        super().__init__()
        w, self.classes = width, classes

        def stage(inputs: int, blocks: int) -> nn.Module:
            return nn.Sequential(
                conv_block(inputs, 2 * inputs, 3, 2), SplitStage(2 * inputs, 2 * inputs, blocks)
            )

        def head(inputs: int) -> nn.Module:
            block, logits = conv_block(inputs, 4 * w, 3), nn.Conv2d(4 * w, 4 * self.BINS + classes, 1)
            nn.init.kaiming_normal_(logits.weight)  # with smaller ones, every box is much like the mean box
            return nn.Sequential(block, logits)

        self.to8 = nn.Sequential(conv_block(3, w, 3, 2), stage(w, 1), stage(2 * w, 2))
        self.to16, self.to32 = stage(4 * w, 2), stage(8 * w, 1)
        self.before_pools, self.after_pools = conv_block(16 * w, 8 * w), conv_block(32 * w, 16 * w)
        self.up16, self.up8 = SplitStage(24 * w, 8 * w), SplitStage(12 * w, 4 * w)
        self.halve8, self.down16 = conv_block(4 * w, 4 * w, 3, 2), SplitStage(12 * w, 8 * w)
        self.halve16, self.down32 = conv_block(8 * w, 8 * w, 3, 2), SplitStage(24 * w, 16 * w)
        self.heads = nn.ModuleList(head(n * w) for n in (4, 8, 16))
        self.register_buffer("bins", torch.arange(self.BINS).float().view(1, -1, 1, 1), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        p8 = self.to8(x)
        p16 = self.to16(p8)
        pools = [self.before_pools(self.to32(p16))]
        for _ in range(3):
            pools.append(F.max_pool2d(pools[-1], 5, 1, 2))
        p32 = self.after_pools(torch.cat(pools, 1))
        p16 = self.up16(torch.cat([F.interpolate(p32, scale_factor=2.0), p16], 1))
        p8 = self.up8(torch.cat([F.interpolate(p16, scale_factor=2.0), p8], 1))
        p16 = self.down16(torch.cat([self.halve8(p8), p16], 1))
        p32 = self.down32(torch.cat([self.halve16(p16), p32], 1))
        return self._decode([head(p) for head, p in zip(self.heads, (p8, p16, p32), strict=True)])

    def _decode(self, grids: list[Tensor]) -> Tensor:
        batch = grids[0].shape[0]
        cells = torch.cat([grid.view(batch, 4 * self.BINS + self.classes, -1) for grid in grids], 2)
        boxes, scores = cells.split((4 * self.BINS, self.classes), 1)
        shares = boxes.view(batch, 4, self.BINS, -1).transpose(2, 1).softmax(1)
        before, after = F.conv2d(shares, self.bins).view(batch, 4, -1).chunk(2, 1)
        centres, strides = [], []
        for grid, stride in zip(grids, (8.0, 16.0, 32.0), strict=True):
            lines = (torch.arange(size, dtype=grid.dtype) + 0.5 for size in grid.shape[2:])
            y, x = torch.meshgrid(*lines, indexing="ij")
            centres.append(torch.stack((x, y)).view(2, -1))
            strides.append(torch.full_like(x, stride).view(-1))
        low, high = torch.cat(centres, 1) - before, torch.cat(centres, 1) + after
        return torch.cat(
            [torch.cat([(low + high) / 2, high - low], 1) * torch.cat(strides), scores.sigmoid()], 1
        )


def _best_cells(detector: Detector, x: Tensor) -> Tensor:
    """YOLOv10's selection, which needs no suppression."""
    cells = detector(x)
    best = cells[:, 4:].amax(1).topk(10).indices
    return cells.gather(2, best[:, None].expand(-1, cells.shape[1], -1))


def _dense_heads(name: str) -> Entry:
    def forward(detector: nn.Module, x: Tensor) -> dict[str, Tensor]:
        return dict(detector.head(list(detector.backbone(x).values())))

    return from_torchvision(name, lambda m: Call(m, forward), weights_backbone=None)


def deformable() -> nn.Module:
    from torchvision.ops import DeformConv2d

    layers = nn.ModuleList([nn.Conv2d(16, 18, 3, padding=1), DeformConv2d(16, 16, 3, padding=1)])
    return Call(layers, lambda m, x: m[1](x, m[0](x)))


ENTRIES = {
    "yolov8_like": Entry(Detector),
    # In float16, cells with near scores change places.
    "yolov10_like_topk": Entry(lambda: Call(Detector(), _best_cells), dtype="float32"),
    "fasterrcnn_fpn_backbone": from_torchvision(
        "fasterrcnn_mobilenet_v3_large_fpn", lambda m: m.backbone, weights_backbone=None
    ),
    "retinanet_heads": _dense_heads("retinanet_resnet50_fpn"),
    "ssdlite_heads": _dense_heads("ssdlite320_mobilenet_v3_large").at(1, 3, 160, 160),
    "deform_conv": Entry(deformable, (1, 16, 16, 16)),
}
