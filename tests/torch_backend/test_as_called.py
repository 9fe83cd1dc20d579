"""Autocast, modes and frozen backbones."""

import copy
from contextlib import contextmanager

import pytest

torch = pytest.importorskip("torch")

import convgen  # noqa: E402
from benchmarks.zoo.seeding import seeded  # noqa: E402
from convgen.frontends.model import Model  # noqa: E402
from convgen.measure import tune, tuning_run, vetting  # noqa: E402
from convgen.program.target import PORTABLE  # noqa: E402
from convgen.torch_backend import autotuning, captured, dispatch  # noqa: E402
from tests.measure.test_trials import GEMM, SameProcess, unmet_gpu  # noqa: E402
from tests.standin.system import system  # noqa: E402
from tests.torch_backend.standin import on_standin  # noqa: E402
from tests.torch_backend.test_backend import afresh, block, compiled, ops_in  # noqa: E402, F401

nn, F = torch.nn, torch.nn.functional
NARROW = {"atol": 0.03, "rtol": 0.02}


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.last = block(), nn.Conv2d(4, 2, 1)

    def forward(self, x):
        y = self.block(x)
        with torch.autocast("cpu", enabled=False):
            wide = self.last(y.float())
        return y, wide


@torch.no_grad()
def test_autocast_gives_eagers_types():
    model, x = Mixed(), torch.randn(2, 3, 5, 5)

    def whole(x):  # autocast would narrow the op that stays
        y, wide = model(x)
        with torch.autocast("cpu", enabled=False):
            return y, F.conv2d(wide, wide.lgamma().clamp(max=1))

    with torch.autocast("cpu"):
        found, wanted = compiled(whole)(x), whole(x)
    assert [y.dtype for y in found] == [torch.bfloat16, torch.float32]
    torch.testing.assert_close(found, wanted, atol=0.3, rtol=0.05)
    assert ops_in("convgen").count("conv2d") >= 2


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
@torch.no_grad()
def test_autocast_comes_and_goes(dynamic):
    model = Mixed()
    fast = torch.compile(model, backend="convgen", dynamic=dynamic, options={"device": "emulator"})
    for dtype, size in ((torch.bfloat16, 5), (None, 5), (torch.float16, 5), (torch.bfloat16, 7)):
        with torch.autocast("cpu", dtype, enabled=bool(dtype)):
            x = torch.randn(2, 3, size, 6)
            torch.testing.assert_close(fast(x), model(x), **(NARROW if dtype else {}))
    assert not ops_in("pytorch")


@pytest.mark.slow
@torch.no_grad()
def test_a_net_keeps_the_autocast_that_it_was_compiled_under():
    model, x = block(), torch.randn(2, 3, 6, 7)
    plain = convgen.compile(model, input=(2, 3, 5, 5), device="emulator")
    with torch.autocast("cpu"):
        narrow = convgen.compile(model, input=(2, 3, 5, 5), device="emulator")
    for _ in range(2):
        with torch.autocast("cpu"):
            wanted, found = model(x), plain(x)
        torch.testing.assert_close(narrow(x), wanted, **NARROW)
        torch.testing.assert_close(found, model(x))
        model[0].weight.mul_(2)
        model[1].eps *= 2


class Probe(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how, self.backbone, self.head = how, block(), nn.Conv2d(4, 2, 1)
        self.backbone.requires_grad_(how == "no_grad")

    def forward(self, x):
        with torch.set_grad_enabled(self.how != "no_grad"):
            y = self.backbone(x)
        z = self.head(y)
        z += y[:, :2].flatten(2).view_as(z)
        return z.square().sum() / x.shape[-1]


@pytest.mark.parametrize(
    ("how", "dynamic", "narrow"),
    [
        ("frozen", False, False),
        pytest.param("no_grad", False, False, marks=pytest.mark.slow),
        pytest.param("frozen", True, False, marks=pytest.mark.slow),
        pytest.param("no_grad", True, True, marks=pytest.mark.slow),
    ],
)
def test_a_frozen_backbone_runs_in_convgen(how, dynamic, narrow):
    model = Probe(how)
    twin = copy.deepcopy(model)
    fast = torch.compile(model, backend="convgen", dynamic=dynamic, options={"device": "emulator"})
    for width in (6, 8)[: 1 + dynamic]:
        x = torch.randn(2, 3, 5, width)
        with torch.autocast("cpu", enabled=narrow):
            losses = fast(x), twin(x)
        sum(losses).backward()
    found, wanted = ([weight.grad for weight in each.parameters()] for each in (model, twin))
    torch.testing.assert_close(found, wanted, **(NARROW if narrow else {}))
    assert ops_in("convgen").count("conv2d") == 1 and set(ops_in("pytorch")) == {"the rest of the graph"}


@pytest.mark.slow
def test_a_frozen_layer_passes_gradients_on_to_what_trains_before_it():
    model = seeded(nn.Sequential(nn.Conv2d(3, 3, 1), block().requires_grad_(False)))
    x, weight = torch.randn(2, 3, 5, 5), model[0].weight
    found, wanted = (torch.autograd.grad(each(x).sum(), weight) for each in (compiled(model), model))
    torch.testing.assert_close(found, wanted)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["max-autotune", "reduce-overhead"])
@torch.no_grad()
def test_modes_need_no_gpu(mode, caplog):
    model, x = nn.Conv2d(3, 4, 1), torch.randn(2, 3, 2, 2)
    torch.testing.assert_close(torch.compile(model, backend="convgen", mode=mode)(x), model(x))
    assert ops_in("convgen") == ["conv2d"]
    assert ("max-autotune needs a GPU" in caplog.text) == (mode == "max-autotune")
    with pytest.raises(convgen.SpecError, match="unknown mode 'fast'"):
        dispatch.backend(None, [], mode="fast")


@pytest.mark.slow
def test_autotuning_times_a_layer_once(standin_variables):
    on_standin(standin_variables, autotune_twice)


def autotune_twice():
    unmet_gpu()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tuning_run, "Worker", SameProcess)
        patch.setattr(vetting, "Worker", SameProcess)
        patch.setattr(tune, "ranked", lambda task, distrusted, ranked=tune.ranked: ranked(task)[:2])
        model = autotuning.autotuned(Model(GEMM, None, "spec", None), PORTABLE, "cuda:0")
        ran = len(system.ran)
        assert autotuning.autotuned(Model(GEMM, None, "spec", None), PORTABLE, "cuda:0") == model
        assert len(system.ran) == ran > 0
        net = convgen.api.compile_model(model, None, None, PORTABLE, "cuda:0")
    assert "the tuning file says" in net.program.groups[0].reason


def test_a_captured_plan_reads_new_inputs_and_weights_and_keeps_old_results(monkeypatch):
    """The stand-in graph repeats the ops that it saw, on the same memory."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Graph(TorchDispatchMode):
        def __init__(self):
            super().__init__()
            self.steps = []
            graphs.append(self)

        def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
            self.steps.append((op, arguments, result := op(*arguments)))
            return result

        def replay(self):
            for op, arguments, result in self.steps:
                result.copy_(op(*arguments))

    @contextmanager
    def capture(graph, **options):
        with graph:
            yield

    graphs = []
    stand_ins = {
        "CUDAGraph": Graph,
        "graph": capture,
        "current_stream": int,
        "is_current_stream_capturing": bool,
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    plan = captured.Captured(lambda x, w: [(x * w).sin()], [False, True])
    first, second, results, wanted = torch.randn(3), torch.randn(3), [], []
    for w in (first, first, first, second, second, first):
        results += plan(x := torch.randn(3), w.add_(1))
        wanted.append((x * w).sin())
    torch.testing.assert_close(results, wanted)
    assert len(graphs) == 2
