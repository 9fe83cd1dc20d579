"""The side of a `standin` test that runs in the other process."""

import gc
import os
import sys

import numpy as np

import convgen
from convgen.checkpoint import seeded_checkpoint
from convgen.frontends.spec.build import build_spec
from convgen.runtime.gpu import device, driver, libraries
from tests.standin import driver as standin
from tests.standin import libraries as standin_libraries
from tests.standin.system import GLOBAL, system
from tests.support import conv, layer, spec_of

SHAPE = (2, 4, 3, 5)
CHANNELS_LAST = (0, 2, 3, 1)
ONE = spec_of(SHAPE, conv(4, 3, padding=1, algorithm="direct"))
THREE = spec_of(SHAPE, *[conv(4, 3, padding=1, algorithm="direct")] * 3)
FORK = spec_of(
    SHAPE,
    conv(4, 3, padding=1, algorithm="direct", name="a", **{"from": "x"}),
    layer("add", "a", "y", name="b"),
    outputs=["a", "b"],
    inputs={"x": list(SHAPE), "y": list(SHAPE)},
)
del FORK["input"]


def run(test, arguments, card):
    """After every test: the driver was never misused, the thread is as it was, and nothing is left behind."""
    gc.collect()  # what a failed test left
    gc.freeze()
    os.environ.update(card.variables())
    system.reset()
    for cached in (driver.device_count, device.open_gpu, libraries._library_for, libraries._adapted):
        cached.cache_clear()
    try:
        test(**arguments)
    except BaseException as error:
        raise AssertionError(
            f"the driver's complaints: {system.complaints}; fault: {system.fault}"
        ) from error
    assert not system.complaints, system.complaints
    assert (system.thread.contexts, system.thread.mode) == ([], GLOBAL)
    if not system.fault:
        assert not standin.leaks(), standin.leaks()


def library(name):
    """A fresh stand-in for "torch" or "cupy", where an import would find it."""
    made, sys.modules[name] = getattr(standin_libraries, name)()
    return made


def weights_of(spec):
    graph = build_spec(spec).graph
    return seeded_checkpoint(graph.stored_weights, graph.dtype)


def net_of(spec, **options):
    return convgen.compile(spec, weights_of(spec), **options)


def values(seed=0, shape=SHAPE, dtype=np.float16):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def assert_right(net, x, y):
    """Bit for bit what the emulator alone gives, which other tests hold against the oracle."""
    twin = net_of(net.spec.tables, device="emulator", arch=net.program.arch)
    expected = twin(**x) if isinstance(x, dict) else twin(x)
    for name, wanted in expected.items() if isinstance(y, dict) else [(None, expected)]:
        got = y[name] if name else y
        assert np.isfinite(wanted).all() and got.dtype == wanted.dtype
        np.testing.assert_array_equal(got, wanted)
