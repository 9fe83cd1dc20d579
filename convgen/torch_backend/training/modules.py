"""A converted layer is the same object, with a subclass of its own class."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.utils._pytree import tree_map_only

from convgen.errors import SpecError
from convgen.program.target import target_named
from convgen.runtime.selection import resolve_device
from convgen.torch_backend.training import functional, ops
from convgen.torch_backend.training.calls import note, note_afresh
from convgen.torch_backend.training.functional import Settings, takes

Module = TypeVar("Module")

_CONVS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_GEOMETRY = ("stride", "padding", "output_padding", "dilation", "groups", "_reversed_padding_repeated_twice")
_FUNCTIONS = {
    getattr(torch, f"{function.__name__}{rank}d"): (function, rank)
    for function in (functional.conv, functional.conv_transpose)
    for rank in (1, 2, 3)
}


def convert(
    model: Module, *, device: str = "auto", arch: str | None = None, tfloat32: bool | None = None
) -> Module:
    """Gives each of its convolutions convgen's kernels, forward and backward, and returns the same model.

    `device` and `arch` are as in `convgen.compile`; CUDA tensors stay on their own GPU.
    `tfloat32` overrides PyTorch's setting, which counts only for CUDA tensors.
    """
    if not isinstance(model, nn.Module):
        raise SpecError(f"convert takes a torch.nn.Module, not a {type(model).__name__}")
    if tfloat32 is not None and not isinstance(tfloat32, bool):
        raise SpecError(f"tfloat32: give True, False or None, not {tfloat32!r:.80}")
    # Now, since a later failure only sends the layer to PyTorch.
    if (device := str(device).lower()) != "auto":
        resolve_device(device)
    if arch is not None:
        target_named(arch)
    note_afresh()
    for name, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            note("TorchScript modules", "convert cannot reach into them; use the model that they came from")
        elif isinstance(module, _CONVS + _TRANSPOSED):
            if "forward" in vars(module) and not isinstance(module, _Converted):  # a library's wrapper
                module.forward = functools.partial(_redirected, module, module.forward)
            for key in _GEOMETRY:  # torch.compile takes a NumPy number for a tensor
                setattr(module, key, tree_map_only(np.integer, int, getattr(module, key)))
            module.__class__ = _class_for(module)
            module._convgen = Settings(name or type(module).__name__, device, arch, tfloat32)
    return model


class _Converted(nn.Module):  # type: ignore[misc]
    _convgen = Settings("a new layer")  # for one made by `type(layer)(...)`

    def __prepare_scriptable__(self) -> None:
        raise SpecError(
            "torch.jit.script takes no converted model: use torch.jit.trace or torch.export, "
            "or load its state_dict into a model that was not converted"
        )

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Its class has no name by which pickle could find it."""
        if original := vars(type(self)).get("_original"):
            return _blank, (original,), self.__getstate__()
        return super().__reduce_ex__(protocol)


class _Conv(_Converted):
    def _conv_forward(self, input: Any, weight: Any, bias: Any) -> Any:
        settings, stride, dilation = self._convgen, self.stride, self.dilation
        if not takes(settings, len(self.kernel_size), input, weight, bias):
            return super()._conv_forward(input, weight, bias)
        if self.padding_mode == "zeros":
            return functional.conv(settings, input, weight, bias, stride, self.padding, dilation, self.groups)
        amounts = tuple(self._reversed_padding_repeated_twice)
        geometry = stride, dilation, amounts[-2::-2], amounts[::-2], self.groups, self.padding_mode
        return functional.apply(ops.conv, settings, input, weight, (bias,), geometry)


class _Transposed(_Converted):
    def forward(self, input: Any, output_size: Sequence[int] | None = None) -> Any:
        if self.padding_mode != "zeros":  # which PyTorch refuses
            return super().forward(input, output_size)
        rank, tensors = len(self.kernel_size), (input, self.weight, self.bias)
        stride, padding, dilation, extra = self.stride, self.padding, self.dilation, self.output_padding
        if output_size is not None:
            extra = self._output_padding(
                input, output_size, stride, padding, self.kernel_size, rank, dilation
            )
        geometry = stride, padding, extra, self.groups, dilation
        if takes(self._convgen, rank, *tensors):
            return functional.conv_transpose(self._convgen, *tensors, *geometry)
        return getattr(torch, f"conv_transpose{rank}d")(*tensors, *geometry)


class _Custom(_Converted):
    """For a subclass with code of its own, which may standardise its weight or pad its input."""

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        return _redirected(self, super().forward, *arguments, **keywords)


def _redirected(module: _Converted, forward: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    with _Redirection(module._convgen):
        return forward(*arguments, **keywords)


class _Redirection(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.settings = settings

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Sequence[Any] = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        if function in _FUNCTIONS:
            ours, rank = _FUNCTIONS[function]
            if takes(self.settings, rank, *_tensors(*arguments, **keywords)):
                return ours(self.settings, *arguments, **keywords)
        return function(*arguments, **keywords)


def _tensors(input: Any, weight: Any, bias: Any = None, *others: Any, **named: Any) -> tuple[Any, Any, Any]:
    return input, weight, bias


def _class_for(module: Any) -> Any:
    kind: Any = type(module)
    if isinstance(module, _Converted):
        return kind
    if parametrize.is_parametrized(module):
        # That class holds the properties, and gives way to its base when they go. Copies share it.
        return type(kind.__name__, (_converted(kind.__base__),), dict(vars(kind)))
    return _converted(kind)


@functools.cache
def _converted(kind: Any) -> type:
    base = next(each for each in _CONVS + _TRANSPOSED if issubclass(kind, each))
    is_plain = kind.forward is base.forward and kind._conv_forward is base._conv_forward
    ours = _Custom if not is_plain else _Conv if base in _CONVS else _Transposed
    # Under the original's name and module, tracers and printers treat it as they did.
    attributes = {"_original": kind, "__module__": kind.__module__}
    if later := getattr(kind, "cls_to_become", None):  # a lazy layer
        attributes["cls_to_become"] = _converted(later)
    return type(kind.__name__, (ours, kind), attributes)


def _blank(original: type) -> Any:
    """Pickles name this function."""
    return object.__new__(_converted(original))
