import re
from itertools import product

import numpy as np
import pytest

from benchmarks.families import SAMPLES
from convgen.ir.dtypes import DType
from convgen.kernels.core.axes import split_axis
from convgen.kernels.core.tensor import Tensor
from tests.support import lowered

IMAGE = Tensor.dense("", (2, 6, 4, 5), DType.FLOAT16, (0, 2, 3, 1)).named("input")
VIEWS = {
    "whole": IMAGE,
    "cropped": IMAGE.sliced(3, 1, 2, step=2),
    "flipped": IMAGE.sliced(2, 3, 4, step=-1),
    "transposed": IMAGE.with_channel_axis(2),
    "split": split_axis(IMAGE, 2, 2),
    "broadcast": IMAGE.sliced(2, 0, 1).broadcast(IMAGE.shape),
}


@pytest.mark.parametrize("view", VIEWS)
def test_a_views_offsets_use_the_names_of_its_tensor(view):
    tensor = VIEWS[view]
    constants = {name: stride for stride, name in IMAGE.stride_names}
    for sample, channel, *cell in product(*map(range, tensor.shape)):
        expected = np.dot((sample, channel, *cell), tensor.strides)
        row = sample * tensor.pixels + int(np.ravel_multi_index(cell, tensor.sizes))
        assert tensor.at()(row=row, channel=channel, **constants) == expected
        assert tensor.index(sample, channel, *cell)(**constants) == expected


def test_offsets_read_as_a_person_writes_them():
    assert str(IMAGE.at("first + i", "0")) == "(first + i) * INPUT_X_STRIDE"
    assert str(IMAGE.index("n", "c", 0, "x")) == "n * INPUT_SAMPLE_STRIDE + c + x * INPUT_X_STRIDE"


@pytest.mark.parametrize("name", ["direct", "gemm_phases", "stem_7x7", "grouped_4"])
def test_a_kernel_declares_just_the_strides_that_it_uses(name):
    code = lowered(next(sample.spec for sample in SAMPLES if sample.name == name)).device_code
    declared = re.findall(r"\w+_STRIDE(?= =)", code)
    assert "INPUT_SAMPLE_STRIDE" in declared
    assert sorted(declared) == sorted(set(re.findall(r"\w+_STRIDE\b(?! =)", code)))
