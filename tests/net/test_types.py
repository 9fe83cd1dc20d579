"""A type for each tensor, from a spec to a call."""

import numpy as np
import pytest

import convgen
from convgen.checkpoint import seeded_checkpoint
from convgen.errors import SpecError
from convgen.frontends.spec.build import build_spec
from tests.support import verify


def spec_of(*layers, input=(2, 3, 4, 8), **header):
    return {"input": list(input), "layers": list(layers), **header}


def compiled(spec, **options):
    graph = build_spec(spec).graph
    return convgen.compile(
        spec, seeded_checkpoint(graph.stored_weights, graph.dtype), device="emulator", **options
    )


def cast(dtype):
    return {"op": "cast", "dtype": dtype}


def conv(channels=16, **keys):
    return {"op": "conv", "out_channels": channels, "kernel_size": 3, "padding": 1, **keys}


def test_a_layer_that_names_no_type_has_the_nets_unless_it_only_moves_elements():
    layers = [
        {"op": "transpose", "dim0": 2, "dim1": 3},
        conv(dtype="float32"),
        {"op": "flatten"},
        {"op": "relu"},
        {"op": "argmax", "dtype": "int64"},
        {"op": "cast"},
    ]
    graph = build_spec(spec_of(*layers, dtype="float16", input_dtype="uint8", outputs=["3", "5"])).graph
    assert [graph[str(n)].dtype for n in range(6)] == [
        "uint8",
        "float32",
        "float32",
        "float16",
        "int64",
        "float16",
    ]


def test_what_follows_from_boxes_stays_float32():
    layers = [{"op": "yolo_decode", "boxes_per_cell": 1, "classes": 3}, {"op": "relu"}, {"op": "nms"}]
    graph = build_spec(spec_of(*layers, input=(1, 8, 2, 2), dtype="float16")).graph
    assert [node.dtype for node in graph] == ["float16", "float32", "float32", "float32"]


def test_boxes_and_a_16_bit_tensor_give_the_type_of_the_first():
    layers = [
        {"name": "boxes", "op": "yolo_decode", "from": "grid", "boxes_per_cell": 1, "classes": 3},
        {"name": "two", "op": "constant", "value": 2},
    ]
    types = {"mul two boxes": "float32"}
    for op in ("add", "div", "matmul"):
        types |= {f"{op} other boxes": "float16", f"{op} boxes other": "float32"}
    layers += [{"name": name, "op": name.split()[0], "from": name.split()[1:]} for name in types]
    inputs = {"grid": [1, 8, 2, 3], "other": [1, 6, 6]}
    spec = {"inputs": inputs, "dtype": "float16", "layers": layers, "outputs": list(types)}
    assert {name: y.dtype for name, y in verify(spec).outputs().items()} == types
    assert "boxes" in build_spec(spec).graph["matmul other boxes"].inputs


@pytest.mark.parametrize(
    ("spec", "complaint"),
    [
        (spec_of(conv(dtype="int8")), "conv cannot give int8"),
        (spec_of(cast("complex64")), "dtype"),
        (spec_of(cast("int8"), input_dtype="uint64"), "'input_dtype'.*uint8"),
        (spec_of(cast("int8"), input_dtype={"inptu": "int8"}), "no input is called 'inptu'"),
        (spec_of(cast("int8") | {"input_dtype": "int8"}), "belongs to the whole net"),
        (spec_of(cast("int32"), {"op": "concat", "from": ["input", "0"]}), "float32 and int32"),
    ],
)
def test_a_type_that_makes_no_sense_is_refused(spec, complaint):
    with pytest.raises(SpecError, match=complaint):
        build_spec(spec)


def test_a_cast_to_an_integer_truncates_and_saturates():
    types = ["uint8", "int8", "int32", "int64", "bool"]
    layers = [cast(dtype) | {"name": dtype, "from": "input"} for dtype in types]
    net = compiled(spec_of(*layers, input=(1, 9), outputs=types))
    x = np.array([[-np.inf, -3e9, -1.9, -0.0, 0.9, 200.7, 3e9, 1e30, np.nan]], np.float32)
    wanted = {
        "uint8": [0, 0, 0, 0, 0, 200, 255, 255, 0],
        "int8": [-128, -128, -1, 0, 0, 127, 127, 127, 0],
        "int32": [-(2**31), -(2**31), -1, 0, 0, 200, 2**31 - 1, 2**31 - 1, 0],
        "int64": [-(2**63), -3 * 10**9, -1, 0, 0, 200, 3 * 10**9, 2**63 - 1, 0],
        "bool": [1, 1, 1, 0, 1, 1, 1, 1, 1],
    }
    for results in (net(x), net.reference(x)):
        assert {name: (y.dtype, y[0].tolist()) for name, y in results.items()} == {
            name: (np.dtype(name), values) for name, values in wanted.items()
        }


def test_integers_stay_exact_where_they_move():
    layers = [
        {"op": "pixel_shuffle", "upscale_factor": 2, "dtype": "int64"},
        {"op": "upsample", "scale_factor": 2, "dtype": "int64"},
        {"op": "pad", "padding": 1, "value": 2**40 + 1, "dtype": "int64"},
        {"op": "transpose", "name": "wide", "dim0": 2, "dim1": 3},
        cast("int32") | {"name": "narrow"},
    ]
    net = compiled(spec_of(*layers, input=(1, 4, 1, 1), input_dtype="int64", outputs=["wide", "narrow"]))
    x = np.array([2**62 + 1, -(2**63), 2**24 + 1, -7]).reshape(1, 4, 1, 1)
    wanted = np.pad(x.reshape(2, 2).repeat(2, 0).repeat(2, 1), 1, constant_values=2**40 + 1).T
    results = net(x)
    assert np.array_equal(results["wide"][0, 0], wanted)
    assert np.array_equal(results["narrow"][0, 0], wanted.clip(-(2**31), 2**31 - 1))
    assert net.check().ok


def test_values_that_an_integer_input_cannot_hold_are_refused():
    net = compiled(spec_of(cast("float32"), input=(1, 2), input_dtype="uint8"))
    assert net([[0, 255]]).tolist() == [[0, 255]]
    for values in ([[0.5, 1]], [[-1, 0]], [[256, 0]], [[np.nan, 0]]):
        with pytest.raises(SpecError, match="takes uint8"):
            net(np.array(values))


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_one_file_multiplies_in_several_types(arch):
    layers = [conv(), conv(dtype="bfloat16"), conv(dtype="tfloat32"), conv(dtype="float32")]
    ptx = verify(spec_of(*layers, dtype="float16", input_dtype="uint8"), arch).binary.ptx
    assert all(f".f32.{name}.{name}" in ptx for name in ("f16", "bf16", "tf32"))


def test_a_cast_at_an_edge_rides_with_the_change_of_layout():
    body = spec_of(conv(), input=(2, 16, 4, 8), dtype="float16")
    edged = body | {"input_dtype": "float32", "layers": [conv(), cast("float32")]}
    assert verify(edged).families == verify(body).families


def elementwise(expr, **keys):
    return {"op": "elementwise", "expr": expr, **keys}


def test_a_picture_goes_in_as_it_is():
    layers = [elementwise("(x / 255 - 0.45) / 0.22"), conv(), conv(2, dtype="float32")]
    net = compiled(spec_of(*layers, dtype="float16", input_dtype="uint8"))
    x = np.random.default_rng(0).integers(256, size=(3, 3, 4, 8), dtype=np.uint8)
    y = net(x)
    assert y.dtype == np.float32 and net.check().ok
    np.testing.assert_allclose(y, net.reference(x), atol=0.01)


def test_arithmetic_on_integers_is_exact():
    wanted = {
        ("3 * x - 2 ** 60 - 1", "int64", False): [2**61 + 2, -(2**60) - 22, 599 - 2**60],
        ("x / -2", "int64", False): [-(2**59), 3, -100],
        ("x + 100", "uint8", False): [255, 93, 255],
        ("x + 100", "uint8", True): [101, 93, 44],
        ("clip(x, 0, 1e19) == 1152921504606846977", "bool", False): [True, False, False],
        ("clip(x - 2 ** 60, -4, 4) / 2 + (x == 2 ** 60)", "float32", False): [0.5, -2, -2],
    }
    layers = [elementwise(e, dtype=t, wrap=w, **{"from": "input"}) for e, t, w in wanted]
    net = compiled(spec_of(*layers, input=(1, 3), input_dtype="int64", outputs=list(map(str, range(6)))))
    x = np.array([[2**60 + 1, -7, 200]])
    for results in (net(x), net.reference(x)):
        assert [y[0].tolist() for y in results.values()] == list(wanted.values())
    assert net.check().ok


def test_steps_past_int64_are_pytorchs():
    torch = pytest.importorskip("torch")
    x = torch.tensor([[2**63 - 1, -(2**63), 2**62, 3**39, -7]])
    for formula in ("x + x", "x * x * x - x", "abs(-x)", "(x + 2 ** 62) * 3 - x * 3"):
        net = compiled(spec_of(elementwise(formula, dtype="int64"), input=x.shape, input_dtype="int64"))
        assert (
            net(x.numpy()).tolist() == net.reference(x.numpy()).tolist() == eval(formula, {"x": x}).tolist()
        )


def test_a_mask_chooses():
    layers = [elementwise("where(~m & (x > 0), x, -1)", **{"from": {"x": "x", "m": "mask"}})]
    spec = {"inputs": {"x": [1, 3], "mask": [1, 3]}, "input_dtype": {"mask": "bool"}, "layers": layers}
    assert compiled(spec)(np.array([[2.0, 3, -4]]), np.array([[True, False, False]])).tolist() == [
        [-1, 3, -1]
    ]


def test_casts_fuse_unless_that_would_undo_one():
    widened = spec_of(
        cast("float32"), {"op": "softmax", "dtype": "float32"}, cast("float16"), dtype="float16"
    )
    assert verify(widened).families == ["reduce"]
    x = np.array([[1 + 2**-12, 1e6]], np.float32)
    for narrowing in (cast("float16"), cast("float16") | {"activation": "relu"}):
        assert compiled(spec_of(narrowing, cast("float32"), input=x.shape))(x).tolist() == [[1, np.inf]]


def test_a_constant_that_its_integer_type_cannot_hold_is_refused():
    spec = spec_of({"op": "constant", "shape": [2], "dtype": "uint8"}, input=(1, 2))
    with pytest.raises(SpecError, match="too large for uint8"):
        convgen.compile(spec, {"0.value": np.array([1, 256])}, device="emulator")


def test_only_a_16_bit_result_gets_the_fast_exponential():
    layers = [
        {"op": "silu", "dtype": "float16"},
        {"op": "avg_pool", "kernel_size": 1, "dtype": "float32", "activation": "silu"},
    ]
    source = verify(spec_of(*layers, dtype="float16")).lowered.device_code
    assert source.count("= fast_silu(") == source.count("= silu(") == 1
