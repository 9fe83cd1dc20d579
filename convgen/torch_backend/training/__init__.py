"""`convert(model)`: convgen's kernels for each convolution of a model, forward and backward."""

from convgen.torch_backend.training import importing  # noqa: F401 (it registers its converters)
from convgen.torch_backend.training.modules import convert

__all__ = ["convert"]
