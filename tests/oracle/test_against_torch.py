"""The oracle and the spec's defaults against PyTorch, in float64."""

import json
from pathlib import Path

import numpy as np
import pytest

from convgen import oracle
from convgen.checkpoint import seeded_checkpoint
from convgen.frontends.spec.build import build_spec
from tests.support import conv, layer, spec_of

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

CASES = {case["id"]: case for case in json.loads((Path(__file__).parents[1] / "data/cases.json").read_text())}
LINE, PLANE, VOLUME = (2, 4, 11), (2, 8, 7, 9), (2, 4, 5, 6, 7)


def agrees(shape, layers, reference, x=None):
    """A module gets the weights of the first layer, under the keys that it names itself."""
    graph = build_spec(spec_of(shape, *layers, dtype="float32")).graph
    weights = seeded_checkpoint(graph.stored_weights, graph.dtype)
    x = 3 * np.random.default_rng(0).standard_normal(shape) if x is None else x
    if isinstance(reference, nn.Module):
        state = {key.removeprefix("0."): torch.from_numpy(value) for key, value in weights.items()}
        reference.double().eval().load_state_dict(state)
    (actual,) = oracle.evaluate(graph, {"input": x}, weights).values()
    with torch.no_grad():
        expected = reference(torch.from_numpy(x)).numpy()
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=1e-10, atol=1e-10)


def same_keys(op, module, shape, **keys):
    return pytest.param(shape, layer(op, **keys), module(**keys), id=f"{op}-{keys}")


def convolution(op, module, shape, kernel_size, **keys):
    return same_keys(op, module, shape, in_channels=shape[1], out_channels=6, kernel_size=kernel_size, **keys)


MODULES = [
    convolution("conv", nn.Conv1d, LINE, 3, stride=2, dilation=2, padding=3, groups=2),
    convolution("conv", nn.Conv2d, PLANE, (2, 3), stride=(2, 1), padding=(0, 2), bias=False),
    convolution("conv", nn.Conv3d, VOLUME, (3, 2, 1), dilation=(1, 3, 1), padding=1),
    *(
        convolution("conv", nn.Conv2d, PLANE, 3, padding=(2, 1), padding_mode=mode)
        for mode in ("reflect", "replicate", "circular")
    ),
    same_keys("conv", nn.Conv2d, PLANE, in_channels=8, out_channels=16, kernel_size=3, groups=8),
    convolution("conv_transpose", nn.ConvTranspose1d, LINE, 2, padding=1, dilation=3, output_padding=2),
    convolution("conv_transpose", nn.ConvTranspose2d, PLANE, 3, stride=2, padding=(1, 0), output_padding=1),
    convolution("conv_transpose", nn.ConvTranspose3d, VOLUME, 2, stride=(3, 1, 2), padding=1, groups=2),
    same_keys("linear", nn.Linear, PLANE, in_features=9, out_features=5),
    pytest.param(PLANE, layer("batch_norm", eps=0.1), nn.BatchNorm2d(8, eps=0.1), id="batch_norm"),
    same_keys("max_pool", nn.MaxPool1d, LINE, kernel_size=3),
    same_keys("max_pool", nn.MaxPool2d, PLANE, kernel_size=3, stride=2, padding=1, dilation=2),
    same_keys("max_pool", nn.MaxPool3d, VOLUME, kernel_size=2, padding=1, ceil_mode=True),
    same_keys("avg_pool", nn.AvgPool2d, PLANE, kernel_size=3, stride=(2, 3), padding=1),
    same_keys("avg_pool", nn.AvgPool2d, PLANE, kernel_size=4, stride=3, padding=1, ceil_mode=True),
    pytest.param(VOLUME, layer("global_avg_pool"), nn.AdaptiveAvgPool3d(1), id="global_avg_pool"),
    same_keys("upsample", nn.Upsample, PLANE, scale_factor=3),
    same_keys("upsample", nn.Upsample, PLANE, size=(3, 16), mode="nearest-exact"),
    same_keys("upsample", nn.Upsample, LINE, scale_factor=0.6, mode="linear"),
    same_keys("upsample", nn.Upsample, PLANE, size=(10, 4), mode="bilinear", align_corners=True),
    same_keys("upsample", nn.Upsample, VOLUME, scale_factor=(2, 1.5, 1), mode="trilinear"),
    same_keys("pixel_shuffle", nn.PixelShuffle, PLANE, upscale_factor=2),
    same_keys("softmax", nn.Softmax, PLANE, dim=2),
    same_keys("layer_norm", nn.LayerNorm, PLANE, normalized_shape=(7, 9), eps=0.1),
    same_keys("layer_norm", nn.LayerNorm, PLANE, normalized_shape=9, bias=False),
    same_keys("layer_norm", nn.LayerNorm, LINE, normalized_shape=11, elementwise_affine=False),
    same_keys("group_norm", nn.GroupNorm, PLANE, num_groups=2, num_channels=8),
    same_keys("instance_norm", nn.InstanceNorm2d, PLANE, num_features=8),
    same_keys("instance_norm", nn.InstanceNorm1d, LINE, num_features=4, affine=True),
    same_keys("prelu", nn.PReLU, PLANE, num_parameters=8),
]


@pytest.mark.parametrize(("shape", "table", "module"), MODULES)
def test_a_layer_means_what_the_module_with_its_keys_means(shape, table, module):
    agrees(shape, [table], module)


FUNCTIONS = [
    (layer("mean", dim=[1, -1]), lambda x: x.mean((1, -1))),
    (layer("mean", axis=2, keepdim=True), lambda x: x.mean(2, keepdim=True)),
    (layer("argmax"), lambda x: x.argmax(1)),
    (
        layer("layer_norm", axis=1, elementwise_affine=False),
        lambda x: F.layer_norm(x.transpose(1, 3), (8,)).transpose(1, 3),
    ),
    (layer("pad", pad=[1, 2, -1, 0, 3, 1], value=2.5), lambda x: F.pad(x, (1, 2, -1, 0, 3, 1), value=2.5)),
    (layer("pad", padding=[[6, 0], 2], mode="reflect"), lambda x: F.pad(x, (2, 2, 6, 0), "reflect")),
    (layer("pad", padding=10, mode="replicate"), lambda x: F.pad(x, (10,) * 4, "replicate")),
    (layer("pad", padding=[[2, 9]], axis=-1, mode="circular"), lambda x: F.pad(x, (2, 9, 0, 0), "circular")),
    (layer("transpose", dims=[0, 3, 1, 2]), lambda x: x.permute(0, 3, 1, 2)),
    (layer("slice", axis=3, start=-2, step=-3), lambda x: x.flip(3)[..., 1::3]),
    (layer("split", split_size_or_sections=3), lambda x: x.split(3, 1)[-1]),
    (layer("flatten"), lambda x: x.flatten(1)),
    (layer("concat", "input", "input", axis=2), lambda x: torch.cat([x, x], 2)),
]


@pytest.mark.parametrize(("table", "function"), FUNCTIONS, ids=[str(table) for table, _ in FUNCTIONS])
def test_a_layer_agrees_with_its_function(table, function):
    agrees(PLANE, [table], function)


@pytest.mark.parametrize("op", ["add", "sub", "mul", "div"])
def test_arithmetic_keeps_the_order_of_its_operands(op):
    layers = [layer("global_avg_pool"), layer(op, "0", "input")]
    agrees(PLANE, layers, lambda x: getattr(torch, op)(x.mean((2, 3), keepdim=True), x))


ACTIVATIONS = [
    *((layer(name), getattr(F, name)) for name in ("relu", "relu6", "leaky_relu", "sigmoid", "tanh", "silu")),
    *((layer(name), getattr(torch, name)) for name in ("erf", "exp", "sqrt")),
    (layer("elu", alpha=0.5), nn.ELU(0.5)),
    (layer("softplus"), F.softplus),
    (layer("gelu"), F.gelu),
    (layer("gelu", approximate="tanh"), nn.GELU("tanh")),
    (layer("hardswish"), F.hardswish),
    (layer("hardsigmoid"), F.hardsigmoid),
    (layer("clip", min=-0.5), lambda x: x.clip(min=-0.5)),
]


@pytest.mark.parametrize(("table", "function"), ACTIVATIONS, ids=[str(table) for table, _ in ACTIVATIONS])
def test_activations_agree_on_every_kind_of_value(table, function):
    x = np.array([[np.nan, np.inf, -np.inf, 800, -800, *np.linspace(-8, 8, 65)]])
    agrees(x.shape, [table], function, x)


# PyTorch refuses the first two paddings, and takes the scales of the others in float32.
NO_REFERENCE = (
    "maxpool_dilated_wide_pad",
    "maxpool_same_special_values",
    "nearest_scale_near_2",
    "nearest_size_float_tie",
)


@pytest.mark.parametrize("name", [n for n in CASES if not n.startswith("conv") and n not in NO_REFERENCE])
def test_edge_cases(name):
    shape, keys = CASES[name]["input"], dict(CASES[name]["layer"])
    op = keys.pop("op")
    function = F.interpolate if op == "upsample" else getattr(F, f"{op}{len(shape) - 2}d")
    agrees(shape, [CASES[name]["layer"]], lambda x: function(x, **keys))


def test_uneven_padding_agrees_with_padding_first():
    agrees(
        PLANE,
        [layer("max_pool", kernel_size=2, stride=1, padding="same")],
        lambda x: F.max_pool2d(F.pad(x, (0, 1, 0, 1), value=-np.inf), 2, 1),
    )
    module = nn.Conv2d(8, 3, 3, stride=2)
    module.register_forward_pre_hook(lambda _, inputs: F.pad(inputs[0], (2, 0, 0, 1)))
    agrees(PLANE, [conv(3, 3, stride=2, padding=[[0, 1], [2, 0]])], module)


def ties_and_specials():
    values = [-np.inf, -np.inf, -1.0, -1.0, 0.0, 2.0, 2.0, np.inf, np.nan]
    return np.random.default_rng(1).choice(values, PLANE, p=[0.2, 0.2, 0.1, 0.1, 0.1, 0.1, 0.1, 0.05, 0.05])


@pytest.mark.parametrize(
    ("table", "function"),
    [
        (layer("max_pool", kernel_size=2), nn.MaxPool2d(2)),
        (layer("avg_pool", kernel_size=2), nn.AvgPool2d(2)),
        (layer("argmax"), lambda x: x.argmax(1)),
        (layer("softmax"), nn.Softmax(1)),
    ],
)
def test_ties_nan_and_infinities(table, function):
    agrees(PLANE, [table], function, ties_and_specials())


@pytest.mark.parametrize("keys", [{"kernel_size": 2}, {"kernel_size": 3, "stride": 1, "padding": 1}])
def test_unpooling_picks_the_same_cells_and_winners(keys):
    def reference(x):
        pooled, indices = F.max_pool2d(x, **keys, return_indices=True)
        changed = torch.arange(pooled[0, 0].numel(), dtype=x.dtype).reshape(pooled.shape[2:]) + 1
        planes = torch.zeros_like(x).flatten(2)
        # One window at a time, because max_unpool2d leaves the winner of a shared cell to chance.
        for window, value in enumerate(changed.flatten()):
            planes.scatter_(2, indices.flatten(2)[..., window, None], value.item())
        return planes.reshape(x.shape)

    pooled = list(F.max_pool2d(torch.zeros(PLANE), **keys).shape[1:])
    layers = [layer("max_pool", **keys), layer("constant", shape=pooled), layer("max_unpool", indices="0")]
    graph = build_spec(spec_of(PLANE, *layers)).graph
    ramp = np.broadcast_to(np.arange(np.prod(pooled[1:])).reshape(pooled[1:]) + 1, pooled)
    x = ties_and_specials()
    actual = oracle.evaluate(graph, {"input": x}, {"1.value": ramp})["2"]
    np.testing.assert_array_equal(actual, reference(torch.from_numpy(x)).numpy())
