"""What only the fast kernels ask of a launch: tensor maps, large shared memory and a cleared workspace."""

import numpy as np
import pytest

from benchmarks.families import EVERY_SAMPLE
from benchmarks.first_contact import on_seeded_data, unvetted
from convgen.net.net import Net
from convgen.program.records import TensorMap
from convgen.runtime.gpu.device import open_gpu
from tests.standin.harness import CHANNELS_LAST, assert_right, library, values, weights_of
from tests.standin.libraries import Stream, synchronize
from tests.standin.system import system
from tests.support import conv, spec_of

standin = pytest.mark.standin
HOPPER = spec_of((1, 64, 4, 5), conv(64, [2, 3], padding=[[0, 1], [2, 0]], algorithm="wgmma"))
SPLIT = spec_of((1, 256, 2, 2), conv(32, 3, padding=1, algorithm="implicit_gemm"))


def loaded(spec):
    net = unvetted(spec)
    return Net(net.compilation, net.device, weights_of(spec))


@standin(capabilities=(90,))
@pytest.mark.parametrize("layers", [1, 2])
def test_tensor_maps_follow_their_tensors(layers):
    lib, net = library("torch"), loaded({**HOPPER, "layers": HOPPER["layers"] * layers})
    assert all(launch.shared_bytes > 48 * 1024 for launch in net.program.launches)
    inputs = [values(seed, HOPPER["input"]) for seed in range(2)]
    arrays = [lib.array(x, CHANNELS_LAST) for x in inputs]
    for x, y in zip(inputs, [net(array) for array in arrays], strict=True):
        assert_right(net, x, y.get())
    assert system.calls["cuTensorMapEncodeIm2col"] and system.calls["cuTensorMapEncodeTiled"]


def bit_21(rows):
    gpu, (launch,) = (
        open_gpu(0),
        unvetted(spec_of((1, 64, 8), conv(64, 1, algorithm="wgmma"))).program.launches,
    )
    tiled = next(m for m in launch.arguments if isinstance(m, TensorMap) and m.strides == (128,))
    return gpu.encode(tiled, 1 << 20, (64, rows))[10] >> 5 & 1


@standin(capabilities=(90,), version=13010)
def test_an_old_driver_has_bit_21_cleared_below_128_kib():
    assert (bit_21(1023), bit_21(1024)) == (0, 1)


@standin
def test_split_sums_start_from_cleared_counters_in_a_graph_and_in_a_capture():
    lib, net, x = library("cupy"), loaded(SPLIT), values(shape=SPLIT["input"])
    assert net.program.zeroed_bytes(1)
    array = lib.array(x, CHANNELS_LAST)
    results = [net(array), net(array)]
    synchronize()
    with lib.capture() as replay:
        results.append(net(array))
    for _ in range(2):
        replay(Stream(handle=0))
    assert_right(net, x, results[0].get())
    assert all(np.array_equal(y.get(), results[0].get()) for y in results)


@standin(capabilities=(75,))
def test_a_window_larger_than_shared_memory_still_runs():
    report = unvetted(spec_of((1, 8, 130, 130), conv(8, 3, dilation=64, groups=8))).check()
    assert report, str(report)


@pytest.mark.slow
@standin(capabilities=(90,))
@pytest.mark.parametrize("name", [sample.name for sample in EVERY_SAMPLE if sample.arch in (None, "sm_90")])
def test_every_sample_through_the_driver(name):
    on_seeded_data(next(sample for sample in EVERY_SAMPLE if sample.name == name), "sm_90")
