"""Tensors and grids too large to run whole. Chosen blocks run, in memory backed only where touched."""

import numpy as np
import pytest

from benchmarks import layers
from benchmarks.families import SAMPLES
from convgen import SpecError, oracle
from convgen.check import seeded_inputs
from convgen.checkpoint import pack_weights, seeded_checkpoint
from convgen.frontends.spec.build import build_spec
from convgen.nvrtc import compile_cuda
from convgen.program.records import Role
from convgen.runtime.emulated import EmulatedDevice
from convgen.runtime.executor import Chunk, Executor
from tests.support import conv, lowered, spec_of


@pytest.mark.parametrize("algorithm", ["direct", "implicit_gemm"])
def test_the_last_sample_of_a_tensor_past_2_to_the_31_elements(algorithm):
    shape = (2**15 + 3, 64, 32, 32)
    result = lowered(spec_of(shape, conv(64, 1, bias=False, algorithm=algorithm)))
    program, (launch,) = result.program, result.program.launches
    assert np.prod(shape) > 2**31 and launch.grid(batch=program.max_batch, sm_count=1) > 65_535

    device = EmulatedDevice(sample=lambda blocks: [blocks - 1])
    weights = pack_weights(program, {"0.weight": 2 * np.eye(64).reshape(64, 64, 1, 1)})
    executor = Executor(program, compile_cuda(result.device_code, "sm_80"), weights, device)
    sample = np.random.default_rng(0).integers(-99, 99, (1024, 64)).astype(np.float16)
    source, target = (region.start.buffer for region in (*program.inputs.values(), *program.outputs.values()))
    edges = {name: device.allocate(shape[0] * sample.nbytes) for name in (source, target)}
    last_samples = (program.max_batch - 1, 2 * program.max_batch - 1, shape[0] - 1)
    for index in last_samples:
        device.write(edges[source] + index * sample.nbytes, sample.reshape(-1).view(np.uint8))

    for chunk in executor.chunks(edges, {}, shape[0]):
        executor.run_chunk(chunk)

    for index in last_samples:
        last_pixel = device.read(edges[target] + (index + 1) * sample.nbytes - 128, 128).view(np.float16)
        np.testing.assert_array_equal(last_pixel, 2 * sample[-1])


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_90"])
def test_every_plan_of_the_suite_keeps_within_the_launch_limits(arch):
    shared_limit = {"sm_75": 64, "sm_80": 99, "sm_90": 227}[arch] * 1024
    for row in layers.rows():
        program = lowered(layers.spec_of(row), arch).program
        assert "direct" not in [group.family for group in program.groups] or arch == "sm_75", row["name"]
        for launch in program.launches:
            assert 0 < launch.grid(batch=program.max_batch, sm_count=200) < 2**31
            assert launch.threads <= 1024 and launch.shared_bytes <= shared_limit


def at_the_index_limit():
    """Each one-kernel sample at its largest batch, also in the dtypes whose byte offsets pass 2^31."""
    for sample in SAMPLES:
        for dtype in dict.fromkeys([sample.dtype, "tfloat32", "float32"]):
            yield pytest.param(
                sample.spec | {"dtype": dtype}, sample.arch or "sm_80", id=f"{sample.name}-{dtype}"
            )


@pytest.mark.slow
@pytest.mark.parametrize(("spec", "arch"), list(at_the_index_limit()))
def test_the_last_blocks_of_the_largest_launch(spec, arch):
    try:
        result = lowered(spec, arch)
    except SpecError as error:
        pytest.skip(str(error))
    program, graph = result.program, build_spec(spec).graph
    if len(list(program.launches)) > 1 or len(program.outputs) > 1:
        pytest.skip("a later kernel would read what the skipped blocks did not write")
    weights, inputs = seeded_checkpoint(graph.stored_weights, graph.dtype), seeded_inputs(graph, 1)
    device = EmulatedDevice(2**30, sample=lambda blocks: range(max(blocks - 32, 0), blocks))
    executor = Executor(
        program, compile_cuda(result.device_code, arch), pack_weights(program, weights), device
    )
    batch = program.max_batch
    buffers = [buffer for buffer in program.buffers.values() if buffer.role is not Role.WEIGHTS]
    addresses = {buffer.name: device.allocate(buffer.size(batch=batch)) for buffer in buffers}
    last = Chunk(
        1, {buffer.name: addresses[buffer.name] + buffer.size(batch=batch - 1) for buffer in buffers}
    )
    source, x = program.inputs["input"].start.buffer, graph.dtype.store(inputs["input"])
    device.zero(addresses[source], program.buffers[source].size(batch=batch))
    device.write(last.addresses[source], x.transpose(graph.layout.order(x.ndim)).ravel().view(np.uint8))

    executor.run_chunk(*executor.chunks(addresses, {}, batch))

    ((name, region),) = program.outputs.items()
    actual = executor.read(region, last)
    expected = oracle.expect(graph, name, {"input": x}, weights, program.groups[0].rewrites_weights)
    written = actual.view(f"i{actual.itemsize}") != -1
    assert written.any()
    assert (np.abs(actual.astype(float) - expected.value) <= expected.bound)[written].all()
