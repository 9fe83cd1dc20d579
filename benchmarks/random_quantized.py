"""The soak's draws of quantized layers. Each maker quantizes what it is given, unless that is eight bits."""

from random import Random
from typing import Any

from convgen.ir.dtypes import EIGHT_BITS, DType
from convgen.ir.graph import Graph, Node

Table = dict[str, Any]
WIDTHS = [3, 8, 16, 16, 24, 32, 32, 48, 64, 64, 96, 128, 144]
TYPES = [DType.INT8] * 3 + [DType.UINT8] * 2 + [DType.FLOAT8_E4M3FN]


class _Writer:
    """Layers in one eight-bit type. Each method gives the name of its last."""

    def __init__(self, random: Random, x: Node, graph: Graph) -> None:
        self.random, self.prefix, self.layers = random, f"q{len(graph.nodes)}.", list[Table]()
        self.dtype = x.dtype if x.dtype in EIGHT_BITS else random.choice(TYPES)
        self.zero_point = self.dtype.is_integer and random.random() < 0.7
        self.x = self.real(x.name if x.dtype in EIGHT_BITS else self.codes(x.name))

    def add(self, op: str, *sources: str, **keys: Any) -> str:
        name = f"{self.prefix}{len(self.layers)}"
        self.layers.append({"op": op, "name": name, "from": list(sources), **keys})
        return name

    def codes(self, source: str) -> str:
        axis = {"axis": 1} if self.random.random() < 0.05 else {}
        return self.add("quantize", source, dtype=str(self.dtype), zero_point=self.zero_point, **axis)

    def real(self, source: str) -> str:
        own = {"weights": source} if self.random.random() < 0.8 else {}
        return self.add("dequantize", source, zero_point=self.zero_point, **own)

    def rounded(self, source: str) -> str:
        return self.real(self.codes(source))

    def product(self, op: str, source: str, **keys: Any) -> str:
        random, is_integer = self.random, self.dtype.is_integer
        return self.add(
            op,
            source,
            weight_dtype=random.choice(["int8"] * 5 + ["uint8"]) if is_integer else str(self.dtype),
            weight_zero_point=is_integer and random.random() < 0.15,
            bias=random.random() < 0.8,
            algorithm="direct" if random.random() < 0.15 else "auto",
            activation=random.choice([None, None, "relu", "relu", "relu6", "leaky_relu", "silu"]),
            **keys,
        )

    def conv(self, source: str, width: int, sizes: tuple[int, ...] = (1, 1, 3), **keys: Any) -> str:
        size = self.random.choice(sizes)
        return self.product("conv", source, out_channels=width, kernel_size=size, padding=size // 2, **keys)

    def ending(self, source: str) -> list[Table]:
        if self.random.random() < 0.8:
            self.codes(source)
        return self.layers


def product(random: Random, x: Node, graph: Graph) -> list[Table]:
    writer, width, stride = _Writer(random, x, graph), random.choice(WIDTHS), random.choice([1, 1, 2])
    match random.choice(["dense"] * 4 + ["depthwise"] * 3 + ["grouped", "transposed", "linear"]):
        case "dense":
            mode = random.choice(["zeros"] * 6 + ["reflect", "replicate"])
            keys = {"stride": stride, "dilation": random.choice([1, 1, 1, 2]), "padding_mode": mode}
            y = writer.conv(writer.x, width, (1, 1, 2, 3, 3, 5, 7), **keys)
        case "depthwise" if len(x.shape) > 1 and isinstance(x.shape[1], int):
            y = writer.conv(writer.x, x.shape[1], (3, 3, 5), stride=stride, groups=x.shape[1])
        case "grouped":
            y = writer.conv(writer.x, width, groups=random.choice([2, 4]))
        case "transposed":
            keys = {"kernel_size": random.choice([2, 3]), "stride": 2, "groups": random.choice([1, 1, 2])}
            y = writer.product("conv_transpose", writer.x, out_channels=width, **keys)
        case _:
            y = writer.product("linear", writer.x, out_features=width)
    return writer.ending(y)


def residual(random: Random, x: Node, graph: Graph) -> list[Table]:
    """ONNX Runtime rounds each side of the sum, and NVIDIA's quantizer only the shortcut."""
    writer, projects = _Writer(random, x, graph), random.random() < 0.5
    width, stride = (
        (random.choice(WIDTHS), random.choice([1, 2])) if projects else (x.shape[1 % len(x.shape)], 1)
    )
    y = writer.conv(writer.rounded(writer.conv(writer.x, random.choice(WIDTHS), stride=stride)), width)
    y = writer.rounded(y) if random.random() < 0.7 else y
    shortcut = writer.rounded(writer.conv(writer.x, width, (1,), stride=stride)) if projects else writer.x
    y = writer.add("add", *random.sample([y, shortcut], 2), activation=random.choice([None, "relu"]))
    return writer.ending(
        writer.conv(writer.rounded(y), random.choice(WIDTHS), (1,)) if random.random() < 0.4 else y
    )


def between(random: Random, x: Node, graph: Graph) -> list[Table]:
    """A layer that is no product, between two pairs."""
    writer = _Writer(random, x, graph)
    window = {
        "kernel_size": random.choice([2, 3]),
        "stride": random.choice([1, 2]),
        "padding": random.choice([0, 1]),
    }
    match random.choice(["max_pool", "avg_pool", "global_avg_pool", "gate", "concat", "softmax"]):
        case "max_pool":
            y = writer.add("max_pool", writer.x, **window)
        case "avg_pool":
            y = writer.add("avg_pool", writer.x, **window, count_include_pad=random.random() < 0.5)
        case "gate":
            y = writer.add("mul", writer.x, writer.rounded(writer.add("sigmoid", writer.x)))
        case "concat":
            parts = (writer.codes(each) for each in (writer.x, writer.conv(writer.x, random.choice(WIDTHS))))
            y = writer.real(writer.add("concat", *parts))
        case op:
            y = writer.add(op, writer.x)
    return writer.ending(y)


MAKERS = [product, product, residual, between]
