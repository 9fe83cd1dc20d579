"""The host's side of a converted layer: `python -m benchmarks.training_overhead`. Needs no GPU.

The method is that of call_overhead.py. A backward call is timed without PyTorch's engine around it.
"""

import itertools
from collections import deque
from typing import Any
from unittest.mock import patch

from benchmarks.call_overhead import SHAPE, Calls, microseconds, with_idle_driver
from convgen.nvrtc import compile_cuda


def warm_calls(torch: Any, device: str) -> Calls:
    """Inputs and results lie at new addresses each time, as they do in training."""
    from convgen.torch_backend import convert, placements
    from convgen.torch_backend.training import ops

    how = {"device": device, "dtype": torch.float16, "memory_format": torch.channels_last}
    layer = convert(torch.nn.Conv2d(SHAPE[1], SHAPE[1], 3, padding=1).to(**how))
    inputs, results = (
        itertools.cycle([torch.randn(SHAPE).to(**how).requires_grad_() for _ in range(2)]),
        deque(maxlen=2),
    )
    (x, weight), (shape, _, _, geometry) = (
        (node := (y := layer(next(inputs))).grad_fn).saved_tensors,
        node.details,
    )
    dy, x, weight = y.detach(), x.detach(), weight.detach()
    calls: Calls = {
        "the layer, recording for its gradients": lambda: results.append(layer(next(inputs))),
        "its input's gradient": lambda: ops.input_gradient(dy, weight, shape, geometry),
        "its weight's gradient": lambda: ops.conv_weight_grad(x, dy, (3, 3), False, geometry),
        "its bias's gradient": lambda: ops.conv_bias_grad(dy, False, geometry),
    }
    for call in calls.values():
        call()
    assert all(placement.where == "convgen" for placement in placements())
    return calls


def on_gpu() -> dict[str, float]:
    """With the real driver's time in it. gpu.sh records this."""
    import torch

    return microseconds(warm_calls(torch, "cuda"), torch.cuda.synchronize)


def without_gpu() -> list[str]:
    import torch

    torch._C._cuda_getCurrentRawStream = lambda ordinal: 0
    with (
        patch("convgen.torch_backend.training.calls._is_gpu", return_value=True),
        # No kernel will run, so none is compiled or tried.
        patch("convgen.runtime.selection.binary_for", return_value=compile_cuda("", "sm_80")),
        patch("convgen.api.vetted", lambda lower, gpu: (lower(frozenset()), frozenset())),
    ):
        return [f"{us:5.1f} us  {name}" for name, us in microseconds(warm_calls(torch, "cpu")).items()]


if __name__ == "__main__":
    from benchmarks import training_overhead  # under its own name, so that the worker can find its functions

    with_idle_driver(training_overhead.without_gpu)
