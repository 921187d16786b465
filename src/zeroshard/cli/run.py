"""`zeroshard run`: run any command with the drop-in in force in every Python process that it starts."""

from __future__ import annotations

import argparse
import os
import signal

from zeroshard.cli import settings
from zeroshard.errors import ZeroshardError
from zeroshard.integrations.startup import zeroshard_drop_in


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser(
        "run",
        help="run another launcher, such as torchrun, accelerate or deepspeed, with zeroshard standing in",
        description=__doc__,
        usage="%(prog)s [--config FILE] [--set KEY=VALUE]... COMMAND [arguments ...]",
        allow_abbrev=False,
    )
    settings.add_arguments(parser, ", for a script that has none of its own")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the command and its arguments")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    """The command takes this process's place, so its signals, terminal and exit status are its own."""
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        raise ZeroshardError("There is no command to run. Name one: zeroshard run torchrun --nproc-per-node 2 train.py")
    settings.hand_on(arguments)
    os.environ.update(zeroshard_drop_in.environment())
    for name in ("SIGPIPE", "SIGXFSZ"):  # Python ignores them, and a command would inherit that
        signal.signal(getattr(signal, name), signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        hint = (
            f"For a script, write: zeroshard run python {command[0]}"
            if command[0].endswith(".py")
            else "Check the path."
        )
        raise ZeroshardError(f"{command[0]} cannot be run: {error.strerror}. {hint}") from None
