"""The real PyTorch with the stand-in driver. Other tests' worker has a stand-in for PyTorch too."""

import ctypes
import gc
from collections import Counter
from contextlib import contextmanager

import numpy as np
import pytest
import torch

from convgen.measure import vetting
from convgen.measure.worker import Worker
from convgen.runtime.gpu.device import open_gpu
from convgen.runtime.gpu.executor import GpuExecutor
from convgen.torch_backend.training import calls, nets
from tests.measure.test_trials import SameProcess
from tests.standin import Card, harness
from tests.standin.system import system


def on_standin(variables, function, card=None, **arguments):
    with Worker(variables) as worker:
        worker.call(600, harness.run, function, arguments, card or Card())


@contextmanager
def tensors_on_the_gpu():
    """CPU tensors pass for the GPU's: their memory is mirrored there for each launch.

    It gives a count of the driver's calls that the launches made.
    """
    gpu, mirrors, made = open_gpu(0), [], Counter()
    data_ptr, launch_in = torch.Tensor.data_ptr, GpuExecutor.launch_in

    def mirrored(tensor):
        storage = tensor.untyped_storage()
        if not (size := storage.nbytes()):
            return 0
        host = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(storage.data_ptr()))
        gpu.write(address := gpu.allocate(size), host)
        mirrors.append((address, host, storage))
        return address + data_ptr(tensor) - storage.data_ptr()

    def launch(*arguments):
        before = system.calls.copy()
        launch_in(*arguments)
        made.update(system.calls - before)
        system.finish(*system.pending)
        while mirrors:
            address, host, _ = mirrors.pop()
            host[:] = gpu.read(address, host.size)
            gpu.free(address)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(vetting, "Worker", SameProcess)
        patch.setattr(calls, "_is_gpu", lambda device: True)
        patch.setattr(torch.Tensor, "data_ptr", mirrored, raising=False)
        patch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda ordinal: gpu.stream, raising=False)
        patch.setattr(GpuExecutor, "launch_in", launch)
        yield made
    calls.note_afresh()
    nets._nets.clear()
    gc.collect()
