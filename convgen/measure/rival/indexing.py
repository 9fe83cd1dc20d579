"""PyTorch's side of the reductions, and of the ops that find or follow indices."""

import torch
import torch.nn.functional as F

from convgen.ir import reductions
from convgen.ir.indexing import Argsort, Gather, Indexed, MaxIndices, OneHot, Scatter
from convgen.ir.shapes import Shape
from convgen.measure.rival.ops import Context, NoRival, operation
from convgen.measure.rival.steps import Function, Tensor

_COLLAPSES: dict[type, Function] = {
    reductions.Maximum: torch.amax,
    reductions.Minimum: torch.amin,
    reductions.AnyTrue: torch.any,
    reductions.AllTrue: torch.all,
    reductions.LogSumExp: torch.logsumexp,
}
_COMBINATIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}


def _reduction(op: reductions.Reduction, at: Context) -> Function:
    axes, last = op.axes, tuple(range(-len(op.axes), 0))
    match op:
        case reductions.Cumsum():
            return lambda x: x.cumsum(axes[0])
        case reductions.LogSoftmax():
            return lambda x: x.log_softmax(axes[0])
        case reductions.RmsNorm(eps=eps):
            sizes = [at.shape[axis] for axis in axes]
            return lambda x: F.rms_norm(x.movedim(axes, last), sizes, eps=eps).movedim(last, axes)
        case reductions.Argmin():
            return lambda x: x.argmin(axes[0]).reshape(at.shape)
        case reductions.Product():
            return lambda x: x.movedim(axes, last).flatten(last[0]).prod(-1).reshape(at.shape)
        case reductions.Variance(correction=correction):
            return lambda x: x.var(axes, correction=correction).reshape(at.shape)
        case reductions.Sum(term="magnitude"):
            return lambda x: x.norm(1, axes).reshape(at.shape)
        case reductions.Sum(term=term):
            return lambda x: (x.square() if term == "square" else x).sum(axes).reshape(at.shape)
    return lambda x: _COLLAPSES[type(op)](x, axes).reshape(at.shape)


for _kind in (
    *_COLLAPSES,
    reductions.Sum,
    reductions.Product,
    reductions.Variance,
    reductions.Argmin,
    reductions.Cumsum,
    reductions.LogSoftmax,
    reductions.RmsNorm,
):
    operation.register(_kind, _reduction)


@operation.register
def _argsort(op: Argsort, at: Context) -> Function:
    return lambda x: x.argsort(dim=op.axis, descending=op.descending, stable=True).narrow(
        op.axis, 0, op.count
    )


@operation.register
def _one_hot(op: OneHot, at: Context) -> Function:
    classes = _counted(at.shape, op.axis, at.device)
    return lambda x: ((x == classes) | (x == classes - op.classes)).to(at.dtype)


@operation.register
def _pool_indices(op: MaxIndices, at: Context) -> Function:
    window = op.pool.window
    if not all(a == b <= size // 2 for (a, b), size in zip(window.padding, window.kernel, strict=True)):
        raise NoRival(f"PyTorch cannot pad {op}")
    geometry = (window.kernel, window.stride, window.before, window.dilation, op.pool.ceil_mode)
    return lambda x: getattr(F, f"max_pool{window.rank}d")(x, *geometry, return_indices=True)[1]


@operation.register
def _gather(op: Gather, at: Context) -> Function:
    def gather(x: Tensor, *indices: Tensor) -> Tensor:
        return F.pad(x.flatten(), (0, 1))[_places(op, x, indices)].expand(at.shape)

    return gather


@operation.register
def _scatter(op: Scatter, at: Context) -> Function:
    def scatter(x: Tensor, updates: Tensor, *indices: Tensor) -> Tensor:
        places, terms = (each.flatten() for each in torch.broadcast_tensors(_places(op, x, indices), updates))
        cells = F.pad(x.flatten(), (0, 1)).to(terms.dtype)
        if op.combination == "replace":
            return cells.scatter(0, places, terms)[:-1].reshape(at.shape)
        return cells.scatter_reduce(0, places, terms, _COMBINATIONS[op.combination])[:-1].reshape(at.shape)

    return scatter


def _places(op: Indexed, x: Tensor, indices: tuple[Tensor, ...]) -> Tensor:
    """In the flattened input. An index out of range, which PyTorch would refuse, points just past its end."""
    given, places, outside = dict(zip(op.axes, indices, strict=True)), 0, False
    for axis, size in enumerate(x.shape):
        index = given[axis].long() if axis in given else _counted(x.shape, axis, x.device)
        places, outside = places * size + index % size, outside | (index < -size) | (index >= size)
    return torch.where(torch.as_tensor(outside), x.numel(), places)


def _counted(shape: Shape, axis: int, device: str) -> Tensor:
    return torch.arange(shape[axis], device=device).reshape(-1, *[1] * (len(shape) - 1 - axis))
