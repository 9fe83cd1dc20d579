"""The parts of a generated .cu that the manifest's launches depend on, and that an edit must leave alone.

They are each kernel's constants and signature, and the host code. Comments and spacing do not count.
"""

import hashlib
import re

from convgen.emit.text import HOST_GUARD

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_KERNEL = re.compile(r'namespace\s+(\w+)_scope\s*\{(.*?)(extern\s+"C"\s+__global__[^{]*)', re.DOTALL)
_CONSTANT = re.compile(r"\bconstexpr\s+\w+\s+\w+\s*=[^;]*;")
_HOST = "the host code"

Geometry = dict[str, list[str]]


def geometry_of(source: str) -> Geometry:
    device_code, _, host_code = _COMMENT.sub("", source).partition(HOST_GUARD)
    geometry = {
        name: [
            " ".join(text.split()) for text in (*_CONSTANT.findall(_outside_braces(declarations)), signature)
        ]
        for name, declarations, signature in _KERNEL.findall(device_code)
    }
    return geometry | {_HOST: [hashlib.sha256(_squeezed(host_code).encode()).hexdigest()]}


def first_change(recorded: Geometry, source: str) -> str | None:
    present = geometry_of(source)
    for name, statements in recorded.items():
        kept = set(map(_squeezed, present.get(name, ())))
        for statement in statements:
            if _squeezed(statement) not in kept:
                return f"{_HOST} was changed" if name == _HOST else f"{name} no longer has `{statement}`"
    return None


def _outside_braces(code: str) -> str:
    """Without the bodies of helper functions, which are as free to edit as a kernel's."""
    count = 1
    while count:
        code, count = re.subn(r"\{[^{}]*\}", "", code)
    return code


def _squeezed(code: str) -> str:
    return "".join(code.split())
