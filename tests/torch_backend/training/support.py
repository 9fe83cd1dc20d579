import copy
from contextlib import contextmanager

import torch
from torch import nn

from convgen.torch_backend import convert, placements

FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


def converted(model, **options):
    """A converted copy."""
    return convert(copy.deepcopy(model), **{"device": "emulator", **options})


def whole_numbers(*shape):
    """Their products and sums are exact in float32, so one wrong or missing term shows."""
    return torch.randint(-3, 4, shape).float()


def with_whole_numbers(model):
    for weight in model.parameters():
        weight.data = whole_numbers(*weight.shape)
    return model


@contextmanager
def without_pytorchs_convolutions():
    """The profiler sees every op of PyTorch's, those that run inside ours too."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        yield
    assert not (stayed := [str(each) for each in placements() if each.where == "pytorch"]), stayed
    names = {event.name for event in profile.events()}
    assert names and not [name for name in names if name.startswith("aten::") and "conv" in name]


def derivatives(model, x, dy=None, **keywords):
    """Its result, and the gradients of its input and its parameters."""
    y = model(x := x.detach().requires_grad_(), **keywords)
    dy = whole_numbers(*y.shape) if dy is None else dy
    return dy, [y.detach(), *torch.autograd.grad(y, [x, *model.parameters()], dy.to(y.dtype))]


def assert_exact(layer, ours, x, autocast=None, **keywords):
    """Each value is PyTorch's in float64, rounded once, and has the type that an eager call gives it."""
    dy, wanted = derivatives(copy.deepcopy(layer).double(), x.double(), **keywords)
    with without_pytorchs_convolutions(), torch.autocast("cpu", autocast, enabled=bool(autocast)):
        _, found = derivatives(ours, x, dy, **keywords)
    assert [each.dtype for each in found] == [autocast or x.dtype, *[x.dtype] * (len(found) - 1)]
    narrow = autocast or x.dtype
    for position, (value, exact) in enumerate(zip(found, wanted, strict=True)):
        # The margins of an input's gradient are rounded before they are folded in.
        is_folded = position == 1 and getattr(layer, "padding_mode", "zeros") != "zeros" and exact.numel()
        slack = 2 * torch.finfo(narrow).eps * exact.abs().max().item() if is_folded else 0
        rounded = exact.to(narrow if position < 2 else value.dtype).to(value.dtype)
        torch.testing.assert_close(value, rounded, rtol=0, atol=slack)
    return found


def random_layer(random):
    """A layer of any kind, the options for `convert`, its autocast, and inputs of two sizes."""
    rank, is_transposed = random.choice((1, 2, 2, 3)), random.random() < 0.35
    groups, inputs, outputs = random.choice(
        [
            (1, 3, 16),
            (1, 16, 24),
            (1, 64, 32),
            (1, 5, 7),
            (16, 1, 1),
            (6, 1, 2),
            (4, 4, 4),
            (2, 8, 8),
            (3, 2, 5),
        ]
    )

    def each(*choices):
        return (
            tuple(random.choice(choices) for _ in range(rank))
            if random.random() < 0.5
            else (random.choice(choices),) * rank
        )

    kernel, stride, dilation = (
        each(1, 2, 3, 3, 5 - rank),
        each(1, 1, 2, 2, 4 - rank // 2),
        each(1, 1, 1, 2, 3),
    )
    keys = {"padding": each(0, 1, 1, 2), "groups": groups, "bias": random.random() < 0.7}
    if is_transposed:
        keys["output_padding"] = tuple(
            random.randrange(max(pair)) for pair in zip(stride, dilation, strict=True)
        )
    else:
        keys["padding_mode"] = random.choice(("zeros", "zeros", "zeros", "reflect", "replicate", "circular"))
        if random.random() < 0.3:
            keys["padding"], stride = random.choice((("same", 1), ("same", 1), ("valid", stride)))
    kind = getattr(nn, f"Conv{'Transpose' * is_transposed}{rank}d")
    layer = with_whole_numbers(
        kind(inputs * groups, outputs * groups, kernel, stride, dilation=dilation, **keys)
    )

    precision = random.choice(("float32", "tfloat32", "float16", "bfloat16", "autocast"))
    dtype = getattr(torch, precision, torch.float32) if precision != "autocast" else torch.float32
    form = FORMATS.get(rank + 2) if random.random() < 0.6 else None
    how = {"dtype": dtype, "memory_format": form} if form else {"dtype": dtype}
    least = [
        5 if is_transposed else max((size - 1) * step + 1, 3)
        for size, step in zip(kernel, dilation, strict=True)
    ]
    shapes = [
        (batch, layer.in_channels, *(n + random.randrange(7 - 2 * rank + 2) for n in least))
        for batch in (2, 3)
    ]
    autocast = random.choice((torch.float16, torch.bfloat16)) if precision == "autocast" else None
    xs = [whole_numbers(*shape).to(**how) for shape in shapes]
    return layer.to(**how), {"tfloat32": precision == "tfloat32"}, autocast, xs
