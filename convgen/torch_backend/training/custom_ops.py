"""One definition of an op, as a custom op for PyTorch's compilers, and as a quicker way for eager calls."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from convgen.torch_backend.training.layer import SCHEMA, Layer

Call = Callable[..., Any]
_library = torch.library.Library("convgen", "DEF")
_BATCHED_GRADIENTS = torch._C._parse_dispatch_key("VmapMode")  # as with `is_grads_batched`


def define(formals: str, run: Call, fake: Call, remember: Call, backward: Call) -> Call:
    """Each function's last argument is a Layer, which `formals` leaves out.

    `remember(ctx, *arguments)` keeps what `backward(ctx, needs, gradient)` reads.
    """
    name, count = run.__name__, len(formals.split(","))
    _library.define(f"{name}({formals}, {SCHEMA}) -> Tensor", tags=[torch.Tag.pt2_compliant_tag])
    op = getattr(torch.ops.convgen, name).default

    def gathered(flat: Sequence[Any]) -> tuple[Any, ...]:
        values: list[Any] = [tuple(each) if isinstance(each, list) else each for each in flat]
        return *values[:count], Layer(*values[count:])

    def for_each_argument(ctx: Any, needs: Sequence[bool], gradient: Any) -> tuple[Any, ...]:
        # A gradient of zeros, as from `sgn`, may have no memory for a kernel to read.
        gradients = backward(ctx, needs, gradient.clone() if gradient._is_zerotensor() else gradient)
        return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))

    _library.impl(name, lambda *flat: run(*gathered(flat)), "CompositeExplicitAutograd")
    torch.library.register_fake(op, lambda *flat: fake(*gathered(flat)), lib=_library)
    torch.library.register_autograd(
        op,
        lambda ctx, gradient: for_each_argument(ctx, ctx.needs_input_grad, gradient),
        setup_context=lambda ctx, inputs, output: remember(ctx, *gathered(inputs)),
        lib=_library,
    )

    def forward(ctx: Any, *arguments: Any) -> Any:
        remember(ctx, *arguments)
        return run(*arguments)

    def eager_backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        return for_each_argument(ctx, _asked_for(ctx), gradient)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(eager_backward)}
    function = type(f"Convgen{name.title().replace('_', '')}", (torch.autograd.Function,), methods)
    apply = super(torch.autograd.Function, function).apply  # past a wrapper that only torch.func needs

    def call(*arguments: Any) -> Any:
        """The dispatcher's way through Python takes longer than a launch, so it is for those who watch it."""
        if torch.compiler.is_compiling() or _is_watched(arguments[0]):
            return op(*arguments[:-1], *arguments[-1])
        return apply(*arguments) if torch.is_grad_enabled() else run(*arguments)

    return call


def _is_watched(tensor: Any) -> bool:
    """A backward pass may be under vmap though its forward was not. The dispatcher then loops over the op."""
    return bool(
        type(tensor) not in (torch.Tensor, torch.nn.Parameter)
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._dispatch_tls_is_dispatch_key_included(_BATCHED_GRADIENTS)
    )


def _asked_for(ctx: Any) -> list[bool]:
    """`needs_input_grad` is true of a weight even where torch.autograd.grad asks only for the input's."""
    asked = list(ctx.needs_input_grad)
    for position, (node, _) in enumerate(ctx.next_functions):
        try:
            asked[position] = asked[position] and torch._C._will_engine_execute_node(node)
        except RuntimeError:  # it declines to answer for a leaf whose gradient is asked for
            continue
    return asked
