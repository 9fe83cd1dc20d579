"""One set of kernels at many sizes, through the driver."""

from random import Random
from unittest.mock import patch

import numpy as np
import pytest

import convgen
from benchmarks.first_contact import unvetted
from convgen.base import limits
from convgen.ir.size import Size, maximum, minimum
from convgen.net.net import Net
from convgen.program.records import Divisor
from convgen.runtime.formulas import Formulas, tuple_of
from convgen.runtime.gpu import lanes
from tests.standin.harness import (
    CHANNELS_LAST,
    FORK,
    THREE,
    assert_right,
    library,
    net_of,
    values,
    weights_of,
)
from tests.standin.libraries import Stream, synchronize
from tests.standin.system import system
from tests.support import conv, spec_of

standin = pytest.mark.standin
SIZES = {"height": {"typical": 3, "max": 9}, "width": 5}
SHAPE = [2, 4, "height", "width"]
NAMED = THREE | {"input": SHAPE, "sizes": SIZES}


def picture(batch, height, width):
    return values(height, (batch, 4, height, width))


def last_allocation():
    return [block.size for block in system.allocations.values() if not block.by_library][-1]


def test_formulas_give_what_sizes_give():
    h, w = (Size.named(name, 1, 999, unit, typical=8) for name, unit in [("v0", 1), ("p1", 4)])
    sizes = [h * w - 3 * h, (h - 5) // 2, -h % 16, (h * w).tiles(7), minimum(h, w // 4), maximum(h, w) // h]
    formulas = Formulas()
    for name in ("v0", "p1"):
        formulas.define(name, formulas.parameter())
    function, random = formulas.function(tuple_of(map(formulas.of, sizes))), Random(0)
    for _ in range(200):
        given = {"v0": random.randint(1, 40), "p1": 4 * random.randint(1, 40)}
        assert function(*given.values()) == tuple(size(**given) for size in sizes)


@standin
def test_any_size_runs_on_any_stream_and_only_one_that_repeats_gets_a_graph():
    lib, net, streams = library("torch"), net_of(NAMED), [Stream(), Stream()]
    assert any(isinstance(a, Divisor) for launch in net.program.launches for a in launch.arguments)
    system.calls.clear()
    inputs = [picture(*size) for size in [(1, 1, 1), (2, 3, 5), (1, 2, 7), (3, 5, 2)]]
    results = []
    for turn, graphs in enumerate([0, 4, 4]):
        for index, x in enumerate(inputs[:: -1 if turn == 0 else 1]):
            with lib.on(streams[len(x) > 1]):
                results.append((x, net(lib.array(x, CHANNELS_LAST if index % 2 else None))))
        assert system.calls["cuGraphCreate"] == graphs
    synchronize()
    assert not system.calls["cuModuleLoadData"]
    for x, y in results[-4:]:
        assert_right(net, x, y.get())
        assert all(np.array_equal(other.get(), y.get()) for same, other in results if same is x)


@standin
@pytest.mark.parametrize("name", ["torch", "cupy"])
def test_a_capture_keeps_its_sizes_while_other_calls_change_theirs(name):
    lib, net, inputs = library(name), net_of(NAMED), [picture(1, 2, 3), picture(2, 4, 1)]
    arrays = [lib.array(x, CHANNELS_LAST) for x in inputs]
    synchronize()
    with lib.capture() as replay:
        results = [net(array) for array in arrays]
    assert_right(net, x := picture(1, 5, 5), net(x))
    replay(Stream(handle=0))
    for x, y in zip(inputs, results, strict=True):
        assert_right(net, x, y.get())


@standin
def test_the_chunks_follow_the_sizes():
    lib = library("torch")
    with patch.object(limits, "LAUNCH_ELEMENTS", 240):
        net = net_of(NAMED)
    for x, chunks in [(picture(5, 1, 2), 1), *[(picture(5, 4, 5), 2)] * 3]:
        assert -(-5 // net.program.at({"height": x.shape[2], "width": x.shape[3]}).max_batch) == chunks
        system.ran.clear()
        y = net(lib.array(x, CHANNELS_LAST))
        assert_right(net, x, y.get())
        assert len(system.ran) == 3 * chunks


@standin
def test_a_size_that_is_not_allowed_starts_nothing():
    lib = library("torch")
    net = net_of(FORK | {"inputs": {"x": SHAPE, "y": SHAPE}, "sizes": SIZES})
    for x, y, message in [
        ((1, 10, 2), (1, 10, 2), "height is 10, but it may be at most 9"),
        ((1, 2, 0), (1, 2, 0), "width is 0, but it must be at least 1"),
        ((1, 2, 3), (1, 2, 4), "width is 3 in the input 'x', but 4 in 'y'"),
    ]:
        with pytest.raises(convgen.SpecError, match=message):
            net(lib.array(picture(*x)), lib.array(picture(*y)))
    x = lib.array(picture(1, 2, 3))
    with pytest.raises(convgen.SpecError, match=r"give \(1, 4, 2, 3\)"):
        net(x, x, out={"b": lib.array(picture(1, 3, 5))})
    assert not system.calls["cuLaunchKernelEx"]


@standin(writes_nothing="direct")
def test_growing_sizes_seldom_allocate_and_many_in_turn_seldom_build_a_graph():
    lib, net = library("torch"), net_of(NAMED)
    system.calls.clear()
    inputs = [lib.array(picture(1, 4, 8 * n), CHANNELS_LAST) for n in range(1, 25)]
    with patch.object(lanes, "REPLAYS", 8):
        for x in inputs * 4:
            net(x)
    assert system.calls["cuMemAlloc"] <= 9 and system.calls["cuGraphCreate"] == 8
    assert last_allocation() <= 1.5 * net.workspace_bytes(1, height=4, width=192)


@standin(memory=2**20, writes_nothing="direct")
def test_a_workspace_that_just_fits_is_not_rounded_up():
    net = net_of(NAMED)
    executor, edge = net._executor(net.device), system.allocate(0, 16, by_library=True)
    for width in (46_000, 48_000):
        executor.launch(1, extents := executor.extents.at(1, 1, width), [edge, edge])
        assert last_allocation() == extents.workspace_bytes


@standin
def test_check_and_the_measurements_take_named_sizes():
    from convgen.measure import bench
    from convgen.measure.ceilings import Ceilings

    net = net_of(NAMED | {"layers": NAMED["layers"][:2]})
    assert len((report := net.check()).sizes) == 3 and report.ok, str(report)
    with patch("convgen.runtime.gpu.timing.ROUNDS", 1):
        row = bench.measure(bench.prepare(net), Ceilings(), lambda function, *given: function(*given))
    assert row.convgen_us > 0 and row.floor_us > 0 and len(row.kernels) == 2


@standin(capabilities=(90,))
def test_tensor_maps_follow_the_sizes():
    # With a stride, the upper corner depends on the size.
    layers = [conv(64, 3, stride=2, padding=1, algorithm="wgmma"), conv(64, 1, algorithm="wgmma")]
    spec = spec_of([1, 64, "height", "width"], *layers, sizes=SIZES)
    lib, net = library("torch"), Net(unvetted(spec).compilation, "cuda:0", weights_of(spec))
    inputs = [values(0, (1, 64, *size)) for size in [(3, 4), (4, 1)]]
    results = [net(lib.array(x, CHANNELS_LAST)) for x in inputs * 3]
    for index, x in enumerate(inputs):
        first, *later = (y.get() for y in results[index::2])
        assert_right(net, x, first)
        assert all(np.array_equal(y, first) for y in later)
    assert system.calls["cuTensorMapEncodeIm2col"] and system.calls["cuGraphExecKernelNodeSetParams"]
