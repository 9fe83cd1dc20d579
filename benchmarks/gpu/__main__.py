"""Proves, times or tunes the kernels on a GPU, within 8 minutes. docs/benchmarking.md has the details."""

import argparse
import sys
from pathlib import Path

from benchmarks.gpu import linked, networks, proving, timing, trained, training, tuning
from benchmarks.gpu.run import CARRIED, ROOT, Run, text_of
from benchmarks.layers import SUITE
from convgen.errors import Error

COMMANDS = {"prove": proving, "time": timing, "nets": networks, "train": training, "tune": tuning}


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="gpu.sh", description=__doc__)
    add = parser.add_argument
    add("command", choices=[*COMMANDS, "prepare"], help="prepare needs a network, and no GPU")
    add("--only", nargs="+", default=[""], metavar="TEXT", help="rows and checks whose name holds this text")
    add("--again", action="store_true", help="start afresh, where the default goes on from the last run")
    add("--minutes", type=float, default=7.5, help="what has not run by then is left for the next run")
    add(
        "--row-seconds",
        type=float,
        default=45,
        help="the limit for a kernel's check, or for one side's times",
    )
    add("--torch-compile", action="store_true", help="time the networks under torch.compile too")
    add("--layers", type=Path, default=SUITE, help="another table with the columns of layers.csv")
    add("--nets", type=Path, default=CARRIED / "nets", help="the folder of traced specs, as NAME.json")
    add("--output", type=Path, default=ROOT / "benchmarks/results", help="the folder for CARD.json")
    add("--commit", help="what to record, where the checkout has no git history")
    return parser.parse_args()


def main() -> None:
    options = arguments()
    try:
        if options.command == "prepare":
            networks.prepare(options.nets)
            trained.prepare()
            return linked.prepare()
        command = COMMANDS[options.command]
        run = Run(options, command.PARTS)
        failed = command.main(run)
    except (Error, TimeoutError) as error:
        sys.exit(f"error: {text_of(error)}")
    run.results.save()
    print(f"wrote {run.results.path}")
    sys.exit(failed)


if __name__ == "__main__":
    main()
