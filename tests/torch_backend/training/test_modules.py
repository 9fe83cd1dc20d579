"""Converted models as people use them. Most tests share one small layer, and so its kernels."""

import copy
import functools
import io
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from torch.nn.utils import parametrizations, parametrize  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

import convgen  # noqa: E402
from convgen.torch_backend import convert, placements  # noqa: E402
from convgen.torch_backend.training import nets  # noqa: E402
from tests.torch_backend.training.support import (  # noqa: E402
    converted,
    derivatives,
    without_pytorchs_convolutions,
)

nn, F, slow = torch.nn, torch.nn.functional, pytest.mark.slow


def small(kind=nn.Conv1d):
    return kind(2, 2, 3, padding=1)


def two():
    return nn.Sequential(small(), nn.Tanh(), small())


def agree(model, ours, x=None):
    x = torch.randn(2, 2, 5) if x is None else x
    dy, wanted = derivatives(model, x)
    with without_pytorchs_convolutions():
        torch.testing.assert_close(derivatives(ours, x, dy)[1], wanted, rtol=1e-4, atol=1e-5)


def ran():
    return [op for placement in placements() if placement.where == "convgen" for op in placement.ops]


def test_the_model_stays_what_it_was():
    model, seen = two(), []
    original, layer, weights = copy.deepcopy(model), model[0], list(model.parameters())
    layer.register_forward_hook(lambda *_: seen.append("hook"))
    assert convert(convert(model), device="emulator") is model and model[0] is layer
    assert isinstance(layer, nn.Conv1d) and repr(model) == repr(original)
    assert all(a is b for a, b in zip(weights, model.parameters(), strict=True))
    model.load_state_dict((other := two()).state_dict())
    agree(other, model)
    assert seen == ["hook"]


@slow
def test_copies_are_converted_and_have_their_own_weights():
    model = two()
    ours, file = converted(model), io.BytesIO()
    torch.save(ours, file)
    file.seek(0)
    copies = [copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)), torch.load(file, weights_only=False)]
    ours[0].weight.data.zero_()
    for each in copies:
        agree(model, each)


def test_only_the_gradients_that_are_needed_are_computed():
    def ops_for(step, frozen=()):
        ours = converted(small())
        placements(clear=True)
        for name in frozen:
            getattr(ours, name).requires_grad_(False)
        step(ours, torch.randn(2, 2, 5))
        return ran()[1:]

    assert ops_for(lambda ours, x: ours(x).sum().backward()) == ["conv_weight_grad", "conv_bias_grad"]
    assert ops_for(lambda ours, x: ours(x).sum().backward(), ["weight"]) == ["conv_bias_grad"]
    for x in (torch.randn(2, 2, 5, requires_grad=True), nn.Parameter(torch.randn(2, 2, 5))):
        assert ops_for(lambda ours, _, x=x: torch.autograd.grad(ours(x).sum(), x)) == ["conv_transpose1d"]


@slow
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_and_accumulation(reentrant):
    model, xs = two(), torch.randn(2, 2, 2, 5, requires_grad=True)
    ours = converted(model)
    with without_pytorchs_convolutions():
        for x in xs:
            checkpoint(ours, x, use_reentrant=reentrant).square().sum().backward()
    model(xs.flatten(0, 1)).square().sum().backward()
    torch.testing.assert_close(*([w.grad for w in each.parameters()] for each in (ours, model)))


@slow
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("kind", [nn.Conv1d, nn.ConvTranspose1d])
@pytest.mark.parametrize(
    "norm", [nn.utils.weight_norm, parametrizations.weight_norm, parametrizations.spectral_norm]
)
@pytest.mark.parametrize("is_converted_first", [False, True])
def test_normed_weights(kind, norm, is_converted_first):
    model = norm(small(kind))
    ours = (
        norm(converted(small(kind))) if is_converted_first else convert(norm(small(kind)), device="emulator")
    )
    ours.load_state_dict(model.state_dict())
    agree(model, ours)
    for each in (model, ours):
        if norm is nn.utils.weight_norm:
            nn.utils.remove_weight_norm(each)
        else:
            parametrize.remove_parametrizations(each, "weight")
    agree(model, copy.deepcopy(ours))


def test_converting_a_copy_of_a_parametrised_layer_leaves_the_original():
    model = parametrizations.weight_norm(small())
    converted(model)
    model(torch.randn(2, 2, 5))
    assert not placements()


class Standardised(nn.Conv1d):
    def forward(self, x):
        return F.conv1d(x, self.weight - self.weight.mean(), bias=self.bias, padding="same")


class Causal(nn.Conv1d):
    def forward(self, x):
        return super().forward(F.pad(x, (1, 0)))[..., :-1]


class Scaled(nn.ConvTranspose1d):
    def forward(self, x):
        return super().forward(x) * 2


@slow
@pytest.mark.parametrize("kind", [Standardised, Causal, Scaled])
def test_subclasses_keep_their_own_code(kind):
    model = small(kind)
    ours = pickle.loads(pickle.dumps(converted(model)))
    assert isinstance(ours, kind)
    agree(model, ours)


def test_pytorchs_counter_finds_the_same_flops():
    model, totals = two(), []
    for each in (model, converted(model)):
        with FlopCounterMode(display=False) as counter:
            each(torch.randn(2, 2, 5)).sum().backward()
        totals.append(counter.get_total_flops())
    assert totals[0] == totals[1] > 0


def test_a_wrapped_forward_and_a_layer_of_the_same_type():
    model, wrapped = small(nn.ConvTranspose1d), small(nn.ConvTranspose1d)
    wrapped.forward = functools.partial(nn.ConvTranspose1d.forward, wrapped)
    for ours in (converted(converted(wrapped)), small(type(converted(model)))):
        ours.load_state_dict(model.state_dict())
        agree(model, ours)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript_is_told_apart():
    with pytest.raises(convgen.SpecError, match="takes no converted model"):
        torch.jit.script(converted(two()))
    convert(torch.jit.script(two()))
    assert [each.ops for each in placements()] == [("TorchScript modules",)]


@slow
def test_a_lazy_layer():
    ours, model = convert(nn.LazyConv1d(2, 3, padding=1), device="emulator"), small()
    ours(torch.randn(2, 2, 5))
    model.load_state_dict(ours.state_dict())
    agree(model, ours)


@slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_torch_compile(dynamic):
    reflecting = nn.Conv1d(2, 2, 3, np.int64(2), np.int64(1), padding_mode="reflect")
    model = nn.Sequential(small(Standardised), nn.Tanh(), reflecting, nn.ConvTranspose1d(2, 2, 4, 2))
    fast = torch.compile(converted(model), backend="aot_eager", dynamic=dynamic, fullgraph=True)
    for shape in ((2, 2, 8), (3, 2, 11))[: 1 + dynamic]:
        agree(model, fast, torch.randn(shape))


@slow
def test_inductor():
    """With no op between the layers, it has no C++ to compile."""
    model = nn.Sequential(small(), nn.ConvTranspose1d(2, 2, 4, 2))
    agree(model, torch.compile(converted(model), fullgraph=True))


@slow
def test_torch_compile_under_autocast_and_with_a_layer_that_stays():
    model, x = (
        nn.Sequential(nn.Conv2d(2, 2, 1)).to(memory_format=torch.channels_last),
        torch.randn(2, 2, 3, 3),
    )
    ours = converted(model)
    with torch.autocast("cpu"):
        dy, eager = derivatives(ours, x)
        torch.testing.assert_close(
            derivatives(torch.compile(ours, backend="aot_eager", fullgraph=True), x, dy)[1], eager
        )
    torch.compile(ours.double(), backend="eager", fullgraph=True)(x.double())
    assert "float64" in placements()[-1].reason


@slow
@torch.no_grad()
def test_inference_still_fuses():
    model = nn.Sequential(
        nn.Conv1d(2, 2, 3, 1, 1, padding_mode="reflect"), nn.ReLU(), nn.ConvTranspose1d(2, 2, 3, 2, 1, 1)
    )
    ours, x = converted(model), torch.randn(2, 2, 5)
    torch.testing.assert_close(
        torch.compile(ours, backend="convgen", options={"device": "emulator"})(x), model(x)
    )
    assert [str(each) for each in placements()] == ["convgen runs convgen.conv, relu, convgen.conv_transpose"]
    torch.testing.assert_close(convgen.compile(ours, input=x.shape, device="emulator")(x), model(x))


def test_what_convgen_cannot_take_stays_in_pytorch():
    model, x = two().double(), torch.randn(2, 2, 5).double()
    ours = converted(model)
    for _ in range(2):
        torch.testing.assert_close(ours(x), model(x), rtol=0, atol=0)
    assert [(each.where, each.ops) for each in placements()] == [("pytorch", ("0",)), ("pytorch", ("2",))]
    assert "float64" in placements()[0].reason
    found, wanted = (
        torch.func.grad(lambda x, m=m: m(x).sum())(x.float()) for m in (ours.float(), model.float())
    )
    torch.testing.assert_close(found, wanted)
    assert "torch.func" in placements()[-1].reason


@slow
def test_a_gradient_past_the_limits_stays_in_pytorch():
    model, x = nn.Conv1d(1, 1, 2, stride=5000), torch.randn(1, 1, 5002)
    dy, wanted = derivatives(model, x)
    torch.testing.assert_close(derivatives(converted(model), x, dy)[1], wanted)
    (stays,) = [each for each in placements() if each.where == "pytorch"]
    assert stays.ops == ("conv_transpose1d",) and "phases" in stays.reason


def test_bad_calls_get_pytorchs_errors():
    ours = converted(nn.Conv1d(2, 2, 3))
    for x, message in (
        (torch.randn(2, 3, 5), "to have 2 channels"),
        (torch.randn(2, 2, 2), "Kernel size can't be greater"),
        (torch.randn(5), "Expected 2D"),
        (torch.randn(2, 2, 5).half(), "should be the same"),
    ):
        with pytest.raises(RuntimeError, match=message):
            ours(x)
    for key, value in (("padding", "full"), ("padding", (-1,)), ("stride", (0,))):
        setattr(layer := converted(small()), key, value)
        with pytest.raises(RuntimeError, match=key):
            layer(torch.randn(2, 2, 5))
    for options in ({"device": "tpu"}, {"arch": "sm_1"}, {"tfloat32": "yes"}):
        with pytest.raises(convgen.SpecError):
            convert(small(), **options)


@slow
def test_a_run_repeats_bit_for_bit_and_sees_writes_through_data():
    model, x = two(), torch.randn(2, 2, 5)
    ours = converted(model)
    dy, first = derivatives(ours, x)
    torch.testing.assert_close(derivatives(ours, x, dy)[1], first, rtol=0, atol=0)
    compiled = len(nets._nets)
    for each in (model, ours):
        each[0].weight.data.mul_(-2)
    agree(model, ours, torch.randn(3, 2, 9))
    assert len(nets._nets) == compiled


@slow
def test_two_processes_train_as_one_does(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    model, x = converted(two()), torch.randn(4, 2, 5)
    torch.save((model, x), tmp_path / "start.pt")
    command = [sys.executable, "-m", "tests.torch_backend.training.replica", tmp_path]
    replicas = [subprocess.Popen([*command, rank], cwd=Path(__file__).parents[3]) for rank in "01"]
    try:
        assert [replica.wait(300) for replica in replicas] == [0, 0]
    finally:
        for replica in replicas:
            replica.kill()
    from tests.torch_backend.training.replica import train

    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in "01")
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    train(model, x)
    torch.testing.assert_close(first, model.state_dict())
