"""Real networks, each from one built folder at ten sizes, in the emulator, against PyTorch or ONNX Runtime.

    python -m benchmarks.any_size [NAME...] [--through torchscript|dynamo] [--arch sm_80] [--oracle]

It needs torchvision, diffusers and transformers, and downloads a trained speech decoder. The error is the
largest of any element, as a share of the largest element.
"""

import argparse
import io
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch

import convgen
from benchmarks.zoo import SMALL
from benchmarks.zoo.seeding import responsive
from convgen import oracle
from convgen.api import read_model
from convgen.checkpoint import load_checkpoint
from convgen.frontends.model import Model
from convgen.frontends.spec.build import Spec, build_spec
from convgen.ir.dtypes import Array
from convgen.ir.named_sizes import NamedSizes

Run = Callable[[Array], Array]
COUNT = 10
BOUND = 1e-3  # float32, summed in another order through up to fifty layers
VOICE = ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")


@dataclass(frozen=True)
class Case:
    input: tuple[int | str, ...]
    typical: int  # of every name
    most: int  # that is tried

    @property
    def sizes(self) -> dict[str, int]:
        return {size: self.typical for size in self.input if isinstance(size, str)}

    def example(self, values: dict[str, int]) -> Array:
        shape = [values[size] if isinstance(size, str) else size for size in self.input]
        return np.random.default_rng(shape).standard_normal(shape, np.float32)


PICTURE = (1, 3, "height", "width")
CASES = {
    "unet2d": Case(PICTURE, 32, 44),
    "nnunet3d": Case((1, 3, "depth", "height", "width"), 16, 20),
    "esrgan": Case(PICTURE, 16, 13),
    "hifigan": Case((1, "frames", 80), 8, 11),
    "vae_decoder": Case((1, 4, "height", "width"), 8, 11),
    "yolov8_like": Case(PICTURE, 64, 96),
    "resnet50": Case(PICTURE, 64, 70),
    "piper": Case((1, 192, "frames"), 16, 13),
}


def speech_decoder() -> onnx.ModelProto:
    """The voice's vocoder: from `conv_pre` to the last Tanh."""
    from huggingface_hub import hf_hub_download

    voice = onnx.load(hf_hub_download(*VOICE))
    first = next(node for node in voice.graph.node if "conv_pre" in node.name)
    last = [node for node in voice.graph.node if node.op_type == "Tanh"][-1]
    ends = {first.input[0]: ["N", 192, "frames"], last.output[0]: ["N", 1, "samples"]}
    voice.graph.ClearField("value_info")
    voice.graph.value_info.extend(
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)
        for name, shape in ends.items()
    )
    return onnx.utils.Extractor(voice).extract_model([first.input[0]], [last.output[0]])


def exported(module: torch.nn.Module, case: Case, exporter: str) -> onnx.ModelProto:
    axes = {0: "N"} | {axis: size for axis, size in enumerate(case.input) if isinstance(size, str)}
    x = torch.from_numpy(case.example(case.sizes))
    with warnings.catch_warnings(action="ignore"):
        if exporter == "dynamo":
            shapes = [dict.fromkeys(axes, torch.export.Dim.AUTO)]
            pair = (torch.cat([x, x]),)
            return torch.onnx.export(module, pair, dynamic_shapes=shapes, verbose=False).model_proto  # type: ignore[no-any-return]
        file = io.BytesIO()
        torch.onnx.export(module, (x,), file, dynamo=False, input_names=["x"], dynamic_axes={"x": axes})
    return onnx.load_from_string(file.getvalue())


def source_and_rival(name: str, exporter: str | None) -> tuple[object, Run]:
    if name == "piper":
        proto = speech_decoder()
    else:
        module = responsive(SMALL[name]).requires_grad_(False)
        if exporter is None:
            return module, lambda x: module(torch.from_numpy(x)).numpy()
        proto = exported(module, CASES[name], exporter)
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    return proto, lambda x: session.run(None, {session.get_inputs()[0].name: x})[0]


def tried(sizes: NamedSizes, case: Case) -> list[dict[str, int]]:
    """Each is the nearest that the net allows to a seeded draw. Norms get at least a few cells."""
    random, found = Random(0), []
    while len(found) < COUNT:
        values = sizes.nearest({name: random.randint(case.most // 4, case.most + 1) for name in case.sizes})
        found += [values] * (values not in found)
    return found


def by_oracle(spec: Spec, model: Model, values: dict[str, int], x: Array) -> Array:
    graph, weights = spec.at(values).graph, load_checkpoint(model.weights or {}, spec.graph.stored_weights)
    (result,) = oracle.evaluate(graph, {graph.inputs[0].name: x}, weights).values()
    return result


def errors(name: str, exporter: str | None, archs: list[str]) -> Iterator[tuple[str, float]]:
    """With no `archs`, the oracle stands in for the kernels, which tries the importer alone."""
    case, (source, rival) = CASES[name], source_and_rival(name, exporter)
    model = read_model(source, case.input, sizes=case.sizes)
    spec = build_spec(model.tables)
    every = tried(spec.graph.sizes, case)
    print(
        f"{name}: {model.tables['sizes']}, at", *("x".join(map(str, v.values())) for v in every), flush=True
    )

    def worst(run: Callable[[dict[str, int], Array], Any]) -> float:
        pairs = ((run(values, x := case.example(values)), rival(x)) for values in every)
        shares = [abs(a - b).max() / abs(b).max() if a.shape == b.shape else np.inf for a, b in pairs]
        return float(np.max(shares))

    if not archs:
        yield "oracle", worst(partial(by_oracle, spec, model))
    for arch in archs:
        with tempfile.TemporaryDirectory() as folder:
            built = convgen.compile(model.tables, model.weights, arch=arch, device="emulator").build(folder)
            net = convgen.load(built, device="emulator")
            yield arch, worst(lambda _, x, net=net: net(x))  # type: ignore[misc]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(CASES))
    parser.add_argument("--through", choices=("torchscript", "dynamo"), help="export modules to ONNX first")
    parser.add_argument("--arch", action="append", help="default: sm_80 and sm_90")
    parser.add_argument("--oracle", action="store_true", help="evaluate the imported spec, and run no kernel")
    options = parser.parse_args()
    failures = 0
    for name in options.names or CASES:
        for where, error in errors(
            name, options.through, [] if options.oracle else options.arch or ["sm_80", "sm_90"]
        ):
            failures += not error <= BOUND
            print(f"  {where}: error {error:.1e}{'' if error <= BOUND else ', FAILED'}", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
