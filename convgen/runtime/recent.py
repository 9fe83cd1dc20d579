"""A bound on what is kept for input sizes that come and go."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

SIZES = 16

Value = TypeVar("Value")


class Recent(Generic[Value]):
    """The values that were used last. Its owner guards it with a lock."""

    def __init__(self) -> None:
        self._values: OrderedDict[Hashable, Value] = OrderedDict()

    def get(self, key: Hashable) -> Value | None:
        if (value := self._values.get(key)) is not None:
            self._values.move_to_end(key)
        return value

    def find(self, suits: Callable[[Value], bool]) -> Value | None:
        return self.get(next((key for key, value in self._values.items() if suits(value)), None))

    def add(self, key: Hashable, value: Value) -> Value:
        self._values[key] = value
        if len(self._values) > SIZES:
            self._values.popitem(last=False)
        return value
