"""The device helpers that some kernels use, picked out of templates/device/ by name.

A definition there starts a line, and ends one with `}` or `;`. Overloads share a file and come along
together, as operators do with their type. A function is used where it is called. A comment is about the
definitions from it to the next blank line or comment.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby

from convgen.emit.render import render, templates_in
from convgen.emit.scanning import bare, without_nested

_HEADING = "// ---- "
_MENTION = re.compile(r"(?<![\w.])([A-Za-z_]\w*)(\s*[(<])?")


@dataclass(frozen=True, eq=False)
class _Definition:
    text: str
    # What it is written under. Either is written once, above the first definition that is kept.
    heading: str
    paragraph: tuple[int, str]  # the number of its first line, and its comment

    @functools.cached_property
    def signature(self) -> str:
        return bare(self.text).partition("{")[0]

    @functools.cached_property
    def operand(self) -> str | None:
        """The type that it belongs to, if it is an operator."""
        found = re.search(r"\boperator\W.*?\b([A-Z]\w*)", self.signature)
        return found[1] if found else None

    @functools.cached_property
    def name(self) -> str:
        """What brings it in. A function's ends in "(", since a variable of the same name is no use of it."""
        if self.operand:
            return self.operand
        declarator = re.split("[=;]| : ", without_nested(without_nested(self.signature, "()", "@"), "<>"))[0]
        return str(re.findall(r"\w+", declarator)[-1]) + "(" * declarator.rstrip().endswith("@")

    @functools.cached_property
    def mentions(self) -> set[str]:
        return _mentions(self.text)


def helpers_for(kernels: Iterable[str], **values: object) -> str:
    """All that the kernels use, each definition before its users. `values` are for the templates."""
    files = {name: _definitions(render(name, **values)) for name in templates_in("device/", ".cuh.j2")}
    by_name: dict[str, list[_Definition]] = defaultdict(list)
    file_of: dict[str, str] = {}
    for file, definitions in files.items():
        for definition in definitions:
            by_name[definition.name].append(definition)
            if not definition.operand and file_of.setdefault(definition.name, file) != file:
                raise AssertionError(f"{file} defines {definition.name!r}, and so does another file")

    used: set[str] = set()
    pending = _mentions("".join(kernels))
    while pending := (pending & by_name.keys()) - used:
        used |= pending
        pending = {name for each in pending for definition in by_name[each] for name in definition.mentions}

    def in_order(file: str) -> Iterator[_Definition]:
        kept = [definition for definition in files.pop(file, ()) if definition.name in used]
        for other in sorted({file_of[name] for each in kept for name in each.mentions & used}):
            yield from in_order(other)
        yield from kept

    return _joined(definition for file in sorted(files) for definition in in_order(file))


def _mentions(text: str) -> set[str]:
    found = set(_MENTION.findall(bare(text)))
    return {name for name, _ in found} | {name + "(" for name, called in found if called}


@functools.lru_cache(maxsize=256)
def _definitions(text: str) -> tuple[_Definition, ...]:
    definitions, heading, comment, start, lines, depth = [], "", "", 0, "", 0
    in_comment = False
    for number, line in enumerate(f"{text}\n".splitlines(keepends=True)):
        code = bare(line).strip()
        if lines or code:
            lines, depth, in_comment = lines + line, depth + code.count("{") - code.count("}"), False
            if depth == 0 and code.endswith(("}", ";")):
                definitions.append(_Definition(lines, heading, (start, comment)))
                lines = ""
        elif line.isspace():
            heading = comment if comment.startswith(_HEADING) else heading
            comment, start, in_comment = "", number, False
        else:
            comment, start = (comment + line, start) if in_comment else (line, number)
            in_comment = True
    assert not lines, f"a definition does not end: {lines}"
    return tuple(definitions)


def _joined(definitions: Iterable[_Definition]) -> str:
    paragraphs = []
    for heading, section in groupby(definitions, lambda definition: definition.heading):
        paragraphs.append(heading)
        for (_, comment), alike in groupby(section, lambda definition: definition.paragraph):
            paragraphs.append(comment + "".join(definition.text for definition in alike))
    return "\n".join(paragraphs)
