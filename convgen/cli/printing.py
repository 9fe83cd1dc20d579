"""How commands print. Reports go to standard output, and progress to standard error."""

import json
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from convgen.ir.named_sizes import NamedSizes


def print_json(report: object) -> None:
    print(json.dumps(_finite(report), indent=2))


def sizes_entry(sizes: NamedSizes) -> dict[str, object]:
    """For a JSON report. A net of fixed sizes has none."""
    return {"sizes": sizes.as_table()} if sizes else {}


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], right: Sequence[str] = ()) -> None:
    """`right` names the columns that hold numbers. Cells are never read as markup."""
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, justify="right" if heading in right else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    console = Console()
    # Into a pipe or a file, a row stays on one line.
    console = console if console.is_terminal else Console(width=10_000)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def printable(text: str) -> str:
    """A user's text, with control characters spelt out so that they cannot drive the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


@contextmanager
def progress_bar(doing: str, total: int | None = None) -> Iterator[Callable[[object], None]]:
    """Gives a function to call after each step. With no `total`, the bar only shows that work goes on."""
    counts = [MofNCompleteColumn()] if total else []
    columns = (TextColumn("{task.description}"), BarColumn(), *counts, TimeElapsedColumn())
    # Not rich's own test, which FORCE_COLOR sways.
    is_piped = not sys.stderr.isatty()
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False, disable=is_piped) as bar:
        task = bar.add_task(doing, total=total)
        yield lambda step: bar.advance(task)


def _finite(value: object) -> object:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
