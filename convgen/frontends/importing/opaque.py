"""Weights whose values an importer may not read, because they will change."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from math import prod
from typing import Any, NoReturn, Self

import numpy as np

from convgen.ir.shapes import Shape


class ValuesNeeded(Exception):
    """A converter has tried to read an opaque array."""


class Opaque(np.lib.mixins.NDArrayOperatorsMixin, ABC):
    """Stands for an array. It can be rearranged and stored in a layer, and anything else raises.

    So no layer can come to depend on its values, whichever converter writes it.
    """

    shape: Shape
    dtype: np.dtype[Any]

    @abstractmethod
    def reshape(self, shape: Sequence[int]) -> Self: ...

    @abstractmethod
    def transpose(self, axes: Sequence[int]) -> Self: ...

    @abstractmethod
    def broadcast_to(self, shape: Sequence[int]) -> Self: ...

    @abstractmethod
    def __getitem__(self, row: int) -> Self: ...

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def T(self) -> Self:
        return self.transpose(range(self.ndim)[::-1])

    def __len__(self) -> int:
        return self.shape[0]

    def __array_function__(self, function: Any, types: object, arguments: Any, keywords: Any) -> Any:
        if function in (np.shape, np.size, np.ndim) and len(arguments) == 1:
            return getattr(self, function.__name__)
        if function in (np.reshape, np.broadcast_to):
            return getattr(self, function.__name__)(*arguments[1:], **keywords)
        raise ValuesNeeded

    def _read(self, *arguments: object, **keywords: object) -> NoReturn:
        raise ValuesNeeded

    __array__ = __array_ufunc__ = __bool__ = __float__ = __int__ = __index__ = __iter__ = _read

    def __getattr__(self, name: str) -> NoReturn:
        raise ValuesNeeded if hasattr(np.ndarray, name) and name[0] != "_" else AttributeError(name)
