import pytest


@pytest.fixture(autouse=True)
def afresh():
    import torch

    from convgen.torch_backend import placements

    torch.manual_seed(0)
    torch.compiler.reset()
    placements(clear=True)
