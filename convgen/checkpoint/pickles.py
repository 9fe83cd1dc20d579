"""PyTorch's own files, through its weights-only loader. Nothing in one is ever run."""

import pickle
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from convgen.base import limits
from convgen.errors import SpecError

SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".th", ".tar")  # the last as in model.pth.tar
_OLD_PICKLES = 4  # before the zip format: a magic number, a version, facts of the system, and the object
_FIRST_SAFE = "2.6"  # before it, a file could get past the loader: CVE-2025-32434


class _Record:
    """Stands for any class or function that a file names. Its dict takes both items and attributes."""

    def __new__(cls, *arguments: object) -> Any:
        return OrderedDict()


class _Ignored:
    """The same for NumPy's, whose state is no dict. A checkpoint keeps its scores in those."""

    def __init__(self, *arguments: object) -> None: ...

    def __setstate__(self, state: object) -> None: ...


class _Items:
    """The same for a deque, since the loader appends only to lists."""

    def __new__(cls, *arguments: object) -> Any:
        return []


def read_pickle(path: Path) -> Mapping[Any, Any]:
    """A module that was saved whole, alone or in a dict, gives its state dict. A list's keys are numbers."""
    try:
        import torch
    except ModuleNotFoundError:
        raise SpecError(f"{path} needs the torch package; install convgen's [torch] extra") from None
    if torch.__version__ < _FIRST_SAFE:  # it compares as a version
        raise SpecError(f"{path}: PyTorch before {_FIRST_SAFE} cannot read it safely; upgrade PyTorch")
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            torch.serialization.safe_globals(_stand_ins(torch, path)),
        ):
            saved = torch.load(path, map_location="cpu", weights_only=True)
    except (OSError, SpecError):
        raise
    except Exception as error:  # a damaged pickle raises anything
        # PyTorch's own message advises turning the protection off, so only its cause is shown.
        is_refusal = isinstance(error, pickle.UnpicklingError) and error.__context__
        cause = str(error.__context__ if is_refusal else error).strip().partition(". ")[0].partition("\n")[0]
        raise SpecError(
            f"{path}: PyTorch's weights-only loader cannot read it ({cause or type(error).__name__:.200}), "
            "and convgen runs no file's code; if it is whole and you trust it, load it yourself and save "
            "its state_dict()"
        ) from None
    if isinstance(saved, list | tuple):
        saved = {str(position): part for position, part in enumerate(saved)}
    if not isinstance(saved := _as_state(path, saved), Mapping):
        raise SpecError(f"{path} holds a {type(saved).__name__}, not a state_dict")
    return {key: _as_state(path, value) for key, value in saved.items()}


def _stand_ins(torch: Any, path: Path) -> list[tuple[type, str]]:
    """For the settings and the modules that are saved beside weights."""
    return [
        (_Ignored if name.startswith("numpy.") else _Items if name == "collections.deque" else _Record, name)
        for name in _unsafe_names(torch, path)
    ]


def _unsafe_names(torch: Any, path: Path) -> Iterable[str]:
    """Found by reading the pickles' instructions, without following them."""
    if not zipfile.is_zipfile(path):
        loader = torch._weights_only_unpickler
        with path.open("rb") as file:
            names = {name for _ in range(_OLD_PICKLES) for name in loader.get_globals_in_pkl(file)}
        return names.difference(loader._get_allowed_globals(), loader._get_user_allowed_globals())
    with zipfile.ZipFile(path) as archive:
        if any(name.endswith("/constants.pkl") for name in archive.namelist()):
            raise SpecError(f"{path} is TorchScript; if you trust it, save torch.jit.load(path).state_dict()")
    return set(torch.serialization.get_unsafe_globals_in_checkpoint(path))


def _as_state(path: Path, saved: Any) -> Any:
    if not hasattr(saved, "_modules"):
        return saved
    state: dict[str, Any] = {}
    modules = [("", saved)]
    for prefix, module in modules:
        for kind in ("_parameters", "_buffers"):
            state |= {f"{prefix}{k}": v for k, v in _part(module, kind).items() if v is not None}
        modules += [(f"{prefix}{name}.", child) for name, child in _part(module, "_modules").items()]
        if len(modules) > limits.LAYERS:
            raise SpecError(f"{path}: its module passes the limit of {limits.LAYERS:,} layers")
    return state


def _part(module: Any, name: str) -> Mapping[Any, Any]:
    return part if isinstance(part := getattr(module, name, None), Mapping) else {}
