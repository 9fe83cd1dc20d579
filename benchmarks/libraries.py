"""The real PyTorch and CuPy on a real GPU. Each function raises if it finds something wrong."""

import copy
import itertools
import traceback
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import convgen
from benchmarks.first_contact import CHAIN, DEVICE, unvetted
from convgen.checkpoint import seeded_checkpoint
from convgen.measure.bench import WrongResult, against_the_oracle
from convgen.net.net import Net

FLOAT32_ERROR = 5e-5  # TF32 errs by ten times as much in the net below


def with_pytorch() -> None:
    """Real tensors, streams, threads and captures, against the same net called with NumPy arrays."""
    import torch

    net, x, expected = _chain()
    first, second = (torch.from_numpy(each).cuda() for each in x)
    aligned = first.contiguous(memory_format=torch.channels_last)
    results = {
        "in place": net(aligned),
        "converted": net(first),
        "out": net(aligned, out=torch.empty_like(first)),
    }
    with ThreadPoolExecutor(1) as pool:
        results["another thread"] = pool.submit(net, aligned).result()
    torch.cuda._sleep(10**8)  # the copy below is late, and the call has to wait for it
    results["a chosen stream"] = net(aligned.clone(), stream=torch.cuda.Stream())

    graph, static = torch.cuda.CUDAGraph(), second.clone()
    with torch.cuda.graph(graph):
        results["a capture"] = net(static)
    static.copy_(first)
    graph.replay()
    torch.cuda.synchronize()
    _require_equal({way: y.cpu().numpy() for way, y in results.items()}, expected)


def with_cupy() -> None:
    import cupy

    with warnings.catch_warnings():
        for category in (DeprecationWarning, PendingDeprecationWarning, FutureWarning):
            warnings.simplefilter("error", category)
        _call_with_cupy(cupy)


def with_torch_compile(device: str = DEVICE) -> None:
    """A small net under the backend, in each memory format and precision. It reports every failure."""
    import torch

    failures = []
    layouts = (torch.contiguous_format, torch.channels_last)
    precisions = ((torch.float16, "ieee"), (torch.float32, "ieee"), (torch.float32, "tf32"))
    before = torch.backends.cudnn.conv.fp32_precision
    for layout, (dtype, precision) in itertools.product(layouts, precisions):
        torch.backends.cudnn.conv.fp32_precision = precision
        case = f"{layout}, {dtype}, {precision}".replace("torch.", "")
        try:
            for failure in _against_eager(device, layout, dtype, precision == "tf32"):
                failures.append(f"{case}: {failure}")
        except Exception:
            failures.append(f"{case}: {traceback.format_exc(limit=-4)}")
    torch.backends.cudnn.conv.fp32_precision = before
    if not _replays_as_eager(device):
        failures.append("under reduce-overhead and autocast, it differs from eager")
    if failures:
        raise WrongResult("\n".join(failures))


def _replays_as_eager(device: str) -> bool:
    """One op stays in PyTorch, so the plan is captured. Inputs and weights change from call to call."""
    import torch

    layer = torch.nn.Conv2d(8, 8, 1).to(device)

    def model(x: Any) -> Any:
        return layer(x).float().cummax(-1).values

    torch.compiler.reset()
    fast, pairs = torch.compile(model, backend="convgen", mode="reduce-overhead"), []
    for _ in range(3):
        with torch.no_grad(), torch.autocast(torch.device(device).type, torch.float16):
            layer.weight.neg_()
            pairs.append((fast(x := torch.randn(2, 8, 4, 4, device=device)), model(x)))
    return all(torch.allclose(*pair, atol=0.02) for pair in pairs)


def _against_eager(device: str, layout: Any, dtype: Any, tfloat32: bool) -> Iterator[str]:
    import torch
    from torch import nn

    from convgen.torch_backend import placements

    torch.manual_seed(0)
    layers = nn.Sequential(nn.Conv2d(32, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(2))
    layers[1].running_mean.normal_(0, 0.3)
    layers[1].running_var.uniform_(0.5, 2)
    layers = layers.eval().to(device, dtype, memory_format=layout)
    x = torch.randn(2, 32, 12, 10).to(device, dtype, memory_format=layout)

    def model(layers: Any, x: Any) -> dict[str, Any]:
        y = layers(x)
        return {"pooled": y, "contiguous": y.contiguous(), "flat": y.flatten(1), "in PyTorch": y.sin()}

    torch.compiler.reset()
    placements(clear=True)
    fast = torch.compile(model, backend="convgen")
    with torch.no_grad():
        exact = model(copy.deepcopy(layers).cpu().double(), x.cpu().double())
        eager = model(layers, x)
        calls = {"first": fast(layers, x), "second": fast(layers, x)}

    # Sums of 288 products of size 0.03 or so, in operands of 11 bits or of 24.
    bound = FLOAT32_ERROR if dtype is torch.float32 and not tfloat32 else 1e-2
    for (call, results), name in itertools.product(calls.items(), eager):
        found, wanted = results[name], eager[name]
        forms = [(tuple(y.shape), y.stride(), y.dtype, y.device) for y in (found, wanted)]
        if forms[0] != forms[1]:
            yield f"{call} call: {name} is {forms[0]}, and eager's is {forms[1]}"
        for witness, values in (("eager", wanted), ("float64", exact[name])):
            errors = (found.cpu().double() - values.cpu().double()).abs()
            if wrong := int((~(errors <= bound)).sum()):
                yield f"{call} call: {wrong} of {name} differ from {witness}, by up to {errors.max():.3g}"
    error = (calls["first"]["pooled"].cpu() - exact["pooled"]).abs().max()
    if tfloat32 and x.is_cuda and error < FLOAT32_ERROR:
        yield "TF32 is allowed, but no operand was rounded"

    staying = [op for placement in placements() if placement.where == "pytorch" for op in placement.ops]
    taken = [op for placement in placements() if placement.where == "convgen" for op in placement.ops]
    if staying != ["sin"] or taken.count("conv2d") != 1:
        yield f"the placements are {list(map(str, placements()))}"


def _call_with_cupy(cupy: Any) -> None:
    net, x, expected = _chain()
    aligned = cupy.asarray(np.ascontiguousarray(x[0].transpose(0, 2, 3, 1))).transpose(0, 3, 1, 2)
    backwards = cupy.asarray(np.ascontiguousarray(x[0][::-1]))[::-1]
    results = {"in place": net(aligned), "negative strides": net(backwards)}
    side = cupy.cuda.Stream(non_blocking=True)
    results["a chosen stream"] = net(aligned.copy(), stream=side)

    static, results["a capture"] = cupy.zeros_like(aligned), cupy.zeros_like(aligned)
    with side:
        side.begin_capture()
        net(static, out=results["a capture"])
        graph = side.end_capture()
    static[...] = aligned
    graph.launch()
    cupy.cuda.runtime.deviceSynchronize()
    _require_equal({way: y.get() for way, y in results.items()}, expected)


def _chain() -> tuple[Net, Any, Any]:
    graph = unvetted(CHAIN.spec).spec.graph
    net = convgen.compile(CHAIN.spec, seeded_checkpoint(graph.stored_weights, graph.dtype), device=DEVICE)
    x = np.random.default_rng(0).standard_normal((2, *CHAIN.input)).astype(np.float16)
    against_the_oracle(net)
    return net, x, net(x[0])


def _require_equal(results: dict[str, Any], expected: Any) -> None:
    if wrong := [way for way, result in results.items() if not np.array_equal(result, expected)]:
        raise WrongResult(f"wrong with: {', '.join(wrong)}")
