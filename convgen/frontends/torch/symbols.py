"""PyTorch's symbolic batch: how a module is traced with it, and what the trace then says of it."""

import re
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch.fx.experimental import _config
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._sympy.symbol import SymT, symbol_is_type
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from convgen.frontends.importing.batch import FreeBatch, NeedsFixedBatch
from convgen.frontends.importing.extents import Extents
from convgen.ir.size import BATCH

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# These ask whether the batch is 1 only to choose between a view and a copy; see aliasing.py.
_GUARD_FOR_LAYOUT = re.compile(
    r"conv(_transpose)?[123]d|(batch|group|instance|layer)_norm|(reshape|view)(_as)?|(un)?flatten|ravel"
    r"|contiguous|linear|matmul|pad|multi_head_attention_forward|scaled_dot_product_attention"
)


def export_symbolic(module: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """With the first axis of every input as a symbol."""
    open_axes = torch.export.ShapesCollection()
    for tensor in (*arguments, *keywords.values()):
        open_axes[tensor] = {0: torch.export.Dim.AUTO}

    def export(mode: _ExactGuards) -> Any:
        # PyTorch would take a batch of 1 as a constant, and a larger one as never being 1.
        with _config.patch(backed_size_oblivious=True), mode:
            return torch.export.export(
                module, tuple(arguments), dict(keywords), dynamic_shapes=open_axes, strict=False
            )

    exported = export(mode := _ExactGuards())
    if not mode.callers_of_len:
        return exported
    # Python's `len` gives only numbers, so it has fixed the batch. The code that called it gets another.
    with ExitStack() as patches:
        for names in mode.callers_of_len.values():
            names["len"] = _symbolic_len
            patches.callback(names.pop, "len")
        return export(_ExactGuards())


@contextmanager
def settled_guards() -> Iterator[None]:
    """For a second pass over a traced graph. The module's code has run, so new guards concern only layout."""
    with _config.patch(backed_size_oblivious=True), without_guards():
        yield


def guards_of(graph: Any) -> list[Any]:
    last_input = graph.find_nodes(op="placeholder")[-1].meta["val"]
    return [guard.expr for guard in last_input.fake_mode.shape_env.guards]


def without_guards() -> Any:
    return ShapeEnv().suppress_guards()


class _ExactGuards(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Makes the guards say when a result's shape or values depend on the batch, no more and no less."""

    def __init__(self) -> None:
        super().__init__()
        self._without_guards = ShapeEnv().suppress_guards
        self.callers_of_len: dict[int, dict[str, Any]] = {}  # their globals, by identity

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Sequence[Any] = (), keywords: Any = None
    ) -> Any:
        name, keywords = getattr(function, "__name__", ""), keywords or {}
        if _GUARD_FOR_LAYOUT.fullmatch(name):
            with self._without_guards():
                return function(*arguments, **keywords)
        if name.startswith("squeeze"):
            _guard_squeezed(*arguments, **keywords)
        if name == "__len__" and any(isinstance(size, torch.SymInt) for size in arguments[0].shape[:1]):
            calls = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code is function.__code__)
            callers = (call.f_back.f_globals for call in calls if call.f_back)
            self.callers_of_len |= {id(names): names for names in callers if "len" not in names}
        return function(*arguments, **keywords)


def _guard_squeezed(input: Any, *dims: Any, dim: Any = None, axis: Any = None) -> None:
    """PyTorch keeps a symbolic axis without asking whether it is 1."""
    given = torch.utils._pytree.tree_leaves([each for each in (*dims, dim, axis) if each is not None])
    for position in (given or range(input.ndim)) if input.ndim else ():
        bool(input.shape[position] == 1)


def _symbolic_len(value: Any) -> Any:
    return value.shape[0] if isinstance(value, torch.Tensor) and value.ndim else len(value)


def settle(batch: FreeBatch, expression: Any) -> None:
    """Narrows the bounds to where a guard, or any other SymPy expression, is as it was when it was traced."""
    symbols = [symbol for symbol in expression.free_symbols if symbol_is_type(symbol, SymT.SIZE)]
    unified = _of_one_symbol(expression, symbols)

    def is_constant(first: int, last: int) -> bool:
        with suppress(Exception):  # PyTorch has no bounds for some functions
            return bool(bound_sympy(unified, {symbols[0]: ValueRanges(first, last)}).is_singleton())
        return False

    if unified.free_symbols:
        batch.narrow(is_constant)


def number(batch: FreeBatch, value: Any) -> Any:
    """A symbolic number, settled."""
    settle(batch, value.node.expr)
    return value.node.hint


def extent(batch: FreeBatch, size: Any) -> Any:
    """A multiple of the batch stays one. Any other size is settled."""
    if not isinstance(size, torch.SymInt):
        return size
    expression = size.node.expr
    times, rest = _of_one_symbol(expression, list(expression.free_symbols)).as_coeff_Mul()
    if rest.is_Symbol and not symbol_is_type(rest, SymT.SIZE):
        raise NeedsFixedBatch
    return BATCH * int(times) if rest.is_Symbol else number(batch, size)


def is_batch(size: Any) -> bool:
    return (
        isinstance(size, torch.SymInt)
        and size.node.expr.is_Symbol
        and symbol_is_type(size.node.expr, SymT.SIZE)
    )


def extents(batch: FreeBatch | None, tensor: Any) -> Extents:
    return tuple(extent(batch, size) if batch else size for size in tensor.shape)


def _of_one_symbol(expression: Any, symbols: Sequence[Any]) -> Any:
    """Each input has a symbol of its own for the batch."""
    return expression.xreplace(dict.fromkeys(symbols[1:], symbols[0]))
