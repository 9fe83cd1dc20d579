"""The PyTorch side of the tests on trained ResNets, written from the checkpoint's keys alone."""

import numpy as np
import pytest
from PIL import Image

from convgen.checkpoint.hub import local_path

torch = pytest.importorskip("torch")
F = torch.nn.functional


def trained(depth):
    """The path of timm's weights, which are downloaded once, and their tensors."""
    from safetensors.torch import load_file

    path = local_path(f"hf://timm/resnet{depth}.a1_in1k", "model.safetensors")
    return path, load_file(path)


def photograph():
    return Image.fromarray(pytest.importorskip("skimage.data").chelsea())


def prepared(photo, shorter_side=235):
    scaled = photo.resize(
        (photo.width * shorter_side // photo.height, shorter_side), Image.Resampling.BICUBIC
    )
    left, top = (round((side - 224) / 2) for side in scaled.size)
    pixels = np.asarray(scaled.crop((left, top, left + 224, top + 224))) / 255
    return (
        torch.tensor((pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).float().permute(2, 0, 1)[None]
    )


def conv_norm(weights, x, conv, norm, stride=1):
    kernel = weights[f"{conv}.weight"]
    groups = x.shape[1] // kernel.shape[1]
    statistics = (weights[f"{norm}.{key}"] for key in ("running_mean", "running_var", "weight", "bias"))
    return F.batch_norm(F.conv2d(x, kernel, None, stride, kernel.shape[-1] // 2, groups=groups), *statistics)


def stem(weights, x):
    return F.max_pool2d(conv_norm(weights, x, "conv1", "bn1", 2).relu(), 3, 2, 1)


def probabilities(weights, x):
    x = stem(weights, x)
    for block in sorted({key[:8] for key in weights if key.startswith("layer")}):
        stride = 2 if block.endswith(".0") and block != "layer1.0" else 1
        count = 3 if f"{block}.conv3.weight" in weights else 2
        y = x
        for n in range(1, count + 1):
            y = conv_norm(weights, y, f"{block}.conv{n}", f"{block}.bn{n}", stride if n == count - 1 else 1)
            y = y.relu() if n < count else y
        if f"{block}.downsample.0.weight" in weights:
            x = conv_norm(weights, x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = (x + y).relu()
    return F.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"]).softmax(1).numpy()
