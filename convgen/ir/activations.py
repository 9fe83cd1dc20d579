"""The activations. A line here gives one its layer, its keys, its CUDA function and its error bound."""

from math import inf

# The formula in x, and the default of each other variable in it.
ACTIVATIONS: dict[str, tuple[str, dict[str, float]]] = {
    "relu": ("maximum(x, 0)", {}),
    "clip": ("minimum(maximum(x, min), max)", {"min": -inf, "max": inf}),
    "relu6": ("clip(x, 0, 6)", {}),
    "leaky_relu": ("prelu(x, negative_slope)", {"negative_slope": 0.01}),
    "sigmoid": ("1 / (1 + exp(-x))", {}),
    "silu": ("x / (1 + exp(-x))", {}),
    "gelu": ("0.5 * x * (1 + erf(x * 0.7071067811865476))", {}),
    "gelu_tanh": ("0.5 * x * (1 + tanh(0.7978845608028654 * (x + 0.044715 * x * x * x)))", {}),
    "hardswish": ("x * (relu6(x + 3) * (1 / 6))", {}),
    "hardsigmoid": ("clip(alpha * x + beta, 0, 1)", {"alpha": 1 / 6, "beta": 0.5}),
    "elu": ("where(x < 0, alpha * expm1(x), x)", {"alpha": 1.0}),
    "celu": ("where(x < 0, alpha * expm1(x / alpha), x)", {"alpha": 1.0}),
    "selu": ("1.0507009873554805 * elu(x, 1.6732632423543772)", {}),
    "softsign": ("x / (1 + abs(x))", {}),
    "threshold": ("where(x <= threshold, value, x)", {"threshold": 0.0, "value": 0.0}),
    "hardshrink": ("where(abs(x) <= lambd, 0, x)", {"lambd": 0.5}),
    "softshrink": ("x - clip(x, -lambd, lambd)", {"lambd": 0.5}),
    "tanhshrink": ("x - tanh(x)", {}),
    "logsigmoid": ("-softplus(-x)", {}),
    "softplus": ("maximum(x, 0) + log1p(exp(-abs(x)))", {}),
    "mish": ("x * tanh(softplus(x))", {}),
    **{name: (f"{name}(x)", {}) for name in ("tanh", "erf", "exp", "sqrt")},
}
