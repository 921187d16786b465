"""Imports what the systems would otherwise import during their first step.

Ranks are forked from a process that has run this, so they start at once, and no import counts as training memory.
"""

import gc
import os

import torch._dynamo
import torch.distributed.tensor  # noqa: F401

import benchmarks.trial  # noqa: F401
from benchmarks.systems import deepspeed

if "DS_ACCELERATOR" in os.environ:
    deepspeed.preload()

# A full collection of the imports' objects takes most of a second, and would fall in one step at random.
gc.freeze()
