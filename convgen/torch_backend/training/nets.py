"""The nets of this process. Equal layers share one, whose kernels suit the size that came first."""

import threading
from contextlib import suppress

from convgen import api
from convgen.errors import SpecError
from convgen.net.net import Net
from convgen.program.target import target_named
from convgen.torch_backend.training.layer import Layer
from convgen.torch_backend.training.specs import Job

# They are never dropped, since a caller's CUDA graph may launch their kernels at any time.
_nets: dict[tuple[object, ...], Net] = {}
_lock = threading.Lock()


def net_for(job: Job, dtype: str, layer: Layer, device: str) -> tuple[Net, Job]:
    """A net, and the job as that net takes it. A later size compiles nothing more."""
    net = _compiled(job, dtype, layer, device)
    if (
        job.even
        and target_named(net.program.arch).features.wgmma
        and layer.groups == 1
        and dtype != "float32"
    ):
        with suppress(SpecError):  # its result may be empty at this size
            even = _compiled(job.even, dtype, layer, device)
            if job.even.result == job.result:
                net, job = even, job.even
    net.program.sizes_in(job.shapes)  # refuses what is past its limits
    return net, job


def _compiled(job: Job, dtype: str, layer: Layer, device: str) -> Net:
    key = (job.kind, dtype, layer.channels_last, layer.arch, device)
    with _lock:
        if key not in _nets:
            _nets[key] = api.compile(job.spec(dtype, layer.channels_last), arch=layer.arch, device=device)
        return _nets[key]
