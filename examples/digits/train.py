"""Trains a small net on handwritten digits twice from one start: with convgen's kernels, and with PyTorch's.

The digits come with scikit-learn. With no GPU, the kernels run in the emulator.
"""

import copy
import sys

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F

from convgen.torch_backend import convert, placements

HELD_OUT, BATCH, EPOCHS = 397, 50, 2
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def classifier():
    """Every weight belongs to a convolution. The last one spans the whole picture that is left."""
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.GELU(),
        nn.Conv2d(16, 16, 3, stride=2, padding=1),
        nn.GELU(),
        nn.Conv2d(16, 10, 4),
        nn.Flatten(),
    ).to(DEVICE, memory_format=torch.channels_last)


def losses_of(model, pictures, labels):
    """Trains it, and gives each step's loss."""
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(EPOCHS):
        for x, wanted in zip(pictures.split(BATCH), labels.split(BATCH), strict=True):
            optimiser.zero_grad()
            loss = F.cross_entropy(model(x), wanted)
            loss.backward()
            optimiser.step()
            yield loss.item()


def main():
    torch.manual_seed(0)
    digits = load_digits()
    order = torch.randperm(len(digits.target))
    pictures = (torch.tensor(digits.images, dtype=torch.float32)[order, None].to(DEVICE) - 5) / 6
    labels = torch.tensor(digits.target)[order].to(DEVICE)

    plain = classifier()
    converted = convert(copy.deepcopy(plain))

    curves = (losses_of(model, pictures[HELD_OUT:], labels[HELD_OUT:]) for model in (converted, plain))
    gaps = []
    print("step  convgen  PyTorch")
    for step, (ours, theirs) in enumerate(zip(*curves, strict=True), 1):
        gaps.append(abs(ours - theirs))
        if step % 7 == 0:
            print(f"{step:4} {ours:8.4f} {theirs:8.4f}", flush=True)

    with torch.no_grad():
        accuracy = (converted(pictures[:HELD_OUT]).argmax(1) == labels[:HELD_OUT]).float().mean().item()
    print(f"{accuracy:.1%} of {HELD_OUT} held-out digits are right; losses differ by at most {max(gaps):.1e}")
    stayed = [placement for placement in placements() if placement.where == "pytorch"]
    sys.exit(bool(stayed) or accuracy < 0.95)


if __name__ == "__main__":
    main()
