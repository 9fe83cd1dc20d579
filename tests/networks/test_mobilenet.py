from pathlib import Path

import numpy as np
import pytest

import convgen
from convgen.checkpoint.hub import local_path
from tests.networks import resnet

SPEC = Path(__file__).parents[2] / "specs" / "mobilenetv2.toml"
F = resnet.F


def probabilities(weights, x):
    """MobileNetV2 in PyTorch, written from the checkpoint's keys alone."""

    def unit(x, block, conv, norm, stride=1):
        return resnet.conv_norm(weights, x, block + conv, block + norm, stride)

    x = F.relu6(unit(x, "", "conv_stem", "bn1", 2))
    x = unit(F.relu6(unit(x, "blocks.0.0.", "conv_dw", "bn1")), "blocks.0.0.", "conv_pw", "bn2")
    for block in sorted(key[:11] for key in weights if key.endswith("conv_pwl.weight")):
        stride = 2 if block[7:10] in ("1.0", "2.0", "3.0", "5.0") else 1
        y = F.relu6(unit(x, block, "conv_pw", "bn1"))
        y = unit(F.relu6(unit(y, block, "conv_dw", "bn2", stride)), block, "conv_pwl", "bn3")
        x = x + y if x.shape == y.shape else y
    x = F.relu6(unit(x, "", "conv_head", "bn2")).mean((2, 3))
    return F.linear(x, weights["classifier.weight"], weights["classifier.bias"]).softmax(1).numpy()


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_classifies_a_photograph_as_pytorch_does(arch):
    from safetensors.torch import load_file

    path = local_path("hf://timm/mobilenetv2_100.ra_in1k", "model.safetensors")
    x = resnet.prepared(resnet.photograph(), shorter_side=256)
    net = convgen.compile(SPEC, path, arch=arch, device="emulator")
    assert any("separable" in kernel.name for kernel in net.kernels)
    assert not any(kernel.spill_bytes for kernel in net.kernels)

    found, wanted = net(x.numpy()), probabilities(load_file(path), x)
    np.testing.assert_allclose(found, wanted, rtol=0, atol=0.01, equal_nan=False)
    assert np.argsort(-found[0])[:3].tolist() == np.argsort(-wanted[0])[:3].tolist()
    assert found.argmax() in range(281, 286)  # ImageNet's house cats
