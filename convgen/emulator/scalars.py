"""PTX's scalar types as NumPy's, and rounding between them."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
DType = np.dtype[Any]

UNSIGNED: dict[int, DType] = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
TYPES: dict[str, DType] = {
    **{f"{kind}{8 * size}": dtype for kind in "bu" for size, dtype in UNSIGNED.items()},
    **{f"s{8 * size}": np.dtype(f"i{size}") for size in UNSIGNED},
    **{f"f{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "e4m3": np.dtype(ml_dtypes.float8_e4m3fn),
    "e4m3x2": UNSIGNED[2],
    **dict.fromkeys(("f16x2", "bf16x2", "tf32"), UNSIGNED[4]),
    "pred": np.dtype(bool),
}
BITS = ("b16", "b32", "b64")
INTEGERS = ("u16", "u32", "u64", "s16", "s32", "s64")
FLOATS = ("f16", "f16x2", "bf16", "bf16x2", "f32", "f64")
ROUNDINGS = ("rn", "rz", "rm", "rp")

# Types that NumPy moves as one piece, by their size in bytes.
CELLS: dict[int, DType] = {**UNSIGNED, 16: np.dtype(np.complex128), 32: np.dtype("V32")}

_EVERY_HALF = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
_EVERY_BYTE = {
    name: np.arange(256, dtype=np.uint8).view(TYPES[name]).astype(np.float32) for name in ("u8", "s8", "e4m3")
}


def float_limits(dtype: DType) -> Any:
    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]


def bits_of(values: Array) -> Array:
    return values if values.dtype == bool else values.view(UNSIGNED[values.itemsize])


def split(values: Array, dtype: DType) -> Array:
    """Each value as a last axis of narrower pieces, the lowest first."""
    return values[..., None].view(dtype)


def join(pieces: list[Array]) -> Array:
    """The bytes of the pieces, side by side along a new last axis."""
    joined = np.empty((*np.broadcast(*pieces).shape, len(pieces)), UNSIGNED[pieces[0].itemsize])
    for position, piece in enumerate(pieces):
        joined[..., position] = bits_of(piece)
    return joined.view(np.uint8)


def factors(packed: Array, type_name: str) -> Array:
    """The float32 values that a tensor core sees in contiguous memory of one of its types."""
    if type_name in _EVERY_BYTE:
        return _EVERY_BYTE[type_name].take(packed.view(np.uint8))
    if type_name == "f16":
        return _EVERY_HALF.take(packed.view(np.uint16))  # several times faster than NumPy's cast
    if type_name == "bf16":
        return (packed.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return (packed.view(np.uint32) & 0xFFFFE000).view(np.float32)


def narrow(exact: Array, dtype: DType, rounding: str) -> Array:
    """Rounds to a float type: to nearest, toward zero, down (rm) or up (rp)."""
    nearest = exact.astype(dtype)
    if rounding == "rn":
        return nearest
    size, wanted = np.abs(nearest.astype(exact.dtype)), np.abs(exact)
    outward = np.zeros((), bool) if rounding == "rz" else np.signbit(exact) == (rounding == "rm")
    # Neighbouring floats have neighbouring bit patterns.
    stepped: Array = bits_of(nearest) + ((size < wanted) & outward) - ((size > wanted) & ~outward)
    return stepped.view(dtype)


def round_to_tf32(values: Array, rounding: str) -> Array:
    """Keeps ten bits of a float32's fraction: ties to even (rn), ties away (rna), or toward zero (rz)."""
    bits = values.view(np.uint32)
    nudge = 0xFFF + ((bits >> 13) & 1) if rounding == "rn" else 0x1000 if rounding == "rna" else 0
    return np.where(np.isnan(values), np.uint32(0x7FFFE000), (bits + nudge) & 0xFFFFE000)


def flush(values: Array) -> Array:
    """Subnormal numbers become zeros of their sign."""
    tiny = np.abs(values) < float_limits(values.dtype).smallest_normal
    return np.where(tiny, values * values.dtype.type(0), values)


def saturate(values: Array) -> Array:
    """Clamps to [0, 1], with NaN as 0."""
    clamped: Array = np.fmin(np.fmax(values, 0), 1)
    return clamped
