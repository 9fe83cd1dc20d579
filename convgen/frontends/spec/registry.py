"""Every op that a spec can name, but for the activations."""

from convgen.frontends.spec import (
    arithmetic,
    convolutions,
    detection,
    pooling,
    rearranging,
    reductions,
    resampling,
)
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
    "max_pool": pooling.MaxPoolLayer,
    "avg_pool": pooling.AvgPoolLayer,
    "global_avg_pool": pooling.GlobalAvgPoolLayer,
    "max_unpool": pooling.MaxUnpoolLayer,
    "upsample": resampling.UpsampleLayer,
    "pad": resampling.PadLayer,
    "pixel_shuffle": resampling.PixelShuffleLayer,
    "mean": reductions.MeanLayer,
    "softmax": reductions.SoftmaxLayer,
    "argmax": reductions.ArgmaxLayer,
    "layer_norm": reductions.LayerNormLayer,
    "group_norm": reductions.GroupNormLayer,
    "instance_norm": reductions.InstanceNormLayer,
    "yolo_decode": detection.YoloDecodeLayer,
    "nms": detection.NmsLayer,
}
