"""`zeroshard export`: whole weights from a checkpoint, in one process and without the model's code."""

import argparse

from zeroshard.checkpoint.exporting import export_checkpoint
from zeroshard.checkpoint.plain_optimizer import export_optimizer
from zeroshard.checkpoint.weights import FLOATS, MAX_SHARD_SIZE
from zeroshard.errors import ZeroshardError


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    summary = "write a checkpoint's whole weights as safetensors, in the Hugging Face layout"
    parser = subparsers.add_parser("export", help=summary, description=summary)
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="a folder that zeroshard.save() or DeepSpeed wrote")
    parser.add_argument("out", metavar="OUT", help="a folder, or one file if it ends in .safetensors")
    parser.add_argument("--dtype", help=f"{', '.join(FLOATS)} (default: as saved)")
    parser.add_argument(
        "--max-shard-size", default=MAX_SHARD_SIZE, metavar="SIZE", help="of each file (default: %(default)s)"
    )
    parser.add_argument("--part", type=int, metavar="N", help="only this stage of a model-parallel checkpoint, from 0")
    parser.add_argument(
        "--optimizer", action="store_true", help="write the optimizer's state dict instead, as one file for torch.load"
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    options = {"dtype": arguments.dtype, "max_shard_size": arguments.max_shard_size, "part": arguments.part}
    if not arguments.optimizer:
        export_checkpoint(arguments.checkpoint, arguments.out, **options)
    elif options == {"dtype": None, "max_shard_size": MAX_SHARD_SIZE, "part": None}:
        export_optimizer(arguments.checkpoint, arguments.out)
    else:
        raise ZeroshardError("--dtype, --max-shard-size and --part are for weights. Drop them, or drop --optimizer.")
    print(f"Exported {arguments.checkpoint} to {arguments.out}")
    return 0
