import pickle
import zipfile
from concurrent.futures import ThreadPoolExecutor
from types import MappingProxyType

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import convgen
from convgen import SpecError
from convgen.base import limits
from convgen.runtime.emulated import EmulatedDevice
from tests.support import conv, layer, spec_of

RANDOM = np.random.default_rng(0)
SPEC = spec_of(
    [2, 3, 6, 7], conv(4, 3, name="c", algorithm="direct"), dtype="float32", layout="channels_first"
)
# Small integers, so that every sum is exact.
WEIGHTS = {"c.weight": RANDOM.integers(-3, 4, (4, 3, 3, 3)).astype("f4"), "c.bias": np.arange(4, dtype="f4")}
X = RANDOM.integers(-3, 4, (2, 3, 6, 7)).astype("f4")


def compiled(spec=SPEC, weights=WEIGHTS, **options):
    return convgen.compile(spec, weights, device="emulator", **options)


@pytest.fixture(scope="module")
def net():
    return compiled()


@pytest.mark.parametrize("algorithm", ["direct", "im2col", "implicit_gemm", "auto"])
def test_the_worked_example(algorithm):
    x = [[1, 0, 2, 1, 3], [4, 1, 0, 2, 1], [2, 3, 1, 0, 2], [1, 2, 4, 1, 0], [0, 1, 2, 3, 1]]
    kernel = np.array([[[[1, 0, 1], [0, 1, 0], [1, 0, 1]]]])
    net = compiled(spec_of([1, 1, 5, 5], conv(1, 3, bias=False, algorithm=algorithm)), {"0.weight": kernel})
    assert net([[x]]).tolist() == [[[[7, 4, 10], [12, 7, 5], [7, 11, 7]]]]


def test_convolution_is_equivariant_to_translation():
    weights = {"0.weight": RANDOM.standard_normal((8, 8, 3, 3)), "0.bias": RANDOM.standard_normal(8)}
    net = compiled(spec_of([1, 8, 12, 12], conv(8, 3, padding=1, padding_mode="circular")), weights)
    x = RANDOM.standard_normal((1, 8, 12, 12))
    np.testing.assert_array_equal(net(np.roll(x, (3, -2), (2, 3))), np.roll(net(x), (3, -2), (2, 3)))


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[::-1, :, ::-1],
        lambda x: np.asfortranarray(x),
        lambda x: np.broadcast_to(x[:1, :1], x.shape),
        lambda x: np.repeat(x, 2, axis=3)[..., ::2],
        lambda x: np.frombuffer(b"?" + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
        lambda x: x.astype(">f8"),
        lambda x: x.astype(np.int8),
        lambda x: x.astype(ml_dtypes.bfloat16),
    ],
    ids=["reversed", "fortran", "expanded", "sliced", "misaligned", "big-endian", "integers", "bfloat16"],
)
def test_any_host_array_is_converted_and_never_misread(net, view):
    np.testing.assert_array_equal(net(view(X)), net.reference(np.array(view(X), np.float32)))


@pytest.mark.parametrize("batch", [0, 1, 5])
def test_any_batch_runs(net, batch):
    x = np.resize(X, (batch, 3, 6, 7))
    assert net(x).shape == (batch, 4, 4, 5)
    np.testing.assert_array_equal(net(x), net.reference(x))


def test_a_batch_past_max_batch_runs_in_chunks(monkeypatch):
    spec = SPEC | {"layers": [*SPEC["layers"], layer("max_pool", kernel_size=2)]}
    monkeypatch.setattr(limits, "LAUNCH_ELEMENTS", 2 * X[0].size)
    net, x = compiled(spec), np.concatenate([X, -X, X[:1] + 1])
    assert net.program.max_batch == 2
    np.testing.assert_array_equal(net(x), net.reference(x))
    assert net.check(x)


def test_a_result_has_the_nets_dtype_and_layout():
    y = compiled(SPEC | {"layout": "channels_last"}, dtype=np.float16)(X)
    assert y.dtype == np.float16
    assert y.transpose(0, 2, 3, 1).flags.c_contiguous


def test_a_result_belongs_to_the_caller(net):
    first = net(X)
    kept = first.copy()
    net(-X)
    np.testing.assert_array_equal(first, kept)
    assert first.flags.writeable


def test_out_is_filled_and_returned(net):
    out = np.full((2, 5, 4, 4), np.nan, np.float32).transpose(0, 2, 3, 1)
    assert net(X, out=out) is out
    np.testing.assert_array_equal(out, net.reference(X))


def test_a_torch_tensor_on_the_host_comes_back_as_one(net):
    torch = pytest.importorskip("torch")
    weights = {key: torch.tensor(value).bfloat16().requires_grad_() for key, value in WEIGHTS.items()}
    y = compiled(weights=weights)(torch.tensor(X).bfloat16())
    assert torch.equal(y, torch.tensor(net(X)))


def test_torch_tensors_that_cannot_be_read_or_filled(net, tmp_path):
    torch = pytest.importorskip("torch")
    x = torch.tensor(X)
    for unreadable in (x.to_sparse(), x.to("meta"), x.to(torch.float8_e5m2)):
        with pytest.raises(SpecError, match="cannot be read as an array"):
            net(unreadable)
    with pytest.raises(SpecError, match="share memory"):
        net(x, out=torch.empty(1, 4, 4, 5).expand(2, -1, -1, -1))
    quantised = {key: torch.tensor(value).to(torch.float8_e4m3fn) for key, value in WEIGHTS.items()}
    pytest.importorskip("safetensors.torch").save_file(quantised, tmp_path / "w.safetensors")
    with pytest.raises(SpecError, match="quantised, as float8_e4m3fn"):
        compiled(weights=tmp_path / "w.safetensors")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda net: net(X[0]), r"takes \(batch, 3, 6, 7\)"),
        (lambda net: net(X[:, :2]), r"takes \(batch, 3, 6, 7\)"),
        (lambda net: net(X[..., :2]), "does not allow this size"),
        (lambda net: net(X * 1j), "real numbers"),
        (lambda net: net("cat.png"), "real numbers"),
        (lambda net: net(X, X), "each once"),
        (lambda net: net(image=X), "takes the inputs"),
        (lambda net: net(X, out=np.zeros((2, 4, 4, 5))), "float32"),
        (lambda net: net(X, out=[]), "must be an array"),
        (lambda net: net.check(batch=0), "whole number from 1"),
        (lambda net: net.check(batch=1.5), "whole number from 1"),
        (lambda net: net.check(X, batch=3), "or inputs"),
        (lambda net: net.check(batch=2**40), "out of host memory"),
        (lambda net: compiled(input=X), r"input=x\.shape"),
        (lambda net: compiled(spec="."), r"convgen\.load"),
        (lambda net: compiled(weights=None)(X), "no weights"),
        (lambda net: compiled(arch="sm_70"), "sm_75"),
        (lambda net: compiled(spec=42), "cannot compile"),
        (lambda net: compiled(spec="a\0.onnx"), "source: give a path"),
        (lambda net: convgen.load(None), "folder: give a path, not None"),
        (lambda net: net.run([X]), "takes a mapping"),
        (lambda net: net.run({"input": X}, progress=5), "give a function"),
        (lambda net: net.workspace_bytes("2"), "whole number from 0"),
        (lambda net: net.workspace_bytes(-1), "whole number from 0"),
        (lambda net: net._executor("emulator").run_host({"input": X[..., 1:]}), r"give \(2, 3, 6, 7\)"),
    ],
)
def test_a_bad_call_names_the_cause(net, call, message):
    with pytest.raises(SpecError, match=message):
        call(net)


@pytest.mark.parametrize(
    "wrong",
    [{"ptx": None}, {"grid": None}, {"block": [1.5]}, {"args": 5}, {"shared_bytes": "0"}, {"blocks": 1}],
)
def test_the_emulator_names_an_argument_of_the_wrong_type(wrong):
    with pytest.raises(convgen.KernelFault, match=f"^{next(iter(wrong))} is"):
        convgen.emulator.launch(**{"ptx": "", "kernel_name": "k", "grid": 1, "block": 1, "args": [], **wrong})


def test_other_spatial_sizes_specialise_once(net, monkeypatch):
    x = X[:, :, :5, :4]
    np.testing.assert_array_equal(net(x), net.reference(X)[:, :, :3, :2])
    monkeypatch.setattr("convgen.api.compile", lambda *_, **__: pytest.fail("compiled again"))
    assert net(x[:1]).shape == (1, 4, 3, 2)


def test_another_size_is_the_net_as_it_was_compiled():
    first = SPEC["layers"][0] | {"kernel_size": np.array([3, 3])}
    net = compiled(SPEC | {"layers": [MappingProxyType(first)]})
    first["stride"] = 2
    for each in (net, pickle.loads(pickle.dumps(net))):
        np.testing.assert_array_equal(each(X[:, :, :5, :4]), net(X)[:, :, :3, :2])


def test_a_size_that_the_weights_do_not_allow_is_refused():
    spec = spec_of(
        [1, 1, 4], layer("flatten"), layer("linear", out_features=2, bias=False, algorithm="direct")
    )
    with pytest.raises(SpecError, match="does not allow this size"):
        compiled(spec, {"1.weight": np.ones((2, 4))})(np.ones((1, 1, 5)))


def test_several_inputs_and_outputs_and_no_weights():
    layers = [layer("mul", "image", "mask", name="kept"), layer("sub", "image", "kept", name="rest")]
    spec = {
        "inputs": {"image": [1, 3, 6, 7], "mask": [1, 1, 6, 7]},
        "outputs": ["kept", "rest"],
        "layers": layers,
    }
    net, mask = compiled(spec, None), X[:, :1] > 0
    results = net(mask=mask, image=X)
    np.testing.assert_array_equal(results["kept"], X * mask)
    np.testing.assert_array_equal(results["rest"], X * ~mask)
    with pytest.raises(SpecError, match="differ in batch"):
        net(X, mask[:1])


def test_calls_from_several_threads(net):
    inputs = [X + shift for shift in range(8)]
    with ThreadPoolExecutor(4) as pool:
        for x, y in zip(inputs, pool.map(net, inputs), strict=True):
            np.testing.assert_array_equal(y, net.reference(x))


def test_a_net_pickles_after_it_has_run(net):
    y = net(X)
    copy = pickle.loads(pickle.dumps(net))
    np.testing.assert_array_equal(copy(X), y)
    assert copy(X[:, :, :5, :4]).shape == (2, 4, 3, 2)


def test_kernels_describe_each_launch(net):
    (kernel,) = net.kernels
    assert kernel.name in net.source and f".entry {kernel.name}" in kernel.ptx
    assert kernel.cubin.startswith(b"\x7fELF") and kernel.registers > 0
    assert (kernel.grid, kernel.block, kernel.shared_bytes) == ((1, 1, 1), (256, 1, 1), 0)


def test_constants_reach_the_kernel_exactly():
    values = np.array([0.1, 1 / 3, 2**24 - 1, 1e-45, 3.4028235e38, -0.0, np.inf, -np.inf], np.float32)
    layers = [layer("constant", name=f"k{i}", value=value) for i, value in enumerate(values)]
    layers += [layer("mul", "input", f"k{i}", name=f"y{i}") for i in range(len(values))]
    layers.append(layer("concat", *(f"y{i}" for i in range(len(values)))))
    y = compiled(spec_of([1, 1], *layers, dtype="float32"), None)([[1]])
    assert y.tobytes() == values.tobytes()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_kernels_need_no_header_of_a_toolkit(dtype):
    device_code, guard, _ = compiled(dtype=dtype).source.partition("\n#ifndef __CUDACC_RTC__")
    assert guard and "__global__" in device_code and "#include" not in device_code


def test_names_stay_text():
    names = ["a/b", "a.b", "0", "float", "*/ boom /*", "line\n#error boom\\", "{{ 1 / 0 }}", "é\u202e"]
    net = compiled(spec_of([1, 8], *[layer("tanh", name=name) for name in names], name="float"), None)
    assert net.source.isascii() and "\n#error boom" not in net.source
    assert net.check()


@pytest.mark.parametrize(
    "saved",
    [
        WEIGHTS,
        {f"module.{key}": value for key, value in WEIGHTS.items()},
        {key: value.astype(np.float16) for key, value in WEIGHTS.items()} | {"unused": np.zeros(3, np.int64)},
    ],
    ids=["plain", "module prefix", "half precision"],
)
def test_checkpoints_as_people_save_them(net, tmp_path, saved):
    save_file(saved, tmp_path / "poids é.safetensors")
    np.savez(tmp_path / "poids é.npz", **saved)
    for name in ("poids é.safetensors", "poids é.npz"):
        np.testing.assert_array_equal(compiled(weights=tmp_path / name)(X), net(X))


def test_a_bfloat16_checkpoint(net, tmp_path):
    save_file(
        {key: value.astype(ml_dtypes.bfloat16) for key, value in WEIGHTS.items()}, tmp_path / "w.safetensors"
    )
    np.testing.assert_array_equal(compiled(weights=tmp_path / "w.safetensors")(X), net(X))


def test_weights_are_copied_when_compiling():
    weights = {key: value.copy() for key, value in WEIGHTS.items()}
    net = compiled(weights=weights)
    weights["c.bias"] += 1
    np.testing.assert_array_equal(net(X), net.reference(X))


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"c.weight": WEIGHTS["c.weight"]}, "missing 'c.bias'.*bias = false"),
        (WEIGHTS | {"c.bias": np.zeros(5)}, "'c.bias' is 5, but its layer needs 4"),
        (WEIGHTS | {"c.bias": 1.0}, "'c.bias' is a scalar"),
        (WEIGHTS | {"c.bias": ["a"] * 4}, "real numbers"),
        (WEIGHTS | {"c.weight": WEIGHTS["c.weight"].astype(float) * 1e40}, "too large for float32"),
        ("absent.safetensors", "absent.safetensors"),
        (__file__, "weights come from a .safetensors"),
        (7, "mapping or a file"),
    ],
)
def test_bad_weights_name_the_cause(weights, message):
    with pytest.raises(SpecError, match=message):
        compiled(weights=weights)


@pytest.mark.parametrize("name", ["w.npz", "w.safetensors"])
def test_a_truncated_checkpoint_is_refused(tmp_path, name):
    path = tmp_path / name
    np.savez(path, **WEIGHTS) if name.endswith("npz") else save_file(WEIGHTS, path)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(SpecError, match=name):
        compiled(weights=path)


def test_an_array_that_claims_terabytes_is_refused(tmp_path):
    header = {"descr": "<f4", "fortran_order": False, "shape": (2**24, 2**24)}
    np.savez(tmp_path / "w.npz", **{"c.bias": WEIGHTS["c.bias"]})
    with zipfile.ZipFile(tmp_path / "w.npz", "a") as archive, archive.open("c.weight.npy", "w") as entry:
        np.lib.format.write_array_header_1_0(entry, header)
    with pytest.raises(SpecError, match="cannot read the weights"):
        compiled(weights=tmp_path / "w.npz")


def test_loading_weights_never_unpickles(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    np.savez(tmp_path / "w.npz", **WEIGHTS | {"c.bias": np.array([Trap()] * 4)})
    with pytest.raises(SpecError, match="pickle"):
        compiled(weights=tmp_path / "w.npz")
    assert not (tmp_path / "ran").exists()


def test_two_results_cannot_share_an_out():
    spec = spec_of(
        (2, 4), layer("relu", name="a"), layer("exp", name="b"), outputs=["a", "b"], dtype="float32"
    )
    net, out = convgen.compile(spec, device="emulator"), np.zeros((2, 8), np.float32)
    with pytest.raises(convgen.SpecError, match="share memory"):
        net(np.zeros((2, 4)), out={"a": out[:, :4], "b": out[:, 3:7]})
    net(np.zeros((2, 4)), out={"a": out[:, :4], "b": out[:, 4:]})
    assert out.tolist() == [[0] * 4 + [1] * 4] * 2


def test_the_emulator_has_the_sms_of_the_card_that_a_net_is_planned_for(monkeypatch):
    grids, launch = [], EmulatedDevice.launch
    monkeypatch.setattr(EmulatedDevice, "launch", lambda *given: (grids.append(given[3]), launch(*given)))
    spec = spec_of((300, 16, 16, 16), conv(16, 1, bias=False, algorithm="wgmma"))
    net = convgen.compile(spec, {"0.weight": np.eye(16)[..., None, None]}, arch="sm_90", device="emulator")
    x = np.random.default_rng(0).standard_normal(spec["input"]).astype(np.float16)
    np.testing.assert_array_equal(net(x), x)
    assert grids == [132]
