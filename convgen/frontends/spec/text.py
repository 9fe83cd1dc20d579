"""A spec's tables as TOML, with each key on one line."""

from collections.abc import Mapping
from typing import Any

import tomli_w


def spec_text(tables: Mapping[str, Any]) -> str:
    header = [_entry(key, value) for key, value in tables.items() if key != "layers"]
    layers = (["[[layers]]", *map(_entry, layer, layer.values())] for layer in tables["layers"])
    return "\n\n".join("\n".join(lines) for lines in (header, *layers)) + "\n"


def _entry(key: str, value: object) -> str:
    return tomli_w.dumps({key: 0}).removesuffix("0\n") + _inline(value)


def _inline(value: object) -> str:
    if isinstance(value, Mapping):
        return f"{{ {', '.join(map(_entry, value, value.values()))} }}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_inline, value))}]"
    return tomli_w.dumps({"value": value}).removeprefix("value = ").removesuffix("\n")
