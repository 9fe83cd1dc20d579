"""Rolls, repeats, sliding windows and computed filters, through both importers."""

import numpy as np
import pytest

import convgen

torch = pytest.importorskip("torch")
F = torch.nn.functional
FILTERS = torch.randn(8, 8, 3, 3, generator=torch.Generator().manual_seed(0)) / 8


def rolls(x):
    return [x.roll((-2, 9), (2, 3)), x.roll((1, 2), (1, 1)), x.roll(x.shape[3] // 2, -1)]


def repeats(x):
    folded = x.repeat_interleave(3, 0).tanh().unflatten(0, (-1, 3)).sum(1)
    doubled = x.repeat(2, 1, 1, 2).unflatten(0, (2, -1))[1]
    return [x.repeat_interleave(2, 1), x.repeat(1, 2, 1, 3), folded, doubled]


def windows(x):
    geometry = {"kernel_size": (3, 2), "dilation": (1, 2), "padding": (1, 2), "stride": (2, 1)}
    columns = F.unfold(x, **geometry)
    halves = F.unfold(x.reshape(x.shape[0] * 2, 4, *x.shape[2:]), 2).unflatten(0, (-1, 2))
    return [columns, F.fold(columns.tanh(), x.shape[2:], **geometry), halves]


def strips(x):
    return [x.unfold(2, 3, 2).unfold(3, 2, 1), x.unfold(1, 3, 2), x.unfold(3, 2, 2)]


def modulated(x):
    batch, channels, *sizes = x.shape
    style = x.mean((2, 3))
    filters = FILTERS * (style[:, None, :, None, None] + 1)
    filters = (filters * filters.square().sum((2, 3, 4), keepdim=True).rsqrt()).reshape(-1, channels, 3, 3)
    row = x.reshape(1, -1, *sizes)
    results = [
        F.conv2d(row, filters, style.reshape(-1), padding=1, groups=batch),
        F.conv_transpose2d(row, filters, stride=2, output_padding=1, groups=batch),
        F.conv2d(row, filters[:, :1, :2], groups=batch * channels),
    ]
    return [y.reshape(batch, channels, *y.shape[2:]) for y in results]


def blurs(x):
    planes = F.conv2d(x.reshape(-1, 1, *x.shape[2:]), FILTERS[:1, :1], padding=1)
    halves = x.unflatten(1, (2, 4)).transpose(0, 1).flatten(0, 1)
    halves = F.conv2d(halves, FILTERS[:4, :1], FILTERS[0, :4, 0, 0], padding=1, groups=4)
    return [planes.reshape(x.shape), halves.unflatten(0, (2, -1)).transpose(0, 1)]


def shared(x):
    filters, bias = FILTERS * x.mean(), x[0, :, 0, 0]
    return [
        F.conv2d(x, filters, bias, stride=2),
        F.conv2d(x, FILTERS, bias),
        F.conv2d(x, x[:, :, :3, :3], padding="same"),
        F.conv_transpose1d(x[:, :, 0], filters[:, :4, 0], FILTERS[0, :, 0, 0], 2, 1, groups=2),
        F.linear(x, x[0, 0], x[1, 0, :, 0]),
        x.roll(1, 0),
        x.roll(5),
        x.repeat_interleave(2),
    ]


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return tuple(self.function(x))


def example(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def assert_agrees(net, function, x):
    for got, wanted in zip(net(x.numpy()).values(), function(x), strict=True):
        torch.testing.assert_close(torch.as_tensor(got), wanted)


@pytest.mark.slow
@pytest.mark.parametrize("function", [rolls, repeats, windows, strips, modulated, blurs])
def test_one_net_takes_any_batch_and_size(function):
    sizes = {"height": 8, "width": 10}
    net = convgen.compile(Calling(function), input=(1, 8, *sizes), sizes=sizes, device="emulator")
    assert 3 in net.program.batches
    assert_agrees(net, function, example(3, 8, 5, 7))


@pytest.mark.slow
def test_filters_that_the_samples_share():
    net = convgen.compile(Calling(shared), input=(2, 8, 5, 6), device="emulator")
    assert_agrees(net, shared, example(2, 8, 5, 6))


@pytest.mark.slow
@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("function", [rolls, windows, modulated])
def test_exported_modules(function, batch, tmp_path):
    torch.onnx.export(
        Calling(function).eval(), example(batch, 8, 5, 6), tmp_path / "net.onnx", opset_version=18
    )
    net = convgen.compile(tmp_path / "net.onnx", device="emulator")
    assert_agrees(net, function, example(3, 8, 5, 6))


def deformed_by_onnx(x, weight, offsets, mask, bias, *numbers):
    onnx, reference = pytest.importorskip("onnx"), pytest.importorskip("onnx.reference")
    given = {"x": x, "w": weight, "offsets": offsets, "b": bias} | ({"mask": mask} if numbers[8] else {})
    geometry = {"strides": numbers[:2], "pads": numbers[2:4] * 2, "dilations": numbers[4:6]}
    node = onnx.helper.make_node(
        "DeformConv", given, ["y"], group=numbers[6], offset_group=numbers[7], **geometry
    )
    return torch.tensor(
        reference.ReferenceEvaluator(node).run(None, {k: v.numpy() for k, v in given.items()})[0]
    )


def traced_deform(x, weight, offsets, *rest):
    return x.new_empty(x.shape[0], weight.shape[0], *offsets.shape[2:])


@pytest.fixture(scope="module")
def deform():
    """torchvision's own op if that is loaded, or else one with its name and schema."""
    with torch.library._scoped_library("torchvision", "FRAGMENT") as library:
        if not hasattr(torch.ops.torchvision, "deform_conv2d"):
            tensors = ", ".join(f"Tensor {name}" for name in ("input", "weight", "offset", "mask", "bias"))
            pairs = "".join(f"SymInt {name}_h, SymInt {name}_w, " for name in ("stride", "pad", "dilation"))
            rest = "SymInt groups, SymInt offset_groups, bool use_mask"
            library.define(f"deform_conv2d({tensors}, {pairs}{rest}) -> Tensor")
            library.impl("deform_conv2d", deformed_by_onnx, "CPU")
            torch.library.register_fake("torchvision::deform_conv2d", traced_deform, lib=library)
        yield torch.ops.torchvision.deform_conv2d


@pytest.mark.slow
@pytest.mark.parametrize("computed", [False, True])
def test_deformable_convolutions(deform, computed):
    def function(x):
        filters, moves = FILTERS[:4, :4, :, :2] * (x.mean() if computed else 1), x.repeat(1, 3, 1, 1)
        offsets, mask, bias = moves[..., ::2] * 2, moves[:, :12, :, 1::2], FILTERS[0, :4, 0, 0]
        geometry = (1, 2, 1, 1, 1, 2)
        return [
            deform(x, filters, offsets, mask, bias, *geometry, 2, 2, True),
            deform(x, filters, offsets[:, :12], torch.zeros((x.shape[0], 1)), bias, *geometry, 2, 1, False),
        ]

    net = convgen.compile(Calling(function), input=(2, 8, 3, 6), device="emulator")
    assert net.program.fixed_batch == computed
    assert_agrees(net, function, example(3, 8, 3, 6))


def test_windows_over_inputs_that_lack_an_axis():
    def pools(x):
        return [*F.max_pool2d(x, 3, 1, 1, return_indices=True), F.avg_pool1d(x[:, 0], 2)]

    def filters(x):
        return [F.conv2d(x, FILTERS[:2, :2]), F.conv_transpose1d(x[0], FILTERS[:4, :2, 0])]

    net = convgen.compile(Calling(pools), input=(2, 4, 5), device="emulator")
    assert 3 in net.program.batches
    assert_agrees(net, pools, example(3, 4, 5))
    assert_agrees(
        convgen.compile(Calling(filters), input=(2, 4, 5), device="emulator"), filters, example(2, 4, 5)
    )


def test_a_mask_that_is_built_in_forward_is_folded():
    def masked(x):
        mask = x.new_zeros(3, 4)
        mask[1:, :2] = 5
        return [x + mask.roll(1, 1)]

    net = convgen.compile(Calling(masked), input=(2, 3, 4), device="emulator")
    assert len(net.kernels) == 1
    assert_agrees(net, masked, example(3, 3, 4))


def test_an_onnx_filter_may_be_an_input():
    model = pytest.importorskip("onnx.parser").parse_model("""
        <ir_version: 9, opset_import: ["" : 17]>
        net (float[N, 8, 4, 5] x, float[1, 8, 3, 3] w, float[1] b) => (float[] y) { y = Conv(x, w, b) }""")
    net = convgen.compile(model, device="emulator")
    given = example(2, 8, 4, 5), FILTERS[:1], example(1)
    np.testing.assert_allclose(net(*(each.numpy() for each in given)), F.conv2d(*given), atol=1e-5)
