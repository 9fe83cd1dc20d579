import numpy as np

import convgen
from tests.support import conv, spec_of


def test_a_later_launch_may_fetch_packed_weights_before_it_waits():
    """The launch between them does not overlap, so the packing has ended."""
    spec = spec_of((1, 16, 2, 2), conv(16, 1, name="c", bias=False, algorithm="implicit_gemm"))
    net = convgen.compile(spec | {"layout": "channels_first"}, arch="sm_90", device="emulator")
    x, weight = np.arange(64, dtype=np.float16).reshape(1, 16, 2, 2), 2 * np.eye(16).reshape(16, 16, 1, 1)
    assert [group.family for group in net.program.groups].index("implicit_gemm") > 0
    np.testing.assert_array_equal(net.run({"input": x}, weights={"c.weight": weight}), 2 * x)
