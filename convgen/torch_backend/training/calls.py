"""Running the four ops. All that follows from shapes, strides and types is worked out once, into a plan."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from convgen.api import dtype_name
from convgen.errors import SpecError
from convgen.frontends.torch.autocast import OFF, under
from convgen.ir.shapes import Shape, lie_alike
from convgen.net.net import Net
from convgen.program.records import Strided
from convgen.runtime.gpu.calls import ALIGNMENT
from convgen.runtime.gpu.driver import LEGACY_STREAM
from convgen.runtime.selection import EMULATOR, resolve_device
from convgen.torch_backend.placements import reason_in, record
from convgen.torch_backend.precision import rounding
from convgen.torch_backend.training import in_pytorch, specs
from convgen.torch_backend.training.layer import Layer
from convgen.torch_backend.training.nets import net_for
from convgen.torch_backend.training.specs import WEIGHTS, Job

TYPES = (torch.float32, torch.float16, torch.bfloat16)
_PLANS = 4096
# A schedule for a small first call splits its sums, and a large batch's parts would then take gigabytes.
WORKSPACE_BYTES = 2**29

Plan = Callable[..., Any]  # takes an op's tensors
Form = tuple[Shape, Shape, Any, Any]  # a tensor's shape, strides, type and device

_noted: set[tuple[str, str, str]] = set()


def conv(x: Any, weight: Any, bias: Any, layer: Layer) -> Any:
    forms = _form(x), _form(weight), None if bias is None else _form(bias)
    return _plan("conv", forms, _rounds(x, layer), layer)(x, weight, bias)


def conv_transpose(x: Any, weight: Any, bias: Any, extra: Shape, layer: Layer) -> Any:
    forms = _form(x), _form(weight), None if bias is None else _form(bias)
    return _plan("conv_transpose", forms, _rounds(x, layer), extra, layer)(x, weight, bias)


def conv_weight_grad(x: Any, dy: Any, kernel: Shape, is_wide: bool, layer: Layer) -> Any:
    return _plan("conv_weight_grad", (_form(x), _form(dy)), _rounds(x, layer), kernel, is_wide, layer)(x, dy)


def conv_bias_grad(dy: Any, is_wide: bool, layer: Layer) -> Any:
    return _plan("conv_bias_grad", (_form(dy),), False, is_wide, layer)(dy)


def note(name: str, reason: str = "", kind: str = "") -> None:
    """Records a placement, once for each conversion."""
    if (name, reason, kind) not in _noted:
        _noted.add((name, reason, kind))
        record([name], reason)


def note_afresh() -> None:
    _noted.clear()
    _plan.cache_clear()


def _form(tensor: Any) -> Form:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def _rounds(x: Any, layer: Layer) -> bool:
    return x.dtype is torch.float32 and rounding(layer.tfloat32, x.is_cuda).convolutions


@functools.lru_cache(_PLANS)
def _plan(op: str, forms: tuple[Form | None, ...], rounds: bool, *details: Any) -> Plan:
    layer, given = details[-1], [form for form in forms if form]
    layer.check()
    job: Job = getattr(specs, op)(*(form and tuple(form[0]) for form in forms), *details)
    _, _, dtype, device = given[0]
    result = functools.partial(layer.empty, job.result, torch.float32 if "dtype" in job.keys else dtype)
    try:
        if dtype not in TYPES or any(form[2] is not dtype for form in given[: len(job.operands)]):
            raise SpecError("its operands must be all float32, all float16 or all bfloat16")
        if any(form[3] != device for form in given):
            raise SpecError("its tensors must all be on one device")
        if not given[0][0][0]:  # an empty batch
            return lambda *tensors: result(device).zero_()
        on_gpu = _is_gpu(device) and layer.device != EMULATOR
        where = f"cuda:{device.index or 0}" if on_gpu else resolve_device(layer.device)
        net, job = net_for(job, "tfloat32" if rounds else str(dtype_name(dtype)), layer, where)
        plan = _OnGpu(net, job, given, result("meta")) if on_gpu else _through_host(net, job, given, result)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # whatever the cause, PyTorch can still run it, or say what is wrong
        return _in_pytorch(getattr(in_pytorch, op), details, result, job.name, reason_in(error))
    note(job.name, kind=job.kind)
    return plan


def _is_gpu(device: Any) -> bool:
    return bool(device.type == "cuda")


def _in_pytorch(run: Plan, details: Sequence[Any], result: Plan, name: str, reason: str) -> Plan:
    def plan(*tensors: Any) -> Any:
        with under(OFF):
            values = run(*tensors, *details)
        note(name, reason)
        return result(values.device).copy_(values)

    return plan


def _through_host(net: Net, job: Job, forms: Sequence[Form], result: Plan) -> Plan:
    """For the emulator, and for tensors on the CPU."""
    count = len(job.operands)
    if [tuple(form[0]) for form in forms[count:]] != [
        w.shape for w in net.spec.graph.stored_weights.values()
    ]:
        raise SpecError("its weights do not suit its input")

    def plan(*tensors: Any) -> Any:
        inputs = {
            name: torch.zeros(shape, dtype=tensors[0].dtype, device="cpu")
            for name, shape in job.shapes.items()
        }
        for name, tensor in zip(job.operands, tensors, strict=False):
            inputs[name].copy_(tensor.detach())
        weights = dict(zip(WEIGHTS, tensors[count : len(forms)], strict=False))
        return result(tensors[0].device).copy_(net.run(inputs, weights=weights))

    return plan


class _OnGpu:
    """The workspace comes from PyTorch's allocator at each call, so that all layers share that memory."""

    def __init__(self, net: Net, job: Job, forms: Sequence[Form], result: Any) -> None:
        count, self._device = len(job.operands), forms[0][3]
        self._ordinal = self._device.index or 0
        weights = {
            key: Strided(str(dtype_name(dtype)), tuple(shape), strides)
            for key, (shape, strides, dtype, _) in zip(WEIGHTS, forms[count:], strict=False)
        }
        prepared = net.prepare(job.shapes, weights, self._ordinal)
        self._launch = prepared.executor.launch_in
        self._extents = prepared.executor.extents.within(WORKSPACE_BYTES, prepared.extents)
        self._result, self._dtype = (result.shape, result.stride()), result.dtype
        # For each operand, whether it lies as the kernels read it.
        self._in_layout = [
            lie_alike(shape, strides, wanted)
            for (shape, strides, _, _), wanted in zip(forms[:count], self._extents.strides, strict=False)
        ]
        self._weights, self._has_unread = slice(count, len(forms)), bool(job.unread)

    def __call__(self, *tensors: Any) -> Any:
        addresses, copies = [], []
        for position, in_layout in enumerate(self._in_layout):
            address = tensors[position].data_ptr()
            if not in_layout or address % ALIGNMENT:
                copies.append(self._laid_out(tensors[position], position))
                address = copies[-1].data_ptr()
            addresses.append(address)
        result = torch.empty_strided(*self._result, dtype=self._dtype, device=self._device)
        workspace = torch.empty(self._extents.workspace_bytes, dtype=torch.uint8, device=self._device)
        if self._has_unread:
            addresses.append(address)
        addresses.append(result.data_ptr())
        for weight in tensors[self._weights]:
            addresses.append(weight.data_ptr())
        stream = torch._C._cuda_getCurrentRawStream(self._ordinal) or LEGACY_STREAM
        self._launch(stream, self._extents, addresses, workspace.data_ptr())
        return result

    def _laid_out(self, tensor: Any, position: int) -> Any:
        form = self._extents.shapes[position], self._extents.strides[position]
        return torch.empty_strided(*form, dtype=tensor.dtype, device=self._device).copy_(tensor.detach())
