"""What the backend plans for CUDA tensors. Fake ones have shapes, strides and a device, and need no GPU."""

import pytest

torch = pytest.importorskip("torch")

from torch._subclasses.fake_tensor import FakeTensorMode  # noqa: E402
from torch.backends import cuda, cudnn  # noqa: E402
from torch.nn import functional as F  # noqa: E402

from convgen.frontends.torch.importer import ROUNDS, op_name  # noqa: E402
from convgen.ir.shapes import Layout  # noqa: E402
from convgen.torch_backend import backend, placements, segment  # noqa: E402
from convgen.torch_backend.captured import Captured  # noqa: E402
from convgen.torch_backend.precision import Rounding  # noqa: E402

FIRST, LAST = torch.contiguous_format, torch.channels_last


@pytest.fixture
def nets(monkeypatch):
    """The layout and rounding of each net that a call asks for. Fake results stand in for the nets'."""
    asked = []

    def forward(self, *arguments):
        results = [node.meta["val"] for node in self._outputs]
        products = [n for n in self.module.graph.nodes if op_name(n).startswith(("conv", "linear"))]
        asked.append((segment._layout([arguments[0], *results]), [n.meta[ROUNDS] for n in products]))
        return [arguments[0].new_empty_strided(y.shape, y.stride()) for y in results]

    monkeypatch.setattr(segment.Segment, "forward", forward)
    FakeTensorMode.cache_clear()
    placements(clear=True)
    return asked


@pytest.fixture(autouse=True)
def default_settings():
    yield
    cudnn.allow_tf32, cuda.matmul.fp32_precision = True, "none"


def fake(*layouts, shapes=((2, 4, 8, 8), (4, 4, 3, 3)), device="cuda"):
    with FakeTensorMode():
        x, *weights = (
            torch.empty(shape, device=device, memory_format=layout)
            for shape, layout in zip(shapes, layouts, strict=True)
        )
        return [x, *(torch.nn.Parameter(weight, requires_grad=False) for weight in weights)]


def compiled(function, arguments, **options):
    return backend(torch.fx.symbolic_trace(function), arguments, options)


def block(x, w):
    y = F.max_pool2d(F.conv2d(x, w).relu(), 2)
    return y, y.permute(0, 2, 3, 1).reshape(2, -1), y.flatten(1)


@pytest.mark.parametrize("layouts", [(LAST, LAST), (LAST, FIRST), (FIRST, LAST), (FIRST, FIRST)], ids=str)
def test_channels_last_survives_a_convolution_as_in_cudnn(nets, layouts):
    arguments = fake(*layouts)
    pooled, *_ = compiled(block, arguments)(*arguments)
    assert pooled.stride() == ((36, 1, 12, 4) if LAST in layouts else (36, 9, 3, 1))
    assert [layout for layout, _ in nets] == [
        Layout.CHANNELS_LAST if layouts[0] == LAST else Layout.CHANNELS_FIRST
    ]
    assert not [placement for placement in placements() if placement.where == "pytorch"]


def test_a_volume_keeps_channels_last_too(nets):
    arguments = fake(torch.channels_last_3d, FIRST, shapes=((2, 4, 3, 3, 3), (4, 4, 2, 2, 2)))
    assert compiled(lambda x, w: F.conv_transpose3d(x, w), arguments)(*arguments).stride() == (
        256,
        1,
        64,
        16,
        4,
    )


def classifier(x, w, last):
    return F.linear(F.conv2d(x, w).flatten(1), last)


@pytest.mark.parametrize(
    ("device", "settings", "options", "rounded"),
    [
        ("cuda", [], {}, [True, False]),
        ("cuda", [(cudnn, "allow_tf32", False)], {}, [False, False]),
        ("cuda", [(cudnn.conv, "fp32_precision", "ieee")], {}, [False, False]),
        ("cuda", [(cuda.matmul, "fp32_precision", "tf32")], {}, [True, True]),
        ("cuda", [], {"tfloat32": False}, [False, False]),
        ("cpu", [], {}, [False, False]),
        ("cpu", [], {"tfloat32": True}, [True, True]),
    ],
)
def test_tfloat32_follows_pytorch_on_cuda(nets, device, settings, options, rounded):
    for setting in settings:
        setattr(*setting)
    arguments = fake(FIRST, FIRST, FIRST, shapes=((2, 4, 3, 3), (4, 4, 3, 3), (5, 4)), device=device)
    compiled(classifier, arguments, **options)(*arguments)
    assert [tfloat32 for _, tfloat32 in nets] == [rounded]


def test_a_setting_that_changes_between_calls_counts(nets):
    arguments = fake(FIRST, FIRST)
    fast = compiled(lambda x, w: F.conv2d(x, w), arguments)
    fast(*arguments)
    cudnn.conv.fp32_precision = "ieee"
    fast(*arguments)
    assert [tfloat32 for _, tfloat32 in nets] == [[True], [False]]
    assert cudnn.enabled and (cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision) == ("ieee", "tf32")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "is_captured"),
    [
        (lambda x, w: F.conv2d(x, w).lgamma(), True),
        (lambda x, w: F.conv2d(x, w).relu(), False),  # one net
        (lambda x, w: F.conv2d(x, w).nonzero(), False),  # it waits for a length
        (lambda x, w: (F.conv2d(x, w).lgamma(), x[0]), False),  # a copy would be no view
    ],
)
def test_which_plans_become_cuda_graphs(nets, function, is_captured):
    arguments = fake(FIRST, FIRST)
    plan = compiled(function, arguments, cuda_graphs=True)._plan(arguments, Rounding(False, False))
    assert isinstance(plan, Captured) == is_captured
