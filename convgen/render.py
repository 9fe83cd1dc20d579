"""The one Jinja environment."""

import json
import math
from functools import cache
from pathlib import Path

import jinja2
import numpy as np

from convgen.shapes import show

# A wheel carries the templates inside the package; a checkout has them beside it.
_PACKAGE = Path(__file__).parent
_FOLDERS = (_PACKAGE / "templates", _PACKAGE.parent / "templates")


def render(template: str, /, **values: object) -> str:
    return _environment().get_template(template).render(values)


def float_literal(value: float) -> str:
    """CUDA text for exactly the nearest float32. NVRTC has no INFINITY or NAN."""
    with np.errstate(over="ignore"):
        single = np.float32(value)
    if math.isfinite(single):
        return f"{single!s}f"
    return f"__uint_as_float({single.view(np.uint32):#x}u)"


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_FOLDERS),
        undefined=jinja2.StrictUndefined,
        autoescape=jinja2.select_autoescape(["html.j2"]),
        extensions=["jinja2.ext.do"],
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
    )
    # `quoted` is how a user's text enters a comment: on one line, in ASCII, and never ending in a backslash.
    environment.filters.update(literal=float_literal, quoted=json.dumps, shape=show)
    environment.globals.update(zip=zip, prod=math.prod)
    return environment
