"""ATen's ops that make a tensor from sizes alone. They are folded, unless one of those is named."""

from typing import Any

from convgen.frontends.importing import rearranging
from convgen.frontends.importing.values import Value
from convgen.frontends.torch.call import Call, converts


@converts("arange", symbolic=True)
def _arange(call: Call, stop: int, *storage: Any) -> Value:
    return rearranging.counted(call.writer, 0, stop, 1)


@converts("arange.start", symbolic=True)
def _arange_from(call: Call, start: int, stop: int, *storage: Any) -> Value:
    return rearranging.counted(call.writer, start, stop, 1)


@converts("arange.start_step", symbolic=True)
def _arange_by(call: Call, start: int, stop: int, step: int, *storage: Any) -> Value:
    return rearranging.counted(call.writer, start, stop, step)


@converts("zeros ones new_zeros new_ones zeros_like ones_like", symbolic=True)
def _filled(call: Call, *how: Any) -> Value:
    return call.writer.repeated(call.writer.dtype.store("ones" in call.op), call.shape)


@converts("full new_full", symbolic=True)
def _full(call: Call, *arguments: Any) -> Value:
    value = call.writer.symbols.settle(arguments[1 if call.op == "full" else 2])
    return call.writer.repeated(call.writer.dtype.store(value), call.shape)
