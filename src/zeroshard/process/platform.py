"""Refuses a platform on which zeroshard cannot run. A framework may have pinned torch after zeroshard was installed."""

import os

import torch
import torch.distributed as dist


def refuse_unsupported() -> None:
    if os.name != "posix":
        raise ImportError("zeroshard does not run on Windows. Use Linux, or WSL 2 on this machine.")
    if torch.__version__ < "2.11":
        raise ImportError(f"zeroshard needs torch 2.11 or later, and this is {torch.__version__}. Upgrade torch.")
    if not (dist.is_available() and dist.is_gloo_available()):
        raise ImportError(
            f"zeroshard needs torch.distributed with gloo, and torch {torch.__version__} was built without that. "
            "Install an official build of torch."
        )
