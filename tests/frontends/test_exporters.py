"""Small networks of the usual kinds, through both of PyTorch's ONNX exporters and straight from PyTorch."""

import pytest

import convgen
from convgen.frontends.source import read_source
from tests.frontends.graphs import assert_close, evaluate, ops_of, random

torch = pytest.importorskip("torch")

from benchmarks.zoo import audio, detection, generation, segmentation  # noqa: E402
from benchmarks.zoo.seeding import seeded  # noqa: E402

nn = torch.nn
pytestmark = pytest.mark.filterwarnings("ignore")


class Classifier(nn.Module):
    """A block of MobileNetV3, then one of ConvNeXt."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.Hardswish())
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 8, 1), nn.ReLU6(), nn.Hardsigmoid())
        self.depthwise = nn.Conv2d(8, 8, 7, padding=3, groups=8)
        self.mix = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))
        self.head = nn.Linear(8, 5)

    def forward(self, x):
        x = self.stem(x)
        x = x * self.gate(x)
        x = x + self.mix(self.depthwise(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        return self.head(x.mean((2, 3), keepdim=True).view(x.size(0), -1))


NETWORKS = {
    "classifier": (Classifier, (3, 10, 10)),
    "detector": (lambda: detection.Detector(width=2, classes=3), (3, 32, 64)),
    "unet": (lambda: segmentation.UNet(width=4, depth=1), (3, 7, 9)),
    "vae_decoder": (lambda: generation.vae_decoder(4, (2, 1), blocks=1, groups=2), (4, 3, 3)),
    "whisper_front": (lambda: audio.whisper_front(8), (80, 20)),
}


def example(name):
    """The module, an input at the batch to export with, and an input and its result at another batch."""
    build, shape = NETWORKS[name]
    module, x = seeded(build()), random(3, *shape)
    return module, torch.tensor(x[:1]), x, module(torch.tensor(x)).detach().numpy()


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "opset", "open_sizes"),
    [("classifier", 9, False), ("classifier", 17, True), ("unet", 11, True), ("vae_decoder", 17, True)]
    + [(name, 20, False) for name in NETWORKS],
)
def test_the_torchscript_exporter(name, opset, open_sizes, tmp_path):
    module, sample, x, expected = example(name)
    axes = {"x": {0: "batch", 2: "height", 3: "width"}} if open_sizes else None
    path = tmp_path / "model.onnx"
    torch.onnx.export(
        module, (sample,), path, dynamo=False, opset_version=opset, input_names=["x"], dynamic_axes=axes
    )
    imported = read_source(path, sample.shape)
    assert_close(evaluate(imported, x), [expected])
    assert not {"erf", "sqrt", "instance_norm"} & {
        part for op in ops_of(imported.tables) for part in op.split("+")
    }


@pytest.mark.parametrize(
    "name", ["classifier", slow("detector"), slow("unet"), slow("vae_decoder"), slow("whisper_front")]
)
def test_the_dynamo_exporter(name, tmp_path):
    pytest.importorskip("onnxscript")
    module, sample, x, expected = example(name)
    torch.onnx.export(module, (sample,), tmp_path / "model.onnx", dynamo=True, verbose=False)
    assert_close(evaluate(read_source(tmp_path / "model.onnx"), x), [expected])


@pytest.mark.parametrize(
    "name", [slow("classifier"), slow("detector"), slow("unet"), "vae_decoder", slow("whisper_front")]
)
def test_a_module_through_the_kernels(name):
    module, sample, x, expected = example(name)
    assert_close([convgen.compile(module, input=sample.shape, device="emulator")(x)], [expected])
