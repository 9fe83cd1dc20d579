"""A spec that grows one layer at a time.

A spec keeps the batch on axis 0 and lets no op touch it, but a foreign graph can do as it likes. So a
`Tensor` has the shape that its own graph gives it, and the writer reshapes it whenever a layer needs that.
Wherever the graph has moved its batch, the layer holds the samples one after another. A tensor that has
no batch, since it follows from sizes alone, is held once for each sample.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from math import prod
from typing import Any

import numpy as np

from convgen.base import limits
from convgen.errors import SpecError
from convgen.frontends.importing.codes import Codes, Scaling, only_picks
from convgen.frontends.importing.extents import BatchAxis, Extents, batch_axis, per_sample
from convgen.frontends.importing.inputs import WrittenShape
from convgen.frontends.importing.opaque import Opaque
from convgen.frontends.importing.padded import Padded, padding_after
from convgen.frontends.importing.refusals import TooLarge
from convgen.frontends.importing.symbols import NeedsFixedBatch, Symbols, has_batch
from convgen.frontends.importing.values import Positions, Tensor, Value
from convgen.frontends.spec.build import add_layer
from convgen.frontends.spec.layer import Draft, Scope
from convgen.ir.dtypes import FLOATS, Array, DType
from convgen.ir.op import Input
from convgen.ir.shapes import Shape, is_open, show
from convgen.ir.size import BATCH, Size

Table = dict[str, Any]

# Their results have the type of their inputs.
MOVING_OPS = ("reshape", "transpose", "slice", "concat", "identity")
# On integers, ONNX and PyTorch keep the low bits of their results.
_WRAPPING_OPS = ("add", "sub", "mul", "cast", "elementwise")
# They have no kernel for float64, and need none for cells that were only cast to it.
_CHOOSING_OPS = ("max", "min", "argmax", "argmin", "max_pool")
_TYPES = {dtype.numpy: dtype for dtype in DType if dtype is not DType.TFLOAT32}


class SpecWriter:
    def __init__(self, symbols: Symbols, reserved: Iterable[str] = (), may_pad: bool = False) -> None:
        """No layer takes a `reserved` name. If it `may_pad`, a result may have more rows than the graph's."""
        self.symbols, self.batch = symbols, symbols.batch
        self.inputs: dict[str, Shape] = {}
        self.layers: dict[str, Table] = {}
        self.weights: dict[str, dict[str, Array]] = {}  # by the prefix and the suffix of their keys
        self.dtype = DType.FLOAT32  # of the next layers' results
        self.pinned: set[str] = set()  # the layers that keep their type, whatever `dtype=` says
        self.may_pad = may_pad
        self.padded: dict[str, Padded] = {}
        self.codes = Codes()
        self.dequantized: dict[str, tuple[str, Scaling]] = {}  # what each one with a single scale reads
        self._draft = Draft(self.dtype, self.batch or 1, not self.batch, set(reserved), {}, {})
        self._draft.sizes.update(symbols.extents)
        self._batchless: set[str] = set()
        self._reshapes: dict[tuple[str, Shape], str] = {}
        self._made: dict[object, Tensor] = {}
        self._keys: dict[object, str] = {}
        self._prefixes: dict[object, str] = {}

    @property
    def place(self) -> str:
        """What the next layers are called."""
        return self.symbols.place

    @place.setter
    def place(self, name: str) -> None:
        self.symbols.place = name

    @property
    def wide(self) -> DType:
        """For steps on the way to the next result, where 16 bits would not do."""
        return DType.FLOAT64 if self.dtype is DType.FLOAT64 else DType.FLOAT32

    def input(self, name: str, written: WrittenShape, dtype: DType) -> Tensor:
        shape = tuple(self.symbols.extents[size] if isinstance(size, str) else size for size in written)
        if self.batch and shape[:1] != (self.batch,):
            raise NeedsFixedBatch
        self.inputs[name] = Scope(self._draft, name, name, (), dtype).add(Input(shape or (1,))).shape
        return self.result_of(name) if self.batch else Tensor(name, shape)

    def stand_in(self, shape: Shape) -> Tensor:
        """For the result of an op that was refused, so that the ops after it can still be tried."""
        name = self.free_name(self.place)
        Scope(self._draft, name, name, (), self.dtype).add(Input(shape or (1,)))
        return Tensor(name, shape)

    def know(self, key: str, array: Array) -> None:
        """A layer whose weight is `conv1.weight` in its own framework is called `conv1`."""
        self._keys[_identity(array)] = key

    def layer(
        self, op: str, *sources: str, stored: Mapping[str, Array | None] | None = None, **keys: Any
    ) -> Tensor:
        """Add a layer, with the weights in `stored`. A key that is None is left to its default."""
        if len(self.layers) >= limits.LAYERS:
            raise TooLarge(f"it passes the limit of {limits.LAYERS:,} layers")
        if on_codes := self._on_codes(op, sources, keys):
            return on_codes
        if op in _CHOOSING_OPS and (narrow := self._widened(sources[0])):
            with self.giving(self.dtype if self.dtype.is_integer else self.type_of(narrow)):
                chosen = self.layer(op, narrow, **keys)
            return chosen if self.dtype.is_integer else self.layer("cast", chosen.layer)
        arrays = {suffix: array for suffix, array in (stored or {}).items() if array is not None}
        known = self._keys.get(_identity(arrays["weight"]), "") if "weight" in arrays else ""
        place = f"{self.place}_{op}" if op in ("reshape", "constant") else self.place  # these serve another
        name = self.free_name(known.removesuffix(".weight") if known.endswith(".weight") else place, op)
        table = {"op": op, "from": list(sources), **{k: v for k, v in keys.items() if v is not None}}
        if op in _WRAPPING_OPS and self._may_wrap(op, sources):
            table["wrap"] = True
        if arrays:
            identity = tuple((suffix, _identity(array)) for suffix, array in arrays.items())
            table["weights"] = prefix = self._prefixes.setdefault(identity, name)
            self.weights.setdefault(prefix, arrays)
        typed = table if op in MOVING_OPS else {**table, "dtype": self.dtype}
        self._draft.rules = self.symbols.layer_rules[name] = []
        add_layer(self._draft, name, as_in_spec(typed), None)
        if self._batchless.issuperset(sources):
            self._batchless.add(name)
        for suffix, array in arrays.items():
            if array.shape != (wanted := self._draft.weight_shapes[f"{table['weights']}.{suffix}"]):
                raise SpecError(f"its {suffix} is {show(array.shape)}, but its input needs {show(wanted)}")
        if padded := padding_after(table, self.padded, self.shape_of, self.shape_of(name)):
            self.padded[name] = padded
        self.layers[name] = table
        return self.result_of(name)

    def once(self, key: object, make: Callable[[], Tensor]) -> Tensor:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def converted(self, op: str, source: str, scaling: Scaling, shift: int = 0) -> Tensor:
        """A `quantize` or a `dequantize`. `shift` is how far the source's frame has moved the axes."""
        coded = self.dtype if op == "quantize" else self.type_of(source)
        keys: Table = {
            "axis": None if scaling.axis is None else scaling.axis + shift,
            "zero_point": False if scaling.zero_point is None and coded.is_integer else None,
        }
        y = self.once(
            (op, source, id(scaling), shift, self.dtype),
            lambda: self.layer(op, source, stored=scaling.stored, **keys),
        )
        if op == "dequantize" and scaling.axis is None:
            self.dequantized[y.layer] = source, scaling
        return y

    def _on_codes(self, op: str, sources: Sequence[str], keys: Table) -> Tensor | None:
        """A layer that only picks or pads the cells of dequantized ones does so to their eight bits."""
        found = [self.dequantized[source] for source in sources if source in self.dequantized]
        if not found or len(found) < len(sources):
            return None
        first, scaling = found[0]
        if any(own is not scaling or self.type_of(codes) is not self.type_of(first) for codes, own in found):
            return None
        if op == "pad" and keys["value"] == 0:
            keys = {**keys, "value": 0 if scaling.zero_point is None else int(scaling.zero_point)}
        elif not (only_picks({"op": op, **keys}) or (op == "pad" and keys["value"] is None)):
            return None
        with self.giving(self.type_of(first)):
            moved = self.layer(op, *(codes for codes, _ in found), **keys)
        with self.giving(self.type_of(sources[0])):
            return self.converted("dequantize", moved.layer, scaling)

    def constant(self, array: Array) -> Tensor:
        """A layer that gives `array` for every sample."""
        is_known = not isinstance(array, Opaque)
        if is_known and array.dtype.kind in "iu" and self.dtype.is_integer and (np.abs(array) > 2**53).any():
            raise SpecError("an integer constant past 2**53 is not supported")
        with self.giving(self.type_of(array) if self.dtype.is_integer else self.dtype):
            if is_known and array.shape == ():
                return self.layer("constant", value=float(array))
            return self.layer("constant", stored={"value": array}, shape=list(array.shape))

    def known(self, array: Array) -> Tensor:
        """A constant as a tensor, for an op that takes a named size."""
        with self.giving(self.stated_type(array)):
            return self.constant(array).reshape(array.shape)

    def counting(self, start: int, stop: int) -> Tensor:
        """The whole numbers from one size up to another."""
        with self.giving(DType.INT32):
            return self.layer("arange", start=start, stop=stop).reshape((-1,))

    def number(self, size: int) -> Tensor:
        """A size as a value."""
        return self.counting(size, size + 1).reshape(())

    def cast(self, value: Value) -> Value:
        """To the writer's type."""
        if not isinstance(value, Tensor):
            return value if value.dtype == self.dtype.numpy else self.dtype.store(value)
        if self.type_of(value).numpy == self.dtype.numpy:
            return value
        if (narrow := self._widened(value.layer)) and self.type_of(narrow) is self.dtype:
            return Tensor(narrow, value.shape)
        if value.layer in self.dequantized and self.type_of(value) is DType.FLOAT32 and self.dtype in FLOATS:
            codes, scaling = self.dequantized[value.layer]
            return self.converted("dequantize", codes, scaling).reshape(value.shape)
        return self.layer("cast", self.framed(value)[0]).reshape(value.shape)

    def _widened(self, layer: str) -> str | None:
        """The layer that this one casts to float64 with no loss."""
        table = self.layers.get(layer, {})
        if table.get("op") != "cast" or self.type_of(layer) is not DType.FLOAT64:
            return None
        return str(table["from"][0]) if DType.FLOAT64.holds(self.type_of(*table["from"])) else None

    @contextmanager
    def giving(self, dtype: DType, pinned: bool = False) -> Iterator[None]:
        """For some layers with results of another type."""
        usual, self.dtype, count = self.dtype, dtype, len(self.layers)
        try:
            yield
        finally:
            self.dtype = usual
        if pinned:
            self.pinned.update(list(self.layers)[count:])

    def repeated(self, array: Array, shape: Extents) -> Value:
        """A constant, broadcast to a shape. If that holds a symbol, a layer gives it for every sample."""
        sample = per_sample(shape)
        if any(map(is_open, sample)):
            with self.giving(self.stated_type(array)):
                layer = self.layer(
                    "constant", shape=list(self.frame(shape)[1:]), value=float(array.item())
                ).layer
        elif batch_axis(shape) is None:
            return np.broadcast_to(array, sample)
        else:
            with self.giving(self.stated_type(array)):
                layer = self.constant(np.broadcast_to(array, sample).reshape(self.frame(shape)[1:])).layer
        if batch_axis(shape) is not None:
            self._batchless.discard(layer)
        return self.result_of(layer).reshape(shape)

    def conformed(self, value: Value, shape: Sequence[Any]) -> Value:
        """With a number for each open extent where `shape` has that number. Both end on the same axis."""
        sizes = list(value.shape)
        for axis in range(-min(len(sizes), len(shape)), 0):
            is_number = not isinstance(shape[axis], Size) and not has_batch(sizes[axis])
            if is_number and self.symbols.agree(sizes[axis], shape[axis]):
                sizes[axis] = shape[axis]
        return value if tuple(sizes) == value.shape else value.reshape(sizes)

    def is_batchless(self, value: Value) -> bool:
        return isinstance(value, Tensor) and value.layer in self._batchless

    def pads(self, value: Value, axis: int | None = None) -> bool:
        """Whether it has rows past a count: on that axis, or on any."""
        if not isinstance(value, Tensor) or value.layer not in self.padded:
            return False
        shape, rows = self.shape_of(value.layer), self.padded[value.layer].axis
        return axis is None or (prod(value.shape[:axis]), value.shape[axis]) == (
            prod(shape[:rows]),
            shape[rows],
        )

    def result_of(self, layer: str) -> Tensor:
        shape = self.shape_of(layer)
        first = 1 if layer in self._batchless else BatchAxis()
        return Tensor(layer, (first, *shape[1:]) if self.batch else shape)

    def shape_of(self, layer: str) -> Shape:
        return self._draft.nodes[layer].shape

    def type_of(self, value: Value | str) -> DType:
        """Converters work out weights in float64, so such an array is float32 to any op of another type."""
        dtype = self.stated_type(value)
        is_weight = dtype is DType.FLOAT64 and not isinstance(value, Tensor | str)
        return DType.FLOAT32 if is_weight and self.dtype is not dtype else dtype

    def stated_type(self, value: Value | str) -> DType:
        """Of a value or a layer. For an array of a type that no tensor can have, the nearest."""
        if isinstance(value, Positions):
            return DType.INT64
        if isinstance(value, Tensor | str):
            return self._draft.nodes[value if isinstance(value, str) else value.layer].dtype
        return _TYPES.get(value.dtype, DType.INT64 if value.dtype.kind in "iu" else DType.FLOAT32)

    def held(self, value: Value, shape: Extents | None = None) -> str:
        """A layer that gives the value in exactly this shape; by default, its own."""
        if isinstance(value, Positions):
            value = value.written()
        if 0 in value.shape:
            raise SpecError("an empty tensor is not supported")
        shape = value.shape if shape is None else shape
        if self.batch:
            is_shared = not isinstance(value, Tensor) or self.is_batchless(value)
            if shape[:1] != (BATCH,) and not (shape[:1] == (1,) and is_shared):
                raise NeedsFixedBatch
            shape = (self.batch, *per_sample(shape[1:]))
        elif shape:
            shape = (self.symbols.settle(shape[0]), *shape[1:])
        if isinstance(value, Tensor):
            tensor = value
        elif self.batch and value.size != prod(shape[1:]):
            raise NeedsFixedBatch
        else:
            tensor = self._computed(value.reshape((1, *shape[1:]) if self.batch else shape))
        source = self.shape_of(tensor.layer)
        if source == self._draft.simplest(shape):
            return tensor.layer
        if (tensor.layer, shape) not in self._reshapes:
            batch = None if shape[0] == source[0] else shape[0]
            view = self.layer("reshape", tensor.layer, shape=list(shape[1:]), batch=batch)
            self._reshapes[tensor.layer, shape] = view.layer
        return self._reshapes[tensor.layer, shape]

    def frame(self, shape: Extents, touched: Iterable[int] = ()) -> Extents:
        """The shape in which a layer can work along the `touched` axes. It may have one axis more."""
        if not self.batch:
            return self.outer_frame(shape) if not shape or 0 in touched or is_open(shape[0]) else shape
        if any(has_batch(shape[axis]) for axis in touched if axis < len(shape)):
            raise NeedsFixedBatch
        return shape if shape[:1] == (BATCH,) else self.outer_frame(shape)

    def outer_frame(self, shape: Extents) -> Extents:
        """With one axis more for the layer's batch, so that each of the shape's own can move."""
        return (BatchAxis() if self.batch else 1, *per_sample(shape))

    def framed(self, value: Value, touched: Iterable[int] = ()) -> tuple[str, int]:
        """The layer that holds a value in its frame, and how far that has moved the axes."""
        frame = self.frame(value.shape, touched)
        return self.held(value, frame), len(frame) - value.ndim

    def _may_wrap(self, op: str, sources: Iterable[str]) -> bool:
        types = list(map(self.type_of, sources))
        is_narrow = self.dtype.is_integer and self.dtype not in (DType.INT64, DType.BOOL)
        return (
            is_narrow and all(t.is_integer for t in types) and not (op == "cast" and self.dtype.holds(*types))
        )

    def _computed(self, array: Array) -> Tensor:
        with self.giving(self.type_of(array)):
            return self.constant(array[0] if len(array) == 1 else array)

    def free_name(self, wanted: str, role: str = "") -> str:
        name, count = wanted, 0
        while name in self._draft.nodes or name in self._draft.layer_names:
            count += 1
            name = f"{wanted}_{role}{count if count > 1 else ''}"
        self._draft.layer_names.add(name)
        return name


def as_in_spec(table: Table) -> Table:
    """Here `from` is always a list, and an expression's names for its layers stand apart, in `variables`."""
    table = {key: _as_text(value) for key, value in table.items()}
    if "variables" not in table:
        return table
    named = dict(zip(table["variables"], table["from"], strict=True))
    return {key: value for key, value in table.items() if key != "variables"} | {"from": named}


def _as_text(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_as_text, value))
    if isinstance(value, Size):
        return int(value) if value.is_constant else str(value).replace(" / ", " // ")
    return value


def _identity(array: Array) -> object:
    """Equal for two views of the same elements, while their memory lives."""
    if isinstance(array, Opaque):
        return id(array)
    return array.__array_interface__["data"][0], array.shape, array.strides
