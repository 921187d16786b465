"""Which rank holds which elements. Pure arithmetic, shared by the engine and by `zeroshard plan`."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

CACHE_LINE = 128  # bytes, of a GPU. Its matrix products are fastest on weights that start one
_LEAST_ALIGNMENT = 8  # elements, and on a GPU at least 16 bytes, which tensor cores and NCCL's wide loads ask for
BLOCK = 32  # elements that a compact format stores together
BUCKETS_IN_FLIGHT = 4  # in use, prefetched, and two being reduced
_LARGEST_BLOCK = 1 << 32  # bytes
_FEWEST_BUCKETS = 32  # of small blocks, if there are so many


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


class Alignment(NamedTuple):
    """In elements."""

    least: int = _LEAST_ALIGNMENT  # of every tensor and every shard
    line: int = _LEAST_ALIGNMENT  # of a tensor that has at least so many


def alignment_for(itemsize: int, formats: Formats, on_host: bool) -> Alignment:
    """Return the alignment of a bucket. In the compact formats, each tensor and each shard starts a block."""
    least = BLOCK if any(formats) else _LEAST_ALIGNMENT
    if on_host:
        return Alignment(least, least)
    return Alignment(max(least, 16 // itemsize), max(least, CACHE_LINE // itemsize))


def lay_out(numels: Sequence[int], shard_size: int, alignment: Alignment) -> list[Split]:
    """Place tensors one after another in a bucket that divides evenly between `shard_size` ranks."""
    offsets = []
    end = 0
    for numel in numels:
        offsets.append(_aligned(end, alignment.line if numel >= alignment.line else alignment.least))
        end = _aligned(offsets[-1] + numel, alignment.least)
    length = _aligned(max(1, -(-end // shard_size)), alignment.least)
    return [Split(offset, numel, length) for offset, numel in zip(offsets, numels, strict=True)]


def _aligned(count: int, alignment: int) -> int:
    return -(-count // alignment) * alignment


class Formats(NamedTuple):
    """Which of a bucket's values are in the compact formats."""

    stored: bool = False  # its masters, gradients and moments, with `compact_state`
    sent: bool = False  # its weights and gradients as they travel, with `compress_traffic`
    spares_weights: bool = False  # whether stage 3 all-gathers its weights as they are all the same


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
    repeated: bool = False  # whether it is in a list of modules with others of its class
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


def by_blocks(root: Node, weights: Sequence[Weight], message_bytes: int) -> tuple[list[Cut], list[list[int]]]:
    """For an accelerator: a unit and a bucket for each of the model's repeated blocks, or for a few small ones.

    That takes the fewest collectives that still overlap with compute, and leaves torch.compile one graph for a block.
    """
    total = sum(weight.nbytes for weight in weights)
    blocks = list(_blocks(root, weights, min(_LARGEST_BLOCK, total // 2)))
    if not blocks or sum(blocks) < total // 4:
        return search(root, weights, message_bytes)
    limit = max(*blocks, min(message_bytes, total // _FEWEST_BUCKETS))
    cuts = list(_cut(root, weights, limit))
    buckets = _pack(cuts, weights, limit + limit // 4, chosen_alone=False)  # a small head joins the last block
    _join_the_embedding(buckets, cuts, weights, limit)
    return cuts, buckets


def _join_the_embedding(buckets: list[list[int]], cuts: Sequence[Cut], weights: Sequence[Weight], limit: int) -> None:
    """What comes before the first block computes too little to hide a transfer, so it shares that block's bucket.

    Not if it is larger than a block, or is used again, as a tied embedding is.
    """
    in_blocks = {index for cut in cuts if cut.node.chosen or cut.node.repeated for index in cut.weights}
    uses = collections.Counter(index for cut in cuts for index in cut.weights)
    first, *rest = buckets
    if sum(weights[index].nbytes for index in first) > limit or any(i in in_blocks or uses[i] > 1 for i in first):
        return
    following = next((bucket for bucket in rest if weights[bucket[0]].kind == weights[first[0]].kind), None)
    if following is not None:
        following[:0] = buckets.pop(0)


def _blocks(node: Node, weights: Sequence[Weight], largest: int) -> Iterator[int]:
    """The bytes of each chosen unit or, where there is none, of each outermost repeated block."""
    for child in node.children:
        nbytes = sum(weights[index].nbytes for index in child.weights)
        is_block = child.repeated and child.callable and nbytes <= largest and not node.holds_chosen
        if nbytes and (child.chosen or is_block) and not child.holds_chosen:
            yield nbytes
        else:
            yield from _blocks(child, weights, largest)


def _cut(node: Node, weights: Sequence[Weight], limit: int, top: bool = True) -> Iterator[Cut]:
    if not node.weights:
        return
    fits = node.callable and not top and sum(weights[index].nbytes for index in node.weights) <= limit
    whole = (node.chosen or fits) and not node.holds_chosen
    yield Cut(node, whole)
    if not whole:
        for child in node.children:
            yield from _cut(child, weights, limit, top=False)


def _pack(cuts: Sequence[Cut], weights: Sequence[Weight], limit: int, chosen_alone: bool = True) -> list[list[int]]:
    """Fill buckets in order. Neighbouring units share one, but no two that the user has chosen.

    With `chosen_alone`, those share theirs with nothing. Without, a kind that is a tiny part of each, as adapters are,
    is shared even between them.
    """
    buckets: list[list[int]] = []
    filling: dict[Hashable, tuple[list[int], int, bool]] = {}  # a bucket, its bytes, and if it holds a chosen unit
    placed: set[int] = set()
    for cut in cuts:
        kinds: dict[Hashable, list[int]] = {}
        for index in cut.weights:
            if index not in placed:
                placed.add(index)
                kinds.setdefault(weights[index].kind, []).append(index)
        if cut.node.chosen and chosen_alone:
            buckets.extend(kinds.values())
            continue
        minor = sum(weights[index].nbytes for index in cut.weights) // 16
        for kind, indices in kinds.items():
            inseparable = [indices] if cut.whole else [[index] for index in indices]
            for together in inseparable:
                nbytes = sum(weights[index].nbytes for index in together)
                is_chosen = cut.node.chosen and nbytes > minor
                bucket, size, taken = filling.get(kind, ([], 0, False))
                if not bucket or (is_chosen and taken) or _overflows(size, nbytes, weights[bucket[-1]].nbytes, limit):
                    bucket = []
                    size = 0
                    taken = False
                    buckets.append(bucket)
                bucket.extend(together)
                filling[kind] = bucket, size + nbytes, taken or is_chosen
    return buckets


def _overflows(size: int, more: int, last: int, limit: int) -> bool:
    """Whether to start a new bucket. Tiny tensors may pass the limit, so that a bias stays beside its weight."""
    tiny = limit // 16
    return size + more > limit and size > tiny and not more <= tiny < last
