"""A template names every size and index that some layer needs. A kernel keeps those that it reads."""

import re

from convgen.emit.scanning import bare

_CONSTANTS = re.compile(r"(\s*(?:constexpr|const) \w+(?: long)* )(\w+ = [^;{}]*)(;(?:\s*//.*)?)")
_SHORT_LAMBDA = re.compile(r"\s*const auto (\w+) = \[&?\]\([^()]*\) \{[^{}]*\};(?:\s*//.*)?")
_NEXT_DECLARATOR = re.compile(r", (?=\w+ = )")
_CALL = re.compile(r"\b(?!(?:sizeof|int|unsigned|min|max)\()\w+\(|>\(|\+\+|--")
_TOKEN = re.compile(r"[{}]|(?<![\w.])[A-Za-z_]\w*")


def without_unread_constants(kernel: str) -> str:
    """Reads from the last line up, so that a constant which only an unread one needs goes too."""
    scopes: list[set[str]] = [set()]  # the names that are read further down, in each open block

    def read(code: str) -> None:
        for token in reversed(_TOKEN.findall(bare(code))):
            if token == "}":
                scopes.append(set())
            elif token == "{":
                inner = scopes.pop()
                scopes[-1] |= inner
            else:
                scopes[-1].add(token)

    lines: list[str] = []
    for line in reversed(kernel.split("\n")):
        if (found := _SHORT_LAMBDA.fullmatch(line)) and found[1] not in scopes[-1]:
            continue
        if not (found := _CONSTANTS.fullmatch(line)):
            read(line)
            lines.append(line)
            continue
        opening, declarators, ending = found.groups()
        kept: list[str] = []
        for declarator in reversed(_NEXT_DECLARATOR.split(declarators)):
            name, _, value = declarator.partition(" = ")
            if name in scopes[-1] or _CALL.search(value):  # a call may do more than give a value
                scopes[-1].discard(name)
                read(opening + value)
                kept.insert(0, declarator)
        if kept:
            lines.append(opening + ", ".join(kept) + ending)
    return "\n".join(reversed(lines))
