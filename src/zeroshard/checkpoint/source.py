"""What `load` and `export` need of a checkpoint, whoever wrote it: any range of any tensor, and the rest as values."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Iterator, Mapping
from collections.abc import Set as AbstractSet
from pathlib import Path
from typing import Any, Self

import torch

from zeroshard.checkpoint import manifest, tree
from zeroshard.checkpoint.experts import Saved
from zeroshard.checkpoint.manifest import Stored
from zeroshard.checkpoint.schema import Malformed, blaming
from zeroshard.checkpoint.tensorfile import BLOCK
from zeroshard.checkpoint.training_state import TrainingState
from zeroshard.memory.buffer import HOST

Block = tuple[int, int, Callable[[torch.Tensor], None]]  # a range of elements, and a function that reads it


class Source(abc.ABC):
    """What one data-parallel group saved. `part` has the form of an entry of the manifest."""

    part: dict[str, Any]
    size: int  # the ranks that saved it
    identity: str  # differs between two saves
    tensors: dict[str, Stored]
    parameters: dict[str, Stored]
    may_lack_frozen = False  # whether frozen parameters may have been left out
    elsewhere: AbstractSet[str] = frozenset()  # the names that only other ranks load

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.advance: Callable[[int], Any] = lambda nbytes: None
        self._scratch = torch.empty(BLOCK, dtype=torch.uint8, device=HOST)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:  # noqa: B027
        """Close the files."""

    def trained(self) -> set[str]:
        """The names of the parameters that its optimizers held."""
        return {
            name for optimizer in self.part["optimizers"] for group in optimizer["groups"] for name in group["params"]
        }

    def follow_ties(self, first_names: Mapping[str, str]) -> None:  # noqa: B027
        """Add the names of tied weights that the files do not list. The model gives each name's first name."""

    def describe_for(self, training: TrainingState) -> None:  # noqa: B027
        """Fill in what `part` can say only in the terms of this job's optimizers and loss scale."""

    @abc.abstractmethod
    def own(self, rank: int, section: str) -> Any:
        """A rank's "model", "random", "extra" or, if it has ignored parameters, "optimizers"."""

    def rest(self, rank: int) -> dict[str, Saved]:
        """The whole model's buffers and extra state: a rank's own, and those of the experts that it did not hold."""
        values = self.own(rank, "model")
        return {name: Saved([functools.partial(values.get, name)]) for name in values}

    def learned(self, rank: int) -> Any:
        """What a rank's engines had learned from their passes, unchecked. None if that was not saved."""
        return None

    @abc.abstractmethod
    def check_own(self, rank: int) -> None:
        """Read and check what belongs to one rank alone."""

    @abc.abstractmethod
    def _blocks(self, stored: Stored, start: int, stop: int) -> Iterator[Block]:
        """The blocks that overlap [start, stop)."""

    def shared(self, encoded: Any, get: Callable[[Stored], torch.Tensor] | None = None) -> Any:
        """Decode a value of the manifest."""
        return decode(encoded, self.tensors, get or self.whole, self.folder / manifest.NAME)

    def whole(self, stored: Stored) -> torch.Tensor:
        """The tensor, on the host."""
        flat = torch.empty(stored.numel, dtype=stored.dtype, device=HOST)
        self.read(stored, 0, flat)
        dimensions = sorted(range(len(stored.order)), key=stored.order.__getitem__)
        return flat.view([stored.shape[dim] for dim in stored.order]).permute(dimensions).data

    def read(self, stored: Stored, start: int, into: torch.Tensor) -> None:
        """Fill the flat tensor `into`, of any dtype and on any device, with the stored elements from `start` on."""
        stop = start + into.numel()
        direct = into.is_cpu and into.dtype == stored.dtype
        for low, high, fill in self._blocks(stored, start, stop):
            if direct and start <= low and high <= stop:
                fill(into[low - start : high - start])
            else:
                fill(block := self._scratch.view(stored.dtype)[: high - low])
                first = max(low, start)
                last = min(high, stop)
                into[first - start : last - start] = block[first - low : last - low]

    def check(self, stored: Stored, start: int, stop: int) -> None:
        for low, high, fill in self._blocks(stored, start, stop):
            fill(self._scratch.view(stored.dtype)[: high - low])

    def cuts(self, stored: Stored, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """Cut [start, stop) where the stored blocks end, so that reading the ranges in turn reads each block once."""
        return ((max(low, start), min(high, stop)) for low, high, _ in self._blocks(stored, start, stop))


def decode(encoded: Any, tensors: dict[str, Stored], get: Callable[[Stored], torch.Tensor], path: Path) -> Any:
    made: dict[str, torch.Tensor] = {}

    def tensor(key: str) -> torch.Tensor:
        if key not in tensors:
            raise Malformed(f"it refers to the unknown tensor {key}")
        if key not in made:
            made[key] = get(tensors[key])
        return made[key]

    with blaming(path):
        return tree.decode(encoded, tensor)
