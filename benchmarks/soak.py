"""A differential soak: random specs in the emulator against the oracle, on a random target and schedule.

Half of the inputs hold NaNs or infinities. Every third spec's weights are also packed by a kernel.

python -m benchmarks.soak FIRST_SEED COUNT [--probes]
"""

import argparse
import json
import traceback
from collections import Counter
from dataclasses import replace
from functools import partial
from random import Random
from typing import Any

from benchmarks import random_quantized
from benchmarks.packing import compare_packing, in_any_form
from benchmarks.random_patches import deep_patches
from benchmarks.random_products import random_product
from benchmarks.random_sizes import random_values, with_named_sizes
from benchmarks.random_specs import ALL, Table, add_specials, random_spec
from convgen.check import Report, check, examine, seeded_inputs
from convgen.checkpoint import pack_weights, seeded_checkpoint
from convgen.compiler.lowering.choice import Choice, candidates, choose
from convgen.compiler.lowering.lower import lower
from convgen.compiler.lowering.pricing import Fusing
from convgen.frontends.spec.build import build_spec
from convgen.kernels.core.task import Task
from convgen.nvrtc import compile_cuda
from convgen.program.target import TARGETS
from convgen.runtime.emulated import EmulatedDevice
from convgen.runtime.executor import Executor

ARCHES = [*TARGETS, "sm_75", "sm_80", "sm_80", *["sm_90"] * 6]
# Of every twelve seeds, one multiplies computed tensors, and one is for `narrow`'s tall and shared tiles.
PRODUCTS, SHARED_TILES = 7, 11


def drawn_spec(seed: int) -> Table:
    """Two in five have named sizes. About one in eight is quantized."""
    makers = ALL + random_quantized.MAKERS * len(ALL) if seed % 8 == 6 else None
    own = {PRODUCTS: random_product, SHARED_TILES: deep_patches}.get(seed % 12)
    spec = own(seed) if own else random_spec(seed, makers=makers)
    return with_named_sizes(Random(f"sizes {seed}"), spec) if seed % 5 in (1, 3) else spec


def trial(seed: int, probes: bool = False, families: Counter[str] | None = None) -> Report:
    """Counts its groups in `families`, a fused one with the kinds of its ops."""
    random = Random(f"trial {seed}")
    spec = build_spec(drawn_spec(seed))
    values = random_values(random, spec)
    graph = spec.at(values).graph
    target = TARGETS[random.choice(ARCHES)]
    shares = seed % 12 == SHARED_TILES
    if shares:  # on so small a card, a few tiles leave SMs idle in the last wave
        target = replace(TARGETS["sm_90"], sm_count=random.choice([5, 7]))

    def any_choice(task: Task[Any]) -> Choice:
        """Mostly the family that `auto` picks, but any that the tuner could, with any of its schedules."""
        offered = [choice for choice in candidates(task) if choice.family.name != "im2col"] or [choose(task)]
        family = choose(task).family if random.random() < 0.5 else offered[0].family
        offered = [choice for choice in offered if choice.family is family]
        for field, plain in (("splits", 1), ("tall", 0)) if shares else ():
            unusual = [choice for choice in offered if getattr(choice.schedule, field, plain) != plain]
            offered = unusual if unusual and random.random() < 0.8 else offered
        return random.choice(offered)

    fusings: list[Fusing] = ["cheapest", "most"]
    chooser = any_choice if shares else random.choice([choose, any_choice])
    lowered = lower(spec, target, chooser, fusing=random.choice(fusings))
    if families is not None:
        groups = zip(lowered.program.groups, lowered.tasks, strict=True)
        families.update(group.family + f": {task.kinds}" * task.is_fused for group, task in groups)
    program, weights = lowered.program.at(values), seeded_checkpoint(graph.stored_weights, graph.dtype, seed)
    binary = compile_cuda(lowered.device_code, target.name)
    sm_count = random.choice([1, 3, 5, 7, 11, 132]) if shares else random.randint(1, 4)
    load = partial(Executor, program, binary, device=EmulatedDevice(sm_count))
    if seed % 3 == 0:
        compare_packing(program, in_any_form(weights, Random(f"forms {seed}")), EmulatedDevice())
    if probes:
        return examine(lambda _: graph, program, load, weights)
    inputs = seeded_inputs(graph, random.randint(1, 3), seed)
    if random.random() < 0.5:
        add_specials(random, inputs["input"])
    return check(graph, load(pack_weights(program, weights)), weights, inputs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first_seed", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("--probes", action="store_true", help="all of `check`, on its own inputs")
    arguments = parser.parse_args()
    families: Counter[str] = Counter()
    failed = []
    for seed in range(arguments.first_seed, arguments.first_seed + arguments.count):
        try:
            report = trial(seed, arguments.probes, families)
            problem = None if report.ok else report.verdict
        except Exception:  # a crash is a finding too, and must not end the soak
            problem = traceback.format_exc(limit=-2)
        if problem:
            failed.append(seed)
            print(f"seed {seed}: {json.dumps(drawn_spec(seed))}\n  {problem}", flush=True)
    print(json.dumps({"specs": arguments.count, "failed": failed, "groups": dict(families.most_common())}))
    raise SystemExit(bool(failed))


if __name__ == "__main__":
    main()
