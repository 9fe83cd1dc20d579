"""Every op that a spec can name, but for the activations."""

from convgen.frontends.spec import arithmetic, convolutions, rearranging
from convgen.frontends.spec.layer import Layer

LAYERS: dict[str, type[Layer]] = {
    "conv": convolutions.ConvLayer,
    "conv_transpose": convolutions.ConvTransposeLayer,
    "linear": convolutions.LinearLayer,
    "batch_norm": convolutions.BatchNormLayer,
    **dict.fromkeys(("add", "sub", "mul", "div"), arithmetic.BinaryLayer),
    "prelu": arithmetic.PReluLayer,
    "identity": arithmetic.IdentityLayer,
    "constant": arithmetic.ConstantLayer,
    "concat": rearranging.ConcatLayer,
    "flatten": rearranging.FlattenLayer,
    "reshape": rearranging.ReshapeLayer,
    "transpose": rearranging.TransposeLayer,
    "slice": rearranging.SliceLayer,
    "split": rearranging.SplitLayer,
    "pixel_shuffle": rearranging.PixelShuffleLayer,
}
