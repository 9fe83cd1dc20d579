"""Graphs as exporters write them, against ONNX Runtime."""

import itertools
import math
import pickle

import numpy as np
import pytest

import convgen
from convgen.frontends.source import read_source
from tests.frontends.graphs import agrees, assert_close, evaluate, model_of, ops_of, random, run_onnxruntime

PICTURE = "(float[N, 4, 5, 6] x) => (float[] y)"
WEIGHT = random(4, 4, 3, 3)
NUMBERS = {"half": 0.5, "one": 1.0, "three": 3.0, "six": 6.0, "zero": 0.0, "two": 2.0, "sixth": 1 / 6}
NUMBERS |= {"root": math.sqrt(2), "slope": math.sqrt(2 / math.pi), "cubic": 0.044715, "eps": 1e-6}


@pytest.mark.parametrize(
    ("body", "activation"),
    [
        ("s = Sigmoid(c) y = Mul(s, c)", "silu"),
        ("s = HardSigmoid<alpha=0.16666667>(c) y = Mul(c, s)", "hardswish"),
        ("a = Add(c, three) b = Clip(a, zero, six) m = Mul(c, b) y = Div(m, six)", "hardswish"),
        ("a = Add(three, c) b = Clip(a, zero, six) m = Mul(b, sixth) y = Mul(m, c)", "hardswish"),
        ("a = Add(c, three) b = Clip(a, zero, six) y = Div(b, six)", "hardsigmoid"),
        ("d = Div(c, root) e = Erf(d) a = Add(e, one) m = Mul(c, a) y = Mul(m, half)", "gelu"),
        ("d = Div(c, root) e = Erf(d) a = Add(one, e) m = Mul(c, half) y = Mul(m, a)", "gelu"),
        (
            "p = Pow(c, three) q = Mul(p, cubic) r = Add(c, q) s = Mul(slope, r) t = Tanh(s) a = Add(t, one) "
            "m = Mul(half, a) y = Mul(c, m)",
            "gelu",
        ),
    ],
)
def test_a_spelt_out_activation_joins_its_convolution(body, activation):
    model = model_of(PICTURE, f"c = Conv(x, w) {body}", w=WEIGHT, **NUMBERS)
    assert ops_of(agrees(model, (2, 4, 5, 6))) == [f"conv+{activation}"]


@pytest.mark.parametrize(
    "body",
    [
        "d = Div(x, two) e = Erf(d) a = Add(e, one) m = Mul(x, a) y = Mul(m, half)",
        "a = Add(x, two) b = Clip(a, zero, six) m = Mul(x, b) y = Div(m, six)",
        "s = HardSigmoid(x) y = Mul(x, s)",
        "r = Relu(x) s = Sigmoid(r) y = Mul(x, s)",
        "s = Sigmoid(x) m = Mul(x, s) y = Add(m, s)",
    ],
)
def test_a_near_miss_keeps_its_own_meaning(body):
    agrees(model_of(PICTURE, body, **NUMBERS), (2, 4, 5, 6))


def test_a_spelt_out_layer_norm_is_one_layer():
    body = """m = ReduceMean<axes=[-1]>(x) d = Sub(x, m) p = Pow(d, two) v = ReduceMean<axes=[-1]>(p)
              a = Add(v, eps) s = Sqrt(a) y = Div(d, s)"""
    assert ops_of(agrees(model_of(PICTURE, body, 11, **NUMBERS), (2, 4, 5, 6))) == ["layer_norm"]


@pytest.mark.parametrize(
    ("pad", "after", "ops"),
    [
        ("Pad(x, pads)", "Conv<pads=[1, 0, 0, 1]>(p, w)", ["conv"]),
        ('Pad<mode="reflect">(x, pads)', "Conv(p, w)", ["conv"]),
        ('Pad<mode="edge">(x, pads)', "Conv<pads=[1, 1, 1, 1]>(p, w)", ["pad", "conv"]),
        ("Pad(x, pads, one)", "Conv(p, w)", ["pad", "conv"]),
        ("Pad(x, crops)", "Conv(p, w)", ["pad", "conv"]),
        ("Pad(x, pads)", "MaxPool<kernel_shape=[2, 2]>(p)", ["pad", "max_pool"]),
    ],
)
def test_padding_joins_a_convolution_only_where_that_is_the_same(pad, after, ops):
    amounts = {"pads": [0, 0, 1, 2, 0, 0, 0, 1], "crops": [0, 0, -1, 2, 0, 0, 0, 1]}
    model = model_of(PICTURE, f"p = {pad} y = {after}", w=WEIGHT, one=1.0, **amounts)
    assert ops_of(agrees(model, (2, 4, 5, 6))) == ops


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (9, 'y = Upsample<mode="linear">(x, scales)'),
        (9, "y = Upsample(x, scales)"),
        (9, "y = Slice<starts=[1], ends=[-1], axes=[2]>(x)"),
        (9, "y = Pad<pads=[0, 1, 0, 0, 0, 0, 2, 0], value=1.5>(x)"),
        (9, "y = Clip<min=-0.5>(x)"),
        (9, "a, y = Split<axis=1, split=[1, 3]>(x)"),
        (10, "y = Resize(x, scales)"),
        (11, "y = Softmax(x)"),
        (11, "y = Softmax<axis=2>(x)"),
        (13, "y = Softmax(x)"),
        (13, "y = Softmax<axis=2>(x)"),
        (11, "u = Unsqueeze<axes=[-1, 1]>(x) y = Squeeze<axes=[1]>(u)"),
        (13, "y = ConvTranspose<strides=[2, 3], output_shape=[10, 17], group=2>(x, w)"),
        (13, 'y = ConvTranspose<strides=[2, 2], auto_pad="SAME_LOWER">(x, w)'),
        (13, "y = ConvTranspose<strides=[3, 2], pads=[0, 1, 1, 0], output_padding=[2, 1]>(x, w)"),
        (13, 'y = Conv<strides=[2, 2], auto_pad="SAME_LOWER">(x, w)'),
        (19, "y = AveragePool<kernel_shape=[2, 3], strides=[2, 2], ceil_mode=1, count_include_pad=1>(x)"),
        (
            13,
            "p, i = MaxPool<kernel_shape=[1, 2], strides=[1, 2]>(x) r = Relu(p) "
            "y = MaxUnpool<kernel_shape=[1, 2], strides=[1, 2]>(r, i)",
        ),
        (18, "y = GroupNormalization<num_groups=2>(x, pair, pair)"),
    ],
)
def test_each_opset_has_its_own_meaning(opset, body):
    constants = {"scales": [1.0, 1.0, 2.0, 1.5], "w": WEIGHT, "pair": [0.5, 2.0]}
    assert "fixed_batch" not in agrees(model_of(PICTURE, body, opset, **constants), (2, 4, 5, 6))


@pytest.mark.parametrize(
    ("coordinates", "rounding"),
    list(
        itertools.product(
            ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"],
            [None, "floor", "ceil", "round_prefer_floor", "round_prefer_ceil"],
        )
    ),
)
def test_resize_modes(coordinates, rounding):
    mode = f'nearest_mode="{rounding}"' if rounding else 'mode="linear"'
    resize = f'y = Resize<coordinate_transformation_mode="{coordinates}", {mode}>'
    signature = "(float[1, 2, 4, 8] x) => (float[] y)"
    agrees(model_of(signature, f'{resize}(x, "", s)', 19, s=[1.0, 1.0, 2.0, 0.25]), (1, 2, 4, 8))
    agrees(model_of(signature, f'{resize}(x, "", "", s)', 19, s=[1, 2, 1, 32]), (1, 2, 4, 8))


SIZES = {"first": [0], "second": [1], "rest": [-1], "heads": [2], "last": [30], "flat": [1, -1]}
BATCH = "s = Shape(x) n = Gather(s, first) "


@pytest.mark.parametrize(
    "body",
    [
        BATCH + "t = Concat<axis=0>(n, rest) y = Reshape(x, t)",
        # The heads are folded into the batch, and out again.
        BATCH
        + """k = Mul(n, heads) t = Concat<axis=0>(k, heads, last) r = Reshape(x, t)
        u = Transpose<perm=[0, 2, 1]>(r) a = MatMul(r, u) b = Softmax(a)
        c = MatMul(b, r) y = Reshape(c, s)""",
        "t = Concat<axis=0>(rest, last) r = Reshape(x, t) m = MatMul(r, w) s = Shape(x) y = Reshape(m, s)",
        "s = Shape(x) z = ConstantOfShape(s) c = Concat<axis=1>(z, x) y = Add(c, row)",
    ],
)
def test_the_batch_stays_free(body):
    model = model_of(PICTURE, body, **SIZES, w=random(30, 30), row=random(6))
    assert "fixed_batch" not in agrees(model, (3, 4, 5, 6))


@pytest.mark.parametrize(
    "body",
    [
        "y = Softmax<axis=0>(x)",
        "y = ReduceMean<keepdims=0>(x)",
        "y = Transpose<perm=[1, 0, 2, 3]>(x)",
        "y = Concat<axis=0>(x, x)",
        "y = Unsqueeze(x, first)",
        "y = Reshape(x, flat)",
        "y = Gather(x, first)",
        BATCH + "f = Cast<to=1>(n) y = Div(x, f)",
    ],
)
@pytest.mark.parametrize("batch", [1, 3])
def test_a_graph_that_mixes_its_batch_has_a_fixed_one_and_says_so(body, batch, caplog):
    shape = (batch, 4, 5, 6)
    assert agrees(model_of(PICTURE, body, **SIZES), shape, input=shape)["fixed_batch"]
    assert f"fixed at {batch}" in caplog.text


@pytest.mark.parametrize("exported", [1, 2])
@pytest.mark.parametrize("asked", [None, 5])
def test_a_batch_that_was_exported_as_a_constant_is_free(exported, asked):
    model = model_of(
        f"(float[{exported}, 4, 5, 6] x) => (float[] y)",
        'u = Resize(x, "", "", sizes) r = Reshape(u, rows) s = Softmax(r) y = Reshape(s, flat)',
        sizes=[exported, 4, 10, 6],
        rows=[exported * 4, 60],
        flat=[exported, -1],
    )
    imported, x = read_source(model, asked and (asked, 4, 5, 6)), random(3 * exported, 4, 5, 6)
    expected = np.concatenate([run_onnxruntime(model, [part])[0] for part in np.split(x, 3)])
    assert "fixed_batch" not in imported.tables
    assert_close(evaluate(imported, x), [expected])


@pytest.mark.parametrize(("cells", "fixed"), [([[0, 1, 2]], False), ([[0, 2, 1]], True), ([[0, 1]], True)])
def test_a_gather_of_every_element_in_order_is_a_reshape(cells, fixed):
    body = "r = Relu(x) f = Reshape(r, rest) y = Gather(f, cells)"
    model = model_of("(float[1, 3] x) => (float[] y)", body, rest=[-1], cells=cells)
    assert agrees(model, (1, 3)).get("fixed_batch", False) == fixed


def test_shared_weights_are_stored_once():
    body = "copy = Identity(w) a = Conv<pads=[1, 1, 1, 1]>(x, w) y = Conv(a, copy)"
    model = model_of(PICTURE, body, w=WEIGHT)
    assert agrees(model, (2, 4, 5, 6))["layers"][1]["weights"] == "a"
    assert list(read_source(model).weights) == ["a.weight"]


def test_local_functions_and_constant_nodes():
    function = """<domain: "local", opset_import: ["" : 17]>
    Scaled<by>(v) => (r) { k = Constant<value_float: float = @by>() m = Mul(v, k) r = Relu(m) }"""
    model = model_of(PICTURE, "a = local.Scaled<by=-2.0>(x) y = local.Scaled<by=3.0>(a)", functions=function)
    agrees(model, (2, 4, 5, 6))


@pytest.mark.parametrize("width", [1, 2])
def test_a_branch_on_a_size(width):
    body = """r = Relu(x) s = Shape(r) n = Gather(s, last) thin = Equal(n, one)
              y = If<then_branch = a () => (float[] u) { u = Squeeze(r, last) },
                     else_branch = b () => (float[] v) { v = Identity(r) }>(thin)"""
    model = model_of("(float[N, 4, W] x) => (float[] y)", body, last=[-1], one=[1])
    agrees(model, (3, 4, width), input=(1, 4, width))


def test_several_inputs_and_outputs_keep_their_names():
    model = model_of(
        '(float[N, 4] "a/b", float[N, 4] c) => (float[] "sum: 1", float[] again, float[] c, float[] top)',
        '"sum: 1" = Add("a/b", c) again = Identity("sum: 1") top = Relu(again)',
    )
    tables = agrees(model, (3, 4), (3, 4), input={"c": (3, 4)})
    assert tables["inputs"] == {"a/b": [3, 4], "c": [3, 4]}
    assert tables["outputs"] == ["sum: 1", "again", "c", "top"]


def test_a_net_binds_inputs_and_takes_other_batches_and_sizes():
    model = model_of("(float[N, 4, H, W] x, float[4, 4, 3, 3] w) => (float[] y)", "y = Conv(x, w)")
    net = convgen.compile(model, {"w": WEIGHT}, input=(1, 4, 5, 5), device="emulator")
    for x in (random(3, 4, 5, 5), random(2, 4, 4, 7)):
        assert_close([net(x)], run_onnxruntime(model, [x, WEIGHT]))


def test_a_size_that_the_model_states_stays_fixed_unless_it_is_overridden():
    # As PyTorch exports avg_pool2d(x, x.size(2)).flatten(1).
    body = "p = AveragePool<kernel_shape=[8, 8], strides=[8, 8]>(x) y = Flatten(p)"
    model, x = model_of("(float[1, 1, 8, 8] x) => (float[] y)", body), np.arange(144.0).reshape(1, 1, 12, 12)
    for input in (None, (1, 1, 8, 8), (1, 1, 9, 9)):
        with pytest.raises(convgen.SpecError, match="states the size of axis 3 of 'x'"):
            convgen.compile(model, input=input, device="emulator")(x)
    assert convgen.compile(model, input=x.shape, device="emulator")(x) == 45.5


def test_only_the_open_sizes_follow_a_call():
    model = model_of("(float[N, 1, 2, W] x) => (float[] y)", "y = GlobalAveragePool(x)")
    net = convgen.compile(model, input=(1, 1, 2, 2), device="emulator")
    assert net(np.arange(8.0).reshape(1, 1, 2, 4)) == 3.5
    with pytest.raises(convgen.SpecError, match="states the size of axis 2"):
        net(np.zeros((1, 1, 3, 4)))


def test_a_stated_batch_that_the_model_mixes_stays_fixed_at_other_sizes():
    model = model_of("(float[2, 1, W] x) => (float[] y)", "y = Softmax<axis=0>(x)")
    net = convgen.compile(model, input=(2, 1, 3), device="emulator")
    assert (net(np.zeros((2, 1, 4))) == 0.5).all()
    with pytest.raises(convgen.SpecError, match="batch is fixed"):
        net(np.zeros((3, 1, 4)))


def test_another_size_needs_neither_the_file_nor_the_callers_weights(tmp_path):
    model = model_of("(float[N, 4, H, W] x, float[4, 4, 3, 3] w) => (float[] y)", "y = Conv(x, w)")
    (path := tmp_path / "net.onnx").write_bytes(model.SerializeToString())
    weight, x = WEIGHT.copy(), random(2, 4, 4, 7)
    net = convgen.compile(path, {"w": weight}, input=(1, 4, 5, 5), device="emulator")
    path.unlink()
    weight += 1
    for each in (net, pickle.loads(pickle.dumps(net))):
        assert_close([each(x)], run_onnxruntime(model, [x, WEIGHT]))


def test_weights_that_name_nothing_in_the_model_are_refused_unless_they_are_spare():
    body = "a = MatMul(x, folded) y = Mul(a, k)"
    model = model_of("(float[N, 4] x) => (float[] y)", body, folded=random(4, 2), k=2.0)
    with pytest.raises(convgen.SpecError, match="no key names"):
        read_source(model, weights={"scale": 3.0})
    with pytest.raises(convgen.SpecError, match=r"'fc.weight' names nothing .* its own 'folded'"):
        read_source(model, weights={"k": 3.0, "fc.weight": random(2, 4)})
    read_source(model, weights={"k": 3.0, "steps": 100, "head.weight": random(5, 2)})


def test_a_net_with_a_fixed_batch_refuses_another():
    net = convgen.compile(model_of("(float[3, 4] x) => (float[] y)", "y = Transpose(x)"), device="emulator")
    assert (net(random(3, 4)) == random(3, 4).T).all()
    with pytest.raises(convgen.SpecError, match="batch is fixed"):
        net(random(2, 4))


def test_abs_drops_the_sign_of_zero():
    model = model_of("(float[N, 2] x) => (float[] y)", "a = Abs(x) y = Reciprocal(a)")
    assert convgen.compile(model, device="emulator")(np.array([[-0.0, -2]])).tolist() == [[np.inf, 0.5]]
