"""What the guides say is refused, is: each entry of their lists has an example here."""

import re
from pathlib import Path

import pytest

from convgen.errors import SpecError
from convgen.frontends.source import read_source
from tests.frontends.graphs import model_of, onnx

DOCS = Path(__file__).parents[2] / "docs"
# These are folded, or spelt out in other ops first.
NEED_NO_CONVERTER = {"Constant", "Shape", "Size"}
NEED_NO_CONVERTER |= {"QLinearConv", "QLinearMatMul", "ConvInteger", "MatMulInteger"}
INPUTS = "(float[1, 2, 4, 4] x, int64[1] n) => (float[] y)"
CONSTANTS = {"one": [1.0], "zero": [0], "shape": [1, 2, 9, 9], "yes": True, "half": 0.5, "two": [1.0, 2.0]}
CONSTANTS |= {"scales": [1.0, 1.0, 2.0, 2.0], "first": [2.0, 1.0, 1.0, 1.0], "count": [3]}
CONSTANTS |= {"blocks": [[[[0.5] * 4] * 4] * 2]}

# The graph, and a part of the reason.
IN_ONNX = {
    "tensors of other widths": ("y = QuantizeLinear<output_dtype=5>(x, half)", "int16|INT16|output_dtype"),
    "scales by blocks": ("y = QuantizeLinear<block_size=1, axis=0>(x, blocks)", "block"),
    "a diagonal": ('y = Einsum<equation="abii->abi">(x)', "diagonal"),
    "an `output_shape` of its own, unless the indices come straight from a `MaxPool`": (
        "i = Cast<to=7>(x) y = MaxUnpool<kernel_shape=[2, 2], strides=[2, 2]>(x, i, shape)",
        "output_shape",
    ),
    "resizing an axis before the last three": ('y = Resize(x, "", first)', "before the last three"),
    "blending integers wider than eight bits": (
        'i = Cast<to=6>(x) y = Resize<mode="linear">(i, "", scales)',
        "add a cast",
    ),
    "training mode": (
        "y, m, v = BatchNormalization<training_mode=1>(x, two, two, two, two)",
        "training mode",
    ),
    "a mean of integers": ("y = ReduceMean(n)", "integers"),
    "a computed `K` or threshold": ("y, i = TopK(x, n)", "must be a constant"),
    "scattering a mean": ('y = ScatterElements<reduction="mean">(n, zero, n)', "'mean'"),
    "empty results": ("y = Slice(x, count, zero, count)", "empty"),
    "training mode and masks": ("y = Dropout(x, half, yes)", "training mode"),
    "types that no tensor can have": ("y = Cast<to=13>(x)", "UINT64"),
}
# The call, on a picture `x` and indices `i` of its shape, and the op that the error names.
IN_PYTORCH = {
    "`divisor_override`": ("F.avg_pool2d(x, 2, divisor_override=3)", "avg_pool2d"),
    "the indices of an adaptive pool whose windows differ": (
        "F.adaptive_max_pool2d(x, 3, True)[1]",
        "result 1",
    ),
    "blending integers": ("F.interpolate(x.byte(), 7, mode='bicubic')", "bicubic"),
    "a `scale_factor` on which PyTorch's kernels disagree": ("F.interpolate(x, None, 2.2)", "give a size"),
    "training mode": ("F.dropout(x, training=True)", "training mode"),
    "`median`, `cumprod` of over four cells": (
        "x.median(1)[0], x.flatten(2).cumprod(2)",
        "(?s)median.*cumprod",
    ),
    "reading through a computed mask": ("x[x > 0]", "index"),
    "a mean": ("x.scatter_reduce(1, i, x, 'mean')", "scatter_reduce"),
    "`include_self=False`": ("x.scatter_reduce(1, i, x, 'sum', include_self=False)", "scatter_reduce"),
    "gamma and Bessel functions, `erfinv`": ("x.lgamma(), x.i0(), x.erfinv()", "(?s)lgamma.*i0.*erfinv"),
    "`rrelu` in training": ("F.rrelu(x, training=True)", "rrelu"),
    "computed repeats": ("x.repeat_interleave(i[0, :, 0, 0], 1)", "repeat_interleave"),
}


def listed(page):
    """The entries in the last column of its table of ops."""
    table = re.search(r"^\| kind \| ops \|.*\n.*\n((?:\|.*\n)+)", (DOCS / page).read_text(), re.MULTILINE)[1]
    cells = (row.split("|")[-2].strip() for row in table.splitlines())
    return [entry for cell in cells for entry in cell.split("; ") if entry]


@pytest.mark.parametrize("entry", listed("onnx.md"))
def test_an_entry_for_onnx(entry):
    body, reason = IN_ONNX[entry]
    with pytest.raises(SpecError, match=reason):
        read_source(model_of(INPUTS, body, 21, **CONSTANTS))


@pytest.mark.parametrize("entry", listed("pytorch.md"))
def test_an_entry_for_pytorch(entry):
    torch, (call, named) = pytest.importorskip("torch"), IN_PYTORCH[entry]

    class Module(torch.nn.Module):
        def forward(self, x):
            return eval(call, {"F": torch.nn.functional, "x": x, "i": x.long()})

    with pytest.raises(SpecError, match=named) as caught:
        read_source(Module().eval(), (1, 2, 4, 4))
    assert "torch.compile" in str(caught.value)  # what the user can do


def test_the_guide_names_the_very_ops_of_onnx_that_are_not_taken():
    from convgen.frontends.onnx.definitions import is_defined
    from convgen.frontends.onnx.node import CONVERTERS

    ops = {
        each.name for each in onnx.defs.get_all_schemas() if not each.domain and onnx.defs.has(each.name, 23)
    }
    lacking = {op for op in ops - CONVERTERS.keys() if not is_defined(onnx.NodeProto(op_type=op), 23)}
    paragraph = re.search(r"these are not taken.*?\n\n", (DOCS / "onnx.md").read_text(), re.DOTALL)[0]
    assert set(re.findall(r"`(\w+)`", paragraph)) == lacking - NEED_NO_CONVERTER


def test_a_whole_kind_of_op_has_its_own_advice():
    with pytest.raises(SpecError, match=r"(?s)'NonZero'.*keep every cell under a mask.*extract_model"):
        read_source(model_of(INPUTS, "y = NonZero(x)"))
