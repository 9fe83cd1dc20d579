"""Networks of four well-known kinds, in PyTorch, at any width."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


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
            return nn.Sequential(conv_block(inputs, 4 * w, 3), nn.Conv2d(4 * w, 4 * self.BINS + classes, 1))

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


class UNet(nn.Module):
    def __init__(self, width: int = 32, depth: int = 4, classes: int = 2) -> None:
        super().__init__()
        widths = [width * 2**level for level in range(depth + 1)]
        self.down = nn.ModuleList(map(self._pair, [3, *widths], widths))
        self.grow = nn.ModuleList(nn.ConvTranspose2d(2 * w, w, 2, 2) for w in widths[-2::-1])
        self.up = nn.ModuleList(self._pair(2 * w, w) for w in widths[-2::-1])
        self.head = nn.Conv2d(width, classes, 1)

    @staticmethod
    def _pair(inputs: int, outputs: int) -> nn.Module:
        steps = (
            (nn.Conv2d(n, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU())
            for n in (inputs, outputs)
        )
        return nn.Sequential(*(layer for step in steps for layer in step))

    def forward(self, x: Tensor) -> Tensor:
        skips = [self.down[0](x)]
        for pair in self.down[1:]:
            skips.append(pair(F.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for grow, pair in zip(self.grow, self.up, strict=True):
            x, skip = grow(x), skips.pop()
            x = F.pad(x, (0, skip.shape[3] - x.shape[3], 0, skip.shape[2] - x.shape[2]))
            x = pair(torch.cat([skip, x], 1))
        return self.head(x)


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, groups: int) -> None:
        super().__init__()
        steps = (
            (nn.GroupNorm(groups, n, eps=1e-6), nn.SiLU(), nn.Conv2d(n, outputs, 3, padding=1))
            for n in (inputs, outputs)
        )
        self.body = nn.Sequential(*(layer for step in steps for layer in step))
        self.skip = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.skip(x) + self.body(x)


class Attention(nn.Module):
    def __init__(self, channels: int, groups: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(groups, channels, eps=1e-6)
        self.query, self.key, self.value, self.out = (nn.Linear(channels, channels) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.norm(x).flatten(2).transpose(1, 2)
        heads = (project(tokens).unsqueeze(1) for project in (self.query, self.key, self.value))
        mixed = self.out(F.scaled_dot_product_attention(*heads)[:, 0])
        return x + mixed.transpose(1, 2).reshape(x.shape)


def vae_decoder(
    width: int = 128, multiples: tuple[int, ...] = (4, 4, 2, 1), blocks: int = 3, groups: int = 32
) -> nn.Module:
    """In the style of Stable Diffusion's: four latent channels become a picture."""
    channels = width * multiples[0]
    layers = [nn.Conv2d(4, 4, 1), nn.Conv2d(4, channels, 3, padding=1), Residual(channels, channels, groups)]
    layers += [Attention(channels, groups), Residual(channels, channels, groups)]
    for level, multiple in enumerate(multiples):
        if level:
            layers += [nn.Upsample(scale_factor=2.0), nn.Conv2d(channels, channels, 3, padding=1)]
        for _ in range(blocks):
            layers.append(Residual(channels, width * multiple, groups))
            channels = width * multiple
    return nn.Sequential(
        *layers, nn.GroupNorm(groups, channels, eps=1e-6), nn.SiLU(), nn.Conv2d(channels, 3, 3, padding=1)
    )


def whisper_front(width: int = 384) -> nn.Module:
    """The two convolutions that take 80 mel bands into Whisper's encoder."""
    return nn.Sequential(
        nn.Conv1d(80, width, 3, padding=1), nn.GELU(), nn.Conv1d(width, width, 3, 2, 1), nn.GELU()
    )
