"""An architecture's kernels in the emulator, against PyTorch in float32."""

import io
import warnings

import numpy as np
import onnx
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

import convgen
from benchmarks.zoo.entry import Entry
from convgen import oracle
from convgen.api import read_model
from convgen.checkpoint import load_checkpoint
from convgen.frontends.spec.build import build_spec
from convgen.net.net import Net

# The largest error of any element, as a share of the largest element of the same output.
TOLERANCES = {"float16": 2e-2, "float32": 1e-3}


def exported(module: nn.Module, inputs: list[Tensor], exporter: str) -> onnx.ModelProto:
    with warnings.catch_warnings(action="ignore"):
        if exporter == "dynamo":
            return torch.onnx.export(module, tuple(inputs), verbose=False).model_proto
        torch._C._jit_set_onnx_log_output_stream("stderr")  # when it fails, it prints its graph
        torch.onnx.export(module, tuple(inputs), file := io.BytesIO(), dynamo=False, opset_version=20)
    return onnx.load_from_string(file.getvalue())


def compiled(source: nn.Module | onnx.ModelProto, entry: Entry, arch: str) -> Net:
    """As for deployment: the net keeps its weights, so that they are folded."""
    given = {"input": entry.input, "weights": source.state_dict()} if isinstance(source, nn.Module) else {}
    return convgen.compile(
        source, **given, dtype=entry.dtype, layout="channels_last", arch=arch, device="emulator"
    )


def by_oracle(source: nn.Module | onnx.ModelProto, entry: Entry, inputs: list[Tensor]) -> object:
    """The imported spec's results, with no kernel. That tries an importer alone, and costs far less."""
    model = read_model(source, entry.input if isinstance(source, nn.Module) else None)
    graph = build_spec(model.tables).graph
    given = {node.name: x.numpy() for node, x in zip(graph.inputs, inputs, strict=True)}
    return oracle.evaluate(graph, given, load_checkpoint(model.weights or {}, graph.stored_weights))


@torch.no_grad()
def error_of(results: object, module: nn.Module, inputs: list[Tensor]) -> float:
    """Of the worst output. A NaN stays one."""
    shares = []
    for ours, theirs in zip(pytree.tree_leaves(results), pytree.tree_leaves(module(*inputs)), strict=True):
        if ours.shape != theirs.shape:
            raise ValueError(f"a result is {tuple(ours.shape)}, and PyTorch's is {tuple(theirs.shape)}")
        shares.append(float((torch.as_tensor(ours) - theirs).abs().max() / theirs.abs().max()))
    return float(np.max(shares))
