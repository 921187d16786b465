"""The collectives that an accelerator launches, each with what an error would call it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from zeroshard import _compat

ALL_GATHER = "all-gather"
REDUCE_SCATTER = "reduce-scatter"
ALL_REDUCE = "all-reduce"
BROADCAST = "broadcast"
ALL_TO_ALL = "all-to-all"


class Operation(NamedTuple):
    """A collective over flat tensors, which has yet to be launched."""

    kind: str
    nbytes: int  # of its larger side
    run: Callable[[_compat.Backend], dist.Work]


def all_gather(whole: torch.Tensor, part: torch.Tensor) -> Operation:
    return Operation(ALL_GATHER, whole.nbytes, lambda backend: _compat.all_gather(backend, _bytes(whole), _bytes(part)))


def reduce_scatter(part: torch.Tensor, whole: torch.Tensor) -> Operation:
    return Operation(
        REDUCE_SCATTER, whole.nbytes, lambda backend: _compat.reduce_scatter(backend, _real(part), _real(whole))
    )


def all_reduce(values: torch.Tensor) -> Operation:
    return Operation(ALL_REDUCE, values.nbytes, lambda backend: _compat.all_reduce(backend, _real(values)))


def broadcast(values: torch.Tensor, root: int) -> Operation:
    return Operation(BROADCAST, values.nbytes, lambda backend: _compat.broadcast(backend, _bytes(values), root))


def all_to_all(
    received: torch.Tensor, sent: torch.Tensor, sizes: Sequence[int] = (), sent_sizes: Sequence[int] = ()
) -> Operation:
    """Exchange runs of so many elements with each rank, or without sizes equal ones."""
    in_bytes = [[size * sent.itemsize for size in each] for each in (sizes, sent_sizes)]
    return Operation(
        ALL_TO_ALL,
        sent.nbytes,
        lambda backend: _compat.all_to_all(backend, _bytes(received), _bytes(sent), *in_bytes),
    )


def _bytes(flat: torch.Tensor) -> torch.Tensor:
    """View values that are only moved as bytes, since NCCL lacks some dtypes."""
    return flat.view(torch.uint8)


def _real(flat: torch.Tensor) -> torch.Tensor:
    """View values that are summed as real numbers, since NCCL has no complex ones."""
    return torch.view_as_real(flat).view(-1) if flat.is_complex() else flat
