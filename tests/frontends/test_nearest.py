"""An imported model's nearest resizing picks the very cells that its framework picks."""

import itertools
import typing
from functools import partial

import numpy as np
import pytest

import convgen
from convgen.frontends.source import read_source
from convgen.frontends.spec.positions import Axis, Coordinates, Rounding, axis_map
from tests.frontends.graphs import evaluate, model_of, onnx, onnxruntime, random, run_onnxruntime

PAIRS = list(itertools.product(range(1, 129), repeat=2))
FACTORS = [0.3, 0.6, 0.7, 0.9, 1.1, 1.2, 1.3, 1.7, 2.3, 3.0, 3.3, 7.0, 1 / 3, 4 / 3, 88 / 26, 41.0]
COORDINATES = [each for each in typing.get_args(Coordinates) if not each.startswith("tf_")]
CONVENTIONS = list(itertools.product(COORDINATES, typing.get_args(Rounding)))
DEFAULTS = [("asymmetric", "floor"), ("half_pixel", "round_prefer_floor")]  # PyTorch's export's, and ONNX's


def ramp(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def picked(axis, *conventions):
    return axis_map(axis, *conventions).cells(np.arange(axis.size)).clip(0, axis.source - 1).tolist()


def resize(coordinates, rounding):
    return f'Resize<coordinate_transformation_mode="{coordinates}", nearest_mode="{rounding}">'


@pytest.mark.parametrize(
    ("coordinates", "rounding"),
    [pair if pair in DEFAULTS else pytest.param(*pair, marks=pytest.mark.slow) for pair in CONVENTIONS],
)
def test_every_pair_of_sizes_against_onnx_runtime(coordinates, rounding):
    signature = "(float[W] x, int64[1] size) => (float[] y)"
    model = model_of(signature, f'y = {resize(coordinates, rounding)}(x, "", "", size)', 19)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    for source, size in PAIRS:
        (wanted,) = session.run(None, {"x": ramp(source), "size": np.array([size])})
        assert picked(Axis(source, size, None), coordinates, rounding, "onnxruntime") == wanted.tolist()


@pytest.mark.parametrize(
    ("mode", "positions", "height"),  # the height chooses among PyTorch's kernels
    [
        ("nearest", "pytorch", ()),
        ("nearest-exact", "pytorch_cpu", ()),
        pytest.param("nearest", "pytorch", (1,), marks=pytest.mark.slow),
        pytest.param("nearest-exact", "pytorch", (1,), marks=pytest.mark.slow),
    ],
)
def test_every_pair_of_sizes_against_pytorch(mode, positions, height):
    torch = pytest.importorskip("torch")
    conventions = ("asymmetric", "floor") if mode == "nearest" else ("half_pixel", "round_prefer_ceil")
    for source, size in PAIRS:
        x = torch.from_numpy(ramp(1, 1, *[1] * len(height), source))
        wanted = torch.nn.functional.interpolate(x, (*height, size), mode=mode).flatten()[:size]
        assert picked(Axis(source, size, None), *conventions, positions) == wanted.tolist(), (source, size)


@pytest.mark.parametrize(
    ("opset", "op"),
    [(19, resize(*pair)) for pair in CONVENTIONS if pair[0] != "align_corners"] + [(10, "Resize")],
)
def test_scale_factors_against_onnx_runtime(opset, op):
    sizes = itertools.cycle([(10, 90), (50, 7), (21, 100), (3 * 41, 30)])
    cases = dict(enumerate(zip(FACTORS, sizes, strict=False)))
    inputs = ", ".join(f"float[1, 1, {h}, {w}] x{n}" for n, (_, (h, w)) in cases.items())
    roi = '"", ' * (opset > 10)
    model = model_of(
        f"({inputs}) => ({', '.join(f'float[] y{n}' for n in cases)})",
        " ".join(f"y{n} = {op}(x{n}, {roi}s{n})" for n in cases),
        opset,
        **{f"s{n}": [1, 1, factor, factor if factor < 9 else 1.0] for n, (factor, _) in cases.items()},
    )
    ramps = [ramp(1, 1, *sizes) for _, sizes in cases.values()]
    for found, wanted in zip(
        evaluate(read_source(model), *ramps), run_onnxruntime(model, ramps), strict=True
    ):
        np.testing.assert_array_equal(found, wanted)


def test_the_kernel_picks_onnx_runtimes_cells_where_whole_numbers_would_not(cli):
    awkward = [
        (("asymmetric", "floor"), Axis(14, 8, None)),
        (("asymmetric", "round_prefer_ceil"), Axis(26, 56, None)),
        (("half_pixel", "ceil"), Axis(7, 19, None)),
        (("half_pixel", "round_prefer_floor"), Axis(30, 63, None)),
        (("half_pixel_symmetric", "floor"), Axis(5, 17, None)),
    ]
    conventions, axes = [pair for pair, _ in awkward], dict(enumerate(axis for _, axis in awkward))
    model = model_of(
        f"({', '.join(f'float[1, 1, {a.source}] x{n}' for n, a in axes.items())}) => "
        f"({', '.join(f'float[] y{n}' for n in axes)})",
        " ".join(f'y{n} = {resize(*conventions[n])}(x{n}, "", "", s{n})' for n in axes),
        19,
        **{f"s{n}": [1, 1, axis.size] for n, axis in axes.items()},
    )
    onnx.save(model, "net.onnx")
    assert cli("import", "net.onnx").status == 0
    net, ramps = convgen.compile("net.toml", device="emulator"), [ramp(1, 1, a.source) for a in axes.values()]
    assert net.source.count("const float clamped_x") == len(axes)
    for found, wanted in zip(net(*ramps).values(), run_onnxruntime(model, ramps), strict=True):
        np.testing.assert_array_equal(found, wanted)
    assert net.check().ok


def test_the_backend_picks_the_cells_of_the_kernel_that_eager_takes():
    torch = pytest.importorskip("torch")
    from convgen.torch_backend import placements

    def resized(square, thin, last):
        nearest = torch.nn.functional.interpolate
        exact = partial(nearest, mode="nearest-exact")
        results = [
            nearest(square, (88, 88)),
            nearest(square, scale_factor=1.7),
            exact(square, scale_factor=1.1),
        ]
        return *results, exact(thin, (41, 87)), exact(thin, (41, 88)), exact(last, (41, 88))

    last = torch.from_numpy(ramp(1, 2, 2, 4)).movedim(-1, 1)
    inputs = torch.from_numpy(ramp(1, 1, 26, 26)), torch.from_numpy(ramp(1, 1, 2, 2)), last
    torch.compiler.reset()
    placements(clear=True)
    found = torch.compile(resized, backend="convgen", options={"device": "emulator"})(*inputs)
    torch.testing.assert_close(found, resized(*inputs), rtol=0, atol=0)
    assert {placement.where for placement in placements()} == {"convgen"}


@pytest.mark.parametrize(
    ("factor", "rounding", "launches"), [(2, "floor", 1), (3, "floor", 1), (7, "ceil", 2)]
)
def test_only_a_plain_repetition_joins_the_convolution(factor, rounding, launches):
    body = f'u = {resize("asymmetric", rounding)}(x, "", s) y = Conv(u, w)'
    model = model_of("(float[N, 8, 9] x) => (float[] y)", body, s=[1.0, 1.0, factor], w=random(8, 8, 3))
    net, x = convgen.compile(model, device="emulator"), random(1, 8, 9)
    assert len([g for g in net.program.groups if {"u", "y"} & set(g.layers)]) == launches
    np.testing.assert_allclose(net(x), run_onnxruntime(model, [x])[0], atol=1e-5)


def test_a_spec_keeps_exact_positions():
    spec = {"input": [1, 1, 26], "layers": [{"op": "upsample", "size": 88}]}
    cells = convgen.compile(spec, device="emulator")(ramp(1, 1, 26)).ravel()
    np.testing.assert_array_equal(cells, np.arange(88) * 26 // 88)
