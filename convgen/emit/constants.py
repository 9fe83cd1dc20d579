"""A template names every size and index that some layer needs. A kernel keeps those that it reads."""

import re
from dataclasses import dataclass, field

from convgen.emit.scanning import bare

_CONSTANTS = re.compile(r"(\s*(?:constexpr|const) \w+(?: long)* )(\w+ = [^;{}]*)(;(?:\s*//.*)?)")
_SHORT_LAMBDA = re.compile(r"\s*const auto (\w+) = \[&?\]\([^()]*\) \{[^{}]*\};(?:\s*//.*)?")
_NEXT_DECLARATOR = re.compile(r", (?=\w+ = )")
_CALL = re.compile(r"\b(?!(?:sizeof|int|unsigned|min|max)\()\w+\(|>\(|\+\+|--")
_TOKEN = re.compile(r"[{}]|(?<![\w.])(?<!\w::)[A-Za-z_]\w*")


@dataclass
class _Block:
    """The names in the rest of a block, from the line at hand down."""

    read: set[str] = field(default_factory=set)
    declared: set[str] = field(default_factory=set)


def without_unread_constants(kernel: str) -> str:
    """Reads from the last line up, so that a constant which only an unread one needs goes too."""
    blocks = [_Block()]

    def read(code: str) -> None:
        for token in reversed(_TOKEN.findall(bare(code))):
            if token == "}":
                blocks.append(_Block())
            elif token == "{":
                inner = blocks.pop()
                blocks[-1].read |= inner.read
            else:
                blocks[-1].read.add(token)

    lines: list[str] = []
    for line in reversed(kernel.split("\n")):
        if (found := _SHORT_LAMBDA.fullmatch(line)) and found[1] not in blocks[-1].read:
            continue
        if not (found := _CONSTANTS.fullmatch(line)):
            read(line)
            lines.append(line)
            continue
        opening, declarators, ending = found.groups()
        kept: list[str] = []
        for declarator in reversed(_NEXT_DECLARATOR.split(declarators)):
            name, _, value = declarator.partition(" = ")
            # A call may do more than give a value, and a name that is declared twice must not compile.
            if name in blocks[-1].read or _CALL.search(value) or name in blocks[-1].declared:
                blocks[-1].read.discard(name)
                blocks[-1].declared.add(name)
                read(opening + value)
                kept.insert(0, declarator)
        if kept:
            lines.append(opening + ", ".join(kept) + ending)
    return "\n".join(reversed(lines))
