"""Draws the README's picture from the command's real output: python docs/draw_explain.py"""

import os
import re
import subprocess
import sys
from pathlib import Path

from rich.console import Console
from rich.text import Text

COMMAND, COLUMNS = "convgen explain specs/block.toml --arch sm_90", 150

docs = Path(__file__).parent
terminal = os.environ | {"FORCE_COLOR": "1", "COLUMNS": str(COLUMNS)}
shown = subprocess.check_output([sys.executable, "-m", *COMMAND.split()], cwd=docs.parent, env=terminal)
console = Console(record=True, width=COLUMNS)
console.print(Text.from_ansi(shown.decode().rstrip()))
picture = console.export_svg(title=COMMAND, unique_id="explain")
without_web_fonts = re.sub(r"\s*@font-face \{.*?\}", "", picture, flags=re.DOTALL)
(docs / "explain.svg").write_text(without_web_fonts)
