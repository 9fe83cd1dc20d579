"""Small mistakes that a person could make in CUDA text, found by rule."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

_CALL = r"\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)"  # brackets, nested up to three deep
_ATOM = rf"[\w.]+(?:<\w+>)?(?:{_CALL}|\[[^\[\]]*\])*"
_PRODUCT = rf"{_ATOM}(?: [*/%] {_ATOM})*"
_FLOAT = r"(?<![\w.])\d+\.?\d*(?:e[-+]?\d+)?f\b"
_INTEGER = r"(?<![\w.<])\d+(?![\w.>])"


def _scaled(factor: float, zero: float) -> Callable[[re.Match[str]], str]:
    return lambda found: f"{float(found[0][:-1]) * factor or zero:e}f"


# For each kind of mistake, patterns and what takes their place.
RULES: dict[str, list[tuple[str, str | Callable[[re.Match[str]], str]]]] = {
    "constant": [
        (_FLOAT, _scaled(1e4, zero=-100)),
        (_FLOAT, _scaled(1.1, zero=0.1)),
        (_INTEGER, lambda found: str(int(found[0]) + 1)),
        (_INTEGER, lambda found: str(abs(int(found[0]) - 1))),
    ],
    "index": [
        (
            r"(?<!int )(?<!unsigned )\b\w*(sample|tile|channel|column|row|lane|warp)\b(?! [-+]?=)",
            "0",
        ),
        (r"(?<=\w)\[[a-z]\w*\]", "[0]"),
        (" / ", " % "),
        (r" \+ ", " - "),
        (r"\bgridDim\.x\b", "(gridDim.x + 1)"),
    ],
    "bound": [
        (" < ", " <= "),
        (" <= ", " < "),
        (" > ", " >= "),
        (" >= ", " > "),
        (f" < {_PRODUCT}", r"\g<0> - 1"),
    ],
    "term": [(f" [-+] {_PRODUCT}", ""), (rf" \* {_ATOM}", ""), (r"^\s*[\w.\[\]]+ [+|]?= [^;]*;$", ";")],
    "guard": [
        (rf"\bif {_CALL} (return|continue|break);", ";"),
        (rf"\bif {_CALL}(?! (return|continue|break))", "if (true)"),
        (rf" (&&|\|\|) !?{_PRODUCT}( [<>=!]=? {_PRODUCT})?", ""),
        (r"\b(?:min|max|larger|smaller)\(((?:[^(),]|\([^()]*\))+), [^(),]+\)", r"(\1)"),
        (r"\b(larger|smaller)\(", lambda found: "fmaxf(" if found[1] == "larger" else "fminf("),
        (r" \? ", " || true ? "),
    ],
}


class Edit(NamedTuple):
    kind: str
    line: int  # from 0
    text: str

    def applied(self, source: str) -> str:
        lines = source.split("\n")
        lines[self.line] = self.text
        return "\n".join(lines)


def edits_of(source: str, ptx: str) -> Iterator[Edit]:
    """In the bodies of kernels, and on each line of a helper that left a trace in the PTX."""
    traced = {int(line) - 1 for line in re.findall(r"\.loc\s+\d+ (\d+)", ptx)}
    in_a_body = False
    for number, line in enumerate(source.split("\n")):
        in_a_body = line == "{" or (in_a_body and line != "}")
        if line.startswith("#ifndef"):  # the host code follows
            return
        code = line.partition("//")[0].rstrip()
        if (in_a_body or number in traced) and not code.startswith("#") and '"' not in code:
            for kind, rules in RULES.items():
                for pattern, change in rules:
                    for found in re.finditer(pattern, code):
                        new = found.expand(change) if isinstance(change, str) else change(found)
                        yield Edit(kind, number, code[: found.start()] + new + code[found.end() :])
