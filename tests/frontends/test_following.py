"""Nets that read a module's weights at each call, by `convgen.compile` and by torch.compile."""

import copy
import pickle

import numpy as np
import pytest

import convgen

torch = pytest.importorskip("torch")

from convgen.torch_backend import placements  # noqa: E402

nn = torch.nn


class Tangle(nn.Module):
    """Weights that are stored as they are, worked out from others, or so plain that they could vanish."""

    def __init__(self):
        super().__init__()
        self.conv = nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 4, 1))
        self.norm, self.instance = nn.BatchNorm2d(4), nn.InstanceNorm2d(4, affine=True)
        self.gain, self.power = nn.Parameter(torch.tensor(1.0)), nn.Parameter(torch.tensor([2.0]))
        self.rows, self.matrix = nn.Parameter(torch.ones(2, 3)), nn.Parameter(torch.ones(3, 3))
        self.token = nn.Parameter(torch.zeros(1, 1, 2, 3))
        self.register_buffer("order", torch.arange(4))
        self.unlisted = [nn.PReLU()]

    def forward(self, x):
        y = self.norm(self.conv(x))[:, self.order] * self.gain + self.instance(x)
        y = torch.add((y.abs() + 1) ** self.power, self.rows, alpha=2) @ self.matrix
        y = self.unlisted[0](y - 9).masked_fill(self.rows < 0, self.gain)
        return torch.cat([self.token.expand(len(x), -1, -1, -1), y], 1)


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(4))

    def forward(self, x):
        return x * self.gain.exp()


def change(module):
    """Through `.data`, which leaves no mark."""
    for tensor in (*module.state_dict().values(), *getattr(module, "unlisted", [module])[0].parameters()):
        if tensor.is_floating_point():
            tensor.data.add_(torch.rand_like(tensor) * 0.5)
        elif tensor.ndim:
            tensor.data.copy_(tensor.roll(1))


def assert_same(fast, module, x):
    with torch.no_grad():
        torch.testing.assert_close(fast(x), module(x), rtol=1e-4, atol=1e-4)


@pytest.fixture(autouse=True)
def afresh():
    torch.manual_seed(0)
    torch.compiler.reset()
    placements(clear=True)


def test_a_net_follows_every_weight_and_compiles_once():
    module, x = Tangle().eval(), torch.randn(3, 4, 2, 3)
    net = convgen.compile(module, input=(1, 4, 2, 3), device="emulator")
    program = net.program
    assert_same(net, module, x)
    change(module)
    module.rows.data[0, 1] = -1
    module.matrix = nn.Parameter(torch.randn(3, 3).t())
    assert_same(net, module, x)
    np.testing.assert_allclose(net.reference(x), module(x).detach(), rtol=1e-4, atol=1e-4)
    assert net.program is program and not program.fixed_batch


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_so_does_the_backend(dynamic):
    module, x = Tangle().eval(), torch.randn(3, 4, 2, 3)
    fast = torch.compile(module, backend="convgen", dynamic=dynamic, options={"device": "emulator"})
    assert_same(fast, module, x)
    placements(clear=True)
    change(module)
    assert_same(fast, module, x)
    assert not placements()


@pytest.mark.slow
def test_other_sizes_checks_and_folders_have_the_present_weights(tmp_path):
    module = nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2)).eval()
    net, small, large = (
        convgen.compile(module, input=(1, 2, 2, 2)),
        *(torch.randn(1, 2, n, n) for n in (2, 3)),
    )
    for _ in range(2):
        change(module)
        assert_same(net, module, large)
    assert net.check().ok
    assert_same(convgen.load(net.build(tmp_path)), module, small)


@pytest.mark.slow
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_follows_the_weights_of_its_own_module(duplicate):
    module, x = Gain(), torch.randn(2, 4)
    net = convgen.compile(module, input=(2, 4))
    twin, its_net = duplicate((module, net))
    program = its_net.program
    twin.gain.data.add_(1)
    assert_same(its_net, twin, x)
    assert_same(net, module, x)
    assert its_net.program is program


def test_a_fold_that_would_come_to_overflow_is_never_made():
    module = nn.Sequential(nn.Conv2d(1, 1, 1, bias=False), nn.BatchNorm2d(1)).eval().half()
    net, x = convgen.compile(module, input=(1, 1, 2, 2)), torch.tensor([0, 2.0**-10, -0.5, 0.5]).half()
    for tensor, value in ((module[0].weight, 3), (module[1].weight, 100), (module[1].running_var, 0)):
        tensor.data.fill_(value)
    torch.testing.assert_close(net(x.view(1, 1, 2, 2)), module(x.view(1, 1, 2, 2)))


def test_a_net_follows_its_module_into_another_type():
    module, x = nn.Conv2d(1, 1, 1).half(), torch.full((1, 1, 2, 2), 1e6)
    free, narrow = (convgen.compile(module, input=x.shape, dtype=dtype) for dtype in (None, "bfloat16"))
    module.float()
    torch.testing.assert_close(free(x), module(x))
    assert narrow(x).dtype is torch.bfloat16


class Masked(nn.Module):
    """The mask's values decide which layers there are."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.tensor([True, False, True, False]))
        self.update = nn.Parameter(torch.ones(1))

    def forward(self, x):
        return torch.ops.aten.index_put(x, [None, self.mask], self.update, True)


@pytest.mark.parametrize("way", ["net", pytest.param("backend", marks=pytest.mark.slow)])
def test_a_value_that_shapes_the_net_builds_it_again(way):
    module, x = Masked(), torch.randn(2, 4)
    fast = convgen.compile(module, input=(2, 4)) if way == "net" else torch.compile(module, backend="convgen")
    for _ in range(2):
        assert_same(fast, module, x)
        change(module)
    assert all(placement.where == "convgen" for placement in placements())
