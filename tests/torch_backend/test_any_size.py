"""Under torch.compile, one net serves all the sizes that Dynamo leaves open."""

import pytest

torch = pytest.importorskip("torch")

from convgen.torch_backend import placements  # noqa: E402

nn, F = torch.nn, torch.nn.functional


@pytest.fixture(autouse=True)
def afresh(caplog):
    caplog.set_level("INFO", "convgen")
    torch.manual_seed(0)
    torch.compiler.reset()
    placements(clear=True)


class Skip(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 3, 3, 2, 1), nn.BatchNorm2d(3).eval()

    def forward(self, x):
        y = F.leaky_relu(self.norm(self.conv(x)), 0.2)
        return F.interpolate(y, size=x.shape[2:], mode="bilinear") + x / x.shape[-1]


def nets_for(model, inputs, dynamic=True):
    """How many were compiled, to give eager's results."""
    fast = torch.compile(model, backend="convgen", dynamic=dynamic, options={"device": "emulator"})
    with torch.no_grad():
        for x in inputs:
            torch.testing.assert_close(fast(x), model(x), check_stride=True, rtol=1e-4, atol=1e-4)
    return sum(placement.where == "convgen" for placement in placements())


def pictures(*sizes):
    return [torch.randn(batch, 3, height, width) for batch, height, width in sizes]


def test_it_compiles_once():
    assert nets_for(Skip(), pictures((2, 6, 8), (4, 9, 5), (2, 7, 7))) == 1


@pytest.mark.slow
def test_it_compiles_once_more_when_pytorch_switches():
    assert nets_for(Skip(), pictures((1, 6, 8), (1, 9, 5), (1, 7, 7), (1, 12, 4)), dynamic=None) == 2


@pytest.mark.slow
def test_channels_last_stays():
    inputs = [x.contiguous(memory_format=torch.channels_last) for x in pictures((2, 6, 8), (4, 9, 5))]
    assert nets_for(nn.Conv2d(3, 4, 3), inputs) == 1


@pytest.mark.slow
def test_views_with_open_strides():
    assert (
        nets_for(nn.Conv2d(3, 4, 3), [x[..., 1:-1] for x in pictures((2, 6, 9), (4, 9, 7), (2, 8, 12))]) == 1
    )


@pytest.mark.slow
def test_a_float_that_changes_is_heeded():
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.LeakyReLU(0.1))

    def inputs():
        yield torch.randn(2, 3, 4, 5)
        model[1].negative_slope = 0.5
        yield torch.randn(2, 3, 4, 5)

    assert nets_for(model, inputs())


@pytest.mark.slow
def test_new_weights_are_seen():
    model = nn.Conv1d(3, 4, 3)

    def inputs():
        yield torch.randn(2, 3, 7)
        model.weight.data.mul_(2)
        yield from (torch.randn(2, 3, 9), torch.randn(4, 3, 5))

    assert nets_for(model, inputs()) == 1


@pytest.mark.slow
def test_results_that_share_memory_are_compiled_for_each_size():
    def model(x):
        y = x.relu()
        return y, y[:, :1]

    assert nets_for(model, pictures((2, 6, 8), (2, 9, 5))) == 2
