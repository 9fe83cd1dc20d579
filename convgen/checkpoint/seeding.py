"""Weights drawn from a seed, for a net that is checked or timed without its own."""

import hashlib
from collections.abc import Mapping

import numpy as np

from convgen.ir.dtypes import Array, DType
from convgen.ir.weight import SCALE, Weight


def seeded_checkpoint(wanted: Mapping[str, Weight], dtype: DType, seed: int = 0) -> dict[str, Array]:
    """Stand-in weights that `dtype` holds exactly, so that a check need not allow for their rounding."""

    def draw(key: str, weight: Weight) -> Array:
        random = np.random.default_rng([seed, *hashlib.sha256(key.encode(errors="replace")).digest()[:8]])
        low, high = weight.numbers
        values = np.asarray(low + (high - low) * random.random(weight.shape, np.float32))
        if weight.holds == SCALE:
            return values
        return DType(weight.holds).store(np.floor(values)) if weight.holds else dtype.operand(values)

    return {key: draw(key, weight) for key, weight in wanted.items()}
