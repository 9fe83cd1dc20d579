"""Reductions, indices and a detector's end, through both importers."""

import numpy as np
import pytest

import convgen

torch = pytest.importorskip("torch")
F = torch.nn.functional
TABLE = torch.randn(7, 4, generator=torch.Generator().manual_seed(0))


def written(x, i):
    y = x * 2
    y[:, 1:3] = x[:, :2]
    y[:, :, ::2] += 1
    y[:, 0, -1] = 5
    y[x > 1] = 0
    y[:, [3, 0], 1:] = x[:, 1:3, 1:]
    return [y, i]


def reductions(x, i):
    of_floats = [
        x.amax((1, 2)),
        *x.min(1),
        x.prod(2),
        x.var(1),
        *torch.std_mean(x, 2, correction=0),
        x.sum(1),
    ]
    norms = [x.norm(dim=1), x.norm(3, 2), F.normalize(x, 1, 2), F.rms_norm(x, [6]), x.logsumexp(1)]
    of_integers = [(x > 1).any(1), i.all(1), (i + 2**40).sum(1), i.int().cumsum(1), i.argmin(1)]
    return [*of_floats, *norms, *of_integers, x.log_softmax(1), x.cumsum(2)]


def reads(x, i):
    along = i[:, None].expand(-1, 2, -1)
    picked = [F.embedding(i, TABLE), x.gather(2, along), TABLE[i, i]]
    pooled = F.max_pool1d(x, 3, 2, 1, return_indices=True)
    return [
        *picked,
        F.one_hot(i, 4),
        *x.topk(2, 1),
        x.argsort(descending=True),
        x[:, [0, 2], [5, 1]],
        *pooled,
    ]


def writes(x, i):
    along = i[:, None].expand(-1, 4, -1)
    return [
        x.scatter_add(2, along, x),
        x.scatter(2, along[:, :2], 7.0),
        x.scatter_reduce(2, along, x, "amax"),
    ]


def across_samples(x, i):
    apart = x.reshape(2, 4, 2, 3)[:, i[0], :, i[1] % 3]
    added = x.index_put((i[0] % 2, i[1]), x[0, :3], accumulate=True)
    return [
        x[torch.arange(2), i[:, 0]],
        apart,
        added,
        x.index_select(2, i[0]),
        x.max(),
        x.index_add(1, i[0], x[:, :3]),
    ]


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, i):
        return tuple(self.function(x, i))


def example(batch, width=6):
    random = torch.Generator().manual_seed(batch)
    return torch.randn(batch, 4, width, generator=random), torch.randint(4, (batch, 3), generator=random)


def assert_agrees(net, function, *given):
    for got, wanted in zip(net(*(each.numpy() for each in given)).values(), function(*given), strict=True):
        torch.testing.assert_close(torch.as_tensor(got), torch.atleast_1d(wanted))


@pytest.mark.slow
@pytest.mark.parametrize("function", [reductions, reads, writes, written, across_samples])
def test_modules(function):
    shapes = {"x": (2, 4, 6), "i": (2, 3)}
    net = convgen.compile(Calling(function), input=shapes, input_dtype={"i": torch.int64}, device="emulator")
    assert_agrees(net, function, *example(2 if function is across_samples else 3))


@pytest.mark.slow
@pytest.mark.parametrize("function", [reads, writes, written])
def test_exported_modules(function, tmp_path):
    torch.onnx.export(
        Calling(function), example(2), tmp_path / "net.onnx", dynamo=False, input_names=["x", "i"]
    )
    assert_agrees(convgen.compile(tmp_path / "net.onnx", device="emulator"), function, *example(2))


@pytest.mark.slow
def test_named_sizes():
    def function(x, i):
        y = x.clone()
        y[:, :, 1:-1] = x[:, :, 2:]
        return [
            y,
            F.adaptive_max_pool1d(x, 1),
            x.sum(2),
            *x.topk(2),
            x.gather(2, i[:, None]),
            x.cumsum(2),
        ]

    keys = {
        "input": {"x": (2, 4, "width"), "i": (2, 3)},
        "sizes": {"width": 6},
        "input_dtype": {"i": torch.int64},
    }
    assert_agrees(convgen.compile(Calling(function), device="emulator", **keys), function, *example(3, 11))


def greedy_nms(boxes, scores, threshold):
    low, high = boxes[:, :2], boxes[:, 2:]
    common = (high[:, None].minimum(high) - low[:, None].maximum(low)).clamp(min=0).prod(2)
    areas, kept = (high - low).prod(1), []
    for box in scores.argsort(descending=True).tolist():
        kept += [box] * bool((common[box] / (areas[box] + areas - common[box]) <= threshold)[kept].all())
    return torch.tensor(kept)


def traced_nms(boxes, scores, threshold):
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


@pytest.fixture(scope="module")
def nms():
    """torchvision's own op if that is loaded, or else one with its name and schema."""
    with torch.library._scoped_library("torchvision", "FRAGMENT") as library:
        if not hasattr(torch.ops.torchvision, "nms"):
            library.define("nms(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
            library.impl("nms", greedy_nms, "CPU")
            torch.library.register_fake("torchvision::nms", traced_nms, lib=library)
        yield torch.ops.torchvision.nms


def detector(nms, ending):
    def function(x, i):
        boxes = torch.cat([x[0, :, :2], x[0, :, :2] + 3], 1)
        return ending(boxes, nms(boxes, x[0, :, 2], 0.2))

    return function, convgen.compile(
        Calling(function), input={"x": (1, 30, 3), "i": (1, 1)}, device="emulator"
    )


def test_a_detector_gives_padded_rows_and_their_count(nms):
    function, net = detector(nms, lambda boxes, keep: [keep[:20], boxes[keep[:20]] * 2])
    x = torch.randn(1, 30, 3, generator=torch.Generator().manual_seed(0))
    (keep, boxes), got = function(x, None), net(x.numpy(), np.zeros((1, 1), np.float32))
    assert 1 < got["count"].item() == len(keep) < 20
    assert got["0"].tolist() == keep.tolist() + [-1] * (20 - len(keep))
    np.testing.assert_allclose(got["1"], F.pad(boxes, (0, 0, 0, 20 - len(keep))))


@pytest.mark.parametrize(
    "use", [lambda kept: kept.sum(0), lambda kept: kept[:-1], lambda kept: kept * kept.shape[0]]
)
def test_padding_never_passes_for_boxes(nms, use):
    with pytest.raises(convgen.SpecError, match="known only when"):
        detector(nms, lambda boxes, keep: [use(boxes[keep])])
