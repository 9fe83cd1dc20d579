"""The host code that launches a program from C, and its header."""

from convgen.program import Program
from convgen.render import render


def launcher_text(program: Program) -> str:
    return render("export/launcher.cu.j2", program=program)


def header_text(program: Program) -> str:
    return render("export/net.h.j2", program=program)
