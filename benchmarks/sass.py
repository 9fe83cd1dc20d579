"""A kernel's machine code, through nvdisasm, and the main loop in it."""

import re
import subprocess
from collections import Counter
from dataclasses import dataclass
from importlib.metadata import files
from tempfile import NamedTemporaryFile

import networkx as nx

MULTIPLIES = ("HMMA", "HGMMA", "IMMA", "IGMMA", "QMMA", "QGMMA", "FFMA")
_LINE = re.compile(r"^(?P<label>\.L\w+):|/\*[0-9a-f]+\*/\s+(?P<guard>@\S+ )?\s*(?P<text>[^;]+?)\s*;", re.M)


@dataclass(frozen=True)
class Instruction:
    guard: str
    text: str
    labels: tuple[str, ...]

    @property
    def opcode(self) -> str:
        """Without its modifiers."""
        return re.split(r"[. ]", self.text)[0]

    def __str__(self) -> str:
        return f"{self.guard:>6}{self.text}"


def disassemble(cubin: bytes, kernel: str) -> list[Instruction]:
    (tool,) = (file.locate() for file in files("nvidia-cuda-nvdisasm") or () if file.stem == "nvdisasm")
    with NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        listing = subprocess.check_output([str(tool), "--print-code", file.name], text=True)
    section = listing.partition(f"\n.text.{kernel}:")[2].partition("//-----")[0]
    instructions, labels = [], []
    for line in _LINE.finditer(section):
        if line["label"]:
            labels.append(line["label"])
        else:
            instructions.append(Instruction(line["guard"] or "", line["text"], tuple(labels)))
            labels.clear()
    return instructions


def main_loop(code: list[Instruction]) -> list[Instruction]:
    """The smallest loop with the most multiplies, or nothing if there is no loop.

    A loop is every instruction on a path from its header back to it, wherever ptxas has placed that.
    """
    flow = _control_flow(code)
    dominators = nx.DiGraph((parent, child) for child, parent in nx.immediate_dominators(flow, 0).items())
    loops: dict[int, set[int]] = {}
    for source, header in flow.edges:
        if len(flow.pred[header]) > 1 and source in dominators and nx.has_path(dominators, header, source):
            inside = (
                nx.ancestors(nx.restricted_view(flow, [header], []), source) if source != header else set()
            )
            loops.setdefault(header, {header}).update({source}, inside)
    bodies = ([code[index] for index in sorted(loop)] for loop in loops.values())
    return max(bodies, key=lambda body: (sum(i.opcode in MULTIPLIES for i in body), -len(body)), default=[])


def opcodes(code: list[Instruction]) -> Counter[str]:
    return Counter(instruction.opcode for instruction in code)


def _control_flow(code: list[Instruction]) -> "nx.DiGraph[int]":
    places = {label: index for index, instruction in enumerate(code) for label in instruction.labels}
    flow: nx.DiGraph[int] = nx.DiGraph()
    for index, instruction in enumerate(code):
        jumps = instruction.opcode in ("BRA", "CALL")
        if jumps:
            flow.add_edges_from((index, places[label]) for label in re.findall(r"\.L\w+", instruction.text))
        # A branch may take a second condition as an operand.
        ends = instruction.opcode in ("BRA", "EXIT", "RET", "BPT") and "," not in instruction.text
        if instruction.guard or not ends:
            flow.add_edge(index, index + 1)
    return flow
