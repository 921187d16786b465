"""`zeroshard verify`: check every byte of a checkpoint, in one process and without the model's code."""

import argparse

from zeroshard.checkpoint.reader import verify
from zeroshard.layout.sizes import format_bytes


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    summary = "check a checkpoint against its checksums"
    parser = subparsers.add_parser("verify", help=summary, description=summary)
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="a folder that zeroshard.save() wrote")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    found = verify(arguments.checkpoint)
    parts = f" in {found.parts} model-parallel parts" if found.parts > 1 else ""
    print(f"{arguments.checkpoint} is whole")
    print(f"  format      version {found.version}")
    print(f"  size        {format_bytes(found.nbytes)}")
    print(f"  ranks       {found.ranks}{parts}")
    print(f"  parameters  {found.parameters:,}")
    print(f"  optimizers  {', '.join(found.optimizers) or 'none'}")
    return 0
