"""Trained classifiers, quantized by ONNX Runtime, against ONNX Runtime. It needs timm.

python -m benchmarks.eight_bits [NAME ...] [--arch sm_90] [--photographs 4]
python -m benchmarks.eight_bits --counts      launches and bytes at a batch of 128, beside float16's
"""

import argparse
import functools
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import skimage
from onnx import helper

import convgen
from benchmarks.fusion import figures, print_head, print_row
from benchmarks.models import NETWORKS, export
from benchmarks.quantizing import quantized
from convgen.base import cache
from convgen.compiler.driver import lower_model
from convgen.frontends.model import Model
from convgen.frontends.source import read_source
from convgen.ir.dtypes import Array
from convgen.program.target import target_named

NAMES, ARCHS = ("resnet50", "mobilenetv2"), ("sm_80", "sm_90")
PHOTOGRAPHS = ("chelsea", "coffee", "rocket", "astronaut")
SIZE, DEPLOYED_BATCH = 224, 128


@functools.cache
def photographs() -> Array:
    """The middle square of each."""
    squares = []
    for name in PHOTOGRAPHS:
        picture = getattr(skimage.data, name)()
        side = min(picture.shape[:2])
        top, left = ((size - side) // 2 for size in picture.shape[:2])
        squares.append(skimage.transform.resize(picture[top : top + side, left : left + side], (SIZE, SIZE)))
    return np.ascontiguousarray(
        NETWORKS[NAMES[0]].prepare(np.stack(squares).transpose(0, 3, 1, 2)), np.float32
    )


def models_of(name: str) -> tuple[onnx.ModelProto, onnx.ModelProto]:
    """In floats and in int8, calibrated on the photographs and their mirror images."""
    keys = [cache.key_of("eight bits", name, part, PHOTOGRAPHS, onnxruntime.__version__) for part in range(2)]
    floats, integers = map(cache.read, keys)
    if floats is None or integers is None:
        with tempfile.TemporaryDirectory() as folder:
            path = export(NETWORKS[name].build(), photographs()[:1], Path(folder, "net.onnx"), "torchscript")
            model = onnx.load(path)
        samples = np.concatenate([photographs(), photographs()[..., ::-1]])[:, None]
        floats, integers = model.SerializeToString(), quantized(model, samples).SerializeToString()
        for key, content in zip(keys, (floats, integers), strict=True):
            cache.write(key, content)
    return onnx.load_from_string(floats), onnx.load_from_string(integers)


def deployed(model: onnx.ModelProto) -> Model:
    return read_source(model, (DEPLOYED_BATCH, 3, SIZE, SIZE)).with_layout("channels_last")


def run_onnxruntime(model: onnx.ModelProto, inputs: dict[str, Array]) -> list[Array]:
    """Node by node, as the model is written. On some CPUs, its fused products saturate in 16 bits."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # errors alone
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return list(onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs))


def steps_apart(model: onnx.ModelProto, x: Array, arch: str, device: str) -> dict[str, Array]:
    """For each quantized tensor, how far it is from what ONNX Runtime makes of our tensors before it."""
    exposed, cut = onnx.ModelProto(), onnx.ModelProto()
    exposed.CopyFrom(model)
    cut.CopyFrom(model)
    nodes = [node for node in cut.graph.node if node.op_type == "QuantizeLinear"]
    names = [node.output[0] for node in nodes]
    for graph in (exposed.graph, cut.graph):
        del graph.output[:], graph.value_info[:]
    exposed.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    ours = convgen.compile(exposed, arch=arch, device=device)(x)

    for node, name in zip(nodes, names, strict=True):
        node.output[0] = f"{name} again"
        cut.graph.input.append(helper.make_tensor_value_info(name, onnx.TensorProto.INT8, ours[name].shape))
        cut.graph.output.append(helper.make_empty_tensor_value_info(node.output[0]))
    theirs = run_onnxruntime(cut, {model.graph.input[0].name: x, **ours})
    return {name: np.abs(ours[name].astype(int) - y) for name, y in zip(names, theirs, strict=True)}


def agrees(name: str, arch: str, count: int, device: str) -> bool:
    _, model = models_of(name)
    x, net = photographs()[:count], convgen.compile(model, arch=arch, device=device)
    ours = net(x).argmax(1).tolist()
    theirs = [int(run_onnxruntime(model, {model.graph.input[0].name: each[None]})[0].argmax()) for each in x]
    apart = steps_apart(model, x[:1], arch, device)
    steps = np.concatenate([each.ravel() for each in apart.values()])
    in_floats = sum("in floats" in group.reason for group in net.program.groups)
    is_right = ours == theirs and steps.max() <= 1
    differing = f"{np.count_nonzero(steps):,} of {steps.size:,}"
    print_row(
        name, arch, ours, theirs, len(apart), steps.max(), differing, in_floats, "yes" if is_right else "NO"
    )
    return bool(is_right)


def print_counts(name: str, arch: str) -> None:
    halves, integers = (
        figures(lower_model(deployed(model), "float16", target_named(arch))) for model in models_of(name)
    )
    launches = [sum(group.launches for group in each) for each in (integers, halves)]
    megabytes = [sum(group.megabytes for group in each) for each in (integers, halves)]
    times = [f"{sum(group.estimated_us for group in each):,.0f}" for each in (integers, halves)]
    print_row(
        name, arch, *launches, *(f"{n:,.0f}" for n in megabytes), f"{megabytes[0] / megabytes[1]:.2f}", *times
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--arch", help="default: sm_80 and sm_90")
    parser.add_argument("--photographs", type=int, default=len(PHOTOGRAPHS))
    parser.add_argument("--device", default="emulator")
    parser.add_argument("--counts", action="store_true")
    arguments = parser.parse_args()
    cases = [
        (name, arch) for name in arguments.names for arch in ([arguments.arch] if arguments.arch else ARCHS)
    ]
    if arguments.counts:
        print_head("net", "arch", "launches", "float16", "MB", "float16", "share", "estimated us", "float16")
        for case in cases:
            print_counts(*case)
        return
    titles = (
        "top classes",
        "ONNX Runtime's",
        "tensors",
        "most steps apart",
        "elements apart",
        "products in floats",
    )
    print_head("net", "arch", *titles, "agrees")
    verdicts = [agrees(*case, arguments.photographs, arguments.device) for case in cases]
    sys.exit(0 if all(verdicts) else 1)


if __name__ == "__main__":
    main()
