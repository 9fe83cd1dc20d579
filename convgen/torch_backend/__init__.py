"""`torch.compile(model, backend="convgen")`, and `convert(model)` for training. The rest stays in PyTorch."""

from convgen.torch_backend.dispatch import backend
from convgen.torch_backend.placements import Placement, placements
from convgen.torch_backend.training import convert

__all__ = ["Placement", "backend", "convert", "placements"]
