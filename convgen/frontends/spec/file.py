"""Reading a spec file."""

import re
import tomllib
import unicodedata
from pathlib import Path
from typing import Any

from convgen.base import limits
from convgen.errors import SpecError
from convgen.frontends.spec.header import identifier_from
from convgen.frontends.spec.tables import lower_keys


def read_tables(path: Path) -> dict[str, Any]:
    content = b""
    try:
        with path.open("rb") as file:
            content = file.read(limits.SPEC_BYTES + 1)
        if len(content) > limits.SPEC_BYTES:
            raise SpecError(f"{path}: larger than the limit for a spec, {limits.SPEC_BYTES:,} bytes")
        tables = tomllib.loads(content.decode("utf-8-sig"))
    except OSError as error:
        raise SpecError(f"{path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise SpecError(f"{path}: {_fault(path, content, error)}") from None
    return {"name": identifier_from(path.stem), **lower_keys(tables)}


def _fault(path: Path, content: bytes, error: Exception) -> str:
    if path.suffix.lower() not in (".toml", ""):
        return "not a source; give a .toml spec, an .onnx model, or a generated folder as a whole"
    if isinstance(error, UnicodeDecodeError):
        return "not UTF-8 text; save it as UTF-8"
    # A word processor or a web page puts these in, and they look like what was meant.
    if place := re.search(r"line (\d+), column (\d+)", str(error)):
        line, column = content.decode("utf-8-sig").split("\n")[int(place[1]) - 1], int(place[2])
        if not (character := line[column - 1 : column]).isascii():
            name = unicodedata.name(character, "character").lower()
            return f"not valid TOML: {error}; retype the {name} there"
    spelling = "; text goes in quotes, lists in [square brackets], and true and false in lower case"
    return f"not valid TOML: {error}" + spelling * str(error).startswith("Invalid value")
