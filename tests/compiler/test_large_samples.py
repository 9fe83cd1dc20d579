"""One sample past 2^32 elements. The last blocks run, and their cells are those of a short picture's end."""

import numpy as np
import pytest

from convgen import SpecError, oracle
from convgen.base import limits
from convgen.check import seeded_inputs
from convgen.checkpoint import pack_weights, seeded_checkpoint
from convgen.frontends.spec.build import build_spec
from convgen.nvrtc import compile_cuda
from convgen.program.records import Role
from convgen.runtime.emulated import EmulatedDevice
from convgen.runtime.executor import Executor
from tests.support import conv, layer, lowered, spec_of, verify

WIDTH, TAIL = 64, 32


def case(family, channels, *layers, arch="sm_80", quick=False, **header):
    name = f"{family}-{arch}-{header.get('layout', 'channels_last')}"
    marks = () if quick else pytest.mark.slow
    return pytest.param(family, channels, layers, arch, header, id=name, marks=marks)


def padded(channels, family, **keys):
    return conv(channels, 3, padding=1, algorithm=family, **keys)


def tail_of(region, rows):
    """For each channel that lies apart, the offset in bytes of its last rows."""
    _, channels, height, _ = region.shape
    planes = range(1 if region.strides[1] == 1 else channels)
    return [(plane * region.strides[1] + (height - rows) * region.strides[2]) * 2 for plane in planes]


@pytest.mark.parametrize(
    ("family", "channels", "layers", "arch", "header"),
    [
        case("implicit_gemm", 32, padded(32, "implicit_gemm"), quick=True),
        case("implicit_gemm", 32, conv(32, 1, algorithm="implicit_gemm")),
        case("wgmma", 64, padded(64, "wgmma"), arch="sm_90"),
        case("narrow", 32, padded(32, "narrow")),
        case("narrow", 128, padded(128, "narrow"), arch="sm_90"),
        case("depthwise", 32, padded(32, "depthwise", groups=32)),
        case("direct", 32, padded(32, "direct")),
        case("direct", 32, padded(32, "direct"), layout="channels_first"),
        case("stem", 3, padded(64, "stem")),
        case("elementwise", 32, layer("silu"), quick=True),
        case("elementwise", 33, layer("silu"), layout="channels_first"),
        case("pool", 32, layer("max_pool", kernel_size=3, stride=1, padding=1)),
        case("upsample", 32, layer("upsample", scale_factor=2, mode="linear")),
        case("upsample", 32, layer("upsample", scale_factor=2), layout="channels_first"),
        case("reduce", 32, layer("softmax", axis=1)),
    ],
)
def test_the_end_of_a_large_sample(family, channels, layers, arch, header):
    height = 2**32 // (max(channels, 32) * WIDTH) + TAIL
    result = lowered(spec_of((1, channels, height, WIDTH), *layers, **header), arch)
    short = build_spec(spec_of((1, channels, TAIL, WIDTH), *layers, **header)).graph
    program, weights = result.program, seeded_checkpoint(short.stored_weights, short.dtype)
    assert [group.family for group in program.groups] == [family]

    device = EmulatedDevice(2**30, sample=lambda blocks: [blocks - 1])
    binary = compile_cuda(result.device_code, arch)
    executor = Executor(program, binary, pack_weights(program, weights), device)
    buffers = [buffer for buffer in program.buffers.values() if buffer.role is not Role.WEIGHTS]
    addresses = {buffer.name: device.allocate(buffer.size(batch=1)) for buffer in buffers}
    source, ((name, target),) = program.inputs["input"], program.outputs.items()
    x = short.dtype.store(seeded_inputs(short, 1)["input"])
    order = short.layout.order(4)
    planes = tail_of(source, TAIL)
    for offset, cells in zip(planes, x.transpose(order).reshape(len(planes), -1), strict=True):
        above = 2**13 * cells.nbytes // TAIL  # a tall tile starts long before them
        device.zero(addresses[source.start.buffer] + offset - above, above)
        device.write(addresses[source.start.buffer] + offset, cells.view(np.uint8))

    executor.run_chunk(*executor.chunks(addresses, {}, 1))

    expected = oracle.expect(short, name, {"input": x}, weights, program.groups[0].rewrites_weights)
    value, bound = expected.value.transpose(order), expected.bound.transpose(order)
    planes = tail_of(target, expected.value.shape[2])
    read = [device.read(addresses[target.start.buffer] + at, 2 * value.size // len(planes)) for at in planes]
    actual = np.concatenate(read).view(np.float16).reshape(value.shape)
    written = actual.view(np.int16) != -1
    assert written.flat[-1]
    assert (np.abs(actual.astype(float) - value) <= bound)[written].all()


@pytest.mark.parametrize("arch", ["sm_80", pytest.param("sm_90", marks=pytest.mark.slow)])
def test_a_decoder_whose_every_tensor_counts_as_large(arch, monkeypatch):
    monkeypatch.setattr(limits, "LAUNCH_ELEMENTS", 1500)
    layers = (
        layer("group_norm", num_groups=2, activation="silu"),
        layer("upsample", scale_factor=2, mode="nearest"),
        conv(16, 3, padding=1),
    )
    spec = spec_of((2, 16, 3, 6, 6), *layers, layout="channels_first")
    assert "constexpr i64" in lowered(spec, arch).source
    verify(spec, arch)


def test_a_line_too_long_for_the_stems_coordinates_goes_to_another_family():
    (group,) = lowered(spec_of((1, 4, 2**30 - 8), conv(16, 3, stride=2))).program.groups
    assert group.family != "stem"


def test_padding_that_takes_offsets_past_an_int_makes_a_sample_large():
    """Five bytes of a pixel are padded to sixteen."""
    quantized = layer("quantize", dtype="int8"), layer("dequantize")
    result = lowered(spec_of((1, 5, 2**14, 2**13 + 8), *quantized, conv(5, 3, weight_dtype="int8")))
    spanning = [tensor for task in result.tasks for tensor in task.tensors if tensor.strides[0] >= 2**31]
    assert spanning and all(tensor.is_large for tensor in spanning)


def test_a_small_net_keeps_its_32_bits():
    assert "i64" not in lowered(spec_of((8, 64, 2**12, 2**12), conv(64, 3, padding=1))).device_code


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (spec_of((1, 64, 2**13, 2**13), layer("cumsum", axis=1)), r"scan: it takes at most 2\^30"),
        (spec_of((1, 64, "h", 2**13), layer("relu"), sizes={"h": 2**13}), "net with named sizes"),
        (spec_of((1, 2**7, 2**15, 2**15), layer("relu")), "68,719,476,736 elements in one sample"),
    ],
)
def test_what_cannot_be_large_is_refused(spec, message):
    with pytest.raises(SpecError, match=message):
        lowered(spec)
