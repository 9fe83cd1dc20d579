"""`torch.compile(model, backend="convgen")`. What convgen cannot take stays in PyTorch."""

from convgen.torch_backend.dispatch import backend
from convgen.torch_backend.placements import Placement, placements

__all__ = ["Placement", "backend", "placements"]
