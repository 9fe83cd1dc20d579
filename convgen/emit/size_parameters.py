"""A kernel's named numbers. A fixed one is a constant, and an open one a parameter of the same name."""

import re
from collections.abc import Mapping

from convgen.emit.scanning import bare
from convgen.ir.shapes import Shape, extent, is_open
from convgen.ir.size import Size
from convgen.program.records import Divisor

_LAST_PARAMETER = "    int batch)\n"


class Constants:
    """`constants` in a template. One serves one kernel."""

    def __init__(self, open_sizes: Mapping[str, Size]) -> None:
        self._open = dict(open_sizes)

    def __call__(self, c_type: str = "int", /, **values: Size | int) -> str:
        """The declaration of those that are fixed."""
        fixed = []
        for name, value in values.items():
            if not is_open(number := extent(value)):
                fixed.append(f"{name} = {number}")
            elif self._open.setdefault(name, Size.of(number)).expanded != Size.of(number).expanded:
                raise AssertionError(f"{name} names two sizes")
        return f"constexpr {c_type} {', '.join(fixed)};" if fixed else _NOTHING

    def counts(self, name: str, sizes: Shape) -> Shape:
        """Those of the spatial axes, to divide by. An open one that has no name gets one, as in `NAME_X`."""

        def named(axis: str, size: int) -> int:
            if not is_open(size) or str(size) in self._open:
                return size
            self(**{f"{name}_{axis}": size})
            return extent(Size.of(size).alias(f"{name}_{axis}", least=1))

        return tuple(map(named, "ZYX"[-len(sizes) :], sizes))

    def passed_to(self, kernel: str) -> tuple[str, list[Size | Divisor]]:
        """The kernel with a parameter for each open size that it reads, and the arguments for those."""
        kernel = re.sub(f"^ *{_NOTHING}.*\n", "", kernel, flags=re.MULTILINE)
        if not self._open:
            return kernel, []
        code = bare(kernel)
        words, divisors = set(re.findall(r"\w+", code)), set(re.findall(r"[/%]=? (\w+)", code))
        read = {name: size for name, size in self._open.items() if name in words}
        parameters = "".join(
            f"    const {'Divisor' if name in divisors else 'int'} {name},\n" for name in read
        )
        arguments = [Divisor(size) if name in divisors else size for name, size in read.items()]
        return kernel.replace(_LAST_PARAMETER, parameters + _LAST_PARAMETER), arguments


_NOTHING = "// all open"  # a line that starts so is dropped
