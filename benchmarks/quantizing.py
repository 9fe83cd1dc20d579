"""A model of floats, as ONNX Runtime quantizes it."""

import tempfile
from collections.abc import Iterable
from pathlib import Path

import onnx
from onnxruntime import quantization

from convgen.ir.dtypes import Array


class _Samples(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, name: str, batches: Iterable[Array]) -> None:
        self._feeds = ({name: x} for x in batches)

    def get_next(self) -> dict[str, Array] | None:
        return next(self._feeds, None)


def quantized(
    model: onnx.ModelProto,
    batches: Iterable[Array],
    form: str = "QDQ",
    activations: str = "QInt8",
    weights: str = "QInt8",
    per_channel: bool = True,
    **options: object,
) -> onnx.ModelProto:
    """By ONNX Runtime, with its names for the form, the types and the options."""
    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder, "floats.onnx"), Path(folder, "quantized.onnx")
        onnx.save(model, source)
        quantization.quantize_static(
            source,
            result,
            _Samples(model.graph.input[0].name, batches),
            quant_format=quantization.QuantFormat[form],
            per_channel=per_channel,
            activation_type=quantization.QuantType[activations],
            weight_type=quantization.QuantType[weights],
            extra_options=options,
        )
        return onnx.load(result)
