"""Networks that make pictures."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.zoo.entry import Entry


class DenseBlock(nn.Module):
    """Each layer reads the results of all before it."""

    def __init__(self, width: int, growth: int) -> None:
        super().__init__()
        self.grow = nn.ModuleList(nn.Conv2d(width + growth * n, growth, 3, padding=1) for n in range(4))
        self.leave = nn.Conv2d(width + growth * 4, width, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        parts = [x]
        for conv in self.grow:
            parts.append(F.leaky_relu(conv(torch.cat(parts, 1)), 0.2))
        return self.leave(torch.cat(parts, 1)) * 0.2 + x


class Upscaler(nn.Module):
    """In the style of ESRGAN, with one of its groups of three dense blocks."""

    def __init__(self, width: int = 64, growth: int = 32) -> None:
        super().__init__()
        self.enter = nn.Conv2d(3, width, 3, padding=1)
        self.blocks = nn.Sequential(*(DenseBlock(width, growth) for _ in range(3)))
        self.doubled, self.leave = (nn.Conv2d(width, n, 3, padding=1) for n in (width, 3))

    def forward(self, x: Tensor) -> Tensor:
        x = self.enter(x)
        x = F.interpolate(self.blocks(x) * 0.2 + x, scale_factor=2.0)
        return self.leave(F.leaky_relu(self.doubled(x), 0.2))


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


def diffusers_decoder(widths: tuple[int, ...], layers: int) -> nn.Module:
    from diffusers import AutoencoderKL

    return AutoencoderKL(
        block_out_channels=widths,
        layers_per_block=layers,
        down_block_types=("DownEncoderBlock2D",) * len(widths),
        up_block_types=("UpDecoderBlock2D",) * len(widths),
    ).decoder


class Denoiser(nn.Module):
    def __init__(self) -> None:
        from diffusers import UNet2DModel

        super().__init__()
        self.unet = UNet2DModel(
            block_out_channels=(32, 64),
            layers_per_block=1,
            down_block_types=("DownBlock2D", "AttnDownBlock2D"),
            up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        )

    def forward(self, x: Tensor, step: Tensor) -> Tensor:
        return self.unet(x, step).sample


ENTRIES = {
    "esrgan": Entry(Upscaler, (1, 3, 16, 16), least_gain=2.0),
    "vae_decoder": Entry(partial(diffusers_decoder, (32, 64), 1), (1, 4, 8, 8)),
    "sd_vae_decoder": Entry(partial(diffusers_decoder, (128, 256, 512, 512), 2), (1, 4, 4, 4)),
    "diffusion_unet2d": Entry(Denoiser, {"x": (1, 3, 16, 16), "step": (1,)}),
}
