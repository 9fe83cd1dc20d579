"""The one Jinja environment."""

import functools
import json
import math
import sys
from pathlib import Path

import jinja2
from jinja2.bccache import Bucket

from convgen.base import cache
from convgen.emit import indices
from convgen.emit.doubles import double_statements
from convgen.emit.expressions import statements
from convgen.emit.integers import integer_statements
from convgen.emit.literals import float_literal, integer_literal
from convgen.ir.formulas import keeps_nan
from convgen.ir.open_extents import typical
from convgen.ir.shapes import common_factor, is_open, least, most, show

# A wheel carries the templates inside the package; a checkout has them beside it.
_PACKAGE = Path(__file__).parents[1]
_FOLDERS = (_PACKAGE / "templates", _PACKAGE.parent / "templates")


def render(template: str, /, **values: object) -> str:
    return _environment().get_template(template).render(values)


@functools.cache
def templates_in(folder: str, ending: str) -> list[str]:
    return _environment().list_templates(filter_func=lambda n: n.startswith(folder) and n.endswith(ending))


class _CompiledTemplates(jinja2.BytecodeCache):
    """Compiling the templates takes far longer than rendering them, so it is cached as kernels are."""

    def load_bytecode(self, bucket: Bucket) -> None:
        bucket.bytecode_from_string(cache.read(self._key(bucket)) or b"")

    def dump_bytecode(self, bucket: Bucket) -> None:
        cache.write(self._key(bucket), bucket.bytecode_to_string())

    def _key(self, bucket: Bucket) -> str:
        # This file holds the options that the code was compiled with.
        versions = (sys.version, jinja2.__version__, Path(__file__).stat().st_mtime_ns)
        return cache.key_of("template", *versions, bucket.key, bucket.checksum)


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_FOLDERS),
        bytecode_cache=_CompiledTemplates(),
        undefined=jinja2.StrictUndefined,
        autoescape=jinja2.select_autoescape(["html.j2"]),
        extensions=["jinja2.ext.do"],
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
        optimized=False,  # folding constants takes longer than it saves
    )
    # `quoted` is how a user's text enters a comment: on one line, in ASCII, and never ending in a backslash.
    environment.filters.update(literal=float_literal, integer=integer_literal, quoted=json.dumps, shape=show)
    environment.globals.update(zip=zip, prod=math.prod, gcd=common_factor)
    environment.filters.update(least=least, most=most, typical=typical)
    environment.tests.update(open=is_open)
    environment.globals.update(total=indices.total, digits_of=indices.digits, by_name=indices.by_name)
    environment.globals.update(statements=statements, keeps_nan=keeps_nan)
    environment.globals.update(integer_statements=integer_statements, double_statements=double_statements)
    return environment
