"""Imported resampling, in the oracle, against the framework that it came from."""

from itertools import product

import numpy as np
import pytest

from convgen import oracle
from convgen.checkpoint import load_checkpoint
from convgen.frontends.source import read_source
from convgen.frontends.spec.build import build_spec
from tests.frontends.graphs import onnx, onnxruntime

torch = pytest.importorskip("torch")
F = torch.nn.functional

RANDOM = np.random.default_rng(0)
PADDINGS = ("zeros", "border", "reflection")


def results(model, *arrays, **sizes):
    spec = build_spec(model.tables)
    graph = spec.at(sizes).graph if sizes else spec.graph
    inputs = {node.name: array for node, array in zip(graph.inputs, arrays, strict=True)}
    return list(oracle.evaluate(graph, inputs, load_checkpoint(model.weights, graph.stored_weights)).values())


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, theta):
        return self.function(x, theta)


def resizings(x, theta):
    ways = product(("bilinear", "bicubic"), (False, True), (False, True), ((4, 13), (1, 3)))
    return [
        *(
            F.interpolate(x, size, None, mode, corners, antialias=smooth)
            for mode, corners, smooth, size in ways
        ),
        F.interpolate(x, scale_factor=(0.7, 1.7), mode="bicubic"),
        F.interpolate(x, scale_factor=0.45, mode="bicubic", antialias=True),
        F.interpolate(x, (4, 3), mode="area"),
        F.adaptive_max_pool2d(x, (4, 11)),
        F.adaptive_avg_pool1d(x[:, 0, 0], 3),
    ]


def warps(x, theta):
    grid = F.affine_grid(theta, x.shape, align_corners=False)
    ways = product(("nearest", "bilinear", "bicubic"), PADDINGS, (False, True))
    return [
        F.affine_grid(theta, x.shape, align_corners=True),
        *(F.grid_sample(x, grid, *way) for way in ways),
    ]


def volumes(x, theta):
    x = x[:, None]
    grid = F.affine_grid(F.pad(theta, (1, 0, 0, 1), value=0.31), (x.shape[0], 1, 2, 4, 3), align_corners=True)
    ways = product(("nearest", "bilinear"), PADDINGS)
    return [F.adaptive_avg_pool3d(x, (2, 4, 3)), *(F.grid_sample(x, grid, *way, False) for way in ways)]


def at_any_size(x, theta):
    warped = F.grid_sample(x, x[:, :2].permute(0, 2, 3, 1), align_corners=True)
    smooth = F.interpolate(x, (4, 5), mode="bicubic", antialias=True)
    return [warped, smooth, F.interpolate(smooth, x.shape[2:], mode="bicubic"), F.adaptive_max_pool2d(x, 3)]


@pytest.mark.parametrize(
    "function",
    [warps, *(pytest.param(each, marks=pytest.mark.slow) for each in (resizings, volumes, at_any_size))],
)
def test_pytorch(function):
    named = function is at_any_size
    shapes = {"x": (2, 3, "height", "width") if named else (2, 3, 9, 7), "theta": (2, 2, 3)}
    model = read_source(Module(function).eval(), shapes, sizes={"height": 12, "width": 10} if named else None)
    assert not model.tables.get("fixed_batch")
    x, theta = (RANDOM.standard_normal(shape, np.float32) for shape in ((3, 3, 9, 7), (3, 2, 3)))
    found = results(model, x, theta, **({"height": 9, "width": 7} if named else {}))
    for place, (ours, theirs) in enumerate(zip(found, function(*map(torch.tensor, (x, theta))), strict=True)):
        np.testing.assert_allclose(ours, theirs.numpy(), atol=2e-5, err_msg=str(place), strict=False)


def assert_as_onnxruntime(body, shape, opset=19):
    header = f'<ir_version: 9, opset_import: ["" : {opset}]>'
    proto = onnx.parser.parse_model(f"{header} g (float{list(shape)} x) => (float[] y) {{ {body} }}")
    x = RANDOM.standard_normal(shape, np.float32)
    (wanted,) = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, {"x": x})
    (found,) = results(read_source(proto), x)
    assert found.shape == wanted.shape, body
    np.testing.assert_allclose(found, wanted, atol=2e-5, err_msg=body)


def constant(name, kind, *values):
    return f"{name} = Constant<value = {kind}[{len(values)}] {{{', '.join(map(str, values))}}}>() "


@pytest.mark.parametrize(
    "coordinates",
    [
        "half_pixel",
        "half_pixel_symmetric",
        "pytorch_half_pixel",
        "align_corners",
        "asymmetric",
        "tf_crop_and_resize",
    ],
)
def test_every_way_to_resize_in_onnx(coordinates):
    region = constant("r", "float", 0, 0, 0.13, -0.21, 1, 1, 0.87, 1.1)
    blends = product(("linear", "cubic"), (0, 1), (0, 1))
    for mode, smooth, excludes in [("nearest", 0, 0), *(way for way in blends if way != ("linear", 0, 1))]:
        how = f'mode="{mode}", antialias={smooth}, exclude_outside={excludes}, cubic_coeff_a=-0.6'
        resize = f'y = Resize<{how}, coordinate_transformation_mode="{coordinates}", extrapolation_value=5.0>'
        assert_as_onnxruntime(
            region + constant("s", "float", 1, 1, 0.45, 1.7) + f"{resize}(x, r, s)", (2, 2, 9, 7)
        )
        assert_as_onnxruntime(
            region + constant("s", "int64", 2, 2, 11, 3) + f'{resize}(x, r, "", s)', (2, 2, 9, 7)
        )


def test_other_axes_and_opsets_in_onnx():
    assert_as_onnxruntime(
        constant("s", "float", 1, 2, 1.5, 1) + 'y = Resize<mode="linear">(x, "", s)', (2, 3, 4, 8)
    )
    assert_as_onnxruntime(constant("s", "float", 0.6, 2) + 'y = Resize<mode="cubic">(x, "", s)', (5, 4))
    assert_as_onnxruntime(constant("s", "float", 1, 1, 0.6, 1.7) + "y = Resize(x, s)", (1, 2, 9, 7), 10)
    scales = constant("s", "float", 1, 1, 0.6, 1.7) + constant("r", "float", 0)
    old = 'y = Resize<coordinate_transformation_mode="tf_half_pixel_for_nn">(x, r, s)'
    assert_as_onnxruntime(scales + old, (1, 2, 9, 7), 11)
    for policy, mode in product(("not_larger", "not_smaller"), ("nearest", "linear")):
        resize = f'y = Resize<mode="{mode}", axes=[3, 2], keep_aspect_ratio_policy="{policy}">(x, "", "", s)'
        assert_as_onnxruntime(constant("s", "int64", 5, 5) + resize, (1, 2, 9, 7))


def test_grids_in_onnx():
    for mode, outside, corners in product(("nearest", "linear", "cubic"), PADDINGS, (0, 1)):
        how = f'mode="{mode}", padding_mode="{outside}", align_corners={corners}'
        assert_as_onnxruntime(f"y = GridSample<{how}>(x, x)", (2, 6, 5, 2), 20)


def test_an_affine_grid_at_any_size_in_onnx():
    proto = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["" : 20]>
        g (float[N, 2, H, W] x, float[N, 2, 3] theta) => (float[] y) {
            size = Shape(x)  grid = AffineGrid(theta, size)  y = GridSample(x, grid)
        }""")
    x, theta = (RANDOM.standard_normal(shape, np.float32) for shape in ((3, 2, 5, 4), (3, 2, 3)))
    (wanted,) = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, {"x": x, "theta": theta})
    (found,) = results(read_source(proto, sizes={"H": 8, "W": 6}), x, theta, h=5, w=4)
    np.testing.assert_allclose(found, wanted, atol=2e-5)
