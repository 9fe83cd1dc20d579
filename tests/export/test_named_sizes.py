"""One C export at many sizes, beside the Python executor."""

import ctypes
import itertools
import keyword
import re
from dataclasses import replace

import pytest

from benchmarks.families import EVERY_SAMPLE
from convgen.emit.c_launcher import launcher_text
from convgen.export.manifest import read_manifest
from convgen.frontends.spec.header import size_name
from tests.export.exports import Export, assert_same_work, build
from tests.export.standin_runtime import INVALID_VALUE, link, needs_nvcc, run
from tests.support import conv, layer, lowered, spec_of

pytestmark = needs_nvcc

INT_MAX = 2**31 - 1


def direct(*arguments, **keys):
    return conv(*arguments, algorithm="direct", **keys)


# Its names are a keyword, a macro and a parameter of ours.
NET = {
    "inputs": {"volume": [2, 8, "int", "linux", "stream"], "row": [2, 64, "stream"]},
    "sizes": {"int": {"typical": 12, "max": 4096, "multiple_of": 2}, "linux": 9, "stream": 40},
    "outputs": ["up", "row_out"],
    "dtype": "float16",
    "layout": "channels_last",
    "layers": [
        direct(16, 3, stride=2, padding="same", **{"from": "volume"}),
        direct(8, [1, 3, 2]),
        direct(24, 1),
        direct(4, 3, op="conv_transpose", stride=2, name="up"),
        direct(8, 5, name="row_out", **{"from": "row"}),
    ],
}
FIXED = spec_of([3, 2, "length"], direct(4, 3), fixed_batch=True, sizes={"length": 8})
BOUNDED = spec_of([5, 2, "length"], direct(4, 3), sizes={"length": 8, "batch": {"min": 4, "max": 7}})
BOUNDED["require"] = ["batch <= 100 // length"]


def exported(parent, name, spec, arch):
    """Overflow in the host's code traps."""
    program, folder = build(parent, name, spec, arch, "-Xcompiler=-ftrapv")
    assert read_manifest(folder).program == program
    return Export(program, link(folder / "net.so", folder / "net.o"), folder)


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    return exported(tmp_path_factory.mktemp("exports"), "named", NET, "sm_90")


def shape_of(export, output, batch, rank):
    shape = (ctypes.c_int64 * (rank + 1))(*[-7] * (rank + 1))
    status = getattr(export.library, f"{export.program.name}_{output}_shape")(batch, *export.sizes, shape)
    assert shape[rank] == -7
    return status, tuple(shape[:rank])


def test_c_takes_and_refuses_what_python_does(export):
    taken = 0
    ends = (-(2**31), -1, 0, 2**15, 2**30, INT_MAX)
    for sizes in itertools.product((2, 7, 4096, 4098, *ends), (4, 5, 33, *ends), (4, 5, 1001, *ends)):
        values = dict(zip(export.program.sizes.typical, sizes, strict=True))
        if not export.program.sizes.allow(values):
            refused, runtime = replace(export, sizes=sizes), export.runtime()
            assert refused.run(1) == refused.run(0) == INVALID_VALUE and not runtime.calls
            assert refused.bytes("workspace", 1) == refused.bytes("output_1", INT_MAX) == 0
            assert shape_of(refused, "output_1", 1, 3) == (INVALID_VALUE, (-7,) * 3)
            continue
        sized, taken = export.at(values), taken + 1
        assert_same_work(sized, 3)
        assert shape_of(sized, "output_0", 3, 5) == (0, (3, *sized.program.outputs["up"].shape[1:]))
        for batch in (0, 3, INT_MAX):
            assert sized.bytes("workspace", batch) == sized.program.workspace_bytes(batch)
            assert sized.bytes("input_1", batch) == batch * 64 * values["stream"] * 2
    assert taken > 10


def test_the_chunks_follow_the_sizes(export):
    sized = export.at({"int": 100, "linux": 51, "stream": 99})
    assert_same_work(sized, 2 * sized.program.max_batch + 5)


def test_bad_arguments_start_no_work(export):
    sized = export.at(export.program.sizes.typical)
    runtime, good = sized.runtime(), sized.pointers
    assert sized.run(-1) == sized.run(1, [*good[:-1], good[-2] + 256]) == INVALID_VALUE
    assert sized.library.named_output_0_shape(1, *sized.sizes, None) == INVALID_VALUE
    assert sized.run(0, [0] * len(good)) == 0 and not runtime.calls


@pytest.mark.slow
def test_a_fixed_or_bounded_batch(tmp_path):
    fixed = exported(tmp_path, "fixed", FIXED, "sm_75").at({"length": 11})
    limited = exported(tmp_path, "bounded", BOUNDED, "sm_75")
    bounded, longer = limited.at({"length": 11}), limited.at({"length": 20})
    assert_same_work(longer, 5)
    assert longer.run(6) == INVALID_VALUE
    assert_same_work(fixed, 1)
    assert_same_work(bounded, 7)
    assert shape_of(fixed, "output", 3, 3) == (0, (3, 4, 9))
    assert [fixed.run(0), fixed.run(1), bounded.run(3), bounded.run(8)] == [INVALID_VALUE] * 4
    assert bounded.run(0) == 0
    plain = (bounded.folder / "bounded.h").read_text()
    assert "bounded_workspace_bytes(int batch, int length);" in plain


def test_the_header_is_plain_c_and_states_the_rules(export, tmp_path):
    header = export.folder / "named.h"
    (tmp_path / "main.c").write_text(f'#include "{header}"\n')
    run("nvcc", "-Xcompiler=-std=gnu99,-Wall,-Werror", "-c", tmp_path / "main.c", "-o", tmp_path / "main.o")
    assert "int_size: from 1 to 4096, a multiple of 2" in header.read_text()
    assert re.search(r"stream_size - 4 >= 1: .*'row_out'", header.read_text())


@pytest.mark.slow
def test_a_rule_past_64_bits_refuses_every_call(tmp_path):
    spec = {**BOUNDED, "require": [f"length * {2**90} % 7 == 1"]}
    assert exported(tmp_path, "huge", spec, "sm_75").at({"length": 8}).run(4) == INVALID_VALUE


@pytest.mark.slow
def test_a_size_may_have_any_name_that_the_launcher_uses(tmp_path):
    def is_allowed(word):
        try:
            return size_name(word) and not keyword.iskeyword(word)
        except ValueError:
            return False

    code = re.sub("//.*", "", launcher_text(lowered({**NET, "name": "net"}, "sm_90").program))
    words = sorted(filter(is_allowed, {*re.findall(r"\w+", code), "maps", "errno", "stdin", "unix"}))
    words = [word for word in words if not re.search(r"_[3-9]|\d\d", word)]  # the first of each kind will do
    inputs = {f"x{n}": [1, 2, *words[n : n + 6]] for n in range(0, len(words), 6)}
    layers = [layer("relu", name, name=f"y{name}") for name in inputs]
    spec = {"inputs": inputs, "outputs": [f"y{name}" for name in inputs], "layers": layers}
    export = exported(tmp_path, "net", spec | {"sizes": dict.fromkeys(words, 2)}, "sm_90")
    assert_same_work(export.at({word: 1 + n % 5 for n, word in enumerate(words)}), 2)


@pytest.mark.slow
@pytest.mark.parametrize("sample", [each for each in EVERY_SAMPLE if each.named], ids=lambda each: each.name)
def test_every_family_exports(sample, tmp_path):
    export = exported(tmp_path, sample.name, sample.spec, sample.arch or "sm_80")
    sizes = export.program.sizes
    for wanted in (1, 2, 15, 64, 131):
        values = sizes.nearest({each.name: wanted + axis for axis, each in enumerate(sizes)})
        assert_same_work(export.at(values), 3)
