"""The `zeroshard` command: picks a subcommand, and turns its failures into one line and an exit status."""

import argparse
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from zeroshard import ZeroshardError, __version__

# Modules of this package. Each has `add_parser(subparsers)`, which sets `run=`: a function from the parsed arguments
# to the exit status.
SUBCOMMANDS: tuple[str, ...] = (
    "check",
    "demo",
    "launch",
    "run",
    "plan",
    "export",
    "verify",
)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="zeroshard", description="ZeRO training for PyTorch.")
    parser.add_argument("--version", action="version", version=f"zeroshard {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in SUBCOMMANDS:
        import_module(f"zeroshard.cli.{name}").add_parser(subparsers)
    return parser


def main(argv: Sequence[str] | None = None, parser: argparse.ArgumentParser | None = None) -> int:
    try:
        arguments = (parser or build_parser()).parse_args(argv)
        return arguments.run(arguments)
    except ZeroshardError as error:
        print(f"zeroshard: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("zeroshard: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
