"""What the tests share: short ways to write a spec, and to run it in the emulator against the oracle."""

from collections.abc import Callable
from dataclasses import dataclass

from convgen.check import check, seeded_inputs
from convgen.checkpoint import pack_weights, seeded_checkpoint
from convgen.compiler.lowering.choice import Choice, choose
from convgen.compiler.lowering.lower import Compilation, lower
from convgen.compiler.passes.pipeline import ALL_PASSES
from convgen.frontends.spec.build import build_spec
from convgen.nvrtc import Binary, compile_cuda
from convgen.program.target import target_named
from convgen.runtime.emulated import EmulatedDevice
from convgen.runtime.executor import Executor

DTYPES = ["float32", "tfloat32", "float16", "bfloat16"]


def spec_of(input, *layers, dtype="float16", layout="channels_last", **header):
    return {"input": list(input), "dtype": dtype, "layout": layout, "layers": list(layers), **header}


def conv(out_channels, kernel_size, op="conv", **keys):
    return {"op": op, "out_channels": out_channels, "kernel_size": kernel_size, **keys}


def layer(op, *sources, **keys):
    return {"op": op, **({"from": list(sources)} if sources else {}), **keys}


def in_a_concat(input, tested, **header):
    """A spec whose `tested` layer has its input, its output and a residual each inside a concat."""
    graph = build_spec(spec_of(input, tested)).graph
    (last,) = graph.outputs.values()
    layers = [
        layer("tanh", "x", name="source"),
        layer("concat", "x", "source", name="sources"),
        layer("tanh", "skip", name="residual"),
        {**tested, "from": ["source"], "name": "tested"},
        layer("add", "tested", "residual", name="sum", activation="leaky_relu"),
        layer("concat", "skip", "sum", "residual", name="results"),
    ]
    inputs = {"x": list(input), "skip": list(graph[last].shape)}
    spec = spec_of(input, *layers, inputs=inputs, outputs=["sources", "results"], **header)
    del spec["input"]
    return spec


def lowered(spec, arch="sm_80", schedule=None, passes=None, fusing="cheapest"):
    """`schedule` replaces the choice of whichever family offers schedules of its type."""

    def chooser(task):
        choice = choose(task)
        if type(choice.schedule) is type(schedule):
            return Choice(choice.family, schedule, "the test asks for it")
        return choice

    return lower(
        build_spec(spec), target_named(arch), chooser, passes or ALL_PASSES, "none" if passes else fusing
    )


@dataclass
class Verified:
    lowered: Compilation
    binary: Binary
    counters: list
    outputs: Callable  # runs it again

    @property
    def families(self):
        return [group.family for group in self.lowered.program.groups]


def verify(
    spec,
    arch="sm_80",
    *,
    schedule=None,
    batch=None,
    sm_count=4,
    inputs=None,
    weights=None,
    passes=None,
    sizes=None,
    fusing="cheapest",
):
    """Assert that every element of every group agrees with the oracle, with every emulator check on.

    `sizes` lists the values of the named sizes at which the net runs; by default, the typical ones.
    """
    result = lowered(spec, arch, schedule, passes, fusing)
    graph = result.spec.graph
    binary = compile_cuda(result.device_code, arch)
    weights = weights or seeded_checkpoint(graph.stored_weights, graph.dtype)
    device = EmulatedDevice(sm_count)
    executor = Executor(result.program, binary, pack_weights(result.program, weights), device)
    for values in sizes or [graph.sizes.typical]:
        sized = result.spec.at(values).graph
        arrays = inputs or seeded_inputs(sized, batch)
        report = check(sized, executor.at(values), weights, arrays)
        assert report.ok, f"{values or ''}{report}"
    return Verified(result, binary, device.counters, lambda: executor.run_host(arrays))
