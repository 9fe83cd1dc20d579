"""What C and C++ may call a user's named sizes."""

import re
from collections.abc import Sequence

_KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char class co_await co_return
    co_yield compl concept const const_cast consteval constexpr constinit continue contract_assert decltype
    default delete do double dynamic_cast else enum explicit export extern false float for friend goto if
    inline int long mutable namespace new noexcept not not_eq nullptr operator or or_eq private protected
    public register reinterpret_cast requires restrict return short signed sizeof static static_assert
    static_cast struct switch template this thread_local throw true try typedef typeid typename typeof
    typeof_unqual union unsigned using virtual void volatile while xor xor_eq
"""
# Of the compilers, the standard headers and Windows. One that takes arguments does no harm.
_MACROS = """
    cdecl complex errno far hyper i386 imaginary interface linux math_errhandling near noreturn pascal small
    stderr stdin stdout unix
"""
# What templates/export/ declares where the sizes are in scope.
_OURS = """
    are_allowed are_usable chunk divisor_of first maps max_batch queue raise_shared_memory_limits run samples
    samples_of shape sizes slots spans stream takes weights workspace workspace_bytes
"""
_TAKEN = frozenset((_KEYWORDS + _MACROS + _OURS).split())
_EDGES_AND_TYPES = re.compile(r"(input|output)(_\d+)?(_bytes|_shape)?|\w+_t")


def c_names(names: Sequence[str], net: str) -> dict[str, str]:
    """Each name itself, or with `_size` after it if it is taken."""
    spelt: dict[str, str] = {}
    for name in names:
        is_taken = name in _TAKEN or name == f"{net}_weights_bytes" or _EDGES_AND_TYPES.fullmatch(name)
        spelling = f"{name}_size" if is_taken else name
        while spelling != name and spelling in (*names, *spelt.values()):
            spelling += "_size"
        spelt[name] = spelling
    return spelt
