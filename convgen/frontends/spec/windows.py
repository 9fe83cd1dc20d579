"""The keys of a sliding window, and every way to write its padding."""

from math import prod
from typing import Annotated, Any, Literal

from pydantic import ValidationError, ValidatorFunctionWrapHandler, WrapValidator

from convgen.base import limits
from convgen.errors import SpecError
from convgen.frontends.spec.layer import Scope
from convgen.frontends.spec.tables import BadKey, Keyword, Natural, OneOrMore
from convgen.ir.shapes import Shape, ceil_div, extent, larger, show
from convgen.ir.window import Padding, Window


def _one_message(value: object, validate: ValidatorFunctionWrapHandler) -> Any:
    try:
        return validate(value)
    except ValidationError:
        raise ValueError(
            'use a number from 0 up, one for each axis, a pair for each axis, "valid", "same" or "causal"'
        ) from None


WrittenPadding = Annotated[
    Keyword[Literal["valid", "same", "causal"]] | OneOrMore[Natural | tuple[Natural, Natural]],
    WrapValidator(_one_message),
]


def window_of(
    scope: Scope,
    kernel_size: Shape,
    stride: Shape,
    dilation: Shape,
    padding: WrittenPadding,
    transposed: bool = False,
) -> Window:
    bare = Window(
        scope.per_axis("kernel_size", kernel_size),
        scope.per_axis("stride", stride),
        scope.per_axis("dilation", dilation),
        ((0, 0),) * scope.spatial_rank(),
    )
    if padding == "valid":
        pairs = bare.padding
    elif isinstance(padding, str):
        pairs = _same(bare, scope.shape[2:], padding == "causal", transposed)
    elif len(padding) == 2 and bare.rank == 1:
        raise BadKey("padding", f"two values for one axis; write a pair as [{list(padding)}]")
    else:
        pairs = tuple((p, p) if isinstance(p, int) else p for p in scope.per_axis("padding", padding))
    # Kernels work out offsets for cells in the padding too, and those must fit 32 bits as well.
    axes = zip(scope.shape[2:], pairs, bare.reach, bare.stride, strict=True)
    spanned = (
        scope.shape[1],
        *(larger(size + sum(pair), reach, stride) for size, pair, reach, stride in axes),
    )
    counted = prod(spanned)
    if not scope.draft.sizes:  # a launch leaves room for as many again, and a large tensor counts only rows
        first = int(prod(scope.shape[1:]) > limits.LAUNCH_ELEMENTS)
        counted = prod(spanned[first:]) - prod(scope.shape[1 + first :])
    if not scope.require(counted, "<=", limits.LAUNCH_ELEMENTS, "must fit 32-bit indices"):
        raise SpecError(
            f"with its padding, stride and dilation the window spans {show(spanned)}; the limit is "
            f"{limits.LAUNCH_ELEMENTS:,} elements {'in' if scope.draft.sizes else 'more than'} one sample"
        )
    return Window(bare.kernel, bare.stride, bare.dilation, pairs)


def _same(window: Window, sizes: Shape, causal: bool, transposed: bool) -> Padding:
    pairs = []
    for size, stride, reach in zip(sizes, window.stride, window.reach, strict=True):
        covered = (ceil_div(size, stride) - 1) * stride + reach
        total = reach - stride if transposed else larger(covered - size, 0)
        before = extent(larger(total, 0) // 2)
        pairs.append((before, extent(total - before)))
    if causal:
        # A transposed layer's padding crops its output, so there it all goes after.
        pairs[0] = (0, sum(pairs[0])) if transposed else (sum(pairs[0]), 0)
    return tuple(pairs)
