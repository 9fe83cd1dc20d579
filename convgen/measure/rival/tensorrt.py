"""A net as a TensorRT engine, by way of PyTorch's ONNX exporter. It needs onnx, and TensorRT 10 or later."""

import importlib
import io
import warnings
from collections.abc import Mapping
from typing import Any

import torch

from convgen.measure.rival.network import Rival
from convgen.measure.rival.ops import NoRival
from convgen.measure.rival.steps import Tensor, Values


def as_onnx(rival: Rival) -> bytes:
    """Its inputs and outputs are numbered, as input0 and output0."""
    inputs, file = rival.random_inputs(), io.BytesIO()

    class Module(torch.nn.Module):  # type: ignore[misc]
        def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
            return tuple(rival(dict(zip(inputs, tensors, strict=True))).values())

    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            Module().eval(),
            tuple(inputs.values()),
            file,
            input_names=[f"input{number}" for number in range(len(inputs))],
            output_names=[f"output{number}" for number in range(len(rival(inputs)))],
            opset_version=18,
            dynamo=False,  # it needs no onnxscript
        )
    return file.getvalue()


class Plan:
    """Strongly typed, so that each layer keeps the type that it has in the net."""

    def __init__(self, rival: Rival) -> None:
        trt: Any = importlib.import_module("tensorrt")
        self._logger = trt.Logger(trt.Logger.WARNING)
        builder = trt.Builder(self._logger)
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = trt.OnnxParser(network, self._logger)
        if not parser.parse(as_onnx(rival)):
            raise NoRival(f"TensorRT cannot read it: {parser.get_error(0)}")
        self._serialized = builder.build_serialized_network(network, builder.create_builder_config())
        if self._serialized is None:
            raise NoRival("TensorRT cannot build it")
        self._runtime, self._examples = trt.Runtime(self._logger), rival(rival.random_inputs())

    def engine(self) -> "Engine":
        return Engine(self, self._runtime.deserialize_cuda_engine(self._serialized), self._examples)


class Engine:
    """Called as a `Rival` is, on dense channels-first tensors. It holds its own weights and results."""

    def __init__(self, plan: Plan, engine: Any, examples: Values) -> None:
        self._owners, self._context = (plan, engine), engine.create_execution_context()
        self._outputs = {name: x.new_empty(x.shape) for name, x in examples.items()}

    def __call__(self, inputs: Mapping[str, Tensor]) -> Values:
        for role, tensors in (("input", inputs), ("output", self._outputs)):
            for number, tensor in enumerate(tensors.values()):
                self._context.set_tensor_address(f"{role}{number}", tensor.data_ptr())
        if not self._context.execute_async_v3(torch.cuda.current_stream().cuda_stream):
            raise NoRival("TensorRT cannot run it")
        return self._outputs
