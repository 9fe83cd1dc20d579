"""torch.compile(backend="convgen"), with the kernels in the emulator."""

import copy
import gc

import pytest

torch = pytest.importorskip("torch")

import convgen  # noqa: E402
from benchmarks.zoo.seeding import seeded  # noqa: E402
from convgen.torch_backend import placements  # noqa: E402
from convgen.torch_backend.segment import Segment  # noqa: E402

nn = torch.nn


@pytest.fixture(autouse=True)
def afresh():
    torch.manual_seed(0)
    torch.compiler.reset()
    placements(clear=True)


def compiled(model, **options):
    return torch.compile(model, backend="convgen", options={"device": "emulator", **options})


def ops_in(where):
    return [op for placement in placements() if placement.where == where for op in placement.ops]


def block():
    return seeded(nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True)))


def same(model, fast, x):
    with torch.no_grad():
        torch.testing.assert_close(fast(x), model(x), check_stride=True)


def test_what_convgen_cannot_take_stays_in_pytorch(caplog):
    first = block()

    def model(x):
        y = first(x)
        return y.flatten(1), (y.lgamma().relu() + y).argmax(1)

    same(model, compiled(model), torch.randn(2, 3, 5, 5))
    assert ops_in("pytorch") == ["lgamma"]
    assert {"conv2d", "relu", "add.Tensor", "argmax"} <= set(ops_in("convgen"))
    assert "pytorch runs lgamma: this op is not supported" in caplog.text


def test_changed_weights_are_never_stale():
    model, x = block(), torch.randn(2, 3, 5, 5)
    fast = compiled(model)
    for change in (
        lambda: None,
        lambda: model[0].weight.data.mul_(-2),
        lambda: model[1].running_mean.numpy().fill(0.25),
        lambda: setattr(model[0].bias, "data", torch.randn(4)),
    ):
        change()
        same(model, fast, x)
        same(model, fast, x)
    assert ops_in("convgen").count("conv2d") == 1
    assert not ops_in("pytorch")


def test_two_frozen_models_of_one_class_keep_their_own_weights():
    models, x = [nn.Sequential(nn.Conv2d(3, 4, 1)) for _ in range(2)], torch.randn(1, 3, 2, 2)
    for model in models * 2:
        same(model, compiled(model, frozen_weights=True), x)
    assert ops_in("convgen") == ["conv2d"] * 2


def test_an_empty_batch_stays_in_pytorch():
    model = block()
    same(model, compiled(model), torch.randn(0, 3, 5, 5))
    assert not ops_in("convgen")


def test_other_shapes_and_layouts():
    model = block()
    fast = compiled(model)
    same(model, fast, torch.randn(2, 3, 5, 5))
    same(model, fast, torch.randn(3, 3, 6, 4).to(memory_format=torch.channels_last))
    assert not ops_in("pytorch")


def test_half_precision():
    model = block().bfloat16()
    with torch.no_grad():
        x = torch.randn(2, 3, 5, 5).bfloat16()
        torch.testing.assert_close(compiled(model)(x), model(x), atol=0.03, rtol=0.02)
    assert not ops_in("pytorch")


def test_gradients_come_from_pytorch():
    model, x = block(), torch.randn(2, 3, 5, 5, requires_grad=True)
    wanted = [x, *model.parameters()]
    found = torch.autograd.grad(compiled(model)(x).square().sum(), wanted)
    torch.testing.assert_close(found, torch.autograd.grad(model(x).square().sum(), wanted))
    assert "gradients" in placements()[0].reason


def test_training_mode_keeps_its_meaning():
    model = nn.Sequential(*block(), nn.Dropout()).train()
    twin, x = copy.deepcopy(model), torch.randn(2, 3, 5, 5)
    fast = compiled(model)
    with torch.no_grad():
        for _ in range(2):
            found, undropped = fast(x), twin[:3](x)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    torch.testing.assert_close(found[found > 0], 2 * undropped[found > 0])
    assert 0 < (found > 0).sum() < (undropped > 0).sum()
    assert "conv2d" in ops_in("convgen")


def test_views_and_writes_keep_their_meaning():
    def model(x):
        y = x.relu()
        return y, y.flatten(), x[0]

    with torch.no_grad():
        y, flat, row = compiled(model)(x := torch.randn(2, 3))
        assert (flat.data_ptr(), row.data_ptr()) == (y.data_ptr(), x.data_ptr())
        compiled(lambda x: x.fill_(2).relu())(x)
    assert (x == 2).all()


def test_a_fold_that_overflows_is_not_made():
    model = nn.Sequential(nn.Conv2d(1, 1, 1, bias=False), nn.BatchNorm2d(1)).eval().half()
    for tensor, value in ((model[0].weight, 3), (model[1].weight, 100), (model[1].running_var, 0)):
        tensor.data.fill_(value)
    same(model, compiled(model), torch.tensor([0, 2.0**-10, -0.5, 1]).half().view(1, 1, 2, 2))
    assert not ops_in("pytorch")


@pytest.mark.parametrize(
    ("place", "error"),
    [
        ("convgen.net.net.compile_for", convgen.CompileError("NVRTC is missing")),
        ("convgen.net.net.Net.run", convgen.DeviceError("the GPU is out of memory")),
        ("convgen.torch_backend.dispatch.partition", KeyError("a bug")),
    ],
)
def test_pytorch_runs_whatever_convgen_fails_on(monkeypatch, place, error):
    def fail(*arguments, **keywords):
        raise error

    monkeypatch.setattr(place, fail)
    model = nn.Sequential(*block(), nn.Flatten())
    same(model, compiled(model), torch.randn(2, 3, 5, 5).to(memory_format=torch.channels_last))
    assert error.args[0] in placements()[-1].reason


@pytest.mark.slow
def test_plans_are_bounded(monkeypatch):
    monkeypatch.setattr("convgen.runtime.recent.SIZES", 2)
    model = nn.Conv2d(3, 4, 1)

    def whole(x):  # one op stays, so each size has its plan
        return model(x).lgamma()

    fast = torch.compile(whole, backend="convgen", dynamic=True, options={"device": "emulator"})
    for width in (5, 6, 7):
        same(whole, fast, torch.randn(2, 3, 4, width))
    gc.collect()
    segments = [found for found in gc.get_objects() if type(found) is Segment]
    assert sum(found._outputs[0].meta["val"].shape[:3] == (2, 4, 4) for found in segments) == 2


def test_an_unknown_option_is_an_error():
    with pytest.raises(Exception, match="did you mean 'device'"):
        compiled(block(), devise="cuda")(torch.randn(1, 3, 5, 5))
    with pytest.raises(Exception, match="unknown arch"):
        compiled(block(), arch="sm_1")(torch.randn(1, 3, 5, 5))
