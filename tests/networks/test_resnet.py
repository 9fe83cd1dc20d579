from pathlib import Path

import numpy as np
import pytest

import convgen
from tests.networks import resnet
from tests.support import conv, spec_of

SPECS = Path(__file__).parents[2] / "specs"


def test_a_trained_layer_on_real_activations_agrees_with_the_oracle_and_pytorch():
    path, weights = resnet.trained(18)
    x = resnet.stem(weights, resnet.prepared(resnet.photograph())).half()
    layer = conv(64, 3, name="layer1.0.conv1", padding=1, bias=False, algorithm="implicit_gemm")
    net = convgen.compile(spec_of(x.shape, layer), path, arch="sm_80", device="emulator")
    assert "mma.sync" in net.kernels[0].ptx
    assert net.check(x)
    wanted = resnet.F.conv2d(x.double(), weights["layer1.0.conv1.weight"].half().double(), padding=1)
    np.testing.assert_allclose(net(x).double(), wanted, rtol=2**-10, atol=1e-4, equal_nan=False)


@pytest.mark.parametrize(
    ("depth", "arch"),
    [
        (18, "sm_80"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [(18, "sm_90"), (50, "sm_80"), (50, "sm_90")]
        ),
    ],
)
def test_run_classifies_a_photograph_as_pytorch_does(cli, depth, arch):
    path, weights = resnet.trained(depth)
    resnet.photograph().save("cat.png")
    spec = SPECS / f"resnet{depth}.toml"
    outcome = cli(
        "run", spec, "-w", path, "-i", "cat.png", "-o", "p.npy", "--arch", arch, "--device", "emulator"
    )
    assert outcome.status == 0, outcome.err
    wanted = resnet.probabilities(weights, resnet.prepared(resnet.photograph()))
    np.testing.assert_allclose(np.load("p.npy"), wanted, rtol=0, atol=0.01, equal_nan=False)
    assert outcome.out.splitlines()[2].split()[1] == str(wanted.argmax())


def test_resnet18_takes_at_most_26_kernels():
    assert len(convgen.compile(SPECS / "resnet18.toml", arch="sm_80", device="emulator").kernels) <= 26
