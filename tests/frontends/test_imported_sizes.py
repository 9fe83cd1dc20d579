"""Named sizes in PyTorch modules and ONNX models: the imported spec agrees wherever it allows a size."""

import io
import math
from itertools import product

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest

import convgen
from convgen import SpecError, oracle
from convgen.api import read_model
from convgen.checkpoint import load_checkpoint
from convgen.frontends.spec.build import build_spec

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

SHAPE = (1, 4, "height", "width")
SIZES = {"height": 8, "width": 8}
TRIED = [*zip(range(1, 19), [1, 2, 7, 4, 9, 6, 1, 8, 3, 12, 5, 16, 13, 2, 15, 8, 4, 18], strict=True), (1, 6)]


class Module(nn.Module):
    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.function, self.conv, self.linear = function, nn.Conv2d(4, 4, 3, 2, 1), nn.Linear(4, 4)
        self.table = nn.Parameter(torch.randn(12))

    def forward(self, x):
        return self.function(self, x)


def padded_and_cropped(m, x):
    height, width = x.shape[2:]
    y = F.pad(x, (0, -width % 4, 0, (height + 3) // 4 * 4 - height), mode="replicate")
    return (F.interpolate(m.conv(y), scale_factor=2.0) + y)[..., :height, :width]


def padded_to_match(m, x):
    y = F.interpolate(F.max_pool2d(x, 2), scale_factor=2.0, mode="bilinear", align_corners=True)
    down, across = x.shape[2] - y.shape[2], x.shape[3] - y.shape[3]
    return torch.cat([x, F.pad(y, (across // 2, across - across // 2, down // 2, down - down // 2))], 1)


def tokens(m, x):
    batch, channels, height, width = x.shape
    rows = m.linear(x.flatten(2).transpose(1, 2))
    mixed = (rows @ rows.transpose(1, 2)).softmax(-1) @ rows
    return mixed.transpose(1, 2).reshape(batch, channels, width, height)


def positions(m, x):
    y, z = torch.meshgrid(*(torch.arange(size, dtype=x.dtype) + 0.5 for size in x.shape[2:]), indexing="ij")
    centres = torch.stack((y, z, y * z, torch.full_like(y, 2.0))).view(4, -1)
    return x.flatten(2) * centres


def centre(m, x):
    top, left = (x.shape[2] - 4) // 2, (x.shape[3] - 2) // 2
    return x[..., top : top + 4, left : left + 2]


def rounded_centre(m, x):
    top = int(round((x.shape[2] - 3) / 2.0))  # noqa: RUF046 (as torchvision has it)
    return x[:, :, top : top + 3]


def same(m, x):
    down, across = (max((math.ceil(size / 2) - 1) * 2 + 3 - size, 0) for size in x.shape[2:])
    y = F.pad(x, (across // 2, across - across // 2, down // 2, down - down // 2))
    return F.conv2d(y, m.conv.weight, stride=2)


def everywhere(height, width):
    return True


def even(height, width):
    return height % 2 == width % 2 == 0


# Each with the sizes that it must allow.
EXPORTABLE = {
    "like": (lambda m, x: F.interpolate(m.conv(x), size=x.shape[2:], mode="bilinear") * x, everywhere),
    "skip": (lambda m, x: torch.cat([F.interpolate(m.conv(x), scale_factor=2.0), x], 1), even),
    "pools": (lambda m, x: F.adaptive_avg_pool2d(F.max_pool2d(x, 3, 2, 1), 1).flatten(1), everywhere),
    "halved": (lambda m, x: F.interpolate(x, scale_factor=0.5), lambda h, w: min(h, w) > 1),
    "padded": (padded_and_cropped, everywhere),
    "matched": (padded_to_match, lambda h, w: min(h, w) > 1),
    "tokens": (tokens, everywhere),
    "positions": (positions, everywhere),
    "centre": (centre, lambda h, w: h >= 4 and w >= 2),
    "mean": (lambda m, x: x.sum(-1) / x.shape[-1] * x.shape[2] ** -0.5, everywhere),
    "slices": (lambda m, x: x[:, :, 1:-1, :5].flip(3) + x[:, :, :1, -1:], lambda h, w: h > 2),
    "table": (lambda m, x: x + m.table[: x.shape[3]], lambda h, w: w <= 12),
    "unshuffled": (lambda m, x: F.pixel_unshuffle(x, 2), even),
    "spread": (lambda m, x: x.mean((2, 3), keepdim=True).expand_as(x) + torch.ones_like(x), everywhere),
}
TRACEABLE = {
    "branch": (lambda m, x: x * 2 if x.shape[2] > 4 else x, lambda h, w: h > 4),
    "parity": (
        lambda m, x: x * 2 if x.shape[2] % 3 != 1 and x.shape[3] / 2 < 6 else x,
        lambda h, w: h % 3 != 1 and w < 12,
    ),
    "corners": (
        lambda m, x: F.interpolate(m.conv(x), x.shape[2:], mode="bilinear", align_corners=True),
        everywhere,
    ),
    "rounded": (rounded_centre, lambda h, w: h >= 3),
    "same": (same, everywhere),
    "squeezed": (lambda m, x: x.squeeze(2), lambda h, w: h > 1),
    "fraction": (lambda m, x: x[:, :, : int(x.shape[2] * 0.7)], lambda h, w: h > 1),
    "blocks": (lambda m, x: F.adaptive_avg_pool2d(x, 2), everywhere),
    "chunks": (lambda m, x: torch.cat(x.chunk(2, 2)[::-1], 2), lambda h, w: h > 1),
    "repeated": (lambda m, x: x[:, :, :1].repeat(1, 1, x.shape[2], 2), everywhere),
    "mixing": (lambda m, x: x - x.mean(0) + x.new_zeros(x.shape[2:]), everywhere),
}
QUICK = ("positions", "mean", "parity")


def cases(table):
    return [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in table]


def assert_agrees(model, expected, allowed):
    spec = build_spec(model.tables)
    weights = load_checkpoint(model.weights, spec.graph.stored_weights)
    for height, width in TRIED:
        values = {"height": height, "width": width}
        if not spec.graph.sizes.allow(values):
            assert not allowed(height, width), values
        else:
            batch = 1 if spec.graph.fixed_batch else 2
            x = np.random.default_rng(0).standard_normal((batch, 4, height, width), np.float32)
            graph = spec.at(values).graph
            (found,) = oracle.evaluate(graph, {graph.inputs[0].name: x}, weights).values()
            np.testing.assert_allclose(found, expected(x), rtol=1e-4, atol=1e-4, err_msg=str(values))
            assert found.shape == expected(x).shape


def exported(module, **options):
    file = io.BytesIO()
    axes = {"x": {0: "N", 2: "Height", 3: "Width"}}
    torch.onnx.export(
        module,
        (torch.zeros(1, 4, 8, 8),),
        file,
        dynamo=False,
        input_names=["x"],
        dynamic_axes=axes,
        **options,
    )
    return onnx.load_from_string(file.getvalue())


def runner(proto):
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    return lambda x: session.run(None, {"x": x})[0]


def graph_of(body, shape='["N", 4, height, width]'):
    return onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["" : 18]> g (float{shape} x) => (float[?, ?, ?, ?] y) {{ {body} }}'
    )


@pytest.mark.parametrize("name", cases(EXPORTABLE | TRACEABLE))
def test_a_module(name):
    function, allowed = (EXPORTABLE | TRACEABLE)[name]
    module = Module(function).eval()
    model = read_model(module, SHAPE, sizes=SIZES)
    assert model.tables.get("fixed_batch", False) == (name == "mixing")
    assert_agrees(model, lambda x: module(torch.from_numpy(x)).detach().numpy(), allowed)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", cases(EXPORTABLE))
def test_an_export(name):
    function, allowed = EXPORTABLE[name]
    proto = exported(Module(function).eval())
    model = read_model(proto, sizes={"Height": 8, "width": 8})
    assert "fixed_batch" not in model.tables
    assert_agrees(model, runner(proto), allowed)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [*EXPORTABLE, "same", "repeated"])
def test_an_export_by_dynamo(name):
    function, allowed = (EXPORTABLE | TRACEABLE)[name]
    axes = [dict.fromkeys((0, 2, 3), torch.export.Dim.AUTO)]
    module, x = Module(function).eval(), torch.zeros(2, 4, 8, 12)
    proto = torch.onnx.export(module, (x,), input_names=["x"], dynamic_shapes=axes, verbose=False).model_proto
    assert_agrees(read_model(proto, SHAPE, sizes=SIZES), runner(proto), allowed)


@pytest.mark.parametrize(("rounding", "by"), [*product(["Ceil", "Floor", "Round", "Identity"], [0.5, 1.3])])
def test_sizes_through_floats(rounding, by):
    proto = graph_of(f"""
        by = Constant<value = float[4] {{1, 1, {by}, {by}}}>()
        more = Constant<value = float[4] {{0, 0, 1, 1}}>()
        shape = Shape(x)
        floats = Cast<to = 1>(shape)
        divided = Div(floats, by)
        added = Add(divided, more)
        rounded = {rounding}(added)
        sizes = Cast<to = 7>(rounded)
        y = Resize<mode = "linear">(x, , , sizes)""")
    assert_agrees(read_model(proto, sizes=SIZES), runner(proto), lambda h, w: max(h, w) < 13)


@pytest.mark.parametrize("side", ["SAME_UPPER", "SAME_LOWER"])
def test_same_padding_with_a_stride(side):
    weights = ", ".join(map(str, range(36)))
    proto = graph_of(f"""w = Constant<value = float[1, 4, 3, 3] {{{weights}}}>()
        y = Conv<auto_pad = "{side}", strides = [2, 2]>(x, w)""")
    assert_agrees(read_model(proto, sizes=SIZES), runner(proto), everywhere)


def test_a_model_s_own_names():
    proto = graph_of("y = Relu(x)", '["N", 4, "unk__12", "Max"]')
    tables = read_model(proto, sizes={"N": 3, "unk__12": 5, "Max": {"typical": 6, "min": 2}}).tables
    assert tables["inputs"] == {"x": [3, 4, "unk_12", "max_size"]}
    assert tables["sizes"] == {"unk_12": {"typical": 5}, "max_size": {"typical": 6, "min": 2}}
    with pytest.raises(SpecError, match=r"open sizes, \[1, 4, 'unk_12', 'Max'\].*sizes="):
        read_model(proto, sizes={"unk__12": 5})


def test_a_size_that_the_graph_fixes_is_named():
    with pytest.raises(SpecError, match="it fixes width at 4"):
        read_model(Module(lambda m, x: m.linear(x)), SHAPE, sizes={"height": 8, "width": 4})
    proto = graph_of("c = Constant<value = float[2] {1, 2}>() y = Add(x, c)")
    with pytest.raises(SpecError, match="it fixes width at 2"):
        read_model(proto, sizes={"height": 8, "width": 2})


def test_promises_that_the_layers_count_on_outlive_other_sizes():
    proto = graph_of("y = SpaceToDepth<blocksize = 2>(x)")
    tables = read_model(proto, sizes=SIZES).tables
    assert tables["sizes"]["height"] == {"typical": 8, "multiple_of": 2}
    loosened = read_model(tables, sizes={"height": {"multiple_of": 1}}).tables
    assert not build_spec(loosened).graph.sizes.allow({"height": 7, "width": 8})


def test_one_net_serves_inputs_that_share_a_name():
    class Pair(nn.Module):
        def forward(self, a, b):
            return (a + torch.arange(a.shape[2])) / a.shape[2] + b.mean(1, keepdim=True)

    shapes = {"b": (1, "rows", "length"), "a": (1, 2, "length")}
    net = convgen.compile(Pair(), input=shapes, sizes={"rows": 4, "length": 4}, device="emulator")
    for rows, length in ((1, 1), (3, 300)):
        a, b = torch.randn(2, 2, length), torch.randn(2, rows, length)
        torch.testing.assert_close(net(a=a, b=b), Pair()(a, b))


@pytest.mark.parametrize("limit", [1000, 2**32])
def test_a_branch_on_all_the_elements_leaves_the_batch_free(limit):
    module = Module(lambda m, x: -x if x.numel() > limit else x * 2).eval()
    graph = build_spec(read_model(module, SHAPE, sizes=SIZES).tables).graph
    wanted, most = {"input": graph["input"].shape}, limit // (4 * 5 * 7)
    assert not graph.fixed_batch
    assert graph.sizes.values_in(wanted, {"input": (most, 4, 5, 7)}) == {"height": 5, "width": 7}
    with pytest.raises(SpecError, match=f"batch is {most + 1} and .* give at most {most} samples"):
        graph.sizes.values_in(wanted, {"input": (most + 1, 4, 5, 7)})


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: F.pad(x, (1, 1), value=x.shape[2]),
        lambda m, x: F.scaled_dot_product_attention(x, x, x, scale=x.shape[2] ** -0.5),
    ],
)
def test_a_number_that_the_trace_fixes_holds_its_size_too(function):
    with pytest.raises(SpecError, match="it fixes height at 8"):
        read_model(Module(function).eval(), SHAPE, sizes=SIZES)
