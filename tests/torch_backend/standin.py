"""The real PyTorch with the stand-in driver. Other tests' worker has a stand-in for PyTorch too."""

import ctypes
import gc
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from convgen.measure import vetting
from convgen.measure.worker import Worker
from convgen.runtime.gpu.device import open_gpu
from convgen.runtime.gpu.executor import GpuExecutor
from convgen.torch_backend.training import calls, nets
from tests.measure.test_trials import SameProcess
from tests.standin import Card, driver, harness
from tests.standin.libraries import Stream
from tests.standin.system import GLOBAL, system


def on_standin(variables, function, card=None, **arguments):
    with Worker(variables) as worker:
        worker.call(600, harness.run, function, arguments, card or Card())


@contextmanager
def tensors_on_the_gpu():
    """CPU tensors pass for the GPU's: their memory is mirrored there for each launch, or each replay.

    It gives `made`, a count of the driver's calls that the launches made, and `capture`.
    """
    gpu, mirrors, made, stream = open_gpu(0), {}, Counter(), Stream()
    data_ptr, launch_in = torch.Tensor.data_ptr, GpuExecutor.launch_in

    def mirrored(tensor):
        storage = tensor.untyped_storage()
        if not (size := storage.nbytes()):
            return 0
        if (start := storage.data_ptr()) not in mirrors:
            host = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(start))
            mirrors[start] = gpu.allocate(size), host, storage
        return mirrors[start][0] + data_ptr(tensor) - start

    def run():
        """The stream's work has not started, since the stand-in runs it as late as it may."""
        for address, host, _ in mirrors.values():
            gpu.write(address, host)
        system.finish(*system.pending)
        for address, host, _ in mirrors.values():
            host[:] = gpu.read(address, host.size)

    def forget():
        while mirrors:
            gpu.free(mirrors.popitem()[1][0])

    def launch(*arguments):
        before = system.calls.copy()
        launch_in(*arguments)
        made.update(system.calls - before)
        if not stream.state.capture:
            run()
            forget()

    def capture(step):
        """Gives its results, and a function that replays it. PyTorch's own ops are no part of the graph."""
        driver.begin_capture(stream.state, GLOBAL)
        results, work = step(), driver.end_capture(stream.state)

        def replay():
            for each in work:
                system.enqueue(stream.state, each)
            run()

        return results, replay

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(vetting, "Worker", SameProcess)
        patch.setattr(calls, "_is_gpu", lambda device: True)
        patch.setattr(torch.Tensor, "data_ptr", mirrored, raising=False)
        patch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda ordinal: stream.handle, raising=False)
        patch.setattr(GpuExecutor, "launch_in", launch)
        yield SimpleNamespace(made=made, capture=capture)
    forget()
    calls.note_afresh()
    nets._nets.clear()
    gc.collect()
