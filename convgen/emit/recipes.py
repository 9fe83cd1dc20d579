"""Weight recipes as device functions. A cell's index flows back through the steps to the caller's tensors."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import mul

from convgen.emit.literals import double_literal, float_literal
from convgen.ir.dtypes import WITHIN_FLOAT32, DType
from convgen.ir.shapes import Shape, show, strides_of
from convgen.ir.weight import Weight
from convgen.program.records import Strided

# The types that a live tensor may have, by NumPy's names.
CUDA_TYPES = {dtype.numpy.name: dtype.cuda for dtype in DType}
CUDA_TYPES |= {"uint64": "unsigned long long"}
_NARROW = {dtype.numpy.name for dtype in WITHIN_FLOAT32}
# The compiler never fuses these, so each rounds as NumPy's does.
_ARITHMETIC = {
    "add": "__dadd_rn",
    "subtract": "__dsub_rn",
    "multiply": "__dmul_rn",
    "divide": "__ddiv_rn",
    "sqrt": "__dsqrt_rn",
}
_UNNAMED = "\0"

Index = Sequence[str]  # for each axis, a variable or "0"


@dataclass(frozen=True)
class Function:
    """It takes a coordinate for each axis that is longer than 1, and then a pointer for each of `keys`."""

    name: str
    keys: tuple[str, ...]


class Recipes:
    """The functions and tables of one file. Recipes that read alike share theirs."""

    def __init__(self, tensors: Mapping[str, Strided]) -> None:
        self.tensors = tensors
        self.tables: dict[tuple[int, ...], str] = {}
        self._names: dict[str, str] = {}  # by text

    @property
    def definitions(self) -> list[str]:
        return [text.replace(_UNNAMED, name) for text, name in self._names.items()]

    def function(self, recipe: Weight) -> Function:
        body = _Body(self, recipe)
        name = self._names.setdefault(body.text(), f"recipe_{len(self._names)}")
        return Function(name, tuple(body.pointers))

    def type_of(self, recipe: Weight) -> str:
        """One that holds its values exactly."""
        if recipe.step == "stored":
            dtype = self.tensors[recipe.key].dtype
            return "float" if dtype in _NARROW else CUDA_TYPES[dtype]
        if recipe.step == "full":
            return "float" if float(DType.FLOAT32.store(value := recipe.numbers[0])) == value else "double"
        types = set(map(self.type_of, recipe.operands))
        return types.pop() if len(types) == 1 and recipe.step not in (*_ARITHMETIC, "sum") else "double"


class _Body:
    """Steps that move cells are its lines. Any other ends it, and calls a function for each operand."""

    def __init__(self, recipes: Recipes, recipe: Weight) -> None:
        self._recipes, self._recipe, self._type = recipes, recipe, recipes.type_of(recipe)
        keys = dict.fromkeys(source.key for source in recipe.sources())
        self.pointers = {key: f"from{number}" for number, key in enumerate(keys)}
        self._lines: list[str] = []
        self._declared: list[str] = []  # for the next line
        self._variables = 0

    def text(self) -> str:
        recipe, tensors = self._recipe, self._recipes.tensors
        index: Index = [self._variable() if size > 1 else "0" for size in recipe.shape]
        parameters = [f"unsigned {name}" for name in index if name != "0"]
        parameters += [
            f"const {CUDA_TYPES[tensors[key].dtype]} *{name}" for key, name in self.pointers.items()
        ]
        while recipe.size and recipe.step in ("reshape", "transpose", "pad", "take"):
            recipe, index = self._before(recipe, index)
        self._say(f"return {self._value(recipe, index) if recipe.size else 0};")
        lines = "".join(f"    {line}\n" for line in self._lines)
        return f"__device__ __forceinline__ {self._type} {_UNNAMED}({', '.join(parameters)}) {{\n{lines}}}"

    def _before(self, recipe: Weight, index: Index) -> tuple[Weight, Index]:
        """The operand of a step, and the cell of it that the step moves to `index`."""
        (operand,), numbers, moved = recipe.operands, list(map(int, recipe.numbers)), list(index)
        match recipe.step:
            case "reshape":
                while operand.step == "reshape":
                    (operand,) = operand.operands
                moved = self._regrouped(index, recipe.shape, operand.shape)
            case "transpose":
                moved = [index[numbers.index(axis)] for axis in range(len(index))]
            case "pad":
                axis, before, _ = numbers
                moved[axis] = self._let(f"{index[axis]} - {before}" if before else index[axis])
                self._say(f"if ({moved[axis]} >= {operand.shape[axis]}) return 0;  // padding")
            case "take":
                axis, *taken = numbers
                cells = tuple(cell % operand.shape[axis] for cell in taken)
                moved[axis] = self._let(self._looked_up(cells, index[axis]))
        self._say(about=f"a cell of {show(operand.shape)}")
        return operand, moved

    def _regrouped(self, index: Index, shape: Shape, other: Shape) -> list[str]:
        """Axes fall into runs that have as many cells in both shapes. Each run is counted by itself."""
        ends = sorted({*accumulate(shape, mul)} & {*accumulate(other, mul)})

        def runs(sizes: Shape) -> list[list[int]]:
            found = defaultdict(list)
            for axis, cells in enumerate(accumulate(sizes, mul)):
                if sizes[axis] > 1:
                    found[bisect_left(ends, cells)].append(axis)
            return list(found.values())

        moved = ["0"] * len(other)
        for own, theirs in zip(runs(shape), runs(other), strict=True):
            flat = self._let(_offset([index[axis] for axis in own], _dense([shape[axis] for axis in own])))
            for axis, stride in zip(theirs, _dense([other[axis] for axis in theirs]), strict=True):
                quotient = f"{flat} / {stride}" if stride > 1 else flat
                moved[axis] = self._let(quotient if axis == theirs[0] else f"{quotient} % {other[axis]}")
        return moved

    def _looked_up(self, cells: tuple[int, ...], position: str) -> str:
        first, step = cells[0], cells[1] - cells[0] if len(cells) > 1 else 0
        if cells != tuple(first + step * n for n in range(len(cells))):
            tables = self._recipes.tables
            return f"{tables.setdefault(cells, f'TAKEN_{len(tables)}')}[{position}]"
        term = _offset([position], [abs(step)])
        return f"{first} {'-' if step < 0 else '+'} {term}" if first else term

    def _value(self, recipe: Weight, index: Index) -> str:
        match recipe.step:
            case "stored":
                return self._loaded(recipe.key, index)
            case "full":
                return (double_literal if self._type == "double" else float_literal)(recipe.numbers[0])
            case "eye":
                return f"{index[0]} == {index[1]}"
            case "concatenate":
                return self._chosen(recipe.operands, int(recipe.numbers[0]), index)
            case "sum":
                return self._summed(recipe.operands[0], int(recipe.numbers[0]), index)
        operands = (self._call(each, index[len(index) - len(each.shape) :]) for each in recipe.operands)
        return f"{_ARITHMETIC[recipe.step]}({', '.join(operands)})"

    def _loaded(self, key: str, index: Index) -> str:
        dtype, shape, strides = self._recipes.tensors[key]
        span = sum((size - 1) * abs(stride) for size, stride in zip(shape, strides, strict=True))
        is_plain = span < 2**32 and all(stride >= 0 for stride in strides)
        cell = f"{self.pointers[key]}[{_offset(index, strides, '' if is_plain else 'll')}]"
        return f"to_float({cell})" if dtype in _NARROW - {"float32"} else cell

    def _chosen(self, parts: Sequence[Weight], axis: int, index: Index) -> str:
        start, moved = 0, list(index)
        *earlier, last = (part for part in parts if part.size)
        for part in earlier:
            end = start + part.shape[axis]
            self._say(f"if ({index[axis]} < {end}) return {self._call(part, moved)};")
            start, moved[axis] = end, f"{index[axis]} - {end}"
        return self._call(last, moved)

    def _summed(self, terms: Weight, axis: int, index: Index) -> str:
        moved, axis = list(index), axis % len(terms.shape)
        moved.insert(axis, "term")
        self._say("double sum = 0;")
        loop = f"for (unsigned term = 0; term < {terms.shape[axis]}; ++term)"
        self._say(f"{loop} sum = __dadd_rn(sum, {self._call(terms, moved)});")
        return "sum"

    def _call(self, operand: Weight, index: Index) -> str:
        function = self._recipes.function(operand)
        coordinates = [each for each, size in zip(index, operand.shape, strict=True) if size > 1]
        return f"{function.name}({', '.join([*coordinates, *map(self.pointers.__getitem__, function.keys)])})"

    def _let(self, expression: str) -> str:
        if expression.isidentifier() or expression == "0":
            return expression
        self._declared.append(f"{(name := self._variable())} = {expression}")
        return name

    def _variable(self) -> str:
        self._variables += 1
        return f"i{self._variables - 1}"

    def _say(self, line: str = "", about: str = "") -> None:
        """After the variables that were declared since the last line, which are `about` something."""
        if self._declared:
            self._lines.append(f"const unsigned {', '.join(self._declared)};{about and f'  // {about}'}")
        self._declared = []
        self._lines += [line] if line else []


def _dense(sizes: Sequence[int]) -> Shape:
    return strides_of(tuple(sizes), tuple(range(len(sizes))))


def _offset(index: Index, strides: Sequence[int], suffix: str = "") -> str:
    terms = (
        name if stride == 1 and not suffix else f"{name} * {stride}{suffix}"
        for name, stride in zip(index, strides, strict=True)
        if name != "0" and stride
    )
    return " + ".join(terms) or "0"
