import re

import pytest

from benchmarks.families import SAMPLES
from convgen.emit.constants import without_unread_constants
from convgen.emit.helpers import helpers_for
from convgen.emit.scanning import bare
from convgen.nvrtc import compile_cuda
from convgen.program.target import PORTABLE
from tests.support import layer, lowered, spec_of


def helpers(kernel):
    program = lowered(spec_of([1, 4], layer("relu"))).program
    return helpers_for(
        [kernel], program=program, target=PORTABLE, element_types={"float"}, mma_types=[], functions=[]
    )


def test_a_helper_brings_what_it_needs_first_and_its_own_comment():
    text = helpers("all_nan(splat<2>(x));")
    defined = re.findall(r"(?m)^template <.*?\b(Floats|each|splat|count_nans|all_nan|load)(?= \{|\()", text)
    assert defined == ["Floats", "each", "splat", "count_nans", "all_nan"]
    assert "// Floats whose element i" in text and "Memory" not in text and "Watch" not in text


def test_a_comment_a_string_a_member_or_a_variable_is_no_use_of_a_helper():
    assert helpers('int store = ring.arrive(1);  // load(x)\nasm("pin(y)");') == ""


@pytest.mark.parametrize(
    ("kernel", "kept"),
    [
        ("constexpr int A = 1, B = A, C = min(B, 2);\nuse(B);", "constexpr int A = 1, B = A;\nuse(B);"),
        ("const int a = 1;\nconst int b = a;  // b\nuse(t.b, T::b);", "use(t.b, T::b);"),
        ("{\nconst int a = 1;\n}\nuse(a);", "{\n}\nuse(a);"),
        ("const int a = 1;\n{\nconst int a = 2;\nuse(a);\n}", "{\nconst int a = 2;\nuse(a);\n}"),
        ("const int a = 1;\nconst auto f = [&](int i) { return g(a, i); };\nuse(b);", "use(b);"),
        ("const auto f = [&](int i) { return i; };\nuse(f);", None),
        ("const int a = 1;\nconst int a = 2;\nuse(a);", None),
        ("const int a = 1;\nif (x) { use(a); }", None),
        ("const int a = arrive(), b = load<1>(p), c = n++;", None),
    ],
)
def test_a_constant_stays_if_it_is_read_or_may_do_something(kernel, kept):
    assert without_unread_constants(kernel) == (kept or kernel)


@pytest.mark.parametrize("sample", SAMPLES[::6], ids=lambda sample: sample.name)
def test_a_file_calls_each_function_that_it_defines_and_draws_no_warning(sample):
    arch = sample.arch or "sm_80"
    code = lowered(sample.spec, arch).device_code
    assert "nv_diag" not in code and "warning" not in compile_cuda(code, arch).log
    definition = r"(?m)^(?:template <.*?> )?__device__ [^(]*?(\w+)\("
    bodies = re.sub(definition, "", bare(code))
    used = re.findall(r"\w+(?=[(<])|(?<=<)\w+", bodies)  # called, or given to a template
    assert set(re.findall(definition, code)) <= set(used)
