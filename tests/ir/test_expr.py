import pickle

import pytest

from convgen.errors import SpecError
from convgen.ir.activations import ACTIVATIONS
from convgen.ir.expr import X, call
from convgen.ir.formulas import keeps_nan, parse_expr


def parsed(text):
    return parse_expr(text, ["x", "a"])


@pytest.mark.parametrize(
    ("text", "same"),
    [
        ("  x +\n\t1 ", "(x + 1.0)"),
        ("x * (1 / 4 - -2 ** 2)", "+x * 4.25"),
        ("x ** 3", "x * x * x"),
        ("x ** -0.5", "rsqrt(x)"),
        ("0 < x <= a", "(0 < x) & (x <= a)"),
        ("relu6(x)", "clip(x, max=6, min=0)"),
        ("leaky_relu(x)", "leaky_relu(x, 0.01)"),
        ("gelu(x, approximate='tanh')", "gelu_tanh(x)"),
    ],
)
def test_two_spellings_are_one_object(text, same):
    assert parsed(text) is parsed(same)


def test_the_two_zeros_stay_apart():
    assert parsed("x * 0") is not parsed("x * -0.0")


@pytest.mark.parametrize(
    ("text", "at", "words"),
    [
        ("x + y", "y", "no variable"),
        ("  2 * sigmod(x)", "sigmod", "did you mean 'sigmoid'"),
        ("1 + (x", "(", "never closed"),
        ("x + 2 x", "x", "syntax"),
        ("1 + (x ^ 2)", "x", "write **"),
        ("1 + (x if a else 1)", "x", "write where"),
        ("x > 0 & x < 1", "0", "each in parentheses"),
        ("1 + np.exp(x)", "np", "name alone"),
        ("1 + __import__('os')", "__", "no function"),
        ("x + 'text'", "'text", "will not do"),
        ("x + True", "True", "will not do"),
        ("x + 1j", "1j", "will not do"),
        ("1 + x[0]", "x", "will not do"),
        ("1 + where(x, 1)", "where", "where(condition, a, b)"),
        ("1 + elu(x, 1, alpha=2)", "elu", "elu(x, alpha)"),
        ("1 + relu(**x)", "relu", "relu(x)"),
        ("x # one\n + 1", "#", "not allowed"),
        ("x \N{MINUS SIGN} 1", "\N{MINUS SIGN}", "not allowed"),
        ("x + 9 ** 99", "9 **", "largest float32"),
        ("x + " + "9" * 400, "9" * 40, "largest float32"),
    ],
)
def test_an_error_points_at_its_cause(text, at, words):
    with pytest.raises(SpecError) as caught:
        parsed(text)
    message, shown, pointer = str(caught.value).split("\n")
    assert words in message
    assert shown[len(pointer) - 1 :].startswith(at)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (" ", "empty"),
        ("x + " * 10**6 + "x", "characters"),
        ("-" * 4000 + "x", "deeper"),
        ("x+" * 2000 + "x", "deeper"),
        ("x**" * 1300 + "x", "deeper"),
        ("abs(" * 150 + "x" + ")" * 150, "deeper"),
        ("(" * 1000 + "x" + ")" * 1000, "nested"),
        ("<".join(["x", *map(str, range(900))]), "operations"),
    ],
    ids=lambda text: text[:12],
)
def test_text_past_a_limit_is_refused(text, words):
    with pytest.raises(SpecError, match=words):
        parsed(text)


def test_no_walk_repeats_what_is_shared_or_recurses():
    expr = X
    for _ in range(2000):
        expr = call("mul", expr, expr)
    assert len(expr.then(expr).calls) == 4000
    assert pickle.loads(pickle.dumps(expr)) is expr
    assert pickle.loads(pickle.dumps(X)) == X
    assert len(repr(expr)) < 100_000


def test_which_expressions_keep_a_nan():
    assert all(keeps_nan(parsed(f"{name}(x)")) for name in ACTIVATIONS)
    assert not any(map(keeps_nan, map(parsed, ["where(x > 0, x, 0)", "x > 0", "a ** x", "x ** 0", "a"])))
