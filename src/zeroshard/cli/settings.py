"""`--config` and `--set`, which several commands take, and how they reach the ranks."""

from __future__ import annotations

import argparse
import os

from zeroshard import configfile
from zeroshard.config import Config, from_config_file, resolve
from zeroshard.integrations.startup import zeroshard_drop_in


def add_arguments(parser: argparse.ArgumentParser, config_help: str) -> None:
    parser.add_argument("--config", metavar="FILE", help=f"a DeepSpeed or Accelerate file{config_help}")
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="an option of prepare, such as stage=3 or compact_state=true. It overrides a file",
    )


def hand_on(arguments: argparse.Namespace) -> configfile.ConfigFile | None:
    """Check the settings, once here and not on each rank, and put them in this process's environment."""
    file = configfile.handed_on() if arguments.config is None else configfile.read(arguments.config)
    os.environ.update(configfile.hand_on_options(arguments.set))
    options = configfile.handed_on_options()
    if file is not None:
        from_config_file(file)
        os.environ.update(configfile.hand_on(file))
        os.environ[zeroshard_drop_in.EXPECTED] = str(file.path) if file.value("stage") != 0 else ""
    else:  # the script's own config may supply what an option needs
        resolve(Config(stage=3, offload_dir="."), options)
    return file
