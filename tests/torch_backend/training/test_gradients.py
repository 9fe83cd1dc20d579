"""Results and gradients against PyTorch's in float64."""

from random import Random

import pytest

torch = pytest.importorskip("torch")

from convgen.torch_backend import placements  # noqa: E402
from convgen.torch_backend.training import calls, nets, ops  # noqa: E402
from convgen.torch_backend.training.layer import Layer  # noqa: E402
from tests.standin import Card  # noqa: E402
from tests.torch_backend.standin import on_standin, tensors_on_the_gpu  # noqa: E402
from tests.torch_backend.training.support import (  # noqa: E402
    assert_exact,
    converted,
    derivatives,
    random_layer,
    whole_numbers,
    with_whole_numbers,
    without_pytorchs_convolutions,
)

nn, slow = torch.nn, pytest.mark.slow


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=[slow] * (seed != 1)) for seed in range(200)])
def test_random_layers(seed):
    layer, options, autocast, (first, second) = random_layer(Random(seed))
    ours = converted(layer, arch=("sm_80", "sm_90")[seed % 2], **options)
    assert_exact(layer, ours, first, autocast)
    compiled = len(nets._nets)
    assert_exact(layer, ours, second, autocast)
    assert len(nets._nets) == compiled


@slow
def test_on_hopper_sizes_that_the_stride_divides_or_not_compile_nothing_more():
    how = {"dtype": torch.float16, "memory_format": torch.channels_last}
    layer = with_whole_numbers(nn.Conv2d(64, 64, 3, 2, 1)).to(**how)
    ours, counts = converted(layer, arch="sm_90"), set()
    for size in ((8, 6), (7, 6), (1, 1), (2, 5)):
        assert_exact(layer, ours, whole_numbers(2, 64, *size).to(**how))
        counts.add(len(nets._nets))
    assert len(counts) == 1


@slow
def test_odd_calls():
    layer = with_whole_numbers(nn.ConvTranspose2d(2, 3, 3, 3, 1))
    ours = converted(layer)
    assert_exact(layer, ours, whole_numbers(2, 4, 3))
    assert_exact(layer, ours, whole_numbers(0, 2, 4, 3))
    assert_exact(layer, ours, whole_numbers(2, 2, 4, 7)[..., 1::2])
    assert_exact(layer, ours, whole_numbers(1, 2, 1, 1).expand(2, 2, 3, 2))
    assert_exact(layer, ours, whole_numbers(1, 2, 4, 3), output_size=(12, 8))


@slow
def test_layers_that_differ_only_in_output_padding():
    for cells in (0, 2):
        layer = with_whole_numbers(nn.ConvTranspose1d(2, 2, 2, dilation=3, output_padding=cells))
        assert_exact(layer, converted(layer), whole_numbers(2, 2, 4))


@slow
@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("by_vmap", [False, True])
def test_a_batch_of_gradients(by_vmap):
    def rows(model):
        y, wanted = model(x), [x, *model.parameters()]
        if by_vmap:
            return torch.vmap(lambda dy: torch.autograd.grad(y, wanted, dy, retain_graph=True))(dys)
        return torch.autograd.grad(y, wanted, dys, is_grads_batched=True)

    layer = with_whole_numbers(nn.Conv1d(2, 2, 3, padding=1, padding_mode="reflect"))
    x, dys = whole_numbers(2, 2, 4).requires_grad_(), whole_numbers(3, 2, 2, 4)
    with without_pytorchs_convolutions():
        found = rows(converted(layer))
    torch.testing.assert_close(found, rows(layer), rtol=0, atol=0)


@slow
@pytest.mark.parametrize("formats", ["first first", "first last", "last first"])
@pytest.mark.parametrize("channels", [1, 4])
def test_results_have_eagers_strides(formats, channels):
    of_x, of_weight = (
        torch.channels_last if each == "last" else torch.contiguous_format for each in formats.split()
    )
    layer, x = nn.Conv2d(channels, 4, 3).to(memory_format=of_weight), torch.randn(2, channels, 5, 6)
    x = x.to(memory_format=of_x)
    torch.testing.assert_close(converted(layer)(x), layer(x), check_stride=True)


@slow
def test_tfloat32_rounds_only_when_asked():
    layer, x = nn.Conv2d(16, 16, 1, bias=False), torch.randn(1, 16, 4, 4)
    errors = [(converted(layer, tfloat32=flag)(x) - layer(x)).abs().max() for flag in (None, True)]
    assert errors[0] < 1e-6 < 1e-5 < errors[1] < 1e-2


LAYERS = [
    lambda: nn.Conv2d(2, 4, 3, 2, 1, groups=2, padding_mode="reflect"),
    lambda: nn.ConvTranspose1d(2, 3, 3, 2, 1, output_padding=2, dilation=3),
]


@slow
@pytest.mark.parametrize("make", LAYERS)
def test_a_gradient_penalty(make):
    def penalties(model, x):
        x = x.clone().requires_grad_()
        wanted = [x, *model.parameters()]
        first = torch.autograd.grad(model(x).sin().sum(), wanted, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in first), wanted)

    layer = make()
    x = torch.randn(2, 2, *[6] * len(layer.kernel_size))
    with without_pytorchs_convolutions():
        found = penalties(converted(layer), x)
    torch.testing.assert_close(
        found, penalties(layer.double(), x.double()), check_dtype=False, rtol=1e-4, atol=1e-3
    )


LAYER = Layer((2,), (1,), (1,), (0,), 1, "zeros", False, "emulator", None, None)
CALLS = {
    "conv": ([(2, 2, 7), (3, 2, 2), (3,)], []),
    "conv_transpose": ([(2, 3, 4), (3, 2, 2), (2,)], [(1,)]),
    "conv_weight_grad": ([(2, 2, 7), (2, 3, 4)], [(2,), False]),
    "conv_bias_grad": ([(2, 3, 4)], [False]),
}


@slow
@pytest.mark.parametrize("name", CALLS)
def test_opcheck(name):
    shapes, details = CALLS[name]
    tensors = [torch.randn(shape, requires_grad=True) for shape in shapes]
    torch.library.opcheck(getattr(torch.ops.convgen, name).default, (*tensors, *details, *LAYER))
    assert {placement.where for placement in placements()} <= {"convgen"}


@pytest.mark.parametrize("name", CALLS)
def test_the_formulas_by_finite_differences(name):
    """In float64, which PyTorch's kernels run."""
    shapes, details = CALLS[name]
    tensors = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(lambda *each: getattr(ops, name)(*each, *details, LAYER), tensors, fast_mode=True)


@slow
@pytest.mark.parametrize("capability", [80, 90])
def test_on_a_gpu_a_call_only_launches(standin_variables, capability):
    on_standin(standin_variables, calls_only_launch, Card((capability,)))


def calls_only_launch():
    layer = with_whole_numbers(nn.Conv2d(16, 16, 3, 2, 1)).to(memory_format=torch.channels_last)
    with tensors_on_the_gpu() as gpu:
        ours = converted(layer, device="auto")
        for x in (
            whole_numbers(2, 16, 4, 4),
            whole_numbers(1 + 3 * 16 * 15)[1:].view(3, 5, 3, 16).permute(0, 3, 1, 2),
        ):
            assert_exact(layer, ours, x, torch.float16)
            for each in (layer, ours):
                each.weight.data.neg_()
        assert not torch.autograd.grad(ours(x).sgn().sum(), ours.bias)[0].any()
    allowed = ("cuCtxP", "cuLaunchKernelEx", "cuMemsetD8Async", "cuTensorMapEncode", "overlapping")
    assert gpu.made["cuLaunchKernelEx"] and all(name.startswith(allowed) for name in gpu.made), gpu.made


@slow
@pytest.mark.parametrize("capability", [80, 90])
def test_a_captured_step_follows_its_tensors(standin_variables, capability):
    on_standin(standin_variables, a_captured_step, Card((capability,)))


def a_captured_step():
    how = {"dtype": torch.float16, "memory_format": torch.channels_last}
    layer = nn.Conv2d(16, 16, 3, 2, 1).to(**how)
    x, dy = (whole_numbers(2, 16, size, size).to(**how) for size in (4, 2))
    with tensors_on_the_gpu() as gpu:
        ours = converted(layer, device="auto")
        derivatives(ours, x, dy)
        (_, found), replay = gpu.capture(lambda: derivatives(ours, x, dy))
        for _ in range(2):
            for tensor in (x, dy, *ours.parameters()):
                tensor.data.copy_(whole_numbers(*tensor.shape))
            layer.double().load_state_dict(ours.state_dict())
            replay()
            wanted = derivatives(layer, x.double(), dy)[1]
            torch.testing.assert_close(found, wanted, rtol=0, atol=0, check_dtype=False)


@slow
def test_a_large_batch_runs_in_a_bounded_workspace(standin_variables):
    on_standin(standin_variables, a_bounded_workspace)


def a_bounded_workspace():
    """Channels-first tensors are copied into the workspace."""
    layer, x, launches = with_whole_numbers(nn.Conv2d(16, 16, 3, 2, 1)), whole_numbers(5, 16, 5, 3), []
    with tensors_on_the_gpu() as gpu, pytest.MonkeyPatch.context() as patch:
        for room in (calls.WORKSPACE_BYTES, 2000):
            patch.setattr(calls, "WORKSPACE_BYTES", room)
            gpu.made.clear()
            assert_exact(layer, converted(layer, device="auto"), x, torch.float16)
            launches.append(gpu.made["cuLaunchKernelEx"])
    assert launches[1] > launches[0]
