"""How the check's ranks tell each other what they have found. Every rank calls these, and they block."""

from __future__ import annotations

import itertools
import json
import math
from typing import Any

import torch.distributed as dist

from zeroshard import _compat

_numbers = itertools.count()


def from_all_ranks(value: Any) -> list[Any]:
    """Return each rank's value. They travel through the job's store, and so rely on nothing that is being checked."""
    store = dist.PrefixStore(f"zeroshard/check/{next(_numbers)}", _compat.group_store(_compat.world()))
    store.set(str(dist.get_rank()), json.dumps(value))
    return [json.loads(each) for each in store.multi_get([str(rank) for rank in range(dist.get_world_size())])]


def largest_of_all_ranks(value: float) -> tuple[float, int]:
    """Return the largest value, and the first rank that has it. A NaN counts as infinite."""
    values = from_all_ranks(math.inf if math.isnan(value) else value)
    return max(values), values.index(max(values))
