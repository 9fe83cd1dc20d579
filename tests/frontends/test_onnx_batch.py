"""The batch of an ONNX model is a symbol: its bounds, and the ways in which it stays free."""

import numpy as np
import pytest

import convgen
from convgen.frontends.importing.extents import BatchAxis, plain
from convgen.frontends.source import read_source
from convgen.ir.size import Size
from tests.frontends.graphs import assert_close, evaluate, model_of, onnx, random, run_onnxruntime

ROWS = "(float[N, 6] x) => (float[] y)"
NUMBERS = {"zero": [0], "one": [1], "two": [2], "four": [4], "rest": [-1], "double": 2.0, "triple": 3.0}
BATCH = "s = Shape(x) n = Gather(s, zero) "
QUARTERS = BATCH + "q = Div(n, four) f = Cast<to=1>(q) y = Add(x, f)"
BRANCH = """y = If<then_branch = a () => (float[] u) { u = Mul(x, double) },
                   else_branch = b () => (float[] v) { v = Mul(x, triple) }>(c)"""


@pytest.mark.parametrize(
    ("body", "planned", "least", "most"),
    [
        (QUARTERS, 1, 1, 3),
        (QUARTERS, 9, 8, 11),
        (BATCH + "c = Less(n, four) " + BRANCH, 1, 1, 3),
        (BATCH + "c = Less(n, four) " + BRANCH, 8, 4, None),
        (BATCH + "c = Equal(n, four) " + BRANCH, 8, 5, None),
        (BATCH + "c = Equal(n, four) " + BRANCH, 4, 4, 4),
        ("n = Size(x) q = Div(n, four) c = GreaterOrEqual(q, four) " + BRANCH, 1, 1, 2),
        (BATCH + "m = Min(n, four) f = Cast<to=1>(m) y = Mul(x, f)", 5, 4, None),
        (BATCH + "m = Mod(n, two) f = Cast<to=1>(m) y = Add(x, f)", 3, 3, 3),
        (BATCH + "d = Sub(n, four) q = Div(d, four) f = Cast<to=1>(q) y = Add(x, f)", 2, 2, 2),
        (BATCH + "f = Cast<to=1>(n) h = Div(f, double) y = Add(x, h)", 2, 2, 2),
        ("y = Slice(x, zero, four)", 2, 1, 4),
        ("y = Squeeze(x)", 3, 2, None),
    ],
)
def test_a_model_that_reads_its_batch_has_bounds(body, planned, least, most):
    model = model_of(ROWS, body, **NUMBERS)
    imported = read_source(model, (planned, 6))
    assert imported.tables["sizes"] == {"batch": {"min": least} | ({"max": most} if most else {})}
    for x in (random(least, 6), random(most or 40, 6)):
        assert_close(evaluate(imported, x), run_onnxruntime(model, [x]))


def test_outside_its_bounds_a_net_is_planned_again(caplog):
    model = model_of(ROWS, QUARTERS, **NUMBERS)
    net = convgen.compile(model, device="emulator")
    for batch in (1, 3, 8, 9, 11, 2):
        assert (net(np.zeros((batch, 6))) == batch // 4).all()
    assert caplog.text.count("its layers hold for") == 2


def test_another_plan_may_end_with_a_layer_of_another_name():
    net = convgen.compile(model_of(ROWS, "f = Gather(x, zero) y = Sub(x, f)", **NUMBERS), device="emulator")
    x, out = random(3, 6), np.empty((3, 6), np.float32)
    assert net(x, out=out) is out
    assert np.array_equal(out, x - x[0]) and np.array_equal(net(x), out)


def test_an_imported_spec_and_its_folder_refuse_a_batch_outside_the_bounds(cli, tmp_path):
    onnx.save(model_of(ROWS, QUARTERS, **NUMBERS), tmp_path / "quarters.onnx")
    assert "for a batch from 4 to 7" in cli("import", "quarters.onnx", "--input-shape", "5,6").out
    spec, weights = tmp_path / "quarters.toml", tmp_path / "quarters.safetensors"
    net = convgen.compile(spec, weights, device="emulator")
    for each in (net, convgen.load(net.build(tmp_path), device="emulator")):
        assert (each(np.zeros((7, 6))) == 1).all()
        assert each(np.zeros((0, 6))).shape == (0, 6)
        for batch in (3, 8):
            with pytest.raises(convgen.SpecError, match="with a batch from 4 to 7"):
                each(np.zeros((batch, 6)))
    with pytest.raises(convgen.SpecError, match="hold for a batch from 4 to 7, not for 8"):
        convgen.compile(spec, weights, input=(8, 6))


@pytest.mark.parametrize(
    "body",
    [
        BATCH + "y = Slice(x, zero, n)",
        BATCH + "k = Size(x) q = Div(k, n) t = Concat<axis=0>(n, q) y = Reshape(x, t)",
        BATCH + "f = Cast<to=1>(s) g = Floor(f) t = Cast<to=7>(g) y = Reshape(x, t)",
        BATCH + "k = ReduceProd(s) r = Reshape(x, k) a = Relu(r) y = Reshape(a, s)",
        BATCH
        + """t = Concat<axis=0>(n, rest) c = Equal(t, rest) w = Where(c, one, t) e = Expand(row, w)
        y = Concat<axis=1>(e, x)""",
        BATCH + "t = Concat<axis=0>(n, two) e = Tile(row, t) y = Concat<axis=1>(x, e)",
        BATCH + "e = Expand(double, s) c = CumSum(e, last) i = Sin(c) y = Add(x, i)",
        BATCH + "z = ConstantOfShape(s) i = Cast<to=7>(z) g = Gather(square, i) y = Add(g, g)",
        "t = Transpose(x) m = MatMul(square, t) a = Softmax<axis=0>(m) y = Transpose(a)",
        "u = Unsqueeze(x, zero) c = Concat<axis=0>(u, u) r = ReduceSum<keepdims=0>(c, zero) y = Add(r, x)",
    ],
)
def test_a_model_that_treats_its_samples_alike_has_no_bounds(body):
    model = model_of(ROWS, body, **NUMBERS, last=-1, row=random(1, 3), square=random(6, 6))
    imported, x = read_source(model), random(5, 6)
    assert "sizes" not in imported.tables
    assert_close(evaluate(imported, x), run_onnxruntime(model, [x]))


@pytest.mark.parametrize(
    "body",
    [
        "s = Shape(x) t = Transpose(x) y = Reshape(t, s)",
        BATCH + "t = Transpose(x) r = Reshape(t, rest) f = Reshape(x, rest) a = Add(r, f) y = Reshape(a, s)",
        "t = Transpose(x) m = MatMul(x, t) y = MatMul(m, x)",
        BATCH + "e = Expand(double, s) c = CumSum(e, first) y = Add(x, c)",
        BATCH + "e = Expand(double, s) c = ReduceSum(e, zero) y = Add(x, c)",
    ],
)
@pytest.mark.parametrize("batch", [1, 6])
def test_a_model_that_mixes_its_samples_is_planned_for_each_batch(body, batch):
    model = model_of(ROWS, body, **NUMBERS, first=0)
    imported, x = read_source(model, (batch, 6)), random(2, 6)
    assert imported.tables["fixed_batch"]
    assert_close(evaluate(imported.resized((2, 6)), x), run_onnxruntime(model, [x]))


@pytest.mark.parametrize(
    "body",
    [
        "r = Reshape(x, whole) y = Softmax(r)",
        "r = Reshape(x, flat) y = MatMul(r, square)",
        "r = Reshape(x, pairs) t = Transpose<perm=[0, 2, 1]>(r) y = Reshape(t, whole)",
        "r = Reshape(x, whole) y = Concat<axis=1>(row, r)",
    ],
)
@pytest.mark.parametrize("planned", [None, (4, 6)])
def test_an_open_batch_with_a_reshape_for_one_sample_takes_any(body, planned):
    shapes = {"whole": [1, 6], "flat": [1, -1], "pairs": [1, 2, -1]}
    model, x = model_of(ROWS, body, **shapes, square=random(6, 6), row=random(1, 3)), random(3, 6)
    imported = read_source(model, planned)
    assert "sizes" not in imported.tables
    expected = np.concatenate([run_onnxruntime(model, [sample[None]])[0] for sample in x])
    assert_close(evaluate(imported, x), [expected])


def test_arithmetic_that_changes_nothing_still_forgets_where_the_batch_lay():
    axis = BatchAxis(3, 2)
    results = [plain(axis), axis + 0, 0 + axis, axis - 0, axis * 1, 1 * axis, axis // 1]
    assert all(type(size) is Size and size == axis for size in results)


@pytest.mark.parametrize(
    "body",
    [
        "p = Conv(table, filters) y = Add(x, p)",  # a positional encoding
        "p = MaxPool<kernel_shape=[1, 1]>(table) y = Mul(p, x)",
        "h = Conv(x, single) r = Reshape(h, heads) y = Conv(r, spread)",  # attention with one head does this
    ],
)
def test_a_model_that_was_exported_for_one_sample_takes_more(body):
    filters = {"filters": random(2, 2, 1, 1), "single": random(1, 2, 1, 1), "spread": random(2, 1, 1, 1)}
    signature = "(float[1, 2, 3, 4] x) => (float[] y)"
    model = model_of(signature, body, table=random(1, 2, 3, 4, seed=1), heads=[1, -1, 3, 4], **filters)
    imported, x = read_source(model), random(3, 2, 3, 4)
    assert not imported.tables.get("fixed_batch")
    alone = [run_onnxruntime(model, [sample[None]])[0] for sample in x]
    assert_close(evaluate(imported, x), [np.concatenate(alone)])
