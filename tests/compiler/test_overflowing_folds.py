"""A fold whose weights would overflow is not made."""

import numpy as np
import pytest
from safetensors.numpy import save_file

import convgen
from convgen.cli import app
from tests.support import conv, layer, spec_of

NORM = {"n.weight": [100.0], "n.bias": [0.0], "n.running_mean": [0.0], "n.running_var": [0.0]}
X = np.array([[[[0, 2.0**-10], [-0.5, 0.25]]]])
PRODUCTS = {
    "conv": conv(1, 1, name="c", bias=False),
    "conv_transpose": layer("conv_transpose", name="c", out_channels=1, kernel_size=1, bias=False),
    "linear": layer("linear", name="c", out_features=1, bias=False),
}


def compiled(shape, layers, weights):
    return convgen.compile(spec_of(shape, *layers, dtype="float16"), weights, device="emulator")


@pytest.mark.parametrize("op", PRODUCTS)
def test_batch_norm(op):
    x = X.reshape(4, 1) if op == "linear" else X
    weights = {"c.weight": np.full((1,) * x.ndim, 3.0), **NORM}
    net = compiled(x.shape, [PRODUCTS[op], layer("batch_norm", name="n")], weights)
    np.testing.assert_array_equal(net(x), (x * 300 / 1e-5**0.5).astype(np.float16))
    assert len(net.kernels) == 1 and net.check(x)


def test_the_other_folds_are_still_made_at_every_size():
    layers = [conv(1, 1, name="b", bias=False), layer("batch_norm", name="m"), PRODUCTS["conv"]]
    weights = {"b.weight": np.full((1, 1, 1, 1), 2.0**-15), "c.weight": np.full((1, 1, 1, 1), 3.0), **NORM}
    weights |= {key.replace("n.", "m."): value for key, value in NORM.items()}
    net = compiled(X.shape, [*layers, layer("batch_norm", name="n")], weights)
    assert [group.rewrites_weights for group in net.program.groups] == [True, False]
    np.testing.assert_allclose(net(X[..., 1:]), net.reference(X[..., 1:]), rtol=2e-3)


def test_taps_that_upsampling_would_sum():
    layers = [layer("upsample", scale_factor=2), conv(1, 3, name="c", bias=False)]
    net = compiled(X.shape, layers, {"c.weight": np.full((1, 1, 3, 3), 2.0**15)})
    np.testing.assert_array_equal(net(X), net.reference(X).astype(np.float16))
    assert np.isfinite(net(X)).all()


def test_a_folder(tmp_path):
    spec, file = tmp_path / "n.toml", tmp_path / "w.safetensors"
    spec.write_text(
        'input = [1, 1, 2, 2]\ndtype = "float16"\nlayers = [{ op = "conv", name = "c", out_channels = 1, '
        'kernel_size = 1, bias = false }, { op = "batch_norm", name = "n" }]'
    )
    weights = {"c.weight": [[[[3.0]]]], **NORM}
    save_file({key: np.array(value, np.float32) for key, value in weights.items()}, file)

    def build(source, *more):
        app(["build", str(source), "-o", str(tmp_path), *more], standalone_mode=False)

    build(spec)
    with pytest.raises(convgen.SpecError, match="again with --weights"):
        convgen.load(tmp_path / "n", weights, device="emulator")
    for arguments in ([spec, "--weights", str(file)], [tmp_path / "n"]):
        build(*arguments)
        y = convgen.load(tmp_path / "n", device="emulator")(X)
        np.testing.assert_array_equal(y, (X * 300 / 1e-5**0.5).astype(np.float16))


def test_a_module_folds_until_its_weights_overflow():
    torch = pytest.importorskip("torch")
    module = torch.nn.Sequential(torch.nn.Conv2d(1, 1, 1, bias=False), torch.nn.BatchNorm2d(1)).eval()
    net, x = (
        convgen.compile(module, input=X.shape, dtype="float16", device="emulator"),
        torch.tensor(X).float(),
    )
    assert net.program.groups[0].rewrites_weights
    for tensor, value in ((module[0].weight, 3), (module[1].weight, 100), (module[1].running_var, 0)):
        tensor.data.fill_(value)
    torch.testing.assert_close(net(x), module(x).half())
