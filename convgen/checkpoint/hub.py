"""Files named as hf://OWNER/MODEL[/FILE], from the Hugging Face Hub."""

import os
from collections.abc import Sequence
from pathlib import Path

from convgen.errors import SpecError

_SCHEME = "hf://"


def first_of(name: str | os.PathLike[str], files: Sequence[str]) -> str | os.PathLike[str]:
    """For hf://OWNER/MODEL, the name of the first of these files that it has. Any other name stays."""
    if not (isinstance(name, str) and name.startswith(_SCHEME)) or name.rstrip("/").count("/") != 3:
        return name
    errors = []
    for file in files:
        try:
            local_path(name.rstrip("/"), file)
            return f"{name.rstrip('/')}/{file}"
        except SpecError as error:
            errors.append(error)
    raise errors[0]


def local_path(name: str | os.PathLike[str], default_file: str, folder: Path | None = None) -> Path:
    """A path as it is, or a file of the Hub once it is downloaded."""
    if not (isinstance(name, str) and name.startswith(_SCHEME)):
        return Path(folder or "", os.fsdecode(name))
    try:
        from huggingface_hub import hf_hub_download
    except ModuleNotFoundError:
        raise SpecError(f"{name} needs the huggingface_hub package; install convgen's [hub] extra") from None
    parts = name.removeprefix(_SCHEME).split("/")
    try:
        return Path(hf_hub_download("/".join(parts[:2]), "/".join(parts[2:]) or default_file))
    except Exception as error:  # the Hub's errors share no narrower base
        raise SpecError(f"{name}: cannot download it: {error}") from None
