"""A spec for each of the four ops, which serves every batch and every spatial size."""

from dataclasses import dataclass, field, replace
from typing import Any

from convgen.ir.shapes import Shape
from convgen.torch_backend.training.layer import Layer

_AXES = ("depth", "height", "width")
WEIGHTS = ("layer.weight", "layer.bias")


@dataclass(frozen=True)
class Job:
    """One op at one size."""

    name: str
    keys: dict[str, Any]  # of its layer
    operands: dict[str, Shape]
    result: Shape
    # A spec's sizes all come from its inputs. So an input that nothing reads has these, each up to its limit.
    unread: dict[str, tuple[int, int]] = field(default_factory=dict)
    # The same layer where the stride divides the result's sizes, which Hopper's kernel needs to know.
    even: "Job | None" = None
    # On each axis, the windows that stand for no cell of `dy`. A spec takes their number from its first size.
    idle_windows: Shape = ()

    @property
    def shapes(self) -> dict[str, Shape]:
        """Of all the inputs."""
        unread = (next(iter(self.operands.values()))[0], *(size for size, _ in self.unread.values()))
        return self.operands | ({"unread": unread} if self.unread else {})

    @property
    def kind(self) -> str:
        """Equal for the jobs that one spec serves."""
        return repr(
            (self.name, self.keys, self.idle_windows, [(len(x), x[1]) for x in self.operands.values()])
        )

    def spec(self, dtype: str, channels_last: bool) -> dict[str, Any]:
        """This size is its typical one."""
        inputs: dict[str, list[int | str]] = {}
        sizes: dict[str, object] = {
            name: {"typical": n, "max": most} for name, (n, most) in self.unread.items()
        }
        for input, (batch, channels, *spatial) in self.operands.items():
            names = _names(input, len(spatial))
            inputs[input] = [batch, channels, *names]
            sizes |= dict(zip(names, spatial, strict=True))
        return {
            "name": self.name,
            "inputs": inputs | ({"unread": [batch, *self.unread]} if self.unread else {}),
            "sizes": sizes,
            "dtype": dtype,
            "layout": "channels_last" if channels_last else "channels_first",
            "layers": [{"name": "layer", "from": list(self.operands), **self.keys}],
        }


def conv(x: Shape, weight: Shape, bias: Shape | None, layer: Layer) -> Job:
    keys = {"op": "conv", "out_channels": weight[0], "bias": bias is not None}
    keys |= _window(layer, weight[2:]) | {"padding_mode": layer.padding_mode}
    return Job(f"conv{len(x) - 2}d", keys, {"x": x}, layer.conv_shape(x, weight))


def conv_transpose(x: Shape, weight: Shape, bias: Shape | None, extra: Shape, layer: Layer) -> Job:
    """The cells that a stride leaves over differ from size to size, so their number has a name."""
    keys = {"op": "conv_transpose", "out_channels": weight[1] * layer.groups, "bias": bias is not None}
    keys |= _window(layer, weight[2:])

    def padded_by(cells: Shape) -> Job:
        shape = layer.transposed_shape(x, weight, cells)
        return Job(f"conv_transpose{len(x) - 2}d", keys | {"output_padding": list(cells)}, {"x": x}, shape)

    job, written, unread, even = padded_by(extra), list[int | str](), dict[str, tuple[int, int]](), []
    for name, more, stride, size in zip(
        _names("spare", len(extra)), extra, layer.stride, job.result[2:], strict=True
    ):
        whole_strides = more - more % stride
        written.append(f"{name} + {whole_strides} - 1" if stride > 1 else more)
        unread |= {name: (more % stride + 1, stride)} if stride > 1 else {}
        even.append(whole_strides + (more - size) % stride)
    if not unread:
        return job
    return replace(job, keys=keys | {"output_padding": written}, unread=unread, even=padded_by(tuple(even)))


def conv_weight_grad(x: Shape, dy: Shape, kernel: Shape, is_wide: bool, layer: Layer) -> Job:
    keys = {"op": "conv_weight_grad", "padding_mode": layer.padding_mode, **_window(layer, kernel)}
    shape = layer.weight_shape(x, dy, kernel)
    idle = tuple(n // stride for n, stride in zip(layer.spare_cells(x, shape, dy), layer.stride, strict=True))
    return Job("conv_weight_grad", keys | _result(is_wide), {"x": x, "dy": dy}, shape, idle_windows=idle)


def conv_bias_grad(dy: Shape, is_wide: bool, layer: Layer) -> Job:
    return Job("conv_bias_grad", {"op": "conv_bias_grad", **_result(is_wide)}, {"dy": dy}, (dy[1],))


def _window(layer: Layer, kernel: Shape) -> dict[str, Any]:
    return {
        "kernel_size": list(kernel),
        "stride": list(layer.stride),
        "dilation": list(layer.dilation),
        "padding": [list(pair) for pair in zip(layer.before, layer.after, strict=True)],
        "groups": layer.groups,
    }


def _result(is_wide: bool) -> dict[str, Any]:
    return {"dtype": "float32"} if is_wide else {}


def _names(input: str, rank: int) -> list[str]:
    return [f"{input}_{axis}" for axis in _AXES[-rank:]]
