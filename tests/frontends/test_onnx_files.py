"""Files that are wrong, too large or beyond convgen, and the `import` command."""

import json
import tomllib

import numpy as np
import pytest
from typer.testing import CliRunner

import convgen
from convgen import SpecError
from convgen.base import limits
from convgen.checkpoint import load_checkpoint
from convgen.cli import app
from convgen.compiler.driver import spec_of
from convgen.frontends.source import read_source
from convgen.frontends.spec.text import spec_text
from tests.frontends.graphs import agrees, assert_close, evaluate, model_of, onnx, random, run_onnxruntime

PICTURE = "(float[N, 4, 5, 6] x) => (float[] y)"


def conv_model(signature=PICTURE):
    weights = {"conv1.weight": random(8, 4, 3, 3), "conv1.bias": random(8), "head": random(8, 3)}
    body = """c = Conv<pads=[1, 1, 1, 1]>(x, "conv1.weight", "conv1.bias") r = LeakyRelu<alpha=0.1>(c)
              p = GlobalAveragePool(r) f = Flatten(p) y = MatMul(f, head)"""
    return model_of(signature, body, **weights)


def test_one_error_names_every_unsupported_node_and_attribute():
    body = """[first] a = RandomNormalLike(x)
              [grow] b = Resize<mode="sinc", nearest_mode="up">(a, "", scales)
              [dynamic] c = BatchNormalization(b, x, x, x, x)  [mine] d = local.Custom(c)
              s = Shape(d)  t = Abs(s)  e = Reshape(d, t)  [odd] f = Relu<slope=1.0>(e)
              [again] y = RandomNormalLike(f)"""
    with pytest.raises(SpecError) as caught:
        read_source(model_of(PICTURE, body, 19, scales=[1.0, 1.0, 2.0, 2.0]))
    assert str(caught.value).splitlines()[1:-1] == [
        "  'RandomNormalLike': this op is not supported (at 'first', 'again')",
        "  'Resize': mode = 'sinc' is not supported (at 'grow')",
        "  'Resize': nearest_mode = 'up' is not supported (at 'grow')",
        "  'BatchNormalization': its input scale must be a constant; if it is a graph input, give it in "
        "weights= (at 'dynamic')",
        "  'local.Custom': this op is not supported (at 'mine')",
        "  'Relu': the attribute 'slope' is not supported (at 'odd')",
    ]


@pytest.mark.parametrize(
    ("signature", "body", "opset", "complaint"),
    [
        ("(float[N, 4, H, W] x) => (float[] y)", "y = Relu(x)", 17, "open sizes.*--input-shape"),
        ("(uint64[1, 4] x) => (float[] y)", "y = Cast<to=1>(x)", 17, "'x' is uint64"),
        (PICTURE, "i = Cast<to=13>(x) y = Cast<to=1>(i)", 17, "cast to UINT64"),
        (PICTURE, "y = Relu(x)", 6, "opset 6 is too old"),
        (PICTURE, "y = Relu(x)", 999, "opset 999 is newer"),
        (PICTURE, "y = Relu(z)", 17, "reads 'z'"),
        (PICTURE, "z = Relu(x)", 17, "nothing computes"),
        (PICTURE, "y = Transpose<perm=[0, 1]>(x)", 17, "no order of 4 axes"),
        (PICTURE, "y = Conv(x)", 17, "not valid"),
        (PICTURE, "y = Conv(x, w)", 17, "weight is 2x3x1x1, but its input needs 2x4x1x1"),
        (PICTURE, "r = RandomNormal<shape=[6]>() y = Add(x, r)", 17, "RandomNormal"),
        (PICTURE, "z = ConstantOfShape(huge) y = Add(x, z)", 17, "folded constants pass the limit"),
        (PICTURE, "y = Expand(x, wide)", 17, "limit"),
        (PICTURE, "y, m, v, s, t = BatchNormalization(x, c, c, c, c)", 9, "training mode"),
    ],
)
def test_a_bad_graph_gets_an_error_that_names_the_cause(signature, body, opset, complaint):
    constants = {"w": random(2, 3, 1, 1), "huge": [2**20, 2**20], "wide": [2**28, 1, 1, 1, 1], "c": random(4)}
    with pytest.raises(SpecError, match=complaint):
        read_source(model_of(signature, body, opset, **constants))


@pytest.mark.parametrize(
    ("last", "complaint"), [("Relu", "limit of 100,000 nodes"), ("local.F0", "call themselves")]
)
def test_functions_cannot_grow_without_end(last, complaint):
    calls = [f"local.F{level}" for level in range(1, 40)] + [last]
    header = '<domain: "local", opset_import: ["" : 17, "local" : 1]>'
    functions = "".join(
        f"{header} F{level}(a) => (c) {{ b = {f}(a) c = {f}(b) }}" for level, f in enumerate(calls)
    )
    with pytest.raises(SpecError, match=complaint):
        read_source(model_of(PICTURE, "y = local.F0(x)", functions=functions))


def test_small_folds_and_many_layers_add_up_to_their_limits(monkeypatch):
    monkeypatch.setattr(limits, "FOLDED_ELEMENTS", 10)
    monkeypatch.setattr(limits, "LAYERS", 10)
    folds = " ".join(f"c{n + 1} = Abs(c{n})" for n in range(9))
    with pytest.raises(SpecError, match="folded constants"):
        read_source(model_of(PICTURE, f"{folds} y = Add(x, c9)", c0=random(6)))
    with pytest.raises(SpecError, match="limit of 10 layers"):
        read_source(model_of(PICTURE, "y = Gather<axis=1>(x, cells)", cells=[0] * 20))


def test_a_file_that_is_missing_cut_short_foreign_or_too_large(tmp_path, monkeypatch):
    path, whole = tmp_path / "model.onnx", conv_model().SerializeToString()
    with pytest.raises(SpecError, match="No such file"):
        read_source(path)
    for content in (b"", b"version https://git-lfs", b"PK\3\4 a zip", whole[:10], whole[: len(whole) // 2]):
        path.write_bytes(content)
        with pytest.raises(SpecError, match="not an ONNX model"):
            read_source(path)
    monkeypatch.setattr(limits, "ONNX_BYTES", 100)
    with pytest.raises(SpecError, match="larger than the limit"):
        read_source(path)


def test_a_damaged_file_is_read_or_refused(tmp_path):
    small = {"w": random(2, 4, 1, 1), "shape": [0, 64], "scales": [1.0, 1.0, 2.0, 2.0]}
    body = """c = Conv<strides=[1, 2]>(x, w) p = MaxPool<kernel_shape=[2, 2]>(c) u = Resize(p, "", scales)
              s = Identity(shape) t = Abs(s) r = Reshape(u, t) y = Softmax<axis=1>(r)"""
    whole = model_of(PICTURE, body, **small).SerializeToString()
    draw, path, refused = np.random.default_rng(0), tmp_path / "model.onnx", 0
    for _ in range(200):
        damaged = bytearray(whole)
        damaged[draw.integers(len(whole))] = draw.choice([0, 1, 2, 7, 127, draw.integers(256)])
        path.write_bytes(damaged)
        try:
            spec_of(read_source(path))
        except SpecError:
            refused += 1
    assert 50 < refused < 200


def test_external_data_stays_inside_the_models_folder(tmp_path):
    path = tmp_path / "inner" / "model.onnx"
    path.parent.mkdir()
    onnx.save(conv_model(), path, save_as_external_data=True, location="data", size_threshold=0)
    agrees(path, (2, 4, 5, 6))

    model = onnx.load(path, load_external_data=False)
    with pytest.raises(SpecError, match="data is external"):
        read_source(model)
    (path.parent / "data").rename(tmp_path / "data")
    with pytest.raises(SpecError, match="cannot read the tensor"):
        read_source(path)
    (path.parent / "link").symlink_to(tmp_path / "data")
    for location in ("../data", str(tmp_path / "data"), "link"):
        model.graph.initializer[0].external_data[0].value = location
        path.write_bytes(model.SerializeToString())
        with pytest.raises(SpecError, match="outside the model's folder"):
            read_source(path)


@pytest.mark.parametrize("shared", [(), ("data",), ("data", "model.onnx")])
def test_external_data_in_the_hugging_face_cache(tmp_path, shared):
    repository = tmp_path / "models--owner--name"
    snapshot = repository / "snapshots/revision/onnx"
    for folder in (snapshot, repository / "blobs", tmp_path / "blobs/0", tmp_path / "blobs/1"):
        folder.mkdir(parents=True)
    path = snapshot / "model.onnx"
    onnx.save(conv_model(), path, save_as_external_data=True, location="data", size_threshold=0)
    for number, name in enumerate(("data", "model.onnx")):
        blob = (snapshot / name).rename(repository / f"blobs/{number}")
        (snapshot / name).symlink_to(f"../../../blobs/{number}")
        if name in shared:
            blob.rename(tmp_path / f"blobs/{number}/hash")
            blob.symlink_to(f"../../blobs/{number}/hash")
    x = random(2, 4, 5, 6)
    assert_close(evaluate(read_source(path), x), run_onnxruntime(conv_model(), [x]))

    model = onnx.load(path, load_external_data=False)
    (tmp_path / "private").write_bytes((snapshot / "data").read_bytes())
    (snapshot / "link").symlink_to(tmp_path / "private")
    for location in ("../../../blobs/0", str(repository / "blobs/0"), "link"):
        model.graph.initializer[0].external_data[0].value = location
        path.write_bytes(model.SerializeToString())
        with pytest.raises(SpecError, match="outside the model's folder"):
            read_source(path)


def test_external_data_of_attributes_is_read_once_and_may_have_hard_links(tmp_path):
    path, data = tmp_path / "model.onnx", tmp_path / "data"
    model = model_of("(float[N, 2, W] x) => (float[] y)", "k = Constant<value=float[1] {0}>() y = Add(x, k)")
    model.graph.node[0].attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(np.float32([[1], [2]])))
    onnx.save(
        model, path, save_as_external_data=True, location="data", size_threshold=0, convert_attribute=True
    )
    (tmp_path / "copy").hardlink_to(data)
    imported = read_source(path, (1, 2, 1))
    data.write_bytes(b"cut")
    assert evaluate(imported.resized((1, 2, 2)), np.zeros((1, 2, 2)))[0].tolist() == [[[1, 1], [2, 2]]]
    with pytest.raises(SpecError, match="cut short"):
        read_source(path, (1, 2, 1))


@pytest.mark.parametrize("weights", [{"k": 1e39}, {"axes": [1.5]}])
def test_weights_that_the_models_types_cannot_hold_are_refused(weights):
    model = model_of(PICTURE, "m = Mul(x, k) y = ReduceSum(m, axes)", k=2.0, axes=[1])
    with pytest.raises(SpecError, match="cannot hold"):
        read_source(model, weights=weights)


def test_import_writes_a_spec_that_means_the_same(tmp_path):
    path = tmp_path / "my model.onnx"
    onnx.save(conv_model("(float[N, 4, H, W] x) => (float[] y)"), path)
    command = ["import", str(path), "-o", str(tmp_path), "--input-shape", "1,4,5,6", "--json"]
    report = json.loads(CliRunner().invoke(app, command, catch_exceptions=False).stdout)
    assert tomllib.loads((tmp_path / "my_model.toml").read_text())["layers"][0] == {
        "name": "conv1",
        "op": "conv",
        "out_channels": 8,
        "kernel_size": 3,
        "padding": 1,
        "activation": {"op": "leaky_relu", "negative_slope": 0.1},
    }
    weights = load_checkpoint(report["weights"], spec_of(read_source(report["spec"])).graph.stored_weights)
    x = random(2, 4, 5, 6)
    assert_close(evaluate(read_source(report["spec"], None, weights), x), run_onnxruntime(path, [x]))

    (tmp_path / "my_model.toml").write_text("edited")
    assert "--force" in str(CliRunner().invoke(app, command).exception)
    assert (tmp_path / "my_model.toml").read_text() == "edited"
    assert CliRunner().invoke(app, [*command, "--force"]).exit_code == 0


def test_an_imported_spec_keeps_the_sizes_that_it_was_written_for(cli):
    onnx.save(model_of("(float[N, 1, W] x) => (float[] y)", "y = GlobalMaxPool(x)"), "peak.onnx")
    assert cli("import", "peak.onnx", "--input-shape", "1,1,4").status == 0
    net = convgen.compile("peak.toml", device="emulator")
    assert net(np.arange(8.0).reshape(2, 1, 4)).ravel().tolist() == [3, 7]
    with pytest.raises(SpecError, match="fixed_sizes"):
        net(np.arange(6.0).reshape(1, 1, 6))


def test_names_stay_text_in_a_spec():
    name = 'a"\n[[layers]]\\ é = 0\n'
    tables = {"inputs": {name: [1, 2]}, "layers": [{"name": name, "from": [name], "value": float("-inf")}]}
    assert tomllib.loads(spec_text(tables)) == tables
