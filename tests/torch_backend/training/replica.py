"""One of two processes under DistributedDataParallel. Its arguments are a folder and its rank."""

import sys
from pathlib import Path

import torch
from torch import distributed

from tests.torch_backend.training.support import without_pytorchs_convolutions


def train(model, x):
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    with without_pytorchs_convolutions():
        for _ in range(3):
            optimiser.zero_grad()
            (model(x) - 1).square().mean().backward()
            optimiser.step()


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(sys.argv[2])
    distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    model, x = torch.load(folder / "start.pt", weights_only=False)
    train(torch.nn.parallel.DistributedDataParallel(model), x.chunk(2)[rank])
    torch.save(model.state_dict(), folder / f"{rank}.pt")
    distributed.destroy_process_group()
