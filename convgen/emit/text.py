"""The text files of a generated folder."""

import re
from functools import partial

from convgen.emit.c_launcher import launcher_text, shape_text
from convgen.emit.render import render
from convgen.program.records import Program

HOST_GUARD = "#ifndef __CUDACC_RTC__"


def cuda_text(program: Program, device_code: str) -> str:
    return render(
        "export/net.cu.j2",
        program=program,
        device_code=device_code,
        shape_of=partial(shape_text, program),
        host_guard=HOST_GUARD,
        launcher=launcher_text(program),
    )


def renamed_text(source: str, old: Program, new: Program) -> str:
    """For a program that differs only in its name. The kernels stay as they lie, with any edits."""
    endings = {"_kernels", *(launch.kernel.removeprefix(old.name) for launch in old.launches)}
    in_symbols = rf"\b{old.name}(?=({'|'.join(endings)})(_scope)?\b)"
    in_heading = rf"(?<=\A// ){old.name}\b|(?<=generated/){old.name}\b"
    device_code = re.sub(f"{in_symbols}|{in_heading}", new.name, source.partition(HOST_GUARD)[0])
    return device_code + HOST_GUARD + cuda_text(new, "").partition(HOST_GUARD)[2]


def kernel_texts(source: str) -> dict[str, str]:
    """Each kernel of a generated file, by name: from the rule above it to the end of its namespace."""
    found = re.finditer(r"^// =+\n(.*?^}  // namespace (\w+)_scope\n)", source, re.DOTALL | re.MULTILINE)
    return {each[2]: each[1] for each in found}


def module_text(program: Program) -> str:
    return render("export/__init__.py.j2", program=program)
