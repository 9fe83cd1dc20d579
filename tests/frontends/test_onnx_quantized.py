"""Models as ONNX Runtime's and NVIDIA's quantizers write them."""

import logging
import re
import tomllib

import ml_dtypes
import numpy as np
import pytest

import convgen
from convgen.errors import SpecError
from convgen.frontends.source import read_source
from tests.frontends.graphs import (
    agrees,
    assert_close,
    evaluate,
    model_of,
    onnx,
    ops_of,
    random,
    run_onnxruntime,
)
from tests.project.test_docs import example
from tests.support import lowered

from benchmarks.quantizing import quantized  # isort: skip

SHAPE = (2, 3, 8, 8)


def block():
    return model_of(
        "(float[N, 3, H, W] x) => (float[N, 5] y)",
        """stem = Conv<pads = [1, 1, 1, 1]>(x, w1, b1)  active = Relu(stem)
        pooled = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(active)
        inner = Conv<pads = [1, 1, 1, 1], group = 16>(pooled, w2, b1)  sum = Add(inner, pooled)
        side = Conv(pooled, w3)  gate = Sigmoid(side)  gated = Mul(side, gate)  leaky = LeakyRelu(sum)
        both = Concat<axis = 1>(leaky, gated)
        smooth = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1], count_include_pad = 1>(both)
        mean = GlobalAveragePool(smooth)  flat = Flatten(mean)  y = Gemm<transB = 1>(flat, w4, b4)""",
        w1=random(16, 3, 3, 3) / 5,
        b1=random(16),
        w2=random(16, 1, 3, 3) / 3,
        w3=random(16, 16, 1, 1) / 4,
        w4=random(5, 32),
        b4=random(5),
    )


@pytest.mark.parametrize(
    "how",
    [
        {},
        {"form": "QOperator", "activations": "QUInt8"},
        {"form": "QOperator", "activations": "QUInt8", "weights": "QUInt8", "per_channel": False},
        {"weights": "QUInt8", "activations": "QUInt8", "UseQDQContribOps": True},
        {
            "ActivationSymmetric": True,
            "AddQDQPairToWeight": True,
            "DedicatedQDQPair": True,
            "QuantizeBias": False,
        },
    ],
    ids=str,
)
def test_a_model_from_onnx_runtime_keeps_its_meaning_and_its_eight_bits(how, caplog):
    caplog.set_level(logging.ERROR)
    x = random(*SHAPE)
    model = quantized(block(), [x], **how)
    imported = read_source(model, (2, 3, "height", "width"), sizes={"height": 8, "width": 8})
    assert not imported.tables.get("fixed_batch")
    (found,), (wanted,) = evaluate(read_source(model, SHAPE), x), run_onnxruntime(model, [x])
    (step,) = (onnx.numpy_helper.to_array(t) for t in model.graph.initializer if t.name == "y_scale")
    np.testing.assert_allclose(found, wanted, 0, 1.01 * step)

    products = ("conv", "linear")  # `direct` takes even the weights' zero points
    layers = [t | {"algorithm": "direct"} if t["op"] in products else t for t in imported.tables["layers"]]
    *inner, last = lowered(imported.tables | {"layers": layers}).tasks
    assert all(task.output.dtype.bytes == 1 for task in inner)
    assert sum(stage.in_eight_bits for task in (*inner, last) for stage in task.stages) == 4
    assert len(inner) < 10


def pairs(body, dtype, opset=19, signature="(float[N, 4, 6, 6] x) => (float[] y)", **more):
    constants = {"s": 0.03, "t": 0.05, "z": np.zeros((), dtype), **more}
    return model_of(signature, body, opset, **constants)


@pytest.mark.parametrize("dtype", [np.int8, ml_dtypes.float8_e4m3fn])
def test_pairs_on_float_weights_and_before_each_product_as_nvidia_writes_them(dtype):
    model = pairs(
        """q = QuantizeLinear(x, s, z)  r = DequantizeLinear(q, s, z)
        wq = QuantizeLinear<axis = 1>(w, ws, wz)  wr = DequantizeLinear<axis = 1>(wq, ws, wz)
        c = ConvTranspose<group = 2>(r, wr)  a = Relu(c)  p = MaxPool<kernel_shape = [2, 2]>(a)
        q2 = QuantizeLinear(p, t, z)  r2 = DequantizeLinear(q2, t, z)  f = Flatten(r2)
        vq = QuantizeLinear(v, s, z)  vr = DequantizeLinear(vq, s, z)  vt = Transpose(vr)
        y = MatMul(f, vt)""",
        dtype,
        w=random(4, 3, 2, 2),
        ws=[0.02, 0.03, 0.04],
        wz=np.zeros(3, dtype),
        v=random(7, 216),
    )
    x = random(2, 4, 6, 6)
    imported = read_source(model)
    assert ops_of(imported.tables) == [
        *(
            "quantize",
            "dequantize",
            "conv_transpose+relu",
            "quantize",
            "max_pool",
            "reshape",
            "dequantize",
            "linear",
        )
    ]
    assert sum(table.get("weight_dtype") == np.dtype(dtype).name for table in imported.tables["layers"]) == 2
    (wanted,) = run_onnxruntime(model, [x])
    np.testing.assert_allclose(evaluate(imported, x)[0], wanted, 0, 1e-4 * np.abs(wanted).max())


PAIR = "q = QuantizeLinear(x, s, z)  r = DequantizeLinear(q, s, z)  "


def codes(*shape):
    return (random(*shape) * 40).clip(-127, 127).astype(np.int8)


@pytest.mark.parametrize(
    ("body", "filters", "is_in_eight_bits"),
    [
        (
            "a = Cast<to = 10>(r)  b = Cast<to = 10>(v)  c = Conv(a, b)  y = Cast<to = 1>(c)",
            (4, 4, 1, 1),
            True,
        ),
        ("b = CastLike(v, r)  y = Conv(r, b)", (4, 4, 1, 1), True),
        ("y = ConvTranspose<group = 4, strides = [2, 2]>(r, v)", (4, 1, 2, 2), True),
        ("y = ConvTranspose(r, v)", (4, 4, 1, 1), False),
        ("b = Neg(v)  y = Conv(r, b)", (4, 4, 1, 1), False),
        ("y = MatMul(r, v)", (4, 6, 6), False),
    ],
)
def test_a_product_of_a_pair_is_in_eight_bits_or_says_why_not(body, filters, is_in_eight_bits):
    body = f"{PAIR} v = DequantizeLinear<axis = 0>(w, ws)  {body}"
    model = pairs(body, np.int8, w=codes(*filters), ws=[0.01, 0.02, 0.03, 0.04])
    x, imported = random(2, 4, 6, 6), read_source(model)
    assert_close(evaluate(imported, x), run_onnxruntime(model, [x]), 2e-3)
    made = lowered(imported.tables)
    assert any(stage.in_eight_bits for task in made.tasks for stage in task.stages) == is_in_eight_bits
    assert any("in floats" in group.reason for group in made.program.groups) != is_in_eight_bits


CROP = 'Resize<coordinate_transformation_mode = "tf_crop_and_resize", extrapolation_value = 1.0>'


@pytest.mark.parametrize(
    "body",
    [
        f"{PAIR} y = {CROP}(r, region, twice)",
        f"c = {CROP}(x, region, twice)  q = QuantizeLinear(c, s, z)  y = DequantizeLinear(q, s, z)",
        'q = QuantizeLinear(x, s, z)  c = Resize<mode = "linear">(q, , twice)  y = DequantizeLinear(c, s, z)',
        "q = QuantizeLinear(far, s, z)  r = DequantizeLinear(q, s, z)  y = Add(x, r)",
    ],
)
def test_fills_blends_and_far_constants_are_as_onnx_runtime_has_them(body):
    constants = {"region": [0, 0, -0.5, -0.5, 1, 1, 1.5, 1.5], "twice": [1.0, 1, 2, 2]}
    far = [1e12, -1e12, np.inf, -np.inf, 0.1, 5]
    agrees(pairs(body, np.int8, z=np.int8(-7), far=far, **constants), (1, 4, 6, 6))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "[culprit] q = QuantizeLinear(x, three)  y = DequantizeLinear(q, s, z)",
            "one for each cell of axis 1",
        ),
        ("[culprit] v = DequantizeLinear(w, three)  y = MatMul(x, v)", "one for each cell of axis 1"),
        ("[culprit] v = DequantizeLinear(w, three, w)  y = MatMul(x, v)", "its zero points are"),
        (f"{PAIR} [culprit] y = MatMulInteger(q, w)", "only by a Cast to floats"),
    ],
)
def test_only_the_node_at_fault_is_blamed(body, message):
    with pytest.raises(SpecError, match=f"{message}.*culprit") as refusal:
        read_source(pairs(body, np.int8, three=[0.1, 0.2, 0.3], w=codes(6, 2)))
    assert str(refusal.value).count("(at ") == 1


@pytest.mark.parametrize(
    "body",
    [
        "sums = MatMulInteger(q, w, z, wz)  y = Cast<to = 1>(sums)",
        """above = Greater(x, s)  other = QuantizeLinear(x, t, z)
        c = com.microsoft.QLinearWhere(above, q, s, z, other, t, z, t, z)  y = DequantizeLinear(c, t, z)""",
    ],
)
def test_rarer_ops_agree(body):
    model = pairs(PAIR + body, np.int8, z=np.int8(-7), t=0.047, w=codes(6, 2), wz=np.int8([3, -4]))
    model.opset_import.add(domain="com.microsoft", version=1)
    agrees(model, (2, 4, 6, 6))


def test_tensorrts_float8_pairs_are_onnxs():
    body = PAIR + "u = QuantizeLinear(w, t, z)  v = DequantizeLinear(u, t, z)  y = MatMul(r, v)"
    own = re.sub(r"(\w+Linear)(.*?), z", r"trt.TRT_FP8\1\2", body)
    standard, model = (pairs(text, ml_dtypes.float8_e4m3fn, w=random(6, 2)) for text in (body, own))
    x, imported = random(2, 4, 6, 6), read_source(model)
    assert_close(evaluate(imported, x), run_onnxruntime(standard, [x]))
    assert imported.tables["layers"][-1]["weight_dtype"] == "float8_e4m3fn"


def test_an_imported_float8_model_is_saved_and_read_again(cli):
    body = """q = QuantizeLinear(x, s, z)  r = DequantizeLinear(q, s, z)
        wr = DequantizeLinear(w, t, z)  y = Conv(r, wr)"""
    model = pairs(body, ml_dtypes.float8_e4m3fn, w=random(2, 4, 1, 1).astype(ml_dtypes.float8_e4m3fn))
    onnx.save(model, "small.onnx")
    assert cli("import", "small.onnx").status == 0
    x = random(1, 4, 6, 6)
    y = convgen.compile("small.toml", "small.safetensors", device="emulator")(x)
    np.testing.assert_allclose(y, run_onnxruntime(model, [x])[0], 0, 1e-6)


def test_dynamic_quantization_is_done_in_floats():
    model = model_of(
        "(float[2, 4, 6, 6] x) => (float[] y)",
        """q, s, z = DynamicQuantizeLinear(x)  sums = ConvInteger<pads = [1, 1, 1, 1]>(q, w, z, wz)
        real = Cast<to = 1>(sums)  y = Mul(real, s)""",
        w=(random(3, 4, 3, 3) * 30 + 128).astype(np.uint8),
        wz=np.uint8(120),
    )
    x = random(2, 4, 6, 6)
    (wanted,) = run_onnxruntime(model, [x])
    np.testing.assert_allclose(evaluate(read_source(model), x)[0], wanted, 1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        *(({key: bad}, "positive and finite") for key in "st" for bad in (0.0, -1.0, np.inf, np.nan)),
        ({"z": np.uint8(0)}, "its zero point is uint8, but must be int8"),
        ({"wz": np.uint8(0)}, "its zero point is uint8, but must be int8"),
        ({"t": [0.1, 0.2, 0.3]}, ""),
    ],
    ids=str,
)
def test_a_bad_scale_or_zero_point_names_its_node(change, message):
    constants = {"w": np.ones((2, 4, 1, 1), np.int8), "wz": np.int8(0), **change}
    signature = "(int8[N, 4, 6, 6] x) => (int8[] y)"
    model = pairs("[culprit] y = QLinearConv(x, s, z, w, t, wz, s, z)", np.int8, 10, signature, **constants)
    with pytest.raises(SpecError, match=f"(?s)culprit.*{message}|{message}.*culprit"):
        read_source(model)


@pytest.mark.slow
def test_the_guide(cli):
    onnx.save(block(), "model.onnx")
    x = random(*SHAPE)
    code = example("docs/eight_bits.md", "python").replace(
        'compile("int8.onnx"', f'compile("int8.onnx", input={SHAPE}'
    )
    exec(code, names := {"samples": [x]})
    net = names["net"]
    assert "in floats" not in str(net.explain())
    np.testing.assert_array_equal(convgen.load(net.build("built"))(x), net(x))
    tasks = lowered(tomllib.loads(example("docs/eight_bits.md", "toml"))).tasks
    assert any(task.in_eight_bits for task in tasks)
