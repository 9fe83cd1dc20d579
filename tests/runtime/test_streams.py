"""Streams, threads, graphs and captures. The stand-in runs work late, so a missing wait shows."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import convgen
from convgen.runtime.gpu import lanes
from convgen.runtime.gpu.driver import cuda
from tests.standin.harness import CHANNELS_LAST, ONE, SHAPE, THREE, assert_right, library, net_of, values
from tests.standin.libraries import Stream, synchronize
from tests.standin.system import system

pytestmark = pytest.mark.standin
both = pytest.mark.parametrize("name", ["torch", "cupy"])


@both
def test_the_current_stream_is_read_on_every_call(name):
    lib, net = library(name), net_of(THREE)
    for seed, stream in enumerate([Stream(), Stream(), Stream(handle=0), Stream(handle=2)]):
        with lib.on(stream):
            assert_right(net, values(seed), net(lib.array(values(seed), CHANNELS_LAST)).get())


@both
@pytest.mark.parametrize("order", [CHANNELS_LAST, None], ids=["in place", "converted"])
def test_a_chosen_stream_waits_for_the_producer_and_keeps_the_input(name, order):
    lib, net = library(name), net_of(THREE)
    for producer_runs_ahead in (False, True):
        with lib.on(Stream()):
            y = net(lib.array(values(), order), stream=(chosen := Stream()))
            if producer_runs_ahead:
                lib.array(values(1), order).get()  # would take the dropped input's memory
        with lib.on(chosen):
            assert_right(net, values(), y.get())


def test_kept_inputs_are_let_go_once_their_work_ends():
    lib, net, chosen = library("torch"), net_of(ONE), Stream()
    for _ in range(5):
        net(lib.array(values(), CHANNELS_LAST), stream=chosen)
        chosen.synchronize()
    assert sum(block.by_library for block in system.allocations.values()) <= 3


def test_every_way_to_name_a_stream():
    lib, net, side = library("torch"), net_of(ONE), Stream()
    names = [side.handle, cuda.CUstream(side.handle), SimpleNamespace(ptr=side.handle)]
    for stream, name in [*((side, name) for name in names), (Stream(handle=0), 0)]:
        with lib.on(Stream()):
            y = net(x := lib.array(values(), CHANNELS_LAST), stream=name)
        with lib.on(stream):
            assert_right(net, values(), y.get())
    for wrong, complaint in [
        ("side", "give a CUDA stream"),
        (-1, "give a"),
        (Stream(1), "belongs to cuda:1"),
    ]:
        with pytest.raises(convgen.SpecError, match=complaint):
            net(x, stream=wrong)


def test_streams_that_run_together_have_their_own_workspaces():
    lib, net, results = library("torch"), net_of(THREE), []
    for seed in range(3):
        with lib.on(Stream()):
            results.append(net(lib.array(values(seed), CHANNELS_LAST)))
    synchronize()
    first_results = [addresses[-1] for _, addresses in system.launched[:3]]
    assert len({system.holding(address, 1, 0) for address in first_results}) == 3, "the streams took turns"
    for seed, y in enumerate(results):
        assert_right(net, values(seed), y.get())


def test_streams_that_come_and_go_share_one_workspace():
    lib, net = library("torch"), net_of(THREE)
    allocations = system.calls["cuMemAlloc"]
    for _ in range(3):
        with lib.on(Stream()):
            net(lib.array(values(), CHANNELS_LAST)).get()
    assert system.calls["cuMemAlloc"] == allocations + 1


def test_a_workspace_grows_only_after_its_work_ends():
    lib, net = library("torch"), net_of(THREE)
    inputs = [values(batch, (batch, *SHAPE[1:])) for batch in (1, 1, 3, 3, 2, 2, 1, 1, 3)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lanes, "REPLAYS", 2)
        results = [net(lib.array(x, CHANNELS_LAST)) for x in inputs]
    for x, y in zip(inputs, results, strict=True):
        assert_right(net, x, y.get())


def test_a_network_is_one_graph_and_only_its_edges_are_updated():
    lib, net = library("torch"), net_of(THREE)
    x = lib.array(values(), CHANNELS_LAST)
    first = net(x)
    assert not system.calls["cuGraphCreate"], "a size gets its graph when it repeats"
    net(x, out=first)
    system.calls.clear()
    net(x, out=first)
    assert system.calls["cuGraphLaunch"] == 1 and not system.calls["cuGraphExecKernelNodeSetParams"]
    second = net(x)
    assert system.calls["cuGraphExecKernelNodeSetParams"] == 1
    assert not any(system.calls[name] for name in ("cuLaunchKernelEx", "cuGraphCreate", "cuMemAlloc"))
    assert_right(net, values(), first.get())
    assert_right(net, values(), second.get())


@both
@pytest.mark.parametrize("order", [CHANNELS_LAST, None], ids=["in place", "converted"])
def test_a_first_call_inside_a_capture_replays_on_new_input(name, order):
    lib, net, captured = library(name), net_of(THREE), Stream()
    x = lib.array(values(), order)
    synchronize()
    system.calls.clear()
    with lib.capture(captured) as replay:
        y = net(x)
    assert not system.ran and not any("Synchronize" in call for call in system.calls)
    assert system.calls["cuMemAlloc"] == (name == "cupy"), "PyTorch's graph owns its workspace"

    # The stream that was captured runs the net at the same time, and may share no memory with the graph.
    with lib.on(captured):
        other = net(lib.array(values(2), order))
    with lib.on(Stream()) as elsewhere:
        x.assign(values(1))
        replay(elsewhere)
    synchronize()
    assert_right(net, values(1), y.get())
    assert_right(net, values(2), other.get())


def test_two_captures_on_one_stream_can_be_replayed_together():
    lib, net, captured, graphs = library("cupy"), net_of(THREE), Stream(), []
    inputs = [lib.array(values(seed), CHANNELS_LAST) for seed in range(2)]
    synchronize()
    for x in inputs:
        with lib.capture(captured) as replay:
            graphs.append((replay, net(x)))
    for replay, _ in graphs:
        replay(Stream())
    synchronize()
    for seed, (_, y) in enumerate(graphs):
        assert_right(net, values(seed), y.get())


@both
def test_a_capturing_stream_can_be_chosen_from_outside(name):
    lib, net, captured = library(name), net_of(THREE), Stream(blocking=True)
    x = lib.array(values())
    synchronize()
    with lib.capture(captured) as replay, lib.on(Stream(handle=0)):
        y = net(x, stream=captured)
    x.assign(values(1))
    replay(Stream(handle=0))
    assert_right(net, values(1), y.get())


def test_other_work_does_not_spoil_a_capture():
    lib, net = library("torch"), net_of(THREE)
    x = lib.array(values(), CHANNELS_LAST)
    doomed = net_of(THREE)
    doomed(x)
    with lib.capture() as replay:
        y = net(x)
        del doomed
        with ThreadPoolExecutor(1) as pool:
            assert_right(net, values(1), pool.submit(lambda: net_of(THREE)(values(1))).result())
    replay(Stream(handle=0))
    assert_right(net, values(), y.get())


def test_threads_share_a_net_and_find_no_context_left_behind():
    lib, net = library("torch"), net_of(THREE)

    def work(seed):
        with lib.on(Stream(handle=(0, 2)[seed % 2])):
            y = net(lib.array(values(seed), CHANNELS_LAST)).get() if seed % 3 else net(values(seed))
        assert system.thread.contexts == []
        return y

    with ThreadPoolExecutor(4) as pool:
        for seed, y in enumerate(pool.map(work, range(8))):
            assert_right(net, values(seed), y)
