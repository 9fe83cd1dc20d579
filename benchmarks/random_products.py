"""Seeded random specs of products of computed tensors: `matmul`, `attention`, and its spelling."""

from random import Random
from typing import Any

Table = dict[str, Any]

LENGTHS = [1, 2, 7, 15, 16, 17, 31, 32, 33, 48, 64, 65, 77, 130]
DEPTHS = [1, 3, 4, 8, 12, 16, 24, 40, 64, 80, 136]
MASKS = ["bool", "float16", "float32"]


def random_product(seed: int) -> Table:
    """Its one input is cut into operands, which so lie in any order and at any alignment."""
    random = Random(f"products {seed}")
    queries, keys = random.choices(LENGTHS, k=2)
    depth, columns = random.choices(DEPTHS, k=2)
    heads, layers = random.choice([1, 2, 4]), list[Table]()
    side = max(queries, keys, depth, columns) + random.choice([0, 0, 1, 8])

    def cut(name: str, *shape: int) -> str:
        turning = [{"op": "transpose", "dim0": 2, "dim1": 3}] if random.random() < 0.4 else []
        steps = turning + [
            {
                "op": "slice",
                "axis": axis,
                "start": (start := random.choice([0, 0, whole - size])),
                "stop": start + size,
            }
            for axis, (size, whole) in enumerate(zip(shape, (heads, side, side), strict=True), start=1)
        ]
        steps[0]["from"], steps[-1]["name"] = "input", name
        layers.extend(steps)
        return name

    def masks() -> list[str]:
        if random.random() < 0.5:
            return []
        cut("cells", *(random.choice([1, size]) for size in (heads, queries, keys)))
        dtype = random.choice(MASKS)
        layers.append(
            {
                "op": "elementwise",
                "name": "mask",
                "expr": "x > 0" if dtype == "bool" else "2 * x",
                "dtype": dtype,
            }
        )
        return ["mask"]

    kind, shared = random.choice(["matmul", "attention", "attention", "spelled"]), random.choice([1, heads])
    q = cut("q", heads, queries, depth)
    if kind == "attention":
        shared = random.choice([shared, min(heads, 2)])
        sources = [q, cut("k", shared, keys, depth), cut("v", shared, keys, columns), *masks()]
        layers.append({"op": "attention", "from": sources, "is_causal": random.random() < 0.4})
    else:
        layers.append({"op": "matmul", "name": "scores", "from": [q, cut("k", shared, depth, keys)]})
    if kind == "spelled":
        for mask in masks():
            layers.append({"op": "add", "from": ["scores", mask]})
        layers.append({"op": "softmax", "name": "shares", "axis": -1})
        shares = "shares"
        if any(each.get("name") == "mask" for each in layers) and random.random() < 0.5:
            gate = {"from": {"x": "shares", "m": "mask"}, "expr": "where(m > 0, x, 0)"}
            layers.append({"op": "elementwise", "name": (shares := "gated"), **gate})
        layers.append({"op": "matmul", "from": [shares, cut("v", shared, keys, columns)]})
    if random.random() < 0.3:
        layers[-1]["activation"] = random.choice(["relu", "silu"])
    return {
        "name": "soak",
        "input": [random.randint(1, 2), heads, side, side],
        "dtype": random.choice(["float16", "float16", "bfloat16", "tfloat32", "float32"]),
        "layout": random.choice(["channels_first", "channels_first", "channels_last"]),
        "layers": layers,
    }
