"""The little that is needed to read the CUDA which our own templates write. It is no parser of C++."""

import re

_STRING_OR_COMMENT = re.compile(r'"(?:[^"\\\n]|\\.)*"|//.*')


def bare(text: str) -> str:
    """Without comments and string literals, and with every line kept."""
    return _STRING_OR_COMMENT.sub("", text)


def without_nested(text: str, brackets: str, mark: str = "") -> str:
    """With `mark` in place of each outermost pair of these brackets, and of all within it."""
    opening, closing = map(re.escape, brackets)
    count = 1
    while count:
        text, count = re.subn(f"{opening}[^{opening}{closing}]*{closing}", mark, text)
    return text
