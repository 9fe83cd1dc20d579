"""Networks that give one answer for a picture or a clip."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.zoo.detection import conv_block
from benchmarks.zoo.entry import Call, Entry, from_timm, from_torchvision


def spatial_gate() -> nn.Module:
    """CBAM's: a gate for each pixel, from the mean and the largest of its channels."""

    def forward(layers: nn.ModuleList, x: Tensor) -> Tensor:
        x = layers[0](x)
        return x * layers[1](torch.cat([x.mean(1, keepdim=True), x.max(1, keepdim=True)[0]], 1)).sigmoid()

    return Call(nn.ModuleList([conv_block(3, 16, 3), nn.Conv2d(2, 1, 7, padding=3)]), forward)


def text_reader() -> nn.Module:
    """A CRNN: columns of features go through an LSTM."""

    def forward(layers: nn.ModuleList, x: Tensor) -> Tensor:
        columns = layers[0](x).mean(2).transpose(1, 2)
        return layers[2](layers[1](columns)[0]).log_softmax(-1)

    recurrent = nn.LSTM(32, 32, batch_first=True, bidirectional=True)
    return Call(nn.ModuleList([conv_block(1, 32, 3, 2), recurrent, nn.Linear(64, 37)]), forward)


@torch.no_grad()
def _centred(module: nn.Module) -> nn.Module:
    """With no norm to take out the mean of its ReLUs, a deep net gives much the same for any input."""
    for filters in (each for each in module.parameters() if each.ndim == 4):
        filters -= filters.mean((1, 2, 3), keepdim=True)
    return module


ENTRIES = {
    "resnet18": from_torchvision("resnet18"),
    "resnet50": from_torchvision("resnet50"),
    "densenet121": from_torchvision("densenet121"),
    "shufflenet_v2": from_torchvision("shufflenet_v2_x0_5"),
    "squeezenet": from_torchvision("squeezenet1_1", _centred),
    "googlenet": from_torchvision("googlenet", aux_logits=False, init_weights=False, transform_input=True),
    "mobilenetv2": from_torchvision("mobilenet_v2"),
    "mobilenet_v3": from_torchvision("mobilenet_v3_small"),
    "alexnet_256": from_torchvision("alexnet").at(1, 3, 256, 256),
    "r3d_18": from_torchvision("r3d_18").at(1, 3, 4, 32, 32),
    "r2plus1d_18": from_torchvision("r2plus1d_18").at(1, 3, 4, 32, 32),
    "embedding_l2norm": from_torchvision("resnet18", lambda m: Call(m, lambda m, x: F.normalize(m(x)))),
    "convnext_atto": from_timm("convnext_atto"),
    "convnext_tiny": from_timm("convnext_tiny"),
    "convnextv2_atto": from_timm("convnextv2_atto"),
    "efficientnet_b0": from_timm("efficientnet_b0"),
    "tf_efficientnetv2_b0": from_timm("tf_efficientnetv2_b0"),
    "regnety_002": from_timm("regnety_002"),
    "repvgg_a0": from_timm("repvgg_a0"),
    "mobilevit_xxs": from_timm("mobilevit_xxs"),
    "fastvit_t8": from_timm("fastvit_t8"),
    "nfnet_l0": from_timm("nfnet_l0"),
    "resnest14d": from_timm("resnest14d"),
    "ghostnet": from_timm("ghostnet_050"),
    "mobilenetv4": from_timm("mobilenetv4_conv_small"),
    "edgenext": from_timm("edgenext_xx_small"),
    "efficientvit_b0": from_timm("efficientvit_b0"),
    "cbam_block": Entry(spatial_gate, (1, 3, 16, 16)),
    "crnn_ocr": Entry(text_reader, (1, 1, 16, 32)),
}
