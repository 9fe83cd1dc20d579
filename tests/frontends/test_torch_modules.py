"""Modules as a source, against PyTorch itself."""

import pickle

import pytest

import convgen
from convgen.frontends.source import read_source
from tests.frontends.graphs import assert_close, evaluate, ops_of, random

torch = pytest.importorskip("torch")

from benchmarks.zoo.seeding import seeded  # noqa: E402

nn, F = torch.nn, torch.nn.functional


class Lambda(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        self.parts = nn.ModuleDict(parts)

    def forward(self, x):
        return self.function(x, **self.parts)


def agrees(module, shape, batch=None):
    imported, x = read_source(seeded(module), shape), random(batch or shape[0], *shape[1:])
    with torch.no_grad():
        expected = module(torch.tensor(x))
    assert_close(evaluate(imported, x), [y.numpy() for y in torch.utils._pytree.tree_leaves(expected)])
    return imported


def test_layers():
    parts = {
        "same": nn.Conv2d(4, 6, (2, 4), padding="same", dilation=(3, 1), groups=2),
        "reflect": nn.Conv2d(4, 3, 3, 2, 1, padding_mode="reflect", bias=False),
        "grow": nn.ConvTranspose2d(4, 6, 3, (2, 3), (1, 0), (1, 2), groups=2),
        "line": nn.Sequential(
            nn.Flatten(2), nn.Conv1d(4, 2, 3), nn.AvgPool1d(2), nn.Upsample(9, mode="linear")
        ),
        "volume": nn.Sequential(nn.Unflatten(1, (1, 4)), nn.ConvTranspose3d(1, 2, 2), nn.MaxPool3d(2)),
        "batch": nn.BatchNorm2d(4, affine=False),
        "instance": nn.InstanceNorm2d(4, affine=True),
        "tracked": nn.InstanceNorm2d(4, track_running_stats=True),
        "group": nn.GroupNorm(2, 4),
        "layer": nn.LayerNorm((6, 8), bias=False),
        "linear": nn.Sequential(nn.Linear(8, 3), nn.Dropout(), nn.PReLU(4)),
        "max": nn.MaxPool2d(3, 2, 1, ceil_mode=True),
        "mean": nn.AvgPool2d(3, 2, ceil_mode=True),
        "adaptive": nn.Sequential(nn.AdaptiveMaxPool2d((3, 4)), nn.AdaptiveAvgPool2d((1, 2))),
        "nearest": nn.Upsample(scale_factor=1.7),
        "exact": nn.Upsample((5, 11), mode="nearest-exact"),
        "corners": nn.Upsample((7, 3), mode="bilinear", align_corners=True),
        "shuffles": nn.Sequential(nn.PixelUnshuffle(2), nn.PixelShuffle(4)),
    }
    module = Lambda(lambda x, **parts: {name: part(x) for name, part in parts.items()}, **parts)
    assert agrees(module, (1, 4, 6, 8), batch=3).tables["outputs"] == list(parts)


def test_functions():
    def functions(x):
        pooled, indices = F.max_pool2d(x, 2, return_indices=True)
        changed = x.clone()
        changed.view(len(x), -1).relu_()  # reaches `changed` through its view
        return [
            *(f(x) for f in (F.relu6, F.hardsigmoid, F.mish, F.elu, torch.abs, torch.erf, torch.exp)),
            F.softplus(x, 2) + F.gelu(x, approximate="tanh") + F.leaky_relu(x, 0.3) + x.clamp(max=0.2),
            (1 - x) / (x**2 + 1).sqrt() + torch.sub(x, x[:, :1], alpha=2) * (x.square() + 1).rsqrt(),
            F.max_unpool2d(pooled * 2, indices, 2),
            torch.stack(x.flip(1, 3).unbind(1), -1)[:, 1::2, -1],
            F.pad(x, (1, -2, 0, 1, 1, 0), value=3.0).repeat(1, 2, 1, 1),
            x.mean((1, 3), keepdim=True).expand_as(x) + x.sum(2, keepdim=True),
            (x @ x.mT).softmax(2).argmax(-1),
            changed,
        ]

    assert "fixed_batch" not in agrees(Lambda(functions), (2, 4, 6, 8), batch=3).tables


@pytest.mark.parametrize(
    "function", [lambda x: x / len(x), lambda x: x.relu() if len(x) == 1 else x, lambda x: x - x.mean()]
)
def test_a_module_that_looks_at_its_batch_has_a_fixed_one(function):
    assert agrees(Lambda(function), (1, 4)).tables["fixed_batch"]


def test_definitions_that_write_in_place_or_name_their_results():
    def function(x):
        low, high = x.aminmax(dim=1)
        return low + low.isclose(high, atol=2)

    agrees(Lambda(function), (2, 3, 4))


def test_cosine_similarity_takes_any_batch():
    def function(x):
        return [torch.cosine_similarity(x, y) for y in (x + 1, x[:, :1], x * 0, torch.ones(3, 1))]

    agrees(Lambda(function), (2, 3, 4), batch=3)


def test_factors_that_round_to_a_whole_ratio():
    def function(x):
        same, double = (nn.functional.interpolate(x, None, each, "bilinear") for each in (1.1, 2.1))
        return same + double[..., 3:, 4:]

    agrees(Lambda(function), (2, 1, 3, 4))


def test_a_net_follows_its_modules_weights_unless_it_was_given_its_own():
    module = seeded(nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True)))
    imported = read_source(module, (1, 3, 5, 5))
    assert ops_of(imported.tables) == ["conv", "batch_norm+relu"]
    assert set(imported.weights) == set(module.state_dict()) - {"1.num_batches_tracked"}

    net = convgen.compile(module, input=(1, 3, 5, 5), device="emulator")
    frozen = convgen.compile(module, module.state_dict(), input=(1, 3, 5, 5), device="emulator")
    inputs = [torch.tensor(random(2, 3, 5, 5)), torch.tensor(random(1, 3, 4, 6))]
    expected = [module(x).detach().numpy() for x in inputs]
    assert_close([net(x).numpy() for x in inputs], expected)
    module[0].weight.data.neg_()
    assert_close([frozen(x).numpy() for x in inputs], expected)
    assert_close([net(x).numpy() for x in inputs], [module(x).detach().numpy() for x in inputs])
    assert_close([pickle.loads(pickle.dumps(net)).reference(inputs[0])], [module(inputs[0]).detach().numpy()])


@pytest.mark.parametrize(
    ("module", "input", "complaint"),
    [
        (nn.BatchNorm1d(4), (2, 4), "training mode"),
        (nn.Dropout(), (2, 4), "training mode"),
        (nn.Dropout1d(), (2, 4, 3), "training mode"),
        (Lambda(lambda x: x.lgamma().i0()), (2, 4), r"(?s)'lgamma'.*'i0'"),
        (Lambda(lambda x: x.double().sin()), (2, 4), "sin is not supported in float64"),
        (Lambda(lambda x: x if x.sum() > 0 else -x), (2, 4), "cannot trace"),
        (nn.Linear(4, 2).double(), (2, 4), "float64"),
        (nn.LazyLinear(2), (2, 4), "holds no values"),
        (nn.Linear(4, 2, device="meta"), (2, 4), "holds no values"),
        (nn.ReLU(), None, "input="),
    ],
)
def test_what_a_net_cannot_do_is_refused_by_name(module, input, complaint):
    with pytest.raises(convgen.SpecError, match=complaint):
        read_source(module, input)
