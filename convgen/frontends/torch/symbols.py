"""How a module is traced with symbols for its batch and its named sizes."""

import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import product
from types import FrameType
from typing import Any
from unittest.mock import patch

import torch
from torch._dynamo.source import TensorProperty
from torch._subclasses import fake_impls
from torch.fx.experimental import _config
from torch.fx.experimental.symbolic_shapes import ShapeEnv, guard_scalar
from torch.utils import _pytree as pytree

from convgen.ir.size import BATCH

# For each argument, the names of its symbolic axes.
OpenAxes = Sequence[Mapping[int, str]]

# These ask whether a size is 1 only to choose between a view and a copy; see aliasing.py. What they demand of
# their sizes, their layers demand too.
_GUARD_FOR_LAYOUT = re.compile(
    r"conv(_transpose)?[123]d|(batch|group|instance|layer)_norm|(reshape|view)(_as)?|(un)?flatten|ravel"
    r"|pixel_(un)?shuffle|contiguous|linear|matmul|pad|multi_head_attention_forward|scaled_dot_product_attention"
)


def export_symbolic(
    module: Any, arguments: Sequence[Any], keywords: Mapping[str, Any], axes: OpenAxes
) -> Any:
    shapes = torch.export.ShapesCollection()
    for tensor, own in zip((*arguments, *keywords.values()), axes, strict=True):
        if own:
            shapes[tensor] = dict.fromkeys(own, torch.export.Dim.AUTO)

    def export(mode: _ExactGuards) -> Any:
        with exact_sizes(), mode:
            return torch.export.export(
                module, tuple(arguments), dict(keywords), dynamic_shapes=shapes, strict=False
            )

    mode = _ExactGuards()
    with mode.noting_conversions({name for own in axes for name in own.values()} != {str(BATCH)}):
        exported = export(mode)
    if not mode.callers:
        return exported
    # Python's `len`, `int` and `float` give only numbers, and so fix a size. Their callers get others.
    with ExitStack() as patches:
        for (builtin, _), names in mode.callers.items():
            names[builtin] = _SYMBOLIC_BUILTINS[builtin]
            patches.callback(names.pop, builtin)
        return export(_ExactGuards())


@contextmanager
def exact_sizes() -> Iterator[None]:
    """PyTorch would take a size of 1 as a constant, and a larger one as never being 1.

    And where it cannot tell whether a slice counts from the end, it would forget the slice's size.
    """
    within = getattr(fake_impls, "_compute_slice_index", None)

    def decided(size: Any, index: Any) -> Any:
        if within and (found := within(size, index)) is not None:
            return found
        return torch.sym_min(index, size) if index >= 0 else torch.sym_max(index + size, 0)

    with (
        _config.patch(backed_size_oblivious=True),
        patch.object(fake_impls, "_compute_slice_index", decided, create=True),
    ):
        yield


@contextmanager
def settled_guards() -> Iterator[None]:
    """For a second pass over a traced graph. The module's code has run, so new guards concern only layout."""
    with exact_sizes(), without_guards():
        yield


def guards_of(graph: Any) -> list[Any]:
    return [guard.expr for guard in _shape_env(graph).guards]


def names_of(graph: Any, axes: OpenAxes) -> dict[Any, str]:
    """Of its symbols, which were made in the order of the arguments and of their axes."""
    sources = _shape_env(graph).var_to_sources.items()
    symbols = [each for each, (source, *_) in sources if getattr(source, "prop", None) is TensorProperty.SIZE]
    return dict(zip(symbols, (own[axis] for own in axes for axis in sorted(own)), strict=True))


def _shape_env(graph: Any) -> Any:
    values = (node.meta["val"] for node in reversed(graph.find_nodes(op="placeholder")))
    return next(filter(torch.is_tensor, values)).fake_mode.shape_env


def without_guards() -> Any:
    return ShapeEnv().suppress_guards()


class _ExactGuards(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Makes the guards say when a result's shape or values depend on a symbol, no more and no less."""

    def __init__(self) -> None:
        super().__init__()
        self._without_guards = ShapeEnv().suppress_guards
        self.callers: dict[
            tuple[str, int], dict[str, Any]
        ] = {}  # their globals, by the builtin that they call

    @contextmanager
    def noting_conversions(self, is_wanted: bool) -> Iterator[None]:
        def noting(builtin: str, convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
            def noted(symbol: Any) -> Any:
                self._note(builtin, sys._getframe(1))
                return convert(symbol)

            return noted

        with ExitStack() as patches:
            for kind, builtin in product((torch.SymInt, torch.SymFloat), ("int", "float") * is_wanted):
                if convert := vars(kind).get(method := f"__{builtin}__"):
                    patches.enter_context(patch.object(kind, method, noting(builtin, convert)))
            yield

    def _note(self, builtin: str, frame: FrameType) -> None:
        names = frame.f_globals
        is_pytorchs = builtin != "len" and names.get("__name__", "").startswith(("torch.", "sympy."))
        if builtin in frame.f_code.co_names and builtin not in names and not is_pytorchs:
            self.callers[builtin, id(names)] = names

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Sequence[Any] = (), keywords: Any = None
    ) -> Any:
        name, keywords = getattr(function, "__name__", ""), keywords or {}
        if _GUARD_FOR_LAYOUT.fullmatch(name):
            if name.startswith("conv"):  # its groups, which come seventh, may count the samples
                _guard_numbers(*arguments[:6], *arguments[7:], *(keywords | {"groups": 1}).values())
            elif name not in ("reshape", "view"):  # whose sizes need not be in a list
                _guard_numbers(*arguments, *keywords.values())
            with self._without_guards():
                return function(*arguments, **keywords)
        if _guards_needlessly(name, arguments, keywords):
            with self._without_guards():
                return function(*arguments, **keywords)
        if name.startswith("squeeze"):
            _guard_squeezed(*arguments, **keywords)
        if name == "__len__" and any(isinstance(size, torch.SymInt) for size in arguments[0].shape[:1]):
            calls = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code is function.__code__)
            for caller in filter(None, (call.f_back for call in calls)):
                self._note("len", caller)
        return function(*arguments, **keywords)


def _guards_needlessly(name: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> bool:
    """With these arguments, it asks about sizes only to choose strides, or to divide by one."""
    if name.startswith("adaptive_avg_pool"):
        return not any(isinstance(each, torch.SymInt) for each in pytree.tree_leaves((arguments, keywords)))
    return (name == "interpolate" and keywords.get("size") is not None) or (
        name == "to" and "memory_format" in keywords
    )


def _guard_numbers(*arguments: Any) -> None:
    """Such as a scale or a padding's value. The trace holds them as they were in the example."""
    for each in arguments:
        if isinstance(each, torch.SymInt | torch.SymFloat | torch.SymBool):
            guard_scalar(each)


def _guard_squeezed(input: Any, *dims: Any, dim: Any = None, axis: Any = None) -> None:
    """PyTorch keeps a symbolic axis without asking whether it is 1."""
    given = pytree.tree_leaves([each for each in (*dims, dim, axis) if each is not None])
    for position in (given or range(input.ndim)) if input.ndim else ():
        bool(input.shape[position] == 1)


def _symbolic_len(value: Any) -> Any:
    return value.shape[0] if isinstance(value, torch.Tensor) and value.ndim else len(value)


def _symbolic_number(kind: type, symbolic: Callable[[Any], Any]) -> type:
    """Stands in for `int` or `float`, and lets a symbol through."""

    class StandsIn(type):
        def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
            is_symbol = len(arguments) == 1 and isinstance(arguments[0], torch.SymInt | torch.SymFloat)
            return symbolic(*arguments) if is_symbol else kind(*arguments, **keywords)

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, kind)

        def __eq__(cls, other: object) -> bool:
            return other is cls or other is kind

        def __hash__(cls) -> int:
            return hash(kind)

    return StandsIn(kind.__name__, (kind,), {})


_SYMBOLIC_BUILTINS = {
    "len": _symbolic_len,
    "int": _symbolic_number(int, torch.sym_int),
    "float": _symbolic_number(float, torch.sym_float),
}
