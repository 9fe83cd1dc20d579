"""PyTorch's side of the race does the same work as ours. Here it runs on the CPU."""

import ctypes
import sys
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import MagicMock, create_autospec

import numpy as np
import pytest

from benchmarks.families import SAMPLES
from benchmarks.first_contact import shrunk
from benchmarks.layers import rows
from convgen import oracle
from convgen.api import read_model
from convgen.check import seeded_inputs
from convgen.checkpoint import seeded_checkpoint
from convgen.compiler.driver import spec_of as spec_of_model
from convgen.frontends.spec.build import build_spec
from convgen.ir.shapes import Layout
from convgen.measure import bench
from convgen.runtime.gpu.timing import Contender
from tests.support import conv, layer, spec_of

torch = pytest.importorskip("torch")
from convgen.measure import cudnn  # noqa: E402
from convgen.measure.rival import Folded, NoRival, Rival, Variant  # noqa: E402
from convgen.measure.rival.steps import torch_type  # noqa: E402
from convgen.measure.rival.tensorrt import Plan  # noqa: E402


@pytest.fixture(autouse=True)
def fused_calls(monkeypatch):
    """cuDNN's fused calls, on the CPU, with their arguments bound by PyTorch's own schemas."""
    calls = []
    for name in ("cudnn_convolution_relu", "cudnn_convolution_add_relu"):
        names = [argument.name for argument in getattr(torch.ops.aten, name).default._schema.arguments]

        def fused(*arguments, names=names):
            a = dict(zip(names, arguments, strict=True))
            calls.append(a)
            convolve = getattr(torch, f"conv{a['self'].dim() - 2}d")
            y = convolve(
                a["self"], a["weight"], a["bias"], a["stride"], a["padding"], a["dilation"], a["groups"]
            )
            return torch.relu(y + a.get("alpha", 0) * a.get("z", 0))

        monkeypatch.setattr(torch, name, fused)
    return calls


def graph_of(source, input=None):
    return spec_of_model(read_model(source, input), "float32").graph


def as_input(rival, node, x):
    return rival.in_layout(torch.from_numpy(x), torch_type(node.dtype))


def assert_agrees(graph, calls):
    weights, inputs = seeded_checkpoint(graph.stored_weights, graph.dtype), seeded_inputs(graph)
    expected, folded = oracle.evaluate(graph, inputs, weights), Folded(graph, weights, "cpu")
    for variant in (Variant(layout, each) for layout in Layout for each in calls):
        rival = Rival(folded, variant)
        tensors = {name: as_input(rival, graph[name], x) for name, x in inputs.items()}
        for _ in range(2):  # a step in place must not touch an input
            for name, y in rival(tensors).items():
                np.testing.assert_allclose(
                    y.numpy(), expected[name], rtol=1e-3, atol=1e-5, err_msg=str(variant)
                )


def test_every_row_of_the_suite():
    for row in rows():
        assert_agrees(graph_of(shrunk(row, "float32")), ["separate", "fused"][: 1 + (row["op"] == "conv")])


def test_resnet(fused_calls):
    assert_agrees(graph_of("specs/resnet18.toml", [1, 3, 32, 32]), ["fused"])
    assert any("z" in call for call in fused_calls)


def test_other_layers():
    spec = spec_of(
        (2, 4, 9),
        layer("silu", name="a"),
        conv(4, 2, padding="same", padding_mode="reflect", activation="relu6", name="b"),
        conv(4, 3, padding="causal"),
        layer("mul", "2", "a"),
        layer("concat", "3", "b"),
        layer("avg_pool", kernel_size=2, ceil_mode=True),
    )
    assert_agrees(graph_of(spec), ["separate"])
    with pytest.raises(NoRival, match="more than one convolution"):
        assert_agrees(graph_of(spec), ["bare"])


# The others differ only in their kernels, or quantize, where a tie may go either way.
PLAIN = [s for s in SAMPLES if "algorithm" not in s.layers[0] and s.layers[0]["op"] != "quantize"]


@pytest.mark.parametrize("sample", PLAIN, ids=lambda sample: sample.name)
def test_every_sample(sample):
    assert_agrees(graph_of(sample.spec), ["separate"])


def test_each_variant_is_warmed_then_captured_on_rotating_buffers(monkeypatch):
    """torch.cuda is mocked with its own signatures. The layers are real."""
    for name in ("ExternalStream", "device", "stream", "graph", "graph_pool_handle", "empty_cache"):
        monkeypatch.setattr(
            torch.cuda, name, create_autospec(getattr(torch.cuda, name), return_value=nullcontext())
        )
    monkeypatch.setattr(torch.cuda, "CUDAGraph", create_autospec(torch.cuda.CUDAGraph))
    for backend, flag in ((torch.backends.cudnn, "benchmark"), (torch.backends.cudnn, "allow_tf32")):
        monkeypatch.setattr(backend, flag, getattr(backend, flag))

    def race(gpu, contenders):
        assert torch.backends.cudnn.benchmark and not torch.backends.cudnn.allow_tf32
        return {name: contender.enqueue() or contender.runs for name, contender in contenders.items()}

    monkeypatch.setattr(cudnn, "race", race)
    gpu = SimpleNamespace(name="cpu", ordinal=0, stream=64)
    graph = graph_of(spec_of((1, 4, 5, 5), conv(4, 3, op="conv_transpose", activation="relu")))
    times, refused = cudnn.race_pytorch(gpu, {"convgen": Contender(lambda: None, 3)}, graph, bench.EAGER)
    assert times == {"convgen": 3} | {
        f"{layout} {calls}": 3 for layout in Layout for calls in ("separate", "bare")
    }
    assert list(refused) == [f"{layout} fused" for layout in Layout]
    assert torch.cuda.graph.call_count == torch.cuda.CUDAGraph.return_value.replay.call_count == 4


def test_an_expression_overwrites_nothing_that_it_still_reads():
    expr = "relu(x) * x + where((x > 0) & ~(a > 1), 1 - x, minimum(sin(a), 0.5)) / (2 + silu(x) ** 2)"
    layers = [
        conv(4, 1, name="c"),
        {"op": "elementwise", "from": {"x": "c", "a": "input"}, "expr": expr, "name": "e"},
        conv(4, 1, activation={"expr": "2 * (x * sigmoid(x) - x)"}),
    ]
    assert_agrees(graph_of(spec_of((2, 4, 3, 3), *layers)), ["separate"])


MIXED = spec_of(
    (2, 3, 8, 8),
    layer("elementwise", expr="x / 255 - 0.5"),
    conv(8, 3, padding=1, dtype="float16"),
    layer("group_norm", num_groups=2, activation="silu"),
    layer("upsample", scale_factor=2),
    conv(4, 1, activation="sigmoid"),
    layer("elementwise", expr="x * 300 - 20", dtype="uint8"),
    dtype="float32",
    input_dtype="uint8",
)


def rival_and_inputs(graph, layout=Layout.CHANNELS_FIRST):
    weights = seeded_checkpoint(graph.stored_weights, graph.dtype)
    rival = Rival(Folded(graph, weights, "cpu"), Variant(layout, "separate"))
    return rival, rival.random_inputs(), weights


def test_each_layer_keeps_its_own_type(monkeypatch):
    types, convolve = [], torch.nn.functional.conv2d
    monkeypatch.setattr(
        torch.nn.functional, "conv2d", lambda x, *rest: types.append(x.dtype) or convolve(x, *rest)
    )
    rival, inputs, weights = rival_and_inputs(graph := build_spec(MIXED).graph)
    (actual,), (expected,) = (
        rival(inputs).values(),
        oracle.evaluate(graph, {"input": inputs["input"].numpy()}, weights).values(),
    )
    assert (inputs["input"].dtype, *types, actual.dtype) == (
        torch.uint8,
        torch.float16,
        torch.float32,
        torch.uint8,
    )
    assert np.abs(actual.numpy().astype(int) - expected).max() <= 1 < expected.std()


@pytest.mark.slow
def test_torch_compile_sees_one_whole_graph_for_all_copies():
    graphs = []

    def backend(graph, _):
        return graphs.append(graph) or graph

    for _ in range(2):
        rival, inputs, _ = rival_and_inputs(build_spec(MIXED).graph)
        compiled = torch.compile(rival, dynamic=False, fullgraph=True, backend=backend)
        assert all(map(torch.equal, compiled(inputs).values(), rival(inputs).values()))
    assert len(graphs) == 1


def test_tensorrt_is_given_the_same_net_and_the_callers_memory(monkeypatch):
    """ONNX Runtime plays its part."""
    onnxruntime, trt, addresses = pytest.importorskip("onnxruntime"), MagicMock(), {}
    rival, inputs, _ = rival_and_inputs(graph_of("specs/resnet18.toml", [1, 3, 32, 32]))

    def execute(stream):
        session = onnxruntime.InferenceSession(trt.OnnxParser().parse.call_args.args[0])
        (y,) = session.run(["output0"], {"input0": inputs["input"].numpy()})
        return ctypes.memmove(addresses["output0"], y.ctypes.data, y.nbytes)

    context = trt.Runtime().deserialize_cuda_engine().create_execution_context()
    context.set_tensor_address, context.execute_async_v3 = addresses.__setitem__, execute
    monkeypatch.setitem(sys.modules, "tensorrt", trt)
    monkeypatch.setattr(torch.cuda, "current_stream", MagicMock())
    torch.testing.assert_close(Plan(rival).engine()(inputs), rival(inputs), rtol=1e-3, atol=1e-5)
    assert addresses["input0"] == inputs["input"].data_ptr()
