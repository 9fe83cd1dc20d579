"""A net of many kernels is compiled in several units."""

import numpy as np
import pytest

import convgen
from benchmarks.machine_code import code_sections
from convgen.nvrtc import compile_cuda
from convgen.runtime.selection import compile_for
from tests.support import layer, spec_of

POOLS = spec_of((1, 2, 12), *[layer("max_pool", kernel_size=2, stride=1)] * 6)
FIRST, LAST = "namespace net_pool_0_scope {", "namespace net_pool_5_scope {"


@pytest.fixture(scope="module")
def net():
    return convgen.compile(POOLS, device="emulator")


def test_units_give_the_machine_code_of_the_whole(net):
    cubins = {kernel.cubin for kernel in net.kernels}
    apart = [code for cubin in cubins for code in code_sections(cubin)]
    assert len(cubins) == 2 and all(kernel.registers for kernel in net.kernels)
    assert sorted(apart) == sorted(code_sections(compile_cuda(net.source, "sm_80").cubin))
    x = np.arange(24.0).reshape(1, 2, 12)
    np.testing.assert_array_equal(net(x), x[..., 6:])


@pytest.mark.parametrize(
    ("first", "last"),
    [("#define SHARED 1", ""), ("constexpr int SHARED = 1;", "static_assert(net_pool_0_scope::SHARED);")],
)
def test_kernels_that_an_edit_ties_together_are_compiled_together(net, first, last):
    edited = net.source.replace(FIRST, f"{FIRST}\n{first}").replace(LAST, f"{LAST}\n{last}")
    assert edited != net.source and not compile_for("emulator", net.program, edited).elsewhere
