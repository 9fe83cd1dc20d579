"""The GPU script's training steps, but for their capture, with a tiny net on the stand-in driver."""

import pytest

torch = pytest.importorskip("torch")

from benchmarks.gpu import step_nets, steps  # noqa: E402
from convgen.measure.bench import WrongResult  # noqa: E402
from convgen.torch_backend.training import ops  # noqa: E402
from tests.torch_backend.standin import on_standin, tensors_on_the_gpu  # noqa: E402

nn = torch.nn
pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("name", "parameters"), [("resnet50", 25_557_032), ("convnext_tiny", 28_589_128)])
def test_the_nets_have_their_published_sizes(name, parameters):
    with torch.device("meta"):
        model = step_nets.NETS[name]()
        assert model(torch.empty(2, 3, 224, 224)).shape == (2, 1000)
    assert sum(each.numel() for each in model.parameters()) == parameters


def test_a_step(standin_variables):
    on_standin(standin_variables, rehearse)


def rehearse():
    steps.SHAPE = (2, 8, 4, 4)
    steps.NETS["tiny"] = lambda: nn.Sequential(
        nn.Conv2d(8, 8, 2, 2), nn.Flatten(), nn.Linear(32, steps.CLASSES)
    )
    with tensors_on_the_gpu() as gpu, pytest.MonkeyPatch.context() as patch:
        steps.check_layers("tiny", "cpu")
        ours, theirs = ([step().item() for _ in range(3)] for step in steps.steps_of("tiny", "cpu").values())
        assert gpu.made["cuLaunchKernelEx"] and ours == pytest.approx(theirs, rel=0.01) and ours[2] < ours[0]
        patch.setattr(ops, "conv_bias_grad", lambda dy, *others: torch.zeros(dy.shape[1]))
        with pytest.raises(WrongResult, match="bias's gradient"):
            steps.check_layers("tiny", "cpu")
