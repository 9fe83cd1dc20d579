"""The batch of a module is a symbol, and PyTorch's guards are its bounds."""

import pytest

import convgen
from convgen.frontends.source import read_source
from tests.frontends.graphs import assert_close, evaluate, random
from tests.frontends.test_torch_modules import Lambda, agrees, seeded

torch = pytest.importorskip("torch")
nn = torch.nn


def by_size(x):
    return x * 2 if x.shape[0] < 4 else x * 3


def writes_through_a_view_of_one_sample(x):
    y = x.clone()
    y.transpose(0, 1).reshape(-1).relu_()
    return y


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("function", "planned", "least", "most"),
    [
        (by_size, 1, 1, 3),
        (by_size, 8, 4, None),
        (lambda x: x + len(x) // 4, 5, 4, 7),
        # PyTorch takes any symbolic size for more than 1, unless it is told otherwise.
        (lambda x: x[:, 1:].flatten(1) * (2 if x.shape[0] == 1 else 3), 2, 2, None),
        (lambda x: x * x.squeeze(0).ndim, 1, 1, 1),
        slow(lambda x: x + torch.ones(x.shape).cumsum(0), 2, 2, 2),
        (writes_through_a_view_of_one_sample, 1, 1, 1),
        slow(lambda x: x.squeeze(), 3, 2, None),
        slow(lambda x: x * len(x.split(4)), 1, 1, 4),
    ],
)
def test_a_module_that_reads_its_batch_has_bounds(function, planned, least, most):
    imported = read_source(Lambda(function), (planned, 3, 2))
    assert imported.tables["sizes"] == {"batch": {"min": least} | ({"max": most} if most else {})}
    for x in (random(least, 3, 2), random(most or 40, 3, 2)):
        assert_close(evaluate(imported, x), [function(torch.tensor(x)).numpy()])


@pytest.mark.parametrize("function", [by_size, slow(lambda x: x - x.mean(0))])
def test_outside_its_bounds_a_net_is_planned_again(function):
    net = convgen.compile(Lambda(function), input=(1, 3), device="emulator")
    for x in (torch.tensor(random(batch, 3)) for batch in (1, 8)):
        torch.testing.assert_close(net(x), function(x))


@pytest.mark.slow
def test_torch_compile_plans_for_each_batch():
    compiled = torch.compile(by_size, backend="convgen", dynamic=True, options={"device": "emulator"})
    for x in (torch.tensor(random(batch, 3)) for batch in (1, 3, 8)):
        torch.testing.assert_close(compiled(x), by_size(x))


class Attention(nn.Module):
    """A class token, attention as vision transformers write it, and then PyTorch's own."""

    def __init__(self):
        super().__init__()
        self.token, self.qkv = nn.Parameter(torch.ones(1, 1, 8)), nn.Linear(8, 24)
        self.own = nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, x):
        x = torch.cat([self.token.expand(x.shape[0], -1, -1), x], 1)
        batch, length, _ = x.shape
        q, k, v = self.qkv(x).reshape(batch, length, 3, 2, 4).permute(2, 0, 3, 1, 4)
        x = ((q @ k.transpose(-2, -1)).softmax(-1) @ v).transpose(1, 2).reshape(batch, length, 8)
        return self.own(x.relu_(), x, x)[0]


def test_attention_moves_the_batch_and_leaves_it_free():
    assert "sizes" not in agrees(Attention(), (1, 4, 8), batch=3).tables


@pytest.mark.slow
def test_attention_through_the_kernels():
    module, x = seeded(Attention()), torch.tensor(random(3, 4, 8))
    net = convgen.compile(module, module.state_dict(), input=(1, 4, 8), device="emulator")
    assert_close([net(x).numpy()], [module(x).detach().numpy()])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("exported", "axes"), [(1, None), (2, None), (1, {"x": {0: "batch"}})])
def test_exported_attention_leaves_the_batch_free(exported, axes, tmp_path):
    module, x, path = seeded(Attention()), torch.tensor(random(3, 4, 8)), tmp_path / "model.onnx"
    torch.onnx.export(module, (x[:exported],), path, dynamo=False, input_names=["x"], dynamic_axes=axes)
    imported = read_source(path)
    assert "sizes" not in imported.tables
    assert_close(evaluate(imported, x.numpy()), [module(x).detach().numpy()])


def test_constants_that_follow_the_batch_leave_it_free():
    def padded(x):
        batch = x.shape[0]
        rows = (
            torch.arange(4.0).repeat(batch, 1),
            torch.full((batch, 2), 0.5),
            torch.ones(batch, 3).cumsum(1).cos(),
        )
        return torch.cat([x, *rows], 1) * torch.tensor(2.0).item()

    assert "sizes" not in agrees(Lambda(padded), (1, 3), batch=3).tables


def test_a_choice_of_strides_leaves_the_batch_free():
    def pooled(x):
        pixels = x.permute(0, 3, 1, 2)
        return nn.functional.adaptive_avg_pool2d(pixels, 1) + pixels.to(memory_format=torch.channels_last)

    assert "sizes" not in agrees(Lambda(pooled), (1, 2, 2, 4), batch=3).tables


def test_several_inputs_share_their_batch():
    class Sum(nn.Module):
        def forward(self, a, b):
            return a + b if b.shape[0] < 4 else a - b

    assert read_source(Sum(), {"a": (1, 3), "b": (1, 3)}).tables["sizes"] == {"batch": {"min": 1, "max": 3}}
