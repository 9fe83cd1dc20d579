"""A stem whose windows do not overlap, as the plain matrix product that it is."""

from dataclasses import replace

from convgen.ir.conv import Conv
from convgen.ir.window import Window
from convgen.kernels.core.task import Task
from convgen.kernels.core.tensor import Tensor


def as_product(task: Task[Conv]) -> Task[Conv] | None:
    """The same layer, with each run of a window along x seen as the channels of one pixel.

    It is None unless the kernel equals its stride along x, with no padding there, and the runs are unbroken.
    """
    window, image = task.op.window, task.input
    if not (window.kernel[-1] == window.reach[-1] == window.stride[-1]) or any(window.padding[-1]):
        return None
    if image.channel_stride == 1 and image.strides[-1] == image.channels:
        return _with_runs_as_channels(task)
    if image.strides[-1] == 1 and window.rank < 3:
        return _with_runs_as_channels(_with_channels_as_depth(task))
    return None


def _with_runs_as_channels(task: Task[Conv]) -> Task[Conv]:
    op, image, window = task.op, task.input, task.op.window
    run = window.kernel[-1] * image.channels
    pixels = replace(
        image,
        shape=(image.shape[0], run, *image.sizes[:-1], task.output.sizes[-1]),
        strides=(image.strides[0], 1, *image.strides[2:-1], run),
    )
    narrow = replace(window, kernel=(*window.kernel[:-1], 1), stride=(*window.stride[:-1], 1))
    weight = op.weight.transpose(0, window.rank + 1, *range(1, window.rank + 1))
    weight = weight.reshape(op.out_channels, run, *narrow.kernel)
    return replace(task, op=replace(op, window=narrow, weight=weight), inputs=(pixels.named("input"),))


def _with_channels_as_depth(task: Task[Conv]) -> Task[Conv]:
    """A planar image is one channel with another spatial axis, all of which the window covers."""
    op, window = task.op, task.op.window
    deep = Window(
        (op.in_channels, *window.kernel),
        (1, *window.stride),
        (1, *window.dilation),
        ((0, 0), *window.padding),
    )
    return replace(
        task.mapped(lambda tensor: _with_new_axis(tensor, 2)),
        op=replace(op, window=deep, weight=op.weight.reshape(op.out_channels, 1, *deep.kernel)),
        inputs=(_with_new_axis(task.input, 1),),
    )


def _with_new_axis(tensor: Tensor, axis: int) -> Tensor:
    shape, strides = tensor.shape, tensor.strides
    return replace(
        tensor, shape=(*shape[:axis], 1, *shape[axis:]), strides=(*strides[:axis], 0, *strides[axis:])
    )
