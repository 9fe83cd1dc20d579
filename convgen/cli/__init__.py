"""The `convgen` command. Exit status: 0 done, 1 a check or the device failed, 2 bad input."""

import io
import sys
from typing import Annotated

import typer

from convgen import __version__
from convgen.cli import bench, build, check, doctor, explain, import_, run, tune
from convgen.errors import Error, SpecError

app = typer.Typer(
    help="Compile convolutional networks to readable CUDA, and prove it right with or without a GPU.",
    add_completion=False,
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"]},
    pretty_exceptions_enable=False,
)
app.command("build")(build.command)
app.command("check")(check.command)
app.command("run")(run.command)
app.command("explain")(explain.command)
app.command("import")(import_.command)
app.command("bench")(bench.command)
app.command("tune")(tune.command)
app.command("doctor")(doctor.command)


@app.callback(invoke_without_command=True)
def _options(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    if version:
        print(f"convgen {__version__}")
        raise typer.Exit


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a path or a label may not fit its encoding
    try:
        app(prog_name="convgen")
    except Error as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, SpecError) else 1)
    except MemoryError as error:
        print(f"error: out of host memory ({error}); use a smaller batch or input", file=sys.stderr)
        sys.exit(2)
