"""The two ops, their plain kernels, and what follows from a result that has no batch."""

import numpy as np
import pytest

import convgen
from convgen import oracle
from convgen.base import limits
from convgen.check import seeded_inputs
from convgen.errors import SpecError
from convgen.export.manifest import read_manifest
from convgen.frontends.spec.build import build_spec
from tests.export.exports import Export, assert_same_work, build
from tests.export.standin_runtime import INVALID_VALUE, link, needs_nvcc
from tests.kernels.gradients.support import gradient_spec, named, sizes_of
from tests.support import layer, spec_of, verify

PLAIN = {"algorithm": "wgrad_plain"}
LAYERS = {
    "1d": ([2, 6, 11], 4, 3, {"groups": 2, "padding": "causal", "dilation": 2, "dtype": "float32"}),
    "2d": (
        [3, 5, 7, 6],
        3,
        [3, 2],
        {"stride": 2, "padding": 1, "padding_mode": "reflect", "result": "float32"},
    ),
    "3d": ([2, 2, 4, 5, 3], 4, 2, {"padding": 1, "padding_mode": "circular", "layout": "channels_first"}),
}
SMALL = gradient_spec([2, 3, 6, 5], 4, 3, "float32", "channels_first", padding=1, **PLAIN)
BOTH = {
    **SMALL,
    "layers": [
        *SMALL["layers"],
        layer("conv_bias_grad", "dy", name="db"),
        layer("transpose", "dw", name="turned", dim0=1, dim1=3),
        layer("relu", "dy", name="each"),
    ],
    "outputs": ["dw", "db", "turned", "each"],
}


@pytest.mark.parametrize("name", LAYERS)
def test_the_plain_kernel_takes_any_layer(name):
    *shapes, keys = LAYERS[name]
    verify(gradient_spec(*shapes, **keys, **PLAIN), batch=5)


def test_named_sizes():
    spec = gradient_spec([2, 3, 9, 8], 4, 3, stride=2, padding=1, **PLAIN)
    verify(named(spec), "sm_90", sizes=[sizes_of(spec, 1, 1), sizes_of(spec, 12, 5)])


@pytest.mark.parametrize(
    ("shape", "layout"),
    [([9, 24, 16, 17], "channels_last"), ([9, 3, 40, 16], "channels_first"), ([70, 37], "channels_last")],
)
def test_the_bias(shape, layout):
    verify(spec_of(shape, layer("conv_bias_grad", dtype="float32"), layout=layout), batch=shape[0] + 1)


def test_chunks_carry_their_sums(monkeypatch):
    monkeypatch.setattr(limits, "LAUNCH_ELEMENTS", 400)
    net = convgen.compile(BOTH, device="emulator")
    inputs = seeded_inputs(net.spec.graph, 8)
    assert net.program.max_batch == 3
    results = net(**inputs)
    assert [each.shape for each in results.values()] == [(4, 3, 3, 3), (4,), (4, 3, 3, 3), (8, 4, 6, 5)]
    for name, actual in results.items():
        assert oracle.compare(actual, oracle.expect(net.spec.graph, name, inputs, {})).ok
    with pytest.raises(SpecError, match="one sample or more"):
        net(**{name: array[:0] for name, array in inputs.items()})


@pytest.mark.slow
def test_check_and_explain():
    net = convgen.compile(BOTH, device="emulator")
    assert net.check().ok
    assert net.explain()["multiply_adds"] == 2 * 4 * 6 * 5 * 3 * 9


def test_a_wide_result_reads_16_bits_as_they_are():
    (task,) = verify(gradient_spec([2, 3, 6], 4, 3, "bfloat16", result="float32", **PLAIN)).lowered.tasks
    assert (task.dtype, task.output.dtype) == ("bfloat16", "float32")


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"stride": 2}, "this window gives 2 x channels x 3 x 3"),
        ({"groups": 2}, "divides both 3 and 4"),
        ({"kernel_size": 9}, "more than the padded input"),
        ({"from": ["x"]}, "reads 2 layers"),
    ],
)
def test_bad_keys(change, complaint):
    with pytest.raises(SpecError, match=complaint):
        build_spec({**SMALL, "layers": [SMALL["layers"][0] | change]})


def test_only_a_fixed_batch_may_meet_the_sum():
    spec = {**gradient_spec([4, 3, 3], 4, 3, padding=1, **PLAIN), "outputs": ["1"]}
    spec["layers"].append(layer("add", "dw", "x"))
    with pytest.raises(SpecError, match="set fixed_batch = true"):
        build_spec(spec)
    verify({**spec, "fixed_batch": True})


def test_the_oracle_and_the_rival_agree_with_autograd():
    torch = pytest.importorskip("torch")
    from convgen.measure.rival.network import Folded, Rival, Variant

    keys = {"stride": (2, 1), "padding": 1, "dilation": 2, "groups": 2}
    for module in (
        torch.nn.Conv2d(4, 6, 3, padding_mode="replicate", **keys),
        torch.nn.Conv2d(4, 6, 3, **keys),
        torch.nn.ConvTranspose2d(4, 6, 3, output_padding=1, **keys),
    ):
        x = torch.randn(2, 4, 7, 6, dtype=torch.float64)
        y = module.double()(x)
        y.backward(dy := torch.randn_like(y))
        sources = ["dy", "x"] if module.transposed else ["x", "dy"]
        weight = layer("conv_weight_grad", *sources, kernel_size=3, padding_mode=module.padding_mode, **keys)
        spec = {"inputs": {"x": x.shape, "dy": dy.shape}, "outputs": ["0", "1"]}
        graph = build_spec({**spec, "layers": [weight, layer("conv_bias_grad", "dy")]}).graph
        ours = oracle.evaluate(graph, {"x": x.numpy(), "dy": dy.numpy()}, {})
        theirs = Rival(Folded(graph, {}, "cpu"), Variant(graph.layout, "separate"))({"x": x, "dy": dy})
        for name, parameter in zip("01", module.parameters(), strict=True):
            np.testing.assert_allclose(ours[name], parameter.grad, atol=1e-12)
            np.testing.assert_allclose(theirs[name], parameter.grad, atol=1e-4)


@needs_nvcc
@pytest.mark.slow
@pytest.mark.parametrize("sizes", [(), (6, 5, 6, 5)])
def test_c_launches_as_python_does(tmp_path, monkeypatch, sizes):
    monkeypatch.setattr(limits, "LAUNCH_ELEMENTS", 400)
    program, folder = build(tmp_path, "grads", named(BOTH) if sizes else BOTH, "sm_90")
    assert read_manifest(folder).program == program
    library = link(folder / "net.so", folder / "net.o")
    export = Export(program.typical, library, folder, sizes)
    for batch in (1, 8):
        assert_same_work(export, batch)
        assert export.bytes("output_0", batch) == 4 * 3 * 9 * 4
        assert export.bytes("workspace", batch) == program.typical.workspace_bytes(batch)
    assert export.run(0) == INVALID_VALUE
