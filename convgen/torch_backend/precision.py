"""Which float32 products may round their operands for tensor cores."""

from typing import Any, NamedTuple

import torch
from torch.backends import cuda, cudnn

from convgen.frontends.torch.importer import op_name

_MATRIX_PRODUCTS = (
    "linear",
    "matmul",
    "mm",
    "bmm",
    "torchvision.deform_conv2d",
    "scaled_dot_product_attention",
)


class Rounding(NamedTuple):
    """PyTorch has a setting for each. By default it rounds in convolutions alone."""

    convolutions: bool
    matrix_products: bool

    def of(self, node: Any) -> bool:
        name = op_name(node)
        if not (name.startswith("conv") or name in _MATRIX_PRODUCTS):
            return False
        allowed = self.matrix_products if name in _MATRIX_PRODUCTS else self.convolutions
        return allowed and node.meta["val"].dtype is torch.float32


def rounding(option: bool | None, on_cuda: bool) -> Rounding:
    """As the option says, or else as an eager call would round now."""
    if option is not None or not on_cuda:
        return Rounding(bool(option), bool(option))
    if hasattr(cudnn, "conv"):  # from PyTorch 2.9, where the old settings show through the new
        convolutions, products = cudnn.conv.fp32_precision == "tf32", cuda.matmul.fp32_precision == "tf32"
    else:
        convolutions, products = cudnn.allow_tf32, cuda.matmul.allow_tf32
    return Rounding(convolutions if cudnn.enabled else products, products)
