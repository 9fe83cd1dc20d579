from convgen.frontends.spec.build import build_spec
from tests.support import conv, spec_of


def gradient_spec(x, outputs, kernel_size, dtype="float16", layout="channels_last", result=None, **keys):
    """The gradient of a convolution of `x`. `result` is its type."""
    window = {key: value for key, value in keys.items() if key != "algorithm"}
    dy = build_spec(spec_of(x, conv(outputs, kernel_size, **window))).graph["0"].shape
    layer = {"name": "dw", "op": "conv_weight_grad", "from": ["x", "dy"], "kernel_size": kernel_size, **keys}
    layers = [layer | ({"dtype": result} if result else {})]
    return {"inputs": {"x": list(x), "dy": list(dy)}, "dtype": dtype, "layout": layout, "layers": layers}


def named(spec):
    """With a name of its own for each spatial axis."""
    inputs, sizes = {}, {}
    for name, shape in spec["inputs"].items():
        own = {f"{name}{axis}": size for axis, size in enumerate(shape[2:])}
        inputs[name], sizes = [*shape[:2], *own], sizes | own
    return {**spec, "inputs": inputs, "sizes": sizes}


def sizes_of(spec, *sizes):
    """The values that `named` needs for an `x` of these sizes."""
    keys = {key: spec["layers"][0][key] for key in spec["layers"][0].keys() - {"name", "op", "from", "dtype"}}
    x, dy = spec["inputs"].values()
    return named(gradient_spec([*x[:2], *sizes], dy[1], **keys))["sizes"]
