"""A net from a module is one function, at every size and in every copy."""

import copy
import pickle
import threading
from collections import namedtuple
from types import SimpleNamespace

import pytest

import convgen

torch = pytest.importorskip("torch")

from convgen.frontends.torch.state import look_at  # noqa: E402

nn = torch.nn

SMALL, LARGE = torch.arange(4.0).view(1, 1, 2, 2), torch.arange(6.0).view(1, 1, 2, 3)
OUTSIDE = {"factor": 1.0}


class Scaled(nn.Module):
    """It reads every kind of state that is no weight."""

    def __init__(self):
        super().__init__()
        self.act, self.plain, self.listed, self.number = nn.ReLU(), torch.tensor([2.0]), [torch.ones(1)], 3
        self.register_buffer("unsaved", torch.ones(1), persistent=False)
        self.options = SimpleNamespace(shift=1.0)

    def forward(self, x):
        scale = self.plain * self.listed[0] * self.unsaved * self.number * OUTSIDE["factor"]
        return self.act(x * scale + self.options.shift)


CHANGES = [
    lambda module: module.plain.neg_(),
    lambda module: setattr(module, "act", nn.Tanh()),
    lambda module: module.listed[0].mul_(0.01),
    lambda module: module.unsaved.add_(1),
    lambda module: setattr(module, "number", 5),
    lambda module: setattr(module.options, "shift", 0.25),
    lambda module: module.register_forward_hook(lambda *call: -call[-1]),
]


def compiled(module, weights=None, shape=SMALL.shape):
    return convgen.compile(module, weights, input=shape, device="emulator")


def assert_computes(net, module, inputs=(SMALL, LARGE)):
    with torch.no_grad():
        for x in inputs:
            torch.testing.assert_close(net(x), module(x))


def test_with_its_own_weights_a_net_keeps_the_module_as_it_was():
    module = Scaled()
    module.closure = lambda x: module.act(x)  # it would look past a copy of the module
    module.register_forward_pre_hook(lambda _, inputs: module.closure(inputs[0] - 1))
    before = module(SMALL), module(LARGE)
    net = compiled(module, {})
    for change in CHANGES:
        change(module)
    after = module(LARGE)
    torch.testing.assert_close((net(SMALL), net(LARGE)), before)
    assert torch.equal(module(LARGE), after)


def test_otherwise_it_follows_the_module_at_every_size():
    module = Scaled().eval()
    net = compiled(module)
    for change in CHANGES:
        before, weight = look_at(module), module.unsaved.clone()
        change(module)
        assert (look_at(module) == before) == (module.unsaved != weight)
    assert_computes(net, module)
    program = net.program
    assert_computes(net, module.train())
    assert net.program is program


def test_a_change_that_no_snapshot_holds_is_refused(monkeypatch):
    net = compiled(Scaled())
    monkeypatch.setitem(OUTSIDE, "factor", 2.0)
    assert torch.equal(net(SMALL), 6 * SMALL + 1)
    with pytest.raises(convgen.SpecError, match=r"another function.*a global"):
        net(LARGE)


@pytest.mark.slow
def test_a_size_with_other_outputs_is_refused():
    class Fickle(nn.Module):
        def forward(self, x):
            return x.relu() if x.shape[-1] == 2 else (x.tanh(), x.relu())

    with pytest.raises(convgen.SpecError, match="its outputs would be"):
        compiled(Fickle())(LARGE)


class Rows(nn.Module):
    """At 4x4 a sample is one row, and the batch is free. At 6x6 it is four."""

    def __init__(self):
        super().__init__()
        self.conv, self.linear = nn.Conv2d(2, 2, 3), nn.Linear(8, 3)

    def forward(self, x):
        return self.linear(self.conv(x).view(-1, 8))


@pytest.mark.parametrize(
    ("planned", "others"), [(1, [(3, 6)]), pytest.param(3, [(1, 6), (3, 6), (4, 5)], marks=pytest.mark.slow)]
)
def test_a_size_that_fixes_the_batch_is_planned_for_the_batch_that_comes(planned, others):
    module = Rows()
    net = compiled(module, shape=(planned, 2, 4, 4))
    assert_computes(net, module, [torch.randn(batch, 2, size, size) for batch, size in others])


@pytest.mark.parametrize(
    "weights", [None, pytest.param({}, marks=pytest.mark.slow)], ids=["following", "frozen"]
)
def test_a_net_pickles_though_its_module_does_not(weights):
    module = Scaled()
    module.lock = threading.Lock()
    net = compiled(module, weights)
    if weights is None:
        module.plain.add_(1)
    twin = pickle.loads(pickle.dumps(net))
    assert_computes(twin, module, [SMALL, torch.cat([SMALL, -SMALL])])
    with pytest.raises(convgen.SpecError, match=r"pickled without its module.*lock"):
        twin(LARGE)


@pytest.mark.slow
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_follows_the_copy_of_its_module(duplicate):
    module = Scaled()
    module.net = compiled(module)
    twin = duplicate(module)
    twin.plain.add_(1)
    assert_computes(twin.net, twin)
    assert_computes(module.net, Scaled(), [SMALL])


def test_given_weights_that_the_modules_type_cannot_hold_are_refused():
    module = nn.Conv2d(1, 1, 1, bias=False).half()
    with pytest.raises(convgen.SpecError, match="'weight' has a value that is too large"):
        compiled(module, {"weight": torch.full((1, 1, 1, 1), 1e5)})


def test_it_follows_nested_records_and_leaves_training_with_the_module():
    class Configured(nn.Module):
        def forward(self, x):
            return x * self.options.head.gain * self.pair.first + self.training

    module = Configured()
    module.options = SimpleNamespace(head=SimpleNamespace(gain=2.0))
    module.pair = namedtuple("Pair", "first second")(torch.ones(1), None)
    net = compiled(module)
    for change in (module.eval, module.pair.first.neg_, lambda: setattr(module.options.head, "gain", 3.0)):
        change()
        assert_computes(net, module, [SMALL])
    module.train()
    assert torch.equal(net(SMALL), -3 * SMALL)
