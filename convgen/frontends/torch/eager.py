"""Making torch.export see what an eager call sees."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch._prims_common import suggest_memory_format
from torch.backends import cudnn, mkldnn

# PyTorch's switches are global, and a module holds stand-ins for its tensors while it is traced.
TRACING = threading.RLock()


@contextmanager
def as_in_eager() -> Iterator[None]:
    """Export switches cuDNN and oneDNN off, which has two effects that are undone here.

    Convolutions lose channels-last, so the trace has other strides than the real tensors, and drops or
    keeps the wrong copies. And the switch reads and writes TF32 by the old API, which raises if the user
    chose the new. cuDNN does stay off, or batch norm would be traced as its own op.
    """
    with TRACING:
        has_cudnn, determine = cudnn.enabled, torch._C._conv_determine_backend_memory_format

        def memory_format(x: Any, weight: Any, backend: Any) -> Any:
            if not (has_cudnn and x.is_cuda and x.dtype is not torch.float64):
                return determine(x, weight, backend)
            # As cudnn_conv_suggest_memory_format, in ATen/native/ConvUtils.h.
            formats = (suggest_memory_format(tensor) for tensor in (x, weight))
            return next((f for f in formats if f != torch.contiguous_format), torch.contiguous_format)

        with (
            patch.object(torch._C, "_conv_determine_backend_memory_format", memory_format),
            patch.object(cudnn, "set_flags", _switch_cudnn),
            patch.object(mkldnn, "set_flags", lambda *flags: ()),
        ):
            yield


def _switch_cudnn(enabled: bool) -> tuple[bool]:
    before = cudnn.enabled
    torch._C._set_cudnn_enabled(enabled)
    return (before,)
