"""Which ranks share a model's shards, and which hold copies of them."""

from __future__ import annotations

import functools
from dataclasses import dataclass

Ranks = range | tuple[int, ...]  # of a session


@dataclass(frozen=True)
class Mesh:
    """The ranks that hold the same parameters, in sets of `shard_size` neighbours. Each set holds one copy.

    They are all of the session's, except for experts.
    """

    rank: int
    ranks: Ranks
    shard_size: int

    @functools.cached_property
    def size(self) -> int:
        return len(self.ranks)

    @functools.cached_property
    def shard_rank(self) -> int:
        """This rank's place in its set."""
        return self.ranks.index(self.rank) % self.shard_size

    @functools.cached_property
    def shard_ranks(self) -> Ranks:
        """This rank's set."""
        first = self.ranks.index(self.rank) - self.shard_rank
        return self.ranks[first : first + self.shard_size]

    @functools.cached_property
    def replica_ranks(self) -> Ranks:
        """The ranks that hold the same shards as this one: one from each set."""
        return self.ranks[self.shard_rank :: self.shard_size]

    @property
    def in_first_set(self) -> bool:
        return self.shard_ranks[0] == self.ranks[0]
