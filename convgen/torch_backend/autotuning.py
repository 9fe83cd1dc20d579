"""`mode="max-autotune"`: each layer is timed once on a card, and the winners are kept in the cache."""

import logging
from dataclasses import replace

from convgen.base import cache
from convgen.errors import Error
from convgen.frontends.model import Model
from convgen.measure.tuning_run import tune_new_layers
from convgen.program.target import Target
from convgen.runtime.selection import require_gpu

SECONDS_PER_LAYER = 10


def autotuned(model: Model, target: Target, device: str) -> Model:
    """The model, with a tuning file that holds its layers. If they cannot be timed, it stays as it is."""
    try:
        gpu = require_gpu(device, "max-autotune")
        folder = cache.folder() / f"tuning-{cache.key_of(gpu.card, gpu.sm_count)[:16]}"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tune_new_layers(tuned := replace(model, folder=folder), target, gpu, SECONDS_PER_LAYER)
    except (Error, OSError) as error:
        logging.getLogger("convgen").warning("convgen: the cost model chooses the kernels: %s", error)
        return model
    return tuned
