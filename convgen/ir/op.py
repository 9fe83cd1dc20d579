"""What every op can say about itself, and the ops that do no arithmetic of their own."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import ClassVar

from convgen.ir.dtypes import DType
from convgen.ir.shapes import Shape
from convgen.ir.weight import Weight


@dataclass(frozen=True)
class Op(ABC):
    takes_epilogue: ClassVar[bool] = True
    mixes_channels: ClassVar[bool] = False  # a convolution of some kind, which is fastest channels-last
    reads_any_type: ClassVar[bool] = True  # or else its inputs have the type of its result
    reads_integers: ClassVar[bool] = False  # as they are, where other ops round them to float32
    sums_batch: ClassVar[bool] = False  # then its result has no batch axis

    @abstractmethod
    def output_shape(self, *inputs: Shape) -> Shape:
        """Raises SpecError if the inputs do not suit the op."""

    def output_dtype(self, asked: DType) -> DType:
        """The type of its result, in a layer of that type."""
        return asked

    @property
    def in_eight_bits(self) -> bool:
        """Whether it is a product of eight-bit operands. Its result may then have any type."""
        return False

    def operand_type(self, place: int) -> DType | None:
        """That in which it multiplies an input, where the op names one apart from its result's."""
        return None

    def multiply_adds(self, output: Shape, *inputs: Shape) -> int:
        return 0

    def output_bias(self, rank: int) -> Weight | None:
        """A bias at the output's rank, which lowering puts at the head of the epilogue."""
        return None

    def weights(self) -> Iterator[Weight]:
        for field in fields(self):
            if isinstance(value := getattr(self, field.name), Weight):
                yield value

    @property
    def kind(self) -> str:
        """The class's name in snake case."""
        return "".join(f"_{c.lower()}" if c.isupper() else c for c in type(self).__name__)[1:]

    def __str__(self) -> str:
        """Goes into comments in CUDA, so it holds no text of the user's."""
        return self.kind


@dataclass(frozen=True)
class Input(Op):
    takes_epilogue = False
    shape: Shape

    def output_shape(self, *inputs: Shape) -> Shape:
        return self.shape


@dataclass(frozen=True)
class Constant(Op):
    """The same value for every sample."""

    takes_epilogue = False
    batch: int
    value: Weight

    def output_shape(self, *inputs: Shape) -> Shape:
        return (self.batch, *self.value.shape)


@dataclass(frozen=True)
class Elementwise(Op):
    """Its input, broadcast to `shape`. The epilogue does the work; with none, this is a copy or a cast."""

    shape: Shape

    def output_shape(self, *inputs: Shape) -> Shape:
        return self.shape


@dataclass(frozen=True)
class Arange(Op):
    """Whole numbers from `start` up, in int32. Of its input, only the batch matters."""

    takes_epilogue = False
    start: int
    count: int

    def output_shape(self, *inputs: Shape) -> Shape:
        return (inputs[0][0], self.count)
