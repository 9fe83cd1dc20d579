"""Reading a spec file."""

import tomllib
from pathlib import Path
from typing import Any

from convgen import limits
from convgen.errors import SpecError
from convgen.frontends.spec.header import identifier_from
from convgen.frontends.spec.tables import lower_keys


def read_tables(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(limits.SPEC_BYTES + 1)
        if len(content) > limits.SPEC_BYTES:
            raise SpecError(f"{path}: larger than the limit for a spec, {limits.SPEC_BYTES:,} bytes")
        tables = tomllib.loads(content.decode("utf-8-sig"))
    except OSError as error:
        raise SpecError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SpecError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise SpecError(f"{path}: not valid TOML: {error}") from None
    return {"name": identifier_from(path.stem), **lower_keys(tables)}
