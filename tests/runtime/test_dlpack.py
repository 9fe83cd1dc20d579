"""The DLPack reader against real producers, so that it and the stand-ins cannot share a misreading."""

import weakref

import numpy as np
import pytest

from convgen.ir.dtypes import DType
from convgen.runtime.gpu import dlpack
from convgen.runtime.gpu.libraries import Torch, library_of


def test_numpy():
    array = np.zeros((4, 6, 5), np.float16)[1:, ::-2].transpose(0, 2, 1)
    address, (ordinal, dtype, shape, strides) = dlpack.read(capsule := array.__dlpack__())
    assert (address, ordinal, shape, strides) == (array.ctypes.data, 0, (3, 5, 3), (30, 1, -10))
    assert dlpack.type_name(dtype) == "float16" and library_of(array) is None
    alive = weakref.ref(array)
    del array
    assert alive() is not None
    del capsule
    assert alive() is None


@pytest.mark.parametrize("dtype", list(DType))
def test_torch(dtype):
    torch = pytest.importorskip("torch")
    library = Torch(torch)
    tensor, start = library.empty(torch.zeros(1), (2, 3, 4), (12, 1, 3), dtype)
    view = tensor.requires_grad_(not dtype.is_integer)[1:]
    address, form = dlpack.read(capsule := library.export(view, None))
    form = dlpack.Form(*form)
    assert capsule and address == start + 12 * dtype.bytes and library_of(view) is None
    assert (form.shape, form.strides[1:]) == ((1, 3, 4), (1, 3)) and dlpack.is_type(form.dtype, dtype)
    library.copy(view, torch.ones_like(view))
    assert tensor[1].float().sum() == 12
