"""Which rank holds which elements. Pure arithmetic, shared by the engine and by `zeroshard plan`."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

ALIGNMENT = 8  # elements: 16 bytes of a 16-bit dtype, which tensor cores ask for
BUCKETS_IN_FLIGHT = 4  # in use, prefetched, and two being reduced


@dataclass(frozen=True, slots=True)
class Split:
    """A run of `numel` elements at `offset` in a bucket, of which each rank holds `length` in turn."""

    offset: int
    numel: int
    length: int

    def span(self, shard_rank: int) -> tuple[int, int]:
        """The elements of the run that this shard rank holds."""
        start = shard_rank * self.length - self.offset
        return min(max(start, 0), self.numel), min(max(start + self.length, 0), self.numel)

    def owners(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """Cut elements [start, stop) of the run into (shard_rank, start, stop), one for each rank that holds some."""
        while start < stop:
            shard_rank = (self.offset + start) // self.length
            end = min(stop, self.span(shard_rank)[1])
            yield shard_rank, start, end
            start = end


def lay_out(numels: Sequence[int], shard_size: int) -> list[Split]:
    """Place tensors one after another in a bucket that divides evenly between `shard_size` ranks."""
    offsets = []
    end = 0
    for numel in numels:
        offsets.append(end)
        end = _aligned(end + numel)
    length = _aligned(max(1, -(-end // shard_size)))
    return [Split(offset, numel, length) for offset, numel in zip(offsets, numels, strict=True)]


def _aligned(count: int) -> int:
    return -(-count // ALIGNMENT) * ALIGNMENT


@dataclass(frozen=True, slots=True)
class Weight:
    """What the search needs to know of a parameter. Only weights of one `kind` share a bucket."""

    nbytes: int
    kind: Hashable


@dataclass
class Node:
    """A module: the weights it owns directly, by index, and its children."""

    name: str
    own: list[int]
    children: list[Node] = field(default_factory=list)
    callable: bool = True
    chosen: bool = False
    weights: list[int] = field(init=False)  # its own and all below it

    def __post_init__(self) -> None:
        below = [index for child in self.children for index in child.weights]
        self.weights = list(dict.fromkeys([*self.own, *below]))
        self.holds_chosen: bool = any(child.chosen or child.holds_chosen for child in self.children)


@dataclass(frozen=True)
class Cut:
    """A unit: a module whose call unshards all the weights below it if `whole`, and else only its own."""

    node: Node
    whole: bool

    @property
    def weights(self) -> list[int]:
        return self.node.weights if self.whole else self.node.own


def search(root: Node, weights: Sequence[Weight], message_bytes: int) -> tuple[list[Cut], list[list[int]]]:
    """Choose the units and the buckets.

    Each bucket costs messages, each worth `message_bytes`, and the largest ones cost memory while they are in flight.
    Try every power of two as the limit on a bucket's size, and keep the cheapest.
    """

    def attempt(limit: int) -> tuple[list[Cut], list[list[int]]]:
        cuts = list(_cut(root, weights, limit))
        return cuts, _pack(cuts, weights, limit)

    def cost(plan: tuple[list[Cut], list[list[int]]]) -> int:
        sizes = sorted((sum(weights[index].nbytes for index in bucket) for bucket in plan[1]), reverse=True)
        return len(sizes) * message_bytes + sum(sizes[:BUCKETS_IN_FLIGHT]) + 2 * sum(sizes[:1])

    total = max(message_bytes, sum(weight.nbytes for weight in weights))
    return min(
        (attempt(1 << power) for power in range(message_bytes.bit_length() - 1, total.bit_length() + 1)), key=cost
    )


def _cut(node: Node, weights: Sequence[Weight], limit: int, top: bool = True) -> Iterator[Cut]:
    if not node.weights:
        return
    fits = node.callable and not top and sum(weights[index].nbytes for index in node.weights) <= limit
    whole = (node.chosen or fits) and not node.holds_chosen
    yield Cut(node, whole)
    if not whole:
        for child in node.children:
            yield from _cut(child, weights, limit, top=False)


def _pack(cuts: Sequence[Cut], weights: Sequence[Weight], limit: int) -> list[list[int]]:
    """Fill buckets in order. Neighbouring units share one, except that a unit chosen by the user has its own."""
    buckets: list[list[int]] = []
    filling: dict[Hashable, tuple[list[int], int]] = {}
    placed: set[int] = set()
    for cut in cuts:
        kinds: dict[Hashable, list[int]] = {}
        for index in cut.weights:
            if index not in placed:
                placed.add(index)
                kinds.setdefault(weights[index].kind, []).append(index)
        if cut.node.chosen:
            buckets.extend(kinds.values())
            continue
        for kind, indices in kinds.items():
            inseparable = [indices] if cut.whole else [[index] for index in indices]
            for together in inseparable:
                nbytes = sum(weights[index].nbytes for index in together)
                bucket, size = filling.get(kind, ([], 0))
                if not bucket or _overflows(size, nbytes, weights[bucket[-1]].nbytes, limit):
                    bucket = []
                    size = 0
                    buckets.append(bucket)
                bucket.extend(together)
                filling[kind] = bucket, size + nbytes
    return buckets


def _overflows(size: int, more: int, last: int, limit: int) -> bool:
    """Whether to start a new bucket. Tiny tensors may pass the limit, so that a bias stays beside its weight."""
    tiny = limit // 16
    return size + more > limit and size > tiny and not more <= tiny < last
