"""Choosing a GPU, fitting a binary to it, and what happens when it fails."""

import pickle
import subprocess
import sys
from dataclasses import replace

import pytest

import convgen
from convgen import api, nvrtc
from convgen.compiler.driver import lower_model
from convgen.export.folder import write_folder
from convgen.program.target import target_named
from convgen.runtime.gpu.device import open_gpu
from tests.standin import driver, kernels
from tests.standin.harness import (
    CHANNELS_LAST,
    ONE,
    THREE,
    assert_right,
    library,
    net_of,
    values,
    weights_of,
)
from tests.standin.system import system

standin = pytest.mark.standin


def loaded_modules():
    return [thing for thing in driver.leaks() if isinstance(thing, kernels.Module)]


def test_importing_convgen_loads_no_array_library():
    script = "import sys, convgen; assert not {'torch', 'cupy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


@standin(capabilities=())
def test_with_no_gpu_auto_is_the_emulator_and_cuda_is_an_error():
    assert net_of(ONE).device == "emulator"
    with pytest.raises(convgen.DeviceError, match=r"sees no GPU.*emulator"):
        net_of(ONE, device="cuda")


@standin
def test_wrong_device_names_are_refused():
    with pytest.raises(convgen.DeviceError, match="no cuda:2; the driver sees 2 GPUs"):
        net_of(ONE, device="cuda:2")
    with pytest.raises(convgen.SpecError, match="unknown device 'gpu'"):
        net_of(ONE, device="gpu")


@standin(capabilities=(80, 89))
@pytest.mark.parametrize("name", ["torch", "cupy"])
def test_a_net_runs_on_the_gpu_that_holds_its_input(name):
    lib, net = library(name), net_of(THREE)
    with open_gpu(0).current():
        y = net(lib.array(values(), ordinal=1))
        assert system.thread.contexts == [0]
    assert y.memory.ordinal == 1
    assert_right(net, values(), y.get())
    assert [(m.ordinal, ".target sm_89" in m.ptx) for m in loaded_modules()] == [(0, False), (1, True)]


@standin
def test_plain_cuda_is_the_current_gpu_and_the_other_is_left_alone():
    with open_gpu(1).current():
        net = net_of(ONE, device="cuda")
    assert_right(net, values(), net(values()))
    assert (net.device, system.retained) == ("cuda:1", {1})


@standin
def test_a_net_pickles_and_leaves_its_memory_behind():
    lib, net = library("torch"), net_of(THREE)
    net(lib.array(values()))
    copy = pickle.loads(pickle.dumps(net))
    del net
    assert not driver.leaks()
    assert_right(copy, values(), copy(lib.array(values())).get())


@standin(capabilities=(75, 86, 88, 90, 103, 121))
def test_each_gpu_gets_plans_that_fit_and_a_cubin_of_its_own():
    nets = [convgen.compile(ONE, device=f"cuda:{ordinal}") for ordinal in range(6)]
    assert [net.program.arch for net in nets] == ["sm_75", "sm_86", "sm_86", "sm_90", "sm_100", "sm_120"]
    assert [net.binary.arch for net in nets] == ["sm_75", "sm_86", "sm_88", "sm_90", "sm_103", "sm_121"]
    assert all(net.check() for net in nets)


@standin(capabilities=(70,))
def test_a_gpu_that_is_too_old_is_named():
    with pytest.raises(convgen.DeviceError, match="is sm_70, and convgen needs sm_75"):
        net_of(ONE)


@standin(capabilities=(100,), version=13090)
def test_a_gpu_newer_than_nvrtc_gets_ptx():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nvrtc, "capabilities", lambda: [75, 80, 90])
        net = net_of(ONE, arch="sm_80")
    assert [(m.from_cubin, ".target sm_80" in m.ptx) for m in loaded_modules()] == [(False, True)]
    assert_right(net, values(), net(values()))


@standin(capabilities=(80, 130))
def test_a_minor_version_gap_matters_only_for_ptx():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nvrtc, "version", lambda: (13, 9))
        assert net_of(ONE).check()
        with pytest.raises(
            convgen.DeviceError, match=r"does not know this GPU; install a driver for CUDA 13.9"
        ):
            net_of(ONE, device="cuda:1")


@standin(version=12080)
def test_a_driver_older_than_nvrtc_names_both_versions():
    with pytest.raises(convgen.DeviceError, match=r"up to 12.8, but NVRTC is 13.\d+; install a driver"):
        net_of(ONE)


@standin(capabilities=(90, 80))
def test_a_folder_is_compiled_again_for_another_gpu_or_the_error_says_how(tmp_path):
    def folder(arch):
        made = lower_model(api.read_model(THREE), None, target_named(arch))
        return write_folder(tmp_path / arch, made.spec.tables, made.program, made.source, None)

    net = api.load(folder("sm_80"), weights_of(THREE))
    assert (net.program.arch, net.binary.arch) == ("sm_80", "sm_90")
    assert_right(net, values(), net(values()))
    with pytest.raises(convgen.DeviceError, match=r"instructions.*`convgen build SOURCE --arch sm_80`"):
        api.load(folder("sm_90"), device="cuda:1")


@standin(capabilities=(75,))
def test_plans_that_need_more_shared_memory_are_refused():
    made = lower_model(api.read_model(ONE), None, target_named("sm_80"))
    (group,) = made.program.groups
    greedy = replace(group, launches=(replace(group.launches[0], shared_bytes=96 * 1024),))
    with pytest.raises(convgen.DeviceError, match=r"98,304 bytes of shared memory.*--arch sm_75"):
        convgen.Net(replace(made, program=replace(made.program, groups=(greedy,))), "cuda:0", None)


@standin(capabilities=(90,))
def test_hopper_launches_overlap_in_a_graph_and_in_a_capture():
    lib, net = library("torch"), net_of(THREE)
    x = lib.array(values(), CHANNELS_LAST)
    assert_right(net, values(), net(x).get())
    assert system.calls["overlapping launches"] == 2
    with lib.capture():
        net(x)
    assert system.calls["overlapping launches"] == 4


@standin
@pytest.mark.parametrize("name", ["torch", "cupy"])
def test_running_out_of_memory_is_an_error_that_leaks_nothing(name):
    """Memory grows a little at a time, so that each allocation in turn is the one that fails."""
    lib, failures = library(name), 0
    for memory in range(0, 4000, 100):
        x = None
        lib.pools.clear()
        system.allocations.clear()
        system.card = replace(system.card, memory=1 << 20)
        x = lib.array(values())
        system.card = replace(system.card, memory=memory)
        try:
            y = net_of(THREE)(x if name == "torch" else values())
            break
        except convgen.DeviceError as error:
            assert "out of memory" in str(error)
            failures += 1
        assert not driver.leaks()
        system.finish(*system.pending)
    assert failures > 10
    system.card = replace(system.card, memory=1 << 20)
    assert_right(net_of(THREE), values(), y.get() if name == "torch" else y)


@standin
def test_a_net_works_again_after_running_out_of_memory():
    lib, net, roomy = library("cupy"), net_of(THREE), system.card
    x, out = (lib.array(values(), CHANNELS_LAST) for _ in range(2))
    system.card = replace(roomy, memory=0)
    for arguments in ({}, {"out": out}):
        with pytest.raises(convgen.DeviceError, match="out of memory"):
            net(x, **arguments)
    system.card = roomy
    assert_right(net, values(), net(x).get())


@standin(faults="direct")
def test_a_fault_on_the_gpu_is_a_kernel_fault():
    with pytest.raises(convgen.KernelFault, match="CUDA_ERROR_ILLEGAL_ADDRESS"):
        net_of(ONE)(values())


@standin(writes_nothing="direct")
def test_check_sees_an_output_that_was_not_written():
    assert not net_of(ONE).check()
