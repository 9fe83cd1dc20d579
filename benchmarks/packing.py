"""The packing kernel against packing on the host: the same bits, from tensors of any type and strides."""

from contextlib import ExitStack
from dataclasses import replace
from random import Random

import numpy as np

from convgen.checkpoint import Checkpoint, pack_buffers
from convgen.compiler.lowering.packing import with_packing
from convgen.ir.dtypes import Array, DType
from convgen.program.records import Program
from convgen.runtime.device import Device
from convgen.runtime.executor import Chunk, Executor
from convgen.runtime.host_arrays import cells_of
from convgen.runtime.selection import compile_for

TYPES = [np.dtype(np.float64), *(dtype.numpy for dtype in (DType.FLOAT32, DType.FLOAT16, DType.BFLOAT16))]


def in_any_form(checkpoint: Checkpoint, random: Random) -> Checkpoint:
    """Each tensor with its axes in some order, and in some float type unless it holds whole numbers."""

    def changed(array: Array) -> Array:
        order = random.sample(range(array.ndim), array.ndim)
        dtype = array.dtype if (array == np.trunc(array)).all() else random.choice(TYPES)
        return array.transpose(order).astype(dtype, order="C").transpose(np.argsort(order))

    return {key: changed(np.asarray(array)) for key, array in checkpoint.items()}


def compare_packing(program: Program, checkpoint: Checkpoint, device: Device) -> None:
    """Raises if any byte differs."""
    given = {key: cells_of(array) for key, array in checkpoint.items()}
    live, text = with_packing(program.typical, {key: tensor for key, (_, tensor) in given.items()})
    wanted = {name: data for name, data in pack_buffers(program, checkpoint) if name not in live.weights}
    alone, packer = replace(live, groups=live.groups[:1]), compile_for(device.name, live, text)
    executor = Executor(alone, packer, dict(pack_buffers(live, {})), device)
    tensors = dict(zip(live.edges[::-1], [cells for cells, _ in given.values()][::-1], strict=False))
    with ExitStack() as cleanup:
        addresses = {}
        for name, data in (tensors | wanted).items():
            addresses[name] = device.allocate(data.size)
            cleanup.callback(device.free, addresses[name])
        for name, data in tensors.items():
            device.write(addresses[name], data)
        executor.run_group(alone.groups[0], Chunk(1, addresses), device.sm_count)
        for name, data in wanted.items():
            if wrong := np.count_nonzero(device.read(addresses[name], data.size) != data):
                raise AssertionError(f"{name}: {wrong} of {data.size} bytes differ from the host's packing")
