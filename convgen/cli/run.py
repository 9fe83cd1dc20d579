import os
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import typer

from convgen.base.files import write_whole
from convgen.cli import options, pictures
from convgen.cli.nets import open_net
from convgen.cli.printing import print_json, print_table, printable, progress_bar
from convgen.cli.run_files import input_paths, npy_bytes, npz_bytes, read_input, read_labels
from convgen.errors import SpecError
from convgen.ir.detection import YoloDecode
from convgen.ir.dtypes import Array, DType
from convgen.ir.graph import Node
from convgen.ir.shapes import is_open, show
from convgen.net.net import Net
from convgen.runtime.selection import EMULATOR

Kind = Literal["classes", "boxes", "labels", "picture", "array"]
_PRINTED_VALUES = 16


def command(
    source: options.Source,
    input: Annotated[
        list[str],
        typer.Option("--input", "-i", help="A .npy file or a picture; NAME=FILE for each of several."),
    ],
    weights: options.Weights = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A .npy or .npz file, or a picture.")
    ] = None,
    labels: Annotated[str | None, typer.Option(help="Class names: text, JSON or hf://OWNER/MODEL.")] = None,
    top: Annotated[int, typer.Option(min=1, help="How many classes to print.")] = 5,
    arch: options.Arch = None,
    dtype: options.DType = None,
    layout: options.Layout = None,
    input_shape: options.InputShape = None,
    size: options.Size = None,
    device: options.Device = "auto",
    json: options.Json = False,
) -> None:
    """Run a net on arrays or a picture. Prints classes or boxes, and writes arrays or a picture."""
    with progress_bar("compiling"):
        net = open_net(source, weights, device, options.Overrides(arch, dtype, layout, input_shape, size))
        _ = net.binary  # or else its first use would compile it
    paths = input_paths(net, input)
    given = {name: read_input(net, name, path) for name, path in paths.items()}
    picture = next((each for each in given.values() if isinstance(each, pictures.Picture)), None)
    beside = Path(source) if os.path.isdir(source) else Path(source).parent
    kinds = {name: _kind(net.spec.graph[name]) for name in net.program.outputs}
    counts = [net.spec.graph[name].shape[1] for name, kind in kinds.items() if kind == "classes"]
    counts += [node.op.classes for node in net.spec.graph if isinstance(node.op, YoloDecode)]
    names = read_labels(labels or net.spec.image.labels, None if labels else beside, counts)
    if output:
        _check_output(output, kinds, picture, [*paths.values(), Path(weights or source)])

    arrays = {
        name: each.tensor if isinstance(each, pictures.Picture) else each for name, each in given.items()
    }
    doing = "emulating" if net.device == EMULATOR else "running"
    with progress_bar(doing, len(net.program.groups)) as advance:
        returned = net.run(arrays, progress=advance)
    results = returned if isinstance(returned, dict) else dict.fromkeys(kinds, returned)
    # A .npy file has no name for bfloat16 or float8.
    results = {name: y.astype(np.float32) if y.dtype.kind == "V" else y for name, y in results.items()}

    if output:
        write_whole(output, _encoded(output, net, results, kinds, picture, names))
    reports = {name: _report(kinds[name], result, names, top) for name, result in results.items()}
    if json:
        print_json({"device": net.device, "outputs": reports, "file": output and str(output)})
        return
    for name, report in reports.items():
        _print(name, report)
    if output:
        print(f"wrote {output}")


def _kind(node: Node) -> Kind:
    shape = node.shape
    if node.op.kind in ("nms", "yolo_decode"):
        return "boxes"
    if node.dtype is DType.UINT8 and len(shape) == 4 and shape[1] in (1, 3):
        return "picture"
    if node.dtype.is_integer:
        return "labels" if len(shape) == 3 or (len(shape) == 4 and shape[1] == 1) else "array"
    if len(shape) > 1 and not is_open(shape[1]) and shape[1] > 1 and set(shape[2:]) <= {1}:
        return "classes"
    if len(shape) == 4:
        return "picture" if shape[1] in (1, 3) else "labels"
    return "array"


def _check_output(
    path: Path, kinds: dict[str, Kind], picture: pictures.Picture | None, read: list[Path]
) -> None:
    """Before the run, which may be long."""
    suffix, kind = path.suffix.lower(), next(iter(kinds.values()))
    if path.exists() and any(each.exists() and path.samefile(each) for each in read):
        raise SpecError(f"{path} is read by this run; write the result to another file")
    if not path.parent.is_dir():
        raise SpecError(f"{path.parent} is no folder; make it first")
    if len(kinds) > 1 and suffix != ".npz":
        raise SpecError(f"{path}: the net has {len(kinds)} outputs; write them to a .npz file")
    drawable = kind in ("labels", "picture") or (kind == "boxes" and picture is not None)
    if suffix not in (".npy", ".npz") and not (drawable and pictures.can_write(path)):
        raise SpecError(
            f"{path}: write this result to a .npy or .npz file" + ", or a .png picture" * drawable
        )


def _encoded(
    path: Path,
    net: Net,
    results: dict[str, Array],
    kinds: dict[str, Kind],
    picture: pictures.Picture | None,
    names: dict[int, str],
) -> bytes:
    name, result = next(iter(results.items()))
    if path.suffix.lower() == ".npy":
        return npy_bytes(result)
    if path.suffix.lower() == ".npz":
        return npz_bytes(results)
    if len(result) != 1:
        raise SpecError(f"{path}: a picture holds one sample, not {len(result)}; write a .npy file")
    sample = result[0]
    if kinds[name] == "boxes" and picture:
        boxes = _found(sample)
        image = pictures.draw_boxes(picture.view, boxes, [_name(names, box[5]) for box in boxes])
    elif kinds[name] == "labels":
        classes = sample.reshape(sample.shape[-2:]) if sample.dtype.kind in "biu" else sample.argmax(0)
        image = pictures.draw_labels(classes.astype(np.int64), picture.view.size if picture else None)
    else:
        image = pictures.draw_picture(sample, net.spec.image, net.spec.graph.inputs[0].shape[1])
    return pictures.encoded(image, path)


def _report(kind: Kind, result: Array, names: dict[int, str], top: int) -> dict[str, Any]:
    def entry(label: float, score: float, **more: object) -> dict[str, object]:
        return {"class": int(label), "label": _name(names, label), "score": float(score), **more}

    report: dict[str, Any] = {"shape": result.shape, "dtype": str(result.dtype)}
    if kind == "classes":
        rows = result.reshape(result.shape[:2])
        report["top"] = [[entry(c, row[c]) for c in np.argsort(-row, kind="stable")[:top]] for row in rows]
    if kind == "boxes":
        report["boxes"] = [[entry(b[5], b[4], box=b[:4].tolist()) for b in _found(rows)] for rows in result]
    if kind == "array" and result.size <= _PRINTED_VALUES:
        report["values"] = result.tolist()
    return report


def _print(name: str, report: dict[str, Any]) -> None:
    print(f"{printable(name)}: {show(report['shape'])} {report['dtype']}")
    if "values" in report:
        print(report["values"])
    for sample, entries in enumerate(report.get("top") or report.get("boxes") or ()):
        if report["shape"][0] > 1:
            print(f"sample {sample}")
        rows = [
            (
                f"{e['score']:.4f}",
                e["class"],
                e["label"],
                " ".join(f"{edge:.3f}" for edge in e.get("box", ())),
            )
            for e in entries
        ]
        print_table(("score", "class", "label", "box" * ("boxes" in report)), rows, right=("score", "class"))


def _found(boxes: Array) -> Array:
    found: Array = boxes[boxes[:, 5] >= 0]
    return found


def _name(names: dict[int, str], label: float) -> str:
    return names.get(int(label), f"class {int(label)}")
