"""What the tables of a spec have in common: strict keys, forgiving letter case, and errors with remedies."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, TypeVar

import numpy as np
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    WrapValidator,
    model_validator,
)

from convgen.base import limits
from convgen.errors import SpecError

T = TypeVar("T")

# Other libraries' words, where the nearest spelling would mislead or find nothing.
_SYNONYMS = {
    "swish": "silu",
    "dense": "linear",
    "fc": "linear",
    "deconv": "conv_transpose",
    "dropout": "identity",
    "filters": "out_channels",
    "units": "out_features",
    "start_dim": "axis",
}
# pydantic's wording, and ours.
_WORDING = {
    "Value error, ": "",
    "Input should be": "use",
    "use greater": "use a number greater",
    "use less": "use a number less",
    "a valid tuple": "a list",
    "a valid dictionary": "a table",
    "a valid integer": "an integer",
    "a valid boolean": "true or false",
    "a valid string": "text in quotes",
    "a valid ": "a ",
}


def _plain(value: object) -> object:
    return value.item() if isinstance(value, np.generic) else value


def _lowered(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


def _listed(value: object) -> object:
    return value if isinstance(value, list | tuple) else (value,)


Keyword = Annotated[T, BeforeValidator(_lowered)]
OneOrMore = Annotated[tuple[T, ...], BeforeValidator(_listed)]
Integer = Annotated[
    int, Field(strict=True, ge=-limits.LAUNCH_ELEMENTS, le=limits.LAUNCH_ELEMENTS), BeforeValidator(_plain)
]
Natural = Annotated[Integer, Field(ge=0)]
Positive = Annotated[Integer, Field(ge=1)]
# Or text: arithmetic on the named sizes, which `Scope.length` reads.
Length = Annotated[
    Integer, WrapValidator(lambda value, number: value if isinstance(value, str) else number(value))
]
Number = Annotated[float, Field(strict=True), BeforeValidator(_plain)]
Finite = Annotated[Number, Field(allow_inf_nan=False)]
Flag = Annotated[bool, Field(strict=True), BeforeValidator(_plain)]


class BadKey(SpecError):
    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"key {key!r}: {problem}")


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, table: object) -> object:
        if not isinstance(table, Mapping):
            return table
        known = [field.alias or name for name, field in cls.model_fields.items()]
        lowered = lower_keys(table)
        if "dim" in lowered and "axis" in known and "axis" not in lowered:
            lowered["axis"] = lowered.pop("dim")  # PyTorch's name for it
        for key in lowered:
            if key not in known:
                raise BadKey(key, f"unknown; {suggestion(key, known)}")
        return lowered


TableT = TypeVar("TableT", bound=Table)


def parse(model: type[TableT], table: object) -> TableT:
    try:
        return model.model_validate(table)
    except ValidationError as error:
        raise _explained(error.errors()[0]) from None


def lower_keys(table: Mapping[Any, Any]) -> dict[str, Any]:
    lowered: dict[str, Any] = {}
    for key, value in table.items():
        if str(key).lower() in lowered:
            raise BadKey(str(key), "given twice, in different letter case; keep one")
        lowered[str(key).lower()] = value
    return lowered


def suggestion(word: str, known: Iterable[str]) -> str:
    choices = list(known)
    synonyms = [_SYNONYMS[word]] if _SYNONYMS.get(word) in choices else []
    if nearest := synonyms or difflib.get_close_matches(word[:100], choices, n=1):
        return f"did you mean {nearest[0]!r}?"
    return f"choose from {', '.join(map(repr, choices[:50]))}"


def _explained(fault: Mapping[str, Any]) -> SpecError:
    key = ".".join(part for part in fault["loc"] if isinstance(part, str))
    if fault["type"] == "missing":
        return BadKey(key, "missing; add it")
    message = fault["msg"]
    for theirs, ours in _WORDING.items():
        message = message.replace(theirs, ours)
    return BadKey(key, f"{fault['input']!r:.80} will not do; {message[0].lower()}{message[1:]}")
