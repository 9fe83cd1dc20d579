"""A net's text is compiled a few kernels at a time, side by side."""

import os
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import reduce

from convgen.errors import CompileError
from convgen.nvrtc import Binary

KERNELS_PER_UNIT = 4  # each unit parses the helpers again
MOST_THREADS = 8  # each takes a few hundred megabytes

_SCOPE = re.compile(r"^namespace (\w+)_scope \{$.*?^}  // namespace \1_scope$", re.DOTALL | re.MULTILINE)
# An edit's macro would reach the kernels after it.
_DIRECTIVE = re.compile(r"^\s*#(?!pragma)", re.MULTILINE)


def compiled_in_units(source: str, compile: Callable[[str], Binary]) -> Binary:
    scopes = list(_SCOPE.finditer(source))
    if len(scopes) <= KERNELS_PER_UNIT or any(_DIRECTIVE.search(scope[0]) for scope in scopes):
        return compile(source)

    def compile_unit(first: int) -> Binary:
        """The other kernels become empty lines, so that a fault still names its line of the file."""
        own, pieces, end = scopes[first : first + KERNELS_PER_UNIT], list[str](), 0
        for scope in scopes:
            pieces += source[end : scope.start()], scope[0] if scope in own else "\n" * scope[0].count("\n")
            end = scope.end()
        return compile("".join(pieces) + source[end:])

    try:
        with ThreadPoolExecutor(min(os.cpu_count() or 1, MOST_THREADS)) as threads:
            return reduce(Binary.beside, threads.map(compile_unit, range(0, len(scopes), KERNELS_PER_UNIT)))
    except CompileError:  # an edited kernel may use another's names
        return compile(source)
